//! The `Secrets` service.

use std::collections::BTreeSet;

use runyard_proto::{refusal::refuse, secrets_server::Secrets, *};
use runyard_spec::names;
use tonic::{Code, Request, Response};

use super::Reply;
use crate::{
    auth, encryption,
    error::{OrUnavailable, invalid, vault_failure},
    leader::{
        Leader,
        dependents::Needed,
        secrets::{EVERYONE, associated_data},
    },
};

#[tonic::async_trait]
impl Secrets for Leader {
    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Reply<Secret> {
        let (
            principal,
            SetSecretRequest {
                workspace,
                name,
                value,
                add_users,
                remove_users,
            },
        ) = (auth::user(&request)?, request.into_inner());
        let workspace = self.workspace(&workspace).await?;
        names::secret(&name).map_err(invalid)?;
        if value.as_ref().is_some_and(|value| {
            value.is_empty() || value.len() > MAX_VALUE_BYTES || value.contains('\0')
        }) {
            return Err(invalid(format!(
                "a secret is text of 1 to {MAX_VALUE_BYTES} bytes, with no NUL in it"
            )));
        }
        add_users
            .iter()
            .filter(|user| *user != EVERYONE)
            .try_for_each(|user| self.known_user(user).map(drop))?;
        let _turn = self.settings_lock.lock().await;
        let (mut secret, mut sealed) = match self.secret(&workspace, &name).await {
            Err(status) if status.code() == Code::NotFound && value.is_some() => (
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
            sealed = encryption::seal(self, &associated_data(&workspace, &name), value.as_bytes())
                .await
                .map_err(vault_failure)?;
            // The former owner's jobs must go on working.
            let former = std::mem::replace(&mut secret.owner, principal.name.clone());
            secret
                .users
                .extend((former != principal.name).then_some(former));
        }
        if let Some(user) = remove_users
            .iter()
            .find(|user| !secret.users.contains(user))
        {
            let hint = "`runyard secret list` shows with whom it is; to keep one out of `*`, unshare that and name the others";
            return Err(refuse(
                Code::FailedPrecondition,
                format!("{name} is not shared with {user} by name"),
                hint,
            ));
        }
        // An admin could otherwise read any secret by running a job.
        if !add_users.is_empty() && secret.owner != principal.name {
            let message = format!(
                "only its owner, {}, can say who may use {name}",
                secret.owner
            );
            return Err(refuse(
                Code::PermissionDenied,
                message,
                "an admin can delete it, or give it a new value",
            ));
        }
        let users: BTreeSet<_> = secret
            .users
            .into_iter()
            .chain(add_users)
            .filter(|user| !remove_users.contains(user))
            .collect();
        let secret = Secret {
            users: users.into_iter().collect(),
            updated_at: unix_millis(),
            ..secret
        };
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
        let all = self
            .store
            .secrets(&self.workspace(&request.get_ref().workspace).await?, None)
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
        let (principal, DeleteSecretRequest { workspace, name }) =
            (auth::user(&request)?, request.into_inner());
        let (workspace, _turn) = (
            self.workspace(&workspace).await?,
            self.settings_lock.lock().await,
        );
        principal.require_own(
            &workspace,
            &self.secret(&workspace, &name).await?.0.owner,
            &format!("the secret {name}"),
        )?;
        self.require_unneeded(Needed::Secret {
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
