//! The `Server` service.

use std::time::Duration;

use runyard_planner::Input;
use runyard_proto::{server_server::Server, *};
use tonic::{Request, Response};

use super::Reply;
use crate::{
    blobs::GcMode,
    error::{Error, ErrorKind, OrUnavailable},
    gc,
    leader::Leader,
    origin,
};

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
        let leader = self.clone();
        let force = request.get_ref().force;
        // On a task of its own, so that a caller who hangs up does not leave the scheduler halted but alive.
        let stopping = tokio::spawn(async move { leader.stop(force).await });
        stopping
            .await
            .map_err(|error| Error::internal(error.to_string()))??;
        Ok(Response::new(StopServerResponse {}))
    }

    async fn resume_server(&self, _: Request<ResumeServerRequest>) -> Reply<ResumeServerResponse> {
        if self.inertia.is_some() {
            origin::claim_home(&self.home).or_unavailable()?;
            self.store
                .replace_setting(origin::RESTORED_SETTING, "")
                .await
                .or_unavailable()?;
            // The next term is no longer inert. This term must first answer, and add to the audit list.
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
        let collected = self
            .shutdown
            .run_until_cancelled(gc::collect(self, GcMode::Everything))
            .await
            .ok_or_else(|| Error::stopping())?;
        Ok(Response::new(collected.or_unavailable()?))
    }
}

impl Leader {
    async fn stop(&self, force: bool) -> Result<(), Error> {
        // An inert scheduler's nodes and runs belong to the installation that it was copied from.
        if self.inertia.is_some() {
            self.exit.cancel();
            return Ok(());
        }

        if let Err(error) = self.planner.apply(Input::Halt { force }).await {
            if error.kind() != ErrorKind::FailedPrecondition {
                return Err(error);
            }
            let hint = "wait for them, cancel them with `--force`, or leave them running with `--keep-nodes`";
            return Err(Error::new(error.kind(), error.message()).with_hint(hint));
        }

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
