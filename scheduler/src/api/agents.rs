//! The `Agents` service.

use std::sync::atomic::{AtomicU64, Ordering};

use runyard_planner::{self as planner, Input, NodeName, Report, RunId, RunKind, SessionId};
use runyard_proto::{agent_message::Message, agents_server::Agents, refusal::refuse, *};
use tonic::{Code, Request, Response, Status, Streaming};

use super::{Api, Reply, Stream, computes::millis};
use crate::{
    auth,
    error::{OrUnavailable, invalid},
    fleet::Session,
    logs::LogKey,
};

const MAX_REASON_CHARACTERS: usize = 4000;

static LAST_SESSION: AtomicU64 = AtomicU64::new(0);

#[tonic::async_trait]
impl Agents for Api {
    type SessionStream = Stream<DesiredSet>;

    async fn session(&self, request: Request<Streaming<AgentMessage>>) -> Reply<Self::SessionStream> {
        let node = auth::node(&request)?;
        let mut messages = request.into_inner();
        let Some(Message::Hello(hello)) = self.next_message(&mut messages).await else {
            return Err(invalid("a session starts with a Hello"));
        };
        if hello.protocol_version > PROTOCOL_VERSION {
            return Err(refuse(
                Code::Unimplemented,
                "this agent is newer than the scheduler",
                "upgrade the scheduler first",
            ));
        }
        let id = SessionId(LAST_SESSION.fetch_add(1, Ordering::Relaxed));
        let (opened, session) = tokio::sync::oneshot::channel();
        // On a task of its own, so that the planner hears of the session's end however early that comes.
        let api = self.clone();
        tokio::spawn(async move {
            match api.open_session(&node, id, hello).await {
                Ok(Session { desired, evicted }) => {
                    let _ends_the_reply = evicted.clone().drop_guard();
                    let _ = opened.send(Ok(Session { desired, evicted: evicted.clone() }));
                    evicted.run_until_cancelled(api.listen(&node, id, messages)).await;
                }
                Err(status) => drop(opened.send(Err(status))),
            }
            api.engine.tell(Input::Disconnected { node, session: id }).await;
        });
        let Session { mut desired, evicted } =
            session.await.map_err(|_| Status::unavailable("the scheduler is stopping"))??;
        let (heartbeat_milliseconds, shutdown) = (self.config.heartbeat().as_millis() as u32, self.shutdown.clone());
        Ok(Response::new(Box::pin(async_stream::stream! {
            loop {
                let assignments = desired.borrow_and_update().clone();
                yield Ok(DesiredSet { assignments, heartbeat_milliseconds });
                tokio::select! {
                    Ok(()) = desired.changed() => {}
                    () = evicted.cancelled() => break,
                    () = shutdown.cancelled() => break,
                }
            }
        })))
    }

    async fn get_work(&self, request: Request<GetWorkRequest>) -> Reply<Work> {
        let id = self.fence(&request, request.get_ref().id)?;
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let command = run.job.command().filter(|_| matches!(run.state.kind, RunKind::Command(_)));
        let mut command =
            command.map(runyard_spec::command::render).transpose().map_err(|error| invalid(error.to_string()))?;
        if let Some(command) = &mut command {
            command
                .variables
                .entry("AZUREML_ARM_WORKSPACE_NAME".into())
                .or_insert(Template { pieces: vec![Piece { piece: Some(piece::Piece::Text(run.workspace)) }] });
        }
        Ok(Response::new(Work {
            run_name: run.state.name.to_string(),
            environment: run.job.environment().cloned(),
            experiment_name: run.job.experiment_name,
            command,
            image_mirrors: self.config.images.clone(),
            channel_mirrors: self.config.channels.clone(),
            grace_seconds: self.config.cancel_grace_seconds,
            sample_milliseconds: self.config.sample_seconds.saturating_mul(1000),
            display_name: run.job.display_name,
            tags: run.job.tags,
        }))
    }

    async fn append_log(&self, request: Request<AppendLogRequest>) -> Reply<AppendLogResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let request = request.into_inner();
        let key = LogKey::new(RunId(id.run), id.number, 0, request.stream());
        Ok(Response::new(self.logs.append(key, request.offset, &request.data, request.flush).await.or_unavailable()?))
    }

    async fn store_records(&self, request: Request<StoreRecordsRequest>) -> Reply<StoreRecordsResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let records = request.into_inner().records;
        let mut hashes = Vec::new();
        for record in &records {
            let Some(record::Record::File(FileRecord { output, file: Some(file) })) = &record.record else { continue };
            if !blob::is_contained_path(&file.path) || !(output.is_empty() || runyard_spec::names::port(output).is_ok())
            {
                return Err(invalid(format!("the path {:?} leaves the run's folder", file.path)));
            }
            hashes.push(file.hash.clone());
        }
        self.require_blobs(hashes).await?;
        self.store.add_records(id, &records).await.or_unavailable()?;
        Ok(Response::new(StoreRecordsResponse {}))
    }
}

impl Api {
    fn fence<T>(&self, request: &Request<T>, id: Option<AttemptId>) -> Result<AttemptId, Status> {
        let node = auth::node(request)?;
        id.filter(|id| self.fleet.holds(&node, *id))
            .ok_or_else(|| Status::failed_precondition("the attempt is not this node's"))
    }

    async fn open_session(&self, node: &NodeName, id: SessionId, hello: Hello) -> Result<Session, Status> {
        let machine = hello.machine.unwrap_or_default();
        tracing::info!(%node, runtime = machine.runtime, attempts = hello.attempts.len(), "an agent has connected");
        let connected = Input::Connected {
            node: node.clone(),
            session: id,
            machine: planner::Machine {
                id: machine.id.as_str().into(),
                cpu_millis: millis(machine.cpus),
                memory: machine.memory,
                gpus: machine.gpus.iter().map(|gpu| gpu.uuid.as_str().into()).collect(),
            },
            unready: Some(hello.unready_reason).filter(|reason| !reason.is_empty()),
            attempts: hello.attempts.into_iter().map(for_planner).collect(),
        };
        self.engine.apply(connected).await?;
        self.fleet.open_session(node, id, machine).ok_or_else(|| Status::unavailable("the node has a newer session"))
    }

    /// Passes on only what a decision needs: a new phase, or a change in readiness.
    async fn listen(&self, node: &NodeName, session: SessionId, mut messages: Streaming<AgentMessage>) {
        let mut last_unready = None;
        while let Some(message) = self.next_message(&mut messages).await {
            match message {
                Message::Heartbeat(Heartbeat { usage, unready_reason }) => {
                    self.fleet.set_usage(node, usage);
                    if last_unready.replace(unready_reason.clone()).as_ref() != Some(&unready_reason) {
                        let unready = Some(unready_reason).filter(|reason| !reason.is_empty());
                        self.engine.tell(Input::Readiness { node: node.clone(), session, unready }).await;
                    }
                }
                Message::Attempt(report) => {
                    let Some(id) = report.id.filter(|id| self.fleet.holds(node, *id)) else { continue };
                    let is_progress = report.progress.is_some()
                        && self.fleet.activity(RunId(id.run)).is_some_and(|last| last.phase == report.phase);
                    if self.fleet.set_activity(RunId(id.run), Some(report.clone())) {
                        self.run_changed.wake(&RunId(id.run));
                    }
                    if !is_progress {
                        self.engine
                            .tell(Input::Reported { node: node.clone(), session, report: for_planner(report) })
                            .await;
                    }
                }
                Message::Hello(_) => return,
            }
        }
        tracing::info!(%node, "an agent has disconnected");
    }

    /// `None` if the agent has gone, or has missed three heartbeats.
    async fn next_message(&self, messages: &mut Streaming<AgentMessage>) -> Option<Message> {
        loop {
            let next = tokio::time::timeout(self.config.heartbeat() * 3, messages.message());
            let message = self.shutdown.run_until_cancelled(next).await?.ok()?.ok()??;
            // A kind of message that this version does not know still shows that the agent is alive.
            if message.message.is_some() {
                return message.message;
            }
        }
    }
}

fn for_planner(report: AttemptReport) -> Report {
    let id = report.id.unwrap_or_default();
    let phase = report.phase();
    let shortened =
        |outcome: Outcome| Outcome { reason: text::shorten(&outcome.reason, MAX_REASON_CHARACTERS).into(), ..outcome };
    Report { run: RunId(id.run), attempt: id.number, phase, outcome: report.outcome.map(shortened) }
}
