//! A token on every call.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use runyard_planner::NodeName;
use runyard_proto::{blob, refusal::refuse};
use tonic::{Code, Status};

use crate::{Shared, error::OrUnavailable, wakers::lock};

#[derive(Clone, Debug)]
pub(crate) enum Caller {
    User(String),
    Node(NodeName),
}

pub(crate) struct Gate {
    /// By the token's hash, to spare the store a query on every call.
    known: Mutex<HashMap<String, Caller>>,
    last_call: Mutex<Instant>,
}

/// 256 random bits.
pub fn new_secret() -> String {
    blob::hash(&rand::random::<[u8; 32]>())
}

/// Tokens are random, so a fast hash gives nothing away.
pub(crate) fn hash_token(token: &str) -> String {
    blob::hash(token.trim().as_bytes())
}

impl Default for Gate {
    fn default() -> Self {
        Self { known: Mutex::default(), last_call: Mutex::new(Instant::now()) }
    }
}

impl Gate {
    pub fn forget_node(&self, node: &NodeName) {
        lock(&self.known).retain(|_, caller| !matches!(caller, Caller::Node(name) if name == node));
    }

    pub fn note_activity(&self) {
        *lock(&self.last_call) = Instant::now();
    }

    pub fn quiet_for(&self) -> Duration {
        lock(&self.last_call).elapsed()
    }
}

/// Wraps every route, so that none can be added without it.
pub(crate) async fn require_token(State(shared): State<Arc<Shared>>, mut request: Request, next: Next) -> Response {
    let header = request.headers().get("authorization").and_then(|value| value.to_str().ok());
    let token =
        header.and_then(|header| header.split_once(' ')).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let caller = identify(&shared, token.map(|(_, token)| token)).await;
    match caller.and_then(|caller| admit(caller, request.uri().path())) {
        Ok(caller) => {
            shared.gate.note_activity();
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(status) => status.into_http(),
    }
}

async fn identify(shared: &Shared, token: Option<&str>) -> Result<Caller, Status> {
    const HINT: &str =
        "send `authorization: Bearer TOKEN`, with the content of the file `token` in the scheduler's home";
    let hash = hash_token(token.ok_or_else(|| refuse(Code::Unauthenticated, "this call needs a token", HINT))?);
    if let Some(caller) = lock(&shared.gate.known).get(&hash) {
        return Ok(caller.clone());
    }
    let caller = shared.store.find_token(&hash).await.or_unavailable()?;
    let caller =
        caller.ok_or_else(|| refuse(Code::Unauthenticated, "the token is not valid for this scheduler", HINT))?;
    lock(&shared.gate.known).insert(hash, caller.clone());
    Ok(caller)
}

fn admit(caller: Caller, path: &str) -> Result<Caller, Status> {
    let for_agents = path.starts_with("/runyard.v1.Agents/");
    let allowed = match caller {
        Caller::User(_) => !for_agents,
        Caller::Node(_) => for_agents || path.starts_with("/runyard.v1.Blobs/"),
    };
    if allowed { Ok(caller) } else { Err(Status::permission_denied("this kind of token cannot make this call")) }
}

pub(crate) fn user<T>(request: &tonic::Request<T>) -> Result<String, Status> {
    match request.extensions().get() {
        Some(Caller::User(name)) => Ok(name.clone()),
        _ => Err(Status::permission_denied("this call needs a user's token")),
    }
}

pub(crate) fn node<T>(request: &tonic::Request<T>) -> Result<NodeName, Status> {
    match request.extensions().get() {
        Some(Caller::Node(name)) => Ok(name.clone()),
        _ => Err(Status::permission_denied("this call needs an agent's token")),
    }
}
