//! What creates and releases a compute's nodes.

pub(crate) mod command;
pub(crate) mod join_script;
pub(crate) mod kubernetes;
pub(crate) mod local;

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use async_trait::async_trait;
use runyard_planner::NodeName;
use runyard_proto::ComputeSpec;
use tokio::sync::Semaphore;

/// A machine to create.
pub(crate) struct CreateNodeRequest {
    pub node: NodeName,
    pub compute: ComputeSpec,
    /// The node's credential.
    pub secret: String,
}

/// Every call can be repeated: a node's name is its idempotency key.
#[async_trait]
pub(crate) trait Provider: Send + Sync {
    /// Returns once the machine is on its way.
    async fn create(&self, request: CreateNodeRequest) -> anyhow::Result<()>;

    /// Returns once nothing of the node is left.
    async fn delete(&self, node: &NodeName) -> anyhow::Result<()>;

    /// Limits the creations at once. A creation waits for its permit before the planner is asked
    /// whether the node is still wanted.
    fn creation_permits(&self) -> Option<&Semaphore> {
        None
    }

    /// For a provider whose machines can leak or vanish unnoticed.
    fn inventory(&self) -> Option<&dyn Inventory> {
        None
    }

    /// Called when a term begins, before the planner runs, with the provider's stored nodes. An
    /// error ends the term.
    async fn take_over(&self, _stored: HashSet<NodeName>) -> anyhow::Result<Takeover> {
        Ok(Takeover::default())
    }

    /// Starts the provider's own background tasks, once the planner runs.
    fn start(self: Arc<Self>) {}

    /// Replaces the node's agent with one of this scheduler's release, if the node is this
    /// provider's and the provider can. The node's runs go on.
    fn upgrade_agent(&self, _node: &NodeName) {}
}

/// A provider's list of machines, which the node controller compares with the planner's nodes.
#[async_trait]
pub(crate) trait Inventory: Send + Sync {
    /// Fails rather than leave a machine out. A listed machine that is no node is deleted.
    async fn list(&self) -> anyhow::Result<Vec<NodeName>>;

    fn list_interval(&self) -> Duration;

    /// The machines that were created long enough ago to be in the next list. A cloud may take a
    /// while to list a new machine.
    fn overdue(&self) -> Vec<NodeName>;
}

/// Where a provider's machines differ from its stored nodes.
#[derive(Default)]
pub(crate) struct Takeover {
    /// Machines that are no stored node.
    pub leaked: Vec<NodeName>,
    /// Stored nodes whose machines this scheduler cannot find.
    pub missing: HashSet<NodeName>,
}

/// Every provider, by name. A pool is none, since the planner carves its nodes itself.
#[derive(Default)]
pub(crate) struct Providers(BTreeMap<String, Arc<dyn Provider>>);

impl Providers {
    pub fn insert(&mut self, name: &str, provider: Arc<dyn Provider>) {
        self.0.insert(name.into(), provider);
    }

    pub fn get(&self, name: &str) -> anyhow::Result<&dyn Provider> {
        let provider = self.0.get(name).map(Arc::as_ref);
        provider
            .with_context(|| format!("config.toml no longer has the provider {name}; put it back"))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Arc<dyn Provider>)> {
        self.0
            .iter()
            .map(|(name, provider)| (name.as_str(), provider))
    }

    /// Only the agents on this machine can be upgraded from here.
    pub fn upgrade_if_local(&self, node: &NodeName) {
        for provider in self.0.values() {
            provider.upgrade_agent(node);
        }
    }
}
