//! Nodes, GPUs and queues, with what their agents have last said.

use runyard_planner::{ComputeName, NodeView, Planner};
use runyard_proto::*;

use super::{ComputesApi, shown};
use crate::{
    auth::users::Principal,
    clock::now,
    error::{Error, OrUnavailable},
};

const MAX_QUEUED: usize = 50;
const MAX_PAST_NODES: usize = 200;
const HISTORY_MILLISECONDS: i64 = 30 * 24 * 3_600_000;
/// In GPUs. Use fades, but never reaches 0.
const NEGLIGIBLE_USE: f64 = 0.005;

impl ComputesApi {
    pub async fn overview(&self, principal: Principal, only: String) -> Result<Overview, Error> {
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
                .map(|node| self.describe_node(node))
                .collect(),
            queued_runs: view.queued_runs as u64,
            queue,
        });
        Ok(Overview {
            computes: computes.collect(),
            users,
        })
    }

    pub async fn node_history(&self, compute: &str) -> Result<Vec<NodeLife>, Error> {
        self.computes.spec(compute).await?;
        let present = self.planner.read(Planner::node_spans).await?;
        let mut nodes = self
            .store
            .gone_nodes(compute, unix_millis() - HISTORY_MILLISECONDS)
            .await
            .or_unavailable()?;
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
        Ok(nodes)
    }

    pub fn describe_node(&self, view: NodeView) -> Node {
        let (machine, usage) = self
            .agents
            .describe(view.node.host.as_ref().unwrap_or(&view.node.name));
        Node {
            name: view.node.name.to_string(),
            state: view.state.into(),
            reason: self.computes.explain_node(&view),
            capacity: Some(shown(view.node.capacity)),
            runs: view.runs.iter().map(ToString::to_string).collect(),
            host: view
                .node
                .host
                .map(|host| host.to_string())
                .unwrap_or_default(),
            gpu_states: view.gpus,
            machine,
            usage,
        }
    }
}
