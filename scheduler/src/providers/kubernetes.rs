//! What the scheduler keeps of Kubernetes clusters. `runyard_kubernetes` talks to them.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;
use runyard_kubernetes::{Access, Clients, Manifest, Pod};
use runyard_planner::NodeName;
use runyard_proto::{Command, ComputeSpec, InstanceType, JobResources, KubernetesSpec, blob};
use tokio::sync::Notify;
use tokio_util::sync::DropGuard;

use crate::{config::Config, installation::Installation};

#[derive(Default)]
pub(crate) struct Clusters {
    pub clients: Clients,
    pub watches: Mutex<HashMap<Access, DropGuard>>,
    /// The nodes whose pods this scheduler has created, or whose agents have connected to it.
    pub own: Mutex<HashSet<NodeName>>,
    pub pod_has_gone: Notify,
}

/// The value of the owner label. It comes from the blobs' marker, which is new after a restore.
pub(crate) fn owner(installation: &Installation) -> String {
    let mark = installation.blob_mark.as_deref().unwrap_or_default();
    format!("{:.12}", blob::hash(mark.as_bytes()))
}

pub(crate) fn has_own_label(installation: &Installation, pod: &Pod) -> bool {
    pod.owner() == Some(&owner(installation))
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
