//! AutoML: one child prepares the data, trials search, and one child makes the model from the best of them.
//!
//! A trial chooses its own algorithm from what earlier ones found, so no driver has to hold a node or survive.

use runyard_proto::{AutoMlJob, CommandJob, Content, DataInput, Input, Output, RunStatus, text};

use crate::{Child, Decision, ParentState, after, next_trials, ranked, signed_score};

pub const PREPARE: &str = "prepare";
pub const FINISH: &str = "finish";
pub const MODEL_OUTPUT: &str = "best_model";

/// The search ends once so many trials in a row have not beaten the best.
const TIMEOUT: usize = 20;
const HOPELESS_FAILURES: usize = 5;
/// For a trial to start and to write its results, beyond the time that it may search.
const SPARE_SECONDS: u64 = 120;
const MAX_TRIAL_SECONDS: u64 = 30 * 24 * 3600;

pub(crate) fn decide(automl: &AutoMlJob, situation: ParentState) -> Decision {
    if let Some(decision) = Decision::awaiting(PREPARE, situation) {
        return decision;
    }
    let (limits, objective) = (
        automl.limits.unwrap_or_default(),
        automl.objective.clone().unwrap_or_default(),
    );
    let trials = situation.numbered();
    let scored = trials
        .iter()
        .copied()
        .filter(|trial| trial.status == RunStatus::Completed && trial.score().is_some());
    let best = ranked(&objective, scored).first().copied();
    let ended: Vec<_> = trials
        .iter()
        .copied()
        .filter(|trial| trial.status.is_final())
        .collect();
    let deadline = deadline(automl, situation);
    let reaches = |best: &Child, goal| {
        best.score()
            .is_some_and(|score| signed_score(&objective, score) >= signed_score(&objective, goal))
    };
    let (cause, stops_running) = match best {
        None if ended.len() >= HOPELESS_FAILURES.min(limits.max_total as usize) => {
            let first = ended.first().map(|trial| trial.blame()).unwrap_or_default();
            return Decision::end(RunStatus::Failed, format!("No trial gave a model. {first}"));
        }
        Some(best) if automl.exit_score.is_some_and(|goal| reaches(best, goal)) => {
            ("it reached exit_score", true)
        }
        Some(_) if ended.len() >= limits.max_total as usize => ("it reached max_trials", false),
        // Trials know how much time is left, so those that run are about to end.
        Some(_) if deadline.is_some_and(|deadline| situation.now >= deadline) => {
            ("it reached timeout_minutes", false)
        }
        Some(best)
            if automl.early_termination
                && ended
                    .iter()
                    .filter(|trial| trial.ended_at > best.ended_at)
                    .count()
                    >= TIMEOUT =>
        {
            ("the score no longer improved", false)
        }
        _ => {
            let start = next_trials(&trials, limits.max_total.into(), limits.max_concurrent);
            return Decision {
                wake_at: deadline.filter(|deadline| *deadline > situation.now),
                ..Decision::start(start)
            };
        }
    };
    if ended.len() < trials.len() {
        let unwanted = trials
            .iter()
            .filter(|trial| stops_running || trial.status == RunStatus::Queued);
        let stop = unwanted.map(|trial| {
            (
                trial.key.clone(),
                format!("Canceled, since the search is over: {cause}."),
            )
        });
        return Decision {
            stop: stop.collect(),
            ..Decision::default()
        };
    }
    Decision::awaiting(FINISH, situation).unwrap_or_else(|| {
        let score = situation.child(FINISH).and_then(Child::score).map(text::number).unwrap_or_default();
        let (trials, metric) = (text::counted(trials.len(), "trial"), &objective.primary_metric);
        Decision::end(
            RunStatus::Completed,
            format!("The search ended after {trials}, since {cause}. {MODEL_OUTPUT} has {metric} {score}."),
        )
    })
}

/// Waiting for the first node and its environment does not count.
fn deadline(automl: &AutoMlJob, situation: ParentState) -> Option<i64> {
    let limit = automl
        .limits
        .map(|limits| limits.timeout_seconds)
        .filter(|seconds| *seconds > 0)?;
    Some(after(situation.child(PREPARE)?.ended_at, limit))
}

/// The folders that a child is given.
#[derive(Default)]
pub struct ChildInputs {
    pub programs: Content,
    pub prepared: DataInput,
    /// A folder for each trial that has completed: its `result` for the last child, and else its `summary`.
    pub trials: DataInput,
}

pub fn child(
    automl: &AutoMlJob,
    key: &str,
    situation: ParentState,
    handed: ChildInputs,
) -> CommandJob {
    let mut job = automl.task.clone().unwrap_or_default();
    let (data, model) = (
        std::mem::take(&mut job.inputs),
        std::mem::take(&mut job.outputs),
    );
    let trial_seconds = std::mem::take(&mut job.timeout_seconds);
    let folders = |names: &[&str]| {
        names
            .iter()
            .map(|name| ((*name).into(), Output::default()))
            .collect()
    };
    let inputs = |name: &str| {
        [
            ("prepared".into(), handed.prepared.into()),
            (name.into(), Input::from(handed.trials)),
        ]
        .into()
    };
    let mut arguments = key.to_owned();
    match key {
        PREPARE => (job.inputs, job.outputs) = (data, folders(&["prepared"])),
        FINISH => (job.inputs, job.outputs) = (inputs("trials"), model),
        number => {
            let left = deadline(automl, situation)
                .map(|deadline| (deadline - situation.now).max(10_000) as u64 / 1000);
            let limits = left
                .into_iter()
                .chain(Some(trial_seconds).filter(|seconds| *seconds > 0));
            let seconds = limits.fold(MAX_TRIAL_SECONDS, u64::min);
            arguments = format!("trial --number {number} --seconds {seconds}");
            job.timeout_seconds = seconds + SPARE_SECONDS;
            (job.inputs, job.outputs) = (inputs("earlier"), folders(&["summary", "result"]));
        }
    }
    for (side, name) in job
        .inputs
        .keys()
        .map(|name| ("inputs", name))
        .chain(job.outputs.keys().map(|name| ("outputs", name)))
    {
        arguments += &format!(" --{} \"${{{{{side}.{name}}}}}\"", name.replace('_', "-"));
    }
    job.environment_variables.insert(
        "RUNYARD_AUTOML".into(),
        crate::parallel::unexpandable(&automl.settings),
    );
    CommandJob {
        command: format!("python automl.py {arguments}"),
        code: Some(handed.programs),
        ..job
    }
}
