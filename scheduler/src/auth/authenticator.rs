//! From a call's token to its caller.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::{Body, Bytes},
    http::HeaderMap,
};
use parking_lot::Mutex;
use runyard_planner::NodeName;
use runyard_proto::MAX_MESSAGE_BYTES;
use runyard_store::Store;
use runyard_text as text;

use super::{
    Caller, TOKEN_HINT, hash_token, presented,
    rate_limiter::RateLimiter,
    users::{Principal, Users},
};
use crate::{
    budget::{self, BodyError, Budget, Permit},
    error::Error,
    installation::Installation,
};

pub(crate) struct Authenticator {
    users: Arc<Users>,
    store: Store,
    installation: Arc<Installation>,
    nodes: Mutex<KnownNodes>,
    rate_limiter: RateLimiter,
    last_call: Mutex<Instant>,
    /// The bytes of the requests that are being answered.
    bodies: Budget,
}

/// Spares the store a query on every call.
#[derive(Default)]
struct KnownNodes {
    by_hash: HashMap<String, NodeName>,
    /// Counts calls of `forget_node`: a token that was read before a removal must not be cached
    /// after it.
    removals: u64,
}

impl Authenticator {
    pub fn new(
        users: Arc<Users>,
        store: Store,
        installation: Arc<Installation>,
        max_calls_per_second: u32,
    ) -> Self {
        Self {
            users,
            store,
            installation,
            nodes: Mutex::default(),
            rate_limiter: RateLimiter::new(max_calls_per_second),
            last_call: Mutex::new(Instant::now()),
            bodies: Budget::new(32 * MAX_MESSAGE_BYTES, 8 * MAX_MESSAGE_BYTES),
        }
    }

    pub async fn identify(&self, headers: &HeaderMap) -> Result<Caller, Error> {
        let token = presented(headers).ok_or_else(|| {
            Error::unauthenticated("this call needs a token").with_hint(TOKEN_HINT)
        })?;
        let caller = self.look_up(hash_token(token)).await?;
        if let Caller::User(principal) = &caller {
            self.rate_limiter.count_call(&principal.name)?;
        }
        self.note_activity();
        Ok(caller)
    }

    async fn look_up(&self, hash: String) -> Result<Caller, Error> {
        let (node, removals) = {
            let nodes = self.nodes.lock();
            (nodes.by_hash.get(&hash).cloned(), nodes.removals)
        };
        if let Some(node) = node {
            return Ok(Caller::Node(node));
        }
        if let Some(principal) = self.users.token_owner(&hash)? {
            return Ok(Caller::User(principal));
        }

        let owner = self.store.find_token(&hash).await?;
        let Some(caller) = owner.map(Caller::from) else {
            // A standby may have only just started.
            self.installation.read_peers(&self.store).await?;
            let invalid = || {
                Error::unauthenticated(
                    "the token is not valid for this scheduler, or has been revoked",
                )
                .with_hint(TOKEN_HINT)
            };
            return self
                .users
                .token_owner(&hash)?
                .map(Caller::User)
                .ok_or_else(invalid);
        };

        let mut nodes = self.nodes.lock();
        if let Caller::Node(node) = &caller
            && nodes.removals == removals
        {
            nodes.by_hash.insert(hash, node.clone());
        }
        Ok(caller)
    }

    /// For plain HTTP, which only users call.
    pub async fn http_user(&self, headers: &HeaderMap) -> Result<Principal, Error> {
        match self.identify(headers).await? {
            Caller::User(principal) => Ok(principal),
            _ => Err(Error::permission_denied("this call needs a user's token")),
        }
    }

    pub fn forget_node(&self, node: &NodeName) {
        let mut nodes = self.nodes.lock();
        nodes.by_hash.retain(|_, name| name != node);
        nodes.removals += 1;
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
        *self.last_call.lock() = Instant::now();
    }

    pub fn quiet_for(&self) -> Duration {
        self.last_call.lock().elapsed()
    }
}
