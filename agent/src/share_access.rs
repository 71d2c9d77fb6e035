//! Changing files in a folder datastore, with the rights of a command's user. Inputs and results both need that.

use std::{io, os::unix::fs::MetadataExt, path::Path};

use runyard_proto::{External, Port, UnixAccount, Work};

use crate::{
    attempt_folder::Folder,
    cache::Cache,
    docker::{Docker, Mount},
    failure::Failure,
    runtime,
};

#[derive(Clone, Copy)]
pub(crate) enum Rights {
    /// The rights of the command's user.
    Command,
    /// Root's rights in a container.
    Node,
}

#[derive(Clone, Copy)]
pub(crate) struct ShareAccess<'a> {
    /// `None` unless the command runs in a Docker container.
    pub docker: Option<&'a Docker>,
    pub cache: &'a Cache,
    pub folder: &'a Folder,
    pub work: &'a Work,
}

impl<'a> ShareAccess<'a> {
    /// The command's user in a Docker container, unless that is root. In a pod, both containers have it from the start.
    pub fn account(&self) -> Option<&'a UnixAccount> {
        self.docker?;
        self.work.setting.as_ref()?.account.as_ref()
    }

    /// Whether the account is one that Runyard has made up, for a user who has none on the share.
    pub fn is_stand_in(&self) -> bool {
        self.work
            .setting
            .as_ref()
            .is_some_and(|setting| setting.is_stand_in)
    }

    /// A stand-in's own files lie in folders that it cannot change, so the node moves them for it.
    pub fn rights_over(&self, paths: &[&Path]) -> Rights {
        let uid = self
            .work
            .setting
            .as_ref()
            .and_then(|setting| Some(setting.account.as_ref()?.uid));
        let is_own = |path: &&Path| match path.symlink_metadata() {
            // The node itself has made the hidden folder beside an output, for this run.
            Ok(found) => Some(found.uid()) == uid || is_made_for(path, &self.work.run_name),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        if self.is_stand_in() && paths.iter().all(is_own) {
            Rights::Node
        } else {
            Rights::Command
        }
    }

    /// One of the shim's `share` steps, which sees the folder `within`. Returns whether it succeeded.
    pub async fn work_on_share(
        &self,
        within: &Path,
        rights: Rights,
        step: [&Path; 4],
    ) -> Result<bool, Failure> {
        let mut arguments = vec!["share".to_owned()];
        arguments.extend(step.map(|word| word.to_string_lossy().into_owned()));
        let Some(docker) = self.docker else {
            let mut shim = tokio::process::Command::new(self.cache.shim()?);
            return Ok(shim.args(arguments).status().await?.success());
        };

        if let (Rights::Command, Some(account)) = (rights, self.account()) {
            arguments.push(account.uid.to_string());
            arguments.push(account.gid.to_string());
            arguments.extend(account.groups.iter().map(u32::to_string));
        }
        let mount = Mount::writable(within, within);
        Ok(
            runtime::run_shim_in_container(self.folder, docker, self.cache, arguments, mount)
                .await?,
        )
    }
}

fn is_made_for(path: &Path, run: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with('.') && name.ends_with(&format!(".before-{run}"))
}

/// The ports whose data lies in a folder datastore, each with its place there.
pub(crate) fn on_shares(ports: &[Port]) -> impl Iterator<Item = (&Port, &External)> {
    ports.iter().filter_map(|port| {
        let external = port.external.as_ref()?;
        external.url.is_empty().then_some((port, external))
    })
}
