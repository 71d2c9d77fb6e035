//! The `Secrets` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::Request;

use super::{Reply, caller, reply};
use crate::services::secrets::Secrets;

pub(crate) struct SecretsApi {
    pub secrets: Arc<Secrets>,
}

#[tonic::async_trait]
impl secrets_server::Secrets for SecretsApi {
    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Reply<Secret> {
        let principal = caller::user(&request)?;
        reply(self.secrets.set(&principal, request.into_inner()).await)
    }

    async fn list_secrets(
        &self,
        request: Request<ListSecretsRequest>,
    ) -> Reply<ListSecretsResponse> {
        reply(self.secrets.list(request.into_inner()).await)
    }

    async fn delete_secret(
        &self,
        request: Request<DeleteSecretRequest>,
    ) -> Reply<DeleteSecretResponse> {
        let principal = caller::user(&request)?;
        reply(self.secrets.delete(&principal, request.into_inner()).await)
    }
}
