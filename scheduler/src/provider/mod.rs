//! What creates and releases a compute's nodes.

mod command;
mod driver;
mod join_script;
pub(crate) mod kubernetes;
mod local;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::ensure;
use async_trait::async_trait;
use runyard_planner::{NodeName, Pool};
use runyard_proto::{Capacity, ComputeSpec};
use serde::Deserialize;

use crate::{Config, ProcessState};

pub(crate) use self::{
    driver::{Driver, spawn_reconcilers},
    join_script::join_script,
    local::LocalProvider,
};

pub(crate) const LOCAL: &str = "local";
pub(crate) const KUBERNETES: &str = "kubernetes";
pub(crate) const POOL: &str = "pool";

/// A table under `[providers]`.
#[derive(Clone, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Settings {
    Pool { computes: Vec<String> },
    Command(command::Settings),
}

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
    local: LocalProvider,
    commands: BTreeMap<String, command::CommandProvider>,
    kubernetes: kubernetes::Clusters,
}

impl Providers {
    pub fn new(process: &Arc<ProcessState>, local: LocalProvider) -> Self {
        let mut commands = BTreeMap::new();
        for (name, settings) in &process.config.providers {
            if let Settings::Command(settings) = settings {
                let provider = command::CommandProvider::new(process.clone(), settings.clone());
                commands.insert(name.clone(), provider);
            }
        }
        Self {
            local,
            commands,
            kubernetes: kubernetes::Clusters::default(),
        }
    }

    pub fn upgrade_if_local(&self, node: &NodeName) {
        self.local.restart_agent(node);
    }

    /// A pool is no [`Provider`], since the planner carves its nodes itself. Nor is Kubernetes, whose nodes depend on runs.
    fn get(&self, name: &str) -> anyhow::Result<&dyn Provider> {
        match self.commands.get(name) {
            Some(provider) => Ok(provider),
            None if name == LOCAL => Ok(&self.local),
            None => anyhow::bail!("config.toml no longer has the provider {name}; put it back"),
        }
    }
}

/// What the planner must know of a provider.
#[derive(Default)]
pub(crate) struct ProviderCapabilities {
    pub pool: Option<Pool>,
    pub start_timeout_seconds: Option<u64>,
}

pub(crate) fn rents_machines(config: &Config, name: &str) -> bool {
    matches!(config.providers.get(name), Some(Settings::Command(_)))
}

pub(crate) fn capabilities(config: &Config, name: &str) -> anyhow::Result<ProviderCapabilities> {
    let pool = |computes: &[String]| ProviderCapabilities {
        pool: Some(Pool {
            of: computes.iter().map(|name| name.as_str().into()).collect(),
        }),
        ..ProviderCapabilities::default()
    };
    match config.providers.get(name) {
        Some(Settings::Pool { computes }) => Ok(pool(computes)),
        Some(Settings::Command(settings)) => Ok(ProviderCapabilities {
            start_timeout_seconds: settings
                .start_timeout_seconds
                .map(|seconds| seconds.get().into()),
            ..ProviderCapabilities::default()
        }),
        None if name == POOL => Ok(pool(&[])),
        None if name == LOCAL => Ok(ProviderCapabilities::default()),
        None => {
            let known = config
                .providers
                .keys()
                .map(String::as_str)
                .chain([LOCAL, POOL]);
            anyhow::bail!(
                "there is no provider named {name}: {}",
                runyard_spec::suggest(name, known)
            )
        }
    }
}

pub(crate) fn is_pool(config: &Config, name: &str) -> bool {
    capabilities(config, name).is_ok_and(|capabilities| capabilities.pool.is_some())
}

/// What a node of this size is expected to have. On the scheduler's own machine, a size is an upper limit.
pub(crate) fn node_capacity(process: &ProcessState, provider: &str, size: Capacity) -> Capacity {
    let Capacity { cpus, memory, gpus } = if provider == LOCAL {
        process.machine
    } else {
        size
    };
    Capacity {
        cpus: size.cpus.min(cpus),
        memory: size.memory.min(memory),
        gpus: size.gpus.min(gpus),
    }
}

pub(crate) fn check_settings(config: &Config) -> anyhow::Result<()> {
    for name in [LOCAL, KUBERNETES] {
        ensure!(
            !config.providers.contains_key(name),
            "the provider `{name}` is built in; choose another name"
        );
    }
    if let Some(name) = &config.default_provider {
        capabilities(config, name)?;
    }
    Ok(())
}
