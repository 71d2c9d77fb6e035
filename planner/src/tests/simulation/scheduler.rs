//! The service around the planner, which can die between any two of its actions, and the provider that it calls.

use std::collections::BTreeMap;

use runyard_proto::Assignment;

use super::{Simulation, agent::Agent, parent_runs::controlled};
use crate::{
    Effect, Input, NodeName, Planner, Run, RunId, RunName, SessionId, Timestamp,
    tests::world::{SETTINGS, machine},
};

pub struct Scheduler {
    pub planner: Planner,
    pub started_at: Timestamp,
    pub inbox: Vec<Input>,
    /// From connections that the agent has given up. They arrive at any time, or never.
    pub stragglers: Vec<Input>,
    /// Asked of the provider, and not done yet.
    pub effects: Vec<Effect>,
    desired: BTreeMap<NodeName, Vec<Assignment>>,
    /// The connections whose hello was accepted.
    sessions: BTreeMap<NodeName, SessionId>,
    last_session: u64,
}

/// The inputs of a batch that are answered once it is committed.
#[derive(Default)]
struct Batch {
    submitted: Vec<(RunId, RunName)>,
    hellos: Vec<Hello>,
}

struct Hello {
    node: NodeName,
    session: SessionId,
    is_accepted: bool,
}

impl Simulation {
    pub(super) fn start_scheduler(&mut self) {
        self.trace(format_args!("the scheduler starts"));
        self.scheduler = Some(Scheduler {
            planner: Planner::restore(self.now, SETTINGS, self.stored.snapshot()),
            started_at: self.now,
            inbox: Vec::new(),
            stragglers: Vec::new(),
            effects: Vec::new(),
            desired: BTreeMap::new(),
            sessions: BTreeMap::new(),
            last_session: 0,
        });
        self.decide();
    }

    pub(super) fn crash_scheduler(&mut self, when: &'static str) {
        self.trace(format_args!("{when}"));
        self.oracle.events.insert(when);
        self.scheduler = None;
        for agent in self.agents.values_mut() {
            agent.link = None;
        }
    }

    pub(super) fn send_input(&mut self, input: Input) {
        if let Some(scheduler) = &mut self.scheduler {
            scheduler.inbox.push(input);
        }
    }

    pub(super) fn connect(&mut self, node: &NodeName) {
        let agent = self
            .agents
            .get_mut(node)
            .filter(|agent| agent.link.is_none() && !agent.is_cut_off);
        if let (Some(scheduler), Some(agent)) = (&mut self.scheduler, agent) {
            scheduler.last_session += 1;
            agent.connect(node.clone(), SessionId(scheduler.last_session));
        }
    }

    /// What was on its way up is lost from some point on, and the rest arrives late.
    pub(super) fn break_link(&mut self, node: &NodeName) {
        let Some(link) = self
            .agents
            .get_mut(node)
            .and_then(|agent| agent.link.take())
        else {
            return;
        };
        self.trace(format_args!("{node} loses {:?}", link.session));
        let mut late = Vec::new();
        for message in link.up {
            if self.fails(0.3) {
                break;
            }
            late.push(message);
        }
        late.push(Input::Disconnected {
            node: node.clone(),
            session: link.session,
        });
        if let Some(scheduler) = &mut self.scheduler {
            scheduler.stragglers.append(&mut late);
        }
    }

    /// One batch: apply, decide, commit, answer, act.
    pub(super) fn decide(&mut self) {
        let Some(mut scheduler) = self.scheduler.take() else {
            return;
        };
        let batch = self.apply_inbox(&mut scheduler);
        let changes = scheduler.planner.decide(self.now);
        if self.fails(0.01) {
            self.crash_scheduler("a crash before a commit");
            return;
        }

        for hello in batch.hellos.iter().filter(|hello| hello.is_accepted) {
            self.oracle.heard_at.insert(hello.node.clone(), self.now);
        }
        self.check_decision(&changes, scheduler.started_at);
        let has_new_attempt = |run: &&Run| {
            let old = self.stored.runs.get(&run.id);
            old.map_or(0, |old| old.attempts.len()) < run.attempts.len()
        };
        let placed: Vec<_> = changes
            .runs
            .iter()
            .filter(has_new_attempt)
            .map(|run| run.id)
            .collect();
        self.stored.commit(&changes);
        self.check_parents(&changes.runs);
        if self.fails(0.01) {
            self.crash_scheduler("a crash between a commit and its effects");
            return;
        }

        self.oracle.acknowledged.extend(batch.submitted);
        scheduler.effects.extend(changes.effects);
        let mut to_send: Vec<_> = changes
            .desired
            .iter()
            .map(|(node, _)| node.clone())
            .collect();
        scheduler.desired.extend(changes.desired);
        let mut to_break = Vec::new();
        for hello in batch.hellos {
            if hello.is_accepted {
                scheduler.sessions.insert(hello.node.clone(), hello.session);
                to_send.push(hello.node);
            } else if self.link_session(&hello.node) == Some(hello.session) {
                to_break.push(hello.node);
            }
        }
        for node in &to_send {
            self.send_desired_set(&scheduler, node);
        }

        self.stored
            .check(&scheduler.planner, self.now, &scheduler.desired);
        self.scheduler = Some(scheduler);
        self.check_quotas(&placed);
        for node in &to_break {
            self.break_link(node);
        }
    }

    fn apply_inbox(&mut self, scheduler: &mut Scheduler) -> Batch {
        let mut batch = Batch::default();
        let mut children = Vec::new();
        for input in std::mem::take(&mut scheduler.inbox) {
            if self.is_repeated(&input, &mut children) {
                continue;
            }
            let id = scheduler.planner.next_run_id();
            let applied = scheduler.planner.apply(self.now, input.clone());
            self.trace(format_args!("{input:?}: {applied:?}"));
            match input {
                Input::Submit { name, .. } | Input::SubmitControlled { name, .. }
                    if applied.is_ok() =>
                {
                    batch.submitted.push((id, name));
                }
                // A child that is refused is kept as a failed run.
                Input::Submit {
                    name,
                    child_of: child_of @ Some(_),
                    ..
                } => {
                    let failed = controlled(name.to_string(), child_of, Some("Refused.".into()));
                    let _ = scheduler.planner.apply(self.now, failed);
                }
                Input::Connected { node, session, .. } => batch.hellos.push(Hello {
                    node,
                    session,
                    is_accepted: applied.is_ok(),
                }),
                _ => {}
            }
        }
        batch
    }

    fn send_desired_set(&mut self, scheduler: &Scheduler, node: &NodeName) {
        if let Some(agent) = self.agents.get_mut(node)
            && let Some(link) = &mut agent.link
            && scheduler.sessions.get(node) == Some(&link.session)
        {
            link.down.push_back(scheduler.desired[node].clone());
        }
    }

    fn link_session(&self, node: &NodeName) -> Option<SessionId> {
        Some(self.agents.get(node)?.link.as_ref()?.session)
    }

    /// Carries out the oldest effect of one node. Deletions never fail here, since a failure only delays them.
    pub(super) fn provide(&mut self) {
        let node_of =
            |(Effect::CreateNode { node, .. } | Effect::DeleteNode { node, .. }): &Effect| {
                node.clone()
            };
        let nodes = self
            .scheduler
            .iter()
            .flat_map(|scheduler| &scheduler.effects)
            .map(node_of)
            .collect();
        let (Some(node), Some(scheduler)) = (self.pick(nodes), &mut self.scheduler) else {
            return;
        };
        let oldest = scheduler
            .effects
            .iter()
            .position(|effect| node_of(effect) == node)
            .unwrap();
        let effect = scheduler.effects.remove(oldest);
        self.trace(format_args!("{effect:?}"));
        if let Effect::DeleteNode { .. } = effect {
            self.break_link(&node);
            self.agents.remove(&node);
            self.send_input(Input::NodeDeleted(node));
            return;
        }

        // A call that fails may have made the machine all the same.
        let has_failed = self.fails(0.15);
        if !(has_failed && self.fails(0.5)) {
            let machine = machine(if self.one_machine {
                "box"
            } else {
                node.as_str()
            });
            self.agents
                .entry(node.clone())
                .or_insert_with(|| Agent::new(machine));
        }
        if has_failed {
            self.oracle.events.insert("a provider's failure");
            self.send_input(Input::NodeFailedToStart {
                node,
                error: "quota exceeded".into(),
            });
        }
    }
}
