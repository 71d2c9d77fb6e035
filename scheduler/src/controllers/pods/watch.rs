//! Following the installation's pods in one namespace.

use std::{collections::HashSet, convert::Infallible, pin::pin, sync::Arc};

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use runyard_client::Backoff;
use runyard_planner::{Input, Node, NodeName, NodeState, PodEvent};
use runyard_proto::lock;

use super::PodController;
use crate::{
    config::providers::KUBERNETES,
    providers::kubernetes::{
        access::Access,
        has_own_label,
        manifest::{INSTALLATION_LABEL, NODE_ANNOTATION, pod_name},
        remove, status,
    },
};

/// After this many failures, the credentials are read again, since they may have been replaced.
const FAILURES_IN_A_ROW: u32 = 3;

fn describe(error: watcher::Error) -> String {
    use watcher::Error::*;
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => {
            super::Failed::from(error).message
        }
        other => other.to_string(),
    }
}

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
        let mut watches = lock(&self.clusters.watches);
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
            let clusters = &self.clusters;
            clusters.clients.lock().await.remove(&access);
            backoff.pause().await;
        }
    }

    /// When a watch has expired, the library lists the pods again. What was deleted meanwhile shows only by its absence.
    async fn follow(self: &Arc<Self>, access: &Access) -> anyhow::Result<Infallible> {
        let pods = self.clusters.pods(access).await?;
        let own = watcher::Config::default()
            .labels(&format!("{INSTALLATION_LABEL}={}", self.installation.id));
        let mut events = pin!(watcher::watcher(pods.clone(), own).default_backoff());
        let mut unlisted = HashSet::new();
        let mut failures = 0;
        while let Some(event) = events.next().await {
            match event {
                // This event comes before the listing is asked for, even if the listing then fails.
                Ok(Event::Init) => {
                    unlisted = self.nodes_with_pods(access).await?;
                    continue;
                }
                Ok(Event::InitApply(pod) | Event::Apply(pod)) => {
                    if let Some(node) = self.node_of(&pod).await? {
                        unlisted.remove(&node.name);
                        self.report_status(node, &pod).await?;
                    } else if has_own_label(&self.installation, &pod)
                        && pod.metadata.deletion_timestamp.is_none()
                    {
                        // A node is committed before its pod is created, and forgotten only after the pod has gone.
                        tracing::warn!(pod = pod.name_any(), "deleting a pod that is no node");
                        remove(&pods, &pod).await?;
                    }
                }
                Ok(Event::InitDone) => {
                    for node in std::mem::take(&mut unlisted) {
                        let outcome = status::lost("Its pod has disappeared.");
                        self.pod_nodes.send(&node, PodEvent::Ended(outcome)).await;
                    }
                }
                Ok(Event::Delete(pod)) => {
                    if let Some(Node { name, .. }) = self.node_of(&pod).await? {
                        if let Some(why) = status::disruption(&pod) {
                            self.pod_nodes.send(&name, PodEvent::Disrupted(why)).await;
                        }
                        let outcome = status::lost("Its pod was deleted.");
                        self.pod_nodes.send(&name, PodEvent::Ended(outcome)).await;
                    }
                    self.clusters.pod_has_gone.notify_waiters();
                }
                Err(error) => {
                    failures += 1;
                    anyhow::ensure!(failures < FAILURES_IN_A_ROW, "{}", describe(error));
                    continue;
                }
            }
            failures = 0;
        }
        anyhow::bail!("the watch has ended")
    }

    async fn node_of(&self, pod: &Pod) -> anyhow::Result<Option<Node>> {
        let name = pod
            .annotations()
            .get(NODE_ANNOTATION)
            .map_or("", String::as_str)
            .into();
        let is_this_pod =
            |node: &Node| pod_name(&self.installation.id, &name, node.created_at) == pod.name_any();
        Ok(self.pod_nodes.read_node(&name).await?.filter(is_this_pod))
    }

    /// The namespace's nodes whose pods are known to have been created.
    async fn nodes_with_pods(&self, access: &Access) -> anyhow::Result<HashSet<NodeName>> {
        let own = lock(&self.clusters.own).clone();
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

    async fn report_status(self: &Arc<Self>, node: Node, pod: &Pod) -> anyhow::Result<()> {
        if let Some(binding) = &node.purpose
            && status::lacks_its_image(pod)
        {
            self.pod_images.forget_published(binding.run).await?;
        }
        if let Some(error) = status::agent_failure(pod) {
            let input = Input::NodeFailedToStart {
                node: node.name.clone(),
                error,
            };
            self.planner.send(input).await;
        }
        self.pod_nodes.send(&node.name, status::event_of(pod)).await;
        Ok(())
    }
}
