//! Nodes that are pods. The planner decides which run each pod is for, and Kubernetes decides where
//! it goes.

mod watch;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use runyard_kubernetes::{Access, ErrorKind, Manifest, NewPod};
use runyard_planner::{
    Node, NodeName, NodeState, PendingCause, PendingReason, PodBinding, PodEvent, Timestamp,
};
use runyard_proto::{AttemptId, ComputeSpec, JoinToken, Outcome, OutcomeKind};
use runyard_store::Store;
use tokio::time::{Instant, sleep};

use crate::{
    auth::users::Users,
    cluster::{
        compute_cache::ComputeCache, notifications::Notifications, planner_handle::PlannerHandle,
    },
    config::Config,
    installation::Installation,
    providers::{
        CreateNodeRequest, Provider,
        kubernetes::{Clusters, has_own_label, instance_type, owner},
    },
    services::pods::{
        PodNodes,
        images::{ImageState, PodImages},
    },
    term::Term,
};

/// Room can also come from pods that are not Runyard's.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const DELETION_TIMEOUT: Duration = Duration::from_secs(20);

/// How one try to create a pod went.
enum Creation {
    Exists {
        is_own: bool,
    },
    /// The run fails with this reason.
    Refused(String),
    /// The try has already waited for the image's build, so the next needs no pause.
    AwaitsImage(String),
    Pending(PendingReason),
}

impl From<runyard_kubernetes::Error> for Creation {
    fn from(error: runyard_kubernetes::Error) -> Self {
        let said = error.reason();
        let cause = match error.kind() {
            ErrorKind::Quota => PendingCause::Quota,
            ErrorKind::Transient => PendingCause::Other,
            ErrorKind::PodSecurity | ErrorKind::Refused => {
                return Self::Refused(format!("Kubernetes refuses its pod: {said}."));
            }
        };
        let why = format!("Kubernetes has not taken its pod yet: {said}.");
        Self::Pending(PendingReason { why, cause })
    }
}

/// Creates, watches and deletes the pods of Kubernetes computes.
pub(crate) struct PodController {
    pub config: Arc<Config>,
    pub installation: Arc<Installation>,
    pub term: Term,
    pub store: Store,
    pub planner: PlannerHandle,
    pub compute_cache: Arc<ComputeCache>,
    pub notifications: Arc<Notifications>,
    pub users: Arc<Users>,
    pub clusters: Arc<Clusters>,
    pub pod_images: Arc<PodImages>,
    pub pod_nodes: Arc<PodNodes>,
}

#[async_trait]
impl Provider for PodController {
    /// Returns once the pod exists, will never exist, or is no longer wanted. Meanwhile it reports
    /// what it waits for.
    async fn create(&self, request: CreateNodeRequest) -> anyhow::Result<()> {
        let CreateNodeRequest {
            node,
            compute,
            secret,
        } = request;
        let clusters = &self.clusters;
        // The token is in the pod's specification, so the agent exchanges it at once.
        let token = JoinToken {
            is_exposed: true,
            ..self.installation.token_for(secret, node.to_string())
        }
        .to_text();
        let is_wanted = |node: &Node| matches!(node.state, NodeState::Starting { .. });
        while let Some(Node {
            purpose: Some(binding),
            created_at,
            ..
        }) = self.pod_nodes.read_node(&node).await?.filter(is_wanted)
        {
            // Read anew each time, since an admin may be mending what the pod waits for.
            let compute = self
                .compute_cache
                .get(&compute.name)
                .context("the compute has been deleted")?;
            let mut run_changed = self.notifications.run_changed.subscribe(binding.run);
            let pod_has_gone = clusters.pod_has_gone.notified();

            match self
                .try_create(&node, &binding, created_at, compute, &token)
                .await?
            {
                Creation::Exists { is_own } => {
                    if is_own {
                        self.pod_nodes.adopt(&node);
                    }
                    return Ok(());
                }
                Creation::Refused(reason) => {
                    let outcome = Outcome::new(OutcomeKind::UserFailure, reason);
                    self.pod_nodes.send(&node, PodEvent::Ended(outcome)).await;
                    return Ok(());
                }
                Creation::AwaitsImage(why) => {
                    let reason = PendingReason {
                        why,
                        cause: PendingCause::Other,
                    };
                    self.pod_nodes.send(&node, PodEvent::Held(reason)).await;
                }
                Creation::Pending(reason) => {
                    self.pod_nodes.send(&node, PodEvent::Held(reason)).await;
                    tokio::select! {
                        () = run_changed.woken() => {}
                        () = pod_has_gone => {}
                        () = sleep(RETRY_INTERVAL) => {}
                    }
                }
            }
        }
        Ok(())
    }

    async fn delete(&self, node: &NodeName) -> anyhow::Result<()> {
        let clusters = &self.clusters;
        if let Some((namespace, name)) = self.pod_nodes.locate(node).await?
            && let Some(pod) = namespace.get_metadata(&name).await?
        {
            if !has_own_label(&self.installation, &pod) && !clusters.own.lock().contains(node) {
                tracing::warn!(
                    pod = name,
                    "leaving a pod that the original of this restored installation may be using"
                );
                return Ok(());
            }
            namespace.delete(&pod).await?;
            let deadline = Instant::now() + DELETION_TIMEOUT;
            loop {
                let pod_has_gone = clusters.pod_has_gone.notified();
                if namespace.get_metadata(&name).await?.is_none() {
                    break;
                }
                ensure!(
                    Instant::now() < deadline,
                    "the pod {name} is still terminating"
                );
                let _ = tokio::time::timeout(RETRY_INTERVAL, pod_has_gone).await;
            }
        }
        clusters.own.lock().remove(node);
        Ok(())
    }

    fn start(self: Arc<Self>) {
        self.update_watches();
    }
}

impl PodController {
    async fn try_create(
        &self,
        node: &NodeName,
        binding: &PodBinding,
        created_at: Option<Timestamp>,
        compute: ComputeSpec,
        join_token: &str,
    ) -> anyhow::Result<Creation> {
        let settings = compute.kubernetes.unwrap_or_default();
        let run = self.store.run(binding.run).await?;
        let job = run.job.command().context("the run has no command")?;

        let image = match self
            .pod_images
            .await_image(&run, &settings, RETRY_INTERVAL)
            .await?
        {
            ImageState::Ready(image) => image,
            ImageState::Failed(reason) => return Ok(Creation::Refused(reason)),
            ImageState::Building(why) => return Ok(Creation::AwaitsImage(why)),
        };
        let attempt = AttemptId::new(binding.run.0, binding.attempt);
        let pinned = self.pod_images.pin_image(attempt, &image).await?;
        let image = pinned.image.unwrap_or_default().name;

        let resources = job.resources.clone().unwrap_or_default();
        let instance_type = match instance_type(&self.config, &settings, &resources) {
            Ok(instance_type) => instance_type,
            Err(why) => return Ok(Creation::Refused(format!("{} {why}", compute.name))),
        };
        let command =
            runyard_spec::command::render(job).map_err(|error| anyhow::anyhow!("{error}"))?;
        let pulls_afresh = run
            .job
            .environment()
            .is_some_and(|spec| spec.generation > 0 && !spec.needs_build());
        let account = if compute.run_as_submitter {
            self.users.principal(&run.owner).account.clone()
        } else {
            None
        };
        let manifest = Manifest {
            installation: &self.installation.id,
            owner: &owner(&self.installation),
            created_at,
            settings: &settings,
            node,
            gang: &binding.gang,
            run_name: run.state.name.as_str(),
            command: &command,
            image: &image,
            pulls_afresh,
            instance_type: &instance_type,
            account,
            join_token,
            grace_seconds: self.config.cancel_grace_seconds,
        };
        let pod = manifest.to_pod()?;
        Ok(match self.create_once(&Access::of(&settings), &pod).await {
            Ok(is_own) => Creation::Exists { is_own },
            Err(error) => error.into(),
        })
    }

    /// Returns whether the pod is this scheduler's. It looks first, since a full quota refuses even
    /// a pod that already exists.
    async fn create_once(&self, access: &Access, pod: &NewPod) -> runyard_kubernetes::Result<bool> {
        let namespace = self.clusters.clients.get(access).await?;
        if let Some(found) = namespace.get_metadata(pod.name()).await? {
            return Ok(has_own_label(&self.installation, &found));
        }
        namespace.create(pod).await?;
        Ok(true)
    }
}
