//! The nodes, with an index by free capacity, so that placing a run looks at few of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
};

use crate::{
    Capacity, ComputeName, NodeName, Request, model::node::NodeEntry, placement::fit::FreeCapacity,
};

/// A node leaves the index whenever it may be changed, and [`Self::refresh`] puts it back.
#[derive(Default)]
pub(crate) struct NodeIndex {
    nodes: BTreeMap<NodeName, NodeEntry>,
    indexes: BTreeMap<ComputeName, Index>,
    stale: BTreeSet<NodeName>,
}

/// Each node's capacity, by its free CPUs and memory.
type Level = BTreeMap<(u64, u64, NodeName), Capacity>;

/// Lists the nodes that take work, or are starting.
#[derive(Default)]
struct Index {
    /// By free GPUs, and whether the node is empty.
    levels: BTreeMap<(u32, bool), Level>,
    /// Nodes whose free capacity does not say what they could take: they are starting, or have slices or shared GPUs.
    irregular: BTreeSet<NodeName>,
}

impl Index {
    fn set(&mut self, node: &NodeEntry, is_listed: bool) {
        if !(node.takes_work() || node.is_starting()) {
            return;
        }
        let name = node.record.name.clone();
        let FreeCapacity {
            capacity,
            free,
            shared,
        } = &node.free_capacity;
        if node.is_starting() || !node.slices.is_empty() || !shared.is_empty() {
            if is_listed {
                self.irregular.insert(name);
            } else {
                self.irregular.remove(&name);
            }
            return;
        }

        let is_empty = free == capacity;
        let level = self.levels.entry((free.gpus, is_empty)).or_default();
        let key = (free.cpu_millis, free.memory, name);
        if is_listed {
            level.insert(key, *capacity);
        } else {
            level.remove(&key);
        }
    }
}

impl Deref for NodeIndex {
    type Target = BTreeMap<NodeName, NodeEntry>;

    fn deref(&self) -> &Self::Target {
        &self.nodes
    }
}

impl NodeIndex {
    pub fn get_mut(&mut self, name: &NodeName) -> Option<&mut NodeEntry> {
        let node = self.nodes.get_mut(name)?;
        let was_indexed = self.stale.insert(name.clone());
        if was_indexed && let Some(index) = self.indexes.get_mut(&node.record.compute) {
            index.set(node, false);
        }
        Some(node)
    }

    pub fn insert(&mut self, node: NodeEntry) {
        self.remove(&node.record.name);
        self.stale.insert(node.record.name.clone());
        self.nodes.insert(node.record.name.clone(), node);
    }

    pub fn remove(&mut self, name: &NodeName) -> Option<NodeEntry> {
        self.get_mut(name)?;
        self.nodes.remove(name)
    }

    pub fn refresh(&mut self) {
        for name in std::mem::take(&mut self.stale) {
            if let Some(node) = self.nodes.get(&name) {
                let index = self.indexes.entry(node.record.compute.clone()).or_default();
                index.set(node, true);
            }
        }
    }

    /// Every node that takes work and has capacity for the request, the fullest first, and some that may not.
    pub fn with_capacity_for(
        &self,
        compute: &ComputeName,
        request: Request,
    ) -> impl Iterator<Item = &NodeEntry> {
        let (gpus, cpu_millis) = match request {
            Request::WholeNode | Request::OnInstance | Request::Nothing => (0, 0),
            Request::Share {
                gpus, cpu_millis, ..
            } => (gpus, cpu_millis.unwrap_or(1)),
        };
        let levels = self
            .index(compute)
            .into_iter()
            .flat_map(move |index| index.levels.range((gpus, false)..))
            .filter(move |((_, is_empty), _)| *is_empty || request != Request::WholeNode);
        let start = (cpu_millis, 0, NodeName::from(""));
        let regular = levels.flat_map(move |(&(gpus, _), level)| {
            level.range(&start..).filter_map(move |(key, capacity)| {
                let &(cpu_millis, memory, ref name) = key;
                let free = Capacity {
                    cpu_millis,
                    memory,
                    gpus,
                };
                let free_capacity = FreeCapacity {
                    free,
                    ..FreeCapacity::empty(*capacity)
                };
                free_capacity
                    .fit(request)
                    .is_ok()
                    .then(|| &self.nodes[name])
            })
        });
        self.irregular(compute).chain(regular)
    }

    /// Every node that takes work or is starting.
    pub fn emptiest_first(&self, compute: &ComputeName) -> impl Iterator<Item = &NodeEntry> {
        let regular = self
            .index(compute)
            .into_iter()
            .flat_map(|index| index.levels.values().flatten())
            .rev();
        self.irregular(compute)
            .chain(regular.map(|((.., name), _)| &self.nodes[name]))
    }

    pub fn has_starting(&self, compute: &ComputeName) -> bool {
        self.irregular(compute).any(NodeEntry::is_starting)
    }

    fn irregular(&self, compute: &ComputeName) -> impl Iterator<Item = &NodeEntry> + use<'_> {
        self.index(compute)
            .into_iter()
            .flat_map(|index| &index.irregular)
            .map(|name| &self.nodes[name])
    }

    fn index(&self, compute: &ComputeName) -> Option<&Index> {
        debug_assert!(
            self.stale.is_empty(),
            "nodes have changed since the last refresh"
        );
        self.indexes.get(compute)
    }
}
