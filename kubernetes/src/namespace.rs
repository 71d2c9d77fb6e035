//! Creating, reading and deleting pods.

use std::time::Duration;

use k8s_openapi::api::core::v1;
use kube::{
    Api,
    api::{DeleteParams, PostParams},
};
use runyard_proto::unix_millis;

use crate::{Error, NewPod, Pod, Result};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A pod whose node has gone would be terminating for ever.
const UNLIST_AFTER_SECONDS: i64 = 300;

/// A client for the pods of one namespace.
#[derive(Clone)]
pub struct Namespace {
    pub(crate) pods: Api<v1::Pod>,
}

impl Namespace {
    pub async fn create(&self, pod: &NewPod) -> Result<()> {
        call(self.pods.create(&PostParams::default(), &pod.0)).await?;
        Ok(())
    }

    pub async fn get(&self, name: &str) -> Result<Pod> {
        call(self.pods.get(name)).await.map(Pod::new)
    }

    /// The pod without its specification and status. `None` if there is no such pod.
    pub async fn get_metadata(&self, name: &str) -> Result<Option<Pod>> {
        let found = call(self.pods.get_metadata_opt(name)).await?;
        Ok(found.map(|found| Pod {
            metadata: found.metadata,
            spec: None,
            status: None,
        }))
    }

    /// For a pod in which nothing is wanted any more. It may still be terminating afterwards.
    pub async fn delete(&self, pod: &Pod) -> Result<()> {
        let due = pod.metadata.deletion_timestamp.as_ref();
        let seconds_late = due.map(|due| unix_millis() / 1000 - due.0.as_second());
        // With a grace period of 0, Kubernetes unlists a pod that may still be running.
        let grace = if seconds_late > Some(UNLIST_AFTER_SECONDS) {
            0
        } else {
            1
        };
        let params = DeleteParams::default().grace_period(grace);
        match call(self.pods.delete(pod.name(), &params)).await {
            Err(error) if error.http_status != Some(404) => Err(error),
            _ => Ok(()),
        }
    }
}

pub(crate) async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(answer) => answer.map_err(Error::from_kube),
        Err(_) => Err(Error::unreachable(
            "its API server does not answer (it timed out)",
        )),
    }
}
