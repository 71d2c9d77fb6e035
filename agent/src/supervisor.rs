//! One task for each attempt that the node holds or should hold.

use std::{collections::HashMap, sync::Arc};

use runyard_proto::{Assignment, AttemptId, AttemptReport};
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    Node,
    attempt::{self, Folder, Reporter},
};

pub(crate) type Reports = HashMap<AttemptId, AttemptReport>;

pub(crate) struct Supervisor {
    node: Arc<Node>,
    held: HashMap<AttemptId, Held>,
    reports: watch::Sender<Reports>,
}

struct Held {
    /// `None` for an adopted attempt, until the first desired set.
    assignment: watch::Sender<Option<Assignment>>,
    unwanted: CancellationToken,
    task: JoinHandle<()>,
}

impl Supervisor {
    /// Takes up every attempt that an earlier agent left in the node's folder.
    pub fn adopt(node: Arc<Node>) -> anyhow::Result<Self> {
        let mut supervisor = Self { node, held: HashMap::new(), reports: watch::Sender::default() };
        for id in Folder::list(&supervisor.node.folder)? {
            supervisor.hold(id, None);
        }
        Ok(supervisor)
    }

    pub fn reports(&self) -> watch::Receiver<Reports> {
        self.reports.subscribe()
    }

    pub fn is_empty(&self) -> bool {
        self.held.values().all(|held| held.unwanted.is_cancelled())
    }

    pub fn reconcile(&mut self, assignments: Vec<Assignment>) {
        let mut wanted: HashMap<_, _> =
            assignments.into_iter().filter_map(|assignment| Some((assignment.id?, assignment))).collect();
        self.held.retain(|id, held| {
            match wanted.remove(id) {
                Some(assignment) => drop(held.assignment.send_replace(Some(assignment))),
                None => held.unwanted.cancel(),
            }
            !(held.unwanted.is_cancelled() && held.task.is_finished())
        });
        for (id, assignment) in wanted {
            self.hold(id, Some(assignment));
        }
    }

    pub async fn remove_all(mut self) {
        self.reconcile(Vec::new());
        for held in self.held.into_values() {
            let _ = held.task.await;
        }
    }

    fn hold(&mut self, id: AttemptId, assignment: Option<Assignment>) {
        let (assignment, assigned) = watch::channel(assignment);
        let unwanted = CancellationToken::new();
        let life =
            attempt::live(self.node.clone(), id, assigned, Reporter::new(id, self.reports.clone()), unwanted.clone());
        let task = tokio::spawn(life.instrument(tracing::info_span!("attempt", %id)));
        self.held.insert(id, Held { assignment, unwanted, task });
    }
}
