//! What the end of an attempt's ranks means for its run.

use runyard_proto::{Outcome, OutcomeKind, RunStatus, text};

use crate::{
    Attempt, End, FailureKind, Interruption, Planner, Run, RunId, RunKind, Stop, Timestamp,
    timers::Timer,
};

/// Low-priority nodes vanish without a word as a matter of course. A job that kills its nodes must still end.
const LOW_PRIORITY_ALLOWANCE: u32 = 10;

impl Planner {
    /// The attempt is judged only once every rank has left: a dead peer shows first as an error in the survivors.
    pub(crate) fn end_rank(&mut self, now: Timestamp, id: RunId, number: usize, outcome: Outcome) {
        let Some(attempt) = self.run_mut(id).live_attempt_mut() else {
            return;
        };
        attempt.ranks[number].outcome = Some(outcome);
        self.leave(now, id, number);
        self.tell_ranks(id);
        if let Some(attempt) = self.runs[&id]
            .live_attempt()
            .filter(|attempt| attempt.present().next().is_none())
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
        blame: Option<FailureKind>,
    ) {
        let Some(attempt) = self.runs[&id].live_attempt() else {
            return;
        };
        for number in attempt
            .present()
            .map(|(number, _)| number)
            .collect::<Vec<_>>()
        {
            self.leave(now, id, number);
        }
        if let Some(attempt) = self.run_mut(id).live_attempt_mut() {
            (attempt.end, attempt.blame) = (Some(end), blame);
        }
        self.timers.set(Timer::Stall(id), None);
        self.note_turnover(now, id);
    }

    /// Either ends the run or queues it again.
    fn conclude(&mut self, now: Timestamp, id: RunId, outcome: Outcome) {
        let run = &self.runs[&id];
        let mut end = End {
            exit_code: outcome.exit_code,
            ..judge(now, run, &outcome)
        };
        let blame = blame_for(run, &outcome);
        if let RunKind::Build { .. } = run.kind {
            return self.end_build(now, id, end, blame == Some(FailureKind::Platform));
        }
        let earlier = run.attempts.iter().filter(|attempt| attempt.end.is_some());
        let repeats = earlier
            .filter(|attempt| Some(attempt.blame.unwrap_or(FailureKind::Platform)) == blame)
            .count() as u32;
        let is_low_priority = self.computes[&run.compute].record.policy.is_low_priority;
        let allowance = if is_low_priority {
            LOW_PRIORITY_ALLOWANCE
        } else {
            1
        };
        let goes_on = match blame {
            Some(FailureKind::Preemption) => true,
            Some(FailureKind::Platform) => {
                repeats + 1 < self.settings.max_attempts.saturating_mul(allowance)
            }
            Some(FailureKind::User) => repeats < run.terms.retries,
            None => false,
        };
        if goes_on {
            self.close_attempt(now, id, end, blame);
            return self.enqueue(id);
        }
        if blame == Some(FailureKind::Platform) || repeats > 0 {
            end.reason = format!(
                "Gave up after {}. {}",
                text::counted(run.attempts.len(), "attempt"),
                end.reason
            );
        }
        self.end_run(now, id, end);
    }
}

/// The one outcome that stands for all the ranks'.
fn outcome_of(run: &Run, attempt: &Attempt) -> Outcome {
    use OutcomeKind::*;
    let first = |kind: OutcomeKind| {
        let essential = attempt.ranks.iter().filter(|rank| !rank.is_optional());
        let outcomes = essential.filter_map(|rank| Some((&rank.node, rank.outcome.as_ref()?)));
        outcomes
            .filter(|(_, outcome)| outcome.kind() == kind)
            .min_by_key(|(_, outcome)| outcome.failed_at)
    };
    // Once one rank has been stopped, the others fail for want of it.
    let order = match run.stop.is_some() || attempt.interruption.is_some() {
        true => [
            Stopped,
            PlatformFailure,
            UserFailure,
            Unspecified,
            Succeeded,
        ],
        false => [
            PlatformFailure,
            UserFailure,
            Stopped,
            Unspecified,
            Succeeded,
        ],
    };
    let Some((node, outcome)) = order.into_iter().find_map(first) else {
        return Outcome::default();
    };
    let is_unplaced = outcome.failed_at == 0 && !outcome.reason.contains(node.as_str());
    let reason = match outcome.kind() {
        PlatformFailure | UserFailure if attempt.ranks.len() > 1 && is_unplaced => {
            format!("On node {node}: {}", outcome.reason)
        }
        _ => outcome.reason.clone(),
    };
    Outcome {
        reason: reason + &lost_spares(attempt),
        ..outcome.clone()
    }
}

/// A sentence to add to a reason, or nothing.
fn lost_spares(attempt: &Attempt) -> String {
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
    match text::some_of(lost.map(|rank| rank.node.as_str())) {
        nodes if nodes.is_empty() => nodes,
        nodes => format!(" It went on without its workers on {nodes}."),
    }
}

/// `None` if another attempt would be of no use.
fn blame_for(run: &Run, outcome: &Outcome) -> Option<FailureKind> {
    let attempt = run.live_attempt().filter(|_| run.stop.is_none())?;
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

fn judge(now: Timestamp, run: &Run, outcome: &Outcome) -> End {
    let limit = || text::seconds(run.timeout_seconds.unwrap_or_default());
    let interruption = run
        .live_attempt()
        .and_then(|attempt| attempt.interruption.as_ref());
    let (status, reason) = match (outcome.kind(), run.stop, run.kind) {
        // A command that ended by itself before the request reached it keeps its result.
        (OutcomeKind::Succeeded, ..) => (RunStatus::Completed, outcome.reason.clone()),
        (OutcomeKind::UserFailure, ..) => (RunStatus::Failed, outcome.reason.clone()),
        (_, None, _) if let Some(Interruption::Preempted(why)) = interruption => {
            (RunStatus::Canceled, format!("Preempted {why}. {}", outcome.reason))
        }
        (OutcomeKind::Stopped, None, _) if interruption == Some(&Interruption::Hung) => (
            RunStatus::Failed,
            "It was stopped as hung: for its `limits.no_progress_timeout` it printed, logged and wrote nothing.".into(),
        ),
        (_, None, _) => (RunStatus::Failed, outcome.reason.clone()),
        (_, Some(Stop::Timeout), RunKind::Build { .. }) => (
            RunStatus::Failed,
            format!("The build passed its time limit of {} (build_timeout_seconds in config.toml).", limit()),
        ),
        (_, Some(Stop::Timeout), _) => {
            (RunStatus::Canceled, format!("Canceled at its time limit of {} (limits.timeout).", limit()))
        }
        (_, Some(Stop::Unneeded), _) => (RunStatus::Canceled, "Canceled, since no run waits for it any more.".into()),
        (_, Some(Stop::Cancel), _) if let Some(reason) = &run.dismissal => (RunStatus::Canceled, reason.clone()),
        (_, Some(Stop::Cancel), _) => (RunStatus::Canceled, format!("Canceled on request. {}", outcome.reason)),
    };
    End::new(now, status, reason.trim_end())
}
