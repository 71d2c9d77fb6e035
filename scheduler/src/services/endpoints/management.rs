//! Putting, showing and deleting endpoints and deployments, as users ask for it.

use std::{sync::Arc, time::Duration};

use runyard_proto::*;
use runyard_spec::check;
use runyard_store::{EndpointRecord, Store, new_secret};
use runyard_text as text;

use super::{
    EndpointHandle, Endpoints,
    keys::EndpointKeys,
    record::{put_revision, require_kind, require_unused, update},
    revision::Revisions,
};
use crate::{
    auth::users::Principal,
    config::Config,
    error::Error,
    services::{SettingsLock, runs::view::RunViews, workspaces::Workspaces},
};

const MAX_DEFINITION_BYTES: usize = 64 << 10;
/// For replicas to end, beyond their grace period.
const END_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct EndpointManagement {
    pub config: Arc<Config>,
    pub store: Store,
    pub settings_lock: Arc<SettingsLock>,
    pub workspaces: Arc<Workspaces>,
    pub run_views: Arc<RunViews>,
    pub endpoints: Arc<Endpoints>,
    pub endpoint_keys: Arc<EndpointKeys>,
    pub revisions: Arc<Revisions>,
}

impl EndpointManagement {
    pub async fn put(
        &self,
        principal: &Principal,
        request: PutEndpointRequest,
    ) -> Result<Endpoint, Error> {
        let PutEndpointRequest {
            workspace,
            endpoint,
        } = request;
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
                .own_endpoint(principal, &workspace, &endpoint.name)
                .await?;
            self.endpoints
                .change(&handle, |record| update(record, endpoint))
                .await?;
            return Ok(handle.view());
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
        self.store.put_endpoint(&workspace, &record).await?;
        Ok(self.endpoints.add(&workspace, record).view())
    }

    pub async fn get(&self, request: EndpointName) -> Result<Endpoint, Error> {
        let EndpointName { workspace, name } = request;
        Ok(self.endpoints.get(&workspace, &name).await?.view())
    }

    pub async fn list(
        &self,
        request: ListEndpointsRequest,
    ) -> Result<ListEndpointsResponse, Error> {
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let all: Vec<_> = self
            .endpoints
            .all
            .lock()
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
        Ok(ListEndpointsResponse { endpoints })
    }

    pub async fn delete(
        &self,
        principal: &Principal,
        request: EndpointName,
    ) -> Result<DeleteEndpointResponse, Error> {
        let EndpointName { workspace, name } = request;
        let handle = self.own_endpoint(principal, &workspace, &name).await?;
        self.remove_deployments(&handle, None).await?;
        let _settings_guard = self.settings_lock.lock().await;
        let _endpoints_guard = self.endpoints.lock.lock().await;
        if !handle.now().deployments.is_empty() {
            return Err(
                Error::aborted(format!("{name} has just been given a deployment"))
                    .with_hint("delete it again"),
            );
        }
        self.store.delete_endpoint(&handle.workspace, &name).await?;
        self.endpoints
            .all
            .lock()
            .remove(&(handle.workspace.clone(), name));
        Ok(DeleteEndpointResponse {})
    }

    pub async fn put_deployment(
        &self,
        principal: &Principal,
        request: PutDeploymentRequest,
    ) -> Result<Deployment, Error> {
        let given = Deployment {
            replicas: Vec::new(),
            requests: None,
            ..request.deployment.unwrap_or_default()
        };
        check::deployment(&given).map_err(Error::invalid)?;
        require_small(&given)?;

        let handle = self
            .own_endpoint(principal, &request.workspace, &given.endpoint)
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
        Ok(handle.view_deployment(&name, &record))
    }

    pub async fn delete_deployment(
        &self,
        principal: &Principal,
        request: DeploymentName,
    ) -> Result<DeleteDeploymentResponse, Error> {
        let DeploymentName {
            workspace,
            endpoint,
            name,
        } = request;
        let handle = self.own_endpoint(principal, &workspace, &endpoint).await?;
        self.remove_deployments(&handle, Some(&name)).await?;
        Ok(DeleteDeploymentResponse {})
    }

    pub async fn get_credentials(
        &self,
        principal: &Principal,
        request: EndpointName,
    ) -> Result<Credentials, Error> {
        let EndpointName { workspace, name } = request;
        let handle = self.endpoints.get(&workspace, &name).await?;
        self.endpoint_keys.credentials_of(&handle, principal).await
    }

    pub async fn regenerate_key(
        &self,
        principal: &Principal,
        request: RegenerateKeyRequest,
    ) -> Result<Credentials, Error> {
        let RegenerateKeyRequest {
            workspace,
            name,
            secondary,
        } = request;
        let handle = self.own_endpoint(principal, &workspace, &name).await?;
        self.endpoint_keys
            .regenerate_keys(&handle, secondary.into())
            .await?;
        self.endpoint_keys.credentials_of(&handle, principal).await
    }

    pub async fn online_endpoint(
        &self,
        workspace: &str,
        name: &str,
    ) -> Result<Arc<EndpointHandle>, Error> {
        let handle = self.endpoints.get(workspace, name).await?;
        require_kind(&handle.now().endpoint, false)?;
        Ok(handle)
    }

    pub async fn invoke_batch(
        &self,
        principal: &Principal,
        request: InvokeBatchRequest,
    ) -> Result<Run, Error> {
        let owner = principal.name.clone();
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
        self.run_views.view_by_id(id).await
    }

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

fn require_small(definition: &impl prost::Message) -> Result<(), Error> {
    if definition.encoded_len() > MAX_DEFINITION_BYTES {
        return Err(Error::invalid(format!(
            "the definition is larger than {}",
            text::bytes(MAX_DEFINITION_BYTES as u64)
        )));
    }
    Ok(())
}
