//! How a parent's children are doing, for a person.

use std::collections::BTreeSet;

use runyard_control::{Child, automl, parallel, ranked, sampling, sweep};
use runyard_proto::{job_spec::Type, *};
use tonic::Status;

use super::{
    REUSE,
    controller::{ChildRun, Controller},
};
use crate::{error::OrUnavailable, store::Tree};

/// A script that logs only other metrics for this long may still log the primary one at its end, but that is worth a word.
const SUSPICIOUS_MILLISECONDS: i64 = 120_000;
const MAX_NAMES: usize = 20;
const MAX_WARNINGS: usize = 20;
const MAX_NOTICE_BYTES: u64 = 16 << 10;
const MAX_DETAIL_LENGTH: usize = 400;

impl Controller {
    pub(super) async fn board(&self) -> Result<Board, Status> {
        let (job, trials) = (&self.parent.job, self.situation().numbered());
        let members: std::collections::HashMap<_, _> = self
            .children
            .iter()
            .map(|child| &child.key)
            .zip(&self.members)
            .collect();
        let children = job.objective().map_or_else(
            || self.children.iter().collect(),
            |objective| ranked(objective, &self.children),
        );
        let mut board = Board {
            rows: children
                .into_iter()
                .map(|child| row(child, members[&child.key]))
                .collect(),
            ..Board::default()
        };
        let ended = |children: &[&Child]| {
            children
                .iter()
                .filter(|child| child.status.is_final())
                .count()
        };
        match &job.r#type {
            Some(Type::Sweep(it)) => {
                let objective = it.objective.clone().unwrap_or_default();
                board.summary = format!(
                    "{} of {} trials have ended",
                    ended(&trials),
                    sampling::trial_count(it)
                );
                board.best_child = sweep::best(&objective, &trials)
                    .map(|best| best.name.clone())
                    .unwrap_or_default();
                board
                    .warnings
                    .extend(self.missing_metric(&objective.primary_metric));
            }
            Some(Type::Automl(it)) => {
                board.summary = format!(
                    "{} of at most {} trials have ended",
                    ended(&trials),
                    it.limits.unwrap_or_default().max_total
                );
                board.best_child = self
                    .source()
                    .map(|member| member.run.state.name.to_string())
                    .unwrap_or_default();
                board.warnings = self.notices().await?;
            }
            Some(Type::Pipeline(it)) => {
                board.summary = format!(
                    "{} of {} steps have ended",
                    ended(&self.children.iter().collect::<Vec<_>>()),
                    it.steps.len()
                );
                let mut started: std::collections::HashMap<_, _> = board
                    .rows
                    .into_iter()
                    .map(|row| (row.key.clone(), row))
                    .collect();
                board.rows = it
                    .steps
                    .iter()
                    .map(|step| {
                        started
                            .remove(&step.name)
                            .unwrap_or_else(|| self.unstarted(step))
                    })
                    .collect();
            }
            _ => {
                board.summary = self
                    .tally
                    .as_ref()
                    .map(parallel::summary)
                    .unwrap_or_default()
            }
        }
        let shortfall = runyard_control::shortfall(job, self.situation());
        board
            .warnings
            .extend(shortfall.map(|why| format!("Its result is partial: {why}.")));
        board.warnings.extend(self.warnings_of_children());
        Ok(board)
    }

    /// Each is given once, with the first child that has it.
    fn warnings_of_children(&self) -> Vec<String> {
        let mut distinct = Vec::<(&String, &str, usize)>::new();
        let mut left_out = 0;
        for (child, member) in self.children.iter().zip(&self.members) {
            for warning in &member.warnings {
                if let Some((.., others)) =
                    distinct.iter_mut().find(|(known, ..)| *known == warning)
                {
                    *others += 1;
                } else if distinct.len() < MAX_WARNINGS {
                    distinct.push((warning, &child.name, 0));
                } else {
                    left_out += 1;
                }
            }
        }
        let describe = |(warning, name, others): (&String, &str, usize)| match others {
            // It names one of the child's own children.
            _ if warning.starts_with(&format!("{name}_")) => warning.clone(),
            0 => format!("{name}: {warning}"),
            _ => format!("{name} and {others} more: {warning}"),
        };
        let mut warnings: Vec<_> = distinct.into_iter().map(describe).collect();
        warnings
            .extend((left_out > 0).then(|| format!("Its children have {left_out} more warnings.")));
        warnings
    }

    fn unstarted(&self, step: &Step) -> BoardRow {
        let is_missing = |need: &&str| {
            self.situation()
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
            .members
            .iter()
            .flat_map(|member| &member.other_metrics)
            .map(String::as_str)
            .collect();
        let likely = runyard_spec::nearest(primary, seen.iter().copied());
        let has_had_its_chance = |member: &ChildRun| {
            let started = member
                .run
                .state
                .attempts
                .last()
                .and_then(|attempt| attempt.started_at);
            member.run.state.status() == RunStatus::Completed
                || (!member.other_metrics.is_empty()
                    && started.is_some_and(|at| unix_millis() - at.0 > SUSPICIOUS_MILLISECONDS))
        };
        let mut names: Vec<_> = seen
            .iter()
            .take(MAX_NAMES)
            .map(|name| format!("`{name}`"))
            .collect();
        names.extend((seen.len() > MAX_NAMES).then(|| "…".into()));
        let logged = if names.is_empty() {
            "no metrics at all".into()
        } else {
            names.join(", ")
        };
        let remedy = likely.map_or(
            "log it with MLflow, or change `objective.primary_metric`".into(),
            |name| format!("did you mean `{name}`?"),
        );
        (likely.is_some() || self.members.iter().any(has_had_its_chance))
            .then(|| format!("no trial has logged the primary metric `{primary}`. They have logged {logged}; {remedy}"))
    }

    /// What AutoML's preparation had to say.
    async fn notices(&self) -> Result<Vec<String>, Status> {
        let Some(ChildRun { run, .. }) = self
            .member(automl::PREPARE)
            .filter(|it| it.run.state.end.is_some())
        else {
            return Ok(Vec::new());
        };
        let files = self
            .leader
            .store
            .files_at(
                Tree::Run {
                    id: run.last_attempt(),
                    output: "prepared",
                },
                "notices.txt",
            )
            .await
            .or_unavailable()?;
        let Some(file) = files.first().filter(|file| file.size > 0) else {
            return Ok(Vec::new());
        };
        let text = self
            .leader
            .blobs
            .read(&file.hash, 0..file.size.min(MAX_NOTICE_BYTES))
            .await
            .or_unavailable()?;
        Ok(String::from_utf8_lossy(&text)
            .lines()
            .filter(|line| !line.is_empty())
            .map(Into::into)
            .collect())
    }
}

fn row(child: &Child, member: &ChildRun) -> BoardRow {
    let values = member
        .run
        .job
        .command()
        .into_iter()
        .flat_map(|command| &command.search_space);
    let values = values
        .filter(|(name, _)| !name.contains('.'))
        .map(|(name, value)| match value.parse() {
            Ok(number) if value.len() > 10 && value.contains('.') => {
                format!("{name}={}", text::number(number))
            }
            _ => format!("{name}={value}"),
        });
    let detail: Vec<_> = values
        .chain(member.run.job.properties.get(REUSE).cloned())
        .chain([member.title.clone()])
        .collect();
    BoardRow {
        key: child.key.clone(),
        name: child.name.clone(),
        status: child.status.into(),
        score: child.score(),
        detail: text::shorten(detail.join(" ").trim(), MAX_DETAIL_LENGTH).into(),
        reused: member.run.state.is_reused(),
    }
}
