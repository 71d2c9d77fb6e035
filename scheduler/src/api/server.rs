//! The `Server` service.

use std::time::Duration;

use runyard_planner::Input;
use runyard_proto::{refusal::refuse, server_server::Server, *};
use tonic::{Code, Request, Response, Status};

use super::Reply;
use crate::{blobs::GcMode, error::OrUnavailable, gc, leader::Leader, origin};

const TIME_TO_ANSWER: Duration = Duration::from_millis(200);

#[tonic::async_trait]
impl Server for Leader {
    async fn get_server_status(&self, _: Request<GetServerStatusRequest>) -> Reply<ServerStatus> {
        let (live_runs, nodes) = self
            .planner
            .read(|planner| (planner.live_run_count(), planner.node_count()))
            .await?;
        Ok(Response::new(ServerStatus {
            url: self.url.clone(),
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            installation: self.installation.clone(),
            live_runs: live_runs as u64,
            nodes: nodes as u32,
            addresses: self.addresses(),
            fingerprint: self.fingerprint.clone(),
            inert: self.inertia.clone().unwrap_or_default(),
            waived_keys: self.config.waived_keys.clone(),
        }))
    }

    async fn get_time(&self, _: Request<GetTimeRequest>) -> Reply<GetTimeResponse> {
        Ok(Response::new(GetTimeResponse {
            unix_millis: unix_millis(),
        }))
    }

    async fn stop_server(&self, request: Request<StopServerRequest>) -> Reply<StopServerResponse> {
        let (leader, force) = (self.clone(), request.get_ref().force);
        // On a task of its own, so that a caller who hangs up does not leave the scheduler halted but alive.
        let stopping = tokio::spawn(async move { leader.stop(force).await });
        stopping
            .await
            .map_err(|error| Status::internal(error.to_string()))??;
        Ok(Response::new(StopServerResponse {}))
    }

    async fn resume_server(&self, _: Request<ResumeServerRequest>) -> Reply<ResumeServerResponse> {
        if self.inertia.is_some() {
            origin::claim_home(&self.home).or_unavailable()?;
            self.store
                .replace_setting(origin::RESTORED_SETTING, "")
                .await
                .or_unavailable()?;
            // The next term acts. This one must first answer, and add to the audit list.
            let shutdown = self.shutdown.clone();
            self.spawn(async move {
                tokio::time::sleep(TIME_TO_ANSWER).await;
                shutdown.cancel();
            });
        }
        Ok(Response::new(ResumeServerResponse {}))
    }

    async fn collect_garbage(
        &self,
        _: Request<CollectGarbageRequest>,
    ) -> Reply<CollectGarbageResponse> {
        let tidied = self
            .shutdown
            .run_until_cancelled(gc::collect(self, GcMode::Everything))
            .await;
        Ok(Response::new(
            tidied
                .ok_or_else(|| Status::unavailable("the scheduler is stopping"))?
                .or_unavailable()?,
        ))
    }
}

impl Leader {
    async fn stop(&self, force: bool) -> Result<(), Status> {
        // Its nodes and runs are the original's.
        if self.inertia.is_some() {
            self.exit.cancel();
            return Ok(());
        }
        self.planner.apply(Input::Halt { force }).await.map_err(|status| match status.code() {
            Code::FailedPrecondition => {
                let hint = "wait for them, cancel them with `--force`, or leave them running with `--keep-nodes`";
                refuse(status.code(), status.message(), hint)
            }
            _ => status,
        })?;
        // A node that cannot be released now stays in the store, for the next start to release.
        let _then_exit = self.exit.clone().drop_guard();
        let computes = self
            .planner
            .read(|planner| planner.compute_names().cloned().collect::<Vec<_>>())
            .await?;
        let emptied = computes.into_iter().map(|compute| {
            self.wait_for_compute(compute, |view| {
                view.nodes.is_empty()
                    || view.compute.policy.is_attached()
                    || view.compute.policy.pool.is_some()
            })
        });
        futures::future::join_all(emptied)
            .await
            .into_iter()
            .collect()
    }
}
