//! Putting code, inputs and output folders in place, and the paths by which the command knows them.

use std::{collections::BTreeMap, fs, path::PathBuf};

use runyard_proto::{Command, Template, blob, piece::Piece};

use super::Attempt;
use crate::{cache::Access, failure::Failure, files, runtime::Sandbox};

pub(super) const INPUTS_MOUNT: &str = "/runyard/inputs";

pub(super) struct Paths {
    inputs: BTreeMap<String, PathBuf>,
    outputs: BTreeMap<String, PathBuf>,
}

impl Attempt {
    pub(super) async fn stage(&self, command: &Command, sandbox: &Sandbox<'_>) -> Result<Paths, Failure> {
        let (node, folder) = (&self.node, &self.folder);
        if let Some(port) =
            command.inputs.iter().chain(&command.outputs).find(|port| !blob::is_contained_path(&port.name))
        {
            return Err(Failure::User(format!("{:?} cannot be the name of an input or output.", port.name)));
        }
        // An earlier agent may have got half way.
        let stale = [folder.job(), folder.inputs()];
        files::blocking(move || stale.iter().try_for_each(|folder| files::remove_tree(folder))).await?;
        if !command.code.is_empty() {
            let activity = self.reporter.activity("downloading its code");
            node.cache
                .lay_out(
                    &node.connection,
                    &command.code,
                    folder.working_folder(),
                    Access::Writable,
                    activity.on_progress(),
                )
                .await?;
        }
        fs::create_dir_all(folder.working_folder())?;
        for name in ["outputs", "logs"] {
            // The code may have a file of that name.
            let _ = fs::create_dir(folder.working_folder().join(name));
        }

        let mut paths = Paths { inputs: BTreeMap::new(), outputs: BTreeMap::new() };
        for input in &command.inputs {
            let activity = self.reporter.activity(format!("downloading the input {}", input.name));
            let target = folder.inputs().join(&input.name);
            let manifest = node
                .cache
                .lay_out(&node.connection, &input.manifest, target, Access::ReadOnly, activity.on_progress())
                .await?;
            let mut path = sandbox.seen(&folder.inputs(), INPUTS_MOUNT).join(&input.name);
            path.extend(manifest.files.first().filter(|_| input.is_file).map(|file| &file.path));
            paths.inputs.insert(input.name.clone(), path);
        }
        for output in &command.outputs {
            fs::create_dir_all(folder.job().join("outputs").join(&output.name))?;
            let mut path = sandbox.job_folder().join("outputs").join(&output.name);
            path.extend(output.is_file.then_some(&output.name));
            paths.outputs.insert(output.name.clone(), path);
        }
        Ok(paths)
    }
}

impl Paths {
    pub fn fill(&self, template: &Template) -> String {
        let path = |paths: &BTreeMap<String, PathBuf>, name: &str| {
            paths.get(name).map(|path| path.display().to_string()).unwrap_or_default()
        };
        let text = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::InputPath(name) => path(&self.inputs, name),
            Piece::OutputPath(name) => path(&self.outputs, name),
        };
        template.pieces.iter().flat_map(|piece| &piece.piece).map(text).collect()
    }
}
