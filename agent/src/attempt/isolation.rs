//! What keeps an attempt from other runs, and its credentials out of what it shows.

use std::net::SocketAddr;

use runyard_proto::{Command, Port, blob};
use url::Url;

use super::Attempt;
use crate::{
    failure::Failure,
    files,
    firewall::{CLOSED_ADDRESS, Firewall, Network},
    machine::network,
    mask::Mask,
    protocol::Launch,
};

impl Attempt {
    /// Every credential that the attempt is given.
    pub fn hidden(&self) -> Vec<String> {
        let given = self.work.secrets.values().chain(&self.work.masked).cloned();
        given.chain(self.node.host_network.passwords()).collect()
    }

    pub fn without_secrets(&self, text: &str) -> String {
        String::from_utf8_lossy(&Mask::new(&self.hidden()).pass(text.as_bytes(), true)).into_owned()
    }

    /// `None` if the attempt may connect to anything.
    pub async fn firewall(&self) -> anyhow::Result<Option<Firewall>> {
        let Some(wanted) = &self.work.firewall else {
            return Ok(None);
        };
        let mut firewall = Firewall {
            workspace: self.workspace_mark(),
            nearby: network::NEARBY.clone(),
            ..Firewall::default()
        };
        firewall.closed.extend(
            wanted
                .closed_networks
                .iter()
                .filter_map(|network| Network::parse(network)),
        );
        if let Some(docker) = &self.node.docker {
            firewall.container_network = *self
                .node
                .container_network
                .get_or_try_init(|| docker.bridge_network())
                .await?;
        }
        Ok(Some(firewall))
    }

    /// Every job on the machine can list this mark, so it is a hash and not the workspace's name.
    fn workspace_mark(&self) -> String {
        blob::hash(self.work.workspace.as_bytes())[..16].into()
    }

    /// Call this once `launch` has all its ports. A plain process gets no firewall: it has the run of the node anyway,
    /// and would lose `sudo`.
    pub(super) async fn add_firewall(
        &self,
        launch: &mut Launch,
        peers: Vec<SocketAddr>,
    ) -> anyhow::Result<()> {
        if self.work.environment.is_none() || !(self.node.docker.is_some() || self.folder.is_in_pod)
        {
            return Ok(());
        }
        launch.workspace = self.workspace_mark();
        if let Some(firewall) = self.firewall().await? {
            let firewall = Firewall {
                own_ports: launch.ports.clone(),
                peers,
                ..firewall
            };
            launch.firewall = firewall.encode();
        }
        Ok(())
    }

    /// The agent must not fetch for a job what the job may not.
    pub(super) async fn require_open_addresses(&self, command: &Command) -> Result<(), Failure> {
        for port in command
            .inputs
            .iter()
            .chain(&command.outputs)
            .filter(|port| !port.direct)
        {
            if let Some(url) = address_of(port) {
                self.require_open_address(url, &port.name).await?;
            }
        }
        Ok(())
    }

    pub async fn require_open_address(&self, url: Url, used_for: &str) -> Result<(), Failure> {
        let Some(firewall) = self.firewall().await? else {
            return Ok(());
        };
        let host = url.host_str().unwrap_or_default().to_owned();
        if files::blocking(move || Ok(allows_url(&firewall, &url))).await? {
            return Ok(());
        }
        Err(Failure::User(format!(
            "Cannot use {host}, for {used_for}: {CLOSED_ADDRESS}."
        )))
    }
}

/// Resolves the host's name. A name that only a proxy can resolve does not belong to this machine, and is allowed.
pub(crate) fn allows_url(firewall: &Firewall, url: &Url) -> bool {
    url.socket_addrs(|| Some(443))
        .unwrap_or_default()
        .into_iter()
        .all(|address| firewall.allows(address))
}

fn address_of(port: &Port) -> Option<Url> {
    let url = port
        .settings
        .get("endpoint")
        .unwrap_or(&port.external.as_ref()?.url);
    Url::parse(url).ok().filter(|url| url.scheme() != "s3")
}
