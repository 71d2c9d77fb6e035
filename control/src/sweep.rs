//! Sweeps.

use runyard_proto::{Objective, RunStatus, SweepJob, text};

use crate::{Child, Decision, ParentState, after, next_trials, ranked, sampling, stopping};

/// A broken script should not be started a thousand times.
const HOPELESS_FAILURES: usize = 10;

pub(crate) fn decide(sweep: &SweepJob, situation: ParentState) -> Decision {
    let (limits, objective) = (
        sweep.limits.unwrap_or_default(),
        sweep.objective.clone().unwrap_or_default(),
    );
    let (trials, total) = (situation.numbered(), sampling::trial_count(sweep));
    let ended: Vec<_> = trials
        .iter()
        .filter(|trial| trial.status.is_final())
        .collect();
    let failed: Vec<_> = ended
        .iter()
        .filter(|trial| trial.status == RunStatus::Failed)
        .collect();
    let has_hope = trials
        .iter()
        .any(|trial| trial.status == RunStatus::Completed || !trial.reports.is_empty());
    if failed.len() as u64 == total || (failed.len() >= HOPELESS_FAILURES && !has_hope) {
        let first = failed
            .first()
            .map(|trial| trial.blame())
            .unwrap_or_default();
        return Decision::end(
            RunStatus::Failed,
            format!(
                "{} failed, and none completed. {first}",
                text::counted(failed.len(), "trial")
            ),
        );
    }
    let deadline = Some(after(situation.created_at, limits.timeout_seconds))
        .filter(|_| limits.timeout_seconds > 0);
    let is_late = |time: i64| deadline.is_some_and(|deadline| time >= deadline);
    if ended.len() as u64 >= total && !ended.iter().any(|trial| is_late(trial.ended_at)) {
        return conclude(sweep, &objective, &trials, false);
    }
    if is_late(situation.now) {
        return conclude(sweep, &objective, &trials, true);
    }
    let stop = sweep
        .early_termination
        .iter()
        .flat_map(|policy| stopping::laggards(policy, &objective, &trials));
    Decision {
        stop: stop.collect(),
        wake_at: deadline,
        ..Decision::start(next_trials(&trials, total, limits.max_concurrent))
    }
}

pub(crate) fn shortfall(sweep: &SweepJob, situation: ParentState) -> Option<String> {
    let seconds = sweep.limits?.timeout_seconds;
    (seconds > 0 && situation.now >= after(situation.created_at, seconds))
        .then(|| "it reached its time limit".into())
}

/// One that was stopped has not finished its outputs, so it wins only if none completed. One that failed never does.
pub fn best<'a>(objective: &Objective, trials: &[&'a Child]) -> Option<&'a Child> {
    let ranked = ranked(
        objective,
        trials
            .iter()
            .copied()
            .filter(|trial| trial.score().is_some()),
    );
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
    let [completed, stopped, failed] =
        [RunStatus::Completed, RunStatus::Canceled, RunStatus::Failed].map(count);
    reason += &format!(" Trials: {completed} completed, {stopped} stopped, {failed} failed. ");
    let (best, metric) = (best(objective, trials), &objective.primary_metric);
    reason += &match best.and_then(|best| Some((best, best.score()?))) {
        Some((best, score)) => format!(
            "The best is {}, with {metric} {}.",
            best.name,
            text::number(score)
        ),
        None => format!("None has a result for `{metric}`, so there is no best one."),
    };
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
