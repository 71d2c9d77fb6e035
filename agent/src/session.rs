//! The stream to the scheduler. Reconnecting is the ordinary path: each session starts by telling everything.

use std::{collections::HashMap, time::Duration};

use runyard_client::Connection;
use runyard_proto::{AgentMessage, Heartbeat, Hello, Machine, PROTOCOL_VERSION, agent_message::Message};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::{Node, identity::Runtime, retry::Backoff, supervisor::Supervisor};

/// Returns when the scheduler says that the node is no more.
pub(crate) async fn stay_connected(node: &Node, supervisor: &mut Supervisor) -> anyhow::Result<()> {
    let mut backoff = Backoff::new();
    loop {
        let connection = node.identity.connect()?;
        let mut was_connected = false;
        let Err(status) = run_session(node, &connection, supervisor, &mut was_connected).await;
        match status.code() {
            Code::NotFound => return Ok(()),
            // Not a release: another scheduler may have the port for now, and live runs must not die of that.
            Code::Unauthenticated if supervisor.is_empty() => return Ok(()),
            Code::Unimplemented => anyhow::bail!("{}", status.message()),
            _ if was_connected => {
                tracing::warn!(why = status.message(), "the scheduler is away; runs go on");
                backoff = Backoff::new();
            }
            _ => {}
        }
        backoff.pause().await;
    }
}

async fn run_session(
    node: &Node,
    connection: &Connection,
    supervisor: &mut Supervisor,
    was_connected: &mut bool,
) -> Result<std::convert::Infallible, Status> {
    let (sender, receiver) = mpsc::channel(16);
    let send = async |message| {
        sender.send(AgentMessage { message: Some(message) }).await.map_err(|_| Status::unavailable("the stream closed"))
    };
    let mut reports = supervisor.reports();
    let mut told: HashMap<_, _> = reports.borrow_and_update().clone();
    let hello = Hello {
        protocol_version: PROTOCOL_VERSION,
        machine: Some(describe(node)),
        attempts: told.values().cloned().collect(),
        unready_reason: unready_reason(node).await,
    };
    send(Message::Hello(hello)).await?;
    let mut desired_sets = connection.agents().session(ReceiverStream::new(receiver)).await?.into_inner();
    tracing::info!("connected to the scheduler");
    *was_connected = true;

    let (interval, readiness) =
        (watch::Sender::new(Duration::from_secs(1)), watch::Sender::new(unready_reason(node).await));
    let receive = async {
        while let Some(desired) = desired_sets.message().await? {
            interval.send_replace(Duration::from_millis(desired.heartbeat_milliseconds.max(100).into()));
            supervisor.reconcile(desired.assignments);
        }
        Err(Status::unavailable("the scheduler ended the session"))
    };
    let report = async {
        loop {
            let _ = reports.changed().await;
            let current = reports.borrow_and_update().clone();
            for (_, report) in current.iter().filter(|(id, report)| told.get(id) != Some(report)) {
                send(Message::Attempt(report.clone())).await?;
            }
            told = current;
        }
    };
    let beat = async {
        loop {
            let unready_reason = readiness.borrow().clone();
            send(Message::Heartbeat(Heartbeat { usage: Some(node.machine.usage(&node.folder)), unready_reason }))
                .await?;
            let pause = *interval.borrow();
            tokio::time::sleep(pause).await;
        }
    };
    // Apart from the heartbeat, since an engine that hangs is not a node that is lost.
    let check = async {
        loop {
            let pause = *interval.borrow();
            tokio::time::sleep(pause).await;
            readiness.send_replace(unready_reason(node).await);
        }
    };
    tokio::select! {
        ended = receive => ended,
        ended = report => ended,
        ended = beat => ended,
        ended = check => ended,
    }
}

fn describe(node: &Node) -> Machine {
    let mut machine = node.machine.describe(&node.folder);
    machine.runtime = match &node.identity.runtime {
        Runtime::Docker { .. } => "docker".into(),
        Runtime::Process { why } => {
            machine.warnings.push(format!("{why}, so jobs run as plain processes, and nothing isolates them"));
            "process".into()
        }
    };
    machine
}

async fn unready_reason(node: &Node) -> String {
    match &node.docker {
        Some(engine) => engine.check().await.err().unwrap_or_default(),
        None => String::new(),
    }
}
