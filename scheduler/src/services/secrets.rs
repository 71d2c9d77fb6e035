//! Setting and sharing secrets, and handing their values to the attempts that may have them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use prost_reflect::DynamicMessage;
use runyard_proto::*;
use runyard_spec::names;
use runyard_store::{Store, encryption::Keyring};

use crate::{
    auth::users::{Principal, Users},
    credentials,
    error::{Error, ErrorKind},
    services::{
        SettingsLock,
        dependents::{Dependents, Needed},
        workspaces::Workspaces,
    },
};

pub(crate) const EVERYONE: &str = "*";

pub(crate) fn associated_data(workspace: &str, name: &str) -> String {
    format!("secret {name} of {workspace}")
}

/// Secrets, and who may use each.
pub(crate) struct Secrets {
    pub store: Store,
    pub keyring: Keyring,
    pub users: Arc<Users>,
    pub settings_lock: Arc<SettingsLock>,
    pub workspaces: Arc<Workspaces>,
    pub dependents: Arc<Dependents>,
}

impl Secrets {
    pub async fn set(
        &self,
        principal: &Principal,
        request: SetSecretRequest,
    ) -> Result<Secret, Error> {
        let SetSecretRequest {
            workspace,
            name,
            value,
            add_users,
            remove_users,
        } = request;
        let workspace = self.workspaces.resolve(&workspace).await?;
        names::secret(&name).map_err(Error::invalid)?;
        if value.as_ref().is_some_and(|value| {
            value.is_empty() || value.len() > MAX_VALUE_BYTES || value.contains('\0')
        }) {
            return Err(Error::invalid(format!(
                "a secret is text of 1 to {MAX_VALUE_BYTES} bytes, with no NUL in it"
            )));
        }
        for user in &add_users {
            if user != EVERYONE {
                self.users.known_user(user)?;
            }
        }

        let _guard = self.settings_lock.lock().await;
        let (mut secret, mut sealed) = match self.find(&workspace, &name).await {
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
                .await?;
            // The former owner's jobs must go on working.
            let former = std::mem::replace(&mut secret.owner, principal.name.clone());
            if former != principal.name {
                secret.users.push(former);
            }
        }
        change_sharing(&mut secret, principal, add_users, &remove_users)?;
        secret.updated_at = unix_millis();
        self.store.put_secret(&workspace, &secret, &sealed).await?;
        Ok(secret)
    }

    pub async fn list(&self, request: ListSecretsRequest) -> Result<ListSecretsResponse, Error> {
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let all = self.store.secrets(&workspace, None).await?;
        Ok(ListSecretsResponse {
            secrets: all.into_iter().map(|(secret, _)| secret).collect(),
        })
    }

    pub async fn delete(
        &self,
        principal: &Principal,
        request: DeleteSecretRequest,
    ) -> Result<DeleteSecretResponse, Error> {
        let DeleteSecretRequest { workspace, name } = request;
        let workspace = self.workspaces.resolve(&workspace).await?;
        let _guard = self.settings_lock.lock().await;
        let (secret, _) = self.find(&workspace, &name).await?;
        principal.require_own(&workspace, &secret.owner, &format!("the secret {name}"))?;
        self.dependents
            .require_unneeded(Needed::Secret {
                workspace: &workspace,
                name: &name,
            })
            .await?;
        self.store.delete_secret(&workspace, &name).await?;
        Ok(DeleteSecretResponse {})
    }

    /// Encrypts the credentials in the message's URLs. Returns whether there were any.
    pub async fn seal_urls(
        &self,
        workspace: &str,
        owner: &str,
        message: &mut DynamicMessage,
    ) -> Result<bool, Error> {
        Ok(credentials::seal_urls(&self.keyring, (workspace, owner), message).await?)
    }

    async fn find(&self, workspace: &str, name: &str) -> Result<(Secret, Vec<u8>), Error> {
        names::secret(name).map_err(Error::invalid)?;
        let hint = format!("set it with `runyard secret set -n {name}`");
        let found = self.store.secrets(workspace, Some(name)).await?.pop();
        found.ok_or_else(|| {
            Error::not_found(format!("there is no secret named {name}")).with_hint(hint)
        })
    }

    /// Fails unless the user may use all of the secrets.
    pub async fn values(
        &self,
        workspace: &str,
        principal: &Principal,
        names: Vec<String>,
    ) -> Result<BTreeMap<String, String>, Error> {
        let user = &principal.name;
        let mut values = BTreeMap::new();
        for name in names {
            principal.require(Role::Member, workspace)?;
            let (secret, sealed) = self.find(workspace, &name).await?;
            if !may_use(&secret, user) {
                let owner = secret.owner;
                let hint = format!(
                    "{owner} can allow that with `runyard secret share -n {name} --with {user}`"
                );
                return Err(Error::permission_denied(format!(
                    "{user} may not use the secret {name}"
                ))
                .with_hint(hint));
            }
            let value = self
                .keyring
                .open(&associated_data(workspace, &name), &sealed)?;
            values.insert(name, String::from_utf8_lossy(&value).into_owned());
        }
        Ok(values)
    }

    /// Any member can add the version that `@latest` means, and what it holds runs with the job's
    /// credentials.
    pub async fn require_trusted_authors(
        &self,
        workspace: &str,
        user: &str,
        job: &CommandJob,
        unpinned: &[(AssetKind, AssetRef)],
    ) -> Result<(), Error> {
        for (kind, asset) in unpinned {
            let authors = self
                .store
                .asset_owners(workspace, *kind, &asset.name, &asset.version)
                .await?;
            // The server's admins can act as anyone anyway.
            let others = authors
                .iter()
                .filter(|author| *author != user && !self.users.principal(author).admin);
            for author in others {
                let Some(credential) = self.credential_denied_to(workspace, job, author).await?
                else {
                    continue;
                };
                let AssetRef { name, version, .. } = asset;
                let message = format!(
                    "the {} {name} now means version {version}, which {author} has made, and it would run with {credential}",
                    kind.name()
                );
                let hint =
                    format!("name a version that you trust, as in `azureml:{name}:{version}`");
                return Err(Error::permission_denied(message).with_hint(hint));
            }
        }
        Ok(())
    }

    /// Describes a credential that the job's command gets, and that `user` may not use.
    async fn credential_denied_to(
        &self,
        workspace: &str,
        job: &CommandJob,
        user: &str,
    ) -> Result<Option<String>, Error> {
        for name in runyard_spec::command::secrets_of(job) {
            let (secret, _) = self.find(workspace, &name).await?;
            if !may_use(&secret, user) {
                return Ok(Some(format!(
                    "the secret {name}, which is not shared with them"
                )));
            }
        }
        if job
            .keeper
            .as_ref()
            .is_some_and(|keeper| !keeper.instance.is_empty())
        {
            return Ok(Some("the instance's token".into()));
        }
        let has_url = job
            .environment_variables
            .values()
            .chain([&job.command])
            .any(|text| credentials::has_sealed_url(text));
        Ok(has_url.then(|| "the password or token in one of its URLs".into()))
    }
}

fn may_use(secret: &Secret, user: &str) -> bool {
    secret.owner == user
        || secret
            .users
            .iter()
            .any(|allowed| allowed == user || allowed == EVERYONE)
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
