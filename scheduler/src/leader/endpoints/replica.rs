//! One replica: its run, its probes, and its end.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use axum::{body::Body, http::Request};
use runyard_planner::{Input, Planner, RunId};
use runyard_proto::{tunnel_opening::Target, *};
use tokio::{sync::Notify, time::timeout};
use tonic::Status;

use super::{replica_set::ReplicaSet, revision::SERVER};
use crate::{
    error::{OrUnavailable, invalid, is_retryable, with_hint},
    leader::{
        Leader,
        submit::Origin,
        tunnels::http::{Channel, Sent},
    },
    now,
    store::Revision,
    tunnel_pool::RankAddress,
};

/// Between probes while it takes no requests, so that it starts to as soon as it can.
const EAGER_PERIOD: Duration = Duration::from_millis(100);
const QUEUED_PERIOD: Duration = Duration::from_secs(1);
/// After this long without an answer, another is started in its place.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// Servers close an idle connection after 2 s or more. A request that met such a closing could not be sent again.
const MAX_REUSE: Duration = Duration::from_secs(1);
/// For an answer that is streamed, beyond the request's timeout.
const DRAIN_MARGIN: Duration = Duration::from_secs(60);

pub(super) struct Replica {
    pub name: String,
    pub revision: u64,
    /// A custom container's.
    routes: Option<InferenceConfig>,
    state: Mutex<State>,
    pub wake: Notify,
}

#[derive(Default)]
pub(super) struct State {
    /// Its name is chosen before its run is submitted.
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
    /// One that ran before this scheduler may be serving well, until a probe has had time to say otherwise.
    unknown_until: Option<Instant>,
    /// Connections that its server has kept open, and since when.
    idle: Vec<(Channel, Instant)>,
}

#[derive(Clone)]
pub(super) struct Ending {
    /// Otherwise it was told to stop, or somebody canceled its run.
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

    fn set_unready(&mut self, reason: String) {
        self.unready_since = self.unready_since.or(self.is_ready.then(Instant::now));
        (self.is_ready, self.reason) = (false, reason);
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
        self.routes
            .iter()
            .flat_map(|it| &it.scoring)
            .find(|_| path == "/score")
            .map_or(path, |route| &route.path)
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
        let kept = std::iter::from_fn(|| self.state().idle.pop()).find(is_usable);
        if let Some((channel, _)) = kept
            && let sent @ (Sent::Answered(..) | Sent::BrokeOff(_)) = channel.send(request()).await
        {
            return sent;
        }
        let sent = Channel::send_once(
            leader,
            address,
            self.target(|routes| &routes.scoring).0,
            request(),
        )
        .await;
        if let Sent::Unreached(why) = &sent {
            self.state()
                .set_unready(format!("A request did not reach it: {why}."));
            self.wake.notify_one();
        }
        sent
    }

    pub fn keep_open(&self, channel: Channel) {
        let mut state = self.state();
        state.idle.retain(is_usable);
        state.idle.push((channel, Instant::now()));
    }

    async fn probe(
        &self,
        (leader, address): (&Leader, &RankAddress),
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
        match timeout(
            seconds(probe.timeout_seconds),
            Channel::send_once(leader, address, target, request),
        )
        .await
        {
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

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

/// How long it may fail.
fn allowance(probe: Probe) -> Duration {
    seconds(probe.period_seconds) * probe.failure_threshold
}

/// Since the command's start, or this scheduler's.
struct Probing {
    address: RankAddress,
    alive_until: Instant,
    /// Of liveness, in a row. One slow probe can use up the whole allowance.
    failures: u32,
    ready_until: Instant,
    /// Of the readiness probe, in a row.
    successes: u32,
}

/// The task that sees a replica through.
pub(super) struct ReplicaSupervisor<S> {
    pub leader: Leader,
    pub workspace: String,
    pub pool: Arc<ReplicaSet>,
    pub replica: Arc<Replica>,
    /// To submit it from, if that has not been done.
    pub revision: Option<Revision>,
    /// The deployment's, as they are now.
    pub settings: S,
}

impl<S: Fn() -> OnlineSettings> ReplicaSupervisor<S> {
    pub async fn run(self) {
        let ending = loop {
            match self.follow().await {
                Ok(ending) => break ending,
                Err(status) if is_retryable(&status) => {
                    self.replica.state().reason = status.message().into()
                }
                Err(status) => {
                    let reason = format!("It could not be submitted: {}.", with_hint(&status));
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
        (state.is_ready, state.ending) = (false, Some(ending));
        self.pool.wake_keeper.notify_one();
    }

    async fn submit(&self) -> Result<RunId, Status> {
        let name = self.replica.name.clone();
        if let Some(run) = self
            .leader
            .store
            .find_run(&self.workspace, &name)
            .await
            .or_unavailable()?
        {
            return Ok(run.state.id);
        }
        let Revision {
            deployment, job, ..
        } = self
            .revision
            .clone()
            .ok_or_else(|| invalid("it is outdated"))?;
        let (workspace, job) = (self.workspace.clone(), Some(JobSpec { name, ..job }));
        let request = SubmitRunRequest {
            workspace,
            job,
            ..SubmitRunRequest::default()
        };
        Ok(self
            .leader
            .submit(deployment.owner, request, Origin::Scheduler, None)
            .await?
            .id)
    }

    async fn follow(&self) -> Result<Ending, Status> {
        let (id, replica) = (self.submit().await?, &self.replica);
        replica.state().has_run = true;
        self.leader.anything_changed.wake(&());
        let mut changes = self.leader.run_changed.subscribe(id);
        let (mut probing, mut draining_since, mut death) = (None, None, None);
        loop {
            let look = move |planner: &Planner| {
                let run = planner.run(id)?;
                Some((
                    RankAddress::of(planner, run, 0),
                    run.stop.is_some(),
                    planner.is_crowded_out(now(), run),
                    planner.explain(now(), run),
                ))
            };
            let Some((address, is_told, is_crowded_out, reason)) =
                self.leader.planner.read(look).await?
            else {
                break;
            };
            let (settings, before) = ((self.settings)(), self.summary());
            let (is_stopping, in_flight) = {
                let mut state = replica.state();
                if state.address != address || address.is_none() {
                    state.set_unready(reason);
                    (state.address, state.unready_since) = (address.clone(), None);
                }
                state.unknown_until.take_if(|_| address.is_none());
                (state.is_crowded_out, state.is_stopping) =
                    (is_crowded_out, state.is_stopping || is_told);
                (state.is_stopping, state.in_flight)
            };
            let mut pause = QUEUED_PERIOD;
            if is_stopping {
                let retry_budget =
                    Duration::from_millis(settings.request_timeout_milliseconds.into())
                        + DRAIN_MARGIN;
                if !is_told
                    && (in_flight == 0
                        || draining_since.get_or_insert_with(Instant::now).elapsed() > retry_budget)
                {
                    let reason = death
                        .clone()
                        .unwrap_or("Its deployment no longer needs it.".into());
                    self.leader
                        .planner
                        .apply(Input::CancelWithReason { run: id, reason })
                        .await?;
                }
            } else if let Some(address) = address {
                match self.examine(&mut probing, address, &settings).await {
                    Ok(period) => pause = period,
                    Err(reason) => (death, ()) = (Some(reason), replica.retire()),
                }
            }
            if self.summary() != before {
                self.pool.freed.notify_waiters();
                self.pool.wake_keeper.notify_one();
                self.leader.anything_changed.wake(&());
            }
            tokio::select! {
                () = changes.woken() => {}
                () = replica.wake.notified() => {}
                () = tokio::time::sleep(pause) => {}
            }
        }
        let run = self.leader.store.run(id).await.or_unavailable()?;
        let is_failure = death.is_some() || run.state.status() != RunStatus::Canceled;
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

    /// Returns when to probe again, or why it counts as dead.
    async fn examine(
        &self,
        probing: &mut Option<Probing>,
        address: RankAddress,
        settings: &OnlineSettings,
    ) -> Result<Duration, String> {
        let [liveness, readiness] =
            [settings.liveness_probe, settings.readiness_probe].map(Option::unwrap_or_default);
        let first_deadline =
            |probe: Probe| Instant::now() + seconds(probe.initial_delay_seconds) + allowance(probe);
        probing.take_if(|probing| probing.address != address);
        let probing = probing.get_or_insert_with(|| Probing {
            alive_until: first_deadline(liveness),
            ready_until: first_deadline(readiness),
            successes: 0,
            failures: 0,
            address,
        });
        let (replica, place) = (&self.replica, (&self.leader, &probing.address));
        let ready = replica
            .probe(place, |routes| &routes.readiness, readiness)
            .await;
        let alive = match &replica.routes {
            Some(routes) if routes.liveness != routes.readiness => {
                replica
                    .probe(place, |routes| &routes.liveness, liveness)
                    .await
            }
            _ => ready.clone(),
        };
        probing.failures = if alive.is_ok() {
            0
        } else {
            probing.failures.saturating_add(1)
        };
        match alive {
            Ok(()) => probing.alive_until = Instant::now() + allowance(liveness),
            Err(why)
                if probing.failures >= liveness.failure_threshold
                    && Instant::now() > probing.alive_until =>
            {
                return Err(format!("Its liveness probe failed: {why}."));
            }
            Err(_) => {}
        }
        let (mut state, is_overdue) = (replica.state(), Instant::now() > probing.ready_until);
        probing.successes = if ready.is_ok() {
            probing.successes.saturating_add(1)
        } else {
            0
        };
        match ready {
            Ok(()) if state.is_ready || probing.successes >= readiness.success_threshold => {
                probing.ready_until = Instant::now() + allowance(readiness);
                (state.is_ready, state.has_been_ready, state.unready_since) = (true, true, None);
                state.reason.clear();
            }
            Err(why) if is_overdue && !state.has_been_ready => {
                return Err(format!("It never became ready: {why}."));
            }
            Err(why) if is_overdue || !state.is_ready => {
                state.set_unready(format!("It is not ready: {why}."))
            }
            _ => {}
        }
        let is_hopeful = !state.is_ready && probing.successes == 0 && !state.has_gone_silent();
        Ok(if is_hopeful {
            EAGER_PERIOD
        } else {
            seconds(liveness.period_seconds.min(readiness.period_seconds))
        })
    }
}
