//! Reaching a namespace, and finding out whether Runyard's pods may run in it.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use k8s_openapi::api::{authorization::v1::SelfSubjectAccessReview, core::v1::Pod};
use kube::{
    Api, Client, Config,
    api::PostParams,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use runyard_proto::{KubernetesSpec, text};
use serde_json::json;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// All the verbs that the scheduler uses, and only on pods. The Helm chart's Role grants the same.
const VERBS: [&str; 5] = ["create", "get", "list", "watch", "delete"];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub namespace: String,
    kubeconfig: String,
    context: String,
}

/// A call that did not go through.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Failed {
    /// The HTTP status, or 0 if there was no answer.
    pub code: u16,
    pub message: String,
}

impl From<kube::Error> for Failed {
    fn from(error: kube::Error) -> Self {
        let (code, message) = match error {
            kube::Error::Api(status) => (status.code, status.message),
            // The error would quote what a credential plug-in has printed.
            kube::Error::Auth(_) => (401, "the kubeconfig's user could not be signed in".into()),
            other => {
                let cause = anyhow::Chain::new(&other)
                    .last()
                    .map(ToString::to_string)
                    .unwrap_or_default();
                (0, format!("its API server does not answer ({cause})"))
            }
        };
        Self {
            code,
            message: text::shorten(&text::without_secrets(&message), 1000).into(),
        }
    }
}

impl Failed {
    /// Whether waiting may help. An API server that has just started refuses what its roles allow.
    pub fn is_retryable(&self) -> bool {
        let transient_signs = [
            "exceeded quota",
            r#"resource "pods" in API group"#,
            "service account",
            "status unknown for quota",
        ];
        !matches!(self.code, 400 | 403 | 422)
            || transient_signs
                .iter()
                .any(|sign| self.message.contains(sign))
    }
}

pub(crate) async fn call<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Failed> {
    let timed_out = |_| Failed {
        code: 0,
        message: "its API server does not answer (it timed out)".into(),
    };
    Ok(tokio::time::timeout(CALL_TIMEOUT, call)
        .await
        .map_err(timed_out)??)
}

impl Access {
    pub fn of(spec: &KubernetesSpec) -> Self {
        Self {
            namespace: spec.namespace.clone(),
            kubeconfig: spec.kubeconfig.clone(),
            context: spec.context.clone(),
        }
    }

    /// `None` if the scheduler is in a pod, and is to use that pod's account.
    fn file(&self) -> anyhow::Result<Option<Kubeconfig>> {
        let read = match self.kubeconfig.as_str() {
            "" if self.context.is_empty() && Config::incluster().is_ok() => return Ok(None),
            "" => Kubeconfig::read(),
            path => Kubeconfig::read_from(path),
        };
        read.map(Some).map_err(|error| match error {
            // The parser quotes the line, which may hold a key.
            KubeconfigError::Parse(_) => {
                anyhow!("the kubeconfig is not valid; `kubectl config view` says why")
            }
            other => anyhow!("on the scheduler's machine: {other}"),
        })
    }

    /// A file's current context can change, and the compute must not follow it into another cluster.
    pub fn fixed_context(&self) -> anyhow::Result<String> {
        match self.file()? {
            Some(file) if self.context.is_empty() => file
                .current_context
                .context("the kubeconfig has no current context"),
            _ => Ok(self.context.clone()),
        }
    }

    pub async fn connect(&self) -> anyhow::Result<Api<Pod>> {
        runyard_client::tls::install_provider();
        let options = KubeConfigOptions {
            context: (!self.context.is_empty()).then(|| self.context.clone()),
            ..KubeConfigOptions::default()
        };
        let mut config = match self.file()? {
            Some(file) => Config::from_custom_kubeconfig(file, &options)
                .await
                .map_err(|error| anyhow!("{error}"))?,
            None => Config::incluster()?,
        };
        // The callers try again themselves, and say meanwhile why they wait.
        config.default_retry = false;
        // A credential plug-in is run on the spot.
        let client = tokio::task::spawn_blocking(|| Client::try_from(config).map_err(Failed::from))
            .await??;
        Ok(Api::namespaced(client, &self.namespace))
    }

    /// Checks that pods like `sample` may run in the namespace. Creates nothing.
    pub async fn check(&self, sample: &Pod) -> anyhow::Result<()> {
        let pods = self.connect().await?;
        self.check_permissions(&pods).await?;
        self.check_admission(&pods, sample).await
    }

    async fn check_permissions(&self, pods: &Api<Pod>) -> anyhow::Result<()> {
        let namespace = &self.namespace;
        let reviews = Api::<SelfSubjectAccessReview>::all(pods.clone().into_client());
        let mut denied = Vec::new();
        for verb in VERBS {
            let attributes = json!({"namespace": namespace, "resource": "pods", "verb": verb});
            let review =
                serde_json::from_value(json!({"spec": {"resourceAttributes": attributes}}))?;
            let answer = call(reviews.create(&PostParams::default(), &review)).await?;
            if answer.status.is_none_or(|status| !status.allowed) {
                denied.push(verb);
            }
        }
        ensure!(
            denied.is_empty(),
            "its account may not {} pods in {namespace}",
            denied.join(", ")
        );
        Ok(())
    }

    async fn check_admission(&self, pods: &Api<Pod>, sample: &Pod) -> anyhow::Result<()> {
        let namespace = &self.namespace;
        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        match call(pods.create(&dry_run, sample)).await {
            Err(failed)
                if failed.code == 403
                    && failed.is_retryable()
                    && failed.message.contains("quota") =>
            {
                Ok(())
            }
            Err(failed) if failed.message.contains("violates PodSecurity") => Err(anyhow!(
                "{namespace} admits only restricted pods: give the compute a `run_as_user` above 0"
            )),
            created => {
                let containers = created?
                    .spec
                    .and_then(|spec| spec.init_containers)
                    .unwrap_or_default();
                let has_sidecar = containers
                    .iter()
                    .any(|container| container.restart_policy.is_some());
                ensure!(
                    has_sidecar,
                    "it has no sidecar containers, which came with Kubernetes 1.29"
                );
                Ok(())
            }
        }
    }
}
