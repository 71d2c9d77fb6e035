//! What the end of an attempt's ranks means for its run.

use runyard_proto::{Outcome, OutcomeKind, RunStatus};
use runyard_text as text;

use crate::{
    Attempt, End, FailureKind, Interruption, Planner, Run, RunId, RunKind, Stop, Timestamp,
    timers::Timer,
};

/// Multiplies `max_attempts`, since low-priority nodes routinely vanish without notice. A job that
/// kills its nodes must still end.
const LOW_PRIORITY_ATTEMPT_FACTOR: u32 = 10;

impl Planner {
    /// The attempt is judged only once every rank has left: a dead peer shows first as an error in the survivors.
    pub(crate) fn end_rank(&mut self, now: Timestamp, id: RunId, number: usize, outcome: Outcome) {
        let Some(attempt) = self.run_mut(id).live_attempt_mut() else {
            return;
        };
        attempt.ranks[number].outcome = Some(outcome);
        self.leave(now, id, number);
        self.notify_ranks(id);
        if let Some(attempt) = self.runs[&id].live_attempt()
            && attempt.present().next().is_none()
        {
            self.conclude(now, id, outcome_of(&self.runs[&id], attempt));
        }
    }

    /// Ends the live attempt, if there is one.
    pub(crate) fn close_attempt(
        &mut self,
        now: Timestamp,
        id: RunId,
        end: End,
        failure_kind: Option<FailureKind>,
    ) {
        let Some(attempt) = self.runs[&id].live_attempt() else {
            return;
        };
        let present: Vec<_> = attempt.present().map(|(number, _)| number).collect();
        for number in present {
            self.leave(now, id, number);
        }
        if let Some(attempt) = self.run_mut(id).live_attempt_mut() {
            attempt.end = Some(end);
            attempt.blame = failure_kind;
        }
        self.timers.set(Timer::Stall(id), None);
        self.note_turnover(now, id);
    }

    /// Either ends the run or queues it again.
    fn conclude(&mut self, now: Timestamp, id: RunId, outcome: Outcome) {
        let run = &self.runs[&id];
        let mut end = End {
            exit_code: outcome.exit_code,
            ..end_of(now, run, &outcome)
        };
        let failure_kind = failure_kind_of(run, &outcome);
        if let RunKind::Build { .. } = run.kind {
            self.end_build(now, id, end, failure_kind == Some(FailureKind::Platform));
            return;
        }

        let repeats = run
            .attempts
            .iter()
            .filter(|attempt| attempt.end.is_some())
            .filter(|attempt| Some(attempt.blame.unwrap_or(FailureKind::Platform)) == failure_kind)
            .count() as u32;
        let is_low_priority = self.computes[&run.compute].record.policy.is_low_priority;
        let factor = if is_low_priority {
            LOW_PRIORITY_ATTEMPT_FACTOR
        } else {
            1
        };
        let should_retry = match failure_kind {
            Some(FailureKind::Preemption) => true,
            Some(FailureKind::Platform) => {
                repeats + 1 < self.settings.max_attempts.saturating_mul(factor)
            }
            Some(FailureKind::User) => repeats < run.terms.retries,
            None => false,
        };
        if should_retry {
            self.close_attempt(now, id, end, failure_kind);
            self.enqueue(id);
            return;
        }

        if failure_kind == Some(FailureKind::Platform) || repeats > 0 {
            end.reason = format!(
                "Gave up after {}. {}",
                text::counted(run.attempts.len(), "attempt"),
                end.reason
            );
        }
        self.end_run(now, id, end);
    }
}

/// Combines the ranks' outcomes into the attempt's.
fn outcome_of(run: &Run, attempt: &Attempt) -> Outcome {
    use OutcomeKind::*;
    let first = |kind: OutcomeKind| {
        let essential = attempt.ranks.iter().filter(|rank| !rank.is_optional());
        let outcomes = essential.filter_map(|rank| Some((&rank.node, rank.outcome.as_ref()?)));
        outcomes
            .filter(|(_, outcome)| outcome.kind() == kind)
            .min_by_key(|(_, outcome)| outcome.failed_at)
    };
    // Once one rank has been stopped, the others fail because they have lost a peer.
    let order = if run.stop.is_some() || attempt.interruption.is_some() {
        [
            Stopped,
            PlatformFailure,
            UserFailure,
            Unspecified,
            Succeeded,
        ]
    } else {
        [
            PlatformFailure,
            UserFailure,
            Stopped,
            Unspecified,
            Succeeded,
        ]
    };
    let Some((node, outcome)) = order.into_iter().find_map(first) else {
        return Outcome::default();
    };
    let lacks_location = outcome.failed_at == 0 && !outcome.reason.contains(node.as_str());
    let reason = match outcome.kind() {
        PlatformFailure | UserFailure if attempt.ranks.len() > 1 && lacks_location => {
            format!("On node {node}: {}", outcome.reason)
        }
        _ => outcome.reason.clone(),
    };
    Outcome {
        reason: reason + &describe_lost_optional_ranks(attempt),
        ..outcome.clone()
    }
}

/// A sentence to add to a reason, or nothing.
fn describe_lost_optional_ranks(attempt: &Attempt) -> String {
    let has_failed = |outcome: &Outcome| {
        !matches!(
            outcome.kind(),
            OutcomeKind::Succeeded | OutcomeKind::Stopped
        )
    };
    let lost = attempt
        .ranks
        .iter()
        .filter(|rank| rank.is_optional() && rank.outcome.as_ref().is_some_and(has_failed));
    let nodes = text::some_of(lost.map(|rank| rank.node.as_str()));
    if nodes.is_empty() {
        return String::new();
    }
    format!(" It went on without its workers on {nodes}.")
}

/// `None` if another attempt would be of no use.
fn failure_kind_of(run: &Run, outcome: &Outcome) -> Option<FailureKind> {
    if run.stop.is_some() {
        return None;
    }
    let attempt = run.live_attempt()?;
    match (outcome.kind(), &attempt.interruption) {
        (OutcomeKind::Stopped | OutcomeKind::PlatformFailure, Some(Interruption::Preempted(_))) => {
            Some(FailureKind::Preemption)
        }
        (OutcomeKind::Stopped, Some(Interruption::Hung)) => Some(FailureKind::User),
        (OutcomeKind::PlatformFailure, _) => Some(FailureKind::Platform),
        (OutcomeKind::UserFailure, _) if outcome.exit_code.is_some_and(|code| code != 0) => {
            Some(FailureKind::User)
        }
        _ => None,
    }
}

fn end_of(now: Timestamp, run: &Run, outcome: &Outcome) -> End {
    let (status, reason) = match (outcome.kind(), run.stop) {
        // A command that ended by itself before the request reached it keeps its result.
        (OutcomeKind::Succeeded, _) => (RunStatus::Completed, outcome.reason.clone()),
        (OutcomeKind::UserFailure, _) => (RunStatus::Failed, outcome.reason.clone()),
        (_, Some(stop)) => result_of_stop(run, stop, outcome),
        (_, None) => result_of_interruption(run, outcome),
    };
    End::new(now, status, reason.trim_end())
}

fn result_of_stop(run: &Run, stop: Stop, outcome: &Outcome) -> (RunStatus, String) {
    let limit = || text::seconds(run.timeout_seconds.unwrap_or_default());
    let reason = match stop {
        Stop::Timeout if matches!(run.kind, RunKind::Build { .. }) => {
            let reason = format!(
                "The build passed its time limit of {} (build_timeout_seconds in config.toml).",
                limit()
            );
            return (RunStatus::Failed, reason);
        }
        Stop::Timeout => format!(
            "Canceled at its time limit of {} (limits.timeout).",
            limit()
        ),
        Stop::Unneeded => "Canceled, since no run waits for it any more.".into(),
        Stop::Cancel => match &run.dismissal {
            Some(reason) => reason.clone(),
            None => format!("Canceled on request. {}", outcome.reason),
        },
    };
    (RunStatus::Canceled, reason)
}

fn result_of_interruption(run: &Run, outcome: &Outcome) -> (RunStatus, String) {
    let interruption = run
        .live_attempt()
        .and_then(|attempt| attempt.interruption.as_ref());
    match interruption {
        Some(Interruption::Preempted(why)) => {
            let reason = format!("Preempted {why}. {}", outcome.reason);
            (RunStatus::Canceled, reason)
        }
        Some(Interruption::Hung) if outcome.kind() == OutcomeKind::Stopped => {
            let reason = "It was stopped as hung: for its `limits.no_progress_timeout` it printed, logged and wrote nothing.";
            (RunStatus::Failed, reason.into())
        }
        _ => (RunStatus::Failed, outcome.reason.clone()),
    }
}
