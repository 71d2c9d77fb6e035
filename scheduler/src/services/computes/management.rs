//! Putting, showing and deleting computes, as users ask for it.

use std::sync::Arc;

use runyard_planner::{self as planner, ComputeName, ComputeView, Input};
use runyard_proto::{credentials::MASK, *};
use runyard_store::encryption::Keyring;

use super::{Computes, keep_present_hosts, shown_capacity};
use crate::{
    auth::users::Principal,
    cluster::{compute_cache::ComputeCache, planner_handle::PlannerHandle},
    config::Config,
    credentials,
    error::{Error, ErrorKind},
    services::{
        dependents::{Dependents, Needed},
        instances::Instances,
        submit::permissions::Permissions,
    },
};

pub(crate) struct ComputeManagement {
    pub config: Arc<Config>,
    pub keyring: Keyring,
    pub planner: PlannerHandle,
    pub compute_cache: Arc<ComputeCache>,
    pub computes: Arc<Computes>,
    pub permissions: Arc<Permissions>,
    pub instances: Arc<Instances>,
    pub dependents: Arc<Dependents>,
}

impl ComputeManagement {
    pub async fn put(&self, request: PutComputeRequest) -> Result<ComputeSpec, Error> {
        let mut spec = request.compute.unwrap_or_default();
        if self.computes.is_built_in(&spec.name) {
            return Err(Error::invalid(format!(
                "{} is built in, and is set in config.toml; choose another name",
                spec.name
            )));
        }
        if spec.is_instance()
            || self
                .compute_cache
                .get(&spec.name)
                .is_some_and(|old| old.is_instance())
        {
            let hint =
                "an instance is put with `type: computeinstance`, and no two computes share a name";
            return Err(
                Error::failed_precondition(format!("{} is an instance", spec.name)).with_hint(hint),
            );
        }
        self.permissions.check_provider(&spec)?;
        self.computes.check_kubernetes(&mut spec).await?;
        self.computes.put(spec).await
    }

    pub async fn get(
        &self,
        principal: &Principal,
        request: GetComputeRequest,
    ) -> Result<Compute, Error> {
        let spec = self.computes.spec(&request.name).await?;
        self.describe(principal, spec).await
    }

    pub async fn list(&self, principal: &Principal) -> Result<ListComputesResponse, Error> {
        let mut computes = Vec::new();
        for spec in self
            .compute_cache
            .all()
            .into_iter()
            .filter(|spec| !self.computes.is_serverless(&spec.name))
        {
            computes.push(self.describe(principal, spec).await?);
        }
        Ok(ListComputesResponse { computes })
    }

    pub async fn delete(
        &self,
        request: DeleteComputeRequest,
    ) -> Result<DeleteComputeResponse, Error> {
        let name = ComputeName::from(request.name);
        if self.instances.has(name.as_str()) {
            let hint =
                format!("`runyard compute delete -n {name} --yes` deletes it with its home folder");
            return Err(
                Error::failed_precondition(format!("{name} is an instance")).with_hint(hint)
            );
        }
        self.dependents
            .require_unneeded(Needed::Compute(name.as_str()))
            .await?;
        self.planner
            .apply(Input::DeleteCompute(name.clone()))
            .await
            .map_err(|error| match error.kind() {
                ErrorKind::NotFound => {
                    Error::not_found(error.message()).with_hint("see `runyard compute list`")
                }
                _ => error,
            })?;
        self.computes
            .wait_for_compute(name, |view| !view.compute.deleting)
            .await?;
        Ok(DeleteComputeResponse {})
    }

    pub fn list_sizes(&self) -> ListSizesResponse {
        ListSizesResponse {
            sizes: self.config.listed_sizes(),
        }
    }

    pub async fn describe(
        &self,
        principal: &Principal,
        mut spec: ComputeSpec,
    ) -> Result<Compute, Error> {
        let view = self.computes.view(&spec.name).await?;
        keep_present_hosts(&mut spec, &view);
        if spec.is_instance() {
            // Every user sees every compute, but an instance's details are for its workspace alone.
            spec.environment_variables.clear();
            let can_read = self
                .instances
                .get(&spec.name)
                .is_ok_and(|handle| principal.can_read(&handle.now().instance.workspace));
            if !can_read {
                spec.description.clear();
                spec.tags.clear();
            }
        } else if !principal.admin {
            for value in spec.environment_variables.values_mut() {
                *value = MASK.into();
            }
        } else if let Ok(variables) = credentials::open_variables(&self.keyring, &spec) {
            spec.environment_variables = variables;
        }

        let count = |state: NodeState| {
            let nodes = view.nodes.iter().filter(|node| node.state == state);
            (state.name(), nodes.count() as u32)
        };
        Ok(Compute {
            spec: Some(spec),
            node_capacity: Some(shown_capacity(node_capacity(&view))),
            node_counts: NodeState::ALL.map(count).into(),
            queued_runs: view.queued_runs as u64,
            provider_error: view
                .compute
                .failure
                .map(|failure| failure.error)
                .unwrap_or_default(),
        })
    }
}

/// The size of the compute's nodes. Where it sets none, the most that any node has of each
/// resource.
fn node_capacity(view: &ComputeView) -> planner::Capacity {
    let configured = view.compute.policy.node_capacity;
    if configured.memory != u64::MAX {
        return configured;
    }
    let max = |a: planner::Capacity, b: planner::Capacity| planner::Capacity {
        cpu_millis: a.cpu_millis.max(b.cpu_millis),
        memory: a.memory.max(b.memory),
        gpus: a.gpus.max(b.gpus),
    };
    view.nodes
        .iter()
        .map(|node| node.node.capacity)
        .reduce(max)
        .unwrap_or_default()
}
