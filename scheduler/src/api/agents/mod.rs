//! The `Agents` service.

pub(super) mod builds;
pub(super) mod records;
pub(super) mod resuming;
pub(super) mod session;
mod work;

use runyard_planner::{RunId, RunKind};
use runyard_proto::{agents_server::Agents, *};
use tonic::{Request, Response, Streaming};

use self::session::machine_for_planner;
use super::{Reply, Stream, with_target};
use crate::{
    auth,
    error::{Error, OrUnavailable},
    leader::Leader,
    planner_task::JoiningMachine,
    store::LogKey,
};

const MIN_CREDENTIAL: usize = 32;

/// An agent repeats a call that fails with FAILED_PRECONDITION, and shows no hint.
fn final_refusal(error: Error) -> Error {
    if error.is_transient() {
        error
    } else {
        Error::invalid(error.message_and_hint())
    }
}

fn hash_of(credential: &str) -> Result<String, Error> {
    if credential.trim().len() < MIN_CREDENTIAL {
        return Err(Error::invalid(format!(
            "a credential has at least {MIN_CREDENTIAL} characters"
        )));
    }
    Ok(auth::hash_token(credential))
}

#[tonic::async_trait]
impl Agents for Leader {
    type SessionStream = Stream<DesiredSet>;
    type OfferTunnelStream = Stream<TunnelFrame>;

    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let compute = auth::joining(&request)?;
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
        let leader = self.clone();
        let node = auth::node(&request)?;
        let hash = hash_of(&request.get_ref().credential)?;
        // On a task of its own, so that the old token is forgotten although the caller hangs up.
        let replace = async move {
            let replaced = leader.store.replace_credentials(&node, &hash).await;
            leader.gate.forget_node(&node);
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
        Ok(Response::new(
            self.run_session(auth::node(&request)?, request.into_inner()),
        ))
    }

    async fn offer_tunnel(
        &self,
        request: Request<Streaming<TunnelFrame>>,
    ) -> Reply<Self::OfferTunnelStream> {
        let answer = self
            .tunnel_pool
            .register(&auth::node(&request)?, request.into_inner());
        Ok(Response::new(Box::pin(futures::StreamExt::map(answer, Ok))))
    }

    async fn save_home(&self, request: Request<SaveHomeRequest>) -> Reply<SaveHomeResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let manifest = request.get_ref().manifest.clone();
        self.bring_folders(
            &auth::caller(&request)?,
            &run.workspace,
            vec![manifest.clone()],
        )
        .await?;
        self.keep_home(run, manifest).await?;
        Ok(Response::new(SaveHomeResponse {}))
    }

    async fn get_work(&self, request: Request<GetWorkRequest>) -> Reply<Work> {
        let id = self.fence(&request, request.get_ref().id)?;
        Ok(Response::new(
            self.work_for(&auth::node(&request)?, id).await?,
        ))
    }

    async fn append_log(&self, request: Request<AppendLogRequest>) -> Reply<AppendLogResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let request = request.into_inner();
        self.reserve.require_room_for(request.data.len())?;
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
            .require_room_for(prost::Message::encoded_len(request.get_ref()))?;
        self.keep_records(&auth::caller(&request)?, id, request.into_inner().records)
            .await?;
        Ok(Response::new(StoreRecordsResponse {}))
    }

    async fn claim_place(&self, request: Request<ClaimPlaceRequest>) -> Reply<ClaimPlaceResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let number = if self.resumes(&run) { 1 } else { id.number };
        let first_attempt = AttemptId::new(id.run, number);
        Ok(Response::new(
            self.claim_place_for(&run, first_attempt, request.into_inner())
                .await?,
        ))
    }

    async fn get_publication(&self, request: Request<GetPublicationRequest>) -> Reply<Publication> {
        let id = self.fence(&request, request.get_ref().id)?;
        Ok(Response::new(
            self.publication_for(id).await.map_err(final_refusal)?,
        ))
    }

    async fn claim_build(&self, request: Request<ClaimBuildRequest>) -> Reply<BuildClaim> {
        let claimant = (
            auth::node(&request)?,
            self.fence(&request, request.get_ref().id)?,
        );
        Ok(Response::new(
            self.claim(claimant, request.into_inner()).await?,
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
            Some(image) => self.note_published(&run, image).await?,
            None => {
                self.note_build(
                    &auth::caller(&request)?,
                    &run.workspace,
                    request.into_inner(),
                )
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
        self.bring_files(&auth::caller(&request)?, &run.workspace, &uploaded)
            .await?;
        let call = request.into_inner();
        if call.path == crate::leader::parent_runs::LEASE_ROUTE {
            return Ok(Response::new(
                self.lease_mini_batch(&run, id, &call.body).await?,
            ));
        }
        self.note_registry_use(&run, id, &call.path).await?;
        Ok(Response::new(self.answer_job(run, call).await?))
    }
}

impl Leader {
    fn fence<T>(&self, request: &Request<T>, id: Option<AttemptId>) -> Result<AttemptId, Error> {
        let node = auth::node(request)?;
        id.filter(|id| self.agents.holds(&node, *id))
            .ok_or_else(|| Error::failed_precondition("the attempt is not this node's"))
    }
}
