//! A node, as stored and as held in memory.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::WithheldGpu;
use serde::{Deserialize, Serialize};

use crate::{
    Capacity, Compute, ComputeName, GpuId, GpuKind, MachineId, NodeName, PendingReason, PodBinding,
    Request, RunId, SessionId, Timestamp,
    nodes::health::NodeHealth,
    placement::{constraints::NodeContents, fit::FreeCapacity},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: NodeName,
    pub compute: ComputeName,
    pub state: NodeState,
    /// The compute's size, cut down to the machine's once that is known.
    pub capacity: Capacity,
    pub machine: Option<Machine>,
    /// `None` while it has attempts, and until its agent first connects.
    pub idle_since: Option<Timestamp>,
    pub abandoned: Vec<Abandoned>,
    /// For a slice: the attached node that it is carved from, whose agent serves it.
    pub host: Option<NodeName>,
    pub drained: bool,
    pub created_at: Option<Timestamp>,
    /// Its compute's price when the node was created.
    pub price: Option<f64>,
    /// For a pod: the attempt that it was created for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub purpose: Option<PodBinding>,
}

impl Node {
    pub(crate) fn new(now: Timestamp, name: NodeName, compute: &Compute, state: NodeState) -> Self {
        Self {
            name,
            compute: compute.name.clone(),
            state,
            capacity: compute.policy.node_capacity,
            machine: None,
            idle_since: None,
            abandoned: Vec::new(),
            host: None,
            drained: false,
            created_at: Some(now),
            price: compute.policy.price,
            purpose: None,
        }
    }
}

/// An attempt that was given up, but may still be running. It keeps its share until it is known to be gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Abandoned {
    pub run: RunId,
    pub attempt: u32,
    pub rank: u32,
    pub request: Option<Request>,
    pub gpus: Vec<GpuId>,
    /// It was given up for its node's silence, and the agent has not been told since.
    pub may_return: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeState {
    Starting {
        since: Timestamp,
    },
    Connected,
    Unreachable {
        since: Timestamp,
    },
    /// An attached machine that was silent for so long that its attempts were given up. It may connect again.
    Lost,
    /// The final state.
    Releasing {
        why: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub id: MachineId,
    pub cpu_millis: u64,
    pub memory: u64,
    /// 0 if unknown.
    pub disk: u64,
    pub gpus: Vec<GpuId>,
    pub gpu_kinds: BTreeMap<GpuId, GpuKind>,
}

impl Machine {
    pub(crate) fn capacity_within(&self, size: Capacity) -> Capacity {
        Capacity {
            cpu_millis: size.cpu_millis.min(self.cpu_millis).max(1),
            memory: size.memory.min(self.memory),
            gpus: size.gpus.min(self.gpus.len() as u32),
        }
    }
}

pub(crate) struct NodeEntry {
    pub record: Node,
    /// The record as it was last stored. Most runs come and go without changing it.
    pub stored: Option<Node>,
    pub session: Option<SessionId>,
    /// The hello of an earlier session may arrive late, and would deny attempts that have started since.
    pub latest_session: Option<SessionId>,
    /// Why its agent can take no new work.
    pub unready: Option<String>,
    /// False for a provider's node until it can first take work.
    pub has_been_ready: bool,
    /// Set only for a provider's node.
    pub first_connected_at: Option<Timestamp>,
    /// Its machine is about to be taken away.
    pub is_evicted: bool,
    /// Why its pod is still pending.
    pub pending_reason: Option<PendingReason>,
    /// `withheld`, `vanished` and `health` are set on the node that has the agent, and not on its slices.
    pub withheld: BTreeMap<GpuId, WithheldGpu>,
    /// GPUs that the agent offered when the node was last empty, and no longer does.
    pub vanished: BTreeMap<GpuId, WithheldGpu>,
    pub health: NodeHealth,
    /// It, or its host, has failed too many runs in a row.
    pub quarantined_until: Option<Timestamp>,
    /// Runs of which a rank is here, builds included.
    pub runs: BTreeSet<RunId>,
    /// Each slice's capacity is booked in `free_capacity`.
    pub slices: BTreeSet<NodeName>,
    pub free_capacity: FreeCapacity,
    pub contents: NodeContents,
}

impl NodeEntry {
    pub fn new(record: Node) -> Self {
        Self {
            free_capacity: FreeCapacity::empty(record.capacity),
            has_been_ready: !matches!(record.state, NodeState::Starting { .. }),
            record,
            stored: None,
            session: None,
            latest_session: None,
            unready: None,
            first_connected_at: None,
            is_evicted: false,
            pending_reason: None,
            withheld: BTreeMap::new(),
            vanished: BTreeMap::new(),
            health: NodeHealth::default(),
            quarantined_until: None,
            runs: BTreeSet::new(),
            slices: BTreeSet::new(),
            contents: NodeContents::default(),
        }
    }

    pub fn takes_work(&self) -> bool {
        let is_barred = self.record.drained || self.is_evicted || self.quarantined_until.is_some();
        self.record.state == NodeState::Connected && self.unready.is_none() && !is_barred
    }

    /// Whether anything runs on it, or may.
    pub fn is_used(&self) -> bool {
        !(self.runs.is_empty() && self.record.abandoned.is_empty() && self.slices.is_empty())
    }

    /// The node whose agent serves it.
    pub fn agent(&self) -> &NodeName {
        self.record.host.as_ref().unwrap_or(&self.record.name)
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.record.state, NodeState::Starting { .. })
    }

    pub fn is_releasing(&self) -> bool {
        matches!(self.record.state, NodeState::Releasing { .. })
    }

    pub fn machine_id(&self) -> Option<&MachineId> {
        self.record.machine.as_ref().map(|machine| &machine.id)
    }
}
