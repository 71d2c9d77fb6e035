//! What a compute instance does next: its schedules, its run, the end of that run, and idleness.

use std::time::{Duration, Instant};

use runyard_proto::{Activity, Instance};
use serde_json::Value;

use crate::trigger::Times;

/// The longest that an instance goes unchecked. Its schedules are by the wall clock, which can
/// jump.
pub const MAX_PAUSE: Duration = Duration::from_secs(30);

/// Of one CPU, or of a GPU. An idle JupyterLab takes a fraction of this.
const BUSY_PERCENT: u64 = 5;
const BUSY_BYTES_A_SECOND: u64 = 100 << 10;

/// Of two that have the same time, `Stop` wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Switch {
    Start,
    /// Once the instance's jobs have ended.
    Stop,
}

/// What an instance's schedules ask for.
#[derive(Debug, PartialEq)]
pub struct Scheduled {
    /// Of the times that have passed, only the latest counts.
    pub due: Option<Switch>,
    /// Until the next time of any schedule, and at most [`MAX_PAUSE`].
    pub max_pause: Duration,
}

/// The schedules have been acted on up to `scheduled_until`.
pub fn scheduled(instance: &Instance, scheduled_until: i64, now: i64) -> Scheduled {
    let mut latest = None;
    let mut max_pause = MAX_PAUSE;
    for schedule in &instance.schedules {
        if schedule.disabled {
            continue;
        }
        let trigger = schedule.trigger.clone().unwrap_or_default();
        let Ok(times) = Times::new(&trigger, instance.created_at) else {
            continue;
        };
        let switch = if schedule.stops {
            Switch::Stop
        } else {
            Switch::Start
        };

        if let Some(time) = times.between(scheduled_until, now).last() {
            latest = latest.max(Some((time, switch)));
        }
        if let Some(next) = times.next_after(now) {
            max_pause = max_pause.min(Duration::from_millis((next - now) as u64));
        }
    }
    Scheduled {
        due: latest.map(|(_, switch)| switch),
        max_pause,
    }
}

/// What the instance's record says. Each start names a new run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Runs<'a> {
    /// The run that the instance should be in, or empty if it should be off.
    pub wanted: &'a str,
    /// The run that may be live, or empty.
    pub live: &'a str,
    /// A scheduled stop has come.
    pub stops_after_jobs: bool,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// The wanted run becomes the live run.
    Start,
    /// There is a live run to submit, watch or cancel.
    Follow,
    /// The last job that a scheduled stop was waiting for has ended.
    SwitchOff,
    StayOff,
}

/// Why an instance's run has not ended well, in words for its user.
#[derive(Debug, PartialEq)]
pub enum Failure {
    /// The last changes to the home folder could not be saved.
    HomeUnsaved(String),
    Other(String),
}

/// What the end of the live run does to the instance.
#[derive(Debug, PartialEq)]
pub struct End {
    /// Nobody had asked for the run to end.
    pub switches_off: bool,
    /// If set, the instance has failed for this reason, and a restart that was asked for is
    /// dropped.
    pub failure: Option<String>,
}

impl Runs<'_> {
    pub fn is_on(&self) -> bool {
        !self.wanted.is_empty()
    }

    /// False after a stop, and during a restart.
    pub fn is_live_run_wanted(&self) -> bool {
        self.wanted == self.live
    }

    /// Whether to cancel a job that was sent to the instance. A parent is left to its children.
    pub fn cancels_job(&self, is_parent: bool) -> bool {
        !self.is_on() && !is_parent
    }

    pub fn next_step(&self, has_jobs: bool) -> Step {
        if self.is_on() && self.stops_after_jobs && !has_jobs {
            Step::SwitchOff
        } else if !self.live.is_empty() {
            Step::Follow
        } else if self.is_on() {
            Step::Start
        } else {
            Step::StayOff
        }
    }

    pub fn end_of_live_run(&self, failure: Option<Failure>) -> End {
        let is_restarting = self.is_on() && !self.is_live_run_wanted();
        let failure = match failure {
            // A restart would go on from an older home as if nothing were amiss.
            Some(Failure::HomeUnsaved(reason)) => Some(reason),
            Some(Failure::Other(reason)) if !is_restarting => Some(reason),
            _ => None,
        };
        End {
            switches_off: self.is_live_run_wanted(),
            failure,
        }
    }
}

/// What an instance was doing at one moment.
pub struct Sample {
    at: Instant,
    activity: Activity,
    /// Each kernel's and terminal's last activity, by Jupyter's own clock.
    last_activity: Vec<Value>,
    has_busy_kernel: bool,
}

impl Sample {
    /// `sessions` are the kernels and terminals, as Jupyter's API lists them.
    pub fn new<'a>(
        at: Instant,
        activity: Activity,
        sessions: impl IntoIterator<Item = &'a Value>,
    ) -> Self {
        let mut last_activity = Vec::new();
        let mut has_busy_kernel = false;
        for session in sessions {
            last_activity.push(session["last_activity"].clone());
            has_busy_kernel |= session["execution_state"] == "busy";
        }
        Self {
            at,
            activity,
            last_activity,
            has_busy_kernel,
        }
    }

    fn shows_use_since(&self, earlier: &Self) -> bool {
        let milliseconds = (self.at - earlier.at).as_millis() as u64;
        let now = self.activity;
        let then = earlier.activity;
        let cpu_milliseconds = now.cpu_milliseconds.saturating_sub(then.cpu_milliseconds);
        let written_bytes = now.written_bytes.saturating_sub(then.written_bytes);
        self.has_busy_kernel
            || self.last_activity != earlier.last_activity
            || cpu_milliseconds * 100 > milliseconds * BUSY_PERCENT
            || written_bytes > milliseconds * BUSY_BYTES_A_SECOND / 1000
            || u64::from(now.gpu_percent) > BUSY_PERCENT
    }
}

/// How long an instance may be idle before it is stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IdleLimit(pub Duration);

impl IdleLimit {
    /// `None` if the instance is never stopped for idleness.
    pub fn of(instance: &Instance) -> Option<Self> {
        (instance.idle_seconds > 0).then(|| Self(Duration::from_secs(instance.idle_seconds)))
    }

    pub fn sample_period(self) -> Duration {
        (self.0 / 4).min(MAX_PAUSE)
    }

    pub fn is_reached(self, now: Instant, used_at: Option<Instant>) -> bool {
        used_at.is_some_and(|at| now - at >= self.0)
    }
}

/// Compares each sample of a running instance with the one before.
#[derive(Default)]
pub struct Sampler {
    last: Option<Sample>,
}

impl Sampler {
    /// `None` if a sample is due. Over less than a period, taking the samples would itself look
    /// like work.
    pub fn time_to_next_sample(&self, now: Instant, limit: IdleLimit) -> Option<Duration> {
        let last = self.last.as_ref()?;
        limit.sample_period().checked_sub(now - last.at)
    }

    /// Returns whether the instance may have been in use. `sample` is `None` if its node has not
    /// answered, which is no proof of idleness.
    pub fn record(&mut self, sample: Option<Sample>) -> bool {
        let may_be_in_use = match (&sample, &self.last) {
            (Some(sample), Some(last)) => sample.shows_use_since(last),
            _ => true,
        };
        self.last = sample;
        may_be_in_use
    }
}
