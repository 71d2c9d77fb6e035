//! Trying again.

use std::time::{Duration, Instant};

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

pub struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(Duration::from_millis(50))
    }
}

impl Backoff {
    pub async fn pause(&mut self) {
        // The jitter keeps many clients from retrying all at once.
        tokio::time::sleep(self.0.mul_f64(rand::random_range(0.5..1.0))).await;
        self.0 = Duration::from_secs(2).min(self.0 * 2);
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
