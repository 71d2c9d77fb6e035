//! Handing secrets' values to the attempts that may have them.

use std::collections::BTreeMap;

use runyard_proto::{refusal::refuse, *};
use runyard_spec::names;
use tonic::{Code, Status};

use super::Leader;
use crate::{
    auth::person_named,
    error::{OrUnavailable, invalid, vault_failure},
    vault,
};

pub(crate) const EVERYONE: &str = "*";

pub(crate) fn place(workspace: &str, name: &str) -> String {
    format!("secret {name} of {workspace}")
}

impl Leader {
    pub(crate) async fn secret(&self, workspace: &str, name: &str) -> Result<(Secret, Vec<u8>), Status> {
        names::secret(name).map_err(invalid)?;
        let hint = format!("set it with `runyard secret set -n {name}`");
        let found = self.store.secrets(workspace, Some(name)).await.or_unavailable()?.pop();
        found.ok_or_else(|| refuse(Code::NotFound, format!("there is no secret named {name}"), hint))
    }

    /// Fails unless the user may use them all.
    pub(crate) async fn secret_values(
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
