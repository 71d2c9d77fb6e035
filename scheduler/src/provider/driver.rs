//! Carries out the planner's effects, one at a time for each node, and tells it how they went.

use std::{collections::HashMap, sync::Arc, time::Duration};

use runyard_planner::{Effect, Input, Node, NodeName};
use runyard_proto::JoinToken;
use tokio::task::JoinHandle;

use crate::{Shared, auth};

const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub(crate) struct Driver {
    shared: Arc<Shared>,
    /// Each node's latest operation, for which the next one waits.
    latest: HashMap<NodeName, JoinHandle<()>>,
}

impl Driver {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, latest: HashMap::new() }
    }

    /// Adopts the machines of `known` nodes, and deletes any other, which would have leaked.
    pub async fn take_over(&mut self, known: &[Node]) -> anyhow::Result<()> {
        for (name, provider) in &self.shared.clone().providers.0 {
            for node in provider.list().await? {
                if known.iter().any(|known| known.name == node) {
                    provider.adopt(&node);
                } else {
                    self.carry_out(Effect::DeleteNode { node, provider: (*name).into() });
                }
            }
        }
        Ok(())
    }

    pub fn carry_out(&mut self, effect: Effect) {
        self.latest.retain(|_, operation| !operation.is_finished());
        let (Effect::CreateNode { node, .. } | Effect::DeleteNode { node, .. }) = &effect;
        let (node, shared) = (node.clone(), self.shared.clone());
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
        self.latest.insert(node, tokio::spawn(operation));
    }
}

async fn create(shared: &Shared, node: NodeName, provider: &str) {
    tracing::info!(%node, provider, "creating a node");
    let token = JoinToken {
        addresses: vec![shared.url.clone()],
        secret: auth::new_secret(),
        installation: shared.installation.clone(),
        node: node.to_string(),
    };
    let created = async {
        shared.store.add_node_token(&node, &auth::hash_token(&token.secret)).await?;
        shared.providers.get(provider)?.create(&node, &token).await
    };
    if let Err(error) = created.await {
        let error = format!("{error:#}");
        tracing::warn!(%node, error, "a node could not be created");
        shared.engine.tell(Input::NodeFailedToStart { node, error }).await;
    }
}

/// Never gives up, since a machine that is left costs money.
async fn delete(shared: &Shared, node: NodeName, provider: &str) {
    tracing::info!(%node, provider, "releasing a node");
    let mut pause = Duration::from_secs(1);
    while let Err(error) = async { shared.providers.get(provider)?.delete(&node).await }.await {
        let error = format!("{error:#}");
        tracing::warn!(%node, error, "a node could not be released yet");
        shared.fleet.set_release_error(&node, error);
        tokio::time::sleep(pause).await;
        pause = LONGEST_RETRY.min(pause * 2);
    }
    shared.engine.tell(Input::NodeDeleted(node)).await;
}
