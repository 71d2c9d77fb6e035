//! What the scheduler last said of one attempt.

use runyard_proto::Assignment;
use tokio::sync::watch;

pub(crate) struct Assigned {
    /// `None` for an adopted attempt, until the first desired set.
    receiver: watch::Receiver<Option<Assignment>>,
    /// The node's name as it joined.
    own_name: String,
}

impl Assigned {
    pub fn new(receiver: watch::Receiver<Option<Assignment>>, own_name: String) -> Self {
        Self { receiver, own_name }
    }

    /// Waits for an assignment that `accept` returns true for.
    pub async fn wait_for(&self, accept: fn(&Assignment) -> bool) -> Assignment {
        let mut assigned = self.receiver.clone();
        let accepted = assigned
            .wait_for(|assignment| assignment.as_ref().is_some_and(accept))
            .await
            .ok()
            .and_then(|assignment| assignment.clone());
        match accepted {
            Some(assignment) => assignment,
            // The agent is exiting.
            None => std::future::pending().await,
        }
    }

    /// Waits only in an adopted attempt, until the first desired set.
    pub async fn current(&self) -> Assignment {
        self.wait_for(|_| true).await
    }

    pub async fn stop_requested(&self) {
        self.wait_for(|assignment| assignment.stop).await;
    }

    pub async fn cancellation(&self) {
        self.wait_for(|assignment| assignment.is_canceled).await;
    }

    pub fn is_preempted(&self) -> bool {
        self.receiver
            .borrow()
            .as_ref()
            .is_some_and(|assignment| assignment.is_preempted)
    }

    pub fn gpu_uuids(&self) -> Vec<String> {
        self.receiver
            .borrow()
            .as_ref()
            .map(|assignment| assignment.gpu_uuids.clone())
            .unwrap_or_default()
    }

    /// The name by which users know the node.
    pub fn node_name(&self) -> String {
        match &*self.receiver.borrow() {
            Some(assignment) if !assignment.node.is_empty() => assignment.node.clone(),
            _ => self.own_name.clone(),
        }
    }
}
