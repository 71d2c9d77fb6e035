//! Stopping an attempt so that its run is queued again.

use runyard_proto::Phase;

use crate::{
    Attempt, Interruption, NodeName, Planner, Refusal, Run, RunId, Timestamp, queue::Group,
};

impl Run {
    /// Whether stopping it now would lead to another attempt.
    fn can_be_interrupted(&self) -> bool {
        let is_at_work =
            |attempt: &Attempt| !attempt.is_winding_down() && attempt.phase() <= Phase::Running;
        self.request().is_some()
            && self.stop.is_none()
            && self.live_attempt().is_some_and(is_at_work)
    }

    /// For the sake of another run.
    pub(crate) fn is_preemptible(&self) -> bool {
        self.terms.is_spot
            && self.can_be_interrupted()
            && self
                .live_attempt()
                .is_some_and(|it| it.safe_until.is_none())
    }
}

impl Planner {
    pub(crate) fn may_preempt(&self, waiting: &Group) -> bool {
        !waiting.is_spot && self.spot_ranks > 0
    }

    /// Returns whether it could be.
    pub(crate) fn preempt(&mut self, id: RunId, why: String) -> bool {
        if !self.run(id).is_some_and(Run::can_be_interrupted) {
            return false;
        }
        if let Some(attempt) = self.run_mut(id).live_attempt_mut() {
            attempt.interruption = Some(Interruption::Preempted(why));
        }
        self.tell_ranks(id);
        true
    }

    pub(crate) fn preempt_on_request(&mut self, id: RunId) -> Result<(), Refusal> {
        self.preempt(id, "on request".into())
            .then_some(())
            .ok_or(Refusal::NotPreemptible)
    }

    /// An attached machine takes work again when its agent says so. A provider's node goes once it is empty.
    pub(crate) fn evict(&mut self, name: &NodeName) {
        let has_provider = self.provider_of(name).is_some();
        self.node_mut(name).is_evicted = has_provider;
        for node in self.with_slices(name) {
            for id in self.nodes[&node].runs.clone() {
                self.vacate(
                    id,
                    &node,
                    format!("because node {name} is being taken away"),
                );
            }
        }
    }

    /// A run that can do without its rank there goes on.
    pub(crate) fn vacate(&mut self, id: RunId, node: &NodeName, why: String) {
        let attempt = self.runs[&id].live_attempt();
        if !attempt.is_some_and(|it| {
            it.rank_on(node)
                .is_some_and(|rank| it.ranks[rank].is_optional())
        }) {
            self.preempt(id, why);
        }
    }

    /// Ends what the live attempt was promised, or had promised, until now.
    pub(crate) fn expire_promises(&mut self, now: Timestamp, id: RunId) {
        let Some(attempt) = self.run_mut(id).live_attempt_mut() else {
            return;
        };
        let is_exposed = attempt.safe_until.take_if(|until| *until <= now).is_some();
        let due = attempt.backfill_deadline.take_if(|(_, at)| *at <= now);
        if is_exposed {
            self.dirty
                .to_schedule
                .insert(self.runs[&id].compute.clone());
        }
        if let Some(head) = due
            .and_then(|(head, _)| self.run(head))
            .filter(|head| head.live_attempt().is_none())
        {
            let name = head.name_in_reason_of(&self.runs[&id]);
            self.preempt(
                id,
                format!("for {name}, whose nodes it had borrowed for longer than planned"),
            );
        }
    }
}
