mod batches;
mod deciding;
mod instance;
mod probes;
mod replicas;
mod rollout;
mod sampling;
mod schedule;
mod trigger;

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

/// The monotonic clock, so many seconds into a test.
#[allow(clippy::disallowed_methods)]
fn at(seconds: u64) -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + Duration::from_secs(seconds)
}
