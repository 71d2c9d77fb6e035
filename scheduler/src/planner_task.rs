//! The one task that owns the planner.
//!
//! It takes every message that is waiting, applies them, commits the changes in one transaction, and only then
//! answers callers, updates agents and calls providers. There is no batching timer, so an idle system adds no delay.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use runyard_planner::{
    Changes, ComputeName, Input, Machine, NodeName, Planner, Policy, Run, RunId,
};
use runyard_proto::{AuditEntry, ComputeSpec};
use tokio::sync::{mpsc, oneshot};

use crate::{
    Shared,
    clock::{ClockWatch, steady_millis},
    error::{Error, unavailable},
    leader::parent_runs,
    now, provider,
    store::{Batch, Existing, NewRun, TokenOwner},
};

const INBOX_CAPACITY: usize = 2048;
/// Deadlines are in wall-clock time, which can jump.
const MAX_SLEEP: Duration = Duration::from_secs(10);
/// Waking this much too late shows that the process was paused, and not that its agents were silent.
const MAX_OVERSLEEP: Duration = Duration::from_secs(20);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(60);

type Reply<T> = oneshot::Sender<Result<T, Error>>;
/// Called once the batch has been committed, or has failed.
type Answer = Box<dyn FnOnce(Result<&Planner, Error>) + Send>;
type SubmitAnswer = Box<dyn FnOnce(Result<(&Planner, Accepted), Error>) + Send>;

pub(crate) enum Message {
    Apply(Box<Input>, Reply<()>),
    Submit(Box<Submission>, SubmitAnswer),
    PutCompute(Box<ComputeSpec>, Policy, Reply<()>),
    Join(JoiningMachine, Reply<NodeName>),
    Read(Answer),
}

impl Message {
    /// An input whose result nobody waits for.
    fn without_reply(input: Input) -> Self {
        Self::Apply(input.into(), oneshot::channel().0)
    }
}

pub(crate) struct Submission {
    pub run: NewRun,
    /// Without an input, the run is an MLflow client's, and only needs an id.
    pub input: Option<Input>,
    /// Stored with the run, if the run is new.
    pub audit_entry: Option<AuditEntry>,
}

#[derive(Clone, Copy)]
pub(crate) struct Accepted {
    pub id: RunId,
    /// If false, `id` is that of an earlier run with the same idempotency key.
    pub is_new: bool,
}

pub(crate) struct JoiningMachine {
    pub compute: ComputeName,
    pub name: String,
    pub machine: Machine,
    pub credential_hash: String,
}

#[derive(Clone)]
pub(crate) struct PlannerHandle(mpsc::Sender<Message>);

impl PlannerHandle {
    pub fn new() -> (Self, mpsc::Receiver<Message>) {
        let (sender, receiver) = mpsc::channel(INBOX_CAPACITY);
        (Self(sender), receiver)
    }

    /// Returns once what follows from the input is durable.
    pub async fn apply(&self, input: Input) -> Result<(), Error> {
        self.call(|reply| Message::Apply(input.into(), reply)).await
    }

    /// Does not wait for the commit. If the commit fails, agents are made to report everything again.
    pub async fn send(&self, input: Input) {
        let _ = self.0.send(Message::without_reply(input)).await;
    }

    pub async fn submit(&self, run: NewRun, input: Option<Input>) -> Result<RunId, Error> {
        let submission = Submission {
            run,
            input,
            audit_entry: None,
        };
        self.submit_and_read(submission, |_, accepted| accepted.id)
            .await
    }

    /// Reads once the run is durable.
    pub async fn submit_and_read<T: Send + 'static>(
        &self,
        submission: Submission,
        read: impl FnOnce(&Planner, Accepted) -> T + Send + 'static,
    ) -> Result<T, Error> {
        self.call(|reply| {
            let answer = move |result: Result<(&Planner, _), _>| {
                let _ = reply.send(result.map(|(planner, accepted)| read(planner, accepted)));
            };
            Message::Submit(submission.into(), Box::new(answer))
        })
        .await
    }

    pub async fn put_compute(&self, spec: ComputeSpec, policy: Policy) -> Result<(), Error> {
        self.call(|reply| Message::PutCompute(spec.into(), policy, reply))
            .await
    }

    pub async fn join(&self, joining: JoiningMachine) -> Result<NodeName, Error> {
        self.call(|reply| Message::Join(joining, reply)).await
    }

    /// Sees only what is durable.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Planner) -> T + Send + 'static,
    ) -> Result<T, Error> {
        self.call(|reply| {
            Message::Read(Box::new(move |planner| {
                let _ = reply.send(planner.map(read));
            }))
        })
        .await
    }

    async fn call<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(message(reply)).await;
        answer.await.unwrap_or_else(|_| Err(Error::stopping()))
    }
}

pub(crate) struct PlannerTask {
    shared: Arc<Shared>,
    planner: Planner,
    providers: provider::Driver,
    clock: ClockWatch,
}

impl PlannerTask {
    pub async fn start(shared: Arc<Shared>, inbox: mpsc::Receiver<Message>) -> anyhow::Result<()> {
        let snapshot = shared.store.load_snapshot().await?;
        shared
            .computes
            .update(shared.store.compute_specs().await?, &[]);
        let mut providers = provider::Driver::new(shared.clone());
        let inputs = if shared.inertia.is_some() {
            Vec::new()
        } else {
            providers.take_over(&snapshot).await?
        };
        let mut planner = Planner::restore(now(), shared.config.planner_settings(), snapshot);
        for input in inputs {
            planner.apply(now(), input)?;
        }
        for run in planner.live_runs() {
            parent_runs::track(&shared, run);
        }

        let task = Self {
            shared: shared.clone(),
            planner,
            providers,
            clock: ClockWatch::start(),
        };
        let task = shared.spawn(task.run(inbox));
        // Serving without a planner would only look alive.
        tokio::spawn(async move {
            if let Err(error) = task.await {
                shared.end_term(Error::unavailable(format!(
                    "the planner's task failed: {error}"
                )));
            }
        });
        Ok(())
    }

    async fn run(mut self, mut inbox: mpsc::Receiver<Message>) {
        let mut messages = Vec::new();
        loop {
            let mut answers = Vec::new();
            let commit = tokio::time::timeout(
                COMMIT_TIMEOUT,
                self.commit(std::mem::take(&mut messages), &mut answers),
            );
            match commit.await.context("the store does not answer").flatten() {
                Ok(changes) => self.act(changes),
                Err(error) => {
                    let status = unavailable(&error);
                    for answer in answers {
                        answer(Err(status.clone()));
                    }
                    self.shared.end_term(status);
                    return;
                }
            }
            for answer in answers {
                answer(Ok(&self.planner));
            }

            let sleep = self.time_to_next_deadline();
            let asleep_at = steady_millis();
            tokio::select! {
                _ = inbox.recv_many(&mut messages, INBOX_CAPACITY) => {}
                () = tokio::time::sleep(sleep.unwrap_or_default()), if sleep.is_some() => {}
            }
            let millis = steady_millis() - asleep_at;
            if sleep.is_some_and(|sleep| millis > (sleep + MAX_OVERSLEEP).as_millis() as i64) {
                messages.insert(0, Message::without_reply(Input::Paused { millis }));
            }
        }
    }

    /// `None` if only a message can give the planner something to do.
    fn time_to_next_deadline(&self) -> Option<Duration> {
        let deadline = self.planner.next_deadline()?;
        if self.shared.inertia.is_some() {
            return None;
        }
        let millis = (deadline.0 - now().0).max(0) as u64;
        Some(Duration::from_millis(millis).min(MAX_SLEEP))
    }

    async fn commit(
        &mut self,
        messages: Vec<Message>,
        answers: &mut Vec<Answer>,
    ) -> anyhow::Result<Changes> {
        self.shared.reserve.tend();
        let mut batch = self.shared.store.batch();
        let new_runs: Vec<_> = messages
            .iter()
            .filter_map(|message| match message {
                Message::Submit(submission, _) => Some(&submission.run),
                _ => None,
            })
            .collect();
        // A failure is returned only once every message has its answer queued, so that every caller hears of it.
        let looked_up = batch.look_up(&new_runs).await;
        if let Some(millis) = self.clock.jump() {
            tracing::warn!(millis, "the clock has been set");
            self.planner.apply(now(), Input::ClockJumped { millis })?;
        }
        for message in messages {
            self.handle(message, &mut batch, answers).await?;
        }
        looked_up?;

        let changes = if self.shared.inertia.is_some() {
            self.planner.stand_still()
        } else {
            self.planner.decide(now())
        };
        let specs = batch.compute_specs.clone();
        let began = std::time::Instant::now();
        batch.commit(&changes).await?;
        self.shared
            .computes
            .update(specs.into_values(), &changes.removed_computes);
        if changes.has_records() {
            self.shared
                .metrics
                .commit_seconds
                .observe(began.elapsed().as_secs_f64());
        }
        Ok(changes)
    }

    /// Applies the message, and queues its answer for after the commit.
    async fn handle(
        &mut self,
        message: Message,
        batch: &mut Batch,
        answers: &mut Vec<Answer>,
    ) -> anyhow::Result<()> {
        match message {
            Message::Apply(input, reply) => {
                let applied = self.planner.apply(now(), *input);
                answers.push(answer(reply, applied.map_err(Error::from)));
            }
            Message::PutCompute(spec, policy, reply) => {
                let name = ComputeName::from(spec.name.as_str());
                let applied = self
                    .planner
                    .apply(now(), Input::PutCompute { name, policy });
                if applied.is_ok() {
                    batch.put_compute_spec(*spec);
                }
                answers.push(answer(reply, applied.map_err(Error::from)));
            }
            Message::Submit(submission, answer) => {
                let accepted = self.submit(batch, *submission);
                answers.push(Box::new(move |committed| {
                    answer(committed.and_then(|planner| Ok((planner, accepted?))))
                }));
            }
            Message::Join(joining, reply) => match self.join(batch, joining).await {
                Ok(joined) => answers.push(answer(reply, joined)),
                Err(error) => {
                    // The store has failed. The caller gets that status with the rest of the batch.
                    answers.push(answer(reply, Err(Error::unavailable(""))));
                    return Err(error);
                }
            },
            Message::Read(read) => answers.push(read),
        }
        Ok(())
    }

    async fn join(
        &mut self,
        batch: &mut Batch,
        joining: JoiningMachine,
    ) -> anyhow::Result<Result<NodeName, Error>> {
        let JoiningMachine {
            compute,
            name,
            machine,
            credential_hash,
        } = joining;
        match batch.find_token(&credential_hash).await? {
            Some(TokenOwner::Node(node)) => return Ok(Ok(node)),
            Some(_) => return Ok(Err(Error::invalid("the credential must be a new secret"))),
            None => {}
        }
        let node = self.planner.free_node_name(&name);
        let input = Input::Join {
            node: node.clone(),
            compute,
            machine,
        };
        if let Err(refusal) = self.planner.apply(now(), input) {
            return Ok(Err(Error::from(refusal)));
        }
        batch.add_credential(credential_hash, node.clone());
        Ok(Ok(node))
    }

    fn submit(&mut self, batch: &mut Batch, submission: Submission) -> Result<Accepted, Error> {
        let Submission {
            run,
            input,
            audit_entry,
        } = submission;
        let accepted = match (batch.submissions.existing(&run), input) {
            (Some(Existing::SameKey(id)), _) => Accepted { id, is_new: false },
            (Some(Existing::SameName), _) => return Err(Error::name_taken(&run.name)),
            (Some(Existing::NoWorkspace), _) => {
                return Err(Error::not_found("the workspace has just been deleted"));
            }
            (None, None) => Accepted {
                id: self.planner.take_run_id(),
                is_new: true,
            },
            (None, Some(input)) => {
                let id = self.planner.next_run_id();
                self.planner.apply(now(), input)?;
                self.shared.metrics.submitted.inc();
                Accepted { id, is_new: true }
            }
        };
        if accepted.is_new {
            if let Some(entry) = audit_entry {
                batch.audit_entries.push(entry);
            }
            batch.submissions.add(accepted.id, run);
        }
        Ok(accepted)
    }

    fn act(&mut self, changes: Changes) {
        let shared = &self.shared;
        if changes.has_records() {
            shared.anything_changed.wake(&());
        }
        for node in &changes.removed_nodes {
            tracing::info!(%node, "a node is gone");
            shared.agents.remove(node);
            shared.tunnel_pool.remove(node);
            shared.gate.forget_node(node);
        }
        for (node, assignments) in changes.desired {
            shared.agents.set_desired(node, assignments);
        }
        let is_top_level_end = |run: &Run| run.end.is_some() && run.child_of.is_none();
        if !changes.lost_nodes.is_empty() || changes.runs.iter().any(is_top_level_end) {
            shared.event_happened.notify_one();
        }
        for run in &changes.runs {
            announce(shared, run);
        }
        for compute in &changes.rescheduled {
            shared.compute_changed.wake(compute);
        }
        for effect in changes.effects {
            self.providers.carry_out(effect);
        }
    }
}

fn announce(shared: &Arc<Shared>, run: &Run) {
    let reason = run
        .end
        .as_ref()
        .map(|end| end.reason.lines().next().unwrap_or_default());
    let attempt = run.attempts.len();
    let status = run.status().name();
    if run.end.is_none() && attempt <= 1 {
        tracing::debug!(run = %run.name, attempt, status, "a run changed");
    } else {
        tracing::info!(run = %run.name, attempt, status, reason, "a run changed");
    }
    if run.end.is_some() {
        shared.metrics.count_ended(run.status(), 1);
        shared
            .metrics
            .retried
            .inc_by(run.attempts.len().saturating_sub(1) as u64);
    }

    let live_attempt = run.live_attempt().map(|_| run.attempts.len() as u32);
    if live_attempt.is_none() {
        shared.agents.set_activity(run.id, None);
    }
    for key in shared.logs.open_logs(run.id) {
        if Some(key.attempt) == live_attempt {
            continue;
        }
        let owned = shared.clone();
        shared.spawn(async move {
            while let Err(error) = owned.logs.close(key).await {
                unavailable(&error);
                tokio::time::sleep(Duration::from_secs(5)).await;
            }
        });
    }

    parent_runs::track(shared, run);
    shared.run_changed.wake(&run.id);
}

fn answer<T: Send + 'static>(reply: Reply<T>, result: Result<T, Error>) -> Answer {
    Box::new(move |committed| {
        let _ = reply.send(committed.and(result));
    })
}
