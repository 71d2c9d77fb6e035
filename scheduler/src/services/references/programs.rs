//! Inputs that the scheduler generates itself.

use runyard_proto::*;
use runyard_store::blobs::{Access, Pin};

use super::manifests::Manifests;
use crate::error::Error;

pub(crate) const PROGRAMS: &str = "runyard_programs";

/// The command that runs one of the programs in the input [`PROGRAMS`].
pub(crate) fn program(file: &str) -> String {
    format!("exec \"$(command -v python || echo python3)\" \"${{{{inputs.{PROGRAMS}}}}}/{file}\"")
}

impl Manifests {
    pub async fn programs(&self, workspace: &str, pins: &mut Vec<Pin>) -> Result<DataInput, Error> {
        let file = |(path, text): &(&str, &str)| File {
            path: (*path).into(),
            size: text.len() as u64,
            hash: blob::hash(text.as_bytes()),
            ..File::default()
        };
        let files: Vec<_> = runyard_python::PROGRAMS.iter().map(file).collect();
        let hashes: Vec<_> = files.iter().map(|file| file.hash.clone()).collect();
        let (_, pin) = self.blobs.find(&hashes).await?;
        pins.push(pin);

        let missing = self
            .blobs
            .missing(&Access::of_workspace(workspace), hashes, false)
            .await?;
        for (file, (_, text)) in files.iter().zip(runyard_python::PROGRAMS) {
            if missing.contains(&file.hash) {
                let (_, pin) = self
                    .blobs
                    .put(text.as_bytes().into(), Some(workspace))
                    .await?;
                pins.push(pin);
            }
        }
        self.folder(workspace, files, pins).await
    }

    pub async fn folder(
        &self,
        workspace: &str,
        mut files: Vec<File>,
        pins: &mut Vec<Pin>,
    ) -> Result<DataInput, Error> {
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let manifest = Manifest {
            files,
            ..Manifest::default()
        };
        let located = self.put(workspace, manifest).await?;
        pins.extend(located.pins);
        Ok(DataInput {
            content: Some(located.content),
            ..DataInput::default()
        })
    }
}
