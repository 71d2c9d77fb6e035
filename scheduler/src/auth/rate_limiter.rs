//! How many calls a user may make in a second.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::error::Error;

pub(crate) struct RateLimiter {
    limit: u32,
    /// When each user's current second began, and their calls in it.
    rates: Mutex<HashMap<String, (Instant, u32)>>,
}

impl RateLimiter {
    pub fn new(limit: u32) -> Self {
        Self {
            limit,
            rates: Mutex::default(),
        }
    }

    pub fn count_call(&self, user: &str) -> Result<(), Error> {
        let limit = self.limit;
        let mut rates = self.rates.lock();
        let (since, calls) = rates.entry(user.into()).or_insert((Instant::now(), 0));
        if since.elapsed() >= Duration::from_secs(1) {
            *since = Instant::now();
            *calls = 0;
        }
        *calls = calls.saturating_add(1);
        if *calls <= limit {
            return Ok(());
        }
        let hint =
            "try again in a second, or raise `max_calls_per_second` in the scheduler's config.toml";
        Err(Error::resource_exhausted(format!(
            "{user} has made more than {limit} calls in a second"
        ))
        .with_hint(hint))
    }
}
