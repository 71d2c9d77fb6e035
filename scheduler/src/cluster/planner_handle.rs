//! Talking to the planner's task.

use runyard_planner::{ComputeName, Input, Machine, NodeName, Planner, Policy, RunId};
use runyard_proto::{AuditEntry, ComputeSpec};
use runyard_store::NewRun;
use tokio::sync::{mpsc, oneshot};

use crate::error::Error;

pub(super) const INBOX_CAPACITY: usize = 2048;

pub(crate) type Reply<T> = oneshot::Sender<Result<T, Error>>;

/// Called once the batch has been committed, or has failed.
pub(crate) type Answer = Box<dyn FnOnce(Result<&Planner, Error>) + Send>;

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
    pub fn without_reply(input: Input) -> Self {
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

    /// Does not wait for the commit. If the commit fails, agents are made to report everything
    /// again.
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
