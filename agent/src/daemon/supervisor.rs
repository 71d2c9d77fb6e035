//! One task for each attempt that the node holds or should hold.

use std::{collections::HashMap, sync::Arc};

use runyard_proto::{Assignment, AttemptId};
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    attempt,
    attempt_folder::Folder,
    node::Node,
    reporter::{Reporter, Reports},
};

pub(crate) struct Supervisor {
    node: Arc<Node>,
    held: HashMap<AttemptId, Held>,
    reports: watch::Sender<Reports>,
}

struct Held {
    /// `None` for an adopted attempt, until the first desired set.
    assignment: watch::Sender<Option<Assignment>>,
    reporter: Reporter,
    unwanted: CancellationToken,
    /// The attempt has left the desired set, and is no longer reported.
    is_withdrawn: bool,
    task: JoinHandle<()>,
}

impl Supervisor {
    /// Takes up every attempt that an earlier agent left in the node's folder.
    pub fn adopt(node: Arc<Node>) -> anyhow::Result<Self> {
        let mut supervisor = Self {
            node,
            held: HashMap::new(),
            reports: watch::Sender::default(),
        };
        for id in Folder::list(&supervisor.node.folder)? {
            supervisor.hold(id, None);
        }
        Ok(supervisor)
    }

    pub fn reports(&self) -> watch::Receiver<Reports> {
        self.reports.subscribe()
    }

    pub fn reconcile(&mut self, assignments: Vec<Assignment>) {
        *self.node.assigned_gpus.lock() = assignments
            .iter()
            .flat_map(|assignment| assignment.gpu_uuids.clone())
            .collect();

        let mut wanted: HashMap<_, _> = assignments
            .into_iter()
            .filter_map(|assignment| Some((assignment.id?, assignment)))
            .collect();
        self.held
            .retain(|_, held| !(held.is_withdrawn && held.task.is_finished()));
        for (id, held) in &mut self.held {
            match wanted.remove(id) {
                Some(assignment) if assignment.discard => held.unwanted.cancel(),
                Some(assignment) => {
                    held.assignment.send_replace(Some(assignment));
                }
                None => {
                    held.reporter.withdraw();
                    held.unwanted.cancel();
                    held.is_withdrawn = true;
                }
            }
        }

        for (id, assignment) in wanted {
            self.hold(id, Some(assignment));
        }
    }

    /// Ends the tasks, and leaves what they ran to the caller.
    pub async fn abandon(self) {
        for held in self.held.into_values() {
            held.task.abort();
            let _ = held.task.await;
        }
    }

    fn hold(&mut self, id: AttemptId, assignment: Option<Assignment>) {
        let reporter = Reporter::new(id, self.reports.clone());
        let unwanted = CancellationToken::new();
        if assignment
            .as_ref()
            .is_some_and(|assignment| assignment.discard)
        {
            unwanted.cancel();
        }
        let (assignment, assigned) = watch::channel(assignment);
        let running = attempt::run(
            self.node.clone(),
            id,
            assigned,
            reporter.clone(),
            unwanted.clone(),
        );
        let task = tokio::spawn(running.instrument(tracing::info_span!("attempt", %id)));
        self.held.insert(
            id,
            Held {
                assignment,
                reporter,
                unwanted,
                is_withdrawn: false,
                task,
            },
        );
    }
}
