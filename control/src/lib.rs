//! What parent runs, deployments, instances and schedules should do next. There is no I/O and no
//! clock, and randomness comes from a seed. A time is an argument: an `i64` is Unix milliseconds,
//! and an `Instant` is for durations that a jump of the wall clock must not change.
//!
//! [`decide`] looks at a parent and its children, and remembers nothing. Each child has a key that
//! is unique under its parent, so acting twice on one decision is harmless, and recovery from a
//! crash is only deciding again.

pub mod automl;
pub mod batches;
mod cron;
pub mod instance;
pub mod parallel;
mod pipeline;
pub mod probes;
pub mod replicas;
pub mod reuse;
pub mod rollout;
pub mod sampling;
pub mod schedule;
mod stopping;
pub mod sweep;
#[cfg(test)]
mod tests;
pub mod trigger;

use runyard_proto::{JobSpec, Objective, RunStatus, job_spec::Type};

#[derive(Clone, Debug, Default)]
pub struct Child {
    /// A trial's or a worker's number, or a step's name.
    pub key: String,
    pub name: String,
    pub status: RunStatus,
    /// Why it ended.
    pub reason: String,
    pub ended_at: i64,
    /// The values of the primary metric, in the order in which its last attempt logged them.
    pub reports: Vec<f64>,
}

#[derive(Clone, Copy, Default)]
pub struct ParentState<'a> {
    pub now: i64,
    pub created_at: i64,
    pub is_canceled: bool,
    /// In the order of their creation.
    pub children: &'a [Child],
    pub batches: Option<&'a batches::Tally>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    /// The keys of the children to start.
    pub start: Vec<String>,
    /// The keys of the children to stop, each with the reason that the child will give.
    pub stop: Vec<(String, String)>,
    /// How the parent ends. Set only once no child is live.
    pub verdict: Option<Verdict>,
    /// When to decide again, if nothing happens before.
    pub wake_at: Option<i64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub status: RunStatus,
    pub reason: String,
}

pub fn decide(job: &JobSpec, parent: ParentState) -> Decision {
    let mut decision = match &job.r#type {
        _ if parent.is_canceled => Decision::end(RunStatus::Canceled, "Canceled on request."),
        Some(Type::Sweep(sweep)) => sweep::decide(sweep, parent),
        Some(Type::Pipeline(pipeline)) => pipeline::decide(pipeline, parent),
        Some(Type::Parallel(parallel)) => parallel::decide(parallel, parent),
        Some(Type::Automl(automl)) => automl::decide(automl, parent),
        Some(Type::Command(_)) | None => {
            Decision::end(RunStatus::Failed, "A command makes no children.")
        }
    };

    // The parent ends only once its children have.
    if parent.live().next().is_some()
        && let Some(verdict) = decision.verdict.take()
    {
        let reason = format!("Canceled, since its parent is ending. {}", verdict.reason);
        for child in parent.live() {
            decision.stop.push((child.key.clone(), reason.clone()));
        }
    }

    let can_be_stopped =
        |child: &Child| child.status != RunStatus::CancelRequested && !child.status.is_final();
    decision
        .stop
        .retain(|(key, _)| parent.child(key).is_some_and(can_be_stopped));
    decision
}

/// Why the result of a parent that completes is less than was asked for, as in "2 of 10 trials
/// failed".
pub fn shortfall(job: &JobSpec, parent: ParentState) -> Option<String> {
    let trials = parent.numbered();
    let failed: Vec<_> = trials
        .iter()
        .filter(|trial| trial.status == RunStatus::Failed)
        .collect();
    let failed_trials = failed.first().map(|first| {
        format!(
            "{} of {} trials failed, first {}",
            failed.len(),
            trials.len(),
            first.name
        )
    });
    match job.r#type.as_ref()? {
        Type::Parallel(_) => parallel::shortfall(parent.batches?),
        Type::Sweep(sweep) => failed_trials.or_else(|| sweep::shortfall(sweep, parent)),
        Type::Automl(_) => failed_trials,
        Type::Command(_) | Type::Pipeline(_) => None,
    }
}

impl Decision {
    /// Children that are still live are stopped first.
    fn end(status: RunStatus, reason: impl Into<String>) -> Self {
        Self {
            verdict: Some(Verdict {
                status,
                reason: reason.into(),
            }),
            ..Self::default()
        }
    }

    fn start(keys: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            start: keys.into_iter().map(|key| key.to_string()).collect(),
            ..Self::default()
        }
    }

    fn stop<'a>(children: impl Iterator<Item = &'a Child>, reason: &str) -> Self {
        Self {
            stop: children
                .map(|child| (child.key.clone(), reason.into()))
                .collect(),
            ..Self::default()
        }
    }

    /// Starts and waits for a child that its parent cannot do without. `None` once the child has
    /// completed.
    fn awaiting(key: &str, parent: ParentState) -> Option<Self> {
        match parent.child(key) {
            None => Some(Self::start([key])),
            Some(child) if child.status == RunStatus::Completed => None,
            Some(child) if child.status.is_final() => {
                Some(Self::end(RunStatus::Failed, child.describe_failure()))
            }
            Some(_) => Some(Self::default()),
        }
    }
}

impl<'a> ParentState<'a> {
    pub fn child(&self, key: &str) -> Option<&'a Child> {
        self.children.iter().find(|child| child.key == key)
    }

    fn live(&self) -> impl Iterator<Item = &'a Child> + use<'a> {
        self.children
            .iter()
            .filter(|child| !child.status.is_final())
    }

    /// The trials or workers.
    pub fn numbered(&self) -> Vec<&'a Child> {
        self.children
            .iter()
            .filter(|child| child.key.parse::<u32>().is_ok())
            .collect()
    }
}

impl Child {
    pub fn score(&self) -> Option<f64> {
        self.reports.last().copied().filter(|score| !score.is_nan())
    }

    fn describe_failure(&self) -> String {
        let ending = if self.status == RunStatus::Failed {
            "failed"
        } else {
            "was canceled"
        };
        format!("{} {ending}: {}", self.name, self.reason)
    }
}

/// Higher is better, and NaN is worst.
fn signed_score(objective: &Objective, value: f64) -> f64 {
    if value.is_nan() {
        f64::NEG_INFINITY
    } else if objective.minimize {
        -value
    } else {
        value
    }
}

/// Best first. Ties keep their order, and children with no score come last.
pub fn ranked<'a>(
    objective: &Objective,
    children: impl IntoIterator<Item = &'a Child>,
) -> Vec<&'a Child> {
    let mut ranked: Vec<_> = children.into_iter().collect();
    let rank = |child: &Child| child.score().map(|score| signed_score(objective, score));
    ranked.sort_by(|a, b| {
        rank(b)
            .partial_cmp(&rank(a))
            .unwrap_or(std::cmp::Ordering::Equal)
    });
    ranked
}

/// The numbers of the trials that the limits leave room for.
fn next_trials(trials: &[&Child], total: u64, at_once: u32) -> std::ops::Range<u64> {
    let made = trials.len() as u64;
    let live = trials
        .iter()
        .filter(|trial| !trial.status.is_final())
        .count() as u64;
    let room = if at_once == 0 {
        total
    } else {
        u64::from(at_once).saturating_sub(live)
    };
    made..total.min(made + room)
}

fn after(time: i64, seconds: u64) -> i64 {
    time.saturating_add_unsigned(seconds.saturating_mul(1000))
}
