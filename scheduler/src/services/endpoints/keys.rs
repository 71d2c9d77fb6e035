//! Who may call an online endpoint.

use std::sync::Arc;

use axum::http::HeaderMap;
use runyard_proto::{AuditEntry, Credentials, Token, unix_millis};
use runyard_store::{EndpointRecord, KeyHolder, Store, encryption::Keyring, new_secret};
use runyard_text as text;

use super::{EndpointHandle, Endpoints};
use crate::{
    auth::{
        self, hash_token,
        users::{Principal, Users},
    },
    config::Config,
    error::Error,
    services::SettingsLock,
};

const TOKEN_MILLISECONDS: i64 = 24 * 3600 * 1000;

/// The primary and the secondary.
pub(crate) type Keys = [String; 2];

fn associated_data(workspace: &str, record: &EndpointRecord) -> String {
    format!(
        "keys of the endpoint {} of {workspace}",
        record.endpoint.name
    )
}

/// A token needs no row: it holds its expiry and its owner, signed with the primary key.
fn token([primary, _]: &Keys, expires_at: i64, user: &str, made_with: &str) -> String {
    let key = blake3::derive_key("runyard endpoint token", primary.as_bytes());
    let claims = format!("{expires_at}.{made_with}.{user}");
    format!("{}.{claims}", blake3::keyed_hash(&key, claims.as_bytes()))
}

/// Online endpoints' keys and tokens.
pub(crate) struct EndpointKeys {
    pub config: Arc<Config>,
    pub store: Store,
    pub keyring: Keyring,
    pub users: Arc<Users>,
    pub settings_lock: Arc<SettingsLock>,
    pub endpoints: Arc<Endpoints>,
}

impl EndpointKeys {
    fn keys_of(&self, workspace: &str, record: &EndpointRecord) -> Result<Keys, Error> {
        let hint = "`runyard batch-endpoint invoke` needs none";
        let none = || Error::failed_precondition("a batch endpoint has no keys").with_hint(hint);
        let sealed = record.sealed.as_ref().ok_or_else(none)?;
        let opened = self
            .keyring
            .open(&associated_data(workspace, record), sealed)?;
        let text = String::from_utf8_lossy(&opened);
        let (primary, secondary) = text.split_once(' ').unwrap_or_default();
        Ok([primary.into(), secondary.into()])
    }

    pub async fn set_keys(
        &self,
        workspace: &str,
        record: &mut EndpointRecord,
        keys: Keys,
    ) -> Result<(), Error> {
        let sealed = self
            .keyring
            .seal(
                &associated_data(workspace, record),
                keys.join(" ").as_bytes(),
            )
            .await?;
        record.sealed = Some(sealed);
        record.key_hashes = keys.map(|key| hash_token(&key)).into();
        Ok(())
    }

    fn key_from(&self, seed: &str) -> Result<String, Error> {
        let text = format!("endpoint key {seed}");
        Ok(self.keyring.digest(text.as_bytes())?)
    }

    fn renew(&self, holder: &mut KeyHolder, slot: usize) -> Result<(), Error> {
        holder.seeds.resize(2, String::new());
        holder.hashes.resize(2, String::new());
        holder.seeds[slot] = new_secret();
        holder.hashes[slot] = hash_token(&self.key_from(&holder.seeds[slot])?);
        Ok(())
    }

    pub async fn credentials_of(
        &self,
        handle: &Arc<EndpointHandle>,
        principal: &Principal,
    ) -> Result<Credentials, Error> {
        let record = handle.now();
        let expires_at = unix_millis() + TOKEN_MILLISECONDS;
        let keys = self.keys_of(&handle.workspace, &record)?;
        if !record.endpoint.auth_mode().is_key() {
            let token = token(
                &keys,
                expires_at,
                &principal.name,
                principal.token.as_deref().unwrap_or_default(),
            );
            return Ok(Credentials {
                token,
                expires_at,
                ..Credentials::default()
            });
        }
        let [primary_key, secondary_key] = match &principal.token {
            None => keys,
            Some(token) => {
                self.endpoints
                    .change(handle, |record| {
                        self.own_keys(record, &principal.name, token)
                    })
                    .await?
            }
        };
        Ok(Credentials {
            primary_key,
            secondary_key,
            ..Credentials::default()
        })
    }

    fn own_keys(
        &self,
        record: &mut EndpointRecord,
        user: &str,
        token: &String,
    ) -> Result<Keys, Error> {
        let holders = &mut record.key_holders;
        holders.retain(|holder| holder.ends_at.is_none_or(|end| end > unix_millis()));
        let index = holders
            .iter()
            .position(|holder| holder.user == user && holder.ends_at.is_none())
            .unwrap_or(holders.len());
        if index == holders.len() {
            let mut holder = KeyHolder {
                user: user.into(),
                ..KeyHolder::default()
            };
            self.renew(&mut holder, 0)?;
            self.renew(&mut holder, 1)?;
            holders.push(holder);
        }

        let holder = &mut holders[index];
        let directory = self.users.now();
        holder
            .tokens
            .retain(|id| id != token && directory.tokens.values().any(|known| known.id == *id));
        holder.tokens.push(token.clone());
        Ok([
            self.key_from(&holder.seeds[0])?,
            self.key_from(&holder.seeds[1])?,
        ])
    }

    /// Regenerates one of the two keys for every holder. `slot` is 0 for the primary key.
    pub async fn regenerate_keys(
        &self,
        handle: &Arc<EndpointHandle>,
        slot: usize,
    ) -> Result<(), Error> {
        let _guard = self.settings_lock.lock().await;
        let mut changed = EndpointRecord::clone(&handle.now());
        let mut keys = self.keys_of(&handle.workspace, &changed)?;
        keys[slot] = new_secret();
        self.set_keys(&handle.workspace, &mut changed, keys).await?;
        let regenerate = |record: &mut EndpointRecord| {
            record.sealed = changed.sealed;
            record.key_hashes = changed.key_hashes;
            record.key_holders.retain(|holder| holder.ends_at.is_none());
            for holder in &mut record.key_holders {
                self.renew(holder, slot)?;
            }
            Ok(())
        };
        self.endpoints.change(handle, regenerate).await
    }

    pub async fn expire_keys_of_former_members(
        &self,
        handle: &Arc<EndpointHandle>,
    ) -> Result<Vec<String>, Error> {
        if let Some(former_member) = self.former_member_with_shared_keys(handle).await? {
            let _guard = self.settings_lock.lock().await;
            let mut changed = EndpointRecord::clone(&handle.now());
            let old = KeyHolder {
                user: former_member,
                hashes: changed.key_hashes.clone(),
                ..KeyHolder::default()
            };
            self.set_keys(
                &handle.workspace,
                &mut changed,
                [new_secret(), new_secret()],
            )
            .await?;
            let replace = |record: &mut EndpointRecord| {
                record.sealed = changed.sealed;
                record.key_hashes = changed.key_hashes;
                record.has_private_keys = true;
                record.key_holders.push(old);
                Ok(())
            };
            self.endpoints.change(handle, replace).await?;
        }
        self.expire_keys(handle, |holder| {
            self.users.has_left(&holder.user, &handle.workspace)
        })
        .await
    }

    /// An endpoint from store format 7 has shared keys, and only the audit list tells who has read
    /// them.
    async fn former_member_with_shared_keys(
        &self,
        handle: &EndpointHandle,
    ) -> Result<Option<String>, Error> {
        let record = handle.now();
        if record.has_private_keys || record.endpoint.is_batch {
            return Ok(None);
        }
        let users = self.users.now().users.keys().cloned().collect::<Vec<_>>();
        for user in users {
            if self.users.has_left(&user, &handle.workspace)
                && self
                    .has_read_keys(&user, &handle.workspace, &record.endpoint.name)
                    .await?
            {
                return Ok(Some(user));
            }
        }
        Ok(None)
    }

    async fn has_read_keys(
        &self,
        user: &str,
        workspace: &str,
        endpoint: &str,
    ) -> Result<bool, Error> {
        let reads_keys = |entry: &AuditEntry| {
            entry.outcome == "done"
                && ["GetCredentials", "RegenerateKey"].contains(&entry.action.as_str())
                && entry.target.split(' ').next() == Some(endpoint)
        };
        let mut before = i64::MAX;
        loop {
            let page = self
                .store
                .audit_entries(Some([workspace; 2]), user, before, 1000)
                .await?;
            let Some(last) = page.last() else {
                return Ok(false);
            };
            if page.iter().any(reads_keys) {
                return Ok(true);
            }
            before = last.id;
        }
    }

    pub async fn end_keys_read_with(&self, revoked: &[Token]) -> Result<Vec<String>, Error> {
        let endpoints: Vec<_> = self.endpoints.all.lock().values().cloned().collect();
        let mut notes = Vec::new();
        for handle in endpoints {
            let was_read_with_revoked = |holder: &KeyHolder| {
                revoked
                    .iter()
                    .any(|token| holder.tokens.contains(&token.id))
            };
            notes.extend(self.expire_keys(&handle, was_read_with_revoked).await?);
        }
        Ok(notes)
    }

    /// The keys expire after a grace period, since the team's applications may be using them.
    async fn expire_keys(
        &self,
        handle: &Arc<EndpointHandle>,
        ends: impl Fn(&KeyHolder) -> bool,
    ) -> Result<Vec<String>, Error> {
        let ends = |holder: &KeyHolder| holder.ends_at.is_none() && ends(holder);
        if !handle.now().key_holders.iter().any(ends) {
            return Ok(Vec::new());
        }
        let grace = self.config.endpoint_key_grace_seconds;
        let end = |record: &mut EndpointRecord| {
            let name = &record.endpoint.name;
            let workspace = &handle.workspace;
            let mut notes = Vec::new();
            for holder in record.key_holders.iter_mut().filter(|holder| ends(holder)) {
                holder.ends_at = Some(unix_millis() + i64::from(grace) * 1000);
                notes.push(format!(
                    "The keys of the endpoint {name} that {} has read end in {}. Give applications that use them another \
                     from `runyard online-endpoint get-credentials -n {name} -w {workspace}`. Regenerating either key ends \
                     them at once.",
                    holder.user,
                    text::seconds(grace.into())
                ));
            }
            Ok(notes)
        };
        self.endpoints.change(handle, end).await
    }

    /// Authenticates a request. Returns the caller whose buffer budget the request counts against.
    pub fn admit(&self, handle: &EndpointHandle, headers: &HeaderMap) -> Option<String> {
        let record = handle.now();
        let given = auth::presented(headers)?;
        let hash = hash_token(given);
        if record.endpoint.auth_mode().is_key() {
            let has_key = |holder: &&KeyHolder| {
                holder.hashes.contains(&hash)
                    && holder.ends_at.is_none_or(|end| end > unix_millis())
            };
            let holder = record
                .key_holders
                .iter()
                .find(has_key)
                .map(|holder| holder.user.clone());
            return holder.or_else(|| record.key_hashes.contains(&hash).then_some(hash));
        }

        let user = match given.splitn(4, '.').collect::<Vec<_>>()[..] {
            [_, expiry, made_with, user] => {
                let expires_at = expiry.parse().ok().filter(|at| *at > unix_millis())?;
                let keys = self.keys_of(&handle.workspace, &record).ok()?;
                let signed = token(&keys, expires_at, user, made_with);
                let is_revoked = !made_with.is_empty()
                    && !self
                        .users
                        .now()
                        .tokens
                        .values()
                        .any(|token| token.id == made_with);
                if hash_token(&signed) != hash || is_revoked {
                    return None;
                }
                user.to_owned()
            }
            _ => self.users.token_owner(&hash).ok()??.name.clone(),
        };
        (!self.users.has_left(&user, &handle.workspace)).then_some(user)
    }
}
