//! Namespaces of Kubernetes clusters, and the pods in them.

pub(crate) mod access;
pub(crate) mod manifest;
pub(crate) mod status;

use std::{
    collections::{HashMap, HashSet},
    sync::Mutex,
};

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::DeleteParams};
use runyard_planner::NodeName;
use runyard_proto::{Command, ComputeSpec, InstanceType, JobResources, KubernetesSpec, blob};
use tokio::sync::Notify;
use tokio_util::sync::DropGuard;

use self::{
    access::{Access, Failed, call},
    manifest::{Manifest, OWNER_LABEL},
};
use crate::{clock::now, config::Config, installation::Installation};

/// A pod whose node has gone would be terminating for ever.
const UNLIST_AFTER_SECONDS: i64 = 300;

#[derive(Default)]
pub(crate) struct Clusters {
    pub clients: tokio::sync::Mutex<HashMap<Access, Api<Pod>>>,
    pub watches: Mutex<HashMap<Access, DropGuard>>,
    /// The nodes whose pods this scheduler has created, or whose agents have connected to it.
    pub own: Mutex<HashSet<NodeName>>,
    pub pod_has_gone: Notify,
}

impl Clusters {
    pub async fn pods(&self, access: &Access) -> anyhow::Result<Api<Pod>> {
        if let Some(pods) = self.clients.lock().await.get(access) {
            return Ok(pods.clone());
        }
        let pods = access.connect().await?;
        let mut clients = self.clients.lock().await;
        Ok(clients.entry(access.clone()).or_insert(pods).clone())
    }
}

/// The value of the owner label. It comes from the blobs' marker, which is new after a restore.
pub(crate) fn owner(installation: &Installation) -> String {
    format!(
        "{:.12}",
        blob::hash(
            installation
                .blob_mark
                .as_deref()
                .unwrap_or_default()
                .as_bytes()
        )
    )
}

pub(crate) fn has_own_label(installation: &Installation, pod: &impl ResourceExt) -> bool {
    pod.labels().get(OWNER_LABEL) == Some(&owner(installation))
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
    installation: &Installation,
    config: &Config,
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
        let instance_type = instance_type(config, settings, &job).map_err(anyhow::Error::msg)?;
        let manifest = Manifest {
            installation: &installation.id,
            owner: &owner(installation),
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

/// Nothing in the pod is wanted any more. With a grace period of 0, Kubernetes unlists a pod that may still be running.
pub(crate) async fn remove(pods: &Api<Pod>, pod: &impl ResourceExt) -> Result<(), Failed> {
    let seconds_late = pod
        .meta()
        .deletion_timestamp
        .as_ref()
        .map(|due| now().0 / 1000 - due.0.as_second());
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
