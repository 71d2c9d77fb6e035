//! The Docker engine. bollard's types stay inside this module.

mod build;
mod container;
mod image;

use std::{collections::HashMap, sync::OnceLock, time::Duration};

use bollard::{Docker, errors::Error};
use runyard_proto::JoinToken;

pub(crate) use self::{
    build::{BuildContext, Builder},
    container::{ContainerEnd, ContainerSpec, Mount},
};

const DEFAULT_ADDRESS: &str = "unix:///var/run/docker.sock";
const OLDEST_API: (u32, u32) = (1, 41);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

const INSTALLATION_LABEL: &str = "runyard.installation";
const NODE_LABEL: &str = "runyard.node";

pub(crate) struct Engine {
    address: String,
    /// Made on first use, because bollard refuses to make one while the socket is missing.
    client: OnceLock<Docker>,
    installation: String,
    node: String,
}

impl Engine {
    /// `DOCKER_HOST` is obeyed, with no fallback to another engine.
    pub fn configured_address() -> String {
        std::env::var("DOCKER_HOST").ok().filter(|address| !address.is_empty()).unwrap_or(DEFAULT_ADDRESS.into())
    }

    pub fn new(address: String, token: &JoinToken) -> Self {
        Self { address, client: OnceLock::new(), installation: token.installation.clone(), node: token.node.clone() }
    }

    fn client(&self) -> Result<&Docker, Error> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = Docker::connect_with_host(&self.address)?;
        Ok(self.client.get_or_init(|| client))
    }

    /// Says why the engine cannot be used.
    pub async fn check(&self) -> Result<(), String> {
        let silent = |why: String| format!("no Docker engine answers at {} ({why})", self.address);
        let asked = tokio::time::timeout(CHECK_TIMEOUT, async { self.client()?.version().await }).await;
        let version = asked.map_err(|_| silent("it timed out".into()))?.map_err(|error| silent(explain(&error)))?;
        let api = version.api_version.unwrap_or_default();
        match api.split_once('.').and_then(|(major, minor)| Some((major.parse().ok()?, minor.parse().ok()?))) {
            Some(number) if number >= OLDEST_API => Ok(()),
            _ => Err(format!("the Docker engine's API {api} is older than {}.{}", OLDEST_API.0, OLDEST_API.1)),
        }
    }

    /// The name of one of this installation's own images. It is under `localhost`, so that no builder would
    /// look for it in a public registry.
    pub fn own_image(&self, kind: &str, key: &str) -> String {
        format!("localhost/runyard-{}/{kind}:{key:.16}", self.installation)
    }

    fn labels(&self) -> HashMap<String, String> {
        HashMap::from([(INSTALLATION_LABEL.into(), self.installation.clone())])
    }
}

fn has_status(error: &Error, status: u16) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code, .. } if *status_code == status)
}

/// What the engine itself said, if the request got that far.
fn engine_message(error: &Error) -> Option<&str> {
    match error {
        Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
            Some(message.trim())
        }
        _ => None,
    }
}

fn explain(error: &Error) -> String {
    let root_cause = || anyhow::Chain::new(error).last().map(ToString::to_string).unwrap_or_default();
    engine_message(error).map_or_else(root_cause, Into::into)
}

fn failed(action: &str) -> impl Fn(Error) -> anyhow::Error {
    move |error| anyhow::anyhow!("Docker could not {action}: {}", explain(&error))
}
