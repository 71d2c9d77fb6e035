//! What creates and releases a compute's nodes.

pub(crate) mod command;
pub(crate) mod join_script;
pub(crate) mod kubernetes;
pub(crate) mod local;

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
use runyard_planner::NodeName;
use runyard_proto::ComputeSpec;

use self::local::LocalProvider;
use crate::{
    config::{
        Config,
        providers::{LOCAL, ProviderSettings},
    },
    host::Host,
    installation::Installation,
};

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

    async fn list(&self) -> anyhow::Result<Vec<NodeName>>;
}

pub(crate) struct Providers {
    pub local: LocalProvider,
    pub commands: BTreeMap<String, command::CommandProvider>,
}

impl Providers {
    pub fn new(
        host: &Arc<Host>,
        installation: &Arc<Installation>,
        config: &Arc<Config>,
        local: LocalProvider,
    ) -> Self {
        let mut commands = BTreeMap::new();
        for (name, settings) in &config.providers {
            if let ProviderSettings::Command(settings) = settings {
                let provider =
                    command::CommandProvider::new(host, installation, config, settings.clone());
                commands.insert(name.clone(), provider);
            }
        }
        Self { local, commands }
    }

    pub fn upgrade_if_local(&self, node: &NodeName) {
        self.local.restart_agent(node);
    }

    /// A pool is no [`Provider`], since the planner carves its nodes itself. Nor is Kubernetes, whose nodes depend on runs.
    pub fn get(&self, name: &str) -> anyhow::Result<&dyn Provider> {
        match self.commands.get(name) {
            Some(provider) => Ok(provider),
            None if name == LOCAL => Ok(&self.local),
            None => anyhow::bail!("config.toml no longer has the provider {name}; put it back"),
        }
    }
}
