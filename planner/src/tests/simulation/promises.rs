//! The promises of docs/reliability.md that the planner has a part in.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{Phase, RunStatus};

use super::{
    LIMITED, QUOTA, Simulation,
    agent::{Id, is_spare},
};
use crate::{
    Changes, NodeName, Request, Run, RunId, RunName, Timestamp, fit::FreeCapacity,
    tests::world::SETTINGS,
};

/// How many different texts [`Oracle::events`] can hold.
pub const KINDS_OF_EVENT: usize = 22;

/// What really happened.
#[derive(Default)]
pub struct Oracle {
    pub acknowledged: Vec<(RunId, RunName)>,
    pub starts: Vec<(NodeName, Id)>,
    /// Ranks that have had their image and data, and ranks whose command has succeeded.
    pub ready: BTreeSet<Id>,
    pub successes: BTreeSet<Id>,
    /// Attempts that died with their machine.
    pub wiped: BTreeSet<Id>,
    /// When each node's hello was last accepted.
    pub heard_at: BTreeMap<NodeName, Timestamp>,
    pub events: BTreeSet<&'static str>,
}

impl Oracle {
    pub fn note_start(&mut self, node: &NodeName, id: Id, nodes: u32) {
        let are_all_ready = (0..nodes).all(|rank| self.ready.contains(&(id.0, id.1, rank)));
        assert!(
            nodes == 1 || are_all_ready,
            "{id:?} started before its peers were ready"
        );
        let is_repeated =
            self.starts.iter().any(|(_, other)| *other == id) && !self.wiped.contains(&id);
        assert!(!is_repeated, "{id:?} was started twice");
        self.starts.push((node.clone(), id));
    }
}

impl Simulation {
    /// After every step.
    pub(super) fn check_promises(&self) {
        for (id, name) in &self.oracle.acknowledged {
            assert!(
                self.stored
                    .runs
                    .get(id)
                    .is_some_and(|run| run.name == *name),
                "{name} is lost"
            );
        }
        let mut gpus = BTreeMap::<_, u32>::new();
        for (name, agent) in &self.agents {
            let node = self
                .stored
                .nodes
                .get(name)
                .unwrap_or_else(|| panic!("the machine of {name} is leaked"));
            let mut room = FreeCapacity::empty(node.capacity);
            for (id, held) in agent
                .held
                .iter()
                .filter(|(_, held)| held.phase == Phase::Running)
            {
                let run = &self.stored.runs[&id.0];
                for gpu in &held.assignment.gpu_uuids {
                    let taken = gpus.entry((&agent.machine.id, gpu)).or_default();
                    *taken += run.request().and_then(Request::fraction).unwrap_or(1000);
                    assert!(*taken <= 1000, "too many commands run on {gpu}");
                }
                if let Some(mut request) = run.request() {
                    if ["halves", "wholes"].contains(&run.compute.as_str())
                        && request == Request::WholeNode
                    {
                        let (cpus, gpus) = (
                            held.assignment.cpu_limit * 1000.0,
                            held.assignment.gpu_uuids.len() as u32,
                        );
                        request = Request::Share {
                            cpu_millis: Some(cpus as u64),
                            memory: held.assignment.memory_limit,
                            gpus,
                            gpu_thousandths: 0,
                        };
                    }
                    assert_eq!(room.fit(request), Ok(()), "{name} runs more than it holds");
                    room.book(
                        request,
                        &held
                            .assignment
                            .gpu_uuids
                            .iter()
                            .map(|it| it.as_str().into())
                            .collect::<Vec<_>>(),
                    );
                }
            }
        }
    }

    /// Before the changes are stored.
    pub(super) fn check_decision(&mut self, changes: &Changes, scheduler_start: Timestamp) {
        for run in &changes.runs {
            let before = self
                .stored
                .runs
                .get(&run.id)
                .map_or(Vec::new(), |old| old.attempts.clone());
            for (index, old) in before.iter().enumerate() {
                for rank in (0..old.ranks.len()).filter(|rank| old.ranks[*rank].left_at.is_none()) {
                    let event = self.check_cause(run, index, rank, scheduler_start);
                    self.oracle.events.extend(event);
                }
                let event = match (&old.end, &run.attempts[index].end) {
                    (None, Some(end)) if end.reason.contains("environment was not built") => {
                        Some("a failed build")
                    }
                    (None, Some(end)) if end.reason.starts_with("Preempted") => {
                        // It may have been queued again and cancelled within one batch.
                        let may_end = run.stop.is_some() || run.environment.is_some();
                        assert!(
                            may_end
                                || run
                                    .end
                                    .as_ref()
                                    .is_none_or(|end| end.status == RunStatus::Canceled
                                        && !end.reason.contains("Preempted")),
                            "{} ended of a preemption",
                            run.name
                        );
                        let is_for_another = end.reason.starts_with("Preempted for")
                            && !end.reason.contains("borrowed");
                        assert!(
                            run.terms.is_spot || !is_for_another,
                            "{} is no spot run",
                            run.name
                        );
                        Some(if is_for_another {
                            "a spot run preempted for another"
                        } else {
                            "an eviction or a rehearsal"
                        })
                    }
                    (Some(old), new) if new.as_ref() != Some(old) => {
                        assert_eq!(
                            index + 1,
                            before.len(),
                            "a replaced attempt of {} came back",
                            run.name
                        );
                        Some("an attempt that returned and was kept")
                    }
                    _ => None,
                };
                self.oracle.events.extend(event);
            }
            if let Some(end) = run
                .end
                .as_ref()
                .filter(|end| end.status == RunStatus::Completed && !run.is_controlled())
            {
                let (verdict, lost) = end
                    .reason
                    .split_once(" It went on without")
                    .unwrap_or((&end.reason, ""));
                assert_eq!(
                    verdict,
                    format!("Attempt {} said Succeeded.", run.attempts.len()),
                    "whose result counts"
                );
                let has_done_its_part = |rank| {
                    let id = (run.id, run.attempts.len() as u32, rank);
                    let has_started =
                        || self.oracle.starts.iter().any(|(_, started)| *started == id);
                    self.oracle.successes.contains(&id) || (is_spare(id) && has_started())
                };
                assert!(
                    (0..run.terms.nodes).all(has_done_its_part),
                    "{} completed without a rank",
                    run.name
                );
                self.oracle
                    .events
                    .extend((!lost.is_empty()).then_some("a success without a spare rank"));
                self.oracle
                    .events
                    .extend((run.compute.as_str() == "pods").then_some("a success in a pod"));
                self.oracle
                    .events
                    .extend((run.terms.nodes > 1).then_some("a gang's success"));
                self.oracle.events.extend(
                    run.request()
                        .and_then(Request::fraction)
                        .map(|_| "a success on a fraction"),
                );
                self.oracle.events.insert(if run.attempts.len() > 1 {
                    "a retry's success"
                } else {
                    "a success"
                });
            }
        }
    }

    /// Once the changes are stored. Only an attempt that returns from a silent node may take its owner past a quota.
    pub(super) fn check_quotas(&mut self, placed: &[RunId]) {
        for run in placed
            .iter()
            .map(|id| &self.stored.runs[id])
            .filter(|run| run.terms.owner.as_str() == LIMITED)
        {
            let is_beside = |other: &&Run| {
                (&other.compute, &other.terms.owner) == (&run.compute, &run.terms.owner)
            };
            let held: Vec<_> = self
                .stored
                .live_runs()
                .filter(is_beside)
                .filter_map(|it| Some((it.request()?, it.live_attempt()?)))
                .collect();
            let ranks = held.iter().flat_map(|(request, attempt)| {
                attempt.present().map(move |(_, rank)| (request, rank))
            });
            let gpus = ranks.map(|(request, rank)| {
                request
                    .fraction()
                    .map_or(rank.gpus.len() as u64 * 1000, u64::from)
            });
            let takes_gpus = run
                .live_attempt()
                .is_some_and(|attempt| !attempt.ranks[0].gpus.is_empty());
            let is_within = Some(held.len() as u64) <= QUOTA.runs
                && (!takes_gpus || Some(gpus.sum()) <= QUOTA.gpu_thousandths);
            assert!(is_within, "{} has passed a quota", run.name);
        }
        let planner = self.scheduler.iter().map(|it| &it.planner);
        let limited = self
            .stored
            .live_runs()
            .filter(|run| run.terms.owner.as_str() == LIMITED && run.live_attempt().is_none());
        let mut reasons = planner
            .zip(limited)
            .map(|(planner, run)| planner.explain(self.now, run));
        self.oracle.events.extend(
            reasons
                .any(|it| it.contains("The quota of"))
                .then_some("a run that waited for its quota"),
        );
    }

    /// An attempt ends without its agent's word only for a true cause.
    fn check_cause(
        &self,
        run: &Run,
        index: usize,
        rank: usize,
        scheduler_start: Timestamp,
    ) -> Option<&'static str> {
        let (id, rank) = (
            (run.id, index as u32 + 1, rank as u32),
            &run.attempts[index].ranks[rank],
        );
        let (node, reason) = (
            &rank.node,
            &rank
                .outcome
                .as_ref()
                .filter(|_| rank.left_at.is_some())?
                .reason,
        );
        let node = self
            .stored
            .nodes
            .get(node)
            .and_then(|node| node.host.as_ref())
            .unwrap_or(node);
        if reason.contains("environment was not built") {
            None
        } else if reason.contains("was lost") {
            let silent_since = self.oracle.heard_at[node].max(scheduler_start);
            assert!(
                silent_since.after(SETTINGS.node_lost_after_seconds) <= self.now,
                "{node} was given up early"
            );
            Some(if run.terms.nodes > 1 {
                "a gang that lost a node"
            } else {
                "a lost node"
            })
        } else if reason.contains("came back without") {
            assert!(
                self.oracle.wiped.contains(&id),
                "{id:?} was given up, although {node} holds it"
            );
            Some("a node that came back empty")
        } else {
            reason.contains("no headway").then_some("a stalled upload")
        }
    }

    /// Once faults have stopped, and nothing more happens.
    pub(super) fn check_rest(&self) {
        let reason = |run| {
            self.scheduler
                .as_ref()
                .unwrap()
                .planner
                .explain(self.now, run)
        };
        assert_eq!(
            self.stored
                .live_runs()
                .next()
                .map(|run| (run.id, reason(run))),
            None,
            "a run that fits never ran"
        );
        assert!(
            self.agents.keys().eq(self.stored.nodes.keys()),
            "a node has no machine"
        );
        assert!(
            self.stored
                .nodes
                .values()
                .all(|node| node.abandoned.is_empty()),
            "a share is leaked"
        );
        assert!(
            self.stored
                .nodes
                .values()
                .all(|node| node.purpose.is_none()),
            "a pod is left"
        );
        let cluster = &self.stored.computes[&"cluster".into()];
        let size = self
            .stored
            .nodes
            .values()
            .filter(|node| node.compute == cluster.name)
            .count();
        assert_eq!(
            size, cluster.policy.min_nodes as usize,
            "the cluster is not at its minimum"
        );
    }
}
