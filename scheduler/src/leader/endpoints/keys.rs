//! Who may call an online endpoint.

use std::sync::Arc;

use axum::http::HeaderMap;
use runyard_proto::{Credentials, Token, lock, refusal::refuse, text, unix_millis};
use tonic::{Code, Status};

use super::EndpointHandle;
use crate::{
    auth::{self, Principal, hash_token, new_secret},
    encryption,
    error::{OrUnavailable, vault_failure},
    leader::Leader,
    store::{EndpointRecord, KeyHolder},
};

const TOKEN_MILLISECONDS: i64 = 24 * 3600 * 1000;

/// The primary and the secondary.
pub(super) type Keys = [String; 2];

fn associated_data(workspace: &str, record: &EndpointRecord) -> String {
    format!(
        "keys of the endpoint {} of {workspace}",
        record.endpoint.name
    )
}

/// A token needs no row: it is its expiry and whose it is, signed with the primary key.
fn token([primary, _]: &Keys, expires_at: i64, user: &str, made_with: &str) -> String {
    let key = blake3::derive_key("runyard endpoint token", primary.as_bytes());
    let claims = format!("{expires_at}.{made_with}.{user}");
    format!("{}.{claims}", blake3::keyed_hash(&key, claims.as_bytes()))
}

impl Leader {
    fn keys_of(&self, workspace: &str, record: &EndpointRecord) -> Result<Keys, Status> {
        let hint = "`runyard batch-endpoint invoke` needs none";
        let none = || {
            refuse(
                Code::FailedPrecondition,
                "a batch endpoint has no keys",
                hint,
            )
        };
        let opened = encryption::open(
            &self.home,
            &associated_data(workspace, record),
            record.sealed.as_ref().ok_or_else(none)?,
        );
        let text = String::from_utf8_lossy(&opened.map_err(vault_failure)?).into_owned();
        Ok(<[_; 2]>::from(text.split_once(' ').unwrap_or_default()).map(Into::into))
    }

    pub(crate) async fn set_keys(
        &self,
        workspace: &str,
        record: &mut EndpointRecord,
        keys: Keys,
    ) -> Result<(), Status> {
        let sealed = encryption::seal(
            self,
            &associated_data(workspace, record),
            keys.join(" ").as_bytes(),
        )
        .await;
        (record.sealed, record.key_hashes) = (
            Some(sealed.map_err(vault_failure)?),
            keys.map(|it| hash_token(&it)).into(),
        );
        Ok(())
    }

    fn key_from(&self, seed: &str) -> Result<String, Status> {
        encryption::digest(&self.home, format!("endpoint key {seed}").as_bytes())
            .map_err(vault_failure)
    }

    fn renew(&self, holder: &mut KeyHolder, slot: usize) -> Result<(), Status> {
        holder.seeds.resize(2, String::new());
        holder.hashes.resize(2, String::new());
        holder.seeds[slot] = new_secret();
        holder.hashes[slot] = hash_token(&self.key_from(&holder.seeds[slot])?);
        Ok(())
    }

    pub(crate) async fn credentials_of(
        &self,
        kept: &Arc<EndpointHandle>,
        principal: &Principal,
    ) -> Result<Credentials, Status> {
        let (record, expires_at) = (kept.now(), unix_millis() + TOKEN_MILLISECONDS);
        let keys = self.keys_of(&kept.workspace, &record)?;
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
                self.change_endpoint(kept, |record| self.own_keys(record, &principal.name, token))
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
    ) -> Result<Keys, Status> {
        let holders = &mut record.key_holders;
        holders.retain(|holder| holder.ends_at.is_none_or(|end| end > unix_millis()));
        let associated_data = holders
            .iter()
            .position(|it| it.user == user && it.ends_at.is_none())
            .unwrap_or(holders.len());
        if associated_data == holders.len() {
            let mut holder = KeyHolder {
                user: user.into(),
                ..KeyHolder::default()
            };
            self.renew(&mut holder, 0)?;
            self.renew(&mut holder, 1)?;
            holders.push(holder);
        }
        let (holder, directory) = (&mut holders[associated_data], self.people.now());
        holder
            .tokens
            .retain(|id| id != token && directory.tokens.values().any(|known| known.id == *id));
        holder.tokens.push(token.clone());
        Ok([
            self.key_from(&holder.seeds[0])?,
            self.key_from(&holder.seeds[1])?,
        ])
    }

    /// Everyone's. `slot` is 0 for the primary key.
    pub(crate) async fn regenerate_keys(
        &self,
        kept: &Arc<EndpointHandle>,
        slot: usize,
    ) -> Result<(), Status> {
        let _turn = self.settings_lock.lock().await;
        let mut changed = EndpointRecord::clone(&kept.now());
        let mut keys = self.keys_of(&kept.workspace, &changed)?;
        keys[slot] = new_secret();
        self.set_keys(&kept.workspace, &mut changed, keys).await?;
        let regenerate = |record: &mut EndpointRecord| {
            (record.sealed, record.key_hashes) = (changed.sealed, changed.key_hashes);
            record.key_holders.retain(|holder| holder.ends_at.is_none());
            record
                .key_holders
                .iter_mut()
                .try_for_each(|holder| self.renew(holder, slot))
        };
        self.change_endpoint(kept, regenerate).await
    }

    pub(crate) async fn end_keys_of_leavers(
        &self,
        kept: &Arc<EndpointHandle>,
    ) -> Result<Vec<String>, Status> {
        if let Some(leaver) = self.leaver_with_shared_keys(kept).await? {
            let _turn = self.settings_lock.lock().await;
            let mut changed = EndpointRecord::clone(&kept.now());
            let old = KeyHolder {
                user: leaver,
                hashes: changed.key_hashes.clone(),
                ..KeyHolder::default()
            };
            self.set_keys(&kept.workspace, &mut changed, [new_secret(), new_secret()])
                .await?;
            let replace = |record: &mut EndpointRecord| {
                (record.sealed, record.key_hashes) = (changed.sealed, changed.key_hashes);
                record.has_private_keys = true;
                record.key_holders.push(old);
                Ok(())
            };
            self.change_endpoint(kept, replace).await?;
        }
        self.end_keys(kept, |holder| self.has_left(&holder.user, &kept.workspace))
            .await
    }

    /// The audit list tells who has read the keys of an endpoint from store format 7.
    async fn leaver_with_shared_keys(
        &self,
        kept: &EndpointHandle,
    ) -> Result<Option<String>, Status> {
        let record = kept.now();
        if record.has_private_keys || record.endpoint.is_batch {
            return Ok(None);
        }
        let users = self.people.now().users.keys().cloned().collect::<Vec<_>>();
        for user in users
            .into_iter()
            .filter(|user| self.has_left(user, &kept.workspace))
        {
            let mut before = i64::MAX;
            while let page = self
                .store
                .audit_entries(Some([&kept.workspace; 2]), &user, before, 1000)
                .await
                .or_unavailable()?
                && let Some(last) = page.last()
            {
                before = last.id;
                let is_reading =
                    |action: &str| ["GetCredentials", "RegenerateKey"].contains(&action);
                let readings = page
                    .iter()
                    .filter(|entry| entry.outcome == "done" && is_reading(&entry.action));
                if readings
                    .map(|entry| entry.target.split(' ').next())
                    .any(|name| name == Some(&record.endpoint.name))
                {
                    return Ok(Some(user));
                }
            }
        }
        Ok(None)
    }

    pub(crate) async fn end_keys_read_with(
        &self,
        revoked: &[Token],
    ) -> Result<Vec<String>, Status> {
        let endpoints: Vec<_> = lock(&self.endpoints.all).values().cloned().collect();
        let mut notes = Vec::new();
        for kept in endpoints {
            notes.extend(
                self.end_keys(&kept, |holder| {
                    revoked.iter().any(|it| holder.tokens.contains(&it.id))
                })
                .await?,
            );
        }
        Ok(notes)
    }

    /// Not at once, since the team's applications may be using them.
    async fn end_keys(
        &self,
        kept: &Arc<EndpointHandle>,
        ends: impl Fn(&KeyHolder) -> bool,
    ) -> Result<Vec<String>, Status> {
        let ends = |holder: &KeyHolder| holder.ends_at.is_none() && ends(holder);
        if !kept.now().key_holders.iter().any(ends) {
            return Ok(Vec::new());
        }
        let grace = self.config.endpoint_key_grace_seconds;
        let end = |record: &mut EndpointRecord| {
            let (name, workspace, mut notes) = (&record.endpoint.name, &kept.workspace, Vec::new());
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
        self.change_endpoint(kept, end).await
    }

    /// Returns whom its budget counts for.
    pub(super) fn admit(&self, kept: &EndpointHandle, headers: &HeaderMap) -> Option<String> {
        let (record, given) = (kept.now(), auth::presented(headers)?);
        let hash = hash_token(given);
        if record.endpoint.auth_mode().is_key() {
            let has_it = |holder: &&KeyHolder| {
                holder.hashes.contains(&hash)
                    && holder.ends_at.is_none_or(|end| end > unix_millis())
            };
            let holder = record
                .key_holders
                .iter()
                .find(has_it)
                .map(|holder| holder.user.clone());
            return holder.or_else(|| record.key_hashes.contains(&hash).then_some(hash));
        }
        let user = match given.splitn(4, '.').collect::<Vec<_>>()[..] {
            [_, expiry, made_with, user] => {
                let expires_at = expiry.parse().ok().filter(|at| *at > unix_millis())?;
                let signed = token(
                    &self.keys_of(&kept.workspace, &record).ok()?,
                    expires_at,
                    user,
                    made_with,
                );
                let is_revoked = !made_with.is_empty()
                    && !self
                        .people
                        .now()
                        .tokens
                        .values()
                        .any(|it| it.id == made_with);
                (hash_token(&signed) == hash && !is_revoked).then(|| user.to_owned())?
            }
            _ => auth::token_owner(self, &hash).ok()??.name.clone(),
        };
        (!self.has_left(&user, &kept.workspace)).then_some(user)
    }
}
