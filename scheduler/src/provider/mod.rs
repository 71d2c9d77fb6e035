//! What creates and releases a compute's nodes.

mod driver;
mod local;

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use runyard_planner::NodeName;
use runyard_proto::{Capacity, JoinToken};

pub(crate) use self::{driver::Driver, local::LocalProvider};

pub(crate) const LOCAL: &str = "local";

/// Every call can be repeated: a node's name is its idempotency key.
#[async_trait]
pub(crate) trait Provider: Send + Sync {
    /// What a node of this size really has.
    fn node_capacity(&self, size: Capacity) -> Capacity;

    /// Returns once the machine is on its way. Its agent joins with `token`.
    async fn create(&self, node: &NodeName, token: &JoinToken) -> anyhow::Result<()>;

    /// Returns once nothing of the node is left.
    async fn delete(&self, node: &NodeName) -> anyhow::Result<()>;

    async fn list(&self) -> anyhow::Result<Vec<NodeName>>;

    /// Called for each node that an earlier scheduler process created.
    fn adopt(&self, node: &NodeName);
}

pub(crate) struct Providers(BTreeMap<&'static str, Arc<dyn Provider>>);

impl Providers {
    pub fn new(local: LocalProvider) -> Self {
        Self(BTreeMap::from([(LOCAL, Arc::new(local) as _)]))
    }

    pub fn get(&self, name: &str) -> anyhow::Result<&Arc<dyn Provider>> {
        let unknown = || {
            anyhow::anyhow!(
                "there is no provider named {name}: {}",
                runyard_spec::suggest(name, self.0.keys().copied())
            )
        };
        self.0.get(name).ok_or_else(unknown)
    }
}
