//! The lifetime of one term as the leader, to which its tasks are tied.

use std::sync::{Arc, OnceLock};

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::error::Error;

#[derive(Clone)]
pub(crate) struct Term {
    /// Ends the term.
    pub shutdown: CancellationToken,
    /// Why the scheduler is inert, if it is: it then acts on nothing outside itself.
    pub inert_reason: Option<String>,
    failure: Arc<OnceLock<Error>>,
}

impl Term {
    pub fn new(shutdown: CancellationToken, inert_reason: Option<String>) -> Self {
        Self {
            shutdown,
            inert_reason,
            failure: Arc::default(),
        }
    }

    pub fn is_inert(&self) -> bool {
        self.inert_reason.is_some()
    }

    pub fn fail(&self, why: Error) {
        let _ = self.failure.set(why.into_outage());
        self.shutdown.cancel();
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.get().cloned()
    }

    /// Never returns if the term ends in good order.
    pub async fn failed(&self) -> Error {
        self.shutdown.cancelled().await;
        match self.failure() {
            Some(failure) => failure,
            None => std::future::pending().await,
        }
    }

    /// The task ends with the term.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> JoinHandle<Option<()>> {
        tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(task))
    }

    /// For a task that starts, ends, sends or deletes things. An inert scheduler does without it.
    pub fn spawn_unless_inert(&self, task: impl Future<Output = ()> + Send + 'static) {
        if !self.is_inert() {
            self.spawn(task);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn calls_that_a_failed_term_cuts_off_can_be_repeated() {
        let term = Term::new(CancellationToken::new(), None);
        term.fail(Error::data_loss("a record is damaged"));
        let failure = term.failed().await;
        assert!(failure.is_transient());
        assert_eq!(failure.message(), "a record is damaged");
    }
}
