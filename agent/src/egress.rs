//! Which addresses an attempt may connect to. The same rules bind what the agent fetches for it.

use runyard_proto::{Work, blob};
use runyard_shim_protocol::firewall::{CLOSED_ADDRESS, Firewall, Network};
use url::Url;

use crate::{docker::Docker, failure::Failure, files, machine::network};

#[derive(Clone, Copy)]
pub(crate) struct Egress<'a> {
    pub work: &'a Work,
    pub docker: Option<&'a Docker>,
}

impl Egress<'_> {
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
        if let Some(docker) = self.docker {
            firewall.container_network = docker.bridge_network().await?;
        }
        Ok(Some(firewall))
    }

    /// Every job on the machine can list this mark, so it is a hash and not the workspace's name.
    pub fn workspace_mark(&self) -> String {
        blob::hash(self.work.workspace.as_bytes())[..16].into()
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
