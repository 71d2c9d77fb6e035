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
    Api,
    api::{DeleteParams, PostParams},
};
use runyard_planner::{Hold, Input, Node, NodeName, NodeState, PodNews};
use runyard_proto::{
    Command, ComputeSpec, Image, InstanceType, JobResources, JoinToken, KubernetesSpec, Outcome, OutcomeKind, lock,
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tokio_util::sync::DropGuard;

pub(crate) use self::{access::Access, watch::keep_watching};
use self::{
    access::{Failed, call},
    manifest::{Manifest, pod_name},
};
use super::{KUBERNETES, Order};
use crate::{Config, Shared, api, auth::person_named};

/// Room can also come from pods that are not Runyard's.
const ASK_AGAIN: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_millis(250);
const DELETION_PATIENCE: Duration = Duration::from_secs(20);
/// A kubelet reports what has happened to a container a second or two later.
const STATUS_LAG: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Clusters {
    clients: tokio::sync::Mutex<HashMap<Access, Api<Pod>>>,
    watches: Mutex<HashMap<Access, DropGuard>>,
    /// Until its agent connects, only this says that a node's pod should be there.
    created: Mutex<HashSet<NodeName>>,
    pod_has_gone: Notify,
}

impl Clusters {
    async fn pods(&self, access: &Access) -> anyhow::Result<Api<Pod>> {
        if let Some(pods) = self.clients.lock().await.get(access) {
            return Ok(pods.clone());
        }
        let pods = access.connect().await?;
        Ok(self.clients.lock().await.entry(access.clone()).or_insert(pods).clone())
    }
}

pub(crate) fn instance_type(
    config: &Config,
    settings: &KubernetesSpec,
    job: &JobResources,
) -> Result<InstanceType, String> {
    runyard_spec::kubernetes::instance_type_for(settings, job, config.capacity_of(&job.instance_type))
}

/// Whether the namespace can be reached, and would admit a pod of each instance type.
pub(crate) async fn check(shared: &Shared, compute: &ComputeSpec, settings: &KubernetesSpec) -> anyhow::Result<()> {
    let node = NodeName::from("trial-0");
    // Whoever submits has a uid of their own, which is not known yet.
    let run_as_user = settings.run_as_user.max(compute.run_as_submitter.into());
    for name in settings.instance_types.keys().cloned().chain([String::new()]) {
        let job = JobResources { instance_type: name, ..JobResources::default() };
        let manifest = Manifest {
            installation: &shared.installation,
            settings: &KubernetesSpec { run_as_user, ..settings.clone() },
            node: &node,
            gang: &node,
            run_name: "",
            command: &Command::default(),
            image: &settings.agent_image,
            pulls_afresh: false,
            instance_type: &instance_type(&shared.config, settings, &job).map_err(anyhow::Error::msg)?,
            account: None,
            join_token: "",
            grace_seconds: 0,
        };
        Access::of(settings).check(&manifest.to_pod()?).await?;
    }
    Ok(())
}

async fn tell(shared: &Shared, node: &NodeName, news: PodNews) {
    shared.engine.tell(Input::Pod { node: node.clone(), news }).await;
}

async fn known(shared: &Shared, node: &NodeName) -> anyhow::Result<Option<Node>> {
    let name = node.clone();
    Ok(shared.engine.read(move |planner| planner.node(&name).cloned()).await?)
}

/// Returns once the pod is there, will never be, or is no longer wanted. Meanwhile it tells what it waits for.
pub(super) async fn create(shared: &Arc<Shared>, Order { node, compute, secret }: Order) -> anyhow::Result<()> {
    let (settings, clusters) = (compute.kubernetes.clone().unwrap_or_default(), &shared.providers.kubernetes);
    // It is in the pod's specification, so the agent trades it at once.
    let token = JoinToken { is_exposed: true, ..shared.token_for(secret, node.to_string()) }.to_text();
    let is_wanted = |node: &Node| matches!(node.state, NodeState::Starting { .. });
    while let Some(purpose) = known(shared, &node).await?.filter(is_wanted).and_then(|node| node.purpose) {
        let (mut changed, pod_has_gone) = (shared.run_changed.subscribe(purpose.run), clusters.pod_has_gone.notified());
        let (run, refuse) = (shared.store.run(purpose.run).await?, async |reason| {
            tell(shared, &node, PodNews::Ended(Outcome::new(OutcomeKind::UserFailure, reason))).await;
            Ok(())
        });
        let job = run.job.command().context("the run has no command")?;
        let image = match api::await_image(shared, &run, &settings, ASK_AGAIN).await? {
            api::ImageState::Ready(image) => image.image.unwrap_or_default().name,
            api::ImageState::Failed(reason) => return refuse(reason).await,
            api::ImageState::Building(why) => {
                tell(shared, &node, PodNews::Held(Hold { why, lacks_room: false })).await;
                continue;
            }
        };
        let instance_type = match instance_type(&shared.config, &settings, &job.resources.clone().unwrap_or_default()) {
            Ok(instance_type) => instance_type,
            Err(why) => return refuse(format!("{} {why}", compute.name)).await,
        };
        let manifest = Manifest {
            installation: &shared.installation,
            settings: &settings,
            node: &node,
            gang: &purpose.gang,
            run_name: run.state.name.as_str(),
            command: &runyard_spec::command::render(job).map_err(|error| anyhow::anyhow!("{error}"))?,
            image: &image,
            pulls_afresh: run.job.environment().is_some_and(|spec| spec.generation > 0 && !spec.needs_build()),
            instance_type: &instance_type,
            account: person_named(shared, &run.owner).account.clone().filter(|_| compute.run_as_submitter),
            join_token: &token,
            grace_seconds: shared.config.cancel_grace_seconds,
        };
        let pod = manifest.to_pod()?;
        let created = match clusters.pods(&Access::of(&settings)).await {
            Ok(pods) => call(pods.create(&PostParams::default(), &pod)).await.map(drop),
            Err(error) => Err(Failed { code: 0, message: format!("{error:#}") }),
        };
        match created {
            Err(failed) if !failed.message.ends_with("already exists") => {
                let said = failed.message.split_once(" is forbidden: ").map_or(&*failed.message, |(_, why)| why);
                if !failed.may_pass() {
                    return refuse(format!("Kubernetes refuses its pod: {said}.")).await;
                }
                let why = format!("Kubernetes has not taken its pod yet: {said}.");
                tell(shared, &node, PodNews::Held(Hold { why, lacks_room: said.contains("quota") })).await;
            }
            _ => {
                lock(&clusters.created).insert(node);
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

/// Its namespace's pods, and its own name there.
async fn locate(shared: &Shared, node: &NodeName) -> anyhow::Result<Option<(Api<Pod>, String)>> {
    let compute = known(shared, node).await?.and_then(|node| shared.computes.get(node.compute.as_str()));
    let Some(settings) = compute.and_then(|compute| compute.kubernetes) else { return Ok(None) };
    Ok(Some((shared.providers.kubernetes.pods(&Access::of(&settings)).await?, pod_name(&shared.installation, node))))
}

/// Nothing in it is wanted any more. With no grace at all it would be unlisted while it may still run.
async fn remove(pods: &Api<Pod>, name: &str) -> Result<(), Failed> {
    match call(pods.delete(name, &DeleteParams::default().grace_period(1))).await {
        Err(failed) if failed.code != 404 => Err(failed),
        _ => Ok(()),
    }
}

pub(super) async fn delete(shared: &Shared, node: &NodeName) -> anyhow::Result<()> {
    if let Some((pods, name)) = locate(shared, node).await? {
        remove(&pods, &name).await?;
        let deadline = Instant::now() + DELETION_PATIENCE;
        loop {
            let pod_has_gone = shared.providers.kubernetes.pod_has_gone.notified();
            if call(pods.get_metadata_opt(&name)).await?.is_none() {
                break;
            }
            ensure!(Instant::now() < deadline, "the pod {name} is still terminating");
            let _ = tokio::time::timeout(ASK_AGAIN, pod_has_gone).await;
        }
    }
    lock(&shared.providers.kubernetes.created).remove(node);
    Ok(())
}

/// `None` if the node is no pod, or its status does not show that in time.
async fn await_status<T>(shared: &Shared, node: &NodeName, find: impl Fn(&Pod) -> Option<T>) -> Option<T> {
    let look = async {
        let (pods, name) = locate(shared, node).await.ok()??;
        loop {
            match find(&call(pods.get(&name)).await.ok()?) {
                Some(found) => return Some(found),
                None => sleep(LOOK_AGAIN).await,
            }
        }
    };
    tokio::time::timeout(STATUS_LAG, look).await.ok().flatten()
}

/// An agent sees only that its command was stopped from outside. Kubernetes knows by whom.
pub(crate) async fn review(shared: &Shared, node: &NodeName, outcome: Outcome) -> Outcome {
    let find = |pod: &Pod| status::disruption(pod).map(Err).or_else(|| status::cause_of_end(pod).map(Ok));
    match await_status(shared, node, find).await {
        Some(Ok(cause)) => cause,
        Some(Err(why)) => {
            tell(shared, node, PodNews::Disrupted(why)).await;
            Outcome { reason: "The command was stopped with its pod.".into(), ..outcome }
        }
        None => outcome,
    }
}

/// Adds what the name stood for when the pod's container started.
pub(crate) async fn identify(shared: &Shared, node: &NodeName, image: &mut Image) {
    let find = |pod: &Pod| status::job_status(pod).map(|it| it.image_id.clone()).filter(|id| !id.is_empty());
    let Some(id) = await_status(shared, node, find).await else { return };
    // An image that was imported has a digest too, under a name that no registry has.
    let is_pullable = id.split_once('@').is_some_and(|(repository, _)| {
        image.name.rsplit('/').next().and_then(|last| last.split([':', '@']).next()) == repository.rsplit('/').next()
    });
    (image.digest, image.id) = (if is_pullable { id.clone() } else { String::new() }, id);
}
