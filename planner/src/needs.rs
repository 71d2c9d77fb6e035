//! What a run needs of a node besides a share, and what it would be glad to find there.

use std::collections::{BTreeMap, VecDeque};

use runyard_proto::text;
use serde::{Deserialize, Serialize};

use crate::{Capacity, ContentKey, NodeName, Planner, Request, Run, node::NodeEntry};

/// A node's cache holds about so many things, and what has gone from it only costs a download.
const MAX_REMEMBERED: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Constraints {
    /// Of datastores that are used in place.
    pub folders: Vec<String>,
    /// The bytes of its code and inputs.
    pub disk: u64,
    /// Of each of its GPUs. Empty and 0 mean any.
    pub gpu_model: String,
    pub gpu_memory: u64,
}

/// Runs with equal demands can take each other's places.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Demand {
    pub request: Request,
    pub needs: Constraints,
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
        each.extend(
            self.needs
                .names_a_gpu()
                .then(|| format!(" ({})", self.needs.describe_gpu())),
        );
        each
    }
}

/// What a node is known to have. After a restart its agent says again, and its runs show again.
#[derive(Clone, Default)]
pub(crate) struct NodeContents {
    folders: BTreeMap<String, bool>,
    recently_used: VecDeque<ContentKey>,
}

impl Run {
    pub(crate) fn demand(&self) -> Option<Demand> {
        Some(Demand {
            request: self.request()?,
            needs: self.needs.clone(),
            nodes: self.terms.nodes,
        })
    }
}

impl NodeEntry {
    pub fn meets(&self, needs: &Constraints) -> bool {
        self.holds_on_disk(needs)
            && needs
                .folders
                .iter()
                .all(|folder| self.holdings.folders.get(folder) == Some(&true))
    }

    /// Unlike [`Self::meets`], it gives the benefit of the doubt.
    pub fn may_meet(&self, needs: &Constraints) -> bool {
        self.holds_on_disk(needs)
            && needs
                .folders
                .iter()
                .all(|folder| self.holdings.folders.get(folder) != Some(&false))
    }

    pub fn holds_on_disk(&self, needs: &Constraints) -> bool {
        self.disk().is_none_or(|disk| disk >= needs.disk)
    }

    pub fn disk(&self) -> Option<u64> {
        self.record
            .machine
            .as_ref()
            .map(|machine| machine.disk)
            .filter(|disk| *disk > 0)
    }

    /// As in "node-1 does not have /data mounted".
    pub fn lack(&self, needs: &Constraints) -> Option<String> {
        if !self.holds_on_disk(needs) {
            return Some(format!("has a disk of only {}", text::bytes(self.disk()?)));
        }
        needs
            .folders
            .iter()
            .find_map(|folder| match self.holdings.folders.get(folder) {
                Some(true) => None,
                Some(false) => Some(format!("does not have {folder} mounted")),
                None => Some(format!("is looking whether it has {folder} mounted")),
            })
    }

    /// How many of the bytes that the run would fetch are likely to be here.
    pub fn warmth(&self, run: &Run) -> u64 {
        run.uses
            .iter()
            .filter(|(key, _)| self.holdings.recently_used.contains(key))
            .map(|(_, bytes)| bytes)
            .sum()
    }

    pub fn note_use(&mut self, run: &Run) {
        let used = &mut self.holdings.recently_used;
        used.retain(|key| run.uses.iter().all(|(other, _)| other != key));
        used.extend(run.uses.iter().map(|(key, _)| key.clone()));
        used.drain(..used.len().saturating_sub(MAX_REMEMBERED));
    }
}

impl Planner {
    pub(crate) fn set_folders(&mut self, name: &NodeName, folders: BTreeMap<String, bool>) {
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        node.holdings.folders = folders;
        self.dirty.to_schedule.insert(node.record.compute.clone());
    }
}
