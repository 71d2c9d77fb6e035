//! The `Endpoints` service.

use std::{sync::Arc, time::Duration};

use axum::http::{HeaderMap, HeaderValue, Method, header};
use runyard_proto::{endpoints_server::Endpoints, refusal::refuse, *};
use runyard_spec::check;
use tonic::{Code, Request, Response, Status};

use super::{Reply, with_target};
use crate::{
    auth::{self, Principal, new_secret},
    error::{OrUnavailable, invalid},
    leader::{
        Leader,
        endpoints::{
            EndpointHandle,
            gateway::{self, Call},
            unknown_deployment,
        },
    },
    store::{DeploymentRecord, EndpointRecord},
};

const MAX_DEPLOYMENTS: usize = 50;
const MAX_DEFINITION_BYTES: usize = 64 << 10;
/// For replicas to end, beyond their grace period.
const END_TIMEOUT: Duration = Duration::from_secs(120);

fn require_small(definition: &impl prost::Message) -> Result<(), Status> {
    let too_large = || {
        invalid(format!(
            "the definition is larger than {}",
            text::bytes(MAX_DEFINITION_BYTES as u64)
        ))
    };
    (definition.encoded_len() <= MAX_DEFINITION_BYTES)
        .then_some(())
        .ok_or_else(too_large)
}

#[tonic::async_trait]
impl Endpoints for Leader {
    async fn put_endpoint(&self, request: Request<PutEndpointRequest>) -> Reply<Endpoint> {
        let (
            principal,
            PutEndpointRequest {
                workspace,
                endpoint,
            },
        ) = (auth::user(&request)?, request.into_inner());
        let endpoint = Endpoint {
            deployments: Vec::new(),
            scoring_path: String::new(),
            ..endpoint.unwrap_or_default()
        };
        check::endpoint(&endpoint)
            .map_err(invalid)
            .and(require_small(&endpoint))?;
        let (workspace, _turn) = (
            self.workspace(&workspace).await?,
            self.settings_lock.lock().await,
        );
        if self.endpoints.find(&workspace, &endpoint.name).is_some() {
            let kept = self
                .own_endpoint(&principal, &workspace, &endpoint.name)
                .await?;
            self.change_endpoint(&kept, |record| update(record, endpoint))
                .await?;
            return Ok(Response::new(kept.view()));
        }
        let Endpoint { name, is_batch, .. } = endpoint.clone();
        let first = Endpoint {
            name,
            is_batch,
            owner: principal.name.clone(),
            created_at: unix_millis(),
            ..<_>::default()
        };
        let mut record = EndpointRecord {
            endpoint: first,
            has_private_keys: true,
            ..EndpointRecord::default()
        };
        update(&mut record, endpoint)?;
        if !is_batch {
            self.set_keys(&workspace, &mut record, [new_secret(), new_secret()])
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
            self.endpoint(&workspace, &name).await?.view(),
        ))
    }

    async fn list_endpoints(
        &self,
        request: Request<ListEndpointsRequest>,
    ) -> Reply<ListEndpointsResponse> {
        let workspace = self.workspace(&request.get_ref().workspace).await?;
        let all: Vec<_> = lock(&self.endpoints.all)
            .values()
            .filter(|it| it.workspace == workspace)
            .cloned()
            .collect();
        let mut endpoints: Vec<_> = all.iter().map(|kept| kept.view()).collect();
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
        let (principal, EndpointName { workspace, name }) =
            (auth::user(&request)?, request.into_inner());
        let kept = self.own_endpoint(&principal, &workspace, &name).await?;
        self.remove_deployments(&kept, None).await?;
        let _turns = (
            self.settings_lock.lock().await,
            self.endpoints.lock.lock().await,
        );
        if !kept.now().deployments.is_empty() {
            return Err(refuse(
                Code::Aborted,
                format!("{name} has just been given a deployment"),
                "delete it again",
            ));
        }
        self.store
            .delete_endpoint(&kept.workspace, &name)
            .await
            .or_unavailable()?;
        lock(&self.endpoints.all).remove(&(kept.workspace.clone(), name));
        Ok(Response::new(DeleteEndpointResponse {}))
    }

    async fn put_deployment(&self, request: Request<PutDeploymentRequest>) -> Reply<Deployment> {
        let (principal, request) = (auth::user(&request)?, request.into_inner());
        let given = Deployment {
            replicas: Vec::new(),
            requests: None,
            ..request.deployment.unwrap_or_default()
        };
        check::deployment(&given)
            .map_err(invalid)
            .and(require_small(&given))?;
        let (kept, name) = (
            self.own_endpoint(&principal, &request.workspace, &given.endpoint)
                .await?,
            given.name.clone(),
        );
        let endpoint = kept.now().endpoint.clone();
        require_kind(&endpoint, given.online().is_none())?;
        let mut given = Deployment {
            owner: principal.name.clone(),
            created_at: unix_millis(),
            ..given
        };
        if let Some(deployment::Kind::Batch(settings)) = &mut given.kind {
            settings.error_threshold.get_or_insert(0);
        }
        let (mut wanted, _held) = self.revision_of(&kept.workspace, &endpoint, given).await?;
        let put = |record: &mut EndpointRecord| {
            if record.deployments.len() >= MAX_DEPLOYMENTS
                && !record.deployments.contains_key(&name)
            {
                return Err(invalid(format!(
                    "an endpoint has at most {MAX_DEPLOYMENTS} deployments; delete one"
                )));
            }
            let old = record.deployments.remove(&name).unwrap_or_default();
            if old.is_deleting {
                return Err(refuse(
                    Code::FailedPrecondition,
                    format!("{name} is being deleted"),
                    "wait until it is gone",
                ));
            }
            let (before, after) = (&old.wanted.deployment, &mut wanted.deployment);
            let is_same = old.wanted.job == wanted.job
                && before.owner == after.owner
                && old.failure.is_empty();
            after.created_at = if old.wanted.number > 0 {
                before.created_at
            } else {
                after.created_at
            };
            wanted.number = old.wanted.number + u64::from(!is_same);
            let is_proven = record.endpoint.is_batch || (is_same && old.is_proven);
            let takes_over = request.takes_over || (old.takes_over && is_same);
            let fallback = if old.is_proven {
                Some(old.wanted)
            } else {
                old.fallback
            }
            .filter(|_| !is_proven);
            if takes_over && is_proven {
                record.give_all_to(&name);
            }
            let (failure, takes_over) = (String::new(), takes_over && !is_proven);
            let new = DeploymentRecord {
                wanted,
                fallback,
                is_proven,
                failure,
                takes_over,
                ..old
            };
            record.deployments.insert(name.clone(), new.clone());
            Ok(new)
        };
        let record = self.change_endpoint(&kept, put).await?;
        Ok(Response::new(kept.view_deployment(&name, &record)))
    }

    async fn delete_deployment(
        &self,
        request: Request<DeploymentName>,
    ) -> Reply<DeleteDeploymentResponse> {
        let (
            principal,
            DeploymentName {
                workspace,
                endpoint,
                name,
            },
        ) = (auth::user(&request)?, request.into_inner());
        self.remove_deployments(
            &self.own_endpoint(&principal, &workspace, &endpoint).await?,
            Some(&name),
        )
        .await?;
        Ok(Response::new(DeleteDeploymentResponse {}))
    }

    async fn get_credentials(&self, request: Request<EndpointName>) -> Reply<Credentials> {
        let (principal, EndpointName { workspace, name }) =
            (auth::user(&request)?, request.into_inner());
        Ok(Response::new(
            self.credentials_of(&self.endpoint(&workspace, &name).await?, &principal)
                .await?,
        ))
    }

    async fn regenerate_key(&self, request: Request<RegenerateKeyRequest>) -> Reply<Credentials> {
        let (
            principal,
            RegenerateKeyRequest {
                workspace,
                name,
                secondary,
            },
        ) = (auth::user(&request)?, request.into_inner());
        let kept = self.own_endpoint(&principal, &workspace, &name).await?;
        self.regenerate_keys(&kept, secondary.into()).await?;
        Ok(Response::new(self.credentials_of(&kept, &principal).await?))
    }

    async fn score(&self, request: Request<ScoreRequest>) -> Reply<ScoreResponse> {
        let caller = auth::user(&request)?.name.clone();
        let ScoreRequest {
            workspace,
            name,
            deployment,
            body,
        } = request.into_inner();
        let kept = self.endpoint(&workspace, &name).await?;
        require_kind(&kept.now().endpoint, false)?;
        let mut headers = HeaderMap::from_iter([(
            header::CONTENT_TYPE,
            HeaderValue::from_static("application/json"),
        )]);
        if !deployment.is_empty() {
            let name = deployment
                .parse()
                .map_err(|_| unknown_deployment(&kept.now(), &deployment))?;
            headers.insert(gateway::DEPLOYMENT_HEADER, name);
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
        let (head, body) = gateway::answer(self, &kept, call).await.into_parts();
        let lost = |_| {
            refuse(
                Code::Aborted,
                "the answer broke off, or is too large",
                "call its `scoring_uri` instead",
            )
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
        let (owner, request) = (auth::user(&request)?.name.clone(), request.into_inner());
        let kept = self.endpoint(&request.workspace, &request.name).await?;
        require_kind(&kept.now().endpoint, true)?;
        let id = self
            .invoke((kept.workspace.clone(), owner), &kept.now(), request)
            .await?
            .id;
        let run = self
            .view_run(&mut self.store.run(id).await.or_unavailable()?)
            .await?;
        let target = format!("{} {}", kept.now().endpoint.name, run.name);
        Ok(with_target(run, target))
    }
}

impl Leader {
    async fn own_endpoint(
        &self,
        principal: &Principal,
        workspace: &str,
        name: &str,
    ) -> Result<Arc<EndpointHandle>, Status> {
        let kept = self.endpoint(workspace, name).await?;
        principal
            .require_own(
                &kept.workspace,
                &kept.now().endpoint.owner,
                &format!("the endpoint {name}"),
            )
            .map(|()| kept)
    }

    /// The named one, or all.
    async fn remove_deployments(
        &self,
        kept: &Arc<EndpointHandle>,
        only: Option<&str>,
    ) -> Result<(), Status> {
        let is_meant = |name: &String| only.is_none_or(|only| only == name);
        let mark = |record: &mut EndpointRecord| {
            only.map_or(Ok(()), |name| require_unused(record, name))?;
            let EndpointRecord {
                endpoint,
                deployments,
                ..
            } = record;
            endpoint.traffic.retain(|name, _| !is_meant(name));
            endpoint.mirror_traffic.retain(|name, _| !is_meant(name));
            if is_meant(&endpoint.default_deployment) {
                endpoint.default_deployment.clear();
            }
            deployments.retain(|name, _| !(endpoint.is_batch && is_meant(name)));
            deployments
                .iter_mut()
                .filter(|(name, _)| is_meant(name))
                .for_each(|(_, it)| it.is_deleting = true);
            Ok(())
        };
        self.change_endpoint(kept, mark).await?;
        let (mut records, grace) = (
            kept.record.subscribe(),
            Duration::from_secs(self.config.cancel_grace_seconds.into()),
        );
        let gone = records.wait_for(|record| {
            !record
                .deployments
                .iter()
                .any(|(name, it)| is_meant(name) && it.is_deleting)
        });
        let late = |_| {
            refuse(
                Code::Aborted,
                "not every replica has ended yet",
                "they go on ending; delete it again later",
            )
        };
        tokio::time::timeout(grace + END_TIMEOUT, gone)
            .await
            .map(drop)
            .map_err(late)
    }
}

fn require_kind(endpoint: &Endpoint, is_batch: bool) -> Result<(), Status> {
    let (name, noun) = (&endpoint.name, endpoint.noun());
    let other = || {
        refuse(
            Code::FailedPrecondition,
            format!("{name} is another kind of endpoint"),
            format!("see `runyard {noun} show -n {name}`"),
        )
    };
    (endpoint.is_batch == is_batch)
        .then_some(())
        .ok_or_else(other)
}

fn require_unused(record: &EndpointRecord, name: &str) -> Result<(), Status> {
    record
        .deployments
        .get(name)
        .ok_or_else(|| unknown_deployment(record, name))?;
    let Some(share) = record.endpoint.traffic.get(name) else {
        return Ok(());
    };
    let hint = format!(
        "move it first, with `runyard online-endpoint update -n {} --traffic`",
        record.endpoint.name
    );
    Err(refuse(
        Code::FailedPrecondition,
        format!("{name} has {share}% of the traffic"),
        hint,
    ))
}

/// Shares of 0 are not kept.
fn update(record: &mut EndpointRecord, mut new: Endpoint) -> Result<(), Status> {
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
                return Err(refuse(
                    Code::FailedPrecondition,
                    format!("{name} is not ready for traffic"),
                    hint,
                ));
            }
        }
    }
    if new.default_deployment.is_empty() {
        new.default_deployment.clone_from(&old.default_deployment);
    } else if !record.deployments.contains_key(&new.default_deployment) {
        return Err(unknown_deployment(record, &new.default_deployment));
    }
    check::endpoint(&new).map_err(invalid)?;
    record.endpoint = Endpoint {
        owner: old.owner.clone(),
        created_at: old.created_at,
        ..new
    };
    Ok(())
}
