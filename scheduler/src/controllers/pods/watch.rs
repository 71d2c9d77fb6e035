//! Following the installation's pods in one namespace.

use std::{collections::HashSet, convert::Infallible, sync::Arc};

use runyard_client::Backoff;
use runyard_kubernetes::{Access, Pod, WatchEvent, pod_name};
use runyard_planner::{Input, Node, NodeName, NodeState, PodEvent};
use runyard_proto::{Outcome, OutcomeKind};

use super::PodController;
use crate::{config::providers::KUBERNETES, providers::kubernetes::has_own_label};

impl PodController {
    /// Starts a watch for each namespace that a compute has, and ends the others.
    pub fn update_watches(self: &Arc<Self>) {
        if self.term.is_inert() {
            return;
        }
        let wanted: HashSet<_> = self
            .compute_cache
            .all()
            .iter()
            .flat_map(|compute| &compute.kubernetes)
            .map(Access::of)
            .collect();
        let mut watches = self.clusters.watches.lock();
        watches.retain(|access, _| wanted.contains(access));
        for access in wanted {
            watches.entry(access.clone()).or_insert_with(|| {
                let stop = self.term.shutdown.child_token();
                let watch = self.clone().follow_forever(access);
                tokio::spawn(stop.clone().run_until_cancelled_owned(watch));
                stop.drop_guard()
            });
        }
    }

    async fn follow_forever(self: Arc<Self>, access: Access) {
        let mut backoff = Backoff::default();
        loop {
            let Err(error) = self.follow(&access).await;
            tracing::warn!(
                namespace = access.namespace,
                error = format!("{error:#}"),
                "cannot watch pods; runs go on"
            );
            // The credentials may have been replaced.
            self.clusters.clients.forget(&access).await;
            backoff.pause().await;
        }
    }

    async fn follow(&self, access: &Access) -> anyhow::Result<Infallible> {
        let namespace = self.clusters.clients.get(access).await?;
        let mut watch = namespace.watch(&self.installation.id);
        // The nodes whose pods the listing has not shown yet.
        let mut unlisted = HashSet::new();
        loop {
            match watch.next_event().await? {
                WatchEvent::ListingStarted => unlisted = self.nodes_with_pods(access).await?,
                WatchEvent::Seen(pod) => {
                    if let Some(node) = self.node_of(&pod).await? {
                        unlisted.remove(&node.name);
                        self.report_status(node, &pod).await?;
                    } else if has_own_label(&self.installation, &pod) && !pod.is_terminating() {
                        // A node is committed before its pod is created, and forgotten only after
                        // the pod has gone.
                        tracing::warn!(pod = pod.name(), "deleting a pod that is no node");
                        namespace.delete(&pod).await?;
                    }
                }
                WatchEvent::ListingDone => {
                    for node in std::mem::take(&mut unlisted) {
                        self.report_lost(&node, "Its pod has disappeared.").await;
                    }
                }
                WatchEvent::Deleted(pod) => {
                    if let Some(Node { name, .. }) = self.node_of(&pod).await? {
                        if let Some(why) = pod.disruption() {
                            self.pod_nodes.send(&name, PodEvent::Disrupted(why)).await;
                        }
                        self.report_lost(&name, "Its pod was deleted.").await;
                    }
                    self.clusters.pod_has_gone.notify_waiters();
                }
            }
        }
    }

    async fn node_of(&self, pod: &Pod) -> anyhow::Result<Option<Node>> {
        let Some(name) = pod.node() else {
            return Ok(None);
        };
        let is_this_pod =
            |node: &Node| pod_name(&self.installation.id, &name, node.created_at) == pod.name();
        Ok(self.pod_nodes.read_node(&name).await?.filter(is_this_pod))
    }

    /// The namespace's nodes whose pods are known to have been created.
    async fn nodes_with_pods(&self, access: &Access) -> anyhow::Result<HashSet<NodeName>> {
        let own = self.clusters.own.lock().clone();
        let nodes = self
            .planner
            .read(|planner| planner.nodes_from(KUBERNETES).cloned().collect::<Vec<_>>())
            .await?;
        let is_here = |compute: &str| {
            self.compute_cache
                .get(compute)
                .and_then(|spec| spec.kubernetes)
                .is_some_and(|settings| Access::of(&settings) == *access)
        };
        let has_pod = |node: &Node| {
            own.contains(&node.name) || !matches!(node.state, NodeState::Starting { .. })
        };
        Ok(nodes
            .into_iter()
            .filter(has_pod)
            .filter(|node| is_here(node.compute.as_str()))
            .map(|node| node.name)
            .collect())
    }

    async fn report_status(&self, node: Node, pod: &Pod) -> anyhow::Result<()> {
        if let Some(binding) = &node.purpose
            && pod.lacks_its_image()
        {
            self.pod_images.forget_published(binding.run).await?;
        }
        if let Some(error) = pod.agent_failure() {
            let input = Input::NodeFailedToStart {
                node: node.name.clone(),
                error,
            };
            self.planner.send(input).await;
        }
        self.pod_nodes.send(&node.name, pod.event()).await;
        Ok(())
    }

    async fn report_lost(&self, node: &NodeName, reason: &str) {
        let outcome = Outcome::new(OutcomeKind::PlatformFailure, reason);
        self.pod_nodes.send(node, PodEvent::Ended(outcome)).await;
    }
}
