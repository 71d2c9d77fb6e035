//! A node that fails every run is always free, and would eat a whole queue. It is quarantined instead.

use runyard_proto::OutcomeKind;

use crate::{NodeName, Planner, Run, RunId, Timestamp};

const PLATFORM_FAILURES: u32 = 3;
/// A broken driver looks like the user's failure, but so does a bug.
const ANY_FAILURES: u32 = 5;
const FIRST_QUARANTINE_SECONDS: u64 = 300;
const MAX_QUARANTINE_SECONDS: u64 = 6 * 3600;
/// By how much a sibling must have outlived a failed run to show that the job itself can work.
const SURVIVAL_SECONDS: u64 = 10;

/// The failures since the node's last success. They are not stored: after a restart every node has another chance.
#[derive(Default)]
pub(crate) struct NodeHealth {
    pub failures: u32,
    of_platform: u32,
    since: Option<Timestamp>,
    quarantines: u32,
}

impl Planner {
    pub(crate) fn record_outcome(
        &mut self,
        now: Timestamp,
        id: RunId,
        node: &NodeName,
        kind: OutcomeKind,
    ) {
        let run = &self.runs[&id];
        if run.request().is_none() {
            return;
        }
        let name = self.nodes[node].agent().clone();
        let Some(agent) = self.nodes.get_mut(&name) else {
            return;
        };
        if kind == OutcomeKind::Succeeded {
            let compute = agent.record.compute.clone();
            agent.health = NodeHealth::default();
            self.compute_mut(&compute).last_success = Some(now);
            return;
        }

        let is_of_platform = kind == OutcomeKind::PlatformFailure;
        // A rank of a multi-node run may fail only because a peer has.
        let is_failure =
            is_of_platform || (kind == OutcomeKind::UserFailure && run.terms.nodes == 1);
        if !is_failure {
            return;
        }
        agent.health.failures += 1;
        agent.health.of_platform += u32::from(is_of_platform);
        agent.health.since.get_or_insert(now);

        if agent.quarantined_until.is_none() && self.should_quarantine(now, &name, run) {
            let health = &mut self.node_mut(&name).health;
            let seconds = FIRST_QUARANTINE_SECONDS
                .saturating_mul(2u64.saturating_pow(health.quarantines))
                .min(MAX_QUARANTINE_SECONDS);
            health.quarantines += 1;
            self.set_quarantine(&name, Some(now.after(seconds)));
        }
    }

    /// With no other machine to go to, failing with a reason is better than waiting.
    fn should_quarantine(&self, now: Timestamp, name: &NodeName, failed: &Run) -> bool {
        let node = &self.nodes[name];
        let health = &node.health;
        let is_elsewhere = |other: &NodeName| self.nodes[other].machine_id() != node.machine_id();
        let has_alternative = || {
            self.nodes_of(&node.record.compute)
                .any(|other| other.takes_work() && is_elsewhere(&other.record.name))
        };
        let started_at = |run: &Run| run.live_attempt().and_then(|attempt| attempt.started_at);
        let lasted = started_at(failed).map_or(0, |at| at.seconds_until(now));
        let survives = |sibling: &Run| {
            started_at(sibling)
                .is_some_and(|at| at.seconds_until(now) > 2 * lasted + SURVIVAL_SECONDS)
                && sibling.live_attempt().is_some_and(|attempt| {
                    attempt.present().all(|(_, rank)| is_elsewhere(&rank.node))
                })
        };
        let others_succeed = || {
            self.computes[&node.record.compute].last_success > health.since
                || failed
                    .child_of
                    .iter()
                    .flat_map(|child_of| self.live_children(child_of.parent))
                    .any(survives)
        };

        let is_faulty = health.of_platform >= PLATFORM_FAILURES
            || (health.failures >= ANY_FAILURES && others_succeed());
        is_faulty && has_alternative()
    }

    pub(crate) fn set_quarantine(&mut self, name: &NodeName, until: Option<Timestamp>) {
        for name in self.with_slices(name) {
            self.node_mut(&name).quarantined_until = until;
        }
    }
}
