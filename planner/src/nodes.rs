//! A node's life, from its creation to the provider's word that it is gone.

use runyard_proto::{WithheldGpu, text};

use crate::{
    ComputeName, Effect, LostNode, Machine, Node, NodeName, NodeState, Planner, ProviderFailure,
    Refusal, SessionId, Timestamp, fit::FreeCapacity, node::NodeEntry,
};

const MAX_BACKOFF_SECONDS: u64 = 300;

impl Planner {
    pub(crate) fn create_node(&mut self, now: Timestamp, compute: &ComputeName) {
        let name = self.next_node_name(compute);
        self.restore_node(
            now,
            Node::new(
                now,
                name,
                &self.computes[compute].record,
                NodeState::Starting { since: now },
            ),
        );
    }

    pub(crate) fn next_node_name(&mut self, compute: &ComputeName) -> NodeName {
        self.counters.nodes += 1;
        self.free_node_name(&format!("{compute}-{}", self.counters.nodes))
    }

    /// A slice comes after its host.
    pub(crate) fn restore_node(&mut self, now: Timestamp, mut node: Node) {
        node.created_at.get_or_insert(now);
        if let Some(host) = node.host.as_ref().and_then(|host| self.nodes.get_mut(host)) {
            host.slices.insert(node.name.clone());
            host.room.take(node.capacity.as_share());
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
        let (name, abandoned) = (node.name.clone(), node.abandoned.clone());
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
        let (first_time, is_pod) = (node.is_starting(), node.record.purpose.is_some());
        let size = self.computes[&node.record.compute]
            .record
            .policy
            .node_capacity;
        // A job that takes the whole node would otherwise run without them, in silence and at their price.
        if first_time && size.gpus != u32::MAX && machine.gpus.len() < size.gpus as usize {
            let (found, wanted) = (text::counted(machine.gpus.len(), "GPU"), size.gpus);
            self.fail_start(
                now,
                name,
                format!("{name} found {found}, and its size has {wanted}; check the NVIDIA driver in its image"),
            );
            return Ok(());
        }
        (node.session, node.latest_session) = (Some(session), Some(session));
        node.record.state = NodeState::Connected;
        node.first_connected_at = node.first_connected_at.or(first_time.then_some(now));
        let known = node.record.machine.iter().flat_map(|known| &known.gpus);
        let gone = WithheldGpu {
            reason: "is no longer offered by the agent".into(),
            is_broken: true,
        };
        node.vanished = known
            .filter(|gpu| !machine.gpus.contains(gpu))
            .map(|gpu| (gpu.clone(), gone.clone()))
            .collect();
        // Shares were booked against the old figures.
        if !node.is_used() {
            node.vanished.clear();
            // A pod's agent is in a container of its own, and sees nothing of what the job's has.
            node.record.capacity = if is_pod {
                node.record.capacity
            } else {
                machine.capacity_within(size)
            };
            node.room = FreeCapacity::empty(node.record.capacity);
            node.record.machine = Some(machine);
            node.record.idle_since.get_or_insert(now);
        }
        self.dirty.node(&node.record);
        if first_time && !is_pod {
            self.fail_oversized(now, name);
        }
        for slice in self.nodes[name].slices.clone() {
            let slice = self.node_mut(&slice);
            (slice.session, slice.record.state) = (Some(session), NodeState::Connected);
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
        if self.compute_mut(&compute).record.failure.take().is_some() {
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
                self.fail_start(
                    now,
                    name,
                    format!("the agent of {name} did not connect within {limit}{hint}"),
                );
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

    /// With its slices.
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
            (node.record.drained, node.quarantined_until, node.health) =
                (drained, None, Default::default());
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
        let (runs, before) = (
            self.nodes[name].runs.iter().copied().collect(),
            self.nodes[name].record.abandoned.len(),
        );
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
            return self.release(name, why);
        }
        let node = &mut self.node_mut(name).record;
        node.state = NodeState::Lost;
        node.abandoned[before..]
            .iter_mut()
            .for_each(|attempt| attempt.may_return = true);
    }

    /// `None` for an attached machine or a slice of one.
    pub(crate) fn provider_of(&self, name: &NodeName) -> Option<&String> {
        self.policy_of(name)
            .provider
            .as_ref()
            .filter(|_| self.nodes[name].record.host.is_none())
    }

    /// Neither the node nor its slices may have runs. One that no provider made is only forgotten.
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
