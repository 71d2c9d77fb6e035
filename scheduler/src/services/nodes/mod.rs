//! Nodes, GPUs and queues, with what their agents have last said.

mod joining;

use std::sync::Arc;

use runyard_planner::{self as planner, ComputeName, GpuKind, Input, NodeView, Planner};
use runyard_proto::*;
use runyard_store::Store;

use crate::{
    auth::{authenticator::Authenticator, users::Principal},
    clock::now,
    cluster::{agents::AgentRegistry, planner_handle::PlannerHandle},
    error::Error,
    installation::Installation,
    services::computes::{Computes, millis, shown_capacity},
};

const MAX_QUEUED: usize = 50;
const MAX_PAST_NODES: usize = 200;
const HISTORY_MILLISECONDS: i64 = 30 * 24 * 3_600_000;
/// In GPUs. Use fades, but never reaches 0.
const NEGLIGIBLE_USE: f64 = 0.005;

pub(crate) struct Nodes {
    pub installation: Arc<Installation>,
    pub store: Store,
    pub planner: PlannerHandle,
    pub agents: Arc<AgentRegistry>,
    pub authenticator: Arc<Authenticator>,
    pub computes: Arc<Computes>,
}

impl Nodes {
    pub async fn list(
        &self,
        principal: Principal,
        request: ListNodesRequest,
    ) -> Result<ListNodesResponse, Error> {
        let name = ComputeName::from(self.computes.spec(&request.compute).await?.name);
        let view = self.planner.read(move |planner| {
            planner.view_compute_for(now(), &name, &|workspace| principal.can_read(workspace))
        });
        let nodes = view.await?.map(|view| view.nodes).unwrap_or_default();
        Ok(ListNodesResponse {
            nodes: nodes.into_iter().map(|node| self.describe(node)).collect(),
        })
    }

    pub async fn overview(
        &self,
        principal: Principal,
        request: GetOverviewRequest,
    ) -> Result<Overview, Error> {
        let only = request.compute;
        if !only.is_empty() {
            self.computes.spec(&only).await?;
        }
        let read = move |planner: &Planner| {
            let can_read = |workspace: &str| principal.can_read(workspace);
            let view = |name: &ComputeName| {
                let queue = planner.view_queue(now(), name, MAX_QUEUED, &can_read);
                Some((planner.view_compute_for(now(), name, &can_read)?, queue))
            };
            let names = planner
                .compute_names()
                .filter(|name| only.is_empty() || name.as_str() == only);
            let users = planner
                .view_users(now())
                .filter(|share| share.held.max(share.recent) >= NEGLIGIBLE_USE);
            let users = users.map(|share| UserShare {
                name: share.user.to_string(),
                held: share.held,
                recent: share.recent,
            });
            (names.filter_map(view).collect::<Vec<_>>(), users.collect())
        };
        let (views, users) = self.planner.read(read).await?;
        let computes = views.into_iter().map(|(view, queue)| ComputeOverview {
            name: view.compute.name.to_string(),
            nodes: view
                .nodes
                .into_iter()
                .map(|node| self.describe(node))
                .collect(),
            queued_runs: view.queued_runs as u64,
            queue,
        });
        Ok(Overview {
            computes: computes.collect(),
            users,
        })
    }

    pub async fn history(
        &self,
        request: ListNodesRequest,
    ) -> Result<ListNodeHistoryResponse, Error> {
        let compute = request.compute.as_str();
        self.computes.spec(compute).await?;
        let present = self.planner.read(Planner::node_spans).await?;
        let mut nodes = self
            .store
            .gone_nodes(compute, unix_millis() - HISTORY_MILLISECONDS)
            .await?;
        nodes.extend(
            present
                .into_iter()
                .filter(|span| span.compute.as_str() == compute)
                .map(|span| NodeLife {
                    name: span.node.to_string(),
                    created_at: span.since.0,
                    gone_at: 0,
                    reason: span.why_released,
                }),
        );
        nodes.sort_by(|a, b| (b.created_at, &b.name).cmp(&(a.created_at, &a.name)));
        // A node that went between the two reads is in both.
        nodes.dedup_by_key(|node| (node.created_at, node.name.clone()));
        nodes.truncate(MAX_PAST_NODES);
        Ok(ListNodeHistoryResponse { nodes })
    }

    pub async fn remove(&self, request: RemoveNodeRequest) -> Result<RemoveNodeResponse, Error> {
        let RemoveNodeRequest {
            compute,
            node,
            force,
        } = request;
        self.planner
            .apply(Input::RemoveNode {
                node: node.into(),
                compute: compute.into(),
                force,
            })
            .await?;
        Ok(RemoveNodeResponse {})
    }

    pub async fn drain(&self, request: DrainNodeRequest) -> Result<DrainNodeResponse, Error> {
        let DrainNodeRequest {
            compute,
            node,
            resume,
        } = request;
        self.planner
            .apply(Input::Drain {
                node: node.into(),
                compute: compute.into(),
                drained: !resume,
            })
            .await?;
        Ok(DrainNodeResponse {})
    }

    fn describe(&self, view: NodeView) -> Node {
        let (machine, usage) = self
            .agents
            .describe(view.node.host.as_ref().unwrap_or(&view.node.name));
        Node {
            name: view.node.name.to_string(),
            state: view.state.into(),
            reason: self.computes.explain_node(&view),
            capacity: Some(shown_capacity(view.node.capacity)),
            runs: view.runs.iter().map(ToString::to_string).collect(),
            host: view
                .node
                .host
                .map(|host| host.to_string())
                .unwrap_or_default(),
            gpu_states: view.gpus,
            is_unready: view.is_unready,
            machine,
            usage,
        }
    }
}

pub(crate) fn machine_for_planner(machine: &Machine) -> planner::Machine {
    let kind = |gpu: &Gpu| {
        (
            gpu.uuid.as_str().into(),
            GpuKind {
                model: gpu.model.clone(),
                memory: gpu.memory,
            },
        )
    };
    planner::Machine {
        id: machine.id.as_str().into(),
        cpu_millis: millis(machine.cpus),
        memory: machine.memory,
        disk: machine.disk,
        gpus: machine
            .gpus
            .iter()
            .map(|gpu| gpu.uuid.as_str().into())
            .collect(),
        gpu_kinds: machine.gpus.iter().map(kind).collect(),
    }
}
