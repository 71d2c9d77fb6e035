//! What Kubernetes knows of a node that is a pod.

pub(crate) mod images;

use std::{sync::Arc, time::Duration};

use runyard_kubernetes::{Access, Namespace, Pod, pod_name};
use runyard_planner::{Input, Node, NodeName, PodEvent};
use runyard_proto::{Image, Outcome};
use tokio::time::sleep;

use crate::{
    cluster::{compute_cache::ComputeCache, planner_handle::PlannerHandle},
    installation::Installation,
    providers::kubernetes::Clusters,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A kubelet reports what has happened to a container a second or two later.
const STATUS_LAG: Duration = Duration::from_secs(5);

/// An image's id is sure to come, and a rerun depends on it.
const IMAGE_ID_LAG: Duration = Duration::from_secs(20);

/// Asks Kubernetes about the pod of a node.
pub(crate) struct PodNodes {
    pub installation: Arc<Installation>,
    pub planner: PlannerHandle,
    pub compute_cache: Arc<ComputeCache>,
    pub clusters: Arc<Clusters>,
}

impl PodNodes {
    /// A pod whose agent has connected to this scheduler is this scheduler's, whoever created it.
    pub fn adopt(&self, node: &NodeName) {
        self.clusters.own.lock().insert(node.clone());
    }

    pub async fn send(&self, node: &NodeName, event: PodEvent) {
        self.planner
            .send(Input::Pod {
                node: node.clone(),
                news: event,
            })
            .await;
    }

    pub async fn read_node(&self, node: &NodeName) -> anyhow::Result<Option<Node>> {
        let name = node.clone();
        Ok(self
            .planner
            .read(move |planner| planner.node(&name).cloned())
            .await?)
    }

    /// The namespace and the name of the node's pod.
    pub async fn locate(&self, node: &NodeName) -> anyhow::Result<Option<(Namespace, String)>> {
        let Some(Node {
            compute,
            created_at,
            ..
        }) = self.read_node(node).await?
        else {
            return Ok(None);
        };
        let Some(settings) = self
            .compute_cache
            .get(compute.as_str())
            .and_then(|spec| spec.kubernetes)
        else {
            return Ok(None);
        };
        let namespace = self.clusters.clients.get(&Access::of(&settings)).await?;
        let name = pod_name(&self.installation.id, node, created_at);
        Ok(Some((namespace, name)))
    }

    /// `None` if the node is no pod, or its status does not satisfy `find` in time.
    async fn await_status<T>(
        &self,
        node: &NodeName,
        timeout: Duration,
        find: impl Fn(&Pod) -> Option<T>,
    ) -> Option<T> {
        let poll = async {
            let (namespace, name) = self.locate(node).await.ok()??;
            loop {
                let pod = namespace.get(&name).await.ok()?;
                match find(&pod) {
                    Some(found) => return Some(found),
                    None => sleep(POLL_INTERVAL).await,
                }
            }
        };
        tokio::time::timeout(timeout, poll).await.ok().flatten()
    }

    /// An agent sees only that its command was stopped from outside. Kubernetes knows by whom.
    pub async fn review(&self, node: &NodeName, outcome: Outcome) -> Outcome {
        enum Cause {
            Disrupted(String),
            Ended(Outcome),
        }

        let find = |pod: &Pod| match pod.disruption() {
            Some(why) => Some(Cause::Disrupted(why)),
            None => pod.cause_of_end().map(Cause::Ended),
        };
        match self.await_status(node, STATUS_LAG, find).await {
            Some(Cause::Ended(cause)) => cause,
            Some(Cause::Disrupted(why)) => {
                self.send(node, PodEvent::Disrupted(why)).await;
                Outcome {
                    reason: "The command was stopped with its pod.".into(),
                    ..outcome
                }
            }
            None => outcome,
        }
    }

    /// Adds the id and the digest that the image's name stood for when the pod's container started.
    pub async fn identify(&self, node: &NodeName, image: &mut Image) {
        let find = |pod: &Pod| pod.image_id().map(str::to_owned);
        let Some(id) = self.await_status(node, IMAGE_ID_LAG, find).await else {
            return;
        };
        // An image that was imported has a digest too, under a name that no registry has.
        let last_part = image.name.rsplit('/').next();
        let short_name = last_part.and_then(|last| last.split([':', '@']).next());
        let is_pullable = id
            .split_once('@')
            .is_some_and(|(repository, _)| short_name == repository.rsplit('/').next());
        image.digest = if is_pullable {
            id.clone()
        } else {
            String::new()
        };
        image.id = id;
    }
}
