//! What is known of the agents but never stored: sessions, desired sets, usage, and what attempts
//! are doing.

use std::collections::HashMap;

use parking_lot::Mutex;
use runyard_planner::{NodeName, RunId, SessionId};
use runyard_proto::{Assignment, AttemptId, AttemptReport, Machine, MachineUsage, pod};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub(crate) struct AgentRegistry {
    nodes: Mutex<HashMap<NodeName, AgentEntry>>,
    activities: Mutex<HashMap<RunId, AttemptReport>>,
}

#[derive(Default)]
struct AgentEntry {
    /// Only ever holds what has been committed.
    desired: watch::Sender<Vec<Assignment>>,
    session: Option<(SessionId, CancellationToken)>,
    /// The agent process that has the session.
    process: u64,
    machine: Option<Machine>,
    usage: Option<MachineUsage>,
    /// Why the provider has not removed the node yet.
    release_error: Option<String>,
}

pub(crate) struct Session {
    pub desired: watch::Receiver<Vec<Assignment>>,
    pub evicted: CancellationToken,
}

impl AgentRegistry {
    pub fn set_desired(&self, node: NodeName, assignments: Vec<Assignment>) {
        self.nodes
            .lock()
            .entry(node)
            .or_default()
            .desired
            .send_if_modified(|current| {
                let changed = *current != assignments;
                *current = assignments;
                changed
            });
    }

    pub fn remove(&self, node: &NodeName) {
        if let Some(entry) = self.nodes.lock().remove(node)
            && let Some((_, evicted)) = entry.session
        {
            evicted.cancel();
        }
    }

    /// Two agents with copies of one folder would evict each other, and each would seem to have
    /// lost the other's runs.
    pub fn has_other_agent(&self, node: &NodeName, process: u64) -> bool {
        let is_live = |entry: &&AgentEntry| {
            entry
                .session
                .as_ref()
                .is_some_and(|(_, evicted)| !evicted.is_cancelled())
        };
        self.nodes
            .lock()
            .get(node)
            .filter(is_live)
            .is_some_and(|entry| entry.process != process)
    }

    /// Evicts the node's older session. If two sessions race, the one with the later id stays.
    pub fn open_session(
        &self,
        node: &NodeName,
        id: SessionId,
        process: u64,
        machine: Machine,
    ) -> Option<Session> {
        let mut nodes = self.nodes.lock();
        let entry = nodes.get_mut(node)?;
        if let Some((current, _)) = &entry.session
            && current.0 >= id.0
        {
            return None;
        }

        let evicted = CancellationToken::new();
        if let Some((_, old)) = entry.session.replace((id, evicted.clone())) {
            old.cancel();
        }
        entry.machine = Some(machine);
        entry.process = process;
        Some(Session {
            desired: entry.desired.subscribe(),
            evicted,
        })
    }

    /// The fence: only the node that holds an attempt may write its results.
    pub fn holds(&self, node: &NodeName, id: AttemptId) -> bool {
        let nodes = self.nodes.lock();
        nodes.get(node).is_some_and(|entry| {
            entry
                .desired
                .borrow()
                .iter()
                .any(|assignment| assignment.id == Some(id) && !assignment.discard)
        })
    }

    pub fn has_work(&self, node: &NodeName) -> bool {
        self.nodes.lock().get(node).is_some_and(|entry| {
            entry
                .desired
                .borrow()
                .iter()
                .any(|assignment| !assignment.discard)
        })
    }

    pub fn runs_on(&self, node: &NodeName) -> Vec<u64> {
        let nodes = self.nodes.lock();
        let Some(entry) = nodes.get(node) else {
            return Vec::new();
        };
        entry
            .desired
            .borrow()
            .iter()
            .filter_map(|assignment| Some(assignment.id?.run))
            .collect()
    }

    pub fn has_several_machines(&self) -> bool {
        let nodes = self.nodes.lock();
        // A pod takes no image from another node.
        let mut ids = nodes
            .values()
            .flat_map(|entry| &entry.machine)
            .filter(|machine| machine.runtime != pod::RUNTIME)
            .map(|machine| &machine.id);
        ids.next().is_some_and(|first| ids.any(|id| id != first))
    }

    pub fn set_usage(&self, node: &NodeName, usage: Option<MachineUsage>) {
        if let Some(entry) = self.nodes.lock().get_mut(node) {
            entry.usage = usage;
        }
    }

    pub fn set_release_error(&self, node: &NodeName, error: String) {
        if let Some(entry) = self.nodes.lock().get_mut(node) {
            entry.release_error = Some(error);
        }
    }

    pub fn release_error(&self, node: &NodeName) -> Option<String> {
        self.nodes.lock().get(node)?.release_error.clone()
    }

    pub fn describe(&self, node: &NodeName) -> (Option<Machine>, Option<MachineUsage>) {
        self.nodes
            .lock()
            .get(node)
            .map(|entry| (entry.machine.clone(), entry.usage.clone()))
            .unwrap_or_default()
    }

    /// Returns whether the activity that users see has changed.
    pub fn set_activity(&self, run: RunId, report: Option<AttemptReport>) -> bool {
        match report.filter(|report| report.progress.is_some()) {
            Some(report) => self.activities.lock().insert(run, report.clone()) != Some(report),
            None => self.activities.lock().remove(&run).is_some(),
        }
    }

    pub fn activity(&self, run: RunId) -> Option<AttemptReport> {
        self.activities.lock().get(&run).cloned()
    }
}
