//! A node as a pod: the job's container under the shim, and the agent beside it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1;
use runyard_planner::{NodeName, Timestamp};
use runyard_proto::{Command, InstanceType, KubernetesSpec, Toleration, UnixAccount, blob, pod::*};
use serde_json::{Value, json};

use crate::{Error, Result};

pub(crate) const INSTALLATION_LABEL: &str = "runyard/installation";
/// A restored backup is the same installation as its original, but has another owner.
pub(crate) const OWNER_LABEL: &str = "runyard/owner";
pub(crate) const NODE_ANNOTATION: &str = "runyard/node";
pub(crate) const JOB_CONTAINER: &str = "job";
const AGENT_CONTAINER: &str = "agent";
/// Beyond the command's own grace period, for the agent of an evicted pod to store the results.
const STORING_SECONDS: u32 = 300;

/// A pod that is ready to be created.
pub struct NewPod(pub(crate) v1::Pod);

impl NewPod {
    pub fn name(&self) -> &str {
        self.0.metadata.name.as_deref().unwrap_or_default()
    }
}

/// All that decides what a node's pod is like.
pub struct Manifest<'a> {
    pub installation: &'a str,
    pub owner: &'a str,
    /// When the gang's nodes were created.
    pub created_at: Option<Timestamp>,
    pub settings: &'a KubernetesSpec,
    pub node: &'a NodeName,
    /// The first node of those that are admitted together.
    pub gang: &'a NodeName,
    pub run_name: &'a str,
    pub command: &'a Command,
    pub image: &'a str,
    /// Set if the image's tag may have moved.
    pub pulls_afresh: bool,
    pub instance_type: &'a InstanceType,
    pub account: Option<UnixAccount>,
    pub join_token: &'a str,
    pub grace_seconds: u32,
}

/// The name is also a label's value, so it has at most 63 characters. A restored backup reuses its
/// original's node numbers, which the suffix tells apart.
pub fn pod_name(installation: &str, node: &NodeName, created_at: Option<Timestamp>) -> String {
    let created_at = created_at.map_or(0, |at| at.0);
    let suffix = blob::hash(format!("{installation} {created_at}").as_bytes());
    let (compute, number) = node
        .as_str()
        .rsplit_once('-')
        .unwrap_or(("node", node.as_str()));
    format!("{compute:.32}-{number}-{suffix:.6}")
        .to_lowercase()
        .replace('_', "-")
}

fn non_empty(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

fn toleration(toleration: &Toleration) -> Value {
    json!({
        "key": non_empty(&toleration.key),
        "operator": non_empty(&toleration.operator),
        "value": non_empty(&toleration.value),
        "effect": non_empty(&toleration.effect),
    })
}

impl Manifest<'_> {
    pub fn to_pod(&self) -> Result<NewPod> {
        let settings = self.settings;
        let InstanceType {
            node_selector,
            tolerations,
            ..
        } = self.instance_type;
        let pull_secrets: Value = settings
            .image_pull_secrets
            .iter()
            .map(|name| json!({"name": name}))
            .collect();
        let pod = json!({
            "metadata": self.metadata(),
            "spec": {
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": self.grace_seconds.saturating_add(STORING_SECONDS),
                "enableServiceLinks": false,
                "serviceAccountName": non_empty(&settings.service_account),
                "automountServiceAccountToken": !settings.service_account.is_empty(),
                "imagePullSecrets": pull_secrets,
                "nodeSelector": node_selector,
                "tolerations": tolerations.iter().map(toleration).collect::<Value>(),
                "securityContext": self.pod_security(),
                "volumes": self.volumes(),
                "initContainers": [self.agent("furnish", "furnish"), self.sidecar()],
                "containers": [self.job()],
            },
        });
        let pod = serde_json::from_value(pod).map_err(|error| Error::refused(error.to_string()))?;
        Ok(NewPod(pod))
    }

    fn volumes(&self) -> Vec<Value> {
        let shm_size = self.command.shm_size.to_string();
        let mut volumes = vec![
            json!({"name": "runyard", "emptyDir": {}}),
            json!({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shm_size}}),
        ];
        for (index, volume) in self.settings.volumes.iter().enumerate() {
            volumes.push(json!({
                "name": format!("claim-{index}"),
                "persistentVolumeClaim": {"claimName": volume.claim},
            }));
        }
        volumes
    }

    fn sidecar(&self) -> Value {
        let mut sidecar = self.agent(AGENT_CONTAINER, "sidecar");
        sidecar["restartPolicy"] = "Always".into();
        sidecar["env"] = json!([
            {"name": "RUNYARD_JOIN", "value": self.join_token},
            {"name": "TMPDIR", "value": NODE_FOLDER},
        ]);
        sidecar
    }

    fn metadata(&self) -> Value {
        let mut labels = self.settings.labels.clone();
        let mut annotations = self.settings.annotations.clone();
        let put = |map: &mut BTreeMap<_, _>, key: &str, value: &str| {
            map.insert(key.to_owned(), value.to_owned());
        };
        put(&mut labels, "app.kubernetes.io/managed-by", "runyard");
        put(&mut labels, INSTALLATION_LABEL, self.installation);
        put(&mut labels, OWNER_LABEL, self.owner);
        put(&mut annotations, NODE_ANNOTATION, self.node.as_str());
        put(&mut annotations, "runyard/run", self.run_name);

        // A week's training is worth more than a node that could be given up a little sooner.
        annotations
            .entry("cluster-autoscaler.kubernetes.io/safe-to-evict".into())
            .or_insert("false".into());
        // A mesh's proxy would stand between the nodes of a gang, and would keep the pod from
        // ending.
        labels
            .entry("sidecar.istio.io/inject".into())
            .or_insert("false".into());
        annotations
            .entry("linkerd.io/inject".into())
            .or_insert("disabled".into());

        let name_of = |node| pod_name(self.installation, node, self.created_at);
        if !self.settings.queue.is_empty() {
            put(
                &mut labels,
                "kueue.x-k8s.io/queue-name",
                &self.settings.queue,
            );
        }
        let nodes = self.command.layout().nodes;
        if nodes > 1 {
            put(
                &mut labels,
                "kueue.x-k8s.io/pod-group-name",
                &name_of(self.gang),
            );
            put(
                &mut annotations,
                "kueue.x-k8s.io/pod-group-total-count",
                &nodes.to_string(),
            );
            // Otherwise Kueue keeps the group's quota for replacements, and a retry is a new group.
            put(
                &mut annotations,
                "kueue.x-k8s.io/retriable-in-group",
                "false",
            );
        }
        json!({"name": name_of(self.node), "labels": labels, "annotations": annotations})
    }

    fn user(&self) -> UnixAccount {
        let uid = self.settings.run_as_user;
        self.account.clone().unwrap_or(UnixAccount {
            uid,
            gid: uid,
            groups: Vec::new(),
        })
    }

    /// One user for all containers, since they share their files.
    fn pod_security(&self) -> Value {
        let UnixAccount { uid, gid, groups } = self.user();
        let mut security =
            json!({"runAsUser": uid, "runAsGroup": gid, "supplementalGroups": groups});
        if uid > 0 {
            security["runAsNonRoot"] = true.into();
            security["seccompProfile"] = json!({"type": "RuntimeDefault"});
        }
        security
    }

    /// Root keeps the usual capabilities, as under Docker, since jobs install packages.
    fn container_security(&self) -> Value {
        let dropped = (self.user().uid > 0).then(|| json!({"drop": ["ALL"]}));
        json!({"allowPrivilegeEscalation": false, "capabilities": dropped})
    }

    fn claim_mounts(&self) -> impl Iterator<Item = Value> {
        let volumes = self.settings.volumes.iter().enumerate();
        volumes.map(|(index, volume)| {
            json!({
                "name": format!("claim-{index}"),
                "mountPath": volume.path,
                "readOnly": volume.read_only,
            })
        })
    }

    fn agent(&self, name: &str, role: &str) -> Value {
        let own = json!({"name": "runyard", "mountPath": NODE_FOLDER});
        let mounts: Value = [own].into_iter().chain(self.claim_mounts()).collect();
        json!({
            "name": name,
            "image": self.settings.agent_image,
            "imagePullPolicy": "IfNotPresent",
            "args": ["agent", "--dir", NODE_FOLDER, "--gpus", "none", "--pod", role],
            "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
            "securityContext": self.container_security(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": mounts,
        })
    }

    fn job_mounts(&self) -> Vec<Value> {
        let mount = |within: String, path: &str, is_writable: bool| {
            let within = format!("{SHARED_FOLDER}/{within}");
            json!({
                "name": "runyard",
                "subPath": within.trim_end_matches('/'),
                "mountPath": path,
                "readOnly": !is_writable,
            })
        };
        let mut mounts = vec![
            mount(String::new(), SHARED_MOUNT, false),
            json!({"name": "shm", "mountPath": "/dev/shm"}),
        ];
        for name in WRITABLE_FOLDERS {
            mounts.push(mount(name.into(), &format!("{SHARED_MOUNT}/{name}"), true));
        }
        for input in &self.command.inputs {
            if !input.mount_at.is_empty() {
                let within = format!("{INPUTS_FOLDER}/{}", input.name);
                mounts.push(mount(within, &input.mount_at, false));
            }
        }
        if self.user().uid > 0 {
            mounts.push(mount(PASSWD_FILE.into(), "/etc/passwd", false));
        }
        mounts.extend(self.claim_mounts());
        mounts
    }

    fn job(&self) -> Value {
        let InstanceType {
            requests, limits, ..
        } = self.instance_type;
        // CUDA images ask for every GPU, and get them where NVIDIA's runtime is the default.
        let has_gpus = limits
            .iter()
            .any(|(name, count)| name.starts_with("nvidia.com/") && count != "0");
        let env = (!has_gpus).then(|| json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]));
        json!({
            "name": JOB_CONTAINER,
            "image": self.image,
            "imagePullPolicy": if self.pulls_afresh { "Always" } else { "IfNotPresent" },
            "command": JOB_COMMAND,
            "workingDir": "/",
            "env": env,
            "resources": {"requests": requests, "limits": limits},
            "securityContext": self.container_security(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": self.job_mounts(),
        })
    }
}
