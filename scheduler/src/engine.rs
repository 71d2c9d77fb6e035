//! The one task that owns the planner.
//!
//! It takes every message that is waiting, applies them, commits the changes in one transaction, and only then
//! answers callers, updates agents and calls providers. There is no batching timer, so an idle system adds no delay.

use std::{sync::Arc, time::Duration};

use runyard_planner::{Changes, ComputeName, Input, Planner, Policy, RunId};
use runyard_proto::ComputeSpec;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use crate::{
    Shared,
    error::{name_taken, refused, unavailable},
    now, provider,
    store::{Batch, Existing, NewRun},
};

const INBOX_CAPACITY: usize = 1024;
/// Deadlines are in wall-clock time, which can jump.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

type Reply<T> = oneshot::Sender<Result<T, Status>>;
/// Called once the batch's fate is known.
type Answer = Box<dyn FnOnce(Result<&Planner, Status>) + Send>;

pub(crate) enum Message {
    Apply(Input, Reply<()>),
    Submit(Box<NewRun>, Input, Reply<RunId>),
    PutCompute(ComputeSpec, Policy, Reply<()>),
    Read(Answer),
}

#[derive(Clone)]
pub(crate) struct EngineHandle(mpsc::Sender<Message>);

impl EngineHandle {
    pub fn new() -> (Self, mpsc::Receiver<Message>) {
        let (sender, receiver) = mpsc::channel(INBOX_CAPACITY);
        (Self(sender), receiver)
    }

    /// Returns once what follows from the input is durable.
    pub async fn apply(&self, input: Input) -> Result<(), Status> {
        self.call(|reply| Message::Apply(input, reply)).await
    }

    /// Does not wait for the commit. If that fails, agents are made to tell everything again.
    pub async fn tell(&self, input: Input) {
        let _ = self.0.send(Message::Apply(input, oneshot::channel().0)).await;
    }

    pub async fn submit(&self, run: NewRun, input: Input) -> Result<RunId, Status> {
        self.call(|reply| Message::Submit(Box::new(run), input, reply)).await
    }

    pub async fn put_compute(&self, spec: ComputeSpec, policy: Policy) -> Result<(), Status> {
        self.call(|reply| Message::PutCompute(spec, policy, reply)).await
    }

    /// Sees only what is durable.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Planner) -> T + Send + 'static,
    ) -> Result<T, Status> {
        self.call(|reply| Message::Read(Box::new(move |planner| drop(reply.send(planner.map(read)))))).await
    }

    async fn call<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(message(reply)).await;
        answer.await.unwrap_or_else(|_| Err(Status::unavailable("the scheduler is stopping")))
    }
}

pub(crate) struct Engine {
    shared: Arc<Shared>,
    planner: Planner,
    providers: provider::Driver,
}

impl Engine {
    pub async fn start(shared: Arc<Shared>, inbox: mpsc::Receiver<Message>) -> anyhow::Result<()> {
        let snapshot = shared.store.load_snapshot().await?;
        let mut providers = provider::Driver::new(shared.clone());
        providers.take_over(&snapshot.nodes).await?;
        let planner = Planner::restore(now(), shared.config.planner_settings(), snapshot);
        let shutdown = shared.shutdown.clone();
        let task = tokio::spawn(Self { shared, planner, providers }.run(inbox));
        // Serving without a planner would only look alive.
        tokio::spawn(async move {
            if let Err(error) = task.await {
                tracing::error!(%error, "the planner's task failed");
                shutdown.cancel();
            }
        });
        Ok(())
    }

    async fn run(mut self, mut inbox: mpsc::Receiver<Message>) {
        let mut messages = Vec::new();
        loop {
            let mut answers = Vec::new();
            match self.commit(std::mem::take(&mut messages), &mut answers).await {
                Ok(changes) => {
                    self.act(changes);
                    answers.into_iter().for_each(|answer| answer(Ok(&self.planner)));
                }
                Err(error) => {
                    let status = unavailable(&error);
                    answers.into_iter().for_each(|answer| answer(Err(status.clone())));
                    self.reload().await;
                    // If the next commit fails too, those who wait are told so.
                    messages.extend(std::iter::from_fn(|| inbox.try_recv().ok()).take(INBOX_CAPACITY));
                    continue;
                }
            }
            let deadline = self.planner.next_deadline();
            let sleep =
                deadline.map(|deadline| Duration::from_millis((deadline.0 - now().0).max(0) as u64).min(LONGEST_SLEEP));
            tokio::select! {
                _ = inbox.recv_many(&mut messages, INBOX_CAPACITY) => {}
                () = tokio::time::sleep(sleep.unwrap_or_default()), if sleep.is_some() => {}
                () = self.shared.shutdown.cancelled() => return,
            }
        }
    }

    async fn commit(&mut self, messages: Vec<Message>, answers: &mut Vec<Answer>) -> anyhow::Result<Changes> {
        let mut batch = self.shared.store.batch();
        let mut failure = None;
        for message in messages {
            let answer = match message {
                Message::Apply(input, reply) => answer(reply, self.planner.apply(now(), input).map_err(refused)),
                Message::PutCompute(spec, policy, reply) => {
                    let name = ComputeName::from(spec.name.as_str());
                    let applied = self.planner.apply(now(), Input::PutCompute { name, policy });
                    answer(reply, applied.map(|()| batch.put_compute_spec(spec)).map_err(refused))
                }
                Message::Submit(run, input, reply) => {
                    let submitted = self.submit(&mut batch, *run, input).await;
                    answer(
                        reply,
                        submitted.map_err(|error| failure = Some(error)).unwrap_or(Err(Status::unavailable(""))),
                    )
                }
                Message::Read(read) => read,
            };
            answers.push(answer);
        }
        if let Some(error) = failure {
            return Err(error);
        }
        let changes = self.planner.decide(now());
        batch.commit(&changes).await?;
        Ok(changes)
    }

    async fn submit(&mut self, batch: &mut Batch, run: NewRun, input: Input) -> anyhow::Result<Result<RunId, Status>> {
        match batch.find_existing(&run).await? {
            Some(Existing::SameKey(id)) => return Ok(Ok(id)),
            Some(Existing::SameName) => return Ok(Err(name_taken(&run.name))),
            None => {}
        }
        let id = self.planner.next_run_id();
        if let Err(refusal) = self.planner.apply(now(), input) {
            return Ok(Err(refused(refusal)));
        }
        batch.insert_run(id, &run).await?;
        Ok(Ok(id))
    }

    fn act(&mut self, changes: Changes) {
        let shared = &self.shared;
        for (node, assignments) in changes.desired {
            shared.fleet.set_desired(node, assignments);
        }
        for run in &changes.runs {
            let reason = run.end.as_ref().map(|end| end.reason.lines().next().unwrap_or_default());
            tracing::info!(run = %run.name, attempt = run.attempts.len(), status = run.status().name(), reason, "a run changed");
            let live_attempt = run.live_attempt().map(|_| run.attempts.len() as u32);
            if live_attempt.is_none() {
                shared.fleet.set_activity(run.id, None);
            }
            for key in shared.logs.open_logs(run.id).into_iter().filter(|key| Some(key.attempt) != live_attempt) {
                let shared = shared.clone();
                tokio::spawn(async move { shared.logs.close(key).await.map_err(|error| unavailable(&error)) });
            }
            shared.run_changed.wake(&run.id);
        }
        for node in &changes.removed_nodes {
            tracing::info!(%node, "a node is gone");
            shared.fleet.remove(node);
            shared.gate.forget_node(node);
        }
        for compute in &changes.rescheduled {
            shared.compute_changed.wake(compute);
        }
        for effect in changes.effects {
            self.providers.carry_out(effect);
        }
    }

    /// After a failed commit, memory is ahead of the store, so it is dropped.
    async fn reload(&mut self) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            match self.shared.store.load_snapshot().await {
                Ok(snapshot) => {
                    self.planner = Planner::restore(now(), self.shared.config.planner_settings(), snapshot);
                    return self.shared.fleet.evict_all();
                }
                Err(error) => drop(unavailable(&error)),
            }
        }
    }
}

fn answer<T: Send + 'static>(reply: Reply<T>, result: Result<T, Status>) -> Answer {
    Box::new(move |committed| drop(reply.send(committed.and(result))))
}
