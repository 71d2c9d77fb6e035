//! The `Agents` service.

pub(crate) mod session;

use std::sync::Arc;

use runyard_planner::{RunId, RunKind};
use runyard_proto::{agents_server::Agents, *};
use runyard_store::{LogKey, Store, disk_reserve::DiskReserve, logs::Logs};
use tonic::{Request, Response, Streaming};

use self::session::{Sessions, machine_for_planner};
use crate::{
    api::grpc::{Reply, Stream, caller, with_target},
    auth::{self, authenticator::Authenticator},
    cluster::{
        agents::AgentRegistry,
        planner_handle::{JoiningMachine, PlannerHandle},
        tunnels::TunnelPool,
    },
    error::{Error, OrUnavailable},
    metrics::Metrics,
    services::{
        attempts::{
            builds::Builds,
            records::{AttemptRecords, final_refusal},
            work::WorkOrders,
        },
        blob_grants::BlobGrants,
        instances::own_run::InstanceRuns,
        mini_batches::{LEASE_ROUTE, MiniBatches},
        pods::images::PodImages,
        runs::{places::OutputPlaces, provenance::Provenance, publications::Publications},
        tracking::Tracking,
    },
};

const MIN_CREDENTIAL: usize = 32;

fn hash_of(credential: &str) -> Result<String, Error> {
    if credential.trim().len() < MIN_CREDENTIAL {
        return Err(Error::invalid(format!(
            "a credential has at least {MIN_CREDENTIAL} characters"
        )));
    }
    Ok(auth::hash_token(credential))
}

#[derive(Clone)]
pub(crate) struct AgentsApi {
    pub metrics: Arc<Metrics>,
    pub reserve: Arc<DiskReserve>,
    pub store: Store,
    pub logs: Arc<Logs>,
    pub planner: PlannerHandle,
    pub agents: Arc<AgentRegistry>,
    pub tunnel_pool: Arc<TunnelPool>,
    pub authenticator: Arc<Authenticator>,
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
    pub sessions: Arc<Sessions>,
}

#[tonic::async_trait]
impl Agents for AgentsApi {
    type SessionStream = Stream<DesiredSet>;
    type OfferTunnelStream = Stream<TunnelFrame>;

    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let compute = caller::joining(&request)?;
        let JoinRequest {
            credential,
            name,
            machine,
        } = request.into_inner();
        runyard_spec::names::node(&name).map_err(Error::invalid)?;
        let machine = machine_for_planner(&machine.unwrap_or_default());
        let joining = JoiningMachine {
            compute,
            name,
            machine,
            credential_hash: hash_of(&credential)?,
        };
        let node = self.planner.join(joining).await?;
        tracing::info!(%node, "a machine has joined");
        Ok(with_target(
            JoinResponse {
                node: node.to_string(),
            },
            node.to_string(),
        ))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Reply<RenewResponse> {
        let api = self.clone();
        let node = caller::node(&request)?;
        let hash = hash_of(&request.get_ref().credential)?;
        // On a task of its own, so that the old token is forgotten although the caller hangs up.
        let replace = async move {
            let replaced = api.store.replace_credentials(&node, &hash).await;
            api.authenticator.forget_node(&node);
            replaced
        };
        tokio::spawn(replace)
            .await
            .or_unavailable()?
            .or_unavailable()?;
        Ok(Response::new(RenewResponse {}))
    }

    async fn session(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Reply<Self::SessionStream> {
        Ok(Response::new(self.sessions.run_session(
            caller::node(&request)?,
            request.into_inner(),
        )))
    }

    async fn offer_tunnel(
        &self,
        request: Request<Streaming<TunnelFrame>>,
    ) -> Reply<Self::OfferTunnelStream> {
        let answer = self
            .tunnel_pool
            .register(&caller::node(&request)?, request.into_inner());
        Ok(Response::new(Box::pin(futures::StreamExt::map(answer, Ok))))
    }

    async fn save_home(&self, request: Request<SaveHomeRequest>) -> Reply<SaveHomeResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let manifest = request.get_ref().manifest.clone();
        self.blob_grants
            .grant_folders(
                &caller::of(&request)?,
                &run.workspace,
                vec![manifest.clone()],
            )
            .await?;
        self.instance_runs.save_home(run, manifest).await?;
        Ok(Response::new(SaveHomeResponse {}))
    }

    async fn get_work(&self, request: Request<GetWorkRequest>) -> Reply<Work> {
        let id = self.fence(&request, request.get_ref().id)?;
        Ok(Response::new(
            self.work.describe(&caller::node(&request)?, id).await?,
        ))
    }

    async fn append_log(&self, request: Request<AppendLogRequest>) -> Reply<AppendLogResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let request = request.into_inner();
        self.reserve
            .require_room_for(request.data.len())
            .or_unavailable()?;
        self.metrics.log_bytes.inc_by(request.data.len() as u64);
        let key = LogKey::new(RunId(id.run), id.number, request.rank, request.stream());
        let appended = self
            .logs
            .append(key, request.offset, &request.data, request.flush)
            .await
            .or_unavailable()?;
        Ok(Response::new(appended))
    }

    async fn store_records(
        &self,
        request: Request<StoreRecordsRequest>,
    ) -> Reply<StoreRecordsResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        self.reserve
            .require_room_for(prost::Message::encoded_len(request.get_ref()))
            .or_unavailable()?;
        self.records
            .add(&caller::of(&request)?, id, request.into_inner().records)
            .await?;
        Ok(Response::new(StoreRecordsResponse {}))
    }

    async fn claim_place(&self, request: Request<ClaimPlaceRequest>) -> Reply<ClaimPlaceResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let number = if self.work.resumes(&run) {
            1
        } else {
            id.number
        };
        let first_attempt = AttemptId::new(id.run, number);
        Ok(Response::new(
            self.places
                .claim_place_for(&run, first_attempt, request.into_inner())
                .await?,
        ))
    }

    async fn get_publication(&self, request: Request<GetPublicationRequest>) -> Reply<Publication> {
        let id = self.fence(&request, request.get_ref().id)?;
        Ok(Response::new(
            self.publications
                .publication_for(id)
                .await
                .map_err(final_refusal)?,
        ))
    }

    async fn claim_build(&self, request: Request<ClaimBuildRequest>) -> Reply<BuildClaim> {
        let claimant = (
            caller::node(&request)?,
            self.fence(&request, request.get_ref().id)?,
        );
        Ok(Response::new(
            self.builds.claim(claimant, request.into_inner()).await?,
        ))
    }

    async fn record_build(
        &self,
        request: Request<RecordBuildRequest>,
    ) -> Reply<RecordBuildResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        if !matches!(run.state.kind, RunKind::Build { .. }) && !run.job.publishes() {
            return Err(Error::failed_precondition("the attempt is not a build").into());
        }
        match &request.get_ref().published {
            Some(image) => self.pod_images.note_published(&run, image).await?,
            None => {
                self.builds
                    .note_build(&caller::of(&request)?, &run.workspace, request.into_inner())
                    .await?
            }
        }
        Ok(Response::new(RecordBuildResponse {}))
    }

    async fn call_mlflow(&self, request: Request<MlflowCall>) -> Reply<MlflowReply> {
        let id = AttemptId {
            rank: 0,
            ..self.fence(&request, request.get_ref().id)?
        };
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let uploaded: Vec<_> = request
            .get_ref()
            .file
            .iter()
            .map(|file| file.hash.clone())
            .collect();
        self.blob_grants
            .grant_files(&caller::of(&request)?, &run.workspace, &uploaded)
            .await?;
        let call = request.into_inner();
        if call.path == LEASE_ROUTE {
            return Ok(Response::new(
                self.mini_batches.answer_lease(&run, id, &call.body).await?,
            ));
        }
        self.provenance
            .note_registry_use(&run, id, &call.path)
            .await?;
        Ok(Response::new(self.tracking.answer_job(run, call).await?))
    }
}

impl AgentsApi {
    fn fence<T>(&self, request: &Request<T>, id: Option<AttemptId>) -> Result<AttemptId, Error> {
        let node = caller::node(request)?;
        id.filter(|id| self.agents.holds(&node, *id))
            .ok_or_else(|| Error::failed_precondition("the attempt is not this node's"))
    }
}
