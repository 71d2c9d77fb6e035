//! Putting code, inputs and output folders in place, and the paths by which the command knows them.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc};

use prost::Message;
use runyard_proto::{Command, Port, Template, blob, piece::Piece, tree::local_path};

use super::{Attempt, shares::Shares};
use crate::{
    Node,
    cache::{self, Access, Destination},
    docker::Mount,
    failure::Failure,
    files, remote, results,
    runtime::Sandbox,
};

pub(super) const INPUTS_MOUNT: &str = "/runyard/inputs";

#[derive(Default)]
pub(super) struct Paths {
    pub shares: Shares,
    /// Inputs that a container has at paths of their own.
    moved: Vec<Mount>,
    inputs: BTreeMap<String, PathBuf>,
    outputs: BTreeMap<String, PathBuf>,
    secrets: BTreeMap<String, String>,
}

impl Attempt {
    pub(super) async fn stage(
        &self,
        command: &Command,
        sandbox: &Sandbox<'_>,
    ) -> Result<Paths, Failure> {
        let (node, folder) = (&self.node, &self.folder);
        if let Some(port) = command
            .inputs
            .iter()
            .chain(&command.outputs)
            .find(|port| !blob::is_contained_path(&port.name))
        {
            return Err(Failure::User(format!(
                "{:?} cannot be the name of an input or output.",
                port.name
            )));
        }
        // An earlier agent may have got half way. In a pod the upper folders are mounted, and must stay the same ones.
        let stale = match folder.is_in_pod {
            true => [folder.working_folder(), folder.job().join("outputs")],
            false => [folder.job(), folder.inputs()],
        };
        files::remove_tree(&folder.seals())?;
        if stale.iter().any(|folder| folder.exists()) {
            files::blocking(move || {
                stale
                    .iter()
                    .try_for_each(|folder| files::remove_tree(folder))
            })
            .await?;
        }
        if !command.code.is_empty() {
            let activity = self.reporter.activity("downloading its code");
            let modified = results::code_time();
            let to = Destination {
                folder: folder.working_folder(),
                access: Access::Private,
                modified,
            };
            let code = node
                .cache
                .lay_out(&node.connection, &command.code, to, activity.on_progress())
                .await?;
            results::note_code(folder, &code, modified)?;
        }
        fs::create_dir_all(folder.working_folder())?;
        if command.layout().is_spark() && folder.id.rank > 0 {
            // An executor's part of a table would never reach the driver's folder. This way its task fails instead.
            let _ = fs::File::create_new(folder.working_folder().join("outputs"));
        }
        for name in ["outputs", "logs"] {
            // The code may have a file of that name.
            let _ = fs::create_dir(folder.working_folder().join(name));
        }
        results::restore_outputs(self).await?;

        let has_account = self.account_in(sandbox).is_some();
        let mut paths = Paths {
            secrets: self.work.secrets.clone(),
            ..Paths::default()
        };
        let access = match sandbox.is_container() {
            false => Access::Private,
            true if has_account => Access::LinkedForOthers,
            true => Access::Linked,
        };
        for input in &command.inputs {
            let path = match &input.external {
                Some(place) if place.url.is_empty() => place.shown().into(),
                Some(place) if input.direct => place.url.clone().into(),
                _ if sandbox.is_container() && !input.mount_at.is_empty() => {
                    self.fetch_input(input, sandbox, access).await?;
                    let (source, target) = (
                        folder.inputs().join(&input.name),
                        PathBuf::from(&input.mount_at),
                    );
                    paths.moved.push(Mount {
                        source,
                        target: target.clone(),
                        writable: false,
                    });
                    target
                }
                _ => self.fetch_input(input, sandbox, access).await?,
            };
            paths.inputs.insert(input.name.clone(), path);
        }
        for output in &command.outputs {
            let path = match &output.external {
                Some(place) if place.url.is_empty() => place.shown().into(),
                Some(place) if output.direct => place.url.clone().into(),
                _ => {
                    // Spark refuses to write to a folder that exists.
                    let is_left_to_command = command.layout().is_spark() && !output.is_file;
                    let created = if is_left_to_command { "" } else { &output.name };
                    fs::create_dir_all(folder.job().join("outputs").join(created))?;
                    let mut path = sandbox.job_folder().join("outputs").join(&output.name);
                    path.extend(output.is_file.then_some(&output.name));
                    path
                }
            };
            paths.outputs.insert(output.name.clone(), path);
        }
        results::claim_places(self).await?;
        Ok(paths)
    }

    async fn fetch_input(
        &self,
        input: &Port,
        sandbox: &Sandbox<'_>,
        access: Access,
    ) -> Result<PathBuf, Failure> {
        let Node {
            cache, connection, ..
        } = &*self.node;
        let activity = self
            .reporter
            .activity(format!("downloading the input {}", input.name));
        let manifest = Arc::new(match input.external {
            Some(_) => remote::download(self, input, access, activity.on_progress()).await?,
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
        path.extend(
            manifest
                .files
                .first()
                .filter(|_| input.is_file)
                .map(|file| local_path(&file.path)),
        );
        Ok(path)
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
