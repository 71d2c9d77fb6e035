//! The `Secrets` service, and handing their values to the attempts that may have them.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{refusal::refuse, secrets_server::Secrets, *};
use runyard_spec::names;
use tonic::{Code, Request, Response, Status};

use super::{Api, Reply};
use crate::{
    auth::{self, person_named},
    error::{OrUnavailable, invalid, vault_failure},
    vault,
};

const EVERYONE: &str = "*";

fn place(workspace: &str, name: &str) -> String {
    format!("secret {name} of {workspace}")
}

#[tonic::async_trait]
impl Secrets for Api {
    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Reply<Secret> {
        let (person, SetSecretRequest { workspace, name, value, add_users, remove_users }) =
            (auth::user(&request)?, request.into_inner());
        let workspace = self.workspace(&workspace).await?;
        names::secret(&name).map_err(invalid)?;
        if value.as_ref().is_some_and(|value| value.is_empty() || value.len() > MAX_VALUE_BYTES || value.contains('\0'))
        {
            return Err(invalid(format!("a secret is text of 1 to {MAX_VALUE_BYTES} bytes, with no NUL in it")));
        }
        add_users.iter().filter(|user| *user != EVERYONE).try_for_each(|user| self.known_user(user).map(drop))?;
        let _turn = self.settings_turn.lock().await;
        let (mut secret, mut sealed) = match self.secret(&workspace, &name).await {
            Err(status) if status.code() == Code::NotFound && value.is_some() => {
                (Secret { name: name.clone(), owner: person.name.clone(), ..Secret::default() }, Vec::new())
            }
            found => found?,
        };
        person.require_own(&workspace, &secret.owner, &format!("the secret {name}"))?;
        if let Some(value) = value {
            sealed = vault::seal(self, &place(&workspace, &name), value.as_bytes()).await.map_err(vault_failure)?;
            // The former owner's jobs must go on working.
            let former = std::mem::replace(&mut secret.owner, person.name.clone());
            secret.users.extend((former != person.name).then_some(former));
        }
        if let Some(user) = remove_users.iter().find(|user| !secret.users.contains(user)) {
            let hint =
                "`runyard secret list` shows with whom it is; to keep one out of `*`, unshare that and name the others";
            return Err(refuse(Code::FailedPrecondition, format!("{name} is not shared with {user} by name"), hint));
        }
        // An admin could otherwise read any secret by running a job.
        if !add_users.is_empty() && secret.owner != person.name {
            let message = format!("only its owner, {}, can say who may use {name}", secret.owner);
            return Err(refuse(Code::PermissionDenied, message, "an admin can delete it, or give it a new value"));
        }
        let users: BTreeSet<_> =
            secret.users.into_iter().chain(add_users).filter(|user| !remove_users.contains(user)).collect();
        let secret = Secret { users: users.into_iter().collect(), updated_at: unix_millis(), ..secret };
        self.store.put_secret(&workspace, &secret, &sealed).await.or_unavailable()?;
        Ok(Response::new(secret))
    }

    async fn list_secrets(&self, request: Request<ListSecretsRequest>) -> Reply<ListSecretsResponse> {
        let all =
            self.store.secrets(&self.workspace(&request.get_ref().workspace).await?, None).await.or_unavailable()?;
        Ok(Response::new(ListSecretsResponse { secrets: all.into_iter().map(|(secret, _)| secret).collect() }))
    }

    async fn delete_secret(&self, request: Request<DeleteSecretRequest>) -> Reply<DeleteSecretResponse> {
        let (person, DeleteSecretRequest { workspace, name }) = (auth::user(&request)?, request.into_inner());
        let (workspace, _turn) = (self.workspace(&workspace).await?, self.settings_turn.lock().await);
        person.require_own(
            &workspace,
            &self.secret(&workspace, &name).await?.0.owner,
            &format!("the secret {name}"),
        )?;
        self.store.delete_secret(&workspace, &name).await.or_unavailable()?;
        Ok(Response::new(DeleteSecretResponse {}))
    }
}

impl Api {
    async fn secret(&self, workspace: &str, name: &str) -> Result<(Secret, Vec<u8>), Status> {
        names::secret(name).map_err(invalid)?;
        let hint = format!("set it with `runyard secret set -n {name}`");
        let found = self.store.secrets(workspace, Some(name)).await.or_unavailable()?.pop();
        found.ok_or_else(|| refuse(Code::NotFound, format!("there is no secret named {name}"), hint))
    }

    /// Fails unless the user may use them all.
    pub(super) async fn secret_values(
        &self,
        workspace: &str,
        user: &str,
        names: Vec<String>,
    ) -> Result<BTreeMap<String, String>, Status> {
        let mut values = BTreeMap::new();
        for name in names {
            person_named(self, user).require(Role::Member, workspace)?;
            let (Secret { owner, users, .. }, sealed) = self.secret(workspace, &name).await?;
            if owner != user && !users.iter().any(|allowed| allowed == user || allowed == EVERYONE) {
                let hint = format!("{owner} can allow that with `runyard secret share -n {name} --with {user}`");
                return Err(refuse(Code::PermissionDenied, format!("{user} may not use the secret {name}"), hint));
            }
            let value = vault::open(&self.home, &place(workspace, &name), &sealed).map_err(vault_failure)?;
            values.insert(name, String::from_utf8_lossy(&value).into_owned());
        }
        Ok(values)
    }
}
