//! What a node does between runs: checking that it can take work, and clearing away what should not be there.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    path::Path,
    sync::Mutex,
    time::Duration,
};

use runyard_proto::{WithheldGpu, lock, text};
use tokio::time::{Instant, sleep};

use crate::{Node, attempt::Folder, docker::Docker, docker_last_seen, identity::Identity, machine};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// What the scheduler must know before it gives the node work.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Condition {
    trouble: Option<Trouble>,
    pub withheld_gpus: BTreeMap<String, WithheldGpu>,
    pub is_evicted: bool,
}

/// Why the node cannot take work, with the reason that users see.
#[derive(Clone, PartialEq)]
enum Trouble {
    DockerUnavailable(String),
    DiskFull(String),
}

/// The names of the containers that the agent runs for itself, and not for an attempt.
#[derive(Default)]
pub(crate) struct OwnContainers(Mutex<BTreeSet<String>>);

/// Once this guard is dropped, a container of that name is a stray.
pub(crate) struct OwnName<'a> {
    containers: &'a OwnContainers,
    name: String,
}

impl OwnContainers {
    pub fn register(&self, name: String) -> OwnName<'_> {
        lock(&self.0).insert(name.clone());
        OwnName {
            containers: self,
            name,
        }
    }
}

impl OwnName<'_> {
    pub fn as_str(&self) -> &str {
        &self.name
    }
}

impl Drop for OwnName<'_> {
    fn drop(&mut self) {
        lock(&self.containers.0).remove(&self.name);
    }
}

impl Condition {
    /// Empty if the node can take new work.
    pub fn unready_reason(&self) -> String {
        match &self.trouble {
            _ if self.is_evicted => "its machine is being taken away".into(),
            Some(Trouble::DockerUnavailable(reason) | Trouble::DiskFull(reason)) => reason.clone(),
            None => String::new(),
        }
    }
}

pub(crate) async fn run(node: &Node) -> Infallible {
    let check = async {
        loop {
            sleep(CHECK_INTERVAL).await;
            check_readiness(node).await;
        }
    };
    let sweep = async {
        loop {
            if let Some(docker) = &node.docker {
                // An engine that is away shows in the node's readiness.
                let _ = remove_stray_containers(
                    docker,
                    &node.folder,
                    &node.identity,
                    &node.own_containers,
                )
                .await;
            }
            sleep(SWEEP_INTERVAL).await;
        }
    };
    let evict = async {
        loop {
            node.cache.eviction_requested().await;
            let began = Instant::now();
            if let Err(error) = node.cache.evict(node.docker.as_ref()).await {
                tracing::warn!(%error, "cannot bring the cache within its budget");
            }
            // A pass looks at every cached file.
            sleep(began.elapsed() * 10).await;
        }
    };
    tokio::select! {
        never = check => never,
        never = sweep => never,
        never = evict => never,
        never = node.mounts.keep_checking() => never,
    }
}

pub(crate) async fn check_readiness(node: &Node) {
    let mut trouble = None;
    if let Some(docker) = &node.docker {
        match docker.check().await {
            Ok(()) => docker_last_seen::renew(&node.cache.path("")),
            Err(why) => trouble = Some(Trouble::DockerUnavailable(why.to_string())),
        }
    }
    if machine::disk_is_low(&node.folder) {
        node.cache.request_eviction();
        trouble = trouble.or_else(|| Some(full_disk(node)));
    }

    let withheld_gpus = withheld_gpus(node).await;
    node.condition.send_if_modified(|current| {
        let new = Condition {
            trouble,
            withheld_gpus,
            is_evicted: current.is_evicted,
        };
        std::mem::replace(current, new) != *current
    });
}

fn full_disk(node: &Node) -> Trouble {
    // The first figure stays, so that the reason does not change with every write.
    if let Some(earlier @ Trouble::DiskFull(_)) = &node.condition.borrow().trouble {
        return earlier.clone();
    }
    let free = text::bytes(machine::disk_space(&node.folder).0);
    Trouble::DiskFull(format!(
        "its disk is full, with {free} free in {}",
        node.folder.display()
    ))
}

async fn withheld_gpus(node: &Node) -> BTreeMap<String, WithheldGpu> {
    // From inside a container, the agent cannot tell who owns a process. Any on a run's GPU counts as that run's.
    let mut assigned = lock(&node.assigned_gpus).clone();
    let uuids = node
        .machine
        .gpus
        .found
        .iter()
        .map(|gpu| gpu.uuid.clone())
        .collect();
    let mut withheld = node.machine.gpu_troubles(uuids).await;
    assigned.extend(lock(&node.assigned_gpus).iter().cloned());
    withheld.retain(|uuid, why| why.is_broken || !assigned.contains(uuid));
    withheld
}

/// The engine may go on creating a container after the request's sender has died, or has given the attempt up.
pub(crate) async fn remove_stray_containers(
    docker: &Docker,
    folder: &Path,
    identity: &Identity,
    own: &OwnContainers,
) -> anyhow::Result<()> {
    // In this order, since an attempt's folder comes before its container and goes after it.
    let containers = docker.containers_of_node().await?;
    let mut held: Vec<_> = Folder::list(folder)?
        .into_iter()
        .map(|id| Folder::new(folder, identity, id).name)
        .collect();
    held.extend(lock(&own.0).iter().cloned());
    for name in &containers {
        let owner = name.trim_end_matches("-reclaim");
        if !held.iter().any(|held| held == owner) {
            docker.remove_container(name).await?;
        }
    }
    Ok(())
}
