//! The `Endpoints` service.

use std::{sync::Arc, time::Duration};

use axum::http::{HeaderMap, HeaderValue, Method, header};
use runyard_proto::*;
use runyard_spec::check;
use runyard_store::{DeploymentRecord, EndpointRecord, Revision, Store, new_secret};
use tonic::{Request, Response};

use super::{Reply, with_target};
use crate::{
    api::{
        grpc::caller,
        http::inference::{Call, DEPLOYMENT_HEADER, Gateway},
    },
    auth::users::Principal,
    config::Config,
    error::{Error, OrUnavailable},
    services::{
        SettingsLock,
        endpoints::{
            EndpointHandle, Endpoints, keys::EndpointKeys, revision::Revisions, unknown_deployment,
        },
        runs::view::RunViews,
        workspaces::Workspaces,
    },
};

const MAX_DEPLOYMENTS: usize = 50;
const MAX_DEFINITION_BYTES: usize = 64 << 10;
/// For replicas to end, beyond their grace period.
const END_TIMEOUT: Duration = Duration::from_secs(120);

fn require_small(definition: &impl prost::Message) -> Result<(), Error> {
    if definition.encoded_len() > MAX_DEFINITION_BYTES {
        return Err(Error::invalid(format!(
            "the definition is larger than {}",
            text::bytes(MAX_DEFINITION_BYTES as u64)
        )));
    }
    Ok(())
}

#[derive(Clone)]
pub(crate) struct EndpointsApi {
    pub config: Arc<Config>,
    pub store: Store,
    pub settings_lock: Arc<SettingsLock>,
    pub workspaces: Arc<Workspaces>,
    pub run_views: Arc<RunViews>,
    pub endpoints: Arc<Endpoints>,
    pub endpoint_keys: Arc<EndpointKeys>,
    pub revisions: Arc<Revisions>,
    pub gateway: Arc<Gateway>,
}

#[tonic::async_trait]
impl endpoints_server::Endpoints for EndpointsApi {
    async fn put_endpoint(&self, request: Request<PutEndpointRequest>) -> Reply<Endpoint> {
        let principal = caller::user(&request)?;
        let PutEndpointRequest {
            workspace,
            endpoint,
        } = request.into_inner();
        let endpoint = Endpoint {
            deployments: Vec::new(),
            scoring_path: String::new(),
            ..endpoint.unwrap_or_default()
        };
        check::endpoint(&endpoint).map_err(Error::invalid)?;
        require_small(&endpoint)?;

        let workspace = self.workspaces.resolve(&workspace).await?;
        let _guard = self.settings_lock.lock().await;
        if self.endpoints.find(&workspace, &endpoint.name).is_some() {
            let handle = self
                .own_endpoint(&principal, &workspace, &endpoint.name)
                .await?;
            self.endpoints
                .change(&handle, |record| update(record, endpoint))
                .await?;
            return Ok(Response::new(handle.view()));
        }

        let is_batch = endpoint.is_batch;
        let first = Endpoint {
            name: endpoint.name.clone(),
            is_batch,
            owner: principal.name.clone(),
            created_at: unix_millis(),
            ..Endpoint::default()
        };
        let mut record = EndpointRecord {
            endpoint: first,
            has_private_keys: true,
            ..EndpointRecord::default()
        };
        update(&mut record, endpoint)?;
        if !is_batch {
            self.endpoint_keys
                .set_keys(&workspace, &mut record, [new_secret(), new_secret()])
                .await?;
        }
        self.store
            .put_endpoint(&workspace, &record)
            .await
            .or_unavailable()?;
        Ok(Response::new(self.endpoints.add(&workspace, record).view()))
    }

    async fn get_endpoint(&self, request: Request<EndpointName>) -> Reply<Endpoint> {
        let EndpointName { workspace, name } = request.into_inner();
        Ok(Response::new(
            self.endpoints.get(&workspace, &name).await?.view(),
        ))
    }

    async fn list_endpoints(
        &self,
        request: Request<ListEndpointsRequest>,
    ) -> Reply<ListEndpointsResponse> {
        let workspace = self
            .workspaces
            .resolve(&request.get_ref().workspace)
            .await?;
        let all: Vec<_> = lock(&self.endpoints.all)
            .values()
            .filter(|handle| handle.workspace == workspace)
            .cloned()
            .collect();
        let mut endpoints: Vec<_> = all.iter().map(|handle| handle.view()).collect();
        for deployment in endpoints
            .iter_mut()
            .flat_map(|endpoint| &mut endpoint.deployments)
        {
            let Deployment {
                name,
                state,
                requests,
                ..
            } = std::mem::take(deployment);
            let requests = requests.map(|counts| RequestCounts {
                minutes: Vec::new(),
                ..counts
            });
            *deployment = Deployment {
                name,
                state,
                requests,
                ..Deployment::default()
            };
        }
        Ok(Response::new(ListEndpointsResponse { endpoints }))
    }

    async fn delete_endpoint(
        &self,
        request: Request<EndpointName>,
    ) -> Reply<DeleteEndpointResponse> {
        let principal = caller::user(&request)?;
        let EndpointName { workspace, name } = request.into_inner();
        let handle = self.own_endpoint(&principal, &workspace, &name).await?;
        self.remove_deployments(&handle, None).await?;
        let _settings_guard = self.settings_lock.lock().await;
        let _endpoints_guard = self.endpoints.lock.lock().await;
        if !handle.now().deployments.is_empty() {
            return Err(
                Error::aborted(format!("{name} has just been given a deployment"))
                    .with_hint("delete it again")
                    .into(),
            );
        }
        self.store
            .delete_endpoint(&handle.workspace, &name)
            .await
            .or_unavailable()?;
        lock(&self.endpoints.all).remove(&(handle.workspace.clone(), name));
        Ok(Response::new(DeleteEndpointResponse {}))
    }

    async fn put_deployment(&self, request: Request<PutDeploymentRequest>) -> Reply<Deployment> {
        let principal = caller::user(&request)?;
        let request = request.into_inner();
        let given = Deployment {
            replicas: Vec::new(),
            requests: None,
            ..request.deployment.unwrap_or_default()
        };
        check::deployment(&given).map_err(Error::invalid)?;
        require_small(&given)?;

        let handle = self
            .own_endpoint(&principal, &request.workspace, &given.endpoint)
            .await?;
        let name = given.name.clone();
        let endpoint = handle.now().endpoint.clone();
        require_kind(&endpoint, given.online().is_none())?;
        let mut given = Deployment {
            owner: principal.name.clone(),
            created_at: unix_millis(),
            ..given
        };
        if let Some(deployment::Kind::Batch(settings)) = &mut given.kind {
            settings.error_threshold.get_or_insert(0);
        }

        let (wanted, _held) = self
            .revisions
            .revision_of(&handle.workspace, &endpoint, given)
            .await?;
        let put =
            |record: &mut EndpointRecord| put_revision(record, &name, wanted, request.takes_over);
        let record = self.endpoints.change(&handle, put).await?;
        Ok(Response::new(handle.view_deployment(&name, &record)))
    }

    async fn delete_deployment(
        &self,
        request: Request<DeploymentName>,
    ) -> Reply<DeleteDeploymentResponse> {
        let principal = caller::user(&request)?;
        let DeploymentName {
            workspace,
            endpoint,
            name,
        } = request.into_inner();
        let handle = self.own_endpoint(&principal, &workspace, &endpoint).await?;
        self.remove_deployments(&handle, Some(&name)).await?;
        Ok(Response::new(DeleteDeploymentResponse {}))
    }

    async fn get_credentials(&self, request: Request<EndpointName>) -> Reply<Credentials> {
        let principal = caller::user(&request)?;
        let EndpointName { workspace, name } = request.into_inner();
        let handle = self.endpoints.get(&workspace, &name).await?;
        Ok(Response::new(
            self.endpoint_keys
                .credentials_of(&handle, &principal)
                .await?,
        ))
    }

    async fn regenerate_key(&self, request: Request<RegenerateKeyRequest>) -> Reply<Credentials> {
        let principal = caller::user(&request)?;
        let RegenerateKeyRequest {
            workspace,
            name,
            secondary,
        } = request.into_inner();
        let handle = self.own_endpoint(&principal, &workspace, &name).await?;
        self.endpoint_keys
            .regenerate_keys(&handle, secondary.into())
            .await?;
        Ok(Response::new(
            self.endpoint_keys
                .credentials_of(&handle, &principal)
                .await?,
        ))
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Reply<ScoreResponse> {
        let caller = caller::user(&request)?.name.clone();
        let ScoreRequest {
            workspace,
            name,
            deployment,
            body,
        } = request.into_inner();
        let handle = self.endpoints.get(&workspace, &name).await?;
        require_kind(&handle.now().endpoint, false)?;
        let mut headers = HeaderMap::from_iter([(
            header::CONTENT_TYPE,
            HeaderValue::from_static("application/json"),
        )]);
        if !deployment.is_empty() {
            let name = deployment
                .parse()
                .map_err(|_| unknown_deployment(&handle.now(), &deployment))?;
            headers.insert(DEPLOYMENT_HEADER, name);
        }
        let call = Call {
            method: Method::POST,
            path: "/score".into(),
            query: None,
            headers,
            body,
            caller,
            _permit: None,
        };
        let (head, body) = self.gateway.answer(&handle, call).await.into_parts();
        let lost = |_| {
            Error::aborted("the answer broke off, or is too large")
                .with_hint("call its `scoring_uri` instead")
        };
        let body = axum::body::to_bytes(body, MAX_MESSAGE_BYTES - 1024)
            .await
            .map_err(lost)?;
        Ok(Response::new(ScoreResponse {
            status: head.status.as_u16().into(),
            body,
        }))
    }

    async fn invoke_batch(&self, request: Request<InvokeBatchRequest>) -> Reply<Run> {
        let owner = caller::user(&request)?.name.clone();
        let request = request.into_inner();
        let handle = self
            .endpoints
            .get(&request.workspace, &request.name)
            .await?;
        require_kind(&handle.now().endpoint, true)?;
        let id = self
            .revisions
            .invoke((handle.workspace.clone(), owner), &handle.now(), request)
            .await?
            .id;
        let mut stored = self.store.run(id).await.or_unavailable()?;
        let run = self.run_views.view_run(&mut stored).await?;
        let target = format!("{} {}", handle.now().endpoint.name, run.name);
        Ok(with_target(run, target))
    }
}

impl EndpointsApi {
    async fn own_endpoint(
        &self,
        principal: &Principal,
        workspace: &str,
        name: &str,
    ) -> Result<Arc<EndpointHandle>, Error> {
        let handle = self.endpoints.get(workspace, name).await?;
        principal.require_own(
            &handle.workspace,
            &handle.now().endpoint.owner,
            &format!("the endpoint {name}"),
        )?;
        Ok(handle)
    }

    /// Removes the deployment named by `only`, or else all of them, and waits until they are gone.
    async fn remove_deployments(
        &self,
        handle: &Arc<EndpointHandle>,
        only: Option<&str>,
    ) -> Result<(), Error> {
        let is_removed = |name: &String| only.is_none_or(|only| only == name);
        let mark = |record: &mut EndpointRecord| {
            if let Some(name) = only {
                require_unused(record, name)?;
            }
            let EndpointRecord {
                endpoint,
                deployments,
                ..
            } = record;
            endpoint.traffic.retain(|name, _| !is_removed(name));
            endpoint.mirror_traffic.retain(|name, _| !is_removed(name));
            if is_removed(&endpoint.default_deployment) {
                endpoint.default_deployment.clear();
            }
            deployments.retain(|name, _| !(endpoint.is_batch && is_removed(name)));
            for (name, deployment) in deployments {
                if is_removed(name) {
                    deployment.is_deleting = true;
                }
            }
            Ok(())
        };
        self.endpoints.change(handle, mark).await?;

        let mut records = handle.record.subscribe();
        let grace = Duration::from_secs(self.config.cancel_grace_seconds.into());
        let gone = records.wait_for(|record| {
            !record
                .deployments
                .iter()
                .any(|(name, deployment)| is_removed(name) && deployment.is_deleting)
        });
        if tokio::time::timeout(grace + END_TIMEOUT, gone)
            .await
            .is_err()
        {
            return Err(Error::aborted("not every replica has ended yet")
                .with_hint("they go on ending; delete it again later"));
        }
        Ok(())
    }
}

/// Makes `wanted` the deployment's revision. Until it has proven itself, the last proven revision stays as the fallback.
fn put_revision(
    record: &mut EndpointRecord,
    name: &str,
    mut wanted: Revision,
    takes_over: bool,
) -> Result<DeploymentRecord, Error> {
    if record.deployments.len() >= MAX_DEPLOYMENTS && !record.deployments.contains_key(name) {
        return Err(Error::invalid(format!(
            "an endpoint has at most {MAX_DEPLOYMENTS} deployments; delete one"
        )));
    }
    let old = record.deployments.remove(name).unwrap_or_default();
    if old.is_deleting {
        return Err(
            Error::failed_precondition(format!("{name} is being deleted"))
                .with_hint("wait until it is gone"),
        );
    }

    let is_same = old.wanted.job == wanted.job
        && old.wanted.deployment.owner == wanted.deployment.owner
        && old.failure.is_empty();
    if old.wanted.number > 0 {
        wanted.deployment.created_at = old.wanted.deployment.created_at;
    }
    wanted.number = old.wanted.number + u64::from(!is_same);

    let is_proven = record.endpoint.is_batch || (is_same && old.is_proven);
    let takes_over = takes_over || (old.takes_over && is_same);
    let fallback = if is_proven {
        None
    } else if old.is_proven {
        Some(old.wanted)
    } else {
        old.fallback
    };
    if takes_over && is_proven {
        record.give_all_to(name);
    }

    let new = DeploymentRecord {
        wanted,
        fallback,
        is_proven,
        failure: String::new(),
        takes_over: takes_over && !is_proven,
        ..old
    };
    record.deployments.insert(name.into(), new.clone());
    Ok(new)
}

fn require_kind(endpoint: &Endpoint, is_batch: bool) -> Result<(), Error> {
    if endpoint.is_batch == is_batch {
        return Ok(());
    }
    let name = &endpoint.name;
    let noun = endpoint.noun();
    Err(
        Error::failed_precondition(format!("{name} is another kind of endpoint"))
            .with_hint(format!("see `runyard {noun} show -n {name}`")),
    )
}

fn require_unused(record: &EndpointRecord, name: &str) -> Result<(), Error> {
    if !record.deployments.contains_key(name) {
        return Err(unknown_deployment(record, name));
    }
    let Some(share) = record.endpoint.traffic.get(name) else {
        return Ok(());
    };
    let hint = format!(
        "move it first, with `runyard online-endpoint update -n {} --traffic`",
        record.endpoint.name
    );
    Err(Error::failed_precondition(format!("{name} has {share}% of the traffic")).with_hint(hint))
}

/// Applies a new definition. Traffic and the default deployment stay if it leaves them out. Shares of 0 are dropped.
fn update(record: &mut EndpointRecord, mut new: Endpoint) -> Result<(), Error> {
    let old = &record.endpoint;
    require_kind(old, new.is_batch)?;
    for (shares, before) in [
        (&mut new.traffic, &old.traffic),
        (&mut new.mirror_traffic, &old.mirror_traffic),
    ] {
        if shares.is_empty() {
            shares.clone_from(before);
        }
        shares.retain(|_, share| *share > 0);
        for name in shares.keys().filter(|name| !before.contains_key(*name)) {
            let deployment = record
                .deployments
                .get(name)
                .ok_or_else(|| unknown_deployment(record, name))?;
            if deployment.is_deleting || !(deployment.is_proven || deployment.fallback.is_some()) {
                let hint = format!(
                    "see `runyard online-deployment show -e {} -n {name}`",
                    old.name
                );
                return Err(
                    Error::failed_precondition(format!("{name} is not ready for traffic"))
                        .with_hint(hint),
                );
            }
        }
    }
    if new.default_deployment.is_empty() {
        new.default_deployment.clone_from(&old.default_deployment);
    } else if !record.deployments.contains_key(&new.default_deployment) {
        return Err(unknown_deployment(record, &new.default_deployment));
    }
    check::endpoint(&new).map_err(Error::invalid)?;
    record.endpoint = Endpoint {
        owner: old.owner.clone(),
        created_at: old.created_at,
        ..new
    };
    Ok(())
}
