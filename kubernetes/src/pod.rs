//! A pod that exists.

use k8s_openapi::api::core::v1::{self, PodSpec, PodStatus};
use kube::api::ObjectMeta;
use runyard_planner::NodeName;

use crate::manifest::{NODE_ANNOTATION, OWNER_LABEL};

/// A pod as the cluster has reported it.
pub struct Pod {
    pub(crate) metadata: ObjectMeta,
    pub(crate) spec: Option<PodSpec>,
    pub(crate) status: Option<PodStatus>,
}

impl Pod {
    pub(crate) fn new(pod: v1::Pod) -> Self {
        Self {
            metadata: pod.metadata,
            spec: pod.spec,
            status: pod.status,
        }
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// The [`Manifest::node`](crate::Manifest::node) that the pod was created with.
    pub fn node(&self) -> Option<NodeName> {
        let name = self.metadata.annotations.as_ref()?.get(NODE_ANNOTATION)?;
        Some(name.as_str().into())
    }

    /// The [`Manifest::owner`](crate::Manifest::owner) that the pod was created with.
    pub fn owner(&self) -> Option<&str> {
        Some(self.metadata.labels.as_ref()?.get(OWNER_LABEL)?)
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }
}
