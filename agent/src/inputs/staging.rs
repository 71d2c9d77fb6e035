//! Putting code, inputs and output folders in place, and the paths by which the command knows them.

use std::{collections::BTreeMap, fs, io, path::PathBuf, sync::Arc};

use prost::Message;
use runyard_client::Connection;
use runyard_proto::{Command, Port, Template, blob, piece::Piece, tree::local_path};

use super::{Downloader, shares::Shares};
use crate::{
    attempt_folder::Folder,
    cache::{self, Access, Cache, Destination},
    code_record,
    docker::Mount,
    failure::Failure,
    files,
    reporter::Reporter,
    runtime::Sandbox,
};

pub(crate) const INPUTS_MOUNT: &str = "/runyard/inputs";

#[derive(Default)]
pub(crate) struct Paths {
    pub shares: Shares,
    /// Inputs that a container has at paths of their own.
    moved: Vec<Mount>,
    inputs: BTreeMap<String, PathBuf>,
    outputs: BTreeMap<String, PathBuf>,
    secrets: BTreeMap<String, String>,
}

pub(crate) struct Staging<'a> {
    pub cache: &'a Cache,
    pub connection: &'a Connection,
    pub folder: &'a Folder,
    pub reporter: &'a Reporter,
    pub downloader: Downloader<'a>,
    pub secrets: &'a BTreeMap<String, String>,
    /// The command runs in a container as a user other than root and the agent's.
    pub has_account: bool,
}

impl Staging<'_> {
    /// Makes a fresh working folder, with the code in it.
    pub async fn stage_working_folder(&self, command: &Command) -> Result<(), Failure> {
        require_valid_names(command)?;
        self.remove_stale_files().await?;
        self.stage_code(command).await?;
        Ok(self.create_working_folder(command)?)
    }

    /// An earlier agent may have got half way.
    async fn remove_stale_files(&self) -> io::Result<()> {
        let folder = self.folder;
        // In a pod the upper folders are mounted, and must stay the same ones.
        let stale = if folder.is_in_pod {
            [folder.working_folder(), folder.job().join("outputs")]
        } else {
            [folder.job(), folder.inputs()]
        };
        files::remove_tree(&folder.seals())?;
        if stale.iter().any(|folder| folder.exists()) {
            files::remove_trees(stale).await?;
        }
        Ok(())
    }

    async fn stage_code(&self, command: &Command) -> anyhow::Result<()> {
        if command.code.is_empty() {
            return Ok(());
        }
        let activity = self.reporter.activity("downloading its code");
        let modified = code_record::code_time();
        let to = Destination {
            folder: self.folder.working_folder(),
            access: Access::Private,
            modified,
        };
        let code = self
            .cache
            .lay_out(self.connection, &command.code, to, activity.on_progress())
            .await?;
        Ok(code_record::note_code(self.folder, &code, modified)?)
    }

    fn create_working_folder(&self, command: &Command) -> io::Result<()> {
        let working_folder = self.folder.working_folder();
        fs::create_dir_all(&working_folder)?;
        if command.layout().is_spark() && self.folder.id.rank > 0 {
            // An executor's part of a table would never reach the driver's folder. This way its task fails instead.
            let _ = fs::File::create_new(working_folder.join("outputs"));
        }
        for name in ["outputs", "logs"] {
            // The code may have a file of that name.
            let _ = fs::create_dir(working_folder.join(name));
        }
        Ok(())
    }

    /// Downloads the inputs, and creates the outputs' folders.
    pub async fn stage_ports(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
    ) -> Result<Paths, Failure> {
        let mut paths = Paths {
            secrets: self.secrets.clone(),
            ..Paths::default()
        };
        let access = if !sandbox.is_container() {
            Access::Private
        } else if self.has_account {
            Access::LinkedForOthers
        } else {
            Access::Linked
        };

        for input in &command.inputs {
            let path = match direct_path(input) {
                Some(path) => path,
                None if sandbox.is_container() && !input.mount_at.is_empty() => {
                    self.fetch_input(input, sandbox, access).await?;
                    let target = PathBuf::from(&input.mount_at);
                    paths.moved.push(Mount::read_only(
                        self.folder.inputs().join(&input.name),
                        &target,
                    ));
                    target
                }
                None => self.fetch_input(input, sandbox, access).await?,
            };
            paths.inputs.insert(input.name.clone(), path);
        }

        for output in &command.outputs {
            let path = match direct_path(output) {
                Some(path) => path,
                None => self.create_output(command, output, sandbox)?,
            };
            paths.outputs.insert(output.name.clone(), path);
        }
        Ok(paths)
    }

    fn create_output(
        &self,
        command: &Command,
        output: &Port,
        sandbox: &Sandbox<'_>,
    ) -> io::Result<PathBuf> {
        // Spark refuses to write to a folder that exists.
        let is_left_to_command = command.layout().is_spark() && !output.is_file;
        let created = if is_left_to_command { "" } else { &output.name };
        fs::create_dir_all(self.folder.job().join("outputs").join(created))?;
        let mut path = sandbox.job_folder().join("outputs").join(&output.name);
        if output.is_file {
            path.push(&output.name);
        }
        Ok(path)
    }

    async fn fetch_input(
        &self,
        input: &Port,
        sandbox: &Sandbox<'_>,
        access: Access,
    ) -> Result<PathBuf, Failure> {
        let cache = self.cache;
        let connection = self.connection;
        let activity = self
            .reporter
            .activity(format!("downloading the input {}", input.name));
        let manifest = Arc::new(match input.external {
            Some(_) => {
                self.downloader
                    .download(input, access, activity.on_progress())
                    .await?
            }
            None => cache.manifest(connection, &input.manifest).await?,
        });

        let to = Destination::new(self.folder.inputs().join(&input.name), access);
        let mut spare = None;
        if access == Access::Private && cache::is_worth_a_spare(&manifest) {
            spare = Some(blob::hash(&manifest.encode_to_vec()));
        }
        let is_in_place = match &spare {
            Some(hash) => {
                cache
                    .take_spare(hash, manifest.clone(), to.folder.clone())
                    .await?
            }
            None => false,
        };
        if !is_in_place {
            cache
                .fetch_and_place(connection, manifest.clone(), to, activity.on_progress())
                .await?;
        }
        if let Some(hash) = spare {
            cache::seal(&self.folder.seals().join(&input.name), &hash).await?;
        }

        let mut path = sandbox
            .seen(&self.folder.inputs(), INPUTS_MOUNT)
            .join(&input.name);
        if input.is_file
            && let Some(file) = manifest.files.first()
        {
            path.push(local_path(&file.path));
        }
        Ok(path)
    }
}

fn require_valid_names(command: &Command) -> Result<(), Failure> {
    for port in command.inputs.iter().chain(&command.outputs) {
        if !blob::is_contained_path(&port.name) {
            return Err(Failure::User(format!(
                "{:?} cannot be the name of an input or output.",
                port.name
            )));
        }
    }
    Ok(())
}

/// The path or URL of data that the command reaches by itself, with no copy on the node.
fn direct_path(port: &Port) -> Option<PathBuf> {
    match &port.external {
        Some(place) if place.url.is_empty() => Some(place.shown().into()),
        Some(place) if port.direct => Some(place.url.clone().into()),
        _ => None,
    }
}

impl Paths {
    pub fn mounts(&self) -> impl Iterator<Item = Mount> {
        self.shares.mounts.iter().chain(&self.moved).cloned()
    }

    pub fn fill(&self, template: &Template) -> String {
        let path = |paths: &BTreeMap<String, PathBuf>, name: &str| {
            paths
                .get(name)
                .map(|path| path.display().to_string())
                .unwrap_or_default()
        };
        let text = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::InputPath(name) => path(&self.inputs, name),
            Piece::OutputPath(name) => path(&self.outputs, name),
            Piece::Secret(name) => self.secrets.get(name).cloned().unwrap_or_default(),
        };
        template
            .pieces
            .iter()
            .flat_map(|piece| &piece.piece)
            .map(text)
            .collect()
    }
}
