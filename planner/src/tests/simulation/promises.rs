//! The promises of docs/reliability.md that the planner has a part in.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{Phase, RunStatus};

use super::{
    LIMITED, QUOTA, Simulation,
    agent::{Held, Id, is_optional},
};
use crate::{
    Attempt, Changes, End, GpuId, NodeName, Request, Run, RunId, RunName, Timestamp,
    placement::fit::FreeCapacity, tests::world::SETTINGS,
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
        let are_all_ready = (0..nodes).all(|rank| self.ready.contains(&Id { rank, ..id }));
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
            let mut free_capacity = FreeCapacity::empty(node.capacity);
            for (id, held) in &agent.held {
                if held.phase != Phase::Running {
                    continue;
                }
                let run = &self.stored.runs[&id.run];
                let uuids = &held.assignment.gpu_uuids;
                for gpu in uuids {
                    let taken = gpus.entry((&agent.machine.id, gpu)).or_default();
                    *taken += run.request().and_then(Request::fraction).unwrap_or(1000);
                    assert!(*taken <= 1000, "too many commands run on {gpu}");
                }
                if let Some(request) = request_on_machine(run, held) {
                    assert_eq!(
                        free_capacity.fit(request),
                        Ok(()),
                        "{name} runs more than it holds"
                    );
                    let gpus: Vec<GpuId> = uuids.iter().map(|gpu| gpu.as_str().into()).collect();
                    free_capacity.book(request, &gpus);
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
                for (rank, _) in old.present() {
                    if let Some(event) = self.check_cause(run, index, rank, scheduler_start) {
                        self.oracle.events.insert(event);
                    }
                }
                if let Some(event) = check_attempt_end(run, &before, index) {
                    self.oracle.events.insert(event);
                }
            }
            if let Some(end) = &run.end
                && end.status == RunStatus::Completed
                && !run.is_controlled()
            {
                self.check_success(run, end);
            }
        }
    }

    fn check_success(&mut self, run: &Run, end: &End) {
        let attempt = run.attempts.len() as u32;
        let (result, lost) = end
            .reason
            .split_once(" It went on without")
            .unwrap_or((&end.reason, ""));
        assert_eq!(
            result,
            format!("Attempt {attempt} said Succeeded."),
            "whose result counts"
        );
        let has_done_its_part = |rank| {
            let id = Id {
                run: run.id,
                attempt,
                rank,
            };
            let has_started = || self.oracle.starts.iter().any(|(_, started)| *started == id);
            self.oracle.successes.contains(&id) || (is_optional(id) && has_started())
        };
        assert!(
            (0..run.terms.nodes).all(has_done_its_part),
            "{} completed without a rank",
            run.name
        );

        let events = &mut self.oracle.events;
        if !lost.is_empty() {
            events.insert("a success without an optional rank");
        }
        if run.compute.as_str() == "pods" {
            events.insert("a success in a pod");
        }
        if run.terms.nodes > 1 {
            events.insert("a gang's success");
        }
        if run.request().and_then(Request::fraction).is_some() {
            events.insert("a success on a fraction");
        }
        if attempt > 1 {
            events.insert("a retry's success");
        } else {
            events.insert("a success");
        }
    }

    /// Once the changes are stored. Only an attempt that returns from a silent node may take its owner past a quota.
    pub(super) fn check_quotas(&mut self, placed: &[RunId]) {
        let is_limited = |run: &Run| run.terms.owner.as_str() == LIMITED;
        for id in placed {
            let run = &self.stored.runs[id];
            if is_limited(run) {
                assert!(self.is_within_quota(run), "{} has passed a quota", run.name);
            }
        }

        let first_queued = self
            .stored
            .live_runs()
            .find(|run| is_limited(run) && run.live_attempt().is_none());
        if let Some(scheduler) = &self.scheduler
            && let Some(run) = first_queued
            && scheduler
                .planner
                .explain(self.now, run)
                .contains("The quota of")
        {
            self.oracle.events.insert("a run that waited for its quota");
        }
    }

    fn is_within_quota(&self, run: &Run) -> bool {
        let mut runs = 0;
        let mut gpu_thousandths = 0;
        for other in self.stored.live_runs() {
            if other.compute == run.compute
                && other.terms.owner == run.terms.owner
                && let Some(request) = other.request()
                && let Some(attempt) = other.live_attempt()
            {
                runs += 1;
                for (_, rank) in attempt.present() {
                    let whole_gpus = rank.gpus.len() as u64 * 1000;
                    gpu_thousandths += request.fraction().map_or(whole_gpus, u64::from);
                }
            }
        }
        let takes_gpus = run
            .live_attempt()
            .is_some_and(|attempt| !attempt.ranks[0].gpus.is_empty());
        Some(runs) <= QUOTA.runs && (!takes_gpus || Some(gpu_thousandths) <= QUOTA.gpu_thousandths)
    }

    /// An attempt ends without its agent's report only for a true cause.
    fn check_cause(
        &self,
        run: &Run,
        index: usize,
        rank: usize,
        scheduler_start: Timestamp,
    ) -> Option<&'static str> {
        let id = Id {
            run: run.id,
            attempt: index as u32 + 1,
            rank: rank as u32,
        };
        let rank = &run.attempts[index].ranks[rank];
        let (Some(_), Some(outcome)) = (rank.left_at, &rank.outcome) else {
            return None;
        };
        let reason = &outcome.reason;
        let host = self
            .stored
            .nodes
            .get(&rank.node)
            .and_then(|node| node.host.as_ref());
        let node = host.unwrap_or(&rank.node);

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
    pub(super) fn check_settled(&self) {
        let planner = &self.scheduler.as_ref().unwrap().planner;
        let waiting = self.stored.live_runs().next();
        let waiting = waiting.map(|run| (run.id, planner.explain(self.now, run)));
        assert_eq!(waiting, None, "a run that fits never ran");
        assert!(
            self.agents.keys().eq(self.stored.nodes.keys()),
            "a node has no machine"
        );

        let nodes = || self.stored.nodes.values();
        assert!(
            nodes().all(|node| node.abandoned.is_empty()),
            "a share is leaked"
        );
        assert!(nodes().all(|node| node.purpose.is_none()), "a pod is left");
        let cluster = &self.stored.computes[&"cluster".into()];
        let size = nodes().filter(|node| node.compute == cluster.name).count();
        assert_eq!(
            size, cluster.policy.min_nodes as usize,
            "the cluster is not at its minimum"
        );
    }
}

/// What a running rank takes of its machine. In a pool, a whole node is only a slice of the machine.
fn request_on_machine(run: &Run, held: &Held) -> Option<Request> {
    let request = run.request()?;
    let is_pooled = ["halves", "wholes"].contains(&run.compute.as_str());
    if !is_pooled || request != Request::WholeNode {
        return Some(request);
    }
    Some(Request::Share {
        cpu_millis: Some((held.assignment.cpu_limit * 1000.0) as u64),
        memory: held.assignment.memory_limit,
        gpus: held.assignment.gpu_uuids.len() as u32,
        gpu_thousandths: 0,
    })
}

/// Checks how the end of an attempt differs from the one stored `before`, and names the event.
fn check_attempt_end(run: &Run, before: &[Attempt], index: usize) -> Option<&'static str> {
    match (&before[index].end, &run.attempts[index].end) {
        (None, Some(end)) if end.reason.contains("environment was not built") => {
            Some("a failed build")
        }
        (None, Some(end)) if end.reason.starts_with("Preempted") => {
            Some(check_preemption(run, end))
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
    }
}

fn check_preemption(run: &Run, attempt_end: &End) -> &'static str {
    // It may have been queued again and cancelled within one batch.
    let may_end = run.stop.is_some() || run.environment.is_some();
    let is_canceled =
        |end: &End| end.status == RunStatus::Canceled && !end.reason.contains("Preempted");
    assert!(
        may_end || run.end.as_ref().is_none_or(is_canceled),
        "{} ended of a preemption",
        run.name
    );

    let reason = &attempt_end.reason;
    if reason.starts_with("Preempted for") && !reason.contains("borrowed") {
        assert!(run.terms.is_spot, "{} is no spot run", run.name);
        "a spot run preempted for another"
    } else {
        "an eviction or a rehearsal"
    }
}
