//! Stopping an attempt so that its run is queued again.

use runyard_proto::Phase;

use crate::{
    Attempt, Interruption, NodeName, Planner, Refusal, Run, RunId, Timestamp, queue::groups::Group,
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

    /// Whether it may be preempted for another run.
    pub(crate) fn is_preemptible(&self) -> bool {
        self.terms.is_spot
            && self.can_be_interrupted()
            && self
                .live_attempt()
                .is_some_and(|attempt| attempt.safe_until.is_none())
    }
}

impl Planner {
    pub(crate) fn may_preempt(&self, waiting: &Group) -> bool {
        !waiting.is_spot && self.spot_ranks > 0
    }

    /// Returns whether the run could be preempted.
    pub(crate) fn preempt(&mut self, id: RunId, why: String) -> bool {
        if !self.run(id).is_some_and(Run::can_be_interrupted) {
            return false;
        }
        if let Some(attempt) = self.run_mut(id).live_attempt_mut() {
            attempt.interruption = Some(Interruption::Preempted(why));
        }
        self.notify_ranks(id);
        true
    }

    pub(crate) fn preempt_on_request(&mut self, id: RunId) -> Result<(), Refusal> {
        let was_preempted = self.preempt(id, "on request".into());
        if was_preempted {
            Ok(())
        } else {
            Err(Refusal::NotPreemptible)
        }
    }

    /// An attached machine takes work again when its agent says so. A provider's node goes once it is empty.
    pub(crate) fn evict(&mut self, name: &NodeName) {
        let has_provider = self.provider_of(name).is_some();
        self.node_mut(name).is_evicted = has_provider;
        for node in self.with_slices(name) {
            for id in self.nodes[&node].runs.clone() {
                let why = format!("because node {name} is being taken away");
                self.vacate(id, &node, why);
            }
        }
    }

    /// Preempts the run, unless its rank on the node is optional.
    pub(crate) fn vacate(&mut self, id: RunId, node: &NodeName, why: String) {
        if let Some(attempt) = self.runs[&id].live_attempt()
            && let Some(number) = attempt.rank_on(node)
            && attempt.ranks[number].is_optional()
        {
            return;
        }
        self.preempt(id, why);
    }

    /// Ends the live attempt's protection from preemption, and enforces its backfill deadline, if either is due.
    pub(crate) fn expire_attempt_deadlines(&mut self, now: Timestamp, id: RunId) {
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
        if let Some((head, _)) = due
            && let Some(head) = self.run(head)
            && head.live_attempt().is_none()
        {
            let name = head.name_in_reason_of(&self.runs[&id]);
            let why = format!("for {name}, whose nodes it had borrowed for longer than planned");
            self.preempt(id, why);
        }
    }
}
