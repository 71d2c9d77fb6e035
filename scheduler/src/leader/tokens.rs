//! Making a user's token.

use runyard_proto::{refusal::refuse, *};
use tonic::{Code, Status};

use super::Leader;
use crate::{auth, error::OrUnavailable};

const USUAL_LIFETIME_SECONDS: u64 = 90 * 24 * 3600;
const MOST_TOKENS_EACH: usize = 200;

impl Leader {
    pub(crate) async fn issue_token(
        &self,
        person: &auth::Person,
        request: CreateTokenRequest,
    ) -> Result<CreateTokenResponse, Status> {
        let CreateTokenRequest { user, description, lifetime_seconds } = request;
        let user = if user.is_empty() { person.name.clone() } else { user };
        if user != person.name || person.service_account {
            person.require_admin("make a token for a service account or for another user")?;
            self.known_user(&user)?;
        }
        let (created_at, mut expires_at) = (unix_millis(), auth::expiry(lifetime_seconds, USUAL_LIFETIME_SECONDS)?);
        // A stolen token could otherwise renew itself for ever.
        if let Some(own) = person.expires_at.filter(|_| !person.admin) {
            expires_at = expires_at.min(own);
        }
        if self.people.now().tokens.values().filter(|it| it.user == user && it.expires_at > created_at).count()
            >= MOST_TOKENS_EACH
        {
            return Err(refuse(
                Code::FailedPrecondition,
                format!("{user} has {MOST_TOKENS_EACH} tokens"),
                "revoke some with `runyard token revoke`",
            ));
        }
        let (secret, id) = (format!("runyard_{}", auth::new_secret()), auth::new_secret()[..12].to_owned());
        let token = Token { id, user, description: text::shorten(&description, 200).into(), created_at, expires_at };
        let (store, hash, stored) = (self.store.clone(), auth::hash_token(&secret), token.clone());
        auth::People::change(&self.0, async move { store.add_user_token(&hash, &stored).await.or_unavailable() })
            .await?;
        let login = self.token_for(secret.clone(), String::new()).to_text();
        Ok(CreateTokenResponse { token: Some(token), secret, login })
    }

    pub(crate) fn known_user(&self, name: &str) -> Result<User, Status> {
        let hint = "see `runyard user list`, or add one with `runyard user create`";
        self.people
            .now()
            .users
            .get(name)
            .cloned()
            .ok_or_else(|| refuse(Code::NotFound, format!("there is no user named {name}"), hint))
    }
}
