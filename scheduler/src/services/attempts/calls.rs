//! An agent's calls about an attempt. Each is refused unless the agent's node holds the attempt.

use std::sync::Arc;

use runyard_planner::{NodeName, RunId, RunKind};
use runyard_proto::*;
use runyard_store::{LogKey, Store, disk_reserve::DiskReserve, logs::Logs};

use super::{
    builds::Builds,
    records::{AttemptRecords, final_refusal},
    work::WorkOrders,
};
use crate::{
    auth::Caller,
    cluster::agents::AgentRegistry,
    error::Error,
    metrics::Metrics,
    services::{
        blob_grants::BlobGrants,
        instances::own_run::InstanceRuns,
        mini_batches::{LEASE_ROUTE, MiniBatches},
        pods::images::PodImages,
        runs::{places::OutputPlaces, provenance::Provenance, publications::Publications},
        tracking::Tracking,
    },
};

pub(crate) struct AttemptCalls {
    pub metrics: Arc<Metrics>,
    pub reserve: Arc<DiskReserve>,
    pub store: Store,
    pub logs: Arc<Logs>,
    pub agents: Arc<AgentRegistry>,
    pub blob_grants: Arc<BlobGrants>,
    pub places: Arc<OutputPlaces>,
    pub publications: Arc<Publications>,
    pub instance_runs: Arc<InstanceRuns>,
    pub pod_images: Arc<PodImages>,
    pub provenance: Arc<Provenance>,
    pub mini_batches: Arc<MiniBatches>,
    pub builds: Arc<Builds>,
    pub records: Arc<AttemptRecords>,
    pub work: Arc<WorkOrders>,
    pub tracking: Arc<Tracking>,
}

impl AttemptCalls {
    pub async fn get_work(&self, node: &NodeName, request: GetWorkRequest) -> Result<Work, Error> {
        let id = self.fence(node, request.id)?;
        self.work.describe(node, id).await
    }

    pub async fn append_log(
        &self,
        node: &NodeName,
        request: AppendLogRequest,
    ) -> Result<AppendLogResponse, Error> {
        let id = self.fence(node, request.id)?;
        self.reserve.require_room_for(request.data.len())?;
        self.metrics.log_bytes.inc_by(request.data.len() as u64);
        let key = LogKey::new(RunId(id.run), id.number, request.rank, request.stream());
        let appending = self
            .logs
            .append(key, request.offset, &request.data, request.flush);
        Ok(appending.await?)
    }

    pub async fn store_records(
        &self,
        node: &NodeName,
        request: StoreRecordsRequest,
    ) -> Result<StoreRecordsResponse, Error> {
        let id = self.fence(node, request.id)?;
        self.reserve
            .require_room_for(prost::Message::encoded_len(&request))?;
        self.records
            .add(&Caller::Node(node.clone()), id, request.records)
            .await?;
        Ok(StoreRecordsResponse {})
    }

    pub async fn claim_place(
        &self,
        node: &NodeName,
        request: ClaimPlaceRequest,
    ) -> Result<ClaimPlaceResponse, Error> {
        let id = self.fence(node, request.id)?;
        let run = self.store.run(RunId(id.run)).await?;
        let number = if self.work.resumes(&run) {
            1
        } else {
            id.number
        };
        let first_attempt = AttemptId::new(id.run, number);
        self.places
            .claim_place_for(&run, first_attempt, request)
            .await
    }

    pub async fn get_publication(
        &self,
        node: &NodeName,
        request: GetPublicationRequest,
    ) -> Result<Publication, Error> {
        let id = self.fence(node, request.id)?;
        self.publications
            .publication_for(id)
            .await
            .map_err(final_refusal)
    }

    pub async fn claim_build(
        &self,
        node: &NodeName,
        request: ClaimBuildRequest,
    ) -> Result<BuildClaim, Error> {
        let id = self.fence(node, request.id)?;
        self.builds.claim((node.clone(), id), request).await
    }

    pub async fn record_build(
        &self,
        node: &NodeName,
        request: RecordBuildRequest,
    ) -> Result<RecordBuildResponse, Error> {
        let id = self.fence(node, request.id)?;
        let run = self.store.run(RunId(id.run)).await?;
        if !matches!(run.state.kind, RunKind::Build { .. }) && !run.job.publishes() {
            return Err(Error::failed_precondition("the attempt is not a build"));
        }
        match &request.published {
            Some(image) => self.pod_images.note_published(&run, image).await?,
            None => {
                self.builds
                    .note_build(&Caller::Node(node.clone()), &run.workspace, request)
                    .await?
            }
        }
        Ok(RecordBuildResponse {})
    }

    pub async fn call_mlflow(
        &self,
        node: &NodeName,
        request: MlflowCall,
    ) -> Result<MlflowReply, Error> {
        let id = AttemptId {
            rank: 0,
            ..self.fence(node, request.id)?
        };
        let run = self.store.run(RunId(id.run)).await?;
        let uploaded: Vec<_> = request.file.iter().map(|file| file.hash.clone()).collect();
        self.blob_grants
            .grant_files(&Caller::Node(node.clone()), &run.workspace, &uploaded)
            .await?;
        if request.path == LEASE_ROUTE {
            return self
                .mini_batches
                .answer_lease(&run, id, &request.body)
                .await;
        }
        self.provenance
            .note_registry_use(&run, id, &request.path)
            .await?;
        self.tracking.answer_job(run, request).await
    }

    pub async fn save_home(
        &self,
        node: &NodeName,
        request: SaveHomeRequest,
    ) -> Result<SaveHomeResponse, Error> {
        let id = self.fence(node, request.id)?;
        let run = self.store.run(RunId(id.run)).await?;
        let manifest = request.manifest;
        self.blob_grants
            .grant_folders(
                &Caller::Node(node.clone()),
                &run.workspace,
                vec![manifest.clone()],
            )
            .await?;
        self.instance_runs.save_home(run, manifest).await?;
        Ok(SaveHomeResponse {})
    }

    fn fence(&self, node: &NodeName, id: Option<AttemptId>) -> Result<AttemptId, Error> {
        id.filter(|id| self.agents.holds(node, *id))
            .ok_or_else(|| Error::failed_precondition("the attempt is not this node's"))
    }
}
