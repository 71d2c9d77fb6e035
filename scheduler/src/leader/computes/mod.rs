//! Computes: finding one, and telling the planner what it is.

mod kubernetes;
pub(crate) mod serverless;

use std::{collections::BTreeMap, sync::Arc};

use runyard_planner::{self as planner, ComputeName, ComputeView, Policy, Refusal, UserName};
use runyard_proto::*;
use runyard_spec::{check, sizes};

use super::Leader;
use crate::{
    Shared, credentials,
    error::{Error, vault_failure},
    now, provider,
};

impl Leader {
    pub(crate) async fn put(&self, mut spec: ComputeSpec) -> Result<ComputeSpec, Error> {
        credentials::seal_variables(self.keys(), &mut spec)
            .await
            .map_err(vault_failure)?;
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
        let old = self.computes.get(&spec.name).unwrap_or_default();
        let hosts: BTreeMap<_, _> = old
            .hosts
            .into_iter()
            .chain(spec.hosts)
            .map(|host| (host.node.clone(), host))
            .collect();
        spec.hosts = hosts.into_values().collect();
        if let Ok(view) = self.view_compute(&spec.name).await {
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
            spec.provider = self.default_provider().into();
        }
        if spec.size.is_empty() {
            spec.size = sizes::DEFAULT.into();
        }
    }

    fn cluster_policy(&self, spec: &ComputeSpec) -> Result<Policy, Error> {
        check::compute(spec).map_err(Error::invalid)?;
        let capabilities = provider::capabilities(&self.config, &spec.provider)
            .map_err(|error| Error::invalid(error.to_string()))?;
        let capacity = provider::node_capacity(self, &spec.provider, self.capacity_of(&spec.size)?);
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
            shares_machine: spec.provider == provider::LOCAL,
            is_low_priority: spec.low_priority,
            quotas: quotas_of(spec),
        })
    }

    /// Built-in computes are made on first use.
    pub(crate) async fn compute_spec(&self, name: &str) -> Result<ComputeSpec, Error> {
        if let Some(spec) = self.computes.get(name) {
            return Ok(spec);
        }
        if self.is_built_in(name) {
            return self.put(self.built_in(name)).await;
        }

        let unknown = Error::from(Refusal::UnknownCompute(name.into()));
        let others = self.computes.all();
        let nearest = runyard_spec::nearest(name, others.iter().map(|other| other.name.as_str()));
        let Some(nearest) = nearest else {
            return Err(unknown);
        };
        let create = unknown.hint().unwrap_or_default();
        let hint = format!("did you mean {nearest}? If not, {create}");
        Err(Error::not_found(unknown.message()).with_hint(hint))
    }

    pub(crate) fn capacity_of(&self, size: &str) -> Result<Capacity, Error> {
        let unknown =
            || Error::invalid(format!("the size `{size}` is unknown")).with_hint(sizes::HINT);
        self.config.capacity_of(size).ok_or_else(unknown)
    }

    pub(crate) async fn view_compute(&self, name: &str) -> Result<ComputeView, Error> {
        let key = ComputeName::from(name);
        let view = self
            .planner
            .read(move |planner| planner.view_compute(now(), &key))
            .await?;
        view.ok_or_else(|| Error::from(Refusal::UnknownCompute(name.into())))
    }
}

/// The machine and the configuration may have changed since the computes were stored.
pub(crate) async fn refresh_computes(shared: &Arc<Shared>) -> anyhow::Result<()> {
    let leader = Leader(shared.clone());
    for spec in leader.computes.all() {
        let spec = if leader.is_built_in(&spec.name) {
            leader.built_in(&spec.name)
        } else {
            spec
        };
        if let Err(error) = leader.put(spec).await {
            tracing::warn!(why = error.message(), "a compute keeps its stored size");
        }
    }
    Ok(())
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

pub(crate) fn millis(cpus: f64) -> u64 {
    (cpus * 1000.0).round() as u64
}
