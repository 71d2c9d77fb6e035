//! A machine with an agent that follows the protocol, at a pace of its own.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rand::RngExt;
use runyard_proto::{Assignment, Contact, Outcome, OutcomeKind, Phase, Standing, WithheldGpu};

use super::Simulation;
use crate::{EnvironmentKey, GpuId, Input, Machine, NodeName, Report, RunId, SessionId};

/// One rank of one attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub run: RunId,
    pub attempt: u32,
    pub rank: u32,
}

/// Every other gang is like a Spark job, which needs only its first rank once it runs.
pub fn is_optional(id: Id) -> bool {
    id.rank > 0 && id.run.0.is_multiple_of(2)
}

/// Every machine has it, which the scheduler learns only after the hello.
pub const MOUNT: &str = "/nfs";

pub struct Agent {
    pub machine: Machine,
    pub held: BTreeMap<Id, Held>,
    pub link: Option<Link>,
    /// It cannot connect, but what it has started goes on.
    pub is_cut_off: bool,
    pub unready: Option<String>,
    pub withheld: BTreeMap<GpuId, WithheldGpu>,
    built: BTreeSet<EnvironmentKey>,
}

pub struct Held {
    pub assignment: Assignment,
    pub phase: Phase,
    outcome: Option<Outcome>,
    /// Left out of the desired set, and not removed yet.
    is_unwanted: bool,
}

/// Each direction keeps its order, and delivers whenever it likes.
pub struct Link {
    pub session: SessionId,
    pub up: VecDeque<Input>,
    pub down: VecDeque<Vec<Assignment>>,
}

impl Agent {
    pub fn new(machine: Machine) -> Self {
        Self {
            machine,
            held: BTreeMap::new(),
            link: None,
            is_cut_off: false,
            unready: None,
            withheld: BTreeMap::new(),
            built: BTreeSet::new(),
        }
    }

    pub fn connect(&mut self, node: NodeName, session: SessionId) {
        let attempts = self.held.keys().filter_map(|id| self.report(*id)).collect();
        let hello = Input::Connected {
            node: node.clone(),
            session,
            machine: self.machine.clone(),
            unready: self.unready.clone(),
            withheld: self.withheld.clone(),
            attempts,
        };
        let mounts = Input::Folders {
            node,
            session,
            folders: [(MOUNT.into(), true)].into(),
        };
        self.link = Some(Link {
            session,
            up: [hello, mounts].into(),
            down: VecDeque::new(),
        });
    }

    pub fn receive(&mut self, desired: Vec<Assignment>) {
        for held in self.held.values_mut() {
            held.is_unwanted = true;
        }
        for assignment in desired {
            let id = assignment.id.unwrap();
            let id = Id {
                run: RunId(id.run),
                attempt: id.number,
                rank: id.rank,
            };
            let (phase, outcome) = match self.held.remove(&id) {
                Some(old) => (old.phase, old.outcome),
                None => (Phase::Accepted, None),
            };
            let held = Held {
                assignment,
                phase,
                outcome,
                is_unwanted: false,
            };
            self.held.insert(id, held);
        }
    }

    fn report(&self, id: Id) -> Option<Report> {
        let held = self.held.get(&id).filter(|held| !held.is_unwanted)?;
        let contact = (held.phase == Phase::Preparing).then(Contact::default);
        let standing = if is_optional(id) && held.phase == Phase::Running {
            Standing::Spare
        } else {
            Standing::Unspecified
        };
        let outcome = held.outcome.clone();
        Some(Report {
            rank: id.rank,
            contact,
            standing,
            outcome,
            ..Report::new(id.run, id.attempt, held.phase)
        })
    }
}

impl Simulation {
    /// How a command would end now.
    fn draw_result(&mut self) -> OutcomeKind {
        if self.fails(0.1) {
            OutcomeKind::UserFailure
        } else if self.fails(0.1) {
            OutcomeKind::PlatformFailure
        } else {
            OutcomeKind::Succeeded
        }
    }

    /// Takes one attempt one step further, if it can go on.
    pub(super) fn work(&mut self, node: &NodeName, id: Id) {
        let result = self.draw_result();
        let takes_longer = self.injects_faults && self.random.random_bool(0.6);
        let run = &self.stored.runs[&id.run];
        let agent = self.agents.get_mut(node).unwrap();
        let held = agent.held.get_mut(&id).unwrap();
        if held.is_unwanted {
            agent.held.remove(&id);
            return;
        }

        let is_build = run.request().is_none();
        let lacks_environment = !is_build
            && run
                .environment
                .as_ref()
                .is_some_and(|key| !agent.built.contains(key));
        let (phase, ending) = match held.phase {
            Phase::Done => return,
            _ if held.assignment.discard => (Phase::Done, Some(OutcomeKind::Stopped)),
            Phase::Finalizing if takes_longer => return,
            Phase::Finalizing => (Phase::Done, None),
            _ if held.assignment.stop => (Phase::Finalizing, Some(OutcomeKind::Stopped)),
            Phase::Running if takes_longer => return,
            Phase::Running => (Phase::Finalizing, Some(result)),
            Phase::NeedsBuild if !held.assignment.environment_built => return,
            Phase::Accepted if lacks_environment => (Phase::NeedsBuild, None),
            Phase::Preparing if held.assignment.peers.is_empty() => return,
            Phase::Accepted | Phase::NeedsBuild if run.terms.nodes > 1 => (Phase::Preparing, None),
            _ => (Phase::Running, None),
        };

        held.phase = phase;
        if let Some(kind) = ending {
            let exit_code = (kind == OutcomeKind::UserFailure).then_some(1);
            let reason = format!("Attempt {} said {kind:?}.", id.attempt);
            held.outcome = Some(Outcome {
                exit_code,
                ..Outcome::new(kind, reason)
            });
            if is_build
                && kind == OutcomeKind::Succeeded
                && let Some(environment) = &run.environment
            {
                agent.built.insert(environment.clone());
            }
        }
        if let (Some(report), Some(link)) = (agent.report(id), &mut agent.link) {
            link.up.push_back(Input::Reported {
                node: node.clone(),
                session: link.session,
                report,
            });
        }

        match phase {
            Phase::Preparing => {
                self.oracle.ready.insert(id);
            }
            Phase::Running => self.oracle.note_start(node, id, run.terms.nodes),
            Phase::Finalizing if ending == Some(OutcomeKind::Succeeded) => {
                self.oracle.successes.insert(id);
            }
            _ => {}
        }
        self.trace(format_args!("{node} takes {id:?} to {phase:?} {ending:?}"));
    }
}
