//! Reaching a namespace.

use std::collections::HashMap;

use kube::{
    Api, Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use runyard_proto::KubernetesSpec;
use tokio::sync::Mutex;

use crate::{Error, Namespace, Result};

/// Where a namespace is, and with which credentials it is reached.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Access {
    pub namespace: String,
    kubeconfig: String,
    context: String,
}

impl Access {
    pub fn of(spec: &KubernetesSpec) -> Self {
        Self {
            namespace: spec.namespace.clone(),
            kubeconfig: spec.kubeconfig.clone(),
            context: spec.context.clone(),
        }
    }

    /// A file's current context can change, and the compute must not follow it into another
    /// cluster.
    pub fn fixed_context(&self) -> Result<String> {
        match self.file()? {
            Some(file) if self.context.is_empty() => file
                .current_context
                .ok_or_else(|| Error::unreachable("the kubeconfig has no current context")),
            _ => Ok(self.context.clone()),
        }
    }

    /// `None` if this process is in a pod, and is to use that pod's account.
    fn file(&self) -> Result<Option<Kubeconfig>> {
        let read = match self.kubeconfig.as_str() {
            "" if self.context.is_empty() && Config::incluster().is_ok() => return Ok(None),
            "" => Kubeconfig::read(),
            path => Kubeconfig::read_from(path),
        };
        read.map(Some).map_err(|error| match error {
            // The parser quotes the line, which may hold a key.
            KubeconfigError::Parse(_) => {
                Error::unreachable("the kubeconfig is not valid; `kubectl config view` says why")
            }
            other => Error::unreachable(format!("on the scheduler's machine: {other}")),
        })
    }

    pub(crate) async fn connect(&self) -> Result<Namespace> {
        runyard_client::tls::install_provider();
        let options = KubeConfigOptions {
            context: (!self.context.is_empty()).then(|| self.context.clone()),
            ..KubeConfigOptions::default()
        };
        let mut config = match self.file()? {
            Some(file) => Config::from_custom_kubeconfig(file, &options)
                .await
                .map_err(|error| Error::unreachable(error.to_string()))?,
            None => Config::incluster().map_err(with_causes)?,
        };
        // The callers try again themselves, and say meanwhile why they wait.
        config.default_retry = false;

        // A credential plug-in is run on the spot.
        let make_client = || Client::try_from(config).map_err(Error::from_kube);
        let client = tokio::task::spawn_blocking(make_client)
            .await
            .map_err(with_causes)??;
        let pods = Api::namespaced(client, &self.namespace);
        Ok(Namespace { pods })
    }
}

fn with_causes(error: impl Into<anyhow::Error>) -> Error {
    Error::unreachable(format!("{:#}", error.into()))
}

/// One client for each namespace, made when it is first needed.
#[derive(Default)]
pub struct Clients(Mutex<HashMap<Access, Namespace>>);

impl Clients {
    pub async fn get(&self, access: &Access) -> Result<Namespace> {
        if let Some(namespace) = self.0.lock().await.get(access) {
            return Ok(namespace.clone());
        }
        let namespace = access.connect().await?;
        let mut clients = self.0.lock().await;
        Ok(clients.entry(access.clone()).or_insert(namespace).clone())
    }

    /// The next [`Self::get`] reads the credentials again.
    pub async fn forget(&self, access: &Access) {
        self.0.lock().await.remove(access);
    }
}
