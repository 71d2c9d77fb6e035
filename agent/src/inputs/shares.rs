//! Inputs and outputs in a folder that the nodes mount. Nothing is copied, and a path is the same in a container.
//!
//! A container gets the named paths alone. A mount skips the rights of the folders above it, so those are checked here.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use runyard_proto::{Command, External, Port, UnixAccount, blob};

use crate::{
    attempt_folder::Folder,
    docker::Mount,
    failure::Failure,
    files,
    run_log::RunLog,
    share_access::{Rights, ShareAccess, on_shares},
};

#[derive(Default)]
pub(crate) struct Shares {
    pub mounts: Vec<Mount>,
    /// Folders that the agent has made for the command's user.
    pub handed_over: Vec<String>,
}

/// An input or an output in a folder datastore.
#[derive(Clone)]
struct Place {
    port: String,
    datastore: String,
    root: PathBuf,
    path: PathBuf,
    /// The command creates it: a file, or Spark's folder, which must not exist before.
    is_left_to_command: bool,
    /// The command has not named the folder that it lies in, and so gets an empty one in its place.
    is_private: bool,
}

impl Place {
    fn all_of(ports: &[Port], is_spark: bool) -> Result<Vec<Self>, Failure> {
        let mut places = Vec::new();
        for (port, external) in on_shares(ports) {
            let External {
                folder,
                path,
                datastore,
                ..
            } = external;
            if !(Path::new(folder).is_absolute()
                && (path.is_empty() || blob::is_contained_path(path)))
            {
                return Err(Failure::User(format!(
                    "The path of {} leaves its datastore.",
                    port.name
                )));
            }
            places.push(Self {
                port: port.name.clone(),
                datastore: datastore.clone(),
                root: folder.into(),
                path: external.shown().into(),
                is_left_to_command: !path.is_empty() && (port.is_file || is_spark),
                is_private: false,
            });
        }
        Ok(places)
    }

    /// The inputs and the outputs.
    fn of_command(command: &Command, has_account: bool) -> Result<(Vec<Self>, Vec<Self>), Failure> {
        let inputs = Self::all_of(&command.inputs, false)?;
        let mut outputs = Self::all_of(&command.outputs, command.layout().is_spark())?;
        let named: Vec<_> = inputs
            .iter()
            .chain(&outputs)
            .map(|place| place.path.clone())
            .collect();
        for output in &mut outputs {
            let is_named = named.iter().any(|path| output.folder().starts_with(path));
            output.is_private = has_account && !is_named;
        }
        Ok((inputs, outputs))
    }

    /// The folder that the command writes in.
    fn folder(&self) -> &Path {
        match self.path.parent() {
            Some(parent) if self.is_left_to_command => parent,
            _ => &self.path,
        }
    }

    /// Stands in for [`Self::folder`], whose other files the command has not named.
    fn private_folder(&self, run: &str) -> PathBuf {
        self.folder().join(format!(".runyard-{run}"))
    }

    fn private_path(&self, run: &str) -> PathBuf {
        self.private_folder(run)
            .join(self.path.file_name().unwrap_or_default())
    }

    fn unusable(&self, why: impl std::fmt::Display) -> Failure {
        let Self {
            port,
            datastore,
            path,
            ..
        } = self;
        Failure::User(format!(
            "Cannot use {} for {port}: {why}. Check its path in the datastore {datastore}.",
            path.display()
        ))
    }

    fn denied(&self, account: &UnixAccount, verb: &str) -> Failure {
        self.unusable(format!(
            "the job's user, uid {}, cannot {verb} it, or a link leads out of the datastore. An admin can give its owner \
             their account on the share, with `runyard user update --uid`",
            account.uid
        ))
    }

    /// With the agent's rights: the nearest part of `path` that exists, which must lie in the datastore.
    async fn inspect(&self, path: &Path) -> Result<io::Result<Found>, Failure> {
        let root = self.root.clone();
        let path = path.to_owned();
        // A datastore's own folder is never created, since that would hide a missing mount.
        let inspected = files::blocking(move || {
            Ok(root
                .canonicalize()
                .map(|real_root| inspect(&real_root, &path)))
        })
        .await?;
        Ok(inspected
            .map_err(|why| anyhow::anyhow!("it no longer has {}: {why}", self.root.display()))?)
    }
}

struct Found {
    exists: bool,
    owner: u32,
    is_empty_folder: bool,
    /// Every folder from the datastore's own down to it lets anyone through.
    is_open_to_all: bool,
}

fn inspect(real_root: &Path, path: &Path) -> io::Result<Found> {
    let nearest = path
        .ancestors()
        .find(|ancestor| ancestor.symlink_metadata().is_ok())
        .unwrap_or(real_root);
    let real = nearest.canonicalize()?;
    if !real.starts_with(real_root) {
        return Err(io::Error::other("a link leads out of the datastore"));
    }
    let mut is_open_to_all = true;
    for step in real
        .ancestors()
        .take_while(|ancestor| ancestor.starts_with(real_root))
    {
        let metadata = step.metadata()?;
        is_open_to_all &= !metadata.is_dir() || metadata.mode() & 0o001 != 0;
    }
    Ok(Found {
        exists: nearest == path,
        owner: real.metadata()?.uid(),
        is_empty_folder: fs::read_dir(&real).is_ok_and(|mut entries| entries.next().is_none()),
        is_open_to_all,
    })
}

/// Checks and prepares the places on shares that a command names.
pub(crate) struct ShareMounts<'a> {
    pub access: ShareAccess<'a>,
    pub folder: &'a Folder,
    pub run_name: &'a str,
    pub log: &'a RunLog,
}

impl ShareMounts<'_> {
    /// `image` is for the containers that look with the command's rights.
    pub async fn open(&self, command: &Command, image: &str) -> Result<Shares, Failure> {
        let account = self.access.account();
        let (inputs, outputs) = Place::of_command(command, account.is_some())?;
        let run = self.run_name;
        let mut shares = Shares::default();
        if !image.is_empty() && inputs.len() + outputs.len() > 0 {
            self.folder.note_image(image)?;
        }

        for input in &inputs {
            self.require_reachable(input, account).await?;
            shares
                .mounts
                .push(Mount::read_only(input.path.clone(), input.path.clone()));
        }
        for output in &outputs {
            let source = if output.is_private {
                output.private_folder(run)
            } else {
                output.folder().to_owned()
            };
            if self.create_on_share(output, &source, account).await? {
                shares
                    .handed_over
                    .push(output.folder().display().to_string());
            }
            shares.mounts.push(Mount::writable(source, output.folder()));
        }

        Ok(shares)
    }

    /// Moves what is at a private output's path into its private folder. A merge or a resumed attempt starts from that.
    pub async fn move_to_private_folders(&self, command: &Command) -> Result<(), Failure> {
        let Some(account) = self.access.account() else {
            return Ok(());
        };
        if self.folder.id.rank > 0 {
            return Ok(());
        }
        let (_, outputs) = Place::of_command(command, true)?;
        for output in outputs.iter().filter(|output| output.is_private) {
            let private = output.private_path(self.run_name);
            self.move_on_share(output, &output.path, &private, account)
                .await?;
            // A node that is lost cannot move the output back.
            self.log.write_line(format!(
                "Until the command ends, the output {} is at {}.",
                output.port,
                private.display()
            ));
        }
        Ok(())
    }

    /// Moves private outputs into place, once the command has ended in any way or will not start.
    pub async fn close(&self, command: &Command) -> Result<(), Failure> {
        let Some(account) = self.access.account() else {
            return Ok(());
        };
        if self.folder.id.rank > 0 {
            return Ok(());
        }
        let run = self.run_name;
        let (_, outputs) = Place::of_command(command, true)?;
        for output in outputs.iter().filter(|output| output.is_private) {
            self.move_on_share(output, &output.private_path(run), &output.path, account)
                .await?;
            // It stays while it has other files.
            let _ = fs::remove_dir(output.private_folder(run));
        }
        Ok(())
    }

    async fn require_reachable(
        &self,
        input: &Place,
        account: Option<&UnixAccount>,
    ) -> Result<(), Failure> {
        match (input.inspect(&input.path).await?, account) {
            (Ok(found), _) if found.exists && (found.is_open_to_all || account.is_none()) => Ok(()),
            (Ok(found), _) if found.is_open_to_all || account.is_none() => {
                Err(input.unusable("it does not exist"))
            }
            (_, Some(account)) => {
                let step = ["reach".as_ref(), &*input.path, &input.root, "".as_ref()];
                let is_reached = self
                    .access
                    .work_on_share(&input.root, Rights::Command, step)
                    .await?;
                if is_reached {
                    Ok(())
                } else {
                    Err(input.denied(account, "reach"))
                }
            }
            (Ok(_), None) => Ok(()),
            (Err(why), None) => Err(input.unusable(why)),
        }
    }

    /// Returns whether the folder is the agent's, and must be handed over.
    async fn create_on_share(
        &self,
        output: &Place,
        folder: &Path,
        account: Option<&UnixAccount>,
    ) -> Result<bool, Failure> {
        let found = output.inspect(folder).await?;
        let Some(account) = account else {
            found
                .and_then(|_| fs::create_dir_all(folder))
                .map_err(|why| output.unusable(why))?;
            return Ok(false);
        };
        if let Some(found) = found.ok().filter(|found| found.is_open_to_all) {
            let agent = rustix::process::geteuid().as_raw();
            // A stand-in account is unknown to every share, so it could write nowhere. The agent makes room for it in
            // folders that belong to no particular user.
            let is_common = found.owner == agent || found.owner == output.root.metadata()?.uid();
            if found.exists {
                return Ok(self.access.is_stand_in()
                    && found.owner == agent
                    && found.is_empty_folder
                    && folder != output.root);
            }
            if self.access.is_stand_in() && is_common && fs::create_dir_all(folder).is_ok() {
                return Ok(true);
            }
        }
        let step = ["create".as_ref(), folder, &output.root, "".as_ref()];
        let is_created = self
            .access
            .work_on_share(&output.root, Rights::Command, step)
            .await?;
        if is_created {
            Ok(false)
        } else {
            Err(output.denied(account, "create"))
        }
    }

    async fn move_on_share(
        &self,
        output: &Place,
        from: &Path,
        to: &Path,
        account: &UnixAccount,
    ) -> Result<(), Failure> {
        if from
            .symlink_metadata()
            .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        {
            return Ok(());
        }
        let step = ["move".as_ref(), from, to, "".as_ref()];
        let is_moved = self
            .access
            .work_on_share(output.folder(), self.access.rights_over(&[from, to]), step)
            .await?;
        if is_moved {
            Ok(())
        } else {
            Err(output.denied(account, "replace"))
        }
    }
}
