//! Sweeps.

use runyard_proto::{Objective, RunStatus, SweepJob};
use runyard_text as text;

use crate::{Child, Decision, ParentState, after, next_trials, ranked, sampling, stopping};

/// A broken script should not be started a thousand times.
const MAX_FAILURES_WITHOUT_PROGRESS: usize = 10;

pub(crate) fn decide(sweep: &SweepJob, parent: ParentState) -> Decision {
    let limits = sweep.limits.unwrap_or_default();
    let objective = sweep.objective.clone().unwrap_or_default();
    let trials = parent.numbered();
    let total = sampling::trial_count(sweep);

    let ended: Vec<_> = trials
        .iter()
        .filter(|trial| trial.status.is_final())
        .collect();
    let failed: Vec<_> = ended
        .iter()
        .filter(|trial| trial.status == RunStatus::Failed)
        .collect();
    let has_progress = trials
        .iter()
        .any(|trial| trial.status == RunStatus::Completed || !trial.reports.is_empty());
    if failed.len() as u64 == total
        || (failed.len() >= MAX_FAILURES_WITHOUT_PROGRESS && !has_progress)
    {
        let first = failed
            .first()
            .map(|trial| trial.describe_failure())
            .unwrap_or_default();
        let count = text::counted(failed.len(), "trial");
        let reason = format!("{count} failed, and none completed. {first}");
        return Decision::end(RunStatus::Failed, reason);
    }

    let deadline = deadline(sweep, parent);
    let is_late = |time: i64| deadline.is_some_and(|deadline| time >= deadline);
    if ended.len() as u64 >= total && !ended.iter().any(|trial| is_late(trial.ended_at)) {
        return conclude(sweep, &objective, &trials, false);
    }
    if is_late(parent.now) {
        return conclude(sweep, &objective, &trials, true);
    }

    let stop = match &sweep.early_termination {
        Some(rule) => stopping::laggards(rule, &objective, &trials),
        None => Vec::new(),
    };
    Decision {
        stop,
        wake_at: deadline,
        ..Decision::start(next_trials(&trials, total, limits.max_concurrent))
    }
}

fn deadline(sweep: &SweepJob, parent: ParentState) -> Option<i64> {
    let seconds = sweep.limits?.timeout_seconds;
    (seconds > 0).then(|| after(parent.created_at, seconds))
}

pub(crate) fn shortfall(sweep: &SweepJob, parent: ParentState) -> Option<String> {
    let is_late = parent.now >= deadline(sweep, parent)?;
    is_late.then(|| "it reached its time limit".into())
}

/// A trial that was stopped has not finished its outputs, so it wins only if none completed. A
/// failed trial never wins.
pub fn best<'a>(objective: &Objective, trials: &[&'a Child]) -> Option<&'a Child> {
    let scored = trials
        .iter()
        .copied()
        .filter(|trial| trial.score().is_some());
    let ranked = ranked(objective, scored);
    [RunStatus::Completed, RunStatus::Canceled]
        .into_iter()
        .find_map(|status| ranked.iter().find(|trial| trial.status == status).copied())
}

fn conclude(sweep: &SweepJob, objective: &Objective, trials: &[&Child], is_late: bool) -> Decision {
    let count = |status| trials.iter().filter(|trial| trial.status == status).count();
    let mut reason = String::new();
    if is_late {
        let limit = text::seconds(sweep.limits.unwrap_or_default().timeout_seconds);
        reason = format!("The sweep reached its time limit of {limit} (limits.timeout).");
    }
    if trials.iter().any(|trial| !trial.status.is_final()) {
        return Decision::end(RunStatus::Canceled, reason);
    }

    let completed = count(RunStatus::Completed);
    let stopped = count(RunStatus::Canceled);
    let failed = count(RunStatus::Failed);
    reason += &format!(" Trials: {completed} completed, {stopped} stopped, {failed} failed. ");
    let best = best(objective, trials);
    let metric = &objective.primary_metric;
    if let Some(best) = best
        && let Some(score) = best.score()
    {
        reason += &format!(
            "The best is {}, with {metric} {}.",
            best.name,
            text::number(score)
        );
    } else {
        reason += &format!("None has a result for `{metric}`, so there is no best one.");
    }

    let has_outputs = sweep
        .trial
        .as_ref()
        .is_some_and(|trial| !trial.outputs.is_empty());
    let status = match best {
        _ if completed == 0 && is_late => RunStatus::Canceled,
        None if completed == 0 || has_outputs => RunStatus::Failed,
        Some(best) if best.status != RunStatus::Completed && has_outputs => {
            reason +=
                " It was stopped, so its outputs are not whole. Raise `limits.trial_timeout`.";
            RunStatus::Failed
        }
        _ => RunStatus::Completed,
    };
    Decision::end(status, reason.trim())
}
