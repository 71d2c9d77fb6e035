//! Finding out whether Runyard's pods may run in a namespace.

use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
    core::v1,
};
use kube::{Api, api::PostParams};

use crate::{Access, Error, ErrorKind, NewPod, Result, namespace::call};

/// All the verbs that this crate uses, and only on pods. The Helm chart's Role grants the same.
const VERBS: [&str; 5] = ["create", "get", "list", "watch", "delete"];

impl Access {
    /// Checks that pods like `sample` may run in the namespace. Creates nothing.
    pub async fn check(&self, sample: &NewPod) -> Result<()> {
        let pods = self.connect().await?.pods;
        self.check_permissions(&pods).await?;
        self.check_admission(&pods, sample).await
    }

    async fn check_permissions(&self, pods: &Api<v1::Pod>) -> Result<()> {
        let namespace = &self.namespace;
        let reviews = Api::<SelfSubjectAccessReview>::all(pods.clone().into_client());
        let mut denied = Vec::new();
        for verb in VERBS {
            let review = access_review(namespace, verb);
            let answer = call(reviews.create(&PostParams::default(), &review)).await?;
            if answer.status.is_none_or(|status| !status.allowed) {
                denied.push(verb);
            }
        }
        if !denied.is_empty() {
            return Err(Error::refused(format!(
                "its account may not {} pods in {namespace}",
                denied.join(", ")
            )));
        }
        Ok(())
    }

    async fn check_admission(&self, pods: &Api<v1::Pod>, sample: &NewPod) -> Result<()> {
        let namespace = &self.namespace;
        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        match call(pods.create(&dry_run, &sample.0)).await {
            Ok(admitted) if has_sidecar(&admitted) => Ok(()),
            Ok(_) => Err(Error::refused(
                "it has no sidecar containers, which came with Kubernetes 1.29",
            )),
            Err(error) => match error.kind() {
                ErrorKind::Quota if error.http_status == Some(403) => Ok(()),
                ErrorKind::PodSecurity => Err(Error::refused(format!(
                    "{namespace} admits only restricted pods: give the compute a `run_as_user` above 0"
                ))),
                _ => Err(error),
            },
        }
    }
}

fn access_review(namespace: &str, verb: &str) -> SelfSubjectAccessReview {
    let attributes = ResourceAttributes {
        namespace: Some(namespace.into()),
        resource: Some("pods".into()),
        verb: Some(verb.into()),
        ..ResourceAttributes::default()
    };
    SelfSubjectAccessReview {
        spec: SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes),
            ..SelfSubjectAccessReviewSpec::default()
        },
        ..SelfSubjectAccessReview::default()
    }
}

/// An older API server drops the `restartPolicy` that makes an init container a sidecar.
fn has_sidecar(pod: &v1::Pod) -> bool {
    pod.spec
        .iter()
        .flat_map(|spec| &spec.init_containers)
        .flatten()
        .any(|container| container.restart_policy.is_some())
}
