//! Join tokens.

use runyard_planner::{ComputeName, Refusal};
use runyard_proto::{CreateJoinTokenRequest, CreateJoinTokenResponse};
use runyard_store::{TokenOwner, new_secret};

use super::ComputesApi;
use crate::{
    auth,
    error::{Error, OrUnavailable},
    providers::join_script::join_script,
};

const DEFAULT_LIFETIME_SECONDS: u64 = 24 * 3600;

impl ComputesApi {
    pub async fn require_attached(&self, compute: &str) -> Result<(), Error> {
        let compute = ComputeName::from(compute);
        self.planner
            .read(|planner| planner.check_join(compute))
            .await?
            .map_err(|refusal| match refusal {
                Refusal::UnknownCompute(ref name) => {
                    let hint = format!(
                        "create it with `runyard compute create --name {name} --type attached`"
                    );
                    Error::not_found(refusal.to_string()).with_hint(hint)
                }
                other => Error::from(other),
            })
    }

    pub async fn new_join_token(
        &self,
        request: CreateJoinTokenRequest,
    ) -> Result<CreateJoinTokenResponse, Error> {
        self.require_attached(&request.compute).await?;
        let expires_at = auth::expiry(request.lifetime_seconds, DEFAULT_LIFETIME_SECONDS)?;
        let token = self.installation.token_for(new_secret(), String::new());
        let owner = TokenOwner::Joining(request.compute.into());
        self.store
            .add_token(&auth::hash_token(&token.secret), &owner, Some(expires_at))
            .await
            .or_unavailable()?;
        Ok(CreateJoinTokenResponse {
            token: token.to_text(),
            expires_at,
            public_key_pin: self.installation.public_key_pin.clone(),
            script: join_script(&self.installation, &token),
        })
    }
}
