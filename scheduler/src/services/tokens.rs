//! Making, listing and revoking users' tokens.

use std::sync::Arc;

use runyard_proto::*;
use runyard_store::{Store, new_secret};
use runyard_text as text;

use crate::{
    auth::{
        self,
        tickets::Tickets,
        users::{Principal, Users},
    },
    error::Error,
    installation::Installation,
    services::endpoints::keys::EndpointKeys,
};

const USUAL_LIFETIME_SECONDS: u64 = 90 * 24 * 3600;
const PAGE_LIFETIME_SECONDS: i64 = 30 * 24 * 3600;
const MAX_TOKENS_PER_USER: usize = 200;

/// Users' tokens.
pub(crate) struct Tokens {
    pub installation: Arc<Installation>,
    pub store: Store,
    pub users: Arc<Users>,
    pub tickets: Arc<Tickets>,
    pub endpoint_keys: Arc<EndpointKeys>,
}

impl Tokens {
    pub async fn issue(
        self: &Arc<Self>,
        principal: &Principal,
        request: CreateTokenRequest,
    ) -> Result<CreateTokenResponse, Error> {
        let CreateTokenRequest {
            user,
            description,
            lifetime_seconds,
        } = request;
        let user = if user.is_empty() {
            principal.name.clone()
        } else {
            user
        };
        if user != principal.name || principal.service_account {
            principal.require_admin("make a token for a service account or for another user")?;
            self.users.known_user(&user)?;
        }

        let created_at = unix_millis();
        let mut expires_at = auth::expiry(lifetime_seconds, USUAL_LIFETIME_SECONDS)?;
        // A stolen token could otherwise renew itself for ever.
        if !principal.admin
            && let Some(own) = principal.expires_at
        {
            expires_at = expires_at.min(own);
        }

        let live_tokens = self
            .users
            .now()
            .tokens
            .values()
            .filter(|token| token.user == user && token.expires_at > created_at)
            .count();
        if live_tokens >= MAX_TOKENS_PER_USER {
            return Err(Error::failed_precondition(format!(
                "{user} has {MAX_TOKENS_PER_USER} tokens"
            ))
            .with_hint("revoke some with `runyard token revoke`"));
        }

        let secret = format!("runyard_{}", new_secret());
        let id = new_secret()[..12].to_owned();
        let description = text::shorten(&description, 200).into();
        let mut token = Token {
            id,
            user,
            description,
            created_at,
            expires_at,
            made_with: Vec::new(),
        };
        let tokens = self.clone();
        let hash = auth::hash_token(&secret);
        let creator = principal.token.clone();
        // The creating token is looked up under the same lock as revocations, so that none of them
        // misses the new token.
        let add = async move {
            token.made_with = tokens.lineage(creator)?;
            tokens.store.add_user_token(&hash, &token).await?;
            Ok(token)
        };
        let token = self.users.change(add).await?;

        let login = self
            .installation
            .token_for(secret.clone(), String::new())
            .to_text();
        Ok(CreateTokenResponse {
            token: Some(token),
            secret,
            login,
        })
    }

    /// The token that the web page keeps.
    pub async fn issue_for_page(
        self: &Arc<Self>,
        principal: &Principal,
    ) -> Result<CreateTokenResponse, Error> {
        let seconds_left = principal
            .expires_at
            .map_or(PAGE_LIFETIME_SECONDS, |at| (at - unix_millis()) / 1000);
        let lifetime_seconds = seconds_left.clamp(1, PAGE_LIFETIME_SECONDS) as u64;
        let request = CreateTokenRequest {
            description: "the web page".into(),
            lifetime_seconds,
            ..CreateTokenRequest::default()
        };
        self.issue(principal, request).await
    }

    /// `token` is the secret that the principal has presented.
    pub fn issue_ticket(
        &self,
        principal: &Principal,
        token: &str,
    ) -> Result<CreateTicketResponse, Error> {
        if principal.service_account {
            principal.require_admin("make a token for a service account")?;
        }
        let ticket = self.tickets.issue(token)?;
        Ok(CreateTicketResponse { ticket })
    }

    pub fn list(&self, principal: &Principal, request: ListTokensRequest) -> ListTokensResponse {
        let wanted = &request.user;
        let is_listed = |token: &&Token| {
            (principal.admin || token.user == principal.name)
                && (wanted.is_empty() || token.user == *wanted)
        };
        let mut tokens: Vec<_> = self
            .users
            .now()
            .tokens
            .values()
            .filter(is_listed)
            .cloned()
            .collect();
        tokens.sort_by_key(|token| (token.user.clone(), token.created_at));
        ListTokensResponse { tokens }
    }

    /// Returns the token that the request names, with the reply.
    pub async fn revoke(
        self: &Arc<Self>,
        principal: &Principal,
        request: RevokeTokenRequest,
    ) -> Result<(Token, RevokeTokenResponse), Error> {
        let directory = self.users.now();
        let found = directory.tokens.iter().find(|(_, token)| {
            token.id == request.id && (principal.admin || token.user == principal.name)
        });
        // The id may be a secret that was given by mistake, so the message does not repeat it.
        let unknown = || {
            Error::not_found("no token of yours has that id").with_hint("see `runyard token list`")
        };
        let (_, token) = found.ok_or_else(unknown)?;

        let revoked = self.revoke_with_descendants(&token.id).await?;
        let others = revoked.iter().filter(|other| other.id != token.id);
        let mut notes: Vec<_> = others
            .map(|Token { id, user, .. }| {
                format!("The token {id} of {user} was made with it, and is revoked too.")
            })
            .collect();
        if !request.signs_out {
            notes.extend(self.endpoint_keys.end_keys_read_with(&revoked).await?);
        }
        Ok((token.clone(), RevokeTokenResponse { notes }))
    }

    /// The token's id, and the ids of the tokens that it descends from and that still exist.
    fn lineage(&self, id: Option<String>) -> Result<Vec<String>, Error> {
        let Some(id) = id else { return Ok(Vec::new()) };
        let directory = self.users.now();
        let find = |id: &String| directory.tokens.values().find(|token| token.id == *id);
        let revoked = || {
            Error::permission_denied("the token that asked for it has been revoked")
                .with_hint("sign in, and start it again")
        };
        let token = find(&id).ok_or_else(revoked)?;
        let ancestors = token
            .made_with
            .iter()
            .filter(|ancestor| find(ancestor).is_some());
        let mut lineage = vec![id];
        lineage.extend(ancestors.cloned());
        Ok(lineage)
    }

    /// Returns every token that was revoked.
    pub async fn revoke_with_descendants(self: &Arc<Self>, id: &str) -> Result<Vec<Token>, Error> {
        let tokens = self.clone();
        let id = id.to_owned();
        let revoke = async move {
            let all = tokens.users.now().tokens.clone().into_iter();
            let (hashes, revoked): (Vec<_>, _) = all
                .filter(|(_, token)| token.id == id || token.made_with.contains(&id))
                .unzip();
            tokens.store.remove_user_tokens(&hashes).await?;
            Ok(revoked)
        };
        self.users.change(revoke).await
    }
}
