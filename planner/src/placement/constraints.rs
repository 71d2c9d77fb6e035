//! What a run needs of a node besides a share, and which cached content it prefers to find there.

use std::collections::{BTreeMap, VecDeque};

use runyard_text as text;
use serde::{Deserialize, Serialize};

use crate::{Capacity, ContentKey, NodeName, Planner, Request, Run, model::node::NodeEntry};

/// About how many entries a node's cache holds. A wrong guess costs only a download.
const MAX_CACHED_KEYS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Constraints {
    /// The folders of datastores that are used in place.
    pub folders: Vec<String>,
    /// The bytes of its code and inputs.
    pub disk: u64,
    /// The model and memory of each of its GPUs. Empty and 0 mean any.
    pub gpu_model: String,
    pub gpu_memory: u64,
}

/// Runs with equal demands can take each other's places.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Demand {
    pub request: Request,
    pub constraints: Constraints,
    /// How many nodes must each have the above.
    pub nodes: u32,
}

impl Demand {
    /// As in "2 GPUs and 8 CPUs on each of 4 nodes".
    pub fn describe(&self) -> String {
        let mut each = match self.request {
            Request::Nothing => "any node".into(),
            Request::OnInstance => "its turn on the instance".into(),
            request if request.is_hosting() => "the instance's node".into(),
            Request::WholeNode if self.nodes == 1 => "a whole node".into(),
            Request::WholeNode => format!("{} whole nodes", self.nodes),
            Request::Share {
                cpu_millis, memory, ..
            } => {
                let gpus = self.request.gpu_thousandths(Capacity::default());
                let parts = [
                    (gpus > 0).then(|| text::counted(gpus as f64 / 1000.0, "GPU")),
                    cpu_millis.map(|millis| text::counted(millis as f64 / 1000.0, "CPU")),
                    (memory > 0).then(|| format!("{} of memory", text::bytes(memory))),
                ];
                let nodes = if self.nodes > 1 {
                    format!(" on each of {} nodes", self.nodes)
                } else {
                    String::new()
                };
                parts.into_iter().flatten().collect::<Vec<_>>().join(", ") + &nodes
            }
        };
        if self.constraints.names_a_gpu() {
            each += &format!(" ({})", self.constraints.describe_gpu());
        }
        each
    }
}

/// What a node is known to have. After a restart it is rebuilt from the agent's reports and the node's runs.
#[derive(Clone, Default)]
pub(crate) struct NodeContents {
    folders: BTreeMap<String, bool>,
    recently_used: VecDeque<ContentKey>,
}

impl Run {
    pub(crate) fn demand(&self) -> Option<Demand> {
        Some(Demand {
            request: self.request()?,
            constraints: self.needs.clone(),
            nodes: self.terms.nodes,
        })
    }
}

impl NodeEntry {
    pub fn meets(&self, constraints: &Constraints) -> bool {
        self.holds_on_disk(constraints)
            && constraints
                .folders
                .iter()
                .all(|folder| self.contents.folders.get(folder) == Some(&true))
    }

    /// Unlike [`Self::meets`], this assumes that a folder is there until the agent has looked for it.
    pub fn may_meet(&self, constraints: &Constraints) -> bool {
        self.holds_on_disk(constraints)
            && constraints
                .folders
                .iter()
                .all(|folder| self.contents.folders.get(folder) != Some(&false))
    }

    pub fn holds_on_disk(&self, constraints: &Constraints) -> bool {
        self.disk().is_none_or(|disk| disk >= constraints.disk)
    }

    pub fn disk(&self) -> Option<u64> {
        self.record
            .machine
            .as_ref()
            .map(|machine| machine.disk)
            .filter(|disk| *disk > 0)
    }

    /// As in "node-1 does not have /data mounted".
    pub fn lack(&self, constraints: &Constraints) -> Option<String> {
        if !self.holds_on_disk(constraints) {
            return Some(format!("has a disk of only {}", text::bytes(self.disk()?)));
        }
        constraints
            .folders
            .iter()
            .find_map(|folder| match self.contents.folders.get(folder) {
                Some(true) => None,
                Some(false) => Some(format!("does not have {folder} mounted")),
                None => Some(format!("is looking whether it has {folder} mounted")),
            })
    }

    /// How many of the bytes that the run would fetch are likely to be here.
    pub fn cached_bytes(&self, run: &Run) -> u64 {
        run.uses
            .iter()
            .filter(|(key, _)| self.contents.recently_used.contains(key))
            .map(|(_, bytes)| bytes)
            .sum()
    }

    pub fn note_use(&mut self, run: &Run) {
        let used = &mut self.contents.recently_used;
        used.retain(|key| run.uses.iter().all(|(other, _)| other != key));
        used.extend(run.uses.iter().map(|(key, _)| key.clone()));
        used.drain(..used.len().saturating_sub(MAX_CACHED_KEYS));
    }
}

impl Planner {
    pub(crate) fn set_folders(&mut self, name: &NodeName, folders: BTreeMap<String, bool>) {
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        node.contents.folders = folders;
        self.dirty.to_schedule.insert(node.record.compute.clone());
    }
}
