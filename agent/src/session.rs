//! The stream to the scheduler. Reconnecting is the ordinary path: each session starts by telling everything.

use std::{collections::HashMap, convert::Infallible, sync::LazyLock, time::Duration};

use runyard_client::Backoff;
use runyard_proto::{
    AgentMessage, Heartbeat, Hello, INSTALLATION_HEADER, Machine, PROTOCOL_VERSION,
    agent_message::Message,
};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::{Node, housekeeping::Condition, identity::Runtime, supervisor::Supervisor};

/// For finding the leader, and for its first word.
const OPENING_TIMEOUT: Duration = Duration::from_secs(30);

static PROCESS: LazyLock<u64> = LazyLock::new(rand::random);

/// Returns when the scheduler says that the node is no more, with whether it had been connected.
pub(crate) async fn stay_connected(node: &Node, supervisor: &mut Supervisor) -> bool {
    let mut was_ever_connected = false;
    let (mut backoff, mut last_cause) = (Backoff::default(), String::new());
    loop {
        let mut was_connected = false;
        let Err(status) = run_session(node, supervisor, &mut was_connected).await;
        was_ever_connected |= was_connected;
        // Another installation's scheduler may have the port for now, and live runs must not die of that.
        let is_from_own = status
            .metadata()
            .get(INSTALLATION_HEADER)
            .is_some_and(|it| it == &node.identity.token.installation);
        match status.code() {
            Code::NotFound => return was_ever_connected,
            Code::Unauthenticated if is_from_own => return was_ever_connected,
            _ if was_connected => backoff = Backoff::default(),
            _ => {}
        }
        let cause = runyard_client::cause(&status);
        if was_connected || cause != last_cause {
            tracing::warn!(why = cause, "the scheduler is away; runs go on");
        }
        last_cause = cause;
        backoff.pause().await;
    }
}

async fn run_session(
    node: &Node,
    supervisor: &mut Supervisor,
    was_connected: &mut bool,
) -> Result<Infallible, Status> {
    let silent = |_| Status::unavailable("the scheduler is silent");
    let (sender, receiver) = mpsc::channel(16);
    let send = async |message| {
        sender
            .send(AgentMessage {
                message: Some(message),
            })
            .await
            .map_err(|_| Status::unavailable("the stream closed"))
    };
    // A new connection each time, since the last may lead nowhere.
    let mut agents = node
        .identity
        .connect()
        .map_err(|error| Status::unavailable(error.to_string()))?
        .agents();
    let opening = timeout(
        OPENING_TIMEOUT,
        agents.session(ReceiverStream::new(receiver)),
    );
    let mut desired_sets = opening.await.map_err(silent)??.into_inner();

    let (mut reports, mut conditions) = (supervisor.reports(), node.condition.subscribe());
    let mut told: HashMap<_, _> = reports.borrow_and_update().clone();
    let mut told_condition = conditions.borrow_and_update().clone();
    let hello = Hello {
        protocol_version: PROTOCOL_VERSION,
        process: *PROCESS,
        machine: Some(describe(node)),
        attempts: told.values().cloned().collect(),
        unready_reason: told_condition.unready_reason(),
        withheld_gpus: told_condition.withheld_gpus.clone(),
    };
    send(Message::Hello(hello)).await?;

    let interval = watch::Sender::new(Duration::from_secs(1));
    let receive = async {
        let mut retry_budget = OPENING_TIMEOUT;
        while let Some(desired) = timeout(retry_budget, desired_sets.message())
            .await
            .map_err(silent)??
        {
            if !std::mem::replace(was_connected, true) {
                tracing::info!("connected to the scheduler");
            }
            interval.send_replace(Duration::from_millis(
                desired.heartbeat_milliseconds.max(100).into(),
            ));
            retry_budget = *interval.borrow() * 3;
            node.heard.send_replace(());
            supervisor.reconcile(desired.assignments);
            node.mounts.wanted.send_if_modified(|known| {
                std::mem::replace(known, desired.folders.clone()) != desired.folders
            });
            node.tunnels.set_wanted(desired.wants_tunnels);
            node.cache.set_budget(desired.cache_budget);
            if node.identity.learn(desired.addresses) {
                let _ = node.connection.set_addresses(&node.identity.addresses());
            }
        }
        Err(Status::unavailable("the scheduler ended the session"))
    };
    let report = async {
        let (mut next_beat, mut found) = (Instant::now(), node.mounts.found.subscribe());
        loop {
            // Read in this order and sent in the other, a failure never arrives ahead of the trouble that caused it.
            let current = reports.borrow_and_update().clone();
            let condition = conditions.borrow_and_update().clone();
            if next_beat <= Instant::now() || condition != told_condition {
                (told_condition, next_beat) =
                    (condition.clone(), Instant::now() + *interval.borrow());
                let (usage, folders) = (
                    Some(node.machine.usage(&node.folder)),
                    found.borrow_and_update().clone(),
                );
                let (
                    unready_reason,
                    Condition {
                        withheld_gpus,
                        is_evicted,
                        ..
                    },
                ) = (condition.unready_reason(), condition);
                send(Message::Heartbeat(Heartbeat {
                    usage,
                    unready_reason,
                    folders,
                    withheld_gpus,
                    is_evicted,
                }))
                .await?;
            }
            for (_, report) in current
                .iter()
                .filter(|(id, report)| told.get(id) != Some(report))
            {
                send(Message::Attempt(report.clone())).await?;
            }
            told = current;
            tokio::select! {
                _ = reports.changed() => {}
                _ = conditions.changed() => {}
                _ = found.changed() => next_beat = Instant::now(),
                () = sleep_until(next_beat) => {}
            }
        }
    };
    tokio::select! {
        biased;
        ended = receive => ended,
        ended = report => ended,
    }
}

fn describe(node: &Node) -> Machine {
    let mut machine = node.machine.describe(&node.folder);
    machine.runtime = match &node.identity.runtime {
        Runtime::Docker { .. } => "docker".into(),
        Runtime::Pod => runyard_proto::pod::RUNTIME.into(),
        Runtime::Process { why } => {
            machine.warnings.push(format!(
                "{why}, so jobs run as plain processes, and nothing isolates them"
            ));
            "process".into()
        }
    };
    machine
}
