//! The scheduler's status, and stopping and resuming it.

use std::{sync::Arc, time::Duration};

use runyard_planner::Input;
use runyard_proto::*;
use runyard_store::Store;
use tokio_util::sync::CancellationToken;

use crate::{
    cluster::planner_handle::PlannerHandle,
    config::Config,
    error::{Error, ErrorKind, report},
    host::Host,
    installation::Installation,
    origin,
    services::computes::Computes,
    term::Term,
};

const TIME_TO_ANSWER: Duration = Duration::from_millis(200);

pub(crate) struct ServerControl {
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub installation: Arc<Installation>,
    pub exit: CancellationToken,
    pub term: Term,
    pub store: Store,
    pub planner: PlannerHandle,
    pub computes: Arc<Computes>,
}

impl ServerControl {
    pub async fn status(&self) -> Result<ServerStatus, Error> {
        let (live_runs, nodes) = self
            .planner
            .read(|planner| (planner.live_run_count(), planner.node_count()))
            .await?;
        Ok(ServerStatus {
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
        })
    }

    pub async fn stop(
        self: &Arc<Self>,
        request: StopServerRequest,
    ) -> Result<StopServerResponse, Error> {
        let service = self.clone();
        let force = request.force;
        // On a task of its own, so that a caller who hangs up does not leave the scheduler halted
        // but alive.
        let stopping = tokio::spawn(async move { service.halt_and_exit(force).await });
        stopping
            .await
            .map_err(|error| Error::internal(error.to_string()))??;
        Ok(StopServerResponse {})
    }

    pub async fn resume(&self) -> Result<ResumeServerResponse, Error> {
        if self.term.is_inert() {
            origin::claim_home(&self.host.home).map_err(report)?;
            self.store
                .replace_setting(origin::RESTORED_SETTING, "")
                .await?;
            // The next term is no longer inert. This term must first answer, and add to the audit
            // list.
            let shutdown = self.term.shutdown.clone();
            self.term.spawn(async move {
                tokio::time::sleep(TIME_TO_ANSWER).await;
                shutdown.cancel();
            });
        }
        Ok(ResumeServerResponse {})
    }

    async fn halt_and_exit(&self, force: bool) -> Result<(), Error> {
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
