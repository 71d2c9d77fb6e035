//! A node, as stored and as held in memory.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Capacity, ComputeName, GpuId, MachineId, NodeName, RunId, SessionId, Timestamp, fit::Room};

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
    /// There is no way back from here.
    Releasing {
        why: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub id: MachineId,
    pub cpu_millis: u64,
    pub memory: u64,
    pub gpus: Vec<GpuId>,
}

pub(crate) struct NodeEntry {
    pub record: Node,
    pub session: Option<SessionId>,
    /// Why its agent can take no new work.
    pub unready: Option<String>,
    /// Runs with a live attempt here, builds included.
    pub runs: BTreeSet<RunId>,
    pub room: Room,
}

impl NodeEntry {
    pub fn new(record: Node) -> Self {
        Self { room: Room::empty(record.capacity), record, session: None, unready: None, runs: BTreeSet::new() }
    }

    pub fn takes_work(&self) -> bool {
        self.record.state == NodeState::Connected && self.unready.is_none()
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
