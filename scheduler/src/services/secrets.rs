//! Handing secrets' values to the attempts that may have them.

use std::{collections::BTreeMap, sync::Arc};

use runyard_proto::*;
use runyard_spec::names;
use runyard_store::{Store, encryption::Keyring};

use crate::{
    auth::users::{Principal, Users},
    credentials,
    error::Error,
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
}

impl Secrets {
    pub async fn find(&self, workspace: &str, name: &str) -> Result<(Secret, Vec<u8>), Error> {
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

    /// Any member can add the version that `@latest` means, and what it holds runs with the job's credentials.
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
