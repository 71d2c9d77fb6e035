//! AutoML: one child prepares the data, trials search, and one child makes the model from the best
//! of them.
//!
//! A trial chooses its own algorithm from what earlier trials found, so no driver has to hold a
//! node or survive.

use runyard_proto::{
    AutoMlJob, CommandJob, Content, DataInput, Input, Objective, Output, RunStatus,
};
use runyard_text as text;

use crate::{Child, Decision, ParentState, after, next_trials, ranked, signed_score};

pub const PREPARE: &str = "prepare";
pub const FINISH: &str = "finish";
pub const MODEL_OUTPUT: &str = "best_model";

/// The search ends once so many trials in a row have not beaten the best.
const MAX_TRIALS_WITHOUT_IMPROVEMENT: usize = 20;
const MAX_TRIALS_WITHOUT_MODEL: usize = 5;
/// For a trial to start and to write its results, beyond the time that it may search.
const SPARE_SECONDS: u64 = 120;
const MAX_TRIAL_SECONDS: u64 = 30 * 24 * 3600;

pub(crate) fn decide(automl: &AutoMlJob, parent: ParentState) -> Decision {
    if let Some(decision) = Decision::awaiting(PREPARE, parent) {
        return decision;
    }

    let limits = automl.limits.unwrap_or_default();
    let objective = automl.objective.clone().unwrap_or_default();
    let trials = parent.numbered();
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

    let search_end = match best {
        Some(best) => search_end(automl, &objective, best, &ended, parent),
        None if ended.len() >= MAX_TRIALS_WITHOUT_MODEL.min(limits.max_total as usize) => {
            let first = ended
                .first()
                .map(|trial| trial.describe_failure())
                .unwrap_or_default();
            return Decision::end(RunStatus::Failed, format!("No trial gave a model. {first}"));
        }
        None => None,
    };
    let Some(search_end) = search_end else {
        let start = next_trials(&trials, limits.max_total.into(), limits.max_concurrent);
        return Decision {
            wake_at: deadline(automl, parent).filter(|deadline| *deadline > parent.now),
            ..Decision::start(start)
        };
    };

    let cause = search_end.cause();
    if ended.len() < trials.len() {
        let stops_running = search_end == SearchEnd::ExitScore;
        let unwanted = trials
            .iter()
            .copied()
            .filter(|trial| stops_running || trial.status == RunStatus::Queued);
        return Decision::stop(
            unwanted,
            &format!("Canceled, since the search is over: {cause}."),
        );
    }
    if let Some(decision) = Decision::awaiting(FINISH, parent) {
        return decision;
    }

    let score = parent
        .child(FINISH)
        .and_then(Child::score)
        .map(text::number)
        .unwrap_or_default();
    let trials = text::counted(trials.len(), "trial");
    let metric = &objective.primary_metric;
    let reason = format!(
        "The search ended after {trials}, since {cause}. {MODEL_OUTPUT} has {metric} {score}."
    );
    Decision::end(RunStatus::Completed, reason)
}

#[derive(Clone, Copy, PartialEq)]
enum SearchEnd {
    ExitScore,
    MaxTrials,
    Timeout,
    NoImprovement,
}

impl SearchEnd {
    fn cause(self) -> &'static str {
        match self {
            Self::ExitScore => "it reached exit_score",
            Self::MaxTrials => "it reached max_trials",
            Self::Timeout => "it reached timeout_minutes",
            Self::NoImprovement => "the score no longer improved",
        }
    }
}

/// `None` if the search goes on.
fn search_end(
    automl: &AutoMlJob,
    objective: &Objective,
    best: &Child,
    ended: &[&Child],
    parent: ParentState,
) -> Option<SearchEnd> {
    if let (Some(goal), Some(score)) = (automl.exit_score, best.score())
        && signed_score(objective, score) >= signed_score(objective, goal)
    {
        return Some(SearchEnd::ExitScore);
    }
    if ended.len() >= automl.limits.unwrap_or_default().max_total as usize {
        return Some(SearchEnd::MaxTrials);
    }
    // Trials know how much time is left, so those that run are about to end.
    if deadline(automl, parent).is_some_and(|deadline| parent.now >= deadline) {
        return Some(SearchEnd::Timeout);
    }
    let since_best = ended.iter().filter(|trial| trial.ended_at > best.ended_at);
    if automl.early_termination && since_best.count() >= MAX_TRIALS_WITHOUT_IMPROVEMENT {
        return Some(SearchEnd::NoImprovement);
    }
    None
}

/// Waiting for the first node and its environment does not count.
fn deadline(automl: &AutoMlJob, parent: ParentState) -> Option<i64> {
    let limit = automl
        .limits
        .map(|limits| limits.timeout_seconds)
        .filter(|seconds| *seconds > 0)?;
    Some(after(parent.child(PREPARE)?.ended_at, limit))
}

/// The folders that a child is given.
#[derive(Default)]
pub struct ChildInputs {
    pub programs: Content,
    pub prepared: DataInput,
    /// A folder for each trial that has completed: its `result` for the last child, and else its
    /// `summary`.
    pub trials: DataInput,
}

pub fn child(automl: &AutoMlJob, key: &str, parent: ParentState, given: ChildInputs) -> CommandJob {
    let mut job = automl.task.clone().unwrap_or_default();
    let data = std::mem::take(&mut job.inputs);
    let model = std::mem::take(&mut job.outputs);
    let trial_seconds = std::mem::take(&mut job.timeout_seconds);
    let folders = |names: &[&str]| {
        names
            .iter()
            .map(|name| ((*name).into(), Output::default()))
            .collect()
    };
    let inputs = |name: &str| {
        [
            ("prepared".into(), given.prepared.into()),
            (name.into(), Input::from(given.trials)),
        ]
        .into()
    };

    let mut arguments = key.to_owned();
    match key {
        PREPARE => {
            job.inputs = data;
            job.outputs = folders(&["prepared"]);
        }
        FINISH => {
            job.inputs = inputs("trials");
            job.outputs = model;
        }
        number => {
            let seconds = search_seconds(automl, parent, trial_seconds);
            arguments = format!("trial --number {number} --seconds {seconds}");
            job.timeout_seconds = seconds + SPARE_SECONDS;
            job.inputs = inputs("earlier");
            job.outputs = folders(&["summary", "result"]);
        }
    }
    for name in job.inputs.keys() {
        arguments += &path_argument("inputs", name);
    }
    for name in job.outputs.keys() {
        arguments += &path_argument("outputs", name);
    }

    job.environment_variables.insert(
        "RUNYARD_AUTOML".into(),
        crate::parallel::unexpandable(&automl.settings),
    );
    CommandJob {
        command: format!("python automl.py {arguments}"),
        code: Some(given.programs),
        ..job
    }
}

/// How long a trial that starts now may search. A `trial_seconds` of 0 sets no limit.
fn search_seconds(automl: &AutoMlJob, parent: ParentState, trial_seconds: u64) -> u64 {
    let mut seconds = MAX_TRIAL_SECONDS;
    if let Some(deadline) = deadline(automl, parent) {
        let left = (deadline - parent.now).max(10_000) as u64 / 1000;
        seconds = seconds.min(left);
    }
    if trial_seconds > 0 {
        seconds = seconds.min(trial_seconds);
    }
    seconds
}

/// As in ` --best-model "${{outputs.best_model}}"`.
fn path_argument(side: &str, name: &str) -> String {
    format!(" --{} \"${{{{{side}.{name}}}}}\"", name.replace('_', "-"))
}
