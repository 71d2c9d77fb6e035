//! The tunnels that agents have offered, and using one.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
    time::Duration,
};

use runyard_client::tunnel::{self, AsyncStream};
use runyard_planner::{NodeName, Planner, Run};
use runyard_proto::{AttemptId, Phase, TunnelFrame, TunnelOpening, lock, tunnel_opening::Target};
use tokio::{
    sync::{Notify, mpsc, watch},
    task::JoinHandle,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{io::InspectReader, sync::CancellationToken};
use tonic::{Status, Streaming};

const MAX_OFFERS: usize = 64;
/// For an agent to hear that tunnels are wanted, and to connect.
const TIMEOUT: Duration = Duration::from_secs(3);
/// A person has no other replica to turn to.
pub(crate) const INTERACTIVE_TIMEOUT: Duration = Duration::from_secs(30);
/// For what was written just before a stream was dropped.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct TunnelPool(Mutex<HashMap<NodeName, Arc<IdleTunnel>>>);

#[derive(Default)]
struct IdleTunnel {
    is_wanted: watch::Sender<bool>,
    offers: Mutex<VecDeque<(Streaming<TunnelFrame>, mpsc::Sender<TunnelFrame>)>>,
    offered: Notify,
}

/// One node's part of an attempt whose command is running.
#[derive(Clone, PartialEq)]
pub(crate) struct RankAddress {
    /// The one with the agent: of a pool's node, its host.
    pub node: NodeName,
    pub attempt: AttemptId,
}

pub(crate) struct Tunnel {
    pub stream: Box<dyn AsyncStream>,
    /// It fails with NOT_FOUND if nothing was reached.
    pub ending: JoinHandle<Result<(), Status>>,
}

impl RankAddress {
    pub fn of(planner: &Planner, run: &Run, rank: u32) -> Option<Self> {
        let part = run
            .live_attempt()?
            .ranks
            .get(rank as usize)
            .filter(|part| part.phase == Phase::Running)?;
        Some(Self {
            node: planner
                .node(&part.node)?
                .host
                .as_ref()
                .unwrap_or(&part.node)
                .clone(),
            attempt: AttemptId {
                run: run.id.0,
                number: run.attempts.len() as u32,
                rank,
            },
        })
    }
}

impl TunnelPool {
    fn of(&self, node: &NodeName) -> Arc<IdleTunnel> {
        lock(&self.0).entry(node.clone()).or_default().clone()
    }

    /// Whether the node should offer any. Most never need to.
    pub fn demand(&self, node: &NodeName) -> watch::Receiver<bool> {
        self.of(node).is_wanted.subscribe()
    }

    pub fn register(
        &self,
        node: &NodeName,
        incoming: Streaming<TunnelFrame>,
    ) -> ReceiverStream<TunnelFrame> {
        let ((outgoing, answer), berth) = (tunnel::frames(), self.of(node));
        let mut offers = lock(&berth.offers);
        offers.truncate(MAX_OFFERS - 1);
        offers.push_front((incoming, outgoing));
        berth.offered.notify_waiters();
        answer
    }

    /// Those of an agent that has gone silent may lead nowhere.
    pub fn clear(&self, node: &NodeName) {
        lock(&self.0)
            .get(node)
            .into_iter()
            .for_each(|berth| lock(&berth.offers).clear());
    }

    pub fn remove(&self, node: &NodeName) {
        lock(&self.0).remove(node);
    }

    /// Fails with NOT_FOUND.
    pub async fn open(&self, address: &RankAddress, target: Target) -> Result<Tunnel, Status> {
        self.open_within(TIMEOUT, address, target).await
    }

    pub async fn open_within(
        &self,
        retry_budget: Duration,
        address: &RankAddress,
        target: Target,
    ) -> Result<Tunnel, Status> {
        let berth = self.of(&address.node);
        berth
            .is_wanted
            .send_if_modified(|is_wanted| !std::mem::replace(is_wanted, true));
        let take = async {
            loop {
                let offered = berth.offered.notified();
                let offer = lock(&berth.offers).pop_back();
                match offer {
                    Some((_, outgoing)) if outgoing.is_closed() => {}
                    Some(offer) => return offer,
                    None => offered.await,
                }
            }
        };
        let silent = |_| Status::not_found(format!("its node {} does not answer", address.node));
        let (incoming, outgoing) = tokio::time::timeout(retry_budget, take)
            .await
            .map_err(silent)?;
        let opening = TunnelOpening {
            attempt: Some(address.attempt),
            target: Some(target),
            place: None,
        };
        let (own, stream) = tunnel::pipe();
        // A server that hangs would otherwise keep the tunnel of each request that has been given up.
        let dropped = CancellationToken::new();
        let guard = dropped.clone().drop_guard();
        let stream = Box::new(InspectReader::new(stream, move |_: &[u8]| _ = &guard));
        let carry = async move {
            tokio::select! {
                ended = tunnel::splice(own, Some(opening), incoming, &outgoing) => ended,
                () = async { dropped.cancelled().await; tokio::time::sleep(DRAIN_TIMEOUT).await } => Ok(()),
            }
        };
        Ok(Tunnel {
            stream,
            ending: tokio::spawn(carry),
        })
    }
}
