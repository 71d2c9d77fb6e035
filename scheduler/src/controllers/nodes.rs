//! Carries out the planner's effects, one at a time for each node, and tells the planner how they
//! went.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use backon::{ExponentialBuilder, Retryable};
use runyard_planner::{Effect, Input, Node, NodeName, NodeState, Snapshot};
use runyard_store::{Store, TokenOwner, new_secret};
use tokio::{sync::mpsc, task::JoinHandle};

use crate::{
    auth,
    cluster::{agents::AgentRegistry, compute_cache::ComputeCache, planner_handle::PlannerHandle},
    installation::Installation,
    providers::{CreateNodeRequest, Inventory, Provider, Providers, local::AgentExit},
    term::Term,
};

const MAX_RETRY_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct Driver {
    controller: Arc<NodeController>,
    /// Each node's latest operation, for which the next one waits.
    latest: HashMap<NodeName, JoinHandle<Option<()>>>,
}

impl Driver {
    pub fn new(controller: Arc<NodeController>) -> Self {
        Self {
            controller,
            latest: HashMap::new(),
        }
    }

    /// Hands each provider its stored nodes, and deletes the machines that have leaked. Returns
    /// what the planner must hear of the nodes that are missing.
    pub async fn take_over(&mut self, stored: &Snapshot) -> anyhow::Result<Vec<Input>> {
        let controller = self.controller.clone();
        let mut missing = Vec::new();
        for (name, provider) in controller.providers.iter() {
            let takeover = provider.take_over(stored_nodes_from(stored, name)).await?;
            for node in takeover.leaked {
                self.carry_out(Effect::DeleteNode {
                    node,
                    provider: name.into(),
                });
            }
            missing.extend(takeover.missing);
        }

        // A missing node may be on another scheduler's machine, and starting it again would then
        // duplicate it.
        let is_alone = controller.installation.peers.borrow().len() == 1;
        let report_missing = |node| {
            if is_alone {
                Input::NodeVanished(node)
            } else {
                Input::NodeFailedToStart {
                    node,
                    error: "another scheduler took over meanwhile".into(),
                }
            }
        };
        Ok(missing.into_iter().map(report_missing).collect())
    }

    pub fn carry_out(&mut self, effect: Effect) {
        self.latest.retain(|_, operation| !operation.is_finished());
        let (Effect::CreateNode { node, .. } | Effect::DeleteNode { node, .. }) = &effect;
        let node = node.clone();
        let controller = self.controller.clone();
        let previous = self.latest.remove(&node);
        let operation = async move {
            if let Some(previous) = previous {
                let _ = previous.await;
            }
            match effect {
                Effect::CreateNode { node, provider } => controller.create(node, &provider).await,
                Effect::DeleteNode { node, provider } => controller.delete(node, &provider).await,
            }
        };
        self.latest
            .insert(node, self.controller.term.spawn(operation));
    }
}

fn stored_nodes_from(stored: &Snapshot, provider: &str) -> HashSet<NodeName> {
    let computes: HashSet<_> = stored
        .computes
        .iter()
        .filter(|compute| compute.policy.provider.as_deref() == Some(provider))
        .map(|compute| &compute.name)
        .collect();
    stored
        .nodes
        .iter()
        .filter(|node| computes.contains(&node.compute))
        .map(|node| node.name.clone())
        .collect()
}

/// The planner takes notice of an exit only if the node has never connected.
pub(crate) async fn report_exits(mut exits: mpsc::Receiver<AgentExit>, planner: PlannerHandle) {
    while let Some(AgentExit { node, error }) = exits.recv().await {
        planner.send(Input::NodeFailedToStart { node, error }).await;
    }
}

/// Has providers create and delete machines.
pub(crate) struct NodeController {
    pub installation: Arc<Installation>,
    pub term: Term,
    pub store: Store,
    pub planner: PlannerHandle,
    pub agents: Arc<AgentRegistry>,
    pub compute_cache: Arc<ComputeCache>,
    pub providers: Arc<Providers>,
}

impl NodeController {
    async fn create(&self, node: NodeName, provider: &str) {
        tracing::info!(%node, provider, "creating a node");
        if let Err(error) = self.try_create(&node, provider).await {
            let error = format!("{error:#}");
            tracing::warn!(%node, error, "a node could not be created");
            self.planner
                .send(Input::NodeFailedToStart { node, error })
                .await;
        }
    }

    async fn try_create(&self, node: &NodeName, provider: &str) -> anyhow::Result<()> {
        let provider = self.providers.get(provider);
        let permits = provider
            .as_ref()
            .ok()
            .and_then(|provider| provider.creation_permits());
        let _permit = match permits {
            Some(permits) => Some(permits.acquire().await?),
            None => None,
        };

        let name = node.clone();
        // The node's agent may have connected since a restart asked for the node again.
        let is_wanted = |node: &&Node| matches!(node.state, NodeState::Starting { .. });
        let compute = self
            .planner
            .read(move |planner| {
                planner
                    .node(&name)
                    .filter(is_wanted)
                    .map(|node| node.compute.clone())
            })
            .await?;
        let Some(compute) = compute else {
            return Ok(());
        };
        let compute = self.compute_cache.get(compute.as_str()).unwrap_or_default();

        let secret = new_secret();
        let owner = TokenOwner::Node(node.clone());
        self.store
            .add_token(&auth::hash_token(&secret), &owner, None)
            .await?;

        let request = CreateNodeRequest {
            node: node.clone(),
            compute,
            secret,
        };
        provider?.create(request).await
    }

    /// Never gives up, since a machine that is left costs money.
    async fn delete(&self, node: NodeName, provider: &str) {
        tracing::info!(%node, provider, "releasing a node");
        let delete = || async { self.providers.get(provider)?.delete(&node).await };
        let for_ever = ExponentialBuilder::new()
            .with_min_delay(Duration::from_secs(1))
            .with_max_delay(MAX_RETRY_PAUSE)
            .without_max_times();
        let note_failure = |error: &anyhow::Error, _| {
            let error = format!("{error:#}");
            tracing::warn!(%node, error, "a node could not be released yet");
            self.agents.set_release_error(&node, error);
        };
        if delete.retry(for_ever).notify(note_failure).await.is_ok() {
            self.planner.send(Input::NodeDeleted(node)).await;
        }
    }

    /// Starts the providers' own tasks, and a reconciler for each provider that has an inventory.
    pub fn spawn_reconcilers(self: &Arc<Self>) {
        for (name, provider) in self.providers.iter() {
            provider.clone().start();
            let reconciler = self.clone().keep_reconciling(name.into(), provider.clone());
            self.term.spawn(reconciler);
        }
    }

    /// Compares the provider's list with the planner's, now and then. A `create` that timed out may
    /// yet make its machine, and a cloud takes machines away.
    async fn keep_reconciling(self: Arc<Self>, name: String, provider: Arc<dyn Provider>) {
        let Some(inventory) = provider.inventory() else {
            return;
        };
        loop {
            if let Err(error) = self.reconcile(&name, &*provider, inventory).await {
                tracing::warn!(
                    provider = name,
                    error = format!("{error:#}"),
                    "cannot look for leaked machines"
                );
            }
            tokio::time::sleep(inventory.list_interval()).await;
        }
    }

    async fn reconcile(
        &self,
        name: &str,
        provider: &dyn Provider,
        inventory: &dyn Inventory,
    ) -> anyhow::Result<()> {
        let provider_name = name.to_owned();
        // The planner is asked before the listing for what may be missing, and after it for what
        // may be too many.
        let is_silent = |node: &&Node| matches!(node.state, NodeState::Unreachable { .. });
        let silent: Vec<_> = self
            .planner
            .read(move |planner| {
                planner
                    .nodes_from(&provider_name)
                    .filter(is_silent)
                    .map(|node| node.name.clone())
                    .collect()
            })
            .await?;
        let overdue = inventory.overdue();
        let listed = inventory.list().await?;

        // The planner ignores this unless the node is still starting.
        for node in overdue.into_iter().filter(|node| !listed.contains(node)) {
            let error = format!("the machine of {node} ended before its agent connected");
            self.planner
                .send(Input::NodeFailedToStart { node, error })
                .await;
        }
        for node in silent.into_iter().filter(|node| !listed.contains(node)) {
            self.planner.send(Input::NodeVanished(node)).await;
        }

        let leaked: Vec<_> = self
            .planner
            .read(|planner| {
                listed
                    .into_iter()
                    .filter(|node| planner.node(node).is_none())
                    .collect()
            })
            .await?;
        let delete = async |node: NodeName| {
            tracing::warn!(%node, provider = name, "deleting a machine that is no node");
            provider.delete(&node).await
        };
        let results = futures::future::join_all(leaked.into_iter().map(delete)).await;
        results.into_iter().collect()
    }
}
