//! Computes: finding one, and telling the planner what it is.

pub(crate) mod kubernetes;
pub(crate) mod management;
pub(crate) mod serverless;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use runyard_planner::{self as planner, ComputeName, ComputeView, Policy, Refusal, UserName};
use runyard_proto::*;
use runyard_spec::{check, sizes};
use runyard_store::encryption::Keyring;
use runyard_text as text;
use tokio::time::Instant;

use crate::{
    auth::users::Users,
    clock::now,
    cluster::{
        agents::AgentRegistry, compute_cache::ComputeCache, notifications::Notifications,
        planner_handle::PlannerHandle,
    },
    config::{Config, providers::LOCAL},
    credentials,
    error::Error,
    host::Host,
    installation::Installation,
    services::SettingsLock,
};

/// How long a caller waits for nodes to go, beyond the grace period of their runs.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);

/// Clusters, attached computes, Kubernetes namespaces and the built-in computes.
pub(crate) struct Computes {
    pub notifications: Arc<Notifications>,
    pub agents: Arc<AgentRegistry>,
    pub compute_cache: Arc<ComputeCache>,
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub installation: Arc<Installation>,
    pub keyring: Keyring,
    pub planner: PlannerHandle,
    pub users: Arc<Users>,
    pub settings_lock: Arc<SettingsLock>,
}

impl Computes {
    pub async fn put(&self, mut spec: ComputeSpec) -> Result<ComputeSpec, Error> {
        credentials::seal_variables(&self.keyring, &mut spec).await?;
        if spec.is_attached() {
            return self.put_attached(spec).await;
        }
        let policy = match &spec.kubernetes {
            Some(settings) => Policy {
                quotas: quotas_of(&spec),
                ..kubernetes::policy(&spec, settings)
            },
            None => {
                self.fill_cluster_defaults(&mut spec);
                self.cluster_policy(&spec)?
            }
        };
        self.planner.put_compute(spec.clone(), policy).await?;
        Ok(spec)
    }

    async fn put_attached(&self, mut spec: ComputeSpec) -> Result<ComputeSpec, Error> {
        check::compute(&spec).map_err(Error::invalid)?;
        let _guard = self.settings_lock.lock().await;
        let old = self.compute_cache.get(&spec.name).unwrap_or_default();
        let hosts: BTreeMap<_, _> = old
            .hosts
            .into_iter()
            .chain(spec.hosts)
            .map(|host| (host.node.clone(), host))
            .collect();
        spec.hosts = hosts.into_values().collect();
        if let Ok(view) = self.view(&spec.name).await {
            keep_present_hosts(&mut spec, &view);
        }

        let policy = Policy {
            quotas: quotas_of(&spec),
            ..Policy::ATTACHED
        };
        self.planner.put_compute(spec.clone(), policy).await?;
        Ok(spec)
    }

    fn fill_cluster_defaults(&self, spec: &mut ComputeSpec) {
        if spec.provider.is_empty() {
            spec.provider = self.host.default_provider.clone();
        }
        if spec.size.is_empty() {
            spec.size = sizes::DEFAULT.into();
        }
    }

    fn cluster_policy(&self, spec: &ComputeSpec) -> Result<Policy, Error> {
        check::compute(spec).map_err(Error::invalid)?;
        let capabilities = self
            .config
            .provider_capabilities(&spec.provider)
            .map_err(|error| Error::invalid(error.to_string()))?;
        let capacity = self
            .host
            .node_capacity(&spec.provider, self.capacity_of(&spec.size)?);
        Ok(Policy {
            provider: Some(spec.provider.clone()),
            node_capacity: planner::Capacity {
                cpu_millis: millis(capacity.cpus),
                memory: capacity.memory,
                gpus: capacity.gpus,
            },
            min_nodes: spec.min_instances,
            max_nodes: spec.max_instances,
            idle_seconds: spec.idle_seconds_before_scale_down,
            pool: capabilities.pool,
            pods: None,
            start_timeout_seconds: capabilities.start_timeout_seconds,
            price: self.config.price_of(&spec.size, spec.low_priority),
            shares_machine: spec.provider == LOCAL,
            is_low_priority: spec.low_priority,
            quotas: quotas_of(spec),
        })
    }

    /// Built-in computes are made on first use.
    pub async fn spec(&self, name: &str) -> Result<ComputeSpec, Error> {
        if let Some(spec) = self.compute_cache.get(name) {
            return Ok(spec);
        }
        if self.is_built_in(name) {
            return self.put(self.built_in(name)).await;
        }

        let unknown = Error::from(Refusal::UnknownCompute(name.into()));
        let others = self.compute_cache.all();
        let nearest = runyard_spec::nearest(name, others.iter().map(|other| other.name.as_str()));
        let Some(nearest) = nearest else {
            return Err(unknown);
        };
        let create = unknown.hint().unwrap_or_default();
        let hint = format!("did you mean {nearest}? If not, {create}");
        Err(Error::not_found(unknown.message()).with_hint(hint))
    }

    pub fn capacity_of(&self, size: &str) -> Result<Capacity, Error> {
        let unknown =
            || Error::invalid(format!("the size `{size}` is unknown")).with_hint(sizes::HINT);
        self.config.capacity_of(size).ok_or_else(unknown)
    }

    pub async fn view(&self, name: &str) -> Result<ComputeView, Error> {
        let key = ComputeName::from(name);
        let view = self
            .planner
            .read(move |planner| planner.view_compute(now(), &key))
            .await?;
        view.ok_or_else(|| Error::from(Refusal::UnknownCompute(name.into())))
    }

    /// The machine and the configuration may have changed since the computes were stored.
    pub async fn refresh(self: &Arc<Self>) -> anyhow::Result<()> {
        for spec in self.compute_cache.all() {
            let spec = if self.is_built_in(&spec.name) {
                self.built_in(&spec.name)
            } else {
                spec
            };
            if let Err(error) = self.put(spec).await {
                tracing::warn!(why = error.message(), "a compute keeps its stored size");
            }
        }
        Ok(())
    }

    pub fn explain_node(&self, view: &planner::NodeView) -> String {
        let error = self.agents.release_error(&view.node.name);
        match error {
            Some(error) => format!("{} That has failed so far: {error}.", view.reason),
            None => view.reason.clone(),
        }
    }

    /// Waits for the compute to go, or to be as `is_done` wants it, while its nodes are released.
    pub async fn wait_for_compute(
        &self,
        name: ComputeName,
        is_done: fn(&ComputeView) -> bool,
    ) -> Result<(), Error> {
        let deadline = Instant::now()
            + Duration::from_secs(self.config.cancel_grace_seconds.into())
            + RELEASE_TIMEOUT;
        let mut changed = self.notifications.compute_changed.subscribe(name.clone());
        loop {
            let name = name.clone();
            let view = self
                .planner
                .read(move |planner| planner.view_compute(now(), &name))
                .await?;
            let Some(view) = view.filter(|view| !is_done(view)) else {
                return Ok(());
            };
            if tokio::time::timeout_at(deadline, changed.woken())
                .await
                .is_err()
            {
                let nodes = view
                    .nodes
                    .iter()
                    .map(|node| format!("{} ({})", node.node.name, self.explain_node(node)));
                let message = format!("not every node is gone yet: {}", text::some_of(nodes));
                return Err(Error::aborted(message)
                    .with_hint("the scheduler keeps trying whenever it runs"));
            }
        }
    }
}

fn quotas_of(spec: &ComputeSpec) -> BTreeMap<UserName, planner::Quota> {
    let for_planner = |Quota { gpus, cpus, runs }| planner::Quota {
        gpu_thousandths: gpus.map(millis),
        cpu_millis: cpus.map(millis),
        runs: runs.map(Into::into),
    };
    spec.quotas
        .iter()
        .map(|(user, quota)| (user.as_str().into(), for_planner(*quota)))
        .collect()
}

pub(crate) fn keep_present_hosts(spec: &mut ComputeSpec, view: &ComputeView) {
    spec.hosts.retain(|host| {
        view.nodes
            .iter()
            .any(|node| node.node.name.as_str() == host.node)
    });
}

pub(crate) fn shown_capacity(capacity: planner::Capacity) -> Capacity {
    Capacity {
        cpus: capacity.cpu_millis as f64 / 1000.0,
        memory: capacity.memory,
        gpus: capacity.gpus,
    }
}

pub(crate) fn millis(cpus: f64) -> u64 {
    (cpus * 1000.0).round() as u64
}
