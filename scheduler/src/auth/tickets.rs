//! One-time secrets that sign a browser in, so that no lasting token is ever part of a URL.

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use runyard_proto::{lock, refusal::refuse};
use tonic::{Code, Status};

use super::{Principal, hash_token, new_secret, people};
use crate::Shared;

pub(crate) const TICKET_PREFIX: &str = "ticket_";
const LIFETIME: Duration = Duration::from_secs(600);
const MAX_PER_USER: usize = 100;

/// By hash: when each was made, and the hash of the token that asked for it.
#[derive(Default)]
pub(crate) struct Tickets(Mutex<HashMap<String, (Instant, String)>>);

impl Tickets {
    pub fn issue(&self, token: &str) -> Result<String, Status> {
        let (mut open, asker) = (lock(&self.0), hash_token(token));
        open.retain(|_, (made, _)| made.elapsed() < LIFETIME);
        if open.values().filter(|(_, other)| *other == asker).count() >= MAX_PER_USER {
            let message = format!("{MAX_PER_USER} links to the page have not been used");
            return Err(refuse(
                Code::ResourceExhausted,
                message,
                "use one of them, or wait ten minutes",
            ));
        }
        let ticket = format!("{TICKET_PREFIX}{}", new_secret());
        open.insert(hash_token(&ticket), (Instant::now(), asker));
        Ok(ticket)
    }

    /// `None` also if the token that asked for it has been revoked since.
    pub fn redeem(&self, shared: &Shared, ticket: &str) -> Result<Option<Principal>, Status> {
        self.take(ticket)
            .map_or(Ok(None), |asker| people::token_owner(shared, &asker))
    }

    /// Returns the hash of the token that asked for it.
    pub fn take(&self, ticket: &str) -> Option<String> {
        lock(&self.0)
            .remove(&hash_token(ticket))
            .filter(|(made, _)| made.elapsed() < LIFETIME)
            .map(|(_, asker)| asker)
    }
}
