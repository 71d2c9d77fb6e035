//! Trying again.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tonic::{Code, Status};

/// Longer than a restart or a takeover.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Whether the same call may succeed later. A broken connection shows as any of these.
pub fn is_transient(status: &Status) -> bool {
    matches!(
        status.code(),
        Code::Unavailable
            | Code::Unknown
            | Code::Cancelled
            | Code::Internal
            | Code::DeadlineExceeded
    )
}

/// What went wrong, in words: the scheduler's own, or why it could not be reached.
pub fn cause(status: &Status) -> String {
    anyhow::Chain::new(status)
        .skip(1)
        .last()
        .map_or_else(|| status.message().into(), ToString::to_string)
}

/// The pauses between tries of a call: up to 50 ms at first and 2 s at last, for ever. The jitter,
/// which adds up to as much again, keeps many clients from retrying all at once.
pub fn backoff() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(25))
        .with_max_delay(Duration::from_secs(1))
        .with_jitter()
        .without_max_times()
}

/// The pauses of [`backoff`], for a loop that is more than one call repeated.
pub struct Backoff(ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Self {
        Self(backoff().build())
    }
}

impl Backoff {
    pub async fn pause(&mut self) {
        if let Some(pause) = self.0.next() {
            tokio::time::sleep(pause).await;
        }
    }
}

/// For work that goes on where it broke off. It gives up after a minute without progress.
#[derive(Default)]
pub struct RetryBudget {
    backoff: Backoff,
    /// How far the work had come, and when it first failed there.
    stuck: Option<(u64, Instant)>,
}

impl RetryBudget {
    /// Returns after a pause, or with the error if it is permanent or time is up. `done` is any measure of the work that rises.
    pub async fn wait(&mut self, error: anyhow::Error, done: u64) -> anyhow::Result<()> {
        let (done, since) = match self.stuck {
            Some((before, since)) if before >= done => (before, since),
            _ => (done, Instant::now()),
        };
        self.stuck = Some((done, since));
        if since.elapsed() > TIMEOUT || !error.downcast_ref().is_some_and(is_transient) {
            return Err(error);
        }
        self.backoff.pause().await;
        Ok(())
    }
}
