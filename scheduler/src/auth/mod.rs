//! A token on every call: whose it is, and what they may do.

pub(crate) mod authenticator;
mod rate_limiter;
pub(crate) mod tickets;
pub(crate) mod users;

use axum::http::HeaderMap;
use runyard_planner::{ComputeName, NodeName};
use runyard_proto::blob;
use runyard_store::TokenOwner;

use self::users::Principal;
use crate::error::Error;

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

pub(crate) fn presented(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers
        .get("authorization")?
        .to_str()
        .ok()?
        .split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// For a token that came in a request's body. A token that is not a valid header value counts as
/// absent.
pub(crate) fn bearing(token: &str) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if let Ok(value) = format!("Bearer {token}").parse() {
        headers.insert(axum::http::header::AUTHORIZATION, value);
    }
    headers
}
