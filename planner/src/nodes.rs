//! A node's life, from its creation to the provider's word that it is gone.

use runyard_proto::text;

use crate::{
    Capacity, ComputeName, Effect, Machine, Node, NodeName, NodeState, Planner, ProviderFailure, Refusal, SessionId,
    Timestamp, fit::Room, node::NodeEntry,
};

const LONGEST_BACKOFF_SECONDS: u64 = 300;

impl Planner {
    pub(crate) fn create_node(&mut self, now: Timestamp, compute: &ComputeName) {
        self.counters.nodes += 1;
        let node = Node {
            name: format!("{compute}-{}", self.counters.nodes).into(),
            compute: compute.clone(),
            state: NodeState::Starting { since: now },
            capacity: self.computes[compute].record.policy.node_capacity,
            machine: None,
            idle_since: None,
        };
        self.restore_node(now, node);
    }

    pub(crate) fn restore_node(&mut self, now: Timestamp, mut node: Node) {
        let compute = self.compute_mut(&node.compute);
        compute.nodes.insert(node.name.clone());
        let provider = compute.record.policy.provider.clone();
        match node.state {
            NodeState::Starting { .. } => {
                node.state = NodeState::Starting { since: now };
                self.touched.effects.push(Effect::CreateNode { node: node.name.clone(), provider });
            }
            NodeState::Connected | NodeState::Unreachable { .. } => node.state = NodeState::Unreachable { since: now },
            NodeState::Releasing { .. } => {
                self.touched.effects.push(Effect::DeleteNode { node: node.name.clone(), provider });
            }
        }
        self.touched.node(&node);
        self.nodes.insert(node.name.clone(), NodeEntry::new(node));
    }

    pub(crate) fn is_current(&self, node: &NodeName, session: SessionId) -> bool {
        self.nodes.get(node).is_some_and(|node| node.session == Some(session))
    }

    pub(crate) fn connect(
        &mut self,
        now: Timestamp,
        name: &NodeName,
        session: SessionId,
        machine: Machine,
    ) -> Result<(), Refusal> {
        let Some(node) = self.nodes.get_mut(name).filter(|node| !node.is_releasing()) else {
            return Err(Refusal::NodeReleased(name.clone()));
        };
        let first_time = node.is_starting();
        node.session = Some(session);
        node.record.state = NodeState::Connected;
        // Live attempts were booked against the old figures.
        if node.runs.is_empty() {
            let size = self.computes[&node.record.compute].record.policy.node_capacity;
            node.record.capacity = Capacity {
                cpu_millis: size.cpu_millis.min(machine.cpu_millis).max(1),
                memory: size.memory.min(machine.memory),
                gpus: size.gpus.min(machine.gpus.len() as u32),
            };
            node.room = Room::empty(node.record.capacity);
            node.record.machine = Some(machine);
            node.record.idle_since.get_or_insert(now);
        }
        self.touched.node(&node.record);
        let compute = node.record.compute.clone();
        if first_time && self.compute_mut(&compute).record.failure.take().is_some() {
            self.touched.compute(&compute);
        }
        Ok(())
    }

    pub(crate) fn disconnect(&mut self, now: Timestamp, name: &NodeName) {
        let node = self.node_mut(name);
        node.session = None;
        node.record.state = NodeState::Unreachable { since: now };
    }

    pub(crate) fn set_unready(&mut self, name: &NodeName, unready: Option<String>) {
        self.node_mut(name).unready = unready;
    }

    pub(crate) fn expire_node(&mut self, now: Timestamp, name: &NodeName) {
        match self.nodes.get(name).map(|node| &node.record.state) {
            Some(NodeState::Starting { .. }) => {
                let limit = text::seconds(self.settings.node_start_timeout_seconds);
                self.fail_start(now, name, format!("the agent of {name} did not connect within {limit}"));
            }
            Some(NodeState::Unreachable { .. }) => {
                let limit = text::seconds(self.settings.node_lost_after_seconds);
                self.lose_node(now, name, &format!("its agent was silent for {limit}"));
            }
            _ => {}
        }
    }

    pub(crate) fn fail_start(&mut self, now: Timestamp, name: &NodeName, error: String) {
        let Some(node) = self.nodes.get(name).filter(|node| node.is_starting()) else { return };
        let compute = node.record.compute.clone();
        self.release(name, "it did not start");
        let failure = &mut self.compute_mut(&compute).record.failure;
        let in_a_row = failure.as_ref().map_or(0, |failure| failure.in_a_row) + 1;
        let retry_at = now.after(2u64.saturating_pow(in_a_row).min(LONGEST_BACKOFF_SECONDS));
        *failure = Some(ProviderFailure { error, in_a_row, retry_at });
        self.touched.compute(&compute);
    }

    pub(crate) fn lose_node(&mut self, now: Timestamp, name: &NodeName, why: &str) {
        let runs = self.nodes[name].runs.iter().copied().collect();
        self.lose_attempts(now, name, runs, &format!("Node {name} was lost: {why}."));
        self.release(name, why);
    }

    /// The node must have no runs.
    pub(crate) fn release(&mut self, name: &NodeName, why: &str) {
        let node = self.node_mut(name);
        node.session = None;
        node.record.state = NodeState::Releasing { why: why.into() };
        let provider = self.computes[&self.nodes[name].record.compute].record.policy.provider.clone();
        self.touched.effects.push(Effect::DeleteNode { node: name.clone(), provider });
    }

    pub(crate) fn forget_node(&mut self, name: &NodeName) {
        if self.nodes.get(name).is_some_and(NodeEntry::is_releasing)
            && let Some(node) = self.nodes.remove(name)
        {
            self.compute_mut(&node.record.compute).nodes.remove(name);
            self.touched.node(&node.record);
        }
    }

    /// Marks the node as changed.
    fn node_mut(&mut self, name: &NodeName) -> &mut NodeEntry {
        let node = self.nodes.get_mut(name).expect("callers have looked the node up");
        self.touched.node(&node.record);
        node
    }
}
