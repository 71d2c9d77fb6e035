//! Join tokens, and the credentials of the machines that join.

use std::sync::Arc;

use runyard_planner::{ComputeName, NodeName, Refusal};
use runyard_proto::*;
use runyard_store::{TokenOwner, new_secret};

use super::{Nodes, machine_for_planner};
use crate::{
    auth, cluster::planner_handle::JoiningMachine, error::Error,
    providers::join_script::join_script,
};

const DEFAULT_LIFETIME_SECONDS: u64 = 24 * 3600;
const MIN_CREDENTIAL: usize = 32;

impl Nodes {
    pub async fn create_join_token(
        &self,
        request: CreateJoinTokenRequest,
    ) -> Result<CreateJoinTokenResponse, Error> {
        self.require_attached(&request.compute).await?;
        let expires_at = auth::expiry(request.lifetime_seconds, DEFAULT_LIFETIME_SECONDS)?;
        let token = self.installation.token_for(new_secret(), String::new());
        let owner = TokenOwner::Joining(request.compute.into());
        self.store
            .add_token(&auth::hash_token(&token.secret), &owner, Some(expires_at))
            .await?;
        Ok(CreateJoinTokenResponse {
            token: token.to_text(),
            expires_at,
            public_key_pin: self.installation.public_key_pin.clone(),
            script: join_script(&self.installation, &token),
        })
    }

    pub async fn revoke_join_tokens(
        &self,
        request: RevokeJoinTokensRequest,
    ) -> Result<RevokeJoinTokensResponse, Error> {
        let compute = &request.compute;
        self.require_attached(compute).await?;
        let count = self.store.revoke_join_tokens(compute).await?;
        Ok(RevokeJoinTokensResponse { count })
    }

    pub async fn join(
        &self,
        compute: ComputeName,
        request: JoinRequest,
    ) -> Result<JoinResponse, Error> {
        let JoinRequest {
            credential,
            name,
            machine,
        } = request;
        runyard_spec::names::node(&name).map_err(Error::invalid)?;
        let machine = machine_for_planner(&machine.unwrap_or_default());
        let joining = JoiningMachine {
            compute,
            name,
            machine,
            credential_hash: hash_of(&credential)?,
        };
        let node = self.planner.join(joining).await?;
        tracing::info!(%node, "a machine has joined");
        Ok(JoinResponse {
            node: node.to_string(),
        })
    }

    pub async fn renew_credential(
        self: &Arc<Self>,
        node: NodeName,
        request: RenewRequest,
    ) -> Result<RenewResponse, Error> {
        let service = self.clone();
        let hash = hash_of(&request.credential)?;
        // On a task of its own, so that the old token is forgotten although the caller hangs up.
        let replace = async move {
            let replaced = service.store.replace_credentials(&node, &hash).await;
            service.authenticator.forget_node(&node);
            replaced
        };
        tokio::spawn(replace).await??;
        Ok(RenewResponse {})
    }

    async fn require_attached(&self, compute: &str) -> Result<(), Error> {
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
}

fn hash_of(credential: &str) -> Result<String, Error> {
    if credential.trim().len() < MIN_CREDENTIAL {
        return Err(Error::invalid(format!(
            "a credential has at least {MIN_CREDENTIAL} characters"
        )));
    }
    Ok(auth::hash_token(credential))
}
