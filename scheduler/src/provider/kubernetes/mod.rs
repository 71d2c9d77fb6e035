//! Nodes that are pods. The planner says for which run each is, and Kubernetes says where it goes.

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
use runyard_planner::{Input, Node, NodeName, NodeState, PendingCause, PendingReason, PodEvent};
use runyard_proto::{
    AttemptId, Command, ComputeSpec, Image, InstanceType, JobResources, JoinToken, KubernetesSpec,
    Outcome, OutcomeKind, blob, lock,
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tokio_util::sync::DropGuard;

pub(crate) use self::{access::Access, watch::keep_watching};
use self::{
    access::{Failed, call},
    manifest::{Manifest, OWNER_LABEL, pod_name},
};
use super::{CreateNodeRequest, KUBERNETES};
use crate::{Config, Shared, auth::principal_named, leader::pod_images};

/// Room can also come from pods that are not Runyard's.
const ASK_AGAIN: Duration = Duration::from_secs(5);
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
        Ok(self
            .clients
            .lock()
            .await
            .entry(access.clone())
            .or_insert(pods)
            .clone())
    }
}

/// The mark of the blobs' place is new after a restore.
fn owner(shared: &Shared) -> String {
    format!(
        "{:.12}",
        blob::hash(shared.blob_mark.as_deref().unwrap_or_default().as_bytes())
    )
}

fn has_own_label(shared: &Shared, pod: &impl ResourceExt) -> bool {
    pod.labels().get(OWNER_LABEL) == Some(&owner(shared))
}

/// A pod whose agent has come here is this scheduler's, whoever created it.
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
    for name in settings
        .instance_types
        .keys()
        .cloned()
        .chain([String::new()])
    {
        let job = JobResources {
            instance_type: name,
            ..JobResources::default()
        };
        let manifest = Manifest {
            installation: &shared.installation,
            owner: &owner(shared),
            created_at: None,
            settings: &KubernetesSpec {
                run_as_user,
                ..settings.clone()
            },
            node: &node,
            gang: &node,
            run_name: "",
            command: &Command::default(),
            image: &settings.agent_image,
            pulls_afresh: false,
            instance_type: &instance_type(&shared.config, settings, &job)
                .map_err(anyhow::Error::msg)?,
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

async fn known(shared: &Shared, node: &NodeName) -> anyhow::Result<Option<Node>> {
    let name = node.clone();
    Ok(shared
        .planner
        .read(move |planner| planner.node(&name).cloned())
        .await?)
}

/// Returns once the pod is there, will never be, or is no longer wanted. Meanwhile it tells what it waits for.
pub(super) async fn create(
    shared: &Arc<Shared>,
    CreateNodeRequest {
        node,
        compute,
        secret,
    }: CreateNodeRequest,
) -> anyhow::Result<()> {
    let clusters = &shared.providers.kubernetes;
    // It is in the pod's specification, so the agent trades it at once.
    let token = JoinToken {
        is_exposed: true,
        ..shared.token_for(secret, node.to_string())
    }
    .to_text();
    let is_wanted = |node: &Node| matches!(node.state, NodeState::Starting { .. });
    while let Some(Node {
        purpose: Some(purpose),
        created_at,
        ..
    }) = known(shared, &node).await?.filter(is_wanted)
    {
        // An admin may be mending what the pod waits for.
        let compute = shared
            .computes
            .get(&compute.name)
            .context("the compute has been deleted")?;
        let settings = compute.kubernetes.unwrap_or_default();
        let (mut changed, pod_has_gone) = (
            shared.run_changed.subscribe(purpose.run),
            clusters.pod_has_gone.notified(),
        );
        let (run, refuse) = (shared.store.run(purpose.run).await?, async |reason| {
            send(
                shared,
                &node,
                PodEvent::Ended(Outcome::new(OutcomeKind::UserFailure, reason)),
            )
            .await;
            Ok(())
        });
        let job = run.job.command().context("the run has no command")?;
        let image = match pod_images::await_image(shared, &run, &settings, ASK_AGAIN).await? {
            pod_images::ImageState::Ready(image) => {
                let attempt = AttemptId::new(purpose.run.0, purpose.attempt);
                pod_images::pin_image(shared, attempt, &image)
                    .await?
                    .image
                    .unwrap_or_default()
                    .name
            }
            pod_images::ImageState::Failed(reason) => return refuse(reason).await,
            pod_images::ImageState::Building(why) => {
                send(
                    shared,
                    &node,
                    PodEvent::Held(PendingReason {
                        why,
                        cause: PendingCause::Other,
                    }),
                )
                .await;
                continue;
            }
        };
        let instance_type = match instance_type(
            &shared.config,
            &settings,
            &job.resources.clone().unwrap_or_default(),
        ) {
            Ok(instance_type) => instance_type,
            Err(why) => return refuse(format!("{} {why}", compute.name)).await,
        };
        let manifest = Manifest {
            installation: &shared.installation,
            owner: &owner(shared),
            created_at,
            settings: &settings,
            node: &node,
            gang: &purpose.gang,
            run_name: run.state.name.as_str(),
            command: &runyard_spec::command::render(job)
                .map_err(|error| anyhow::anyhow!("{error}"))?,
            image: &image,
            pulls_afresh: run
                .job
                .environment()
                .is_some_and(|spec| spec.generation > 0 && !spec.needs_build()),
            instance_type: &instance_type,
            account: principal_named(shared, &run.owner)
                .account
                .clone()
                .filter(|_| compute.run_as_submitter),
            join_token: &token,
            grace_seconds: shared.config.cancel_grace_seconds,
        };
        let pod = manifest.to_pod()?;
        let created = match clusters.pods(&Access::of(&settings)).await {
            Ok(pods) => create_once(shared, &pods, &pod).await,
            Err(error) => Err(Failed {
                code: 0,
                message: format!("{error:#}"),
            }),
        };
        match created {
            Err(failed) => {
                let said = failed
                    .message
                    .split_once(" is forbidden: ")
                    .map_or(&*failed.message, |(_, why)| why);
                if !failed.is_retryable() {
                    return refuse(format!("Kubernetes refuses its pod: {said}.")).await;
                }
                let why = format!("Kubernetes has not taken its pod yet: {said}.");
                let cause = if said.contains("quota") {
                    PendingCause::Quota
                } else {
                    PendingCause::Other
                };
                send(shared, &node, PodEvent::Held(PendingReason { why, cause })).await;
            }
            Ok(is_own) => {
                lock(&clusters.own).extend(is_own.then_some(node));
                return Ok(());
            }
        }
        tokio::select! {
            () = changed.woken() => {}
            () = pod_has_gone => {}
            () = sleep(ASK_AGAIN) => {}
        }
    }
    Ok(())
}

/// Whether the pod of that name is this scheduler's. It looks first, since a full quota refuses a pod that is there too.
async fn create_once(shared: &Shared, pods: &Api<Pod>, pod: &Pod) -> Result<bool, Failed> {
    match call(pods.get_metadata_opt(&pod.name_any())).await? {
        Some(found) => Ok(has_own_label(shared, &found)),
        None => call(pods.create(&PostParams::default(), pod))
            .await
            .map(|_| true),
    }
}

/// Its namespace's pods, and its own name there.
async fn locate(shared: &Shared, node: &NodeName) -> anyhow::Result<Option<(Api<Pod>, String)>> {
    let Some(Node {
        compute,
        created_at,
        ..
    }) = known(shared, node).await?
    else {
        return Ok(None);
    };
    let Some(settings) = shared
        .computes
        .get(compute.as_str())
        .and_then(|it| it.kubernetes)
    else {
        return Ok(None);
    };
    let pods = shared
        .providers
        .kubernetes
        .pods(&Access::of(&settings))
        .await?;
    Ok(Some((
        pods,
        pod_name(&shared.installation, node, created_at),
    )))
}

/// Nothing in it is wanted any more. With no grace at all it is unlisted while it may still run.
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
    match call(pods.delete(
        &pod.name_any(),
        &DeleteParams::default().grace_period(grace),
    ))
    .await
    {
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
            let _ = tokio::time::timeout(ASK_AGAIN, pod_has_gone).await;
        }
    }
    lock(&clusters.own).remove(node);
    Ok(())
}

/// `None` if the node is no pod, or its status does not show that in time.
async fn await_status<T>(
    shared: &Shared,
    node: &NodeName,
    retry_budget: Duration,
    find: impl Fn(&Pod) -> Option<T>,
) -> Option<T> {
    let look = async {
        let (pods, name) = locate(shared, node).await.ok()??;
        loop {
            match find(&call(pods.get(&name)).await.ok()?) {
                Some(found) => return Some(found),
                None => sleep(POLL_INTERVAL).await,
            }
        }
    };
    tokio::time::timeout(retry_budget, look)
        .await
        .ok()
        .flatten()
}

/// An agent sees only that its command was stopped from outside. Kubernetes knows by whom.
pub(crate) async fn review(shared: &Shared, node: &NodeName, outcome: Outcome) -> Outcome {
    let find = |pod: &Pod| {
        status::disruption(pod)
            .map(Err)
            .or_else(|| status::cause_of_end(pod).map(Ok))
    };
    match await_status(shared, node, STATUS_LAG, find).await {
        Some(Ok(cause)) => cause,
        Some(Err(why)) => {
            send(shared, node, PodEvent::Disrupted(why)).await;
            Outcome {
                reason: "The command was stopped with its pod.".into(),
                ..outcome
            }
        }
        None => outcome,
    }
}

/// Adds what the name stood for when the pod's container started.
pub(crate) async fn identify(shared: &Shared, node: &NodeName, image: &mut Image) {
    let find = |pod: &Pod| {
        status::job_status(pod)
            .map(|it| it.image_id.clone())
            .filter(|id| !id.is_empty())
    };
    let Some(id) = await_status(shared, node, IMAGE_ID_LAG, find).await else {
        return;
    };
    // An image that was imported has a digest too, under a name that no registry has.
    let is_pullable = id.split_once('@').is_some_and(|(repository, _)| {
        image
            .name
            .rsplit('/')
            .next()
            .and_then(|last| last.split([':', '@']).next())
            == repository.rsplit('/').next()
    });
    (image.digest, image.id) = (
        if is_pullable {
            id.clone()
        } else {
            String::new()
        },
        id,
    );
}
