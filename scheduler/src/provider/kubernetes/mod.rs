//! Nodes that are pods. The planner decides which run each pod is for, and Kubernetes decides where it goes.

mod access;
mod manifest;
mod status;
mod watch;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams},
};
use runyard_planner::{
    Input, Node, NodeName, NodeState, PendingCause, PendingReason, PodBinding, PodEvent, Timestamp,
};
use runyard_proto::{
    AttemptId, Command, ComputeSpec, Image, InstanceType, JobResources, JoinToken, KubernetesSpec,
    Outcome, OutcomeKind, blob, lock,
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tokio_util::sync::DropGuard;

use self::{
    access::{Failed, call},
    manifest::{Manifest, OWNER_LABEL, pod_name},
};
use super::{CreateNodeRequest, KUBERNETES};
use crate::{
    Config, Shared,
    auth::principal_named,
    leader::pod_images::{self, ImageState},
};

pub(crate) use self::{access::Access, watch::keep_watching};

/// Room can also come from pods that are not Runyard's.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const DELETION_TIMEOUT: Duration = Duration::from_secs(20);
/// A pod whose node has gone would be terminating for ever.
const UNLIST_AFTER_SECONDS: i64 = 300;
/// A kubelet reports what has happened to a container a second or two later.
const STATUS_LAG: Duration = Duration::from_secs(5);
/// An image's id is sure to come, and a rerun depends on it.
const IMAGE_ID_LAG: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct Clusters {
    clients: tokio::sync::Mutex<HashMap<Access, Api<Pod>>>,
    watches: Mutex<HashMap<Access, DropGuard>>,
    /// The nodes whose pods this scheduler has created, or whose agents have connected to it.
    own: Mutex<HashSet<NodeName>>,
    pod_has_gone: Notify,
}

impl Clusters {
    async fn pods(&self, access: &Access) -> anyhow::Result<Api<Pod>> {
        if let Some(pods) = self.clients.lock().await.get(access) {
            return Ok(pods.clone());
        }
        let pods = access.connect().await?;
        let mut clients = self.clients.lock().await;
        Ok(clients.entry(access.clone()).or_insert(pods).clone())
    }
}

/// The value of the owner label. It comes from the blobs' marker, which is new after a restore.
fn owner(shared: &Shared) -> String {
    format!(
        "{:.12}",
        blob::hash(shared.blob_mark.as_deref().unwrap_or_default().as_bytes())
    )
}

fn has_own_label(shared: &Shared, pod: &impl ResourceExt) -> bool {
    pod.labels().get(OWNER_LABEL) == Some(&owner(shared))
}

/// A pod whose agent has connected to this scheduler is this scheduler's, whoever created it.
pub(crate) fn adopt(shared: &Shared, node: &NodeName) {
    lock(&shared.providers.kubernetes.own).insert(node.clone());
}

pub(crate) fn instance_type(
    config: &Config,
    settings: &KubernetesSpec,
    job: &JobResources,
) -> Result<InstanceType, String> {
    runyard_spec::kubernetes::instance_type_for(
        settings,
        job,
        config.capacity_of(&job.instance_type),
    )
}

/// Whether the namespace can be reached, and would admit a pod of each instance type.
pub(crate) async fn check(
    shared: &Shared,
    compute: &ComputeSpec,
    settings: &KubernetesSpec,
) -> anyhow::Result<()> {
    let node = NodeName::from("trial-0");
    // Whoever submits has a uid of their own, which is not known yet.
    let run_as_user = settings.run_as_user.max(compute.run_as_submitter.into());
    let settings_with_user = KubernetesSpec {
        run_as_user,
        ..settings.clone()
    };
    let names = settings.instance_types.keys().cloned();
    for name in names.chain([String::new()]) {
        let job = JobResources {
            instance_type: name,
            ..JobResources::default()
        };
        let instance_type =
            instance_type(&shared.config, settings, &job).map_err(anyhow::Error::msg)?;
        let manifest = Manifest {
            installation: &shared.installation,
            owner: &owner(shared),
            created_at: None,
            settings: &settings_with_user,
            node: &node,
            gang: &node,
            run_name: "",
            command: &Command::default(),
            image: &settings.agent_image,
            pulls_afresh: false,
            instance_type: &instance_type,
            account: None,
            join_token: "",
            grace_seconds: 0,
        };
        Access::of(settings).check(&manifest.to_pod()?).await?;
    }
    Ok(())
}

async fn send(shared: &Shared, node: &NodeName, news: PodEvent) {
    shared
        .planner
        .send(Input::Pod {
            node: node.clone(),
            news,
        })
        .await;
}

async fn read_node(shared: &Shared, node: &NodeName) -> anyhow::Result<Option<Node>> {
    let name = node.clone();
    Ok(shared
        .planner
        .read(move |planner| planner.node(&name).cloned())
        .await?)
}

/// Returns once the pod exists, will never exist, or is no longer wanted. Meanwhile it reports what it waits for.
pub(super) async fn create(shared: &Arc<Shared>, request: CreateNodeRequest) -> anyhow::Result<()> {
    let CreateNodeRequest {
        node,
        compute,
        secret,
    } = request;
    let clusters = &shared.providers.kubernetes;
    // The token is in the pod's specification, so the agent exchanges it at once.
    let token = JoinToken {
        is_exposed: true,
        ..shared.token_for(secret, node.to_string())
    }
    .to_text();
    let is_wanted = |node: &Node| matches!(node.state, NodeState::Starting { .. });
    while let Some(Node {
        purpose: Some(binding),
        created_at,
        ..
    }) = read_node(shared, &node).await?.filter(is_wanted)
    {
        // Read anew each time, since an admin may be mending what the pod waits for.
        let compute = shared
            .computes
            .get(&compute.name)
            .context("the compute has been deleted")?;
        let mut run_changed = shared.run_changed.subscribe(binding.run);
        let pod_has_gone = clusters.pod_has_gone.notified();

        match try_create(shared, &node, &binding, created_at, compute, &token).await? {
            Creation::Exists { is_own } => {
                if is_own {
                    adopt(shared, &node);
                }
                return Ok(());
            }
            Creation::Refused(reason) => {
                let outcome = Outcome::new(OutcomeKind::UserFailure, reason);
                send(shared, &node, PodEvent::Ended(outcome)).await;
                return Ok(());
            }
            Creation::AwaitsImage(why) => {
                let reason = PendingReason {
                    why,
                    cause: PendingCause::Other,
                };
                send(shared, &node, PodEvent::Held(reason)).await;
            }
            Creation::Pending(reason) => {
                send(shared, &node, PodEvent::Held(reason)).await;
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

impl From<Failed> for Creation {
    fn from(failed: Failed) -> Self {
        let said = failed
            .message
            .split_once(" is forbidden: ")
            .map_or(&*failed.message, |(_, why)| why);
        if !failed.is_retryable() {
            return Self::Refused(format!("Kubernetes refuses its pod: {said}."));
        }
        let why = format!("Kubernetes has not taken its pod yet: {said}.");
        let cause = if said.contains("quota") {
            PendingCause::Quota
        } else {
            PendingCause::Other
        };
        Self::Pending(PendingReason { why, cause })
    }
}

async fn try_create(
    shared: &Arc<Shared>,
    node: &NodeName,
    binding: &PodBinding,
    created_at: Option<Timestamp>,
    compute: ComputeSpec,
    join_token: &str,
) -> anyhow::Result<Creation> {
    let settings = compute.kubernetes.unwrap_or_default();
    let run = shared.store.run(binding.run).await?;
    let job = run.job.command().context("the run has no command")?;

    let image = match pod_images::await_image(shared, &run, &settings, RETRY_INTERVAL).await? {
        ImageState::Ready(image) => image,
        ImageState::Failed(reason) => return Ok(Creation::Refused(reason)),
        ImageState::Building(why) => return Ok(Creation::AwaitsImage(why)),
    };
    let attempt = AttemptId::new(binding.run.0, binding.attempt);
    let pinned = pod_images::pin_image(shared, attempt, &image).await?;
    let image = pinned.image.unwrap_or_default().name;

    let resources = job.resources.clone().unwrap_or_default();
    let instance_type = match instance_type(&shared.config, &settings, &resources) {
        Ok(instance_type) => instance_type,
        Err(why) => return Ok(Creation::Refused(format!("{} {why}", compute.name))),
    };
    let command = runyard_spec::command::render(job).map_err(|error| anyhow::anyhow!("{error}"))?;
    let pulls_afresh = run
        .job
        .environment()
        .is_some_and(|spec| spec.generation > 0 && !spec.needs_build());
    let account = if compute.run_as_submitter {
        principal_named(shared, &run.owner).account.clone()
    } else {
        None
    };
    let manifest = Manifest {
        installation: &shared.installation,
        owner: &owner(shared),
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
        grace_seconds: shared.config.cancel_grace_seconds,
    };
    let pod = manifest.to_pod()?;

    let clusters = &shared.providers.kubernetes;
    let created = match clusters.pods(&Access::of(&settings)).await {
        Ok(pods) => create_once(shared, &pods, &pod).await,
        Err(error) => Err(Failed {
            code: 0,
            message: format!("{error:#}"),
        }),
    };
    Ok(match created {
        Ok(is_own) => Creation::Exists { is_own },
        Err(failed) => failed.into(),
    })
}

/// Returns whether the pod is this scheduler's. It looks first, since a full quota refuses even a pod that already exists.
async fn create_once(shared: &Shared, pods: &Api<Pod>, pod: &Pod) -> Result<bool, Failed> {
    match call(pods.get_metadata_opt(&pod.name_any())).await? {
        Some(found) => Ok(has_own_label(shared, &found)),
        None => {
            call(pods.create(&PostParams::default(), pod)).await?;
            Ok(true)
        }
    }
}

/// The API for the pods of the node's namespace, and the name of the node's pod.
async fn locate(shared: &Shared, node: &NodeName) -> anyhow::Result<Option<(Api<Pod>, String)>> {
    let Some(Node {
        compute,
        created_at,
        ..
    }) = read_node(shared, node).await?
    else {
        return Ok(None);
    };
    let Some(settings) = shared
        .computes
        .get(compute.as_str())
        .and_then(|spec| spec.kubernetes)
    else {
        return Ok(None);
    };
    let clusters = &shared.providers.kubernetes;
    let pods = clusters.pods(&Access::of(&settings)).await?;
    let name = pod_name(&shared.installation, node, created_at);
    Ok(Some((pods, name)))
}

/// Nothing in the pod is wanted any more. With a grace period of 0, Kubernetes unlists a pod that may still be running.
async fn remove(pods: &Api<Pod>, pod: &impl ResourceExt) -> Result<(), Failed> {
    let seconds_late = pod
        .meta()
        .deletion_timestamp
        .as_ref()
        .map(|due| crate::now().0 / 1000 - due.0.as_second());
    let grace = if seconds_late > Some(UNLIST_AFTER_SECONDS) {
        0
    } else {
        1
    };
    let params = DeleteParams::default().grace_period(grace);
    match call(pods.delete(&pod.name_any(), &params)).await {
        Err(failed) if failed.code != 404 => Err(failed),
        _ => Ok(()),
    }
}

pub(super) async fn delete(shared: &Shared, node: &NodeName) -> anyhow::Result<()> {
    let clusters = &shared.providers.kubernetes;
    if let Some((pods, name)) = locate(shared, node).await?
        && let Some(pod) = call(pods.get_metadata_opt(&name)).await?
    {
        if !has_own_label(shared, &pod) && !lock(&clusters.own).contains(node) {
            tracing::warn!(
                pod = name,
                "leaving a pod that the original of this restored installation may be using"
            );
            return Ok(());
        }
        remove(&pods, &pod).await?;
        let deadline = Instant::now() + DELETION_TIMEOUT;
        loop {
            let pod_has_gone = clusters.pod_has_gone.notified();
            if call(pods.get_metadata_opt(&name)).await?.is_none() {
                break;
            }
            ensure!(
                Instant::now() < deadline,
                "the pod {name} is still terminating"
            );
            let _ = tokio::time::timeout(RETRY_INTERVAL, pod_has_gone).await;
        }
    }
    lock(&clusters.own).remove(node);
    Ok(())
}

/// `None` if the node is no pod, or its status does not satisfy `find` in time.
async fn await_status<T>(
    shared: &Shared,
    node: &NodeName,
    timeout: Duration,
    find: impl Fn(&Pod) -> Option<T>,
) -> Option<T> {
    let poll = async {
        let (pods, name) = locate(shared, node).await.ok()??;
        loop {
            let pod = call(pods.get(&name)).await.ok()?;
            match find(&pod) {
                Some(found) => return Some(found),
                None => sleep(POLL_INTERVAL).await,
            }
        }
    };
    tokio::time::timeout(timeout, poll).await.ok().flatten()
}

/// An agent sees only that its command was stopped from outside. Kubernetes knows by whom.
pub(crate) async fn review(shared: &Shared, node: &NodeName, outcome: Outcome) -> Outcome {
    enum Cause {
        Disrupted(String),
        Ended(Outcome),
    }

    let find = |pod: &Pod| match status::disruption(pod) {
        Some(why) => Some(Cause::Disrupted(why)),
        None => status::cause_of_end(pod).map(Cause::Ended),
    };
    match await_status(shared, node, STATUS_LAG, find).await {
        Some(Cause::Ended(cause)) => cause,
        Some(Cause::Disrupted(why)) => {
            send(shared, node, PodEvent::Disrupted(why)).await;
            Outcome {
                reason: "The command was stopped with its pod.".into(),
                ..outcome
            }
        }
        None => outcome,
    }
}

/// Adds the id and the digest that the image's name stood for when the pod's container started.
pub(crate) async fn identify(shared: &Shared, node: &NodeName, image: &mut Image) {
    let find = |pod: &Pod| {
        status::job_status(pod)
            .map(|job| job.image_id.clone())
            .filter(|id| !id.is_empty())
    };
    let Some(id) = await_status(shared, node, IMAGE_ID_LAG, find).await else {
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
