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

use super::{
    Access, KUBERNETES, has_own_label,
    manifest::{INSTALLATION_LABEL, NODE_ANNOTATION, pod_name},
    read_node, remove, send, status,
};
use crate::{Shared, leader::pod_images};

/// After this many failures, the credentials are read again, since they may have been replaced.
const FAILURES_IN_A_ROW: u32 = 3;

/// Starts a watch for each namespace that a compute has, and ends the others.
pub(crate) fn keep_watching(shared: &Arc<Shared>) {
    if shared.inertia.is_some() {
        return;
    }
    let wanted: HashSet<_> = shared
        .computes
        .all()
        .iter()
        .flat_map(|compute| &compute.kubernetes)
        .map(Access::of)
        .collect();
    let mut watches = lock(&shared.providers.kubernetes.watches);
    watches.retain(|access, _| wanted.contains(access));
    for access in wanted {
        watches.entry(access.clone()).or_insert_with(|| {
            let stop = shared.shutdown.child_token();
            let watch = follow_forever(shared.clone(), access);
            tokio::spawn(stop.clone().run_until_cancelled_owned(watch));
            stop.drop_guard()
        });
    }
}

async fn follow_forever(shared: Arc<Shared>, access: Access) {
    let mut backoff = Backoff::default();
    loop {
        let Err(error) = follow(&shared, &access).await;
        tracing::warn!(
            namespace = access.namespace,
            error = format!("{error:#}"),
            "cannot watch pods; runs go on"
        );
        let clusters = &shared.providers.kubernetes;
        clusters.clients.lock().await.remove(&access);
        backoff.pause().await;
    }
}

/// When a watch has expired, the library lists the pods again. What was deleted meanwhile shows only by its absence.
async fn follow(shared: &Arc<Shared>, access: &Access) -> anyhow::Result<Infallible> {
    let pods = shared.providers.kubernetes.pods(access).await?;
    let own =
        watcher::Config::default().labels(&format!("{INSTALLATION_LABEL}={}", shared.installation));
    let mut events = pin!(watcher::watcher(pods.clone(), own).default_backoff());
    let mut unlisted = HashSet::new();
    let mut failures = 0;
    while let Some(event) = events.next().await {
        match event {
            // This event comes before the listing is asked for, even if the listing then fails.
            Ok(Event::Init) => {
                unlisted = nodes_with_pods(shared, access).await?;
                continue;
            }
            Ok(Event::InitApply(pod) | Event::Apply(pod)) => {
                if let Some(node) = node_of(shared, &pod).await? {
                    unlisted.remove(&node.name);
                    report_status(shared, node, &pod).await?;
                } else if has_own_label(shared, &pod) && pod.metadata.deletion_timestamp.is_none() {
                    // A node is committed before its pod is created, and forgotten only after the pod has gone.
                    tracing::warn!(pod = pod.name_any(), "deleting a pod that is no node");
                    remove(&pods, &pod).await?;
                }
            }
            Ok(Event::InitDone) => {
                for node in std::mem::take(&mut unlisted) {
                    let outcome = status::lost("Its pod has disappeared.");
                    send(shared, &node, PodEvent::Ended(outcome)).await;
                }
            }
            Ok(Event::Delete(pod)) => {
                if let Some(Node { name, .. }) = node_of(shared, &pod).await? {
                    if let Some(why) = status::disruption(&pod) {
                        send(shared, &name, PodEvent::Disrupted(why)).await;
                    }
                    let outcome = status::lost("Its pod was deleted.");
                    send(shared, &name, PodEvent::Ended(outcome)).await;
                }
                shared.providers.kubernetes.pod_has_gone.notify_waiters();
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

fn describe(error: watcher::Error) -> String {
    use watcher::Error::*;
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => {
            super::Failed::from(error).message
        }
        other => other.to_string(),
    }
}

async fn node_of(shared: &Shared, pod: &Pod) -> anyhow::Result<Option<Node>> {
    let name = pod
        .annotations()
        .get(NODE_ANNOTATION)
        .map_or("", String::as_str)
        .into();
    let is_this_pod =
        |node: &Node| pod_name(&shared.installation, &name, node.created_at) == pod.name_any();
    Ok(read_node(shared, &name).await?.filter(is_this_pod))
}

/// The namespace's nodes whose pods are known to have been created.
async fn nodes_with_pods(shared: &Shared, access: &Access) -> anyhow::Result<HashSet<NodeName>> {
    let own = lock(&shared.providers.kubernetes.own).clone();
    let nodes = shared
        .planner
        .read(|planner| planner.nodes_from(KUBERNETES).cloned().collect::<Vec<_>>())
        .await?;
    let is_here = |compute: &str| {
        shared
            .computes
            .get(compute)
            .and_then(|spec| spec.kubernetes)
            .is_some_and(|settings| Access::of(&settings) == *access)
    };
    let has_pod =
        |node: &Node| own.contains(&node.name) || !matches!(node.state, NodeState::Starting { .. });
    Ok(nodes
        .into_iter()
        .filter(has_pod)
        .filter(|node| is_here(node.compute.as_str()))
        .map(|node| node.name)
        .collect())
}

async fn report_status(shared: &Arc<Shared>, node: Node, pod: &Pod) -> anyhow::Result<()> {
    if let Some(binding) = &node.purpose
        && status::lacks_its_image(pod)
    {
        pod_images::forget_published(shared, binding.run).await?;
    }
    if let Some(error) = status::agent_failure(pod) {
        let input = Input::NodeFailedToStart {
            node: node.name.clone(),
            error,
        };
        shared.planner.send(input).await;
    }
    send(shared, &node.name, status::event_of(pod)).await;
    Ok(())
}
