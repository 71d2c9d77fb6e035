//! The `Server` service.

use std::{sync::Arc, time::Duration};

use runyard_planner::Input;
use runyard_proto::{server_server::Server, *};
use runyard_store::{Store, blobs::GcMode};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response};

use super::Reply;
use crate::{
    cluster::planner_handle::PlannerHandle,
    config::Config,
    controllers::gc::GarbageCollector,
    error::{Error, ErrorKind, OrUnavailable, report},
    host::Host,
    installation::Installation,
    origin,
    services::computes::Computes,
    term::Term,
};

const TIME_TO_ANSWER: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(crate) struct ServerApi {
    pub computes: Arc<Computes>,
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub installation: Arc<Installation>,
    pub exit: CancellationToken,
    pub term: Term,
    pub store: Store,
    pub planner: PlannerHandle,
    pub collector: Arc<GarbageCollector>,
}

#[tonic::async_trait]
impl Server for ServerApi {
    async fn get_server_status(&self, _: Request<GetServerStatusRequest>) -> Reply<ServerStatus> {
        let (live_runs, nodes) = self
            .planner
            .read(|planner| (planner.live_run_count(), planner.node_count()))
            .await?;
        Ok(Response::new(ServerStatus {
            url: self.installation.url.clone(),
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            installation: self.installation.id.clone(),
            live_runs: live_runs as u64,
            nodes: nodes as u32,
            addresses: self.installation.addresses(),
            fingerprint: self.installation.fingerprint.clone(),
            inert: self.term.inert_reason.clone().unwrap_or_default(),
            waived_keys: self.config.waived_keys.clone(),
        }))
    }

    async fn get_time(&self, _: Request<GetTimeRequest>) -> Reply<GetTimeResponse> {
        Ok(Response::new(GetTimeResponse {
            unix_millis: unix_millis(),
        }))
    }

    async fn stop_server(&self, request: Request<StopServerRequest>) -> Reply<StopServerResponse> {
        let api = self.clone();
        let force = request.get_ref().force;
        // On a task of its own, so that a caller who hangs up does not leave the scheduler halted but alive.
        let stopping = tokio::spawn(async move { api.stop(force).await });
        stopping
            .await
            .map_err(|error| Error::internal(error.to_string()))??;
        Ok(Response::new(StopServerResponse {}))
    }

    async fn resume_server(&self, _: Request<ResumeServerRequest>) -> Reply<ResumeServerResponse> {
        if self.term.is_inert() {
            origin::claim_home(&self.host.home).map_err(report)?;
            self.store
                .replace_setting(origin::RESTORED_SETTING, "")
                .await
                .or_unavailable()?;
            // The next term is no longer inert. This term must first answer, and add to the audit list.
            let shutdown = self.term.shutdown.clone();
            self.term.spawn(async move {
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
            .term
            .shutdown
            .run_until_cancelled(self.collector.collect(GcMode::Everything))
            .await
            .ok_or_else(|| Error::stopping())?;
        Ok(Response::new(collected.map_err(report)?))
    }
}

impl ServerApi {
    async fn stop(&self, force: bool) -> Result<(), Error> {
        // An inert scheduler's nodes and runs belong to the installation that it was copied from.
        if self.term.is_inert() {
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
            self.computes.wait_for_compute(compute, |view| {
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
