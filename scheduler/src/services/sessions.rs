//! An agent's session: its reports in, and its desired set out.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use futures::{Stream, StreamExt, stream::BoxStream};
use runyard_planner::{GpuId, Input, NodeName, Report, RunId, SessionId};
use runyard_proto::{agent_message::Message, *};
use runyard_text as text;
use tokio::sync::oneshot;

use crate::{
    cluster::{
        agents::{AgentRegistry, Session},
        folders::Folders,
        notifications::Notifications,
        planner_handle::PlannerHandle,
        tunnels::TunnelPool,
    },
    config::Config,
    error::Error,
    installation::Installation,
    providers::Providers,
    services::{nodes::machine_for_planner, pods::PodNodes, submit::permissions::Permissions},
    term::Term,
};

static LAST_SESSION: AtomicU64 = AtomicU64::new(0);

/// What does not change within a session.
struct AgentFacts {
    is_outdated: bool,
    compute: String,
    runtime: String,
}

/// What the planner was last told from this session's heartbeats. `None` before the first.
#[derive(Default)]
struct LastHeartbeat {
    withheld_gpus: Option<BTreeMap<String, WithheldGpu>>,
    folders: Option<BTreeMap<String, bool>>,
    unready: Option<Option<String>>,
}

/// Runs agents' sessions.
pub(crate) struct Sessions {
    pub config: Arc<Config>,
    pub installation: Arc<Installation>,
    pub term: Term,
    pub planner: PlannerHandle,
    pub agents: Arc<AgentRegistry>,
    pub tunnel_pool: Arc<TunnelPool>,
    pub notifications: Arc<Notifications>,
    pub folders: Arc<Folders>,
    pub providers: Arc<Providers>,
    pub permissions: Arc<Permissions>,
    pub pod_nodes: Arc<PodNodes>,
}

impl Sessions {
    /// The id is taken before the agent hears anything, so a hello that was held up cannot outrank
    /// a later one.
    pub fn run_session(
        self: &Arc<Self>,
        node: NodeName,
        mut messages: BoxStream<'static, AgentMessage>,
    ) -> impl Stream<Item = Result<DesiredSet, Error>> + use<> {
        let id = SessionId(LAST_SESSION.fetch_add(1, Ordering::Relaxed));
        let (opened, session) = oneshot::channel();
        let sessions = self.clone();
        let mut wants_tunnels = self.tunnel_pool.demand(&node);
        // On a task of its own, so that the planner hears of the session's end however early that
        // comes.
        self.term.spawn(async move {
            match sessions.open_session(&node, id, &mut messages).await {
                Ok((Session { desired, evicted }, agent)) => {
                    let _ends_the_reply = evicted.clone().drop_guard();
                    let _ = opened.send(Ok(Session {
                        desired,
                        evicted: evicted.clone(),
                    }));
                    evicted
                        .run_until_cancelled(sessions.listen(&node, id, agent, messages))
                        .await;
                    sessions.tunnel_pool.clear(&node);
                }
                Err(error) => {
                    let _ = opened.send(Err(error));
                }
            }
            sessions
                .planner
                .send(Input::Disconnected { node, session: id })
                .await;
        });

        let sessions = self.clone();
        let heartbeat = self.config.heartbeat();
        async_stream::try_stream! {
            let opened = session.await.map_err(|_| Error::stopping())?;
            let Session { mut desired, evicted } = opened?;
            let mut folders = sessions.folders.subscribe();
            loop {
                let to_look_for = folders.borrow_and_update().clone();
                let assignments = desired.borrow_and_update().clone();
                let is_wanted = *wants_tunnels.borrow_and_update();
                yield DesiredSet {
                    wants_tunnels: is_wanted,
                    assignments,
                    heartbeat_milliseconds: heartbeat.as_millis() as u32,
                    addresses: sessions.installation.addresses(),
                    cache_budget: sessions.config.cache_budget,
                    folders: to_look_for,
                };
                tokio::select! {
                    biased;
                    () = evicted.cancelled() => break,
                    Ok(()) = desired.changed() => {}
                    Ok(()) = folders.changed() => {}
                    Ok(()) = wants_tunnels.changed() => {}
                    () = tokio::time::sleep(heartbeat) => {}
                }
            }
        }
    }

    /// The scheduler's own reasons come first. They are looked at with each heartbeat, since
    /// settings change.
    fn why_unready(&self, agent: &AgentFacts, agents_reason: &str) -> Option<String> {
        if agent.is_outdated {
            return Some("its agent is of an older release; upgrade it".to_owned());
        }
        self.permissions
            .lack_of_isolation(&agent.compute, &agent.runtime)
            .or(unready(agents_reason))
    }

    async fn open_session(
        &self,
        node: &NodeName,
        id: SessionId,
        messages: &mut BoxStream<'static, AgentMessage>,
    ) -> Result<(Session, AgentFacts), Error> {
        let mut hello = match self.next_message(messages).await {
            Some(Message::Hello(hello)) => hello,
            Some(_) => return Err(Error::invalid("a session starts with a Hello")),
            None => return Err(Error::unavailable("no Hello came in time")),
        };
        if hello.protocol_version > PROTOCOL_VERSION {
            return Err(
                Error::unimplemented("this agent is newer than the scheduler")
                    .with_hint("upgrade the scheduler first"),
            );
        }
        if self.agents.has_other_agent(node, hello.process) {
            return Err(Error::unavailable(format!(
                "another agent is connected as {node}; if this folder is a copy of its, join with an empty one"
            )));
        }

        // An older agent would drop links and ignore failures, against what the job's file is
        // promised.
        let is_outdated = hello.protocol_version < PROTOCOL_VERSION;
        if is_outdated {
            self.providers.upgrade_if_local(node);
        }
        let machine = hello.machine.unwrap_or_default();
        tracing::info!(%node, runtime = machine.runtime, attempts = hello.attempts.len(), "an agent has connected");
        if machine.runtime == pod::RUNTIME {
            self.pod_nodes.adopt(node);
        }
        for report in &mut hello.attempts {
            self.review(node, report).await;
        }

        let compute = self
            .permissions
            .compute_of_node(node)
            .await?
            .unwrap_or_default()
            .name;
        let agent = AgentFacts {
            is_outdated,
            compute,
            runtime: machine.runtime.clone(),
        };
        let connected = Input::Connected {
            node: node.clone(),
            session: id,
            machine: machine_for_planner(&machine),
            unready: self.why_unready(&agent, &hello.unready_reason),
            withheld: withheld(hello.withheld_gpus),
            attempts: hello.attempts.into_iter().map(for_planner).collect(),
        };
        self.planner.apply(connected).await?;
        let session = self
            .agents
            .open_session(node, id, hello.process, machine)
            .ok_or_else(|| Error::unavailable("the node has a newer session"))?;
        Ok((session, agent))
    }

    /// Passes on only what a decision needs: a new phase or standing, headway in finalizing, or a
    /// change in readiness.
    async fn listen(
        &self,
        node: &NodeName,
        session: SessionId,
        agent: AgentFacts,
        mut messages: BoxStream<'static, AgentMessage>,
    ) {
        let mut last_heartbeat = LastHeartbeat::default();
        let mut passed_on = HashMap::new();
        while let Some(message) = self.next_message(&mut messages).await {
            match message {
                Message::Heartbeat(heartbeat) => {
                    self.handle_heartbeat(node, session, &agent, heartbeat, &mut last_heartbeat)
                        .await;
                }
                Message::Attempt(mut report) => {
                    let id = report.id.unwrap_or_default();
                    let step = (
                        report.phase,
                        report.headway,
                        report.standing,
                        report.contact.is_some(),
                    );
                    if self.agents.holds(node, id) {
                        let has_changed = self
                            .agents
                            .set_activity(RunId(id.run), Some(report.clone()));
                        if has_changed {
                            self.notifications.run_changed.wake(&RunId(id.run));
                        }
                    }
                    if report.phase() == Phase::Done {
                        passed_on.remove(&id);
                    } else if passed_on.insert(id, step) == Some(step) {
                        continue;
                    }
                    self.review(node, &mut report).await;
                    let input = Input::Reported {
                        node: node.clone(),
                        session,
                        report: for_planner(report),
                    };
                    self.planner.send(input).await;
                }
                Message::Hello(_) => return,
            }
        }
        tracing::info!(%node, "an agent has disconnected");
    }

    async fn handle_heartbeat(
        &self,
        node: &NodeName,
        session: SessionId,
        agent: &AgentFacts,
        heartbeat: Heartbeat,
        last: &mut LastHeartbeat,
    ) {
        if remember_if_changed(&mut last.withheld_gpus, &heartbeat.withheld_gpus) {
            let input = Input::Withheld {
                node: node.clone(),
                session,
                withheld: withheld(heartbeat.withheld_gpus),
            };
            self.planner.send(input).await;
        }
        if remember_if_changed(&mut last.folders, &heartbeat.folders) {
            let input = Input::Folders {
                node: node.clone(),
                session,
                folders: heartbeat.folders,
            };
            self.planner.send(input).await;
        }
        self.agents.set_usage(node, heartbeat.usage);

        let unready = self.why_unready(agent, &heartbeat.unready_reason);
        if remember_if_changed(&mut last.unready, &unready) {
            let input = Input::Readiness {
                node: node.clone(),
                session,
                unready,
            };
            self.planner.send(input).await;
        }
        if heartbeat.is_evicted {
            let input = Input::Evicted {
                node: node.clone(),
                session,
            };
            self.planner.send(input).await;
        }
    }

    async fn review(&self, node: &NodeName, report: &mut AttemptReport) {
        if let Some(outcome) = report
            .outcome
            .take_if(|outcome| outcome.kind() == OutcomeKind::PlatformFailure)
        {
            report.outcome = Some(self.pod_nodes.review(node, outcome).await);
        }
    }

    /// `None` if the agent has gone, or has missed three heartbeats.
    async fn next_message(
        &self,
        messages: &mut BoxStream<'static, AgentMessage>,
    ) -> Option<Message> {
        loop {
            let message = tokio::time::timeout(self.config.heartbeat() * 3, messages.next())
                .await
                .ok()??;
            // A kind of message that this version does not know still shows that the agent is
            // alive.
            if message.message.is_some() {
                return message.message;
            }
        }
    }
}

/// Stores `value` in `last`, and returns whether it differs from what was there.
fn remember_if_changed<T: Clone + PartialEq>(last: &mut Option<T>, value: &T) -> bool {
    let has_changed = last.as_ref() != Some(value);
    if has_changed {
        *last = Some(value.clone());
    }
    has_changed
}

fn withheld(gpus: BTreeMap<String, WithheldGpu>) -> BTreeMap<GpuId, WithheldGpu> {
    let shortened = |gpu: WithheldGpu| WithheldGpu {
        reason: text::shorten(&gpu.reason, 300).into(),
        ..gpu
    };
    gpus.into_iter()
        .map(|(uuid, why)| (uuid.into(), shortened(why)))
        .collect()
}

fn unready(reason: &str) -> Option<String> {
    (!reason.is_empty()).then(|| text::shorten(reason, MAX_REASON_CHARACTERS).into())
}

fn for_planner(report: AttemptReport) -> Report {
    let id = report.id.unwrap_or_default();
    let phase = report.phase();
    let shortened = |outcome: Outcome| Outcome {
        reason: text::shorten(&outcome.reason, MAX_REASON_CHARACTERS).into(),
        ..outcome
    };
    Report {
        rank: id.rank,
        standing: report.standing(),
        contact: report.contact,
        outcome: report.outcome.map(shortened),
        ..Report::new(RunId(id.run), id.number, phase)
    }
}
