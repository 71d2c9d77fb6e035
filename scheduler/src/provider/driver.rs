//! Carries out the planner's effects, one at a time for each node, and tells the planner how they went.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use runyard_planner::{Effect, Input, Node, NodeName, NodeState, Snapshot};
use tokio::task::JoinHandle;

use super::{CreateNodeRequest, KUBERNETES, LOCAL, Provider, kubernetes};
use crate::{Shared, auth, store::TokenOwner};

const MAX_RETRY_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct Driver {
    shared: Arc<Shared>,
    /// Each node's latest operation, for which the next one waits.
    latest: HashMap<NodeName, JoinHandle<Option<()>>>,
}

impl Driver {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            latest: HashMap::new(),
        }
    }

    /// Adopts this machine's stored nodes, and deletes any other, which would have leaked.
    /// Returns what the planner must hear of the nodes that are not here.
    pub async fn take_over(&mut self, stored: &Snapshot) -> anyhow::Result<Vec<Input>> {
        let shared = self.shared.clone();
        let local_computes: HashSet<_> = stored
            .computes
            .iter()
            .filter(|compute| compute.policy.provider.as_deref() == Some(LOCAL))
            .map(|compute| &compute.name)
            .collect();
        let mut unlisted: HashSet<_> = stored
            .nodes
            .iter()
            .filter(|node| local_computes.contains(&node.compute))
            .map(|node| node.name.clone())
            .collect();
        for node in shared.providers.local.list().await? {
            if unlisted.remove(&node) {
                shared.providers.local.adopt(&node);
            } else {
                self.carry_out(Effect::DeleteNode {
                    node,
                    provider: LOCAL.into(),
                });
            }
        }

        // An unlisted node may be on another scheduler's machine, and starting it again would then duplicate it.
        let is_alone = shared.peers.borrow().len() == 1;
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
        Ok(unlisted.into_iter().map(report_missing).collect())
    }

    pub fn carry_out(&mut self, effect: Effect) {
        self.latest.retain(|_, operation| !operation.is_finished());
        let (Effect::CreateNode { node, .. } | Effect::DeleteNode { node, .. }) = &effect;
        let node = node.clone();
        let shared = self.shared.clone();
        let previous = self.latest.remove(&node);
        let operation = async move {
            if let Some(previous) = previous {
                let _ = previous.await;
            }
            match effect {
                Effect::CreateNode { node, provider } => create(&shared, node, &provider).await,
                Effect::DeleteNode { node, provider } => delete(&shared, node, &provider).await,
            }
        };
        self.latest.insert(node, self.shared.spawn(operation));
    }
}

async fn create(shared: &Arc<Shared>, node: NodeName, provider: &str) {
    tracing::info!(%node, provider, "creating a node");
    if let Err(error) = try_create(shared, &node, provider).await {
        let error = format!("{error:#}");
        tracing::warn!(%node, error, "a node could not be created");
        shared
            .planner
            .send(Input::NodeFailedToStart { node, error })
            .await;
    }
}

async fn try_create(shared: &Arc<Shared>, node: &NodeName, provider: &str) -> anyhow::Result<()> {
    let _permit = match shared.providers.commands.get(provider) {
        Some(command) => Some(command.creations.acquire().await?),
        None => None,
    };
    let name = node.clone();
    // The node's agent may have connected since a restart asked for the node again.
    let is_wanted = |node: &&Node| matches!(node.state, NodeState::Starting { .. });
    let compute = shared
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
    let compute = shared.computes.get(compute.as_str()).unwrap_or_default();

    let secret = auth::new_secret();
    let owner = TokenOwner::Node(node.clone());
    shared
        .store
        .add_token(&auth::hash_token(&secret), &owner, None)
        .await?;

    let request = CreateNodeRequest {
        node: node.clone(),
        compute,
        secret,
    };
    match provider {
        KUBERNETES => kubernetes::create(shared, request).await,
        _ => shared.providers.get(provider)?.create(request).await,
    }
}

/// Never gives up, since a machine that is left costs money.
async fn delete(shared: &Shared, node: NodeName, provider: &str) {
    tracing::info!(%node, provider, "releasing a node");
    let mut pause = Duration::from_secs(1);
    let delete = || async {
        match provider {
            KUBERNETES => kubernetes::delete(shared, &node).await,
            _ => shared.providers.get(provider)?.delete(&node).await,
        }
    };
    while let Err(error) = delete().await {
        let error = format!("{error:#}");
        tracing::warn!(%node, error, "a node could not be released yet");
        shared.agents.set_release_error(&node, error);
        tokio::time::sleep(pause).await;
        pause = MAX_RETRY_PAUSE.min(pause * 2);
    }
    shared.planner.send(Input::NodeDeleted(node)).await;
}

/// Compares each command provider's list with the planner's, now and then. A `create` that timed out may yet make its
/// machine, and a cloud takes machines away.
pub(crate) fn spawn_reconcilers(shared: &Arc<Shared>) {
    kubernetes::keep_watching(shared);
    for name in shared.providers.commands.keys() {
        let owned = shared.clone();
        let name = name.clone();
        shared.spawn(async move {
            loop {
                if let Err(error) = reconcile(&owned, &name).await {
                    tracing::warn!(
                        provider = name,
                        error = format!("{error:#}"),
                        "cannot look for leaked machines"
                    );
                }
                tokio::time::sleep(owned.providers.commands[&name].list_interval()).await;
            }
        });
    }
}

async fn reconcile(shared: &Shared, name: &str) -> anyhow::Result<()> {
    let provider = &shared.providers.commands[name];
    let provider_name = name.to_owned();
    // The planner is asked before the listing for what may be missing, and after it for what may be too many.
    let is_silent = |node: &&Node| matches!(node.state, NodeState::Unreachable { .. });
    let silent: Vec<_> = shared
        .planner
        .read(move |planner| {
            planner
                .nodes_from(&provider_name)
                .filter(is_silent)
                .map(|node| node.name.clone())
                .collect()
        })
        .await?;
    let made = provider.made_before_last_listing();
    let listed = provider.list().await?;

    // The planner ignores this unless the node is still starting.
    for node in made.into_iter().filter(|node| !listed.contains(node)) {
        let error = format!("the machine of {node} ended before its agent connected");
        shared
            .planner
            .send(Input::NodeFailedToStart { node, error })
            .await;
    }
    for node in silent.into_iter().filter(|node| !listed.contains(node)) {
        shared.planner.send(Input::NodeVanished(node)).await;
    }

    let leaked: Vec<_> = shared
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
