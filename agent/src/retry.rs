//! Riding out a scheduler that is away. An attempt that is no longer wanted is dropped, which ends its retries.

use std::time::Duration;

use tonic::{Code, Status};

pub(crate) struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Self {
        Self(Duration::from_millis(50))
    }

    pub async fn pause(&mut self) {
        // The jitter keeps a fleet from returning all at once.
        tokio::time::sleep(self.0.mul_f64(rand::random_range(0.5..1.0))).await;
        self.0 = Duration::from_secs(2).min(self.0 * 2);
    }
}

/// Repeats `call` until it succeeds, or fails in a way that waiting cannot mend.
pub(crate) async fn persistently<T, E: Into<anyhow::Error>, F: Future<Output = Result<T, E>>>(
    mut call: impl FnMut() -> F,
) -> anyhow::Result<T> {
    let mut backoff = Backoff::new();
    loop {
        let error = match call().await {
            Ok(value) => return Ok(value),
            Err(error) => error.into(),
        };
        match error.downcast_ref::<Status>() {
            // If the attempt or the node is really no more, the session is about to say so.
            Some(status)
                if runyard_client::is_transient(status)
                    || matches!(status.code(), Code::FailedPrecondition | Code::Unauthenticated) =>
            {
                tracing::debug!(why = status.message(), "a call to the scheduler will be repeated");
            }
            Some(status) => anyhow::bail!("the scheduler said: {}", status.message()),
            None => return Err(error),
        }
        backoff.pause().await;
    }
}
