//! One replica: its state, and sending it a request.

use std::{
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use axum::{body::Body, http::Request};
use runyard_planner::{Planner, RunId};
use runyard_proto::{tunnel_opening::Target, *};
use tokio::{sync::Notify, time::timeout};

use super::revision::SERVER;
use crate::{
    clock::now,
    cluster::tunnels::{
        RankAddress, TunnelPool,
        http::{Channel, Sent},
    },
};

/// After this long without an answer, a replacement is started.
const MAX_SILENCE: Duration = Duration::from_secs(30);
/// Servers close an idle connection after 2 s or more. A request that met such a closing could not be sent again.
const MAX_REUSE: Duration = Duration::from_secs(1);

pub(crate) struct Replica {
    pub name: String,
    pub revision: u64,
    /// Set only for a custom container.
    pub routes: Option<InferenceConfig>,
    state: Mutex<State>,
    pub wake: Notify,
}

#[derive(Default)]
pub(crate) struct State {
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
    pub unready_since: Option<Instant>,
    /// A replica that ran before this scheduler may be serving well, until a probe has had time to say otherwise.
    unknown_until: Option<Instant>,
    /// Connections that its server has kept open, and since when.
    idle: Vec<(Channel, Instant)>,
}

#[derive(Clone)]
pub(crate) struct Ending {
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
    pub fn update_from(&mut self, run: &mut LiveRun) {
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

    pub fn set_unready(&mut self, reason: String) {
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
        tunnel_pool: &TunnelPool,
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
        let sent = Channel::send_once(tunnel_pool, address, target, request()).await;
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

    pub async fn probe(
        &self,
        tunnel_pool: &TunnelPool,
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
        let sending = Channel::send_once(tunnel_pool, address, target, request);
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

pub(crate) fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

/// What the planner knows of a replica's live run.
pub(crate) struct LiveRun {
    pub address: Option<RankAddress>,
    pub is_told_to_stop: bool,
    is_crowded_out: bool,
    reason: String,
}

impl LiveRun {
    /// `None` once the run has ended.
    pub fn read(planner: &Planner, id: RunId) -> Option<Self> {
        let run = planner.run(id)?;
        Some(Self {
            address: RankAddress::of(planner, run, 0),
            is_told_to_stop: run.stop.is_some(),
            is_crowded_out: planner.is_crowded_out(now(), run),
            reason: planner.explain(now(), run),
        })
    }
}
