//! One replica: its run, its probes, and its end.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use axum::{body::Body, http::Request};
use runyard_planner::{Input, Planner, RunId};
use runyard_proto::{tunnel_opening::Target, *};
use tokio::{sync::Notify, time::timeout};

use super::{replica_set::ReplicaSet, revision::SERVER};
use crate::{
    error::{Error, OrUnavailable},
    leader::{
        Leader,
        submit::Origin,
        tunnels::http::{Channel, Sent},
    },
    now,
    store::Revision,
    tunnel_pool::RankAddress,
};

/// Between probes while a replica takes no requests, so that it starts to as soon as it can.
const EAGER_PERIOD: Duration = Duration::from_millis(100);
const QUEUED_PERIOD: Duration = Duration::from_secs(1);
/// After this long without an answer, a replacement is started.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// Servers close an idle connection after 2 s or more. A request that met such a closing could not be sent again.
const MAX_REUSE: Duration = Duration::from_secs(1);
/// For an answer that is streamed, beyond the request's timeout.
const DRAIN_MARGIN: Duration = Duration::from_secs(60);

pub(super) struct Replica {
    pub name: String,
    pub revision: u64,
    /// Set only for a custom container.
    routes: Option<InferenceConfig>,
    state: Mutex<State>,
    pub wake: Notify,
}

#[derive(Default)]
pub(super) struct State {
    /// A replica's name is chosen before its run is submitted.
    pub has_run: bool,
    pub address: Option<RankAddress>,
    pub is_ready: bool,
    pub has_been_ready: bool,
    pub is_stopping: bool,
    pub is_crowded_out: bool,
    pub reason: String,
    pub in_flight: u32,
    pub ending: Option<Ending>,
    unready_since: Option<Instant>,
    /// A replica that ran before this scheduler may be serving well, until a probe has had time to say otherwise.
    unknown_until: Option<Instant>,
    /// Connections that its server has kept open, and since when.
    idle: Vec<(Channel, Instant)>,
}

#[derive(Clone)]
pub(super) struct Ending {
    /// False if the replica was told to stop, or somebody canceled its run.
    pub is_failure: bool,
    pub has_run: bool,
    pub reason: String,
}

impl State {
    pub fn takes_requests(&self) -> bool {
        self.is_ready && !self.is_stopping
    }

    pub fn has_gone_silent(&self) -> bool {
        self.address.is_some()
            && self
                .unready_since
                .is_some_and(|since| since.elapsed() > MAX_SILENCE)
    }

    pub fn is_unknown(&self) -> bool {
        !self.has_been_ready
            && self
                .unknown_until
                .is_some_and(|until| Instant::now() < until)
    }

    /// Takes the run's `reason` if the replica has no address, or a new one.
    fn update_from(&mut self, run: &mut LiveRun) {
        if self.address != run.address || run.address.is_none() {
            self.set_unready(std::mem::take(&mut run.reason));
            self.address = run.address.clone();
            self.unready_since = None;
        }
        if run.address.is_none() {
            self.unknown_until = None;
        }
        self.is_crowded_out = run.is_crowded_out;
        self.is_stopping |= run.is_told_to_stop;
    }

    fn set_unready(&mut self, reason: String) {
        if self.is_ready && self.unready_since.is_none() {
            self.unready_since = Some(Instant::now());
        }
        self.is_ready = false;
        self.reason = reason;
        self.idle.clear();
    }
}

impl Replica {
    pub fn new(name: String, revision: u64, job: Option<&JobSpec>, has_run: bool) -> Self {
        let routes = job
            .and_then(JobSpec::environment)
            .and_then(|spec| spec.inference_config.clone());
        let state = State {
            has_run,
            unknown_until: Some(Instant::now() + MAX_SILENCE),
            ..State::default()
        };
        Self {
            name,
            revision,
            routes,
            state: state.into(),
            wake: Notify::new(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn retire(&self) {
        self.state().is_stopping = true;
        self.wake.notify_one();
    }

    /// `/score` stands for a custom container's scoring route.
    pub fn path_for<'a>(&'a self, path: &'a str) -> &'a str {
        if path == "/score"
            && let Some(routes) = &self.routes
            && let Some(route) = &routes.scoring
        {
            return &route.path;
        }
        path
    }

    fn target(&self, route: fn(&InferenceConfig) -> &Option<Route>) -> (Target, &str) {
        match self
            .routes
            .as_ref()
            .and_then(|routes| route(routes).as_ref())
        {
            Some(route) => (Target::Port(route.port), &route.path),
            None => (Target::Service(SERVER.into()), "/"),
        }
    }

    /// A replica that cannot be reached takes no more requests until a probe gets through.
    pub async fn send(
        &self,
        leader: &Leader,
        address: &RankAddress,
        request: impl Fn() -> Request<Body>,
    ) -> Sent {
        if let Some(channel) = self.take_idle_channel() {
            let sent = channel.send(request()).await;
            if !matches!(sent, Sent::Unreached(_)) {
                return sent;
            }
        }

        let (target, _) = self.target(|routes| &routes.scoring);
        let sent = Channel::send_once(leader, address, target, request()).await;
        if let Sent::Unreached(why) = &sent {
            self.state()
                .set_unready(format!("A request did not reach it: {why}."));
            self.wake.notify_one();
        }
        sent
    }

    /// Closes the unusable connections that it passes over.
    fn take_idle_channel(&self) -> Option<Channel> {
        loop {
            let idle = self.state().idle.pop()?;
            if is_usable(&idle) {
                return Some(idle.0);
            }
        }
    }

    pub fn keep_open(&self, channel: Channel) {
        let mut state = self.state();
        state.idle.retain(is_usable);
        state.idle.push((channel, Instant::now()));
    }

    async fn probe(
        &self,
        leader: &Leader,
        address: &RankAddress,
        route: fn(&InferenceConfig) -> &Option<Route>,
        probe: Probe,
    ) -> Result<(), String> {
        let (target, path) = self.target(route);
        let request = Request::get(path)
            .header("host", "localhost")
            .header("connection", "close");
        let request = request
            .body(Body::empty())
            .map_err(|error| error.to_string())?;
        let sending = Channel::send_once(leader, address, target, request);
        match timeout(seconds(probe.timeout_seconds), sending).await {
            Ok(Sent::Answered(answer, _)) if (200..400).contains(&answer.status().as_u16()) => {
                Ok(())
            }
            Ok(Sent::Answered(answer, _)) => Err(format!("GET {path} gave {}", answer.status())),
            Ok(Sent::Unreached(why) | Sent::BrokeOff(why)) => Err(why),
            Err(_) => Err(format!(
                "GET {path} took more than {} s",
                probe.timeout_seconds
            )),
        }
    }
}

fn is_usable((channel, since): &(Channel, Instant)) -> bool {
    channel.is_open() && since.elapsed() < MAX_REUSE
}

/// Whether a stopping replica's requests have ended or run out of time. The first call that finds any starts the clock.
fn is_drained(
    in_flight: u32,
    draining_since: &mut Option<Instant>,
    settings: &OnlineSettings,
) -> bool {
    if in_flight == 0 {
        return true;
    }
    let request_timeout = Duration::from_millis(settings.request_timeout_milliseconds.into());
    let since = draining_since.get_or_insert_with(Instant::now);
    since.elapsed() > request_timeout + DRAIN_MARGIN
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

/// How long the probe may fail.
fn failure_window(probe: Probe) -> Duration {
    seconds(probe.period_seconds) * probe.failure_threshold
}

/// The state of a replica's probes, since its command or this scheduler started.
struct Probing {
    address: RankAddress,
    alive_until: Instant,
    /// Failures of the liveness probe in a row. One slow probe can use up the whole allowance.
    failures: u32,
    ready_until: Instant,
    /// Successes of the readiness probe in a row.
    successes: u32,
}

impl Probing {
    fn new(address: RankAddress, liveness: Probe, readiness: Probe) -> Self {
        let first_deadline = |probe: Probe| {
            Instant::now() + seconds(probe.initial_delay_seconds) + failure_window(probe)
        };
        Self {
            address,
            alive_until: first_deadline(liveness),
            failures: 0,
            ready_until: first_deadline(readiness),
            successes: 0,
        }
    }

    /// Fails if the replica counts as dead.
    fn record_liveness(
        &mut self,
        result: Result<(), String>,
        liveness: Probe,
    ) -> Result<(), String> {
        let Err(why) = result else {
            self.failures = 0;
            self.alive_until = Instant::now() + failure_window(liveness);
            return Ok(());
        };
        self.failures = self.failures.saturating_add(1);
        if self.failures >= liveness.failure_threshold && Instant::now() > self.alive_until {
            return Err(format!("Its liveness probe failed: {why}."));
        }
        Ok(())
    }

    /// Fails if the replica has not become ready in time.
    fn record_readiness(
        &mut self,
        result: Result<(), String>,
        readiness: Probe,
        state: &mut State,
    ) -> Result<(), String> {
        let is_overdue = Instant::now() > self.ready_until;
        match result {
            Ok(()) => {
                self.successes = self.successes.saturating_add(1);
                if state.is_ready || self.successes >= readiness.success_threshold {
                    self.ready_until = Instant::now() + failure_window(readiness);
                    state.is_ready = true;
                    state.has_been_ready = true;
                    state.unready_since = None;
                    state.reason.clear();
                }
            }
            Err(why) => {
                self.successes = 0;
                if is_overdue && !state.has_been_ready {
                    return Err(format!("It never became ready: {why}."));
                }
                if is_overdue || !state.is_ready {
                    state.set_unready(format!("It is not ready: {why}."));
                }
            }
        }
        Ok(())
    }
}

/// What the planner knows of a replica's live run.
struct LiveRun {
    address: Option<RankAddress>,
    is_told_to_stop: bool,
    is_crowded_out: bool,
    reason: String,
}

impl LiveRun {
    /// `None` once the run has ended.
    fn read(planner: &Planner, id: RunId) -> Option<Self> {
        let run = planner.run(id)?;
        Some(Self {
            address: RankAddress::of(planner, run, 0),
            is_told_to_stop: run.stop.is_some(),
            is_crowded_out: planner.is_crowded_out(now(), run),
            reason: planner.explain(now(), run),
        })
    }
}

/// The task that submits a replica's run, probes it, and follows it to its end.
pub(super) struct ReplicaSupervisor<S> {
    pub leader: Leader,
    pub workspace: String,
    pub replica_set: Arc<ReplicaSet>,
    pub replica: Arc<Replica>,
    /// To submit the replica's run from, if that has not been done.
    pub revision: Option<Revision>,
    /// Returns the deployment's current settings.
    pub settings: S,
}

impl<S: Fn() -> OnlineSettings> ReplicaSupervisor<S> {
    pub async fn run(self) {
        let ending = loop {
            match self.follow().await {
                Ok(ending) => break ending,
                Err(error) if error.is_transient() => {
                    self.replica.state().reason = error.message().into()
                }
                Err(error) => {
                    let reason =
                        format!("It could not be submitted: {}.", error.message_and_hint());
                    break Ending {
                        is_failure: self.revision.is_some(),
                        has_run: false,
                        reason,
                    };
                }
            }
            tokio::time::sleep(QUEUED_PERIOD).await;
        };
        let mut state = self.replica.state();
        state.is_ready = false;
        state.ending = Some(ending);
        self.replica_set.wake_controller.notify_one();
    }

    async fn submit(&self) -> Result<RunId, Error> {
        let name = self.replica.name.clone();
        let existing = self
            .leader
            .store
            .find_run(&self.workspace, &name)
            .await
            .or_unavailable()?;
        if let Some(run) = existing {
            return Ok(run.state.id);
        }
        let Revision {
            deployment, job, ..
        } = self
            .revision
            .clone()
            .ok_or_else(|| Error::invalid("it is outdated"))?;
        let request = SubmitRunRequest {
            workspace: self.workspace.clone(),
            job: Some(JobSpec { name, ..job }),
            ..SubmitRunRequest::default()
        };
        let submitted = self
            .leader
            .submit(deployment.owner, request, Origin::Scheduler, None)
            .await?;
        Ok(submitted.id)
    }

    async fn follow(&self) -> Result<Ending, Error> {
        let id = self.submit().await?;
        let replica = &self.replica;
        replica.state().has_run = true;
        self.leader.anything_changed.wake(&());

        let mut changes = self.leader.run_changed.subscribe(id);
        let mut probing = None;
        let mut draining_since = None;
        let mut probe_failure = None;
        let read = move |planner: &Planner| LiveRun::read(planner, id);
        while let Some(mut run) = self.leader.planner.read(read).await? {
            let settings = (self.settings)();
            let before = self.summary();
            let (is_stopping, in_flight) = {
                let mut state = replica.state();
                state.update_from(&mut run);
                (state.is_stopping, state.in_flight)
            };

            let mut pause = QUEUED_PERIOD;
            if is_stopping {
                if !run.is_told_to_stop && is_drained(in_flight, &mut draining_since, &settings) {
                    let reason = probe_failure
                        .clone()
                        .unwrap_or("Its deployment no longer needs it.".into());
                    self.leader
                        .planner
                        .apply(Input::CancelWithReason { run: id, reason })
                        .await?;
                }
            } else if let Some(address) = run.address {
                match self.run_probes(&mut probing, address, &settings).await {
                    Ok(period) => pause = period,
                    Err(reason) => {
                        probe_failure = Some(reason);
                        replica.retire();
                    }
                }
            }

            if self.summary() != before {
                self.replica_set.freed.notify_waiters();
                self.replica_set.wake_controller.notify_one();
                self.leader.anything_changed.wake(&());
            }
            tokio::select! {
                () = changes.woken() => {}
                () = replica.wake.notified() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }

        let run = self.leader.store.run(id).await.or_unavailable()?;
        let is_failure = probe_failure.is_some() || run.state.status() != RunStatus::Canceled;
        Ok(Ending {
            is_failure,
            has_run: true,
            reason: self.leader.failure_summary(&run).await,
        })
    }

    fn summary(&self) -> [bool; 4] {
        let state = self.replica.state();
        [
            state.is_ready,
            state.is_stopping,
            state.is_crowded_out,
            state.address.is_some(),
        ]
    }

    /// Returns when to probe again, or why the replica counts as dead.
    async fn run_probes(
        &self,
        probing: &mut Option<Probing>,
        address: RankAddress,
        settings: &OnlineSettings,
    ) -> Result<Duration, String> {
        let liveness = settings.liveness_probe.unwrap_or_default();
        let readiness = settings.readiness_probe.unwrap_or_default();
        probing.take_if(|probing| probing.address != address);
        let probing = probing.get_or_insert_with(|| Probing::new(address, liveness, readiness));

        let replica = &self.replica;
        let address = &probing.address;
        let ready = replica
            .probe(&self.leader, address, |routes| &routes.readiness, readiness)
            .await;
        let alive = match &replica.routes {
            Some(routes) if routes.liveness != routes.readiness => {
                replica
                    .probe(&self.leader, address, |routes| &routes.liveness, liveness)
                    .await
            }
            _ => ready.clone(),
        };

        probing.record_liveness(alive, liveness)?;
        let mut state = replica.state();
        probing.record_readiness(ready, readiness, &mut state)?;

        let may_be_ready_soon =
            !state.is_ready && probing.successes == 0 && !state.has_gone_silent();
        Ok(if may_be_ready_soon {
            EAGER_PERIOD
        } else {
            seconds(liveness.period_seconds.min(readiness.period_seconds))
        })
    }
}
