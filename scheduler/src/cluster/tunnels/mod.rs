//! The tunnels that agents have offered, and using one.

pub(crate) mod http;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use runyard_client::tunnel::{self, AsyncStream};
use runyard_planner::{NodeName, Planner, Run, RunId};
use runyard_proto::{AttemptId, Phase, TunnelFrame, TunnelOpening, tunnel_opening::Target};
use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinHandle,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{io::InspectReader, sync::CancellationToken};
use tonic::{Status, Streaming};

use crate::{cluster::planner_handle::PlannerHandle, error::Error};

const MAX_OFFERS: usize = 64;
/// For an agent to hear that tunnels are wanted, and to connect.
const TIMEOUT: Duration = Duration::from_secs(3);
/// Longer, since an interactive session has no other replica to fall back on.
pub(crate) const INTERACTIVE_TIMEOUT: Duration = Duration::from_secs(30);
/// For what was written just before a stream was dropped.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct TunnelPool(Mutex<HashMap<NodeName, Arc<NodeTunnels>>>);

#[derive(Default)]
struct NodeTunnels {
    is_wanted: watch::Sender<bool>,
    offers: Mutex<VecDeque<Offer>>,
    offered: Notify,
}

/// The two directions of a tunnel that is not in use yet.
struct Offer {
    incoming: Streaming<TunnelFrame>,
    outgoing: mpsc::Sender<TunnelFrame>,
}

impl NodeTunnels {
    /// Waits for an offer whose agent is still connected.
    async fn take_offer(&self) -> Offer {
        loop {
            let offered = self.offered.notified();
            let offer = self.offers.lock().pop_back();
            match offer {
                Some(offer) if offer.outgoing.is_closed() => {}
                Some(offer) => return offer,
                None => offered.await,
            }
        }
    }
}

/// One node's part of an attempt whose command is running.
#[derive(Clone, PartialEq)]
pub(crate) struct RankAddress {
    /// The node that has the agent. For a pool's node, that is its host.
    pub node: NodeName,
    pub attempt: AttemptId,
}

pub(crate) struct Tunnel {
    pub stream: Box<dyn AsyncStream>,
    /// Fails with NOT_FOUND if the target was not reached.
    pub ending: JoinHandle<Result<(), Status>>,
}

impl RankAddress {
    pub fn of(planner: &Planner, run: &Run, rank: u32) -> Option<Self> {
        let part = run
            .live_attempt()?
            .ranks
            .get(rank as usize)
            .filter(|part| part.phase == Phase::Running)?;
        let host = planner.node(&part.node)?.host.as_ref();
        Some(Self {
            node: host.unwrap_or(&part.node).clone(),
            attempt: AttemptId {
                run: run.id.0,
                number: run.attempts.len() as u32,
                rank,
            },
        })
    }
}

impl TunnelPool {
    fn of(&self, node: &NodeName) -> Arc<NodeTunnels> {
        self.0.lock().entry(node.clone()).or_default().clone()
    }

    /// Whether the node should offer tunnels. Most nodes never need to.
    pub fn demand(&self, node: &NodeName) -> watch::Receiver<bool> {
        self.of(node).is_wanted.subscribe()
    }

    pub fn register(
        &self,
        node: &NodeName,
        incoming: Streaming<TunnelFrame>,
    ) -> ReceiverStream<TunnelFrame> {
        let (outgoing, answer) = tunnel::frames();
        let tunnels = self.of(node);
        let mut offers = tunnels.offers.lock();
        offers.truncate(MAX_OFFERS - 1);
        offers.push_front(Offer { incoming, outgoing });
        tunnels.offered.notify_waiters();
        answer
    }

    /// Drops the node's offers, which may lead nowhere once its agent has gone silent.
    pub fn clear(&self, node: &NodeName) {
        if let Some(tunnels) = self.0.lock().get(node) {
            tunnels.offers.lock().clear();
        }
    }

    pub fn remove(&self, node: &NodeName) {
        self.0.lock().remove(node);
    }

    /// Fails with NOT_FOUND.
    pub async fn open(&self, address: &RankAddress, target: Target) -> Result<Tunnel, Error> {
        self.open_within(TIMEOUT, address, target).await
    }

    pub async fn open_within(
        &self,
        timeout: Duration,
        address: &RankAddress,
        target: Target,
    ) -> Result<Tunnel, Error> {
        let tunnels = self.of(&address.node);
        tunnels
            .is_wanted
            .send_if_modified(|is_wanted| !std::mem::replace(is_wanted, true));
        let timed_out = |_| Error::not_found(format!("its node {} does not answer", address.node));
        let Offer { incoming, outgoing } = tokio::time::timeout(timeout, tunnels.take_offer())
            .await
            .map_err(timed_out)?;

        let opening = TunnelOpening {
            attempt: Some(address.attempt),
            target: Some(target),
            place: None,
        };
        let (own, stream) = tunnel::pipe();
        // A server that hangs would otherwise keep the tunnel of each request that has been given
        // up.
        let dropped = CancellationToken::new();
        let guard = dropped.clone().drop_guard();
        // The closure does nothing but own the guard, so that the guard is dropped with the stream.
        let stream = Box::new(InspectReader::new(stream, move |_: &[u8]| _ = &guard));
        let drained = async move {
            dropped.cancelled().await;
            tokio::time::sleep(DRAIN_TIMEOUT).await;
        };
        let carry = async move {
            tokio::select! {
                ended = tunnel::splice(own, Some(opening), incoming, &outgoing) => ended,
                () = drained => Ok(()),
            }
        };
        Ok(Tunnel {
            stream,
            ending: tokio::spawn(carry),
        })
    }
}

impl PlannerHandle {
    /// `None` while the command is not running there.
    pub async fn address_of(&self, run: RunId, rank: u32) -> Result<Option<RankAddress>, Error> {
        self.read(move |planner| RankAddress::of(planner, planner.run(run)?, rank))
            .await
    }
}
