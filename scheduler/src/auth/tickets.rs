//! One-time secrets that sign a browser in, so that no lasting token is ever part of a URL.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use runyard_store::new_secret;

use super::{
    hash_token,
    users::{Principal, Users},
};
use crate::error::Error;

pub(crate) const TICKET_PREFIX: &str = "ticket_";
const LIFETIME: Duration = Duration::from_secs(600);
const MAX_PER_USER: usize = 100;

/// The unused tickets, by their hashes.
#[derive(Default)]
pub(crate) struct Tickets(Mutex<HashMap<String, Ticket>>);

struct Ticket {
    issued_at: Instant,
    /// Of the token that asked for the ticket.
    token_hash: String,
}

impl Ticket {
    fn is_fresh(&self) -> bool {
        self.issued_at.elapsed() < LIFETIME
    }
}

impl Tickets {
    pub fn issue(&self, token: &str) -> Result<String, Error> {
        let mut unused = self.0.lock();
        let token_hash = hash_token(token);
        unused.retain(|_, ticket| ticket.is_fresh());
        let of_token = unused
            .values()
            .filter(|ticket| ticket.token_hash == token_hash);
        if of_token.count() >= MAX_PER_USER {
            let message = format!("{MAX_PER_USER} links to the page have not been used");
            return Err(Error::resource_exhausted(message)
                .with_hint("use one of them, or wait ten minutes"));
        }
        let ticket = format!("{TICKET_PREFIX}{}", new_secret());
        let issued_at = Instant::now();
        unused.insert(
            hash_token(&ticket),
            Ticket {
                issued_at,
                token_hash,
            },
        );
        Ok(ticket)
    }

    /// `None` also if the token that asked for the ticket has been revoked since.
    pub fn redeem(&self, users: &Users, ticket: &str) -> Result<Option<Principal>, Error> {
        match self.take(ticket) {
            Some(token_hash) => users.token_owner(&token_hash),
            None => Ok(None),
        }
    }

    /// Uses up the ticket, and returns the hash of the token that asked for it.
    pub fn take(&self, ticket: &str) -> Option<String> {
        self.0
            .lock()
            .remove(&hash_token(ticket))
            .filter(Ticket::is_fresh)
            .map(|ticket| ticket.token_hash)
    }
}
