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
    Access, KUBERNETES, has_own_label, known,
    manifest::{INSTALLATION_LABEL, NODE_ANNOTATION, pod_name},
    remove, send, status,
};
use crate::{Shared, leader::pod_images};

/// After so many, the credentials are read again, since they may have been replaced.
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
        .flat_map(|it| &it.kubernetes)
        .map(Access::of)
        .collect();
    let mut watches = lock(&shared.providers.kubernetes.watches);
    watches.retain(|access, _| wanted.contains(access));
    for access in wanted {
        watches.entry(access.clone()).or_insert_with(|| {
            let (shared, stop) = (shared.clone(), shared.shutdown.child_token());
            tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
                let mut backoff = Backoff::default();
                loop {
                    let Err(error) = follow(&shared, &access).await;
                    tracing::warn!(
                        namespace = access.namespace,
                        error = format!("{error:#}"),
                        "cannot watch pods; runs go on"
                    );
                    shared
                        .providers
                        .kubernetes
                        .clients
                        .lock()
                        .await
                        .remove(&access);
                    backoff.pause().await;
                }
            }));
            stop.drop_guard()
        });
    }
}

/// When a watch has expired, the library lists the pods again. What was deleted meanwhile shows only by its absence.
async fn follow(shared: &Arc<Shared>, access: &Access) -> anyhow::Result<Infallible> {
    let pods = shared.providers.kubernetes.pods(access).await?;
    let own =
        watcher::Config::default().labels(&format!("{INSTALLATION_LABEL}={}", shared.installation));
    let mut events = pin!(watcher::watcher(pods.clone(), own).default_backoff());
    let (mut unlisted, mut failures) = (HashSet::new(), 0);
    while let Some(event) = events.next().await {
        match event {
            // It comes before the listing is asked for, and also when that will fail.
            Ok(Event::Init) => {
                unlisted = nodes_with_pods(shared, access).await?;
                continue;
            }
            Ok(Event::InitApply(pod) | Event::Apply(pod)) => {
                if let Some(node) = node_of(shared, &pod).await? {
                    unlisted.remove(&node.name);
                    consider(shared, node, &pod).await?;
                } else if has_own_label(shared, &pod) && pod.metadata.deletion_timestamp.is_none() {
                    // A node is committed before its pod is created, and forgotten only after that has gone.
                    tracing::warn!(pod = pod.name_any(), "deleting a pod that is no node");
                    remove(&pods, &pod).await?;
                }
            }
            Ok(Event::InitDone) => {
                for node in std::mem::take(&mut unlisted) {
                    send(
                        shared,
                        &node,
                        PodEvent::Ended(status::lost("Its pod has disappeared.")),
                    )
                    .await;
                }
            }
            Ok(Event::Delete(pod)) => {
                if let Some(Node { name, .. }) = node_of(shared, &pod).await? {
                    if let Some(why) = status::disruption(&pod) {
                        send(shared, &name, PodEvent::Disrupted(why)).await;
                    }
                    send(
                        shared,
                        &name,
                        PodEvent::Ended(status::lost("Its pod was deleted.")),
                    )
                    .await;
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
    let is_it =
        |node: &Node| pod_name(&shared.installation, &name, node.created_at) == pod.name_any();
    Ok(known(shared, &name).await?.filter(is_it))
}

/// Those of the namespace's nodes whose pods are known to have been created.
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
            .and_then(|it| it.kubernetes)
            .is_some_and(|it| Access::of(&it) == *access)
    };
    let has_pod = nodes
        .into_iter()
        .filter(|it| own.contains(&it.name) || !matches!(it.state, NodeState::Starting { .. }));
    Ok(has_pod
        .filter(|node| is_here(node.compute.as_str()))
        .map(|node| node.name)
        .collect())
}

async fn consider(
    shared: &Arc<Shared>,
    Node {
        name: node,
        purpose,
        ..
    }: Node,
    pod: &Pod,
) -> anyhow::Result<()> {
    if let Some(purpose) = purpose.filter(|_| status::lacks_its_image(pod)) {
        pod_images::forget_published(shared, purpose.run).await?;
    }
    if let Some(error) = status::last_words_of_agent(pod) {
        shared
            .planner
            .send(Input::NodeFailedToStart {
                node: node.clone(),
                error,
            })
            .await;
    }
    send(shared, &node, status::news_of(pod)).await;
    Ok(())
}
