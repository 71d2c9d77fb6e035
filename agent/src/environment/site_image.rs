//! An image of the node's CA bundle, proxy and index settings, of its firewall, and of the ticket for secrets.
//!
//! A Dockerfile's `RUN` steps mount it, which leaves nothing of it in what they build, where build arguments would stay in
//! the image's history.

use std::{fs, path::Path, sync::Arc};

use runyard_proto::blob;
use runyard_shim_protocol::{firewall::Firewall, protocol::BEHIND_FIREWALL};
use runyard_text::shell_word;

use super::{
    DockerfileBuilder,
    context::{append_text, header},
    dockerfile::Additions,
};
use crate::{
    cache::SHIM,
    docker::{BuildContext, Builder, Docker, NO_WORKSPACE},
    failure::Failure,
    machine::host_network::HostNetworkConfig,
};

const MOUNT: &str = "/run/runyard";

pub(super) fn additions(image: &str, has_firewall: bool) -> Additions {
    let mut additions = Additions {
        flags: format!("--mount=type=bind,from={image},target={MOUNT} "),
        script: format!(". {MOUNT}/settings; "),
        ..Additions::default()
    };
    if has_firewall {
        additions.wrapper = format!(r#""{MOUNT}/shim", "behind", "{MOUNT}/firewall", "#);
        additions.otherwise = "--network=none ".into();
    }
    additions
}

impl DockerfileBuilder<'_> {
    /// Builds the image unless Docker has it, and returns its name.
    pub(super) async fn site_image(
        &self,
        docker: &Docker,
        ticket: Option<String>,
        firewall: Option<&Firewall>,
    ) -> Result<String, Failure> {
        let bundle = self
            .host_network
            .ca_bundle
            .as_ref()
            .map(fs::read)
            .transpose()?;
        let needs_shim = ticket.is_some() || firewall.is_some();
        let shim = if needs_shim {
            SHIM.to_vec()
        } else {
            Vec::new()
        };
        let settings = settings(self.host_network, ticket.is_some(), firewall.is_some());
        let firewall = firewall.map(Firewall::encode).unwrap_or_default();
        let files = [
            ("settings", settings.into_bytes()),
            ("ca-bundle.crt", bundle.unwrap_or_default()),
            ("ticket", ticket.unwrap_or_default().into_bytes()),
            ("firewall", firewall.into_bytes()),
            // So that no step of another workspace's is taken from the builder's cache.
            ("workspace", self.work.workspace.clone().into_bytes()),
            ("shim", shim),
        ];

        let hashes: String = files
            .iter()
            .map(|(_, content)| blob::hash(content))
            .collect();
        let key = blob::hash(hashes.as_bytes());
        let name = docker.own_image("site", &key);
        let _lock = self.cache.lock(&key[..16]).await?;
        if self.cache.use_image(docker, &name).await?.is_none() {
            let dockerfile = docker.own_dockerfile("scratch", "", "/", NO_WORKSPACE);
            let fill = move |context: &mut BuildContext| {
                append_text(context, "Dockerfile", dockerfile.as_bytes())?;
                for (name, content) in files {
                    let mut header = header(tar::EntryType::Regular, 0o755, content.len() as u64);
                    context.append_data(&mut header, format!("content/{name}"), &content[..])?;
                }
                Ok(())
            };
            docker
                .build_image(
                    &name,
                    Builder::Classic,
                    "Dockerfile",
                    fill,
                    Arc::new(|_, _| ()),
                    |_| (),
                )
                .await?;
            self.cache.own_image(docker, &name).await?;
        }
        Ok(name)
    }
}

/// The script that each step's shell reads first.
fn settings(host_network: &HostNetworkConfig, has_secrets: bool, has_firewall: bool) -> String {
    let mut lines = Vec::new();
    if has_firewall {
        lines
            .push(format!(r#"[ -n "${{{BEHIND_FIREWALL}:-}}" ] || {{ {MOUNT}/shim behind {MOUNT}/firewall; exit; }}"#));
        lines.push(format!("unset {BEHIND_FIREWALL}"));
    }
    let bundle = host_network
        .ca_bundle
        .as_ref()
        .map(|_| Path::new(MOUNT).join("ca-bundle.crt"));
    for (name, value) in host_network.variables_for_builds(bundle.as_deref()) {
        // What the Dockerfile itself sets comes first.
        lines.push(format!(
            r#"[ -n "${{{name}:-}}" ] || export {name}={}"#,
            shell_word(&value)
        ));
    }
    if has_secrets {
        lines.push(format!(
            "runyard_secrets=$({MOUNT}/shim redeem {MOUNT}/ticket) || exit"
        ));
        lines.push(r#"eval "$runyard_secrets""#.into());
    }
    lines.join("\n") + "\n"
}
