//! A node's life, from its creation until the provider confirms that it is gone.

use runyard_proto::WithheldGpu;
use runyard_text as text;

use crate::{
    Capacity, ComputeName, Effect, LostNode, Machine, Node, NodeName, NodeState, Planner,
    ProviderFailure, Refusal, SessionId, Timestamp, model::node::NodeEntry,
    placement::fit::FreeCapacity,
};

const MAX_BACKOFF_SECONDS: u64 = 300;

impl NodeEntry {
    /// Takes in the machine that a connecting agent describes. `size` is the compute's.
    fn update_machine(&mut self, now: Timestamp, machine: Machine, size: Capacity) {
        // Shares were booked against the old figures, so a node that is in use keeps them.
        if self.is_used() {
            let gone = WithheldGpu {
                reason: "is no longer offered by the agent".into(),
                is_broken: true,
            };
            let known = self.record.machine.iter().flat_map(|known| &known.gpus);
            self.vanished = known
                .filter(|gpu| !machine.gpus.contains(gpu))
                .map(|gpu| (gpu.clone(), gone.clone()))
                .collect();
            return;
        }

        self.vanished.clear();
        // A pod's agent is in a container of its own, and cannot see the resources of the job's container.
        if self.record.purpose.is_none() {
            self.record.capacity = machine.capacity_within(size);
        }
        self.free_capacity = FreeCapacity::empty(self.record.capacity);
        self.record.machine = Some(machine);
        self.record.idle_since.get_or_insert(now);
    }
}

impl Planner {
    pub(crate) fn create_node(&mut self, now: Timestamp, compute: &ComputeName) {
        let name = self.next_node_name(compute);
        let state = NodeState::Starting { since: now };
        let node = Node::new(now, name, &self.computes[compute].record, state);
        self.restore_node(now, node);
    }

    pub(crate) fn next_node_name(&mut self, compute: &ComputeName) -> NodeName {
        self.counters.nodes += 1;
        self.free_node_name(&format!("{compute}-{}", self.counters.nodes))
    }

    /// A slice must be restored after its host.
    pub(crate) fn restore_node(&mut self, now: Timestamp, mut node: Node) {
        node.created_at.get_or_insert(now);
        if let Some(host) = node.host.as_ref().and_then(|host| self.nodes.get_mut(host)) {
            host.slices.insert(node.name.clone());
            host.free_capacity.take(node.capacity.as_share());
        }
        let compute = self.compute_mut(&node.compute);
        compute.nodes.insert(node.name.clone());
        let provider = compute.record.policy.provider.clone().unwrap_or_default();
        match node.state {
            NodeState::Starting { .. } => {
                node.state = NodeState::Starting { since: now };
                self.dirty.effects.push(Effect::CreateNode {
                    node: node.name.clone(),
                    provider,
                });
            }
            NodeState::Connected | NodeState::Unreachable { .. } => {
                node.state = NodeState::Unreachable { since: now }
            }
            NodeState::Lost => {}
            NodeState::Releasing { .. } => {
                self.dirty.effects.push(Effect::DeleteNode {
                    node: node.name.clone(),
                    provider,
                });
            }
        }

        self.dirty.node(&node);
        let name = node.name.clone();
        let abandoned = node.abandoned.clone();
        self.nodes.insert(NodeEntry::new(node));
        for attempt in abandoned {
            self.book(&name, attempt.request, &attempt.gpus);
        }
    }

    pub(crate) fn is_current(&self, node: &NodeName, session: SessionId) -> bool {
        self.nodes
            .get(node)
            .is_some_and(|node| node.session == Some(session))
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
        if node.latest_session >= Some(session) {
            return Err(Refusal::StaleSession(name.clone()));
        }

        let first_time = node.is_starting();
        let is_pod = node.record.purpose.is_some();
        let size = self.computes[&node.record.compute]
            .record
            .policy
            .node_capacity;
        // A job that takes the whole node would otherwise silently run without the GPUs that it pays for.
        if first_time && size.gpus != u32::MAX && machine.gpus.len() < size.gpus as usize {
            let found = text::counted(machine.gpus.len(), "GPU");
            let wanted = size.gpus;
            let error = format!(
                "{name} found {found}, and its size has {wanted}; check the NVIDIA driver in its image"
            );
            self.fail_start(now, name, error);
            return Ok(());
        }

        node.session = Some(session);
        node.latest_session = Some(session);
        node.record.state = NodeState::Connected;
        if first_time {
            node.first_connected_at.get_or_insert(now);
        }
        node.update_machine(now, machine, size);
        self.dirty.node(&node.record);

        if first_time && !is_pod {
            self.fail_oversized(now, name);
        }
        for slice in self.nodes[name].slices.clone() {
            let slice = self.node_mut(&slice);
            slice.session = Some(session);
            slice.record.state = NodeState::Connected;
        }
        Ok(())
    }

    pub(crate) fn disconnect(&mut self, now: Timestamp, name: &NodeName) {
        let node = self.node_mut(name);
        node.session = None;
        node.record.state = NodeState::Unreachable { since: now };
    }

    pub(crate) fn set_unready(&mut self, name: &NodeName, unready: Option<String>) {
        let node = self.node_mut(name);
        node.unready = unready;
        if node.unready.is_some() || node.has_been_ready || node.is_releasing() {
            return;
        }
        node.has_been_ready = true;
        let compute = node.record.compute.clone();
        let cleared_failure = self.compute_mut(&compute).record.failure.take();
        if cleared_failure.is_some() {
            self.dirty.compute(&compute);
        }
    }

    pub(crate) fn expire_node(&mut self, now: Timestamp, name: &NodeName) {
        match self.nodes.get(name).map(|node| &node.record.state) {
            Some(NodeState::Starting { .. }) => {
                let limit = text::seconds(self.start_timeout(name));
                let hint = if self.policy_of(name).pods.is_some() {
                    " (`kubectl get events` may say why)"
                } else {
                    ""
                };
                let error = format!("the agent of {name} did not connect within {limit}{hint}");
                self.fail_start(now, name, error);
            }
            Some(NodeState::Unreachable { .. }) => {
                let limit = text::seconds(self.settings.node_lost_after_seconds);
                self.lose_node(now, name, &format!("its agent was silent for {limit}"));
            }
            _ => {}
        }
    }

    pub(crate) fn start_timeout(&self, name: &NodeName) -> u64 {
        self.policy_of(name)
            .start_timeout_seconds
            .unwrap_or(self.settings.node_start_timeout_seconds)
    }

    /// Drains or resumes the node and its slices. Either ends a quarantine.
    pub(crate) fn drain(
        &mut self,
        name: NodeName,
        compute: ComputeName,
        drained: bool,
    ) -> Result<(), Refusal> {
        if self
            .nodes
            .get(&name)
            .is_none_or(|node| node.record.compute != compute)
        {
            return Err(Refusal::UnknownNode {
                node: name,
                compute,
            });
        }
        for name in self.with_slices(&name) {
            let node = self.node_mut(&name);
            node.record.drained = drained;
            node.quarantined_until = None;
            node.health = Default::default();
        }
        Ok(())
    }

    pub(crate) fn lose_if_unreachable(&mut self, now: Timestamp, name: &NodeName) {
        if self
            .nodes
            .get(name)
            .is_some_and(|node| matches!(node.record.state, NodeState::Unreachable { .. }))
        {
            self.lose_node(now, name, "its machine is gone");
        }
    }

    pub(crate) fn fail_start(&mut self, now: Timestamp, name: &NodeName, error: String) {
        let Some(node) = self.nodes.get(name).filter(|node| node.is_starting()) else {
            return;
        };
        let compute = node.record.compute.clone();
        self.release(name, "it did not start");
        self.note_failure(now, &compute, error);
    }

    /// Nodes that were asked for together and fail together are one failure.
    pub(crate) fn note_failure(&mut self, now: Timestamp, compute: &ComputeName, error: String) {
        let failure = &mut self.compute_mut(compute).record.failure;
        let in_a_row = failure
            .as_ref()
            .map_or(1, |last| last.in_a_row + u32::from(last.retry_at <= now));
        let retry_at = now.after(2u64.saturating_pow(in_a_row).min(MAX_BACKOFF_SECONDS));
        *failure = Some(ProviderFailure {
            error,
            in_a_row,
            retry_at,
        });
        self.dirty.compute(compute);
    }

    pub(crate) fn lose_node(&mut self, now: Timestamp, name: &NodeName, why: &str) {
        let runs = self.nodes[name].runs.iter().copied().collect();
        let abandoned_before = self.nodes[name].record.abandoned.len();
        self.lose_attempts(now, name, runs, &format!("Node {name} was lost: {why}."));
        let Node { compute, host, .. } = &self.nodes[name].record;
        if host.is_none() {
            self.dirty.lost.push(LostNode {
                node: name.clone(),
                compute: compute.clone(),
                why: why.into(),
            });
        }
        if self.provider_of(name).is_some() {
            self.release(name, why);
            return;
        }
        let node = &mut self.node_mut(name).record;
        node.state = NodeState::Lost;
        for attempt in &mut node.abandoned[abandoned_before..] {
            attempt.may_return = true;
        }
    }

    /// `None` for an attached machine or a slice of one.
    pub(crate) fn provider_of(&self, name: &NodeName) -> Option<&String> {
        let provider = self.policy_of(name).provider.as_ref()?;
        self.nodes[name].record.host.is_none().then_some(provider)
    }

    /// Neither the node nor its slices may have runs. A node that no provider made is only forgotten.
    pub(crate) fn release(&mut self, name: &NodeName, why: &str) {
        for slice in self.nodes[name].slices.clone() {
            self.release(&slice, why);
        }
        let node = self.node_mut(name);
        node.session = None;
        node.record.state = NodeState::Releasing { why: why.into() };
        match self.provider_of(name).cloned() {
            Some(provider) => self.dirty.effects.push(Effect::DeleteNode {
                node: name.clone(),
                provider,
            }),
            None => self.forget_node(name),
        }
    }

    pub(crate) fn forget_node(&mut self, name: &NodeName) {
        if !self.nodes.get(name).is_some_and(NodeEntry::is_releasing) {
            return;
        }
        self.dirty.spans.push(self.span_of(&self.nodes[name]));
        self.return_to_host(name);
        self.free_abandoned(name, |_| true);
        if let Some(node) = self.nodes.remove(name) {
            self.compute_mut(&node.record.compute).nodes.remove(name);
            self.dirty.node(&node.record);
            self.dirty.forgotten.push(name.clone());
        }
    }

    /// Marks the node as changed.
    pub(crate) fn node_mut(&mut self, name: &NodeName) -> &mut NodeEntry {
        let node = self
            .nodes
            .get_mut(name)
            .expect("callers have looked the node up");
        self.dirty.node(&node.record);
        node
    }
}
