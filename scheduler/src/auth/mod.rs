//! A token on every call: whose it is, and what they may do.

mod blobs;
mod guard;
#[cfg(test)]
mod manual;
mod people;
mod rules;
mod tickets;

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use axum::{
    body::{Body, Bytes},
    http::HeaderMap,
};
use runyard_planner::{ComputeName, NodeName};
use runyard_proto::{MAX_MESSAGE_BYTES, blob, lock, text};

use crate::{
    ProcessState, Shared,
    budget::{self, BodyError, Budget, Permit},
    error::{Error, OrUnavailable},
    store::TokenOwner,
};

pub(crate) use self::{
    blobs::blob_access,
    guard::{API, Audited, Target, audit, concluded, describe, require_token},
    people::{Principal, Users, principal_named, token_owner, until_revoked},
    tickets::{TICKET_PREFIX, Tickets},
};

pub(crate) const TOKEN_HINT: &str = "use `runyard login`, or send `authorization: Bearer TOKEN` with a token from `runyard token create` \
     or the content of the file `token` in the scheduler's home";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Caller {
    User(Principal),
    Node(NodeName),
    /// A machine with a compute's join token.
    Joining(ComputeName),
}

impl Caller {
    /// The caller's name in the audit list.
    pub fn name(&self) -> String {
        match self {
            Self::User(principal) => principal.name.clone(),
            Self::Node(node) => format!("node {node}"),
            Self::Joining(compute) => format!("join token of {compute}"),
        }
    }
}

impl From<TokenOwner> for Caller {
    fn from(owner: TokenOwner) -> Self {
        match owner {
            TokenOwner::Node(node) => Self::Node(node),
            TokenOwner::Joining(compute) => Self::Joining(compute),
        }
    }
}

pub(crate) struct Gate {
    nodes: Mutex<KnownNodes>,
    /// When each user's current second began, and their calls in it.
    rates: Mutex<HashMap<String, (Instant, u32)>>,
    last_call: Mutex<Instant>,
    /// The bytes of the requests that are being answered.
    bodies: Budget,
}

/// Spares the store a query on every call.
#[derive(Default)]
struct KnownNodes {
    by_hash: HashMap<String, NodeName>,
    /// Counts calls of `forget_node`: a token that was read before a removal must not be cached after it.
    removals: u64,
}

/// 256 random bits.
pub fn new_secret() -> String {
    blob::hash(&rand::random::<[u8; 32]>())
}

/// When a token that is made now expires. A lifetime of 0 means `default_seconds`.
pub(crate) fn expiry(lifetime_seconds: u64, default_seconds: u64) -> Result<i64, Error> {
    const MAX_SECONDS: u64 = 3650 * 24 * 3600;
    let seconds = if lifetime_seconds == 0 {
        default_seconds
    } else {
        lifetime_seconds
    };
    if seconds > MAX_SECONDS {
        return Err(Error::invalid("a token lasts at most 3650 days"));
    }
    Ok(runyard_proto::unix_millis() + seconds as i64 * 1000)
}

/// Tokens are random, so a fast hash gives nothing away.
pub(crate) fn hash_token(token: &str) -> String {
    blob::hash(token.trim().as_bytes())
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            nodes: Mutex::default(),
            rates: Mutex::default(),
            last_call: Mutex::new(Instant::now()),
            bodies: Budget::new(32 * MAX_MESSAGE_BYTES, 8 * MAX_MESSAGE_BYTES),
        }
    }
}

impl Gate {
    pub fn forget_node(&self, node: &NodeName) {
        let mut nodes = lock(&self.nodes);
        nodes.by_hash.retain(|_, name| name != node);
        nodes.removals += 1;
    }

    fn count_call(&self, user: &str, limit: u32) -> Result<(), Error> {
        let mut rates = lock(&self.rates);
        let (since, calls) = rates.entry(user.into()).or_insert((Instant::now(), 0));
        if since.elapsed() >= Duration::from_secs(1) {
            *since = Instant::now();
            *calls = 0;
        }
        *calls = calls.saturating_add(1);
        if *calls <= limit {
            return Ok(());
        }
        let hint =
            "try again in a second, or raise `max_calls_per_second` in the scheduler's config.toml";
        Err(Error::resource_exhausted(format!(
            "{user} has made more than {limit} calls in a second"
        ))
        .with_hint(hint))
    }

    pub async fn read_body(&self, caller: &str, body: Body) -> Result<(Bytes, Permit), Error> {
        budget::read_body(body, MAX_MESSAGE_BYTES, &self.bodies, caller)
            .await
            .map_err(|error| match error {
                BodyError::OverBudget => {
                    let message =
                        format!("the scheduler is busy with other large requests of {caller}");
                    Error::unavailable(message).with_hint("try again")
                }
                BodyError::TooLarge => Error::invalid(format!(
                    "a request has at most {}",
                    text::bytes(MAX_MESSAGE_BYTES as u64)
                )),
                BodyError::BrokeOff => {
                    Error::unavailable("the request broke off").with_hint("try again")
                }
            })
    }

    pub fn note_activity(&self) {
        *lock(&self.last_call) = Instant::now();
    }

    pub fn quiet_for(&self) -> Duration {
        lock(&self.last_call).elapsed()
    }
}

pub(crate) fn presented(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers
        .get("authorization")?
        .to_str()
        .ok()?
        .split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// For a token that came in a request's body. A token that is not a valid header value counts as absent.
pub(crate) fn bearing(token: &str) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let Ok(value) = format!("Bearer {token}").parse() {
        headers.insert(axum::http::header::AUTHORIZATION, value);
    }
    headers
}

/// The token in any scheduler's home is good for all of them.
pub(crate) fn home_owner(process: &ProcessState, hash: &str) -> Option<String> {
    process
        .peers
        .borrow()
        .iter()
        .find(|peer| peer.token_hash == hash)
        .map(|peer| peer.user.clone())
}

pub(crate) async fn identify(shared: &Shared, headers: &HeaderMap) -> Result<Caller, Error> {
    let token = presented(headers)
        .ok_or_else(|| Error::unauthenticated("this call needs a token").with_hint(TOKEN_HINT))?;
    let caller = look_up(shared, hash_token(token)).await?;
    if let Caller::User(principal) = &caller {
        shared
            .gate
            .count_call(&principal.name, shared.config.max_calls_per_second)?;
    }
    shared.gate.note_activity();
    Ok(caller)
}

async fn look_up(shared: &Shared, hash: String) -> Result<Caller, Error> {
    let (node, removals) = {
        let nodes = lock(&shared.gate.nodes);
        (nodes.by_hash.get(&hash).cloned(), nodes.removals)
    };
    if let Some(node) = node {
        return Ok(Caller::Node(node));
    }
    if let Some(principal) = people::token_owner(shared, &hash)? {
        return Ok(Caller::User(principal));
    }

    let owner = shared.store.find_token(&hash).await.or_unavailable()?;
    let Some(caller) = owner.map(Caller::from) else {
        // A standby may have only just started.
        shared.read_peers(&shared.store).await.or_unavailable()?;
        let invalid = || {
            Error::unauthenticated("the token is not valid for this scheduler, or has been revoked")
                .with_hint(TOKEN_HINT)
        };
        return people::token_owner(shared, &hash)?
            .map(Caller::User)
            .ok_or_else(invalid);
    };

    let mut nodes = lock(&shared.gate.nodes);
    if let Caller::Node(node) = &caller
        && nodes.removals == removals
    {
        nodes.by_hash.insert(hash, node.clone());
    }
    Ok(caller)
}

/// For plain HTTP, which only users call.
pub(crate) async fn http_user(shared: &Shared, headers: &HeaderMap) -> Result<Principal, Error> {
    match identify(shared, headers).await? {
        Caller::User(principal) => Ok(principal),
        _ => Err(Error::permission_denied("this call needs a user's token")),
    }
}

pub(crate) fn caller<T>(request: &tonic::Request<T>) -> Result<Caller, Error> {
    request
        .extensions()
        .get()
        .cloned()
        .ok_or_else(|| Error::unauthenticated("this call needs a token"))
}

pub(crate) fn joining<T>(request: &tonic::Request<T>) -> Result<ComputeName, Error> {
    match request.extensions().get() {
        Some(Caller::Joining(compute)) => Ok(compute.clone()),
        _ => Err(Error::permission_denied(
            "this call needs a compute's join token",
        )),
    }
}

pub(crate) fn user<T>(request: &tonic::Request<T>) -> Result<Principal, Error> {
    match request.extensions().get() {
        Some(Caller::User(principal)) => Ok(principal.clone()),
        _ => Err(Error::permission_denied("this call needs a user's token")),
    }
}

pub(crate) fn node<T>(request: &tonic::Request<T>) -> Result<NodeName, Error> {
    match request.extensions().get() {
        Some(Caller::Node(name)) => Ok(name.clone()),
        _ => Err(Error::permission_denied("this call needs an agent's token")),
    }
}
