//! One parent's task: read what has changed, decide, act, and wait.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use prost::Message;
use runyard_control::{Child, ParentState, Verdict, batches::Tally};
use runyard_planner::{Input, RunId, RunKind};
use runyard_proto::{Board, File, RunStatus, RunType, unix_millis};
use runyard_store::{AttemptMetadata, StoredRun};

use super::{ParentDeps, checks::Checks, parent_log::ParentLog};
use crate::{cluster::parents::ParentHandle, error::Error};

/// Limits the starts in one round, so that a thousand trials that are to start do not delay one
/// that is to stop.
const MAX_STARTS: usize = 16;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// Deadlines are in wall-clock time, which can jump.
const MAX_SLEEP: Duration = Duration::from_secs(30);
/// Rounds take at most a third of the time, however fast metrics come.
const PAUSE_FACTOR: u32 = 2;

pub(super) struct Controller {
    pub deps: Arc<ParentDeps>,
    pub handle: Arc<ParentHandle>,
    pub parent: StoredRun,
    /// In the order of their creation. The next field has the same children at the same indices.
    pub children: Vec<Child>,
    pub child_runs: Vec<ChildRun>,
    pub tally: Option<Tally>,
    pub log: ParentLog,
    pub checks: Checks,
    /// The files of outputs that have been read, by run and name.
    pub output_files: BTreeMap<(RunId, &'static str), Vec<File>>,
}

pub(super) struct ChildRun {
    pub run: StoredRun,
    /// What a trial has logged instead, as long as it has not logged the primary metric.
    pub other_metrics: BTreeSet<String>,
    /// The name that an AutoML trial has given itself.
    pub title: String,
    /// Complete once the child has ended.
    pub warnings: Vec<String>,
}

pub(super) async fn control(deps: Arc<ParentDeps>, id: RunId, handle: Arc<ParentHandle>) {
    loop {
        let error = match run(&deps, id, &handle).await {
            Ok(()) => return,
            Err(error) => error,
        };
        tracing::warn!(
            run = id.0,
            error = error.message(),
            "a controller has to start again"
        );
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}

async fn run(deps: &Arc<ParentDeps>, id: RunId, handle: &Arc<ParentHandle>) -> Result<(), Error> {
    let parent = deps.store.run(id).await?;
    if let RunKind::Controlled {
        reuses: Some(original),
    } = parent.state.kind
    {
        let verdict = deps
            .result_copier
            .take_results_of(original, &parent)
            .await?;
        return conclude(deps, &parent, verdict).await;
    }

    let known = deps.store.children(&parent).await?;
    let live = deps
        .planner
        .read(move |planner| {
            planner
                .live_children(id)
                .map(|run| run.id)
                .collect::<Vec<_>>()
        })
        .await?;
    handle.changed.lock().extend(known.into_iter().chain(live));
    let mut controller = Controller {
        log: ParentLog::open(&deps.logs, id).await?,
        deps: deps.clone(),
        handle: handle.clone(),
        parent,
        children: Vec::new(),
        child_runs: Vec::new(),
        tally: None,
        checks: Checks::default(),
        output_files: BTreeMap::new(),
    };

    while controller.parent.state.end.is_none() {
        let began = std::time::Instant::now();
        controller.catch_up().await?;
        let decision = runyard_control::decide(&controller.parent.job, controller.parent_state());
        let board = controller.publish().await?;
        let pause = began.elapsed().min(Duration::from_secs(1)) * PAUSE_FACTOR;

        if let Some(verdict) = decision.verdict {
            if controller.checks.live.is_empty() {
                return controller.finish(verdict, board).await;
            }
            for check in &controller.checks.live {
                deps.planner.apply(Input::Cancel(*check)).await?;
            }
        }
        controller.stop_children(decision.stop).await?;
        let started = controller.start_children(&decision.start).await?;

        if started == 0 {
            tokio::time::sleep(pause).await;
            let until_due = match decision.wake_at {
                Some(at) => Duration::from_millis((at - unix_millis()).max(0) as u64),
                None => MAX_SLEEP,
            };
            let _ = tokio::time::timeout(until_due.min(MAX_SLEEP), handle.wake.notified()).await;
        }
    }
    Ok(())
}

/// Outputs become assets in the commit that completes the run, as a command's do.
async fn conclude(
    deps: &Arc<ParentDeps>,
    run: &StoredRun,
    mut verdict: Verdict,
) -> Result<(), Error> {
    if verdict.status == RunStatus::Completed {
        match deps
            .publications
            .plan_publications(run.last_attempt())
            .await
        {
            Err(error) if !error.is_transient() => {
                verdict = Verdict {
                    status: RunStatus::Failed,
                    reason: format!(
                        "Its outputs were not published: {}.",
                        error.message_and_hint()
                    ),
                }
            }
            planned => planned?,
        }
    }
    deps.planner
        .apply(Input::Conclude {
            run: run.state.id,
            status: verdict.status,
            reason: verdict.reason,
        })
        .await
}

impl Controller {
    pub fn parent_state(&self) -> ParentState<'_> {
        ParentState {
            now: unix_millis(),
            created_at: self.parent.created_at + self.parent.state.clock_shift,
            is_canceled: self.parent.state.stop.is_some(),
            children: &self.children,
            batches: self.tally.as_ref(),
        }
    }

    pub fn child_run(&self, key: &str) -> Option<&ChildRun> {
        self.child_runs
            .get(self.children.iter().position(|child| child.key == key)?)
    }

    /// Takes each child's key, with the reason that the child will give.
    async fn stop_children(&self, children: Vec<(String, String)>) -> Result<(), Error> {
        for (key, reason) in children {
            if let Some(child_run) = self.child_run(&key) {
                let run = child_run.run.state.id;
                self.deps
                    .planner
                    .apply(Input::CancelWithReason { run, reason })
                    .await?;
            }
        }
        Ok(())
    }

    /// Returns how many children were started.
    async fn start_children(&mut self, keys: &[String]) -> Result<usize, Error> {
        let mut started = 0;
        for key in keys {
            let has_started = self.start(key).await?;
            if has_started {
                started += 1;
            }
            if started == MAX_STARTS {
                break;
            }
        }
        Ok(started)
    }

    async fn catch_up(&mut self) -> Result<(), Error> {
        let changed = std::mem::take(&mut *self.handle.changed.lock());
        for id in changed {
            if id != self.parent.state.id {
                self.read_child(id).await?;
            }
        }

        // The parent's state and the tally are read last. A child that was cancelled with its
        // parent, or a worker that ended because all was done, must not be seen without the cause.
        let id = self.parent.state.id;
        let live_state = self
            .deps
            .planner
            .read(move |planner| planner.run(id).cloned())
            .await?;
        match live_state {
            Some(state) => self.parent.state = state,
            None => self.parent = self.deps.store.run(id).await?,
        }
        if self.parent.job.run_type() == RunType::Parallel {
            self.tally = Some(self.deps.mini_batches.tally(&self.handle, id).await?);
        }
        Ok(())
    }

    pub async fn read_child(&mut self, id: RunId) -> Result<(), Error> {
        let run = self.deps.store.run(id).await?;
        let Some(of) = run
            .state
            .child_of
            .clone()
            .filter(|of| of.parent == self.parent.state.id)
        else {
            return Ok(());
        };
        if run.job.listed_type() == RunType::Check {
            return self.read_check(of.key, &run).await;
        }

        let position = self
            .child_runs
            .binary_search_by_key(&id, |child_run| child_run.run.state.id);
        let same_attempt = position.ok().filter(|index| {
            self.child_runs[*index].run.state.attempts.len() == run.state.attempts.len()
        });
        if same_attempt.is_some_and(|index| self.children[index].status.is_final()) {
            return Ok(());
        }

        // Another rank's new points could come before those that have been read.
        let mut reports = match same_attempt {
            Some(index) if run.state.terms.nodes == 1 => {
                std::mem::take(&mut self.children[index].reports)
            }
            _ => Vec::new(),
        };
        let mut child_run = ChildRun {
            run,
            other_metrics: BTreeSet::new(),
            title: String::new(),
            warnings: Vec::new(),
        };
        self.read_metrics(&mut child_run, &mut reports).await?;
        self.read_labels(&mut child_run).await?;

        let state = &child_run.run.state;
        let end = state.end.as_ref();
        let child = Child {
            key: of.key,
            name: state.name.to_string(),
            status: state.status(),
            reason: end.map(|end| end.reason.clone()).unwrap_or_default(),
            ended_at: end.map_or(0, |end| end.at.0),
            reports,
        };
        // A step's end is noted before it is logged, so the log tells whether it has been noted.
        if child.status.is_final() && !self.log.has_logged_end_of(&child) {
            self.note_end(&child.key, &child_run.run).await?;
        }
        match position {
            Ok(index) => {
                self.children[index] = child;
                self.child_runs[index] = child_run;
            }
            Err(index) => {
                self.children.insert(index, child);
                self.child_runs.insert(index, child_run);
            }
        }
        Ok(())
    }

    /// Appends the primary metric's new values to `reports`.
    async fn read_metrics(
        &self,
        child_run: &mut ChildRun,
        reports: &mut Vec<f64>,
    ) -> Result<(), Error> {
        let Some(objective) = self.parent.job.objective() else {
            return Ok(());
        };
        if child_run.run.state.attempts.is_empty() {
            return Ok(());
        }

        let store = &self.deps.store;
        let attempt = child_run.run.last_attempt();
        let unread = (reports.len() as i64, i64::MAX);
        let points = store
            .metric_points(
                attempt,
                &objective.primary_metric,
                i64::MIN..=i64::MAX,
                unread,
            )
            .await?;
        reports.extend(points.iter().map(|point| point.value));
        if reports.is_empty() {
            let latest = store.latest_metrics(&[attempt]).await?;
            child_run.other_metrics = latest.into_values().flat_map(BTreeMap::into_keys).collect();
        }
        Ok(())
    }

    /// Reads the child's warnings, and an AutoML trial's title.
    async fn read_labels(&self, child_run: &mut ChildRun) -> Result<(), Error> {
        let is_automl = self.parent.job.run_type() == RunType::Automl;
        if !is_automl && child_run.run.state.end.is_none() {
            return Ok(());
        }

        let attempt = child_run.run.last_attempt();
        let labels = self.deps.store.labels(attempt).await?;
        child_run.warnings = child_run.run.warnings.clone();
        if let Some(board) = labels.last_board() {
            child_run.warnings.extend(board.warnings);
        }
        child_run.warnings.extend(labels.warnings());
        if is_automl && let Some(title) = labels.tags.get(runyard_mlflow::NAME_TAG) {
            child_run.title = title.clone();
        }
        Ok(())
    }

    /// Writes the parent's log, and wakes the clients that follow the parent.
    async fn publish(&mut self) -> Result<Board, Error> {
        let board = self.board().await?;
        self.log
            .record(&self.deps.logs, &self.children, &board)
            .await?;
        *self.handle.board.lock() = Some(board.clone());

        // The reason of a parent, and of its own parents, may be a child's.
        let mut run = Some(self.parent.state.id);
        while let Some(id) = run {
            self.deps.notifications.run_changed.wake(&id);
            run = self.deps.parents.parent_of(id);
        }
        Ok(board)
    }

    async fn finish(&self, verdict: Verdict, board: Board) -> Result<(), Error> {
        self.adopt_results().await?;
        self.record_dependencies().await?;
        let last_board = vec![(AttemptMetadata::Board, String::new(), board.encode_to_vec())];
        self.deps
            .store
            .put_notes(self.parent.last_attempt(), last_board)
            .await?;
        conclude(&self.deps, &self.parent, verdict).await
    }
}
