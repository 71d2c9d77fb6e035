//! One replica: its state, and sending it a request.

use std::time::{Duration, Instant};

use axum::{body::Body, http::Request};
use parking_lot::{Mutex, MutexGuard};
use runyard_control::probes::ReplicaState;
use runyard_proto::{InferenceConfig, JobSpec, Probe, Route, tunnel_opening::Target};
use tokio::{sync::Notify, time::timeout};

use super::revision::SERVER;
use crate::cluster::tunnels::{
    RankAddress, TunnelPool,
    http::{Channel, Sent},
};

/// Servers close an idle connection after 2 s or more. A request that met such a closing could not
/// be sent again.
const MAX_REUSE: Duration = Duration::from_secs(1);

pub(crate) struct Replica {
    pub name: String,
    pub revision: u64,
    /// Set only for a custom container.
    pub routes: Option<InferenceConfig>,
    state: Mutex<State>,
    pub wake: Notify,
}

pub(crate) type State = ReplicaState<RankAddress, IdleChannel>;

/// A connection that a replica's server has kept open.
pub(crate) struct IdleChannel {
    channel: Channel,
    since: Instant,
}

impl IdleChannel {
    fn is_usable(&self) -> bool {
        self.channel.is_open() && self.since.elapsed() < MAX_REUSE
    }
}

impl Replica {
    pub fn new(name: String, revision: u64, job: Option<&JobSpec>, has_run: bool) -> Self {
        let routes = job
            .and_then(JobSpec::environment)
            .and_then(|spec| spec.inference_config.clone());
        Self {
            name,
            revision,
            routes,
            state: State::new(Instant::now(), has_run).into(),
            wake: Notify::new(),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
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
            let reason = format!("A request did not reach it: {why}.");
            self.state().set_unready(Instant::now(), reason);
            self.wake.notify_one();
        }
        sent
    }

    /// Closes the unusable connections that it passes over.
    fn take_idle_channel(&self) -> Option<Channel> {
        loop {
            let idle = self.state().idle.pop()?;
            if idle.is_usable() {
                return Some(idle.channel);
            }
        }
    }

    pub fn keep_open(&self, channel: Channel) {
        let mut state = self.state();
        state.idle.retain(IdleChannel::is_usable);
        state.idle.push(IdleChannel {
            channel,
            since: Instant::now(),
        });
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
        let limit = Duration::from_secs(probe.timeout_seconds.into());
        match timeout(limit, sending).await {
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
