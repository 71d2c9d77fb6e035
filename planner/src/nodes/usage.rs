//! What usage accounting needs to know of nodes. An attempt carries its own figures.

use crate::{ComputeName, NodeName, NodeState, Planner, Timestamp, model::node::NodeEntry};

/// A node, from its creation on.
#[derive(Clone, Debug)]
pub struct NodeSpan {
    pub node: NodeName,
    pub compute: ComputeName,
    pub since: Timestamp,
    pub gpus: u32,
    pub price: Option<f64>,
    /// For a slice: its machine's compute, and how much of that machine it is.
    pub part_of: Option<(ComputeName, f64)>,
    /// Empty unless it is being released.
    pub why_released: String,
}

impl Planner {
    pub fn node_spans(&self) -> Vec<NodeSpan> {
        self.nodes.values().map(|node| self.span_of(node)).collect()
    }

    pub(crate) fn span_of(&self, NodeEntry { record: node, .. }: &NodeEntry) -> NodeSpan {
        let host = node.host.as_ref().map(|host| &self.nodes[host].record);
        // A node that never connected may never have had a machine.
        let has_machine = node.machine.is_some();
        NodeSpan {
            node: node.name.clone(),
            compute: node.compute.clone(),
            since: node.created_at.unwrap_or(Timestamp(0)),
            gpus: if has_machine { node.capacity.gpus } else { 0 },
            price: if has_machine { node.price } else { None },
            part_of: host.map(|host| (host.compute.clone(), node.capacity.part_of(host.capacity))),
            why_released: if let NodeState::Releasing { why } = &node.state {
                why.clone()
            } else {
                String::new()
            },
        }
    }
}
