//! What a command gets from its compute and its `docker_args`: mounts, caches, variables and a user.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use runyard_proto::{Command, Setting, UnixAccount, blob, piece::Piece};

use super::Attempt;
use crate::{
    docker::Mount,
    failure::Failure,
    files,
    runtime::{JOB_MOUNT, Sandbox},
};

#[derive(Default)]
pub(super) struct Applied {
    pub mounts: Vec<Mount>,
    pub variables: BTreeMap<String, String>,
    /// As the shim takes them.
    pub account: Vec<u32>,
    pub handed_over: Vec<String>,
}

fn mentions(command: &Command, path: &str) -> bool {
    let mut pieces = command
        .script
        .iter()
        .chain(command.variables.values())
        .flat_map(|template| &template.pieces);
    pieces.any(|it| matches!(&it.piece, Some(Piece::Text(text)) if text.split(is_outside_paths).any(|word| Path::new(word).starts_with(path))))
}

fn is_outside_paths(character: char) -> bool {
    character.is_whitespace() || "=:;,'\"<>()".contains(character)
}

impl Attempt {
    pub(super) async fn apply_setting(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
    ) -> Result<Applied, Failure> {
        let Setting {
            mounts,
            caches,
            variables,
            user,
            account,
            allowed_folders,
            has_own_caches,
            ..
        } = self.work.setting.clone().unwrap_or_default();
        let (mut applied, asked) = (
            Applied {
                variables,
                ..Applied::default()
            },
            command.docker.clone().unwrap_or_default().mounts,
        );
        // Libraries keep tokens in these, and load code from them, so no two users share one.
        let own = self.node.cache.path("lasting").join(format!(
            "{}-{:.8}{}",
            user.replace(|c: char| !c.is_ascii_alphanumeric(), "_"),
            blob::hash(user.as_bytes()),
            if has_own_caches { "-unprivileged" } else { "" }
        ));
        for name in caches
            .into_iter()
            .filter(|name| blob::is_contained_path(name))
        {
            let (source, target) = (own.join(&name), format!("/runyard/caches/{name}"));
            fs::create_dir_all(&source)?;
            applied
                .variables
                .insert(name, sandbox.seen(&source, &target).display().to_string());
            applied.mounts.push(Mount {
                source,
                target: (&target).into(),
                writable: true,
            });
            applied.handed_over.push(target);
        }
        if !sandbox.is_container() {
            if account.is_some_and(|account| account.uid != rustix::process::geteuid().as_raw()) {
                return Err(Failure::User(
                    "Its compute has `run_as_submitter`, which needs a container, and this job is a plain process."
                        .into(),
                ));
            }
            // Its compute's other mounts may be meant for other jobs.
            let counted_on = mounts
                .iter()
                .filter(|it| Path::new(&it.target).exists() || mentions(command, &it.target));
            if let Some(mount) = asked
                .iter()
                .chain(counted_on)
                .find(|mount| mount.source != mount.target)
            {
                return Err(Failure::User(format!(
                    "It would find other files at {0} than those of {1}, since a plain process has no mounts. \
                     Run it in a container, or use {1} itself.",
                    mount.target, mount.source
                )));
            }
            if command.docker.is_some() || mounts.iter().any(|mount| mount.source != mount.target) {
                self.log_system("This job is a plain process, so it has no mounts, and the node's own devices and limits.");
            }
            return Ok(applied);
        }
        // In a pod both containers have the job's user from the start.
        let has_own_user = if self.folder.is_in_pod {
            !rustix::process::geteuid().is_root()
        } else {
            account.is_some()
        };
        if let Some(UnixAccount { uid, gid, groups }) = account.filter(|_| !self.folder.is_in_pod) {
            applied.account = [uid, gid].into_iter().chain(groups).collect();
        }
        if has_own_user {
            fs::create_dir_all(self.folder.job().join("home"))?;
            let names = [
                ("USER".into(), user.clone()),
                ("LOGNAME".into(), user),
                ("HOME".into(), format!("{JOB_MOUNT}/home")),
            ];
            applied.variables.extend(names);
        }
        let node = self.node.identity.token.node.clone();
        let check = move || {
            let of_compute = mounts
                .iter()
                .map(|mount| resolve(mount, &["/".into()], &node));
            Ok(of_compute
                .chain(
                    asked
                        .iter()
                        .map(|mount| resolve(mount, &allowed_folders, &node)),
                )
                .collect::<Result<Vec<_>, _>>())
        };
        applied.mounts.extend(files::blocking(check).await??);
        Ok(applied)
    }
}

/// A missing folder is not created, since that would hide a share that is not mounted.
fn resolve(mount: &runyard_proto::Mount, allowed: &[String], node: &str) -> Result<Mount, Failure> {
    let cannot =
        |why: String| Failure::User(format!("Cannot mount {} on {node}: {why}.", mount.source));
    let source = fs::canonicalize(&mount.source).map_err(|error| cannot(error.to_string()))?;
    if !allowed
        .iter()
        .filter_map(|folder| fs::canonicalize(folder).ok())
        .any(|folder: PathBuf| source.starts_with(folder))
    {
        return Err(cannot(
            "a link leads out of the folders that its compute allows".into(),
        ));
    }
    Ok(Mount {
        source,
        target: (&mount.target).into(),
        writable: !mount.read_only,
    })
}
