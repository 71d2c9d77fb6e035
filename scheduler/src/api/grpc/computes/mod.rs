//! The `Computes` service.

pub(crate) mod joining;
pub(crate) mod overview;
pub(crate) mod usage;

use std::sync::Arc;

use runyard_planner::{self as planner, ComputeName, ComputeView, Input};
use runyard_proto::{credentials::MASK, *};
use runyard_store::{Store, encryption::Keyring};
use tonic::{Request, Response};

use crate::{
    api::grpc::{Reply, caller},
    auth::users::Principal,
    clock::now,
    cluster::{agents::AgentRegistry, compute_cache::ComputeCache, planner_handle::PlannerHandle},
    config::Config,
    controllers::pods::PodController,
    credentials,
    error::{Error, ErrorKind, OrUnavailable},
    installation::Installation,
    services::{
        computes::{Computes, keep_present_hosts},
        dependents::{Dependents, Needed},
        instances::Instances,
        submit::permissions::Permissions,
    },
};

#[derive(Clone)]
pub(crate) struct ComputesApi {
    pub config: Arc<Config>,
    pub installation: Arc<Installation>,
    pub store: Store,
    pub keyring: Keyring,
    pub planner: PlannerHandle,
    pub agents: Arc<AgentRegistry>,
    pub compute_cache: Arc<ComputeCache>,
    pub computes: Arc<Computes>,
    pub permissions: Arc<Permissions>,
    pub instances: Arc<Instances>,
    pub dependents: Arc<Dependents>,
    pub pod_controller: Arc<PodController>,
}

#[tonic::async_trait]
impl computes_server::Computes for ComputesApi {
    async fn put_compute(&self, request: Request<PutComputeRequest>) -> Reply<Compute> {
        let principal = caller::user(&request)?;
        let mut spec = request.into_inner().compute.unwrap_or_default();
        if self.computes.is_built_in(&spec.name) {
            return Err(Error::invalid(format!(
                "{} is built in, and is set in config.toml; choose another name",
                spec.name
            ))
            .into());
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
                Error::failed_precondition(format!("{} is an instance", spec.name))
                    .with_hint(hint)
                    .into(),
            );
        }
        self.permissions.check_provider(&spec)?;
        self.computes.check_kubernetes(&mut spec).await?;
        let spec = self.computes.put(spec).await?;
        self.pod_controller.update_watches();
        Ok(Response::new(
            self.describe_compute(&principal, spec).await?,
        ))
    }

    async fn get_compute(&self, request: Request<GetComputeRequest>) -> Reply<Compute> {
        let principal = caller::user(&request)?;
        let spec = self.computes.spec(&request.get_ref().name).await?;
        Ok(Response::new(
            self.describe_compute(&principal, spec).await?,
        ))
    }

    async fn list_computes(
        &self,
        request: Request<ListComputesRequest>,
    ) -> Reply<ListComputesResponse> {
        let principal = caller::user(&request)?;
        let mut computes = Vec::new();
        for spec in self
            .compute_cache
            .all()
            .into_iter()
            .filter(|spec| !self.computes.is_serverless(&spec.name))
        {
            computes.push(self.describe_compute(&principal, spec).await?);
        }
        Ok(Response::new(ListComputesResponse { computes }))
    }

    async fn delete_compute(
        &self,
        request: Request<DeleteComputeRequest>,
    ) -> Reply<DeleteComputeResponse> {
        let name = ComputeName::from(request.into_inner().name);
        if self.instances.has(name.as_str()) {
            let hint =
                format!("`runyard compute delete -n {name} --yes` deletes it with its home folder");
            return Err(Error::failed_precondition(format!("{name} is an instance"))
                .with_hint(hint)
                .into());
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
        self.pod_controller.update_watches();
        Ok(Response::new(DeleteComputeResponse {}))
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<ListNodesResponse> {
        let principal = caller::user(&request)?;
        let name = ComputeName::from(self.computes.spec(&request.get_ref().compute).await?.name);
        let view = self.planner.read(move |planner| {
            planner.view_compute_for(now(), &name, &|workspace| principal.can_read(workspace))
        });
        let nodes = view.await?.map(|view| view.nodes).unwrap_or_default();
        Ok(Response::new(ListNodesResponse {
            nodes: nodes
                .into_iter()
                .map(|node| self.describe_node(node))
                .collect(),
        }))
    }

    async fn list_node_history(
        &self,
        request: Request<ListNodesRequest>,
    ) -> Reply<ListNodeHistoryResponse> {
        Ok(Response::new(ListNodeHistoryResponse {
            nodes: self.node_history(&request.get_ref().compute).await?,
        }))
    }

    async fn get_overview(&self, request: Request<GetOverviewRequest>) -> Reply<Overview> {
        Ok(Response::new(
            self.overview(caller::user(&request)?, request.into_inner().compute)
                .await?,
        ))
    }

    async fn list_sizes(&self, _: Request<ListSizesRequest>) -> Reply<ListSizesResponse> {
        Ok(Response::new(ListSizesResponse {
            sizes: self.config.listed_sizes(),
        }))
    }

    async fn create_join_token(
        &self,
        request: Request<CreateJoinTokenRequest>,
    ) -> Reply<CreateJoinTokenResponse> {
        Ok(Response::new(
            self.new_join_token(request.into_inner()).await?,
        ))
    }

    async fn revoke_join_tokens(
        &self,
        request: Request<RevokeJoinTokensRequest>,
    ) -> Reply<RevokeJoinTokensResponse> {
        let compute = &request.get_ref().compute;
        self.require_attached(compute).await?;
        let count = self
            .store
            .revoke_join_tokens(compute)
            .await
            .or_unavailable()?;
        Ok(Response::new(RevokeJoinTokensResponse { count }))
    }

    async fn remove_node(&self, request: Request<RemoveNodeRequest>) -> Reply<RemoveNodeResponse> {
        let RemoveNodeRequest {
            compute,
            node,
            force,
        } = request.into_inner();
        self.planner
            .apply(Input::RemoveNode {
                node: node.into(),
                compute: compute.into(),
                force,
            })
            .await?;
        Ok(Response::new(RemoveNodeResponse {}))
    }

    async fn drain_node(&self, request: Request<DrainNodeRequest>) -> Reply<DrainNodeResponse> {
        let DrainNodeRequest {
            compute,
            node,
            resume,
        } = request.into_inner();
        self.planner
            .apply(Input::Drain {
                node: node.into(),
                compute: compute.into(),
                drained: !resume,
            })
            .await?;
        Ok(Response::new(DrainNodeResponse {}))
    }

    async fn get_usage(&self, request: Request<GetUsageRequest>) -> Reply<GetUsageResponse> {
        let principal = caller::user(&request)?;
        let rows = self.usage(&principal, request.get_ref()).await?;
        Ok(Response::new(GetUsageResponse { rows }))
    }
}

impl ComputesApi {
    async fn describe_compute(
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
            node_capacity: Some(shown(node_capacity(&view))),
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

/// The size of the compute's nodes. Where it sets none, the most that any node has of each resource.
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

pub(crate) fn shown(capacity: planner::Capacity) -> Capacity {
    Capacity {
        cpus: capacity.cpu_millis as f64 / 1000.0,
        memory: capacity.memory,
        gpus: capacity.gpus,
    }
}
