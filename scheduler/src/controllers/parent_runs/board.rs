//! How a parent's children are doing, summarised for users.

use std::collections::{BTreeSet, HashMap};

use runyard_control::{Child, automl, parallel, ranked, sampling, sweep};
use runyard_proto::{job_spec::Type, *};
use runyard_store::Tree;
use runyard_text as text;

use super::controller::{ChildRun, Controller};
use crate::error::Error;

/// A script that logs only other metrics for this long may still log the primary one at its end,
/// but that is worth a warning.
const SUSPICIOUS_MILLISECONDS: i64 = 120_000;
const MAX_NAMES: usize = 20;
const MAX_WARNINGS: usize = 20;
const MAX_NOTICE_BYTES: u64 = 16 << 10;
const MAX_DETAIL_LENGTH: usize = 400;

struct ChildWarning<'a> {
    warning: &'a str,
    /// The first child that has the warning.
    name: &'a str,
    /// How many other children have it too.
    others: usize,
}

impl ChildWarning<'_> {
    fn describe(self) -> String {
        let Self {
            warning,
            name,
            others,
        } = self;
        if warning.starts_with(&format!("{name}_")) {
            // The warning already names one of the child's own children.
            warning.into()
        } else if others == 0 {
            format!("{name}: {warning}")
        } else {
            format!("{name} and {others} more: {warning}")
        }
    }
}

impl Controller {
    pub(super) async fn board(&self) -> Result<Board, Error> {
        let job = &self.parent.job;
        let trials = self.parent_state().numbered();
        let mut board = Board {
            rows: self.rows(),
            ..Board::default()
        };
        match &job.r#type {
            Some(Type::Sweep(sweep)) => {
                let objective = sweep.objective.clone().unwrap_or_default();
                board.summary = format!(
                    "{} of {} trials have ended",
                    count_ended(trials.iter().copied()),
                    sampling::trial_count(sweep)
                );
                if let Some(best) = sweep::best(&objective, &trials) {
                    board.best_child = best.name.clone();
                }
                if let Some(warning) = self.missing_metric(&objective.primary_metric) {
                    board.warnings.push(warning);
                }
            }
            Some(Type::Automl(automl)) => {
                board.summary = format!(
                    "{} of at most {} trials have ended",
                    count_ended(trials.iter().copied()),
                    automl.limits.unwrap_or_default().max_total
                );
                if let Some(source) = self.source() {
                    board.best_child = source.run.state.name.to_string();
                }
                board.warnings = self.notices().await?;
            }
            Some(Type::Pipeline(pipeline)) => {
                board.summary = format!(
                    "{} of {} steps have ended",
                    count_ended(self.children.iter()),
                    pipeline.steps.len()
                );
                board.rows = self.step_rows(&pipeline.steps, board.rows);
            }
            _ => {
                if let Some(tally) = &self.tally {
                    board.summary = parallel::summary(tally);
                }
            }
        }

        if let Some(why) = runyard_control::shortfall(job, self.parent_state()) {
            board
                .warnings
                .push(format!("Its result is partial: {why}."));
        }
        board.warnings.extend(self.warnings_of_children());
        Ok(board)
    }

    /// A row for each child, ranked if the job has an objective.
    fn rows(&self) -> Vec<BoardRow> {
        let keys = self.children.iter().map(|child| &child.key);
        let runs_by_key: HashMap<_, _> = keys.zip(&self.child_runs).collect();
        let children = match self.parent.job.objective() {
            Some(objective) => ranked(objective, &self.children),
            None => self.children.iter().collect(),
        };
        children
            .into_iter()
            .map(|child| row(child, runs_by_key[&child.key]))
            .collect()
    }

    /// A row for each of a pipeline's steps, in their order, whether or not the step has started.
    fn step_rows(&self, steps: &[Step], started: Vec<BoardRow>) -> Vec<BoardRow> {
        let mut started: HashMap<_, _> = started
            .into_iter()
            .map(|row| (row.key.clone(), row))
            .collect();
        steps
            .iter()
            .map(|step| {
                started
                    .remove(&step.name)
                    .unwrap_or_else(|| self.unstarted(step))
            })
            .collect()
    }

    /// Each warning is given once, with the first child that has it.
    fn warnings_of_children(&self) -> Vec<String> {
        let mut distinct = Vec::<ChildWarning>::new();
        let mut left_out = 0;
        for (child, child_run) in self.children.iter().zip(&self.child_runs) {
            for warning in &child_run.warnings {
                if let Some(known) = distinct.iter_mut().find(|known| known.warning == warning) {
                    known.others += 1;
                } else if distinct.len() < MAX_WARNINGS {
                    distinct.push(ChildWarning {
                        warning,
                        name: &child.name,
                        others: 0,
                    });
                } else {
                    left_out += 1;
                }
            }
        }

        let mut warnings: Vec<_> = distinct.into_iter().map(ChildWarning::describe).collect();
        if left_out > 0 {
            warnings.push(format!("Its children have {left_out} more warnings."));
        }
        warnings
    }

    fn unstarted(&self, step: &Step) -> BoardRow {
        let is_missing = |need: &&str| {
            self.parent_state()
                .child(need)
                .is_none_or(|child| child.status != RunStatus::Completed)
        };
        let missing = text::some_of(step.needs().filter(is_missing).collect::<BTreeSet<_>>());
        BoardRow {
            key: step.name.clone(),
            detail: match missing.as_str() {
                "" if self.checks.is_pending_for(&step.name) => {
                    "A node is looking whether it can be reused.".into()
                }
                "" => String::new(),
                missing => format!("It needs {missing}."),
            },
            ..BoardRow::default()
        }
    }

    fn missing_metric(&self, primary: &str) -> Option<String> {
        if self.children.iter().any(|trial| !trial.reports.is_empty()) {
            return None;
        }
        let seen: BTreeSet<_> = self
            .child_runs
            .iter()
            .flat_map(|child_run| &child_run.other_metrics)
            .map(String::as_str)
            .collect();
        let likely = runyard_spec::nearest(primary, seen.iter().copied());
        let has_had_its_chance = |child_run: &ChildRun| {
            let started = child_run
                .run
                .state
                .attempts
                .last()
                .and_then(|attempt| attempt.started_at);
            child_run.run.state.status() == RunStatus::Completed
                || (!child_run.other_metrics.is_empty()
                    && started.is_some_and(|at| unix_millis() - at.0 > SUSPICIOUS_MILLISECONDS))
        };
        if likely.is_none() && !self.child_runs.iter().any(has_had_its_chance) {
            return None;
        }

        let mut names: Vec<_> = seen
            .iter()
            .take(MAX_NAMES)
            .map(|name| format!("`{name}`"))
            .collect();
        if seen.len() > MAX_NAMES {
            names.push("…".into());
        }
        let logged = if names.is_empty() {
            "no metrics at all".into()
        } else {
            names.join(", ")
        };
        let remedy = match likely {
            Some(name) => format!("did you mean `{name}`?"),
            None => "log it with MLflow, or change `objective.primary_metric`".into(),
        };
        Some(format!(
            "no trial has logged the primary metric `{primary}`. They have logged {logged}; {remedy}"
        ))
    }

    /// The notices that AutoML's preparation has written.
    async fn notices(&self) -> Result<Vec<String>, Error> {
        let Some(ChildRun { run, .. }) = self
            .child_run(automl::PREPARE)
            .filter(|prepare| prepare.run.state.end.is_some())
        else {
            return Ok(Vec::new());
        };
        let tree = Tree::Run {
            id: run.last_attempt(),
            output: "prepared",
        };
        let files = self.deps.store.files_at(tree, "notices.txt").await?;
        let Some(file) = files.first().filter(|file| file.size > 0) else {
            return Ok(Vec::new());
        };
        let text = self
            .deps
            .blobs
            .read(&file.hash, 0..file.size.min(MAX_NOTICE_BYTES))
            .await?;
        Ok(String::from_utf8_lossy(&text)
            .lines()
            .filter(|line| !line.is_empty())
            .map(Into::into)
            .collect())
    }
}

fn count_ended<'a>(children: impl Iterator<Item = &'a Child>) -> usize {
    children.filter(|child| child.status.is_final()).count()
}

fn describe_parameter(name: &str, value: &str) -> String {
    match value.parse() {
        Ok(number) if value.len() > 10 && value.contains('.') => {
            format!("{name}={}", text::number(number))
        }
        _ => format!("{name}={value}"),
    }
}

fn row(child: &Child, child_run: &ChildRun) -> BoardRow {
    let job = &child_run.run.job;
    let mut detail: Vec<_> = job
        .command()
        .into_iter()
        .flat_map(|command| &command.search_space)
        .filter(|(name, _)| !name.contains('.'))
        .map(|(name, value)| describe_parameter(name, value))
        .collect();
    if let Some(reuse_reason) = &child_run.run.notes.reuse_reason {
        detail.push(reuse_reason.clone());
    }
    detail.push(child_run.title.clone());
    BoardRow {
        key: child.key.clone(),
        name: child.name.clone(),
        status: child.status.into(),
        score: child.score(),
        detail: text::shorten(detail.join(" ").trim(), MAX_DETAIL_LENGTH).into(),
        reused: child_run.run.state.is_reused(),
    }
}
