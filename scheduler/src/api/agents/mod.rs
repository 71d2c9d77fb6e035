//! The `Agents` service.

pub(super) mod builds;
pub(super) mod records;
pub(super) mod resuming;
pub(super) mod session;

use runyard_planner::{RunId, RunKind};
use runyard_proto::{agents_server::Agents, *};
use tonic::{Request, Response, Status, Streaming};

use self::session::machine_for_planner;
use super::{Reply, Stream, with_target};
use crate::{
    auth,
    engine::Joiner,
    error::{OrUnavailable, invalid, may_pass, with_hint},
    leader::{Leader, family::OBSERVES},
    store::{LogKey, Note},
};

const SHORTEST_CREDENTIAL: usize = 32;

/// An agent repeats a call that fails with FAILED_PRECONDITION, and shows no hint.
fn final_refusal(status: Status) -> Status {
    if may_pass(&status) { status } else { invalid(with_hint(&status)) }
}

fn hash_of(credential: &str) -> Result<String, Status> {
    let is_long = credential.trim().len() >= SHORTEST_CREDENTIAL;
    is_long
        .then(|| auth::hash_token(credential))
        .ok_or_else(|| invalid(format!("a credential has at least {SHORTEST_CREDENTIAL} characters")))
}

#[tonic::async_trait]
impl Agents for Leader {
    type SessionStream = Stream<DesiredSet>;
    type OfferTunnelStream = Stream<TunnelFrame>;

    async fn join(&self, request: Request<JoinRequest>) -> Reply<JoinResponse> {
        let compute = auth::joining(&request)?;
        let JoinRequest { credential, name, machine } = request.into_inner();
        runyard_spec::names::node(&name).map_err(invalid)?;
        let machine = machine_for_planner(&machine.unwrap_or_default());
        let node = self.engine.join(Joiner { compute, name, machine, credential_hash: hash_of(&credential)? }).await?;
        tracing::info!(%node, "a machine has joined");
        Ok(with_target(JoinResponse { node: node.to_string() }, node.to_string()))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Reply<RenewResponse> {
        let (leader, node, hash) = (self.clone(), auth::node(&request)?, hash_of(&request.get_ref().credential)?);
        // On a task of its own, so that the old token is forgotten although the caller hangs up.
        let replace = async move {
            let replaced = leader.store.replace_credentials(&node, &hash).await;
            leader.gate.forget_node(&node);
            replaced
        };
        tokio::spawn(replace).await.or_unavailable()?.or_unavailable()?;
        Ok(Response::new(RenewResponse {}))
    }

    async fn session(&self, request: Request<Streaming<AgentMessage>>) -> Reply<Self::SessionStream> {
        Ok(Response::new(self.converse(auth::node(&request)?, request.into_inner())))
    }

    async fn offer_tunnel(&self, request: Request<Streaming<TunnelFrame>>) -> Reply<Self::OfferTunnelStream> {
        let answer = self.berths.park(&auth::node(&request)?, request.into_inner());
        Ok(Response::new(Box::pin(futures::StreamExt::map(answer, Ok))))
    }

    async fn save_home(&self, request: Request<SaveHomeRequest>) -> Reply<SaveHomeResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let manifest = request.get_ref().manifest.clone();
        self.bring_folders(&auth::caller(&request)?, &run.workspace, vec![manifest.clone()]).await?;
        self.keep_home(run, manifest).await?;
        Ok(Response::new(SaveHomeResponse {}))
    }

    async fn get_work(&self, request: Request<GetWorkRequest>) -> Reply<Work> {
        let id = self.fence(&request, request.get_ref().id)?;
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let tags = super::mlflow::tags_of(&run, &Default::default());
        let command = run.job.command().filter(|it| matches!(run.state.kind, RunKind::Command(_)) && !it.publishes);
        let mut command =
            command.map(runyard_spec::command::render).transpose().map_err(|error| invalid(error.to_string()))?;
        if let Some(command) = &mut command {
            for port in command.inputs.iter_mut().chain(&mut command.outputs) {
                self.add_credentials(&run.workspace, port).await?;
            }
            let root =
                run.job.properties.get(runyard_mlflow::ROOT_TAG).map(|root| ("AZUREML_ROOT_RUN_ID", root.clone()));
            for (name, text) in root.into_iter().chain([("AZUREML_ARM_WORKSPACE_NAME", run.workspace.clone())]) {
                let value = Template { pieces: vec![Piece { piece: Some(piece::Piece::Text(text)) }] };
                command.variables.entry(name.into()).or_insert(value);
            }
        }
        let granted = async {
            let needed = match run.job.command().filter(|_| command.is_some()) {
                Some(job) => runyard_spec::command::secrets_of(job),
                None => run.job.environment().map(|spec| spec.secrets.clone()).unwrap_or_default(),
            };
            let mut secrets = self.secret_values(&run.workspace, &run.owner, needed).await?;
            secrets.extend(self.service_secrets(&run).await?);
            Ok((secrets, self.setting_for(&run, auth::node(&request)?).await?))
        };
        let ((secrets, setting), refusal) = match granted.await {
            Ok(granted) => (granted, String::new()),
            Err(status) if may_pass(&status) => return Err(status),
            Err(status) => {
                // An agent that does not know of refusals must have nothing to run.
                command = command.map(|_| Command::default());
                (Default::default(), format!("It could not be started: {}.", with_hint(&status)))
            }
        };
        let (attempt, resumes) = (AttemptId::new(id.run, id.number), self.resumes(&run));
        let (resumed, resumed_order) =
            if resumes && id.number > 1 { self.resume(&run.workspace, id).await? } else { Default::default() };
        let observes = run.job.properties.contains_key(OBSERVES) && command.is_some();
        if observes && let Some(setting) = &setting {
            let compute = self.compute_spec(run.state.compute.as_str()).await?;
            self.record_observations(attempt, self.observe(&compute, setting, &secrets)?).await?;
        }
        let of_user = run.job.command().filter(|job| job.keeper.is_none());
        let framework = command.as_ref().map(|command| command.layout().framework());
        let needs_key = matches!(framework, Some(Framework::Mpi | Framework::Spark));
        let pod_image = if self.is_kubernetes(&run.state.compute) { self.pinned_image(attempt).await? } else { None };
        Ok(Response::new(Work {
            pod_image,
            observes,
            keep_workdir: of_user.map_or(0, |job| job.keep_workdir.unwrap_or(self.config.keep_workdir)),
            publishes: run.job.publishes(),
            save_seconds: if resumes { self.config.save_outputs_seconds } else { 0 },
            resumed,
            resumed_order,
            idle_gpu_warning_seconds: self.config.idle_gpu_warning_seconds,
            launch_key: if needs_key { self.launch_key(attempt).await? } else { String::new() },
            home: self.home_of(&run),
            secrets,
            setting,
            refusal,
            run_name: run.state.name.to_string(),
            environment: run.job.environment().cloned(),
            // Of a sweep's many trials, only one's are ever read.
            caches_outputs: run.state.child_of.is_some()
                && run.job.command().is_some_and(|it| it.search_space.is_empty()),
            experiment_name: run.job.experiment_name,
            command,
            image_mirrors: self.config.images.clone(),
            channel_mirrors: self.config.channels.clone(),
            grace_seconds: self.config.cancel_grace_seconds,
            sample_milliseconds: self.config.sample_seconds.saturating_mul(1000),
            display_name: run.job.display_name,
            tags,
            max_log_bytes: self.config.max_log_size,
            registry: self.config.registry.clone().unwrap_or_default(),
        }))
    }

    async fn append_log(&self, request: Request<AppendLogRequest>) -> Reply<AppendLogResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let request = request.into_inner();
        self.reserve.require_room_for(request.data.len())?;
        self.metrics.log_bytes.inc_by(request.data.len() as u64);
        let key = LogKey::new(RunId(id.run), id.number, request.rank, request.stream());
        Ok(Response::new(self.logs.append(key, request.offset, &request.data, request.flush).await.or_unavailable()?))
    }

    async fn store_records(&self, request: Request<StoreRecordsRequest>) -> Reply<StoreRecordsResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        self.reserve.require_room_for(prost::Message::encoded_len(request.get_ref()))?;
        self.keep_records(&auth::caller(&request)?, id, request.into_inner().records).await?;
        Ok(Response::new(StoreRecordsResponse {}))
    }

    async fn claim_place(&self, request: Request<ClaimPlaceRequest>) -> Reply<ClaimPlaceResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let first_attempt = AttemptId::new(id.run, if self.resumes(&run) { 1 } else { id.number });
        Ok(Response::new(self.claim_place_for(&run, first_attempt, request.into_inner()).await?))
    }

    async fn get_publication(&self, request: Request<GetPublicationRequest>) -> Reply<Publication> {
        let id = self.fence(&request, request.get_ref().id)?;
        Ok(Response::new(self.publication_for(id).await.map_err(final_refusal)?))
    }

    async fn claim_build(&self, request: Request<ClaimBuildRequest>) -> Reply<BuildClaim> {
        let claimant = (auth::node(&request)?, self.fence(&request, request.get_ref().id)?);
        Ok(Response::new(self.claim(claimant, request.into_inner()).await?))
    }

    async fn record_build(&self, request: Request<RecordBuildRequest>) -> Reply<RecordBuildResponse> {
        let id = self.fence(&request, request.get_ref().id)?;
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        if !matches!(run.state.kind, RunKind::Build { .. }) && !run.job.publishes() {
            return Err(Status::failed_precondition("the attempt is not a build"));
        }
        match &request.get_ref().published {
            Some(image) => self.note_published(&run, image).await?,
            None => self.note_build(&auth::caller(&request)?, &run.workspace, request.into_inner()).await?,
        }
        Ok(Response::new(RecordBuildResponse {}))
    }

    async fn call_mlflow(&self, request: Request<MlflowCall>) -> Reply<MlflowReply> {
        let id = AttemptId { rank: 0, ..self.fence(&request, request.get_ref().id)? };
        let run = self.store.run(RunId(id.run)).await.or_unavailable()?;
        let uploaded: Vec<_> = request.get_ref().file.iter().map(|file| file.hash.clone()).collect();
        self.bring_files(&auth::caller(&request)?, &run.workspace, &uploaded).await?;
        let call = request.into_inner();
        if call.path == crate::leader::family::LEASE_ROUTE {
            return Ok(Response::new(self.lease_mini_batch(&run, id, &call.body).await?));
        }
        self.note_registry_use(&run, id, &call.path).await?;
        Ok(Response::new(self.answer_job(run, call).await?))
    }
}

impl Leader {
    async fn launch_key(&self, id: AttemptId) -> Result<String, Status> {
        let proposed = auth::new_secret().into_bytes();
        self.store.put_notes(id, vec![(Note::LaunchKey, String::new(), proposed)]).await.or_unavailable()?;
        let first = self.store.note(id, Note::LaunchKey, "").await.or_unavailable()?;
        String::from_utf8(first.unwrap_or_default()).or_unavailable()
    }

    fn fence<T>(&self, request: &Request<T>, id: Option<AttemptId>) -> Result<AttemptId, Status> {
        let node = auth::node(request)?;
        id.filter(|id| self.fleet.holds(&node, *id))
            .ok_or_else(|| Status::failed_precondition("the attempt is not this node's"))
    }
}
