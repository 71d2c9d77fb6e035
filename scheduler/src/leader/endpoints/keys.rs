//! Who may call an online endpoint.

use axum::http::HeaderMap;
use runyard_proto::{Credentials, Role, refusal::refuse, unix_millis};
use tonic::{Code, Status};

use super::Kept;
use crate::{
    auth::{self, hash_token},
    error::vault_failure,
    leader::Leader,
    store::EndpointRecord,
    vault,
};

const TOKEN_MILLISECONDS: i64 = 24 * 3600 * 1000;

/// The primary and the secondary.
pub(super) type Keys = [String; 2];

fn place(workspace: &str, record: &EndpointRecord) -> String {
    format!("keys of the endpoint {} of {workspace}", record.endpoint.name)
}

/// A token needs no row: it is its expiry, signed with the primary key.
fn token([primary, _]: &Keys, expires_at: i64) -> String {
    let key = blake3::derive_key("runyard endpoint token", primary.as_bytes());
    format!("{expires_at}.{}", blake3::keyed_hash(&key, &expires_at.to_be_bytes()))
}

impl Leader {
    pub(crate) fn keys_of(&self, workspace: &str, record: &EndpointRecord) -> Result<Keys, Status> {
        let hint = "`runyard batch-endpoint invoke` needs none";
        let none = || refuse(Code::FailedPrecondition, "a batch endpoint has no keys", hint);
        let opened = vault::open(&self.home, &place(workspace, record), record.sealed.as_ref().ok_or_else(none)?);
        let text = String::from_utf8_lossy(&opened.map_err(vault_failure)?).into_owned();
        Ok(<[_; 2]>::from(text.split_once(' ').unwrap_or_default()).map(Into::into))
    }

    pub(crate) async fn set_keys(
        &self,
        workspace: &str,
        record: &mut EndpointRecord,
        keys: Keys,
    ) -> Result<(), Status> {
        let sealed = vault::seal(self, &place(workspace, record), keys.join(" ").as_bytes()).await;
        (record.sealed, record.key_hashes) =
            (Some(sealed.map_err(vault_failure)?), keys.map(|it| hash_token(&it)).into());
        Ok(())
    }

    pub(crate) fn credentials_of(&self, kept: &Kept) -> Result<Credentials, Status> {
        let (record, expires_at) = (kept.now(), unix_millis() + TOKEN_MILLISECONDS);
        let keys = self.keys_of(&kept.workspace, &record)?;
        if !record.endpoint.auth_mode().is_key() {
            return Ok(Credentials { token: token(&keys, expires_at), expires_at, ..Credentials::default() });
        }
        let [primary_key, secondary_key] = keys;
        Ok(Credentials { primary_key, secondary_key, ..Credentials::default() })
    }

    pub(super) fn admits(&self, kept: &Kept, headers: &HeaderMap) -> bool {
        let (record, Some(given)) = (kept.now(), auth::presented(headers)) else { return false };
        let hash = hash_token(given);
        if record.endpoint.auth_mode().is_key() {
            return record.key_hashes.contains(&hash);
        }
        match given.split_once('.').and_then(|(time, _)| time.parse().ok()) {
            Some(expires_at) if expires_at > unix_millis() => {
                self.keys_of(&kept.workspace, &record).is_ok_and(|keys| hash_token(&token(&keys, expires_at)) == hash)
            }
            _ => auth::holder_of(self, &hash)
                .is_ok_and(|it| it.is_some_and(|it| it.role_in(&kept.workspace) >= Role::Member)),
        }
    }
}
