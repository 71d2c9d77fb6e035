//! The `Server` service.

use runyard_planner::Input;
use runyard_proto::{refusal::refuse, server_server::Server, *};
use tonic::{Code, Request, Response, Status};

use super::Reply;
use crate::{blobs::Thoroughness, error::OrUnavailable, janitor, leader::Leader};

#[tonic::async_trait]
impl Server for Leader {
    async fn get_server_status(&self, _: Request<GetServerStatusRequest>) -> Reply<ServerStatus> {
        let (live_runs, nodes) = self.engine.read(|planner| (planner.live_run_count(), planner.node_count())).await?;
        Ok(Response::new(ServerStatus {
            url: self.url.clone(),
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            installation: self.installation.clone(),
            live_runs: live_runs as u64,
            nodes: nodes as u32,
            addresses: self.addresses(),
            fingerprint: self.fingerprint.clone(),
        }))
    }

    async fn get_time(&self, _: Request<GetTimeRequest>) -> Reply<GetTimeResponse> {
        Ok(Response::new(GetTimeResponse { unix_millis: unix_millis() }))
    }

    async fn stop_server(&self, request: Request<StopServerRequest>) -> Reply<StopServerResponse> {
        let (leader, force) = (self.clone(), request.get_ref().force);
        // On a task of its own, so that a caller who hangs up does not leave the scheduler halted but alive.
        let stopping = tokio::spawn(async move { leader.stop(force).await });
        stopping.await.map_err(|error| Status::internal(error.to_string()))??;
        Ok(Response::new(StopServerResponse {}))
    }

    async fn collect_garbage(&self, _: Request<CollectGarbageRequest>) -> Reply<CollectGarbageResponse> {
        let tidied = self.shutdown.run_until_cancelled(janitor::tidy(self, Thoroughness::Everything)).await;
        Ok(Response::new(tidied.ok_or_else(|| Status::unavailable("the scheduler is stopping"))?.or_unavailable()?))
    }
}

impl Leader {
    async fn stop(&self, force: bool) -> Result<(), Status> {
        self.engine.apply(Input::Halt { force }).await.map_err(|status| match status.code() {
            Code::FailedPrecondition => {
                let hint = "wait for them, cancel them with `--force`, or leave them running with `--keep-nodes`";
                refuse(status.code(), status.message(), hint)
            }
            _ => status,
        })?;
        // A node that cannot be released now stays in the store, for the next start to release.
        let _then_exit = self.exit.clone().drop_guard();
        let computes = self.engine.read(|planner| planner.compute_names().cloned().collect::<Vec<_>>()).await?;
        let emptied = computes.into_iter().map(|compute| {
            self.wait_for_compute(compute, |view| {
                view.nodes.is_empty() || view.compute.policy.is_attached() || view.compute.policy.pool.is_some()
            })
        });
        futures::future::join_all(emptied).await.into_iter().collect()
    }
}
