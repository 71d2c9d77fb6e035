//! What a replica's run and its probes say of it: whether it is alive, ready, silent or drained.

use std::time::{Duration, Instant};

use runyard_proto::{OnlineSettings, Probe};

/// After this long without an answer, a replacement is started.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// Between probes while a replica takes no requests, so that it starts to as soon as it can.
const EAGER_PERIOD: Duration = Duration::from_millis(100);
/// For an answer that is streamed, beyond the request's timeout.
const DRAIN_MARGIN: Duration = Duration::from_secs(60);

/// An `Address` is only compared, and a `Connection` is only kept or dropped.
pub struct ReplicaState<Address, Connection> {
    /// A replica's name is chosen before its run is submitted.
    pub has_run: bool,
    /// Set while its command is running. Each attempt has another.
    pub address: Option<Address>,
    pub is_ready: bool,
    pub has_been_ready: bool,
    pub is_stopping: bool,
    pub is_crowded_out: bool,
    /// Why it is not ready.
    pub reason: String,
    pub in_flight: u32,
    pub ending: Option<Ending>,
    /// Connections that its server has kept open. They are dropped when it is found unready.
    pub idle: Vec<Connection>,
    unready_since: Option<Instant>,
    /// A replica that ran before this scheduler may be serving well, until a probe has had time to
    /// say otherwise.
    unknown_until: Option<Instant>,
}

#[derive(Clone, Debug)]
pub struct Ending {
    /// False if the replica was told to stop, or somebody canceled its run.
    pub is_failure: bool,
    pub has_run: bool,
    pub reason: String,
}

/// What the planner knows of a replica's live run.
pub struct LiveRun<Address> {
    pub address: Option<Address>,
    pub is_told_to_stop: bool,
    pub is_crowded_out: bool,
    pub reason: String,
}

impl<Address: Clone + PartialEq, Connection> ReplicaState<Address, Connection> {
    pub fn new(now: Instant, has_run: bool) -> Self {
        Self {
            has_run,
            address: None,
            is_ready: false,
            has_been_ready: false,
            is_stopping: false,
            is_crowded_out: false,
            reason: String::new(),
            in_flight: 0,
            ending: None,
            idle: Vec::new(),
            unready_since: None,
            unknown_until: Some(now + MAX_SILENCE),
        }
    }

    pub fn takes_requests(&self) -> bool {
        self.is_ready && !self.is_stopping
    }

    /// It was ready at this address, and has long stopped answering.
    pub fn has_gone_silent(&self, now: Instant) -> bool {
        self.address.is_some()
            && self
                .unready_since
                .is_some_and(|since| now - since > MAX_SILENCE)
    }

    pub fn is_unknown(&self, now: Instant) -> bool {
        !self.has_been_ready && self.unknown_until.is_some_and(|until| now < until)
    }

    /// Takes the run's `reason` if the replica has no address, or a new one.
    pub fn update_from(&mut self, now: Instant, run: &mut LiveRun<Address>) {
        if self.address != run.address || run.address.is_none() {
            self.set_unready(now, std::mem::take(&mut run.reason));
            self.address = run.address.clone();
            self.unready_since = None;
        }
        if run.address.is_none() {
            self.unknown_until = None;
        }
        self.is_crowded_out = run.is_crowded_out;
        self.is_stopping |= run.is_told_to_stop;
    }

    pub fn set_unready(&mut self, now: Instant, reason: String) {
        if self.is_ready && self.unready_since.is_none() {
            self.unready_since = Some(now);
        }
        self.is_ready = false;
        self.reason = reason;
        self.idle.clear();
    }

    fn set_ready(&mut self) {
        self.is_ready = true;
        self.has_been_ready = true;
        self.unready_since = None;
        self.reason.clear();
    }
}

/// The course of a replica's probes, since its command or this scheduler started.
pub struct Probes {
    alive_until: Instant,
    /// Failures of the liveness probe in a row. One slow probe can use up the whole allowance.
    failures: u32,
    ready_until: Instant,
    /// Successes of the readiness probe in a row.
    successes: u32,
}

impl Probes {
    pub fn new(now: Instant, liveness: Probe, readiness: Probe) -> Self {
        let first_deadline =
            |probe: Probe| now + seconds(probe.initial_delay_seconds) + failure_window(probe);
        Self {
            alive_until: first_deadline(liveness),
            failures: 0,
            ready_until: first_deadline(readiness),
            successes: 0,
        }
    }

    /// Fails if the replica counts as dead.
    pub fn record_liveness(
        &mut self,
        now: Instant,
        result: Result<(), String>,
        liveness: Probe,
    ) -> Result<(), String> {
        let Err(why) = result else {
            self.failures = 0;
            self.alive_until = now + failure_window(liveness);
            return Ok(());
        };
        self.failures = self.failures.saturating_add(1);
        if self.failures >= liveness.failure_threshold && now > self.alive_until {
            return Err(format!("Its liveness probe failed: {why}."));
        }
        Ok(())
    }

    /// Fails if the replica has not become ready in time.
    pub fn record_readiness<Address: Clone + PartialEq, Connection>(
        &mut self,
        now: Instant,
        result: Result<(), String>,
        readiness: Probe,
        state: &mut ReplicaState<Address, Connection>,
    ) -> Result<(), String> {
        let Err(why) = result else {
            self.successes = self.successes.saturating_add(1);
            if state.is_ready || self.successes >= readiness.success_threshold {
                self.ready_until = now + failure_window(readiness);
                state.set_ready();
            }
            return Ok(());
        };
        self.successes = 0;
        let is_overdue = now > self.ready_until;
        if is_overdue && !state.has_been_ready {
            return Err(format!("It never became ready: {why}."));
        }
        if is_overdue || !state.is_ready {
            state.set_unready(now, format!("It is not ready: {why}."));
        }
        Ok(())
    }

    pub fn time_to_next_probe<Address: Clone + PartialEq, Connection>(
        &self,
        now: Instant,
        liveness: Probe,
        readiness: Probe,
        state: &ReplicaState<Address, Connection>,
    ) -> Duration {
        let may_be_ready_soon =
            !state.is_ready && self.successes == 0 && !state.has_gone_silent(now);
        if may_be_ready_soon {
            EAGER_PERIOD
        } else {
            seconds(liveness.period_seconds.min(readiness.period_seconds))
        }
    }
}

/// A stopping replica's wait for the requests that it is answering.
#[derive(Default)]
pub struct Drain {
    since: Option<Instant>,
}

impl Drain {
    /// Whether the requests have ended or run out of time. The time counts from the first call that
    /// finds a request.
    pub fn is_over(&mut self, now: Instant, in_flight: u32, settings: &OnlineSettings) -> bool {
        if in_flight == 0 {
            return true;
        }
        let request_timeout = Duration::from_millis(settings.request_timeout_milliseconds.into());
        let since = *self.since.get_or_insert(now);
        now - since > request_timeout + DRAIN_MARGIN
    }
}

/// How long the probe may fail.
fn failure_window(probe: Probe) -> Duration {
    seconds(probe.period_seconds) * probe.failure_threshold
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}
