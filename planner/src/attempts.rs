//! An attempt's life: what it holds, what its agent says of it, and what its end means for the run.

use runyard_proto::{Outcome, OutcomeKind, Phase, RunStatus, text};

use crate::{End, NodeName, Planner, Report, Run, RunId, RunKind, Stop, Timestamp};

impl Planner {
    /// Books the live attempt's share of its node.
    pub(crate) fn occupy(&mut self, id: RunId) {
        let run = &self.runs[&id];
        let Some(attempt) = run.live_attempt() else { return };
        let Some(node) = self.nodes.get_mut(&attempt.node) else { return };
        node.runs.insert(id);
        if let Some(request) = run.request() {
            node.room.take(request);
        }
        if let Some(machine) = node.machine_id() {
            self.taken_gpus.extend(attempt.gpus.iter().map(|gpu| (machine.clone(), gpu.clone())));
        }
        if node.record.idle_since.take().is_some() {
            self.touched.node(&node.record);
        }
        self.touched.desired.insert(attempt.node.clone());
    }

    /// Ends the live attempt, if there is one, and frees what it held.
    pub(crate) fn close_attempt(&mut self, now: Timestamp, id: RunId, end: End) {
        let run = self.run_mut(id);
        let request = run.request();
        let Some(attempt) = run.live_attempt_mut() else { return };
        attempt.end = Some(end);
        let (name, gpus) = (attempt.node.clone(), attempt.gpus.clone());
        let Some(node) = self.nodes.get_mut(&name) else { return };
        node.runs.remove(&id);
        if let Some(request) = request {
            node.room.give_back(request);
        }
        if node.runs.is_empty() {
            node.record.idle_since = Some(now);
        }
        self.touched.node(&node.record);
        let Some(machine) = node.machine_id().cloned() else { return };
        if !gpus.is_empty() {
            // A node of any compute may be on this machine.
            self.touched.to_schedule.extend(self.computes.keys().cloned());
        }
        for gpu in gpus {
            self.taken_gpus.remove(&(machine.clone(), gpu));
        }
    }

    pub(crate) fn report(&mut self, now: Timestamp, node: &NodeName, report: Report) {
        let id = report.run;
        let is_news = self.runs.get(&id).is_some_and(|run| {
            run.attempts.len() == report.attempt as usize
                && run.live_attempt().is_some_and(|attempt| attempt.node == *node && attempt.phase < report.phase)
        });
        if !is_news {
            return;
        }
        let Some(attempt) = self.run_mut(id).live_attempt_mut() else { return };
        attempt.phase = report.phase;
        // A short command may be first heard of when it is done.
        let has_exited = report.outcome.as_ref().is_some_and(|outcome| outcome.exit_code.is_some());
        if report.phase == Phase::Running || has_exited {
            attempt.started_at.get_or_insert(now);
        }
        match report.phase {
            Phase::NeedsBuild => self.request_build(now, id),
            Phase::Done => {
                let missing = || Outcome::new(OutcomeKind::PlatformFailure, "The agent reported no outcome.");
                self.conclude(now, id, report.outcome.unwrap_or_else(missing));
            }
            _ => {}
        }
    }

    /// Takes in a connecting agent's list of everything that it holds.
    pub(crate) fn reconcile_attempts(&mut self, now: Timestamp, node: &NodeName, held: Vec<Report>) {
        let is_lost = |run: &Run| {
            run.live_attempt().is_some_and(|attempt| attempt.phase > Phase::Unspecified)
                && !held.iter().any(|report| report.run == run.id && report.attempt as usize == run.attempts.len())
        };
        let lost = self.nodes[node].runs.iter().copied().filter(|id| is_lost(&self.runs[id])).collect();
        self.lose_attempts(now, node, lost, &format!("Node {node} came back without the run."));
        for report in held {
            self.report(now, node, report);
        }
    }

    pub(crate) fn lose_attempts(&mut self, now: Timestamp, node: &NodeName, runs: Vec<RunId>, reason: &str) {
        for id in runs {
            // A lost build takes along the attempts that waited for it.
            if self.nodes[node].runs.contains(&id) {
                self.conclude(now, id, Outcome::new(OutcomeKind::PlatformFailure, reason));
            }
        }
    }

    /// Ends the live attempt, and either ends the run or queues it again.
    pub(crate) fn conclude(&mut self, now: Timestamp, id: RunId, outcome: Outcome) {
        let run = &self.runs[&id];
        let mut end = End { exit_code: outcome.exit_code, ..judge(now, run, &outcome) };
        let platform_failed = outcome.kind() == OutcomeKind::PlatformFailure && run.stop.is_none();
        match run.kind {
            RunKind::Build { .. } => return self.end_build(now, id, end, platform_failed),
            RunKind::Command(_) if !platform_failed => {}
            RunKind::Command(_) if run.attempts.len() < self.settings.max_attempts as usize => {
                self.close_attempt(now, id, end);
                return self.enqueue(id);
            }
            RunKind::Command(_) => {
                end.reason = format!("Gave up after {}. {}", text::counted(run.attempts.len(), "attempt"), end.reason);
            }
        }
        self.end_run(now, id, end);
    }
}

fn judge(now: Timestamp, run: &Run, outcome: &Outcome) -> End {
    let limit = || text::seconds(run.timeout_seconds.unwrap_or_default());
    let (status, reason) = match (outcome.kind(), run.stop, run.kind) {
        // A command that ended by itself before the request reached it keeps its result.
        (OutcomeKind::Succeeded, ..) => (RunStatus::Completed, outcome.reason.clone()),
        (OutcomeKind::UserFailure, ..) | (_, None, _) => (RunStatus::Failed, outcome.reason.clone()),
        (_, Some(Stop::Timeout), RunKind::Build { .. }) => (
            RunStatus::Failed,
            format!("The build passed its time limit of {} (build_timeout_seconds in config.toml).", limit()),
        ),
        (_, Some(Stop::Timeout), _) => {
            (RunStatus::Canceled, format!("Canceled at its time limit of {} (limits.timeout).", limit()))
        }
        (_, Some(Stop::Unneeded), _) => (RunStatus::Canceled, "Canceled, since no run waits for it any more.".into()),
        (_, Some(Stop::Cancel), _) => (RunStatus::Canceled, format!("Canceled on request. {}", outcome.reason)),
    };
    End::new(now, status, reason.trim_end())
}
