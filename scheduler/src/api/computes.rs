//! The `Computes` service, and the computes that exist without being asked for.

use std::{sync::Arc, time::Duration};

use runyard_planner::{self as planner, ComputeName, ComputeView, Input, Policy, Refusal};
use runyard_proto::{computes_server::Computes, *};
use runyard_spec::{check, sizes};
use tokio::time::Instant;
use tonic::{Code, Request, Response, Status};

use super::{Api, Reply};
use crate::{
    Shared,
    error::{OrUnavailable, invalid, refused},
    now, provider,
};

const LOCAL_COMPUTE: &str = "local";
const SERVERLESS: &str = "serverless";
/// How long a caller waits for nodes to go, beyond the grace period of their runs.
const RELEASE_PATIENCE: Duration = Duration::from_secs(60);

#[tonic::async_trait]
impl Computes for Api {
    async fn put_compute(&self, request: Request<PutComputeRequest>) -> Reply<Compute> {
        let spec = request.into_inner().compute.unwrap_or_default();
        if is_built_in(&spec.name) {
            return Err(invalid(format!("{} is built in, and is set in config.toml; choose another name", spec.name)));
        }
        let spec = self.put(spec).await?;
        Ok(Response::new(self.describe_compute(spec).await?))
    }

    async fn get_compute(&self, request: Request<GetComputeRequest>) -> Reply<Compute> {
        let spec = self.compute_spec(&request.get_ref().name).await?;
        Ok(Response::new(self.describe_compute(spec).await?))
    }

    async fn list_computes(&self, _: Request<ListComputesRequest>) -> Reply<ListComputesResponse> {
        let mut computes = Vec::new();
        for spec in
            self.store.compute_specs(None).await.or_unavailable()?.into_iter().filter(|spec| !is_serverless(&spec.name))
        {
            computes.push(self.describe_compute(spec).await?);
        }
        Ok(Response::new(ListComputesResponse { computes }))
    }

    async fn delete_compute(&self, request: Request<DeleteComputeRequest>) -> Reply<DeleteComputeResponse> {
        let name = ComputeName::from(request.into_inner().name);
        self.engine.apply(Input::DeleteCompute(name.clone())).await.map_err(|status| match status.code() {
            Code::NotFound => refusal::refuse(Code::NotFound, status.message(), "see `runyard compute list`"),
            _ => status,
        })?;
        self.wait_for_compute(name, |view| !view.compute.deleting).await?;
        Ok(Response::new(DeleteComputeResponse {}))
    }

    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Reply<ListNodesResponse> {
        let view = self.view_compute(&self.compute_spec(&request.get_ref().compute).await?.name).await?;
        let describe = |view: planner::NodeView| {
            let (machine, usage) = self.fleet.describe(&view.node.name);
            Node {
                name: view.node.name.to_string(),
                state: view.state.into(),
                reason: self.explain_node(&view),
                capacity: Some(shown(view.node.capacity)),
                runs: view.runs.iter().map(ToString::to_string).collect(),
                machine,
                usage,
            }
        };
        Ok(Response::new(ListNodesResponse { nodes: view.nodes.into_iter().map(describe).collect() }))
    }
}

impl Api {
    async fn put(&self, mut spec: ComputeSpec) -> Result<ComputeSpec, Status> {
        if spec.provider.is_empty() {
            spec.provider = provider::LOCAL.into();
        }
        if spec.size.is_empty() {
            spec.size = sizes::DEFAULT.into();
        }
        check::compute(&spec).map_err(invalid)?;
        let provider = self.providers.get(&spec.provider).map_err(|error| invalid(error.to_string()))?;
        let capacity = provider.node_capacity(sizes::capacity(&spec.size).unwrap_or_default());
        let policy = Policy {
            provider: spec.provider.clone(),
            node_capacity: planner::Capacity {
                cpu_millis: millis(capacity.cpus),
                memory: capacity.memory,
                gpus: capacity.gpus,
            },
            min_nodes: spec.min_instances,
            max_nodes: spec.max_instances,
            idle_seconds: spec.idle_seconds_before_scale_down,
        };
        self.engine.put_compute(spec.clone(), policy).await?;
        Ok(spec)
    }

    /// The built-in ones are made on first use.
    async fn compute_spec(&self, name: &str) -> Result<ComputeSpec, Status> {
        if let Some(spec) = self.store.compute_specs(Some(name)).await.or_unavailable()?.pop() {
            return Ok(spec);
        }
        if is_built_in(name) {
            return self.put(self.built_in(name)).await;
        }
        let unknown = refused(Refusal::UnknownCompute(name.into()));
        let others = self.store.compute_specs(None).await.or_unavailable()?;
        let nearest = runyard_spec::nearest(name, others.iter().map(|other| other.name.as_str()));
        let create = refusal::hint(&unknown).unwrap_or_default();
        Err(nearest.map_or(unknown.clone(), |nearest| {
            refusal::refuse(Code::NotFound, unknown.message(), format!("did you mean {nearest}? If not, {create}"))
        }))
    }

    /// The compute that a job is to run on.
    pub(super) async fn compute_for(&self, job: &JobSpec) -> Result<ComputeSpec, Status> {
        let resources = job.command().and_then(|command| command.resources.clone()).unwrap_or_default();
        let name = match (job.compute.as_str(), resources.instance_type.to_lowercase().as_str()) {
            // As in Azure, a job gets GPUs only by asking for them.
            ("" | SERVERLESS, "") if resources.gpus == 0 => SERVERLESS.into(),
            ("" | SERVERLESS, "") => format!("{SERVERLESS}-{}", sizes::MACHINE),
            ("" | SERVERLESS, size) if sizes::capacity(size).is_none() => {
                return Err(invalid(format!("the size `{size}` is unknown: {}", sizes::HINT)));
            }
            ("" | SERVERLESS, size) => format!("{SERVERLESS}-{size}"),
            (name, _) => name.to_owned(),
        };
        self.compute_spec(&name).await
    }

    fn built_in(&self, name: &str) -> ComputeSpec {
        let (size, max_instances) = match name.split_once('-') {
            None if name == LOCAL_COMPUTE => (sizes::MACHINE, 1),
            None => (sizes::MACHINE_WITHOUT_GPUS, self.config.serverless_max_nodes),
            Some((_, size)) => (size, self.config.serverless_max_nodes),
        };
        ComputeSpec {
            name: name.into(),
            size: size.into(),
            max_instances,
            idle_seconds_before_scale_down: self.config.serverless_idle_seconds,
            allow_host_environment: name == LOCAL_COMPUTE,
            ..ComputeSpec::default()
        }
    }

    async fn view_compute(&self, name: &str) -> Result<ComputeView, Status> {
        let key = ComputeName::from(name);
        let view = self.engine.read(move |planner| planner.view_compute(now(), &key)).await?;
        view.ok_or_else(|| refused(Refusal::UnknownCompute(name.into())))
    }

    async fn describe_compute(&self, spec: ComputeSpec) -> Result<Compute, Status> {
        let view = self.view_compute(&spec.name).await?;
        let count =
            |state: NodeState| (state.name(), view.nodes.iter().filter(|node| node.state == state).count() as u32);
        Ok(Compute {
            spec: Some(spec),
            node_capacity: Some(shown(view.compute.policy.node_capacity)),
            node_counts: NodeState::ALL.map(count).into(),
            queued_runs: view.queued_runs as u64,
            provider_error: view.compute.failure.map(|failure| failure.error).unwrap_or_default(),
        })
    }

    fn explain_node(&self, view: &planner::NodeView) -> String {
        let error = self.fleet.release_error(&view.node.name);
        error.map_or(view.reason.clone(), |error| format!("{} That has failed so far: {error}.", view.reason))
    }

    /// Waits for the compute to go, or to be as `is_done` wants it, while its nodes are released.
    pub(super) async fn wait_for_compute(
        &self,
        name: ComputeName,
        is_done: fn(&ComputeView) -> bool,
    ) -> Result<(), Status> {
        let deadline = Instant::now() + Duration::from_secs(self.config.cancel_grace_seconds.into()) + RELEASE_PATIENCE;
        let mut changed = self.compute_changed.subscribe(name.clone());
        loop {
            let name = name.clone();
            let view = self.engine.read(move |planner| planner.view_compute(now(), &name)).await?;
            let Some(view) = view.filter(|view| !is_done(view)) else { return Ok(()) };
            if tokio::time::timeout_at(deadline, changed.woken()).await.is_err() {
                let nodes = view.nodes.iter().map(|node| format!("{} ({})", node.node.name, self.explain_node(node)));
                let message = format!("not every node is gone yet: {}", text::some_of(nodes));
                return Err(refusal::refuse(Code::Aborted, message, "the scheduler keeps trying whenever it runs"));
            }
        }
    }
}

/// The machine and the configuration may have changed since the computes were stored.
pub(crate) async fn refresh_computes(shared: &Arc<Shared>) -> anyhow::Result<()> {
    let api = Api(shared.clone());
    for spec in api.store.compute_specs(None).await? {
        let spec = if is_built_in(&spec.name) { api.built_in(&spec.name) } else { spec };
        if let Err(status) = api.put(spec).await {
            tracing::warn!(why = status.message(), "a compute keeps its stored size");
        }
    }
    Ok(())
}

fn is_built_in(name: &str) -> bool {
    name == LOCAL_COMPUTE || is_serverless(name)
}

fn is_serverless(name: &str) -> bool {
    name.strip_prefix(SERVERLESS)
        .is_some_and(|rest| rest.is_empty() || rest.strip_prefix('-').and_then(sizes::capacity).is_some())
}

pub(super) fn millis(cpus: f64) -> u64 {
    (cpus * 1000.0).round() as u64
}

fn shown(capacity: planner::Capacity) -> Capacity {
    Capacity { cpus: capacity.cpu_millis as f64 / 1000.0, memory: capacity.memory, gpus: capacity.gpus }
}
