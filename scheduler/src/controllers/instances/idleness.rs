//! Whether anything is going on in an instance.

use std::time::{Duration, Instant};

use axum::{body::Body, http::Request};
use prost::Message;
use runyard_proto::{Activity, tunnel_opening::Target};
use serde_json::Value;
use tokio::{io::AsyncReadExt, time::timeout};

use super::InstanceDeps;
use crate::{
    cluster::tunnels::{
        RankAddress,
        http::{Channel, Sent},
    },
    services::instances::JUPYTER,
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// Of one CPU, or of a GPU. An idle JupyterLab takes a fraction of this.
const BUSY_PERCENT: u64 = 5;
const BUSY_BYTES_A_SECOND: u64 = 100 << 10;

/// What an instance was doing at one moment.
pub(crate) struct Sample {
    pub at: Instant,
    activity: Activity,
    /// Each kernel's and terminal's last activity, by Jupyter's own clock.
    last_activity: Vec<Value>,
    has_busy_kernel: bool,
}

impl InstanceDeps {
    /// `None` unless JupyterLab answers.
    pub(super) async fn ask_jupyter(&self, address: &RankAddress, path: &str) -> Option<Value> {
        let key = self
            .app_keys
            .service_key(runyard_planner::RunId(address.attempt.run))
            .await
            .ok()?;
        let request = Request::get(path)
            .header("host", "localhost")
            .header("authorization", format!("token {key}"));
        let ask = async {
            let request = request
                .header("connection", "close")
                .body(Body::empty())
                .ok()?;
            let Sent::Answered(answer, _) = Channel::send_once(
                &self.tunnel_pool,
                address,
                Target::Service(JUPYTER.into()),
                request,
            )
            .await
            else {
                return None;
            };
            if !answer.status().is_success() {
                return None;
            }
            let body = Body::new(answer.into_body());
            let bytes = axum::body::to_bytes(body, 1 << 20).await.ok()?;
            serde_json::from_slice(&bytes).ok()
        };
        timeout(TIMEOUT, ask).await.ok()?
    }

    /// `None` if the node does not answer.
    pub(super) async fn sample(&self, address: &RankAddress) -> Option<Sample> {
        let tunnel = self
            .tunnel_pool
            .open(address, Target::Activity(true))
            .await
            .ok()?;
        let mut bytes = Vec::new();
        timeout(TIMEOUT, tunnel.stream.take(1024).read_to_end(&mut bytes))
            .await
            .ok()?
            .ok()?;
        let at = Instant::now();
        let activity = Activity::decode(bytes.as_slice()).ok()?;

        let (kernels, terminals) = tokio::join!(
            self.ask_jupyter(address, "/api/kernels"),
            self.ask_jupyter(address, "/api/terminals")
        );
        let sessions = || {
            kernels
                .iter()
                .chain(&terminals)
                .flat_map(Value::as_array)
                .flatten()
        };
        let last_activity = sessions()
            .map(|session| session["last_activity"].clone())
            .collect();
        Some(Sample {
            at,
            activity,
            last_activity,
            has_busy_kernel: sessions().any(|session| session["execution_state"] == "busy"),
        })
    }
}

impl Sample {
    pub fn shows_use_since(&self, earlier: &Self) -> bool {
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
