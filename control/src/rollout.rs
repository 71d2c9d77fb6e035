//! What an online deployment does next: how many replicas it wants, whom it starts or retires, and
//! when its newest revision is promoted or given up.

use std::time::{Duration, Instant};

use runyard_proto::OnlineSettings;

use crate::{
    probes::Ending,
    replicas::{self, Scaler},
};

const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// What the deployment's record says.
#[derive(Clone, Debug, Default)]
pub struct Deployment {
    /// The number of the revision that its replicas should run, if they should run any.
    pub in_force: Option<u64>,
    /// Its newest revision has neither served nor failed yet.
    pub is_rolling_out: bool,
    pub is_deleting: bool,
    pub settings: OnlineSettings,
}

/// A replica whose run has not ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Replica {
    pub revision: u64,
    pub is_running: bool,
    pub is_ready: bool,
    pub is_stopping: bool,
    /// It cannot start before some other run has ended.
    pub is_crowded_out: bool,
    pub has_gone_silent: bool,
    /// It may be serving well, but no probe has had time to tell.
    pub is_unknown: bool,
}

/// The requests since the load was last observed.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// The number of requests, integrated over the time.
    pub request_seconds: f64,
    pub any_replica_is_ready: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    /// Indices into the list of replicas.
    pub retire: Vec<usize>,
    /// Enough replicas are ready that an earlier error no longer matters.
    pub clears_error: bool,
    pub change: Option<Change>,
}

/// A change of the deployment's record.
#[derive(Debug, PartialEq)]
pub enum Change {
    Start {
        revision: u64,
        count: usize,
    },
    /// The revision has proven that it serves.
    Promote {
        revision: u64,
    },
    /// The deployment is being deleted, and its last replica has ended.
    Remove,
}

/// What is remembered between two decisions. None of it has to outlive the scheduler.
pub struct Rollout {
    scaler: Scaler,
    load_observed_at: Instant,
    crashes: Option<Crashes>,
}

/// Replicas of one revision that have failed in a row.
#[derive(Clone, Copy)]
struct Crashes {
    revision: u64,
    count: u32,
    last_at: Instant,
}

impl Rollout {
    /// The `inherited` replicas count as needed now, so that a restart does not scale down.
    pub fn new(now: Instant, unix_millis: i64, inherited: u32) -> Self {
        Self {
            scaler: Scaler::starting_with(unix_millis, inherited),
            load_observed_at: now,
            crashes: None,
        }
    }

    /// Whether it is time for [`Self::observe_load`].
    pub fn is_load_due(&self, now: Instant, deployment: &Deployment) -> bool {
        let period = deployment.settings.polling_seconds.max(1);
        deployment.in_force.is_some() && (now - self.load_observed_at).as_secs() >= period.into()
    }

    pub fn observe_load(
        &mut self,
        now: Instant,
        unix_millis: i64,
        deployment: &Deployment,
        load: Load,
    ) {
        let elapsed = now - self.load_observed_at;
        self.load_observed_at = now;

        let mut mean = load.request_seconds / elapsed.as_secs_f64();
        // Requests that have piled up before the first replica say little of how many are needed.
        if !load.any_replica_is_ready {
            mean = mean.min(f64::MIN_POSITIVE);
        }
        if deployment.is_rolling_out {
            mean = mean.max(f64::MIN_POSITIVE);
        }
        self.scaler.observe(&deployment.settings, unix_millis, mean);
    }

    /// A deployment that may scale to zero still needs a replica for a rollout, or for a request.
    pub fn wanted(&self, deployment: &Deployment, has_requests: bool) -> usize {
        if deployment.in_force.is_none() {
            return 0;
        }
        let wanted = self.scaler.wanted(&deployment.settings) as usize;
        if deployment.is_rolling_out || has_requests {
            wanted.max(1)
        } else {
            wanted
        }
    }

    pub fn decide(
        &self,
        now: Instant,
        deployment: &Deployment,
        wanted: usize,
        replicas: &[Replica],
    ) -> Decision {
        let mut decision = Decision::default();
        if deployment.is_deleting && replicas.is_empty() {
            decision.change = Some(Change::Remove);
            return decision;
        }
        // An old replica that is taken for unready could be retired while it is the one that
        // serves.
        let is_outdated = |replica: &Replica| Some(replica.revision) != deployment.in_force;
        let is_undecided = |replica: &Replica| is_outdated(replica) && replica.is_unknown;
        if wanted > 0 && replicas.iter().any(is_undecided) {
            return decision;
        }

        let describe = |replica: &Replica| replicas::Replica {
            is_current: !is_outdated(replica) && !replica.has_gone_silent,
            is_running: replica.is_running,
            is_ready: replica.is_ready,
            is_crowded_out: replica.is_crowded_out,
        };
        let (indices, live): (Vec<_>, Vec<_>) = replicas
            .iter()
            .enumerate()
            .filter(|(_, replica)| !replica.is_stopping)
            .map(|(index, replica)| (index, describe(replica)))
            .unzip();
        let any_is_stopping = live.len() < replicas.len();
        let step = replicas::next_step(wanted, &live, any_is_stopping);
        decision.retire = step.retire.into_iter().map(|at| indices[at]).collect();

        let Some(revision) = deployment.in_force else {
            return decision;
        };
        let ready = live
            .iter()
            .filter(|replica| replica.is_current && replica.is_ready)
            .count();
        let min_ready = deployment.settings.min_instances.max(1) as usize;
        if deployment.is_rolling_out && ready >= min_ready {
            decision.change = Some(Change::Promote { revision });
            return decision;
        }

        decision.clears_error = ready >= wanted;
        if step.start > 0 && !self.is_backing_off(now, revision) {
            let count = step.start;
            decision.change = Some(Change::Start { revision, count });
        }
        decision
    }

    /// A replica of the revision has failed.
    pub fn record_crash(&mut self, now: Instant, revision: u64) {
        let earlier = match self.crashes {
            Some(crashes)
                if crashes.revision == revision && now - crashes.last_at < 2 * MAX_BACKOFF =>
            {
                crashes.count
            }
            _ => 0,
        };
        self.crashes = Some(Crashes {
            revision,
            count: earlier + 1,
            last_at: now,
        });
    }

    fn is_backing_off(&self, now: Instant, revision: u64) -> bool {
        self.crashes.is_some_and(|crashes| {
            crashes.revision == revision && now - crashes.last_at < backoff(crashes.count)
        })
    }
}

/// 0, 1, 3, 7 seconds and so on: the first replica that fails is replaced at once.
fn backoff(crashes: u32) -> Duration {
    Duration::from_secs((1 << (crashes - 1).min(16)) - 1).min(MAX_BACKOFF)
}

/// A replica whose run has ended.
#[derive(Clone, Copy)]
pub struct Exit<'a> {
    pub revision: u64,
    pub has_been_ready: bool,
    pub ending: &'a Ending,
}

impl Exit<'_> {
    /// A rollout is given up as soon as one of its replicas fails without having served.
    /// `rolling_out` is the number of the revision that is being rolled out, if one is.
    pub fn fails_rollout(&self, rolling_out: Option<u64>) -> bool {
        self.ending.is_failure && !self.has_been_ready && rolling_out == Some(self.revision)
    }
}
