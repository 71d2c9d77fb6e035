//! Who the installation is, and where its schedulers are.

use runyard_proto::JoinToken;
use runyard_store::{Peer, Store};
use tokio::sync::watch;

pub(crate) const INSTALLATION_SETTING: &str = "installation";

/// What commands on this machine need to know of a scheduler.
#[derive(Clone, Default, PartialEq)]
pub struct LeaderStatus {
    /// Why it does not lead, if it does not.
    pub waits_for: Option<String>,
    /// Its own URL, and then the other schedulers' addresses.
    pub addresses: Vec<String>,
    pub fingerprint: String,
    pub installation: String,
}

pub(crate) struct Installation {
    pub id: String,
    pub fingerprint: String,
    /// The pin of the certificate that curl is shown.
    pub public_key_pin: String,
    /// The store's blob marker, as it was when the backend was checked against it.
    pub blob_mark: Option<String>,
    /// Where this machine reaches this process.
    pub url: String,
    pub own: Peer,
    /// Every scheduler of the installation, as last read.
    pub peers: watch::Sender<Vec<Peer>>,
    pub leader_status: watch::Sender<LeaderStatus>,
}

impl Installation {
    /// Where other machines find the installation's schedulers.
    pub fn addresses(&self) -> Vec<String> {
        self.with_other_schedulers(self.own.addresses.clone())
    }

    /// `node` is empty unless the secret is a node's own.
    pub fn token_for(&self, secret: String, node: String) -> JoinToken {
        JoinToken {
            addresses: self.addresses(),
            secret,
            installation: self.id.clone(),
            node,
            fingerprint: self.fingerprint.clone(),
            is_exposed: false,
        }
    }

    /// The same as [`Self::addresses`], for this machine.
    pub fn local_addresses(&self) -> Vec<String> {
        self.with_other_schedulers(vec![self.url.clone()])
    }

    fn with_other_schedulers(&self, mut addresses: Vec<String>) -> Vec<String> {
        let peers = self.peers.borrow();
        let others = peers.iter().filter(|peer| peer.id != self.own.id);
        for address in others.flat_map(|peer| &peer.addresses) {
            if !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        addresses
    }

    pub fn publish_leader_status(&self, waits_for: Option<String>) {
        let status = LeaderStatus {
            waits_for,
            addresses: self.local_addresses(),
            fingerprint: self.fingerprint.clone(),
            installation: self.id.clone(),
        };
        self.leader_status.send_if_modified(|current| {
            let changed = *current != status;
            *current = status;
            changed
        });
    }

    pub async fn read_peers(&self, store: &Store) -> runyard_store::Result<()> {
        let peers = store.peers().await?;
        let previous = self.peers.send_replace(peers.clone());
        if previous != peers {
            let LeaderStatus {
                waits_for,
                addresses,
                ..
            } = self.leader_status.borrow().clone();
            if !addresses.is_empty() {
                self.publish_leader_status(waits_for);
            }
        }
        Ok(())
    }

    /// The token in any scheduler's home is good for all of them.
    pub fn home_owner(&self, token_hash: &str) -> Option<String> {
        let peers = self.peers.borrow();
        let peer = peers.iter().find(|peer| peer.token_hash == token_hash)?;
        Some(peer.user.clone())
    }
}
