//! An agent's session: its reports in, and its desired set out.

use std::{
    collections::{BTreeMap, HashMap},
    sync::atomic::{AtomicU64, Ordering},
};

use runyard_planner::{self as planner, GpuId, GpuKind, Input, NodeName, Report, RunId, SessionId};
use runyard_proto::{agent_message::Message, refusal::refuse, *};
use tokio::sync::oneshot;
use tonic::{Code, Status, Streaming};

use crate::{
    agents::Session,
    api::Stream,
    error::invalid,
    leader::{Leader, computes::millis},
    provider::kubernetes,
};

static LAST_SESSION: AtomicU64 = AtomicU64::new(0);

/// What does not change within a session.
struct AgentFacts {
    is_outdated: bool,
    compute: String,
    runtime: String,
}

impl Leader {
    /// The id is taken before the agent hears anything, so a hello that was held up cannot outrank a later one.
    pub(in crate::api) fn run_session(
        &self,
        node: NodeName,
        mut messages: Streaming<AgentMessage>,
    ) -> Stream<DesiredSet> {
        let id = SessionId(LAST_SESSION.fetch_add(1, Ordering::Relaxed));
        let (opened, session) = oneshot::channel();
        let (leader, mut wants_tunnels) = (self.clone(), self.tunnel_pool.demand(&node));
        // On a task of its own, so that the planner hears of the session's end however early that comes.
        self.spawn(async move {
            match leader.open_session(&node, id, &mut messages).await {
                Ok((Session { desired, evicted }, agent)) => {
                    let _ends_the_reply = evicted.clone().drop_guard();
                    let _ = opened.send(Ok(Session {
                        desired,
                        evicted: evicted.clone(),
                    }));
                    evicted
                        .run_until_cancelled(leader.listen(&node, id, agent, messages))
                        .await;
                    leader.tunnel_pool.clear(&node);
                }
                Err(status) => drop(opened.send(Err(status))),
            }
            leader
                .planner
                .send(Input::Disconnected { node, session: id })
                .await;
        });
        let (leader, heartbeat) = (self.clone(), self.config.heartbeat());
        Box::pin(async_stream::try_stream! {
            let Session { mut desired, evicted } = session.await.map_err(|_| Status::unavailable("the scheduler is stopping"))??;
            let mut folders = leader.folders.subscribe();
            loop {
                let to_look_for = folders.borrow_and_update().clone();
                let assignments = desired.borrow_and_update().clone();
                let is_wanted = *wants_tunnels.borrow_and_update();
                yield DesiredSet {
                    wants_tunnels: is_wanted,
                    assignments,
                    heartbeat_milliseconds: heartbeat.as_millis() as u32,
                    addresses: leader.addresses(),
                    cache_budget: leader.config.cache_budget,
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
        })
    }

    /// The scheduler's own reasons come first. They are looked at with each heartbeat, since settings change.
    fn why_unready(&self, agent: &AgentFacts, its_reason: &str) -> Option<String> {
        let outdated = agent
            .is_outdated
            .then(|| "its agent is of an older release; upgrade it".to_owned());
        outdated
            .or_else(|| self.lack_of_isolation(&agent.compute, &agent.runtime))
            .or(unready(its_reason))
    }

    async fn open_session(
        &self,
        node: &NodeName,
        id: SessionId,
        messages: &mut Streaming<AgentMessage>,
    ) -> Result<(Session, AgentFacts), Status> {
        let mut hello = match self.next_message(messages).await {
            Some(Message::Hello(hello)) => hello,
            Some(_) => return Err(invalid("a session starts with a Hello")),
            None => return Err(Status::unavailable("no Hello came in time")),
        };
        if hello.protocol_version > PROTOCOL_VERSION {
            return Err(refuse(
                Code::Unimplemented,
                "this agent is newer than the scheduler",
                "upgrade the scheduler first",
            ));
        }
        if self.agents.has_other_agent(node, hello.process) {
            return Err(Status::unavailable(format!(
                "another agent is connected as {node}; if this folder is a copy of its, join with an empty one"
            )));
        }
        // It would drop links and pass over failures, which the run's file is promised that it does not.
        let is_outdated = hello.protocol_version < PROTOCOL_VERSION;
        if is_outdated {
            self.providers.upgrade_if_local(node);
        }
        let machine = hello.machine.unwrap_or_default();
        tracing::info!(%node, runtime = machine.runtime, attempts = hello.attempts.len(), "an agent has connected");
        if machine.runtime == pod::RUNTIME {
            kubernetes::adopt(self, node);
        }
        for report in &mut hello.attempts {
            self.review(node, report).await;
        }
        let compute = self.compute_of_node(node).await?.unwrap_or_default().name;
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
        let session = self.agents.open_session(node, id, hello.process, machine);
        Ok((
            session.ok_or_else(|| Status::unavailable("the node has a newer session"))?,
            agent,
        ))
    }

    /// Passes on only what a decision needs: a new phase or standing, headway in finalizing, or a change in readiness.
    async fn listen(
        &self,
        node: &NodeName,
        session: SessionId,
        agent: AgentFacts,
        mut messages: Streaming<AgentMessage>,
    ) {
        let (mut last_unready, mut last_folders, mut passed_on) = (None, None, HashMap::new());
        let mut last_withheld = None;
        while let Some(message) = self.next_message(&mut messages).await {
            match message {
                Message::Heartbeat(Heartbeat {
                    usage,
                    unready_reason,
                    folders,
                    withheld_gpus,
                    is_evicted,
                }) => {
                    if last_withheld.replace(withheld_gpus.clone()).as_ref() != Some(&withheld_gpus)
                    {
                        self.planner
                            .send(Input::Withheld {
                                node: node.clone(),
                                session,
                                withheld: withheld(withheld_gpus),
                            })
                            .await;
                    }
                    if last_folders.replace(folders.clone()).as_ref() != Some(&folders) {
                        self.planner
                            .send(Input::Folders {
                                node: node.clone(),
                                session,
                                folders,
                            })
                            .await;
                    }
                    self.agents.set_usage(node, usage);
                    let unready = self.why_unready(&agent, &unready_reason);
                    if last_unready.replace(unready.clone()).as_ref() != Some(&unready) {
                        self.planner
                            .send(Input::Readiness {
                                node: node.clone(),
                                session,
                                unready,
                            })
                            .await;
                    }
                    if is_evicted {
                        self.planner
                            .send(Input::Evicted {
                                node: node.clone(),
                                session,
                            })
                            .await;
                    }
                }
                Message::Attempt(mut report) => {
                    let (id, step) = (
                        report.id.unwrap_or_default(),
                        (
                            report.phase,
                            report.headway,
                            report.standing,
                            report.contact.is_some(),
                        ),
                    );
                    if self.agents.holds(node, id)
                        && self
                            .agents
                            .set_activity(RunId(id.run), Some(report.clone()))
                    {
                        self.run_changed.wake(&RunId(id.run));
                    }
                    if report.phase() == Phase::Done {
                        passed_on.remove(&id);
                    } else if passed_on.insert(id, step) == Some(step) {
                        continue;
                    }
                    self.review(node, &mut report).await;
                    self.planner
                        .send(Input::Reported {
                            node: node.clone(),
                            session,
                            report: for_planner(report),
                        })
                        .await;
                }
                Message::Hello(_) => return,
            }
        }
        tracing::info!(%node, "an agent has disconnected");
    }

    async fn review(&self, node: &NodeName, report: &mut AttemptReport) {
        if let Some(outcome) = report
            .outcome
            .take_if(|it| it.kind() == OutcomeKind::PlatformFailure)
        {
            report.outcome = Some(kubernetes::review(self, node, outcome).await);
        }
    }

    /// `None` if the agent has gone, or has missed three heartbeats.
    async fn next_message(&self, messages: &mut Streaming<AgentMessage>) -> Option<Message> {
        loop {
            let message = tokio::time::timeout(self.config.heartbeat() * 3, messages.message())
                .await
                .ok()?
                .ok()??;
            // A kind of message that this version does not know still shows that the agent is alive.
            if message.message.is_some() {
                return message.message;
            }
        }
    }
}

pub(in crate::api) fn machine_for_planner(machine: &Machine) -> planner::Machine {
    let kind = |gpu: &Gpu| {
        (
            gpu.uuid.as_str().into(),
            GpuKind {
                model: gpu.model.clone(),
                memory: gpu.memory,
            },
        )
    };
    planner::Machine {
        id: machine.id.as_str().into(),
        cpu_millis: millis(machine.cpus),
        memory: machine.memory,
        disk: machine.disk,
        gpus: machine
            .gpus
            .iter()
            .map(|gpu| gpu.uuid.as_str().into())
            .collect(),
        gpu_kinds: machine.gpus.iter().map(kind).collect(),
    }
}

fn withheld(gpus: BTreeMap<String, WithheldGpu>) -> BTreeMap<GpuId, WithheldGpu> {
    let shortened = |it: WithheldGpu| WithheldGpu {
        reason: text::shorten(&it.reason, 300).into(),
        ..it
    };
    gpus.into_iter()
        .map(|(uuid, why)| (uuid.into(), shortened(why)))
        .collect()
}

fn unready(reason: &str) -> Option<String> {
    (!reason.is_empty()).then(|| text::shorten(reason, MAX_REASON_CHARACTERS).into())
}

fn for_planner(report: AttemptReport) -> Report {
    let (id, phase) = (report.id.unwrap_or_default(), report.phase());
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
