//! The `Secrets` service.

use std::{collections::BTreeSet, sync::Arc};

use runyard_proto::*;
use runyard_spec::names;
use runyard_store::{Store, encryption::Keyring};
use tonic::{Request, Response};

use super::Reply;
use crate::{
    api::grpc::caller,
    auth::users::{Principal, Users},
    error::{Error, ErrorKind, OrUnavailable},
    services::{
        SettingsLock,
        dependents::{Dependents, Needed},
        secrets::{EVERYONE, Secrets, associated_data},
        workspaces::Workspaces,
    },
};

#[derive(Clone)]
pub(crate) struct SecretsApi {
    pub store: Store,
    pub keyring: Keyring,
    pub users: Arc<Users>,
    pub settings_lock: Arc<SettingsLock>,
    pub workspaces: Arc<Workspaces>,
    pub secrets: Arc<Secrets>,
    pub dependents: Arc<Dependents>,
}

#[tonic::async_trait]
impl secrets_server::Secrets for SecretsApi {
    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Reply<Secret> {
        let principal = caller::user(&request)?;
        let SetSecretRequest {
            workspace,
            name,
            value,
            add_users,
            remove_users,
        } = request.into_inner();
        let workspace = self.workspaces.resolve(&workspace).await?;
        names::secret(&name).map_err(Error::invalid)?;
        if value.as_ref().is_some_and(|value| {
            value.is_empty() || value.len() > MAX_VALUE_BYTES || value.contains('\0')
        }) {
            return Err(Error::invalid(format!(
                "a secret is text of 1 to {MAX_VALUE_BYTES} bytes, with no NUL in it"
            ))
            .into());
        }
        for user in &add_users {
            if user != EVERYONE {
                self.users.known_user(user)?;
            }
        }

        let _guard = self.settings_lock.lock().await;
        let (mut secret, mut sealed) = match self.secrets.find(&workspace, &name).await {
            Err(error) if error.kind() == ErrorKind::NotFound && value.is_some() => (
                Secret {
                    name: name.clone(),
                    owner: principal.name.clone(),
                    ..Secret::default()
                },
                Vec::new(),
            ),
            found => found?,
        };
        principal.require_own(&workspace, &secret.owner, &format!("the secret {name}"))?;
        if let Some(value) = value {
            sealed = self
                .keyring
                .seal(&associated_data(&workspace, &name), value.as_bytes())
                .await
                .or_unavailable()?;
            // The former owner's jobs must go on working.
            let former = std::mem::replace(&mut secret.owner, principal.name.clone());
            if former != principal.name {
                secret.users.push(former);
            }
        }
        change_sharing(&mut secret, &principal, add_users, &remove_users)?;
        secret.updated_at = unix_millis();
        self.store
            .put_secret(&workspace, &secret, &sealed)
            .await
            .or_unavailable()?;
        Ok(Response::new(secret))
    }

    async fn list_secrets(
        &self,
        request: Request<ListSecretsRequest>,
    ) -> Reply<ListSecretsResponse> {
        let workspace = self
            .workspaces
            .resolve(&request.get_ref().workspace)
            .await?;
        let all = self
            .store
            .secrets(&workspace, None)
            .await
            .or_unavailable()?;
        Ok(Response::new(ListSecretsResponse {
            secrets: all.into_iter().map(|(secret, _)| secret).collect(),
        }))
    }

    async fn delete_secret(
        &self,
        request: Request<DeleteSecretRequest>,
    ) -> Reply<DeleteSecretResponse> {
        let principal = caller::user(&request)?;
        let DeleteSecretRequest { workspace, name } = request.into_inner();
        let workspace = self.workspaces.resolve(&workspace).await?;
        let _guard = self.settings_lock.lock().await;
        let (secret, _) = self.secrets.find(&workspace, &name).await?;
        principal.require_own(&workspace, &secret.owner, &format!("the secret {name}"))?;
        self.dependents
            .require_unneeded(Needed::Secret {
                workspace: &workspace,
                name: &name,
            })
            .await?;
        self.store
            .delete_secret(&workspace, &name)
            .await
            .or_unavailable()?;
        Ok(Response::new(DeleteSecretResponse {}))
    }
}

fn change_sharing(
    secret: &mut Secret,
    principal: &Principal,
    add_users: Vec<String>,
    remove_users: &[String],
) -> Result<(), Error> {
    let name = &secret.name;
    if let Some(user) = remove_users
        .iter()
        .find(|user| !secret.users.contains(user))
    {
        let hint = "`runyard secret list` shows with whom it is; to keep one out of `*`, unshare that and name the others";
        return Err(Error::failed_precondition(format!(
            "{name} is not shared with {user} by name"
        ))
        .with_hint(hint));
    }
    // An admin could otherwise read any secret by running a job.
    if !add_users.is_empty() && secret.owner != principal.name {
        let message = format!(
            "only its owner, {}, can say who may use {name}",
            secret.owner
        );
        return Err(Error::permission_denied(message)
            .with_hint("an admin can delete it, or give it a new value"));
    }

    let users: BTreeSet<_> = secret
        .users
        .drain(..)
        .chain(add_users)
        .filter(|user| !remove_users.contains(user))
        .collect();
    secret.users = users.into_iter().collect();
    Ok(())
}
