//! Asking an instance's node and its JupyterLab what is going on there.

use std::time::{Duration, Instant};

use axum::{body::Body, http::Request};
use prost::Message;
use runyard_control::instance::Sample;
use runyard_planner::RunId;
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

impl InstanceDeps {
    /// `None` unless JupyterLab answers.
    pub(super) async fn ask_jupyter(&self, address: &RankAddress, path: &str) -> Option<Value> {
        let key = self
            .app_keys
            .service_key(RunId(address.attempt.run))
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
            let target = Target::Service(JUPYTER.into());
            let sent = Channel::send_once(&self.tunnel_pool, address, target, request).await;
            let Sent::Answered(answer, _) = sent else {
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
        let sessions = kernels
            .iter()
            .chain(&terminals)
            .flat_map(Value::as_array)
            .flatten();
        Some(Sample::new(at, activity, sessions))
    }
}
