//! What a machine fetches to become a node: a script, and the program itself.

use axum::{
    Router,
    body::Body,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use runyard_planner::{ComputeName, Refusal};
use runyard_proto::{CreateJoinTokenRequest, CreateJoinTokenResponse};
use tokio_util::io::ReaderStream;

use crate::{
    auth::{self, Caller},
    error::{Error, ErrorKind, OrUnavailable},
    leader::Leader,
    provider::join_script,
    store::TokenOwner,
};

const DEFAULT_LIFETIME_SECONDS: u64 = 24 * 3600;

pub(in crate::api) fn routes(leader: Leader) -> Router {
    Router::new()
        .route("/join.sh", get(script))
        .route("/runyard", get(program))
        .with_state(leader)
}

fn refusal(error: Error) -> (StatusCode, String) {
    let code = match error.kind() {
        ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
        ErrorKind::PermissionDenied => StatusCode::FORBIDDEN,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (code, format!("{}\n", error.message()))
}

async fn script(
    State(leader): State<Leader>,
    headers: HeaderMap,
) -> Result<String, (StatusCode, String)> {
    let caller = auth::identify(&leader, &headers).await.map_err(refusal)?;
    let (Caller::Joining(_), Some(secret)) = (caller, auth::presented(&headers)) else {
        return Err(refusal(Error::permission_denied(
            "this needs a compute's join token",
        )));
    };
    let token = leader.token_for(secret.into(), String::new());
    Ok(join_script(&leader, &token))
}

/// Serves the binary that is running, even if its file has been replaced since: an agent must not be newer than its scheduler.
async fn program(
    State(leader): State<Leader>,
    headers: HeaderMap,
) -> Result<Response, (StatusCode, String)> {
    auth::identify(&leader, &headers).await.map_err(refusal)?;
    let file = tokio::fs::File::open("/proc/self/exe")
        .await
        .or_unavailable()
        .map_err(refusal)?;
    let size = file
        .metadata()
        .await
        .or_unavailable()
        .map_err(refusal)?
        .len();
    let body = Body::from_stream(ReaderStream::with_capacity(file, 256 << 10));
    Ok(([(header::CONTENT_LENGTH, size)], body).into_response())
}

impl Leader {
    pub(in crate::api) async fn require_attached(&self, compute: &str) -> Result<(), Error> {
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

    pub(in crate::api) async fn new_join_token(
        &self,
        request: CreateJoinTokenRequest,
    ) -> Result<CreateJoinTokenResponse, Error> {
        self.require_attached(&request.compute).await?;
        let expires_at = auth::expiry(request.lifetime_seconds, DEFAULT_LIFETIME_SECONDS)?;
        let token = self.token_for(auth::new_secret(), String::new());
        let owner = TokenOwner::Joining(request.compute.into());
        self.store
            .add_token(&auth::hash_token(&token.secret), &owner, Some(expires_at))
            .await
            .or_unavailable()?;
        Ok(CreateJoinTokenResponse {
            token: token.to_text(),
            expires_at,
            public_key_pin: self.public_key_pin.clone(),
            script: join_script(self, &token),
        })
    }
}
