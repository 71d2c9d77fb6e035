//! One parent's task: read what has changed, decide, act, and wait.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use prost::Message;
use runyard_control::{Child, ParentState, Verdict, batches::Tally};
use runyard_planner::{Input, RunId, RunKind};
use runyard_proto::{Board, File, RunStatus, RunType, lock, unix_millis};
use tonic::Status;

use super::{ParentHandle, checks::Checks, parent_log::ParentLog};
use crate::{
    error::{OrUnavailable, is_retryable, with_hint},
    leader::Leader,
    store::{AttemptMetadata, StoredRun},
};

/// So that a thousand trials that are to start do not keep one waiting that is to stop.
const MAX_STARTS: usize = 16;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// Deadlines are in wall-clock time, which can jump.
const MAX_SLEEP: Duration = Duration::from_secs(30);
/// Rounds take at most a third of the time, however fast metrics come.
const REST_PER_ROUND: u32 = 2;

pub(super) struct Controller {
    pub leader: Leader,
    pub family: Arc<ParentHandle>,
    pub parent: StoredRun,
    /// In the order of their creation, and in step with each other.
    pub children: Vec<Child>,
    pub members: Vec<ChildRun>,
    pub tally: Option<Tally>,
    pub journal: ParentLog,
    pub checks: Checks,
    /// The files of outputs that have been read, by run and name.
    pub folders: BTreeMap<(RunId, &'static str), Vec<File>>,
}

pub(super) struct ChildRun {
    pub run: StoredRun,
    /// What a trial has logged instead, as long as it has not logged the primary metric.
    pub other_metrics: BTreeSet<String>,
    /// The name that an AutoML trial has given itself.
    pub title: String,
    /// Once it has ended.
    pub warnings: Vec<String>,
}

pub(super) async fn control(leader: Leader, id: RunId, family: Arc<ParentHandle>) {
    loop {
        let status = match run(&leader, id, &family).await {
            Ok(()) => return,
            Err(status) => status,
        };
        tracing::warn!(
            run = id.0,
            error = status.message(),
            "a controller has to start again"
        );
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}

async fn run(leader: &Leader, id: RunId, family: &Arc<ParentHandle>) -> Result<(), Status> {
    let parent = leader.store.run(id).await.or_unavailable()?;
    if let RunKind::Controlled {
        reuses: Some(original),
    } = parent.state.kind
    {
        let verdict = leader.take_results_of(original, &parent).await?;
        return conclude(leader, &parent, verdict).await;
    }
    let known = leader.store.children(&parent).await.or_unavailable()?;
    let live = leader
        .planner
        .read(move |planner| {
            planner
                .live_children(id)
                .map(|run| run.id)
                .collect::<Vec<_>>()
        })
        .await?;
    lock(&family.changed).extend(known.into_iter().chain(live));
    let mut controller = Controller {
        journal: ParentLog::open(leader, id).await?,
        leader: leader.clone(),
        family: family.clone(),
        parent,
        children: Vec::new(),
        members: Vec::new(),
        tally: None,
        checks: Checks::default(),
        folders: BTreeMap::new(),
    };
    while controller.parent.state.end.is_none() {
        let began = std::time::Instant::now();
        controller.catch_up().await?;
        let decision = runyard_control::decide(&controller.parent.job, controller.situation());
        let board = controller.publish().await?;
        let rest = began.elapsed().min(Duration::from_secs(1)) * REST_PER_ROUND;
        if let Some(verdict) = decision.verdict {
            if controller.checks.live.is_empty() {
                return controller.finish(verdict, board).await;
            }
            for check in &controller.checks.live {
                leader.planner.apply(Input::Cancel(*check)).await?;
            }
        }
        for (key, reason) in decision.stop {
            if let Some(member) = controller.member(&key) {
                leader
                    .planner
                    .apply(Input::CancelWithReason {
                        run: member.run.state.id,
                        reason,
                    })
                    .await?;
            }
        }
        let mut started = 0;
        for key in &decision.start {
            started += usize::from(controller.start(key).await?);
            if started == MAX_STARTS {
                break;
            }
        }
        if started == 0 {
            tokio::time::sleep(rest).await;
            let due = decision
                .wake_at
                .map(|at| Duration::from_millis((at - unix_millis()).max(0) as u64));
            let _ = tokio::time::timeout(
                due.unwrap_or(MAX_SLEEP).min(MAX_SLEEP),
                family.wake.notified(),
            )
            .await;
        }
    }
    Ok(())
}

/// Outputs become assets in the commit that completes it, as a command's do.
async fn conclude(leader: &Leader, run: &StoredRun, mut verdict: Verdict) -> Result<(), Status> {
    if verdict.status == RunStatus::Completed {
        match leader.plan_publications(run.last_attempt()).await {
            Err(status) if !is_retryable(&status) => {
                verdict = Verdict {
                    status: RunStatus::Failed,
                    reason: format!("Its outputs were not published: {}.", with_hint(&status)),
                }
            }
            planned => planned?,
        }
    }
    leader
        .planner
        .apply(Input::Conclude {
            run: run.state.id,
            status: verdict.status,
            reason: verdict.reason,
        })
        .await
}

impl Controller {
    pub fn situation(&self) -> ParentState<'_> {
        ParentState {
            now: unix_millis(),
            created_at: self.parent.created_at + self.parent.state.clock_shift,
            is_canceled: self.parent.state.stop.is_some(),
            children: &self.children,
            batches: self.tally.as_ref(),
        }
    }

    pub fn member(&self, key: &str) -> Option<&ChildRun> {
        self.members
            .get(self.children.iter().position(|child| child.key == key)?)
    }

    async fn catch_up(&mut self) -> Result<(), Status> {
        let changed = std::mem::take(&mut *lock(&self.family.changed));
        for id in changed
            .into_iter()
            .filter(|id| *id != self.parent.state.id)
            .collect::<Vec<_>>()
        {
            self.read_child(id).await?;
        }
        // These come last. A child that was cancelled with its parent, or a worker that ended because all was done,
        // must not be seen without the cause.
        let id = self.parent.state.id;
        match self
            .leader
            .planner
            .read(move |planner| planner.run(id).cloned())
            .await?
        {
            Some(state) => self.parent.state = state,
            None => self.parent = self.leader.store.run(id).await.or_unavailable()?,
        }
        if self.parent.job.run_type() == RunType::Parallel {
            self.tally = Some(self.leader.tally(&self.family, id).await?);
        }
        Ok(())
    }

    pub async fn read_child(&mut self, id: RunId) -> Result<(), Status> {
        let (store, run) = (
            &self.leader.store,
            self.leader.store.run(id).await.or_unavailable()?,
        );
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
        let (attempt, place) = (
            run.last_attempt(),
            self.members
                .binary_search_by_key(&id, |member| member.run.state.id),
        );
        let same_attempt = place.ok().filter(|index| {
            self.members[*index].run.state.attempts.len() == run.state.attempts.len()
        });
        if same_attempt.is_some_and(|index| self.children[index].status.is_final()) {
            return Ok(());
        }
        // Another rank's new points could come before those that have been read.
        let continued = same_attempt.filter(|_| run.state.terms.nodes == 1);
        let mut reports = continued
            .map(|index| std::mem::take(&mut self.children[index].reports))
            .unwrap_or_default();
        let mut member = ChildRun {
            run,
            other_metrics: BTreeSet::new(),
            title: String::new(),
            warnings: Vec::new(),
        };
        if let Some(objective) = self
            .parent
            .job
            .objective()
            .filter(|_| !member.run.state.attempts.is_empty())
        {
            let new = store.metric_points(
                attempt,
                &objective.primary_metric,
                i64::MIN..=i64::MAX,
                (reports.len() as i64, i64::MAX),
            );
            reports.extend(new.await.or_unavailable()?.iter().map(|point| point.value));
            if reports.is_empty() {
                member.other_metrics = store
                    .latest_metrics(&[attempt])
                    .await
                    .or_unavailable()?
                    .into_values()
                    .flat_map(BTreeMap::into_keys)
                    .collect();
            }
        }
        let is_automl = self.parent.job.run_type() == RunType::Automl;
        if is_automl || member.run.state.end.is_some() {
            let labels = store.labels(attempt).await.or_unavailable()?;
            member.warnings = member.run.warnings.clone();
            member.warnings.extend(
                labels
                    .last_board()
                    .into_iter()
                    .flat_map(|board| board.warnings),
            );
            member.warnings.extend(labels.warnings());
            if is_automl {
                member.title = labels
                    .tags
                    .get(runyard_mlflow::NAME_TAG)
                    .cloned()
                    .unwrap_or_default();
            }
        }
        let (state, end) = (&member.run.state, member.run.state.end.as_ref());
        let child = Child {
            key: of.key,
            name: state.name.to_string(),
            status: state.status(),
            reason: end.map(|end| end.reason.clone()).unwrap_or_default(),
            ended_at: end.map_or(0, |end| end.at.0),
            reports,
        };
        // A step's end is noted before the journal has it, and so once.
        if child.status.is_final() && !self.journal.has_told_end_of(&child) {
            self.note_end(&child.key, &member.run).await?;
        }
        match place {
            Ok(index) => (self.children[index], self.members[index]) = (child, member),
            Err(index) => {
                self.children.insert(index, child);
                self.members.insert(index, member);
            }
        }
        Ok(())
    }

    /// Tells the journal and the followers.
    async fn publish(&mut self) -> Result<Board, Status> {
        let board = self.board().await?;
        self.journal
            .record(&self.leader, &self.children, &board)
            .await?;
        *lock(&self.family.board) = Some(board.clone());
        // The reason of a parent, and of its own parents, may be a child's.
        let mut run = Some(self.parent.state.id);
        while let Some(id) = run {
            self.leader.run_changed.wake(&id);
            run = lock(&self.leader.parents.parents).get(&id).copied();
        }
        Ok(board)
    }

    async fn finish(&self, verdict: Verdict, board: Board) -> Result<(), Status> {
        self.adopt_results().await?;
        self.note_surroundings().await?;
        let last_board = vec![(AttemptMetadata::Board, String::new(), board.encode_to_vec())];
        self.leader
            .store
            .put_notes(self.parent.last_attempt(), last_board)
            .await
            .or_unavailable()?;
        conclude(&self.leader, &self.parent, verdict).await
    }
}
