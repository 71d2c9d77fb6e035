//! Inputs that the scheduler makes up itself.

use runyard_proto::*;
use tonic::Status;

use super::locate::Located;
use crate::{blobs::Pin, error::OrUnavailable, leader::Leader};

pub(crate) const PROGRAMS: &str = "runyard_programs";

/// The command that runs one of the input [`PROGRAMS`].
pub(crate) fn program(file: &str) -> String {
    format!("exec \"$(command -v python || echo python3)\" \"${{{{inputs.{PROGRAMS}}}}}/{file}\"")
}

impl Leader {
    pub(crate) async fn programs(&self, pins: &mut Vec<Pin>) -> Result<DataInput, Status> {
        let file = |(path, text): &(&str, &str)| File {
            path: (*path).into(),
            size: text.len() as u64,
            hash: blob::hash(text.as_bytes()),
            ..File::default()
        };
        let files: Vec<_> = runyard_python::PROGRAMS.iter().map(file).collect();
        let (found, pin) =
            self.blobs.find(&files.iter().map(|file| file.hash.clone()).collect::<Vec<_>>()).await.or_unavailable()?;
        pins.push(pin);
        for (file, (_, text)) in files.iter().zip(runyard_python::PROGRAMS) {
            if !found.contains_key(&file.hash) {
                pins.push(self.blobs.put(text.as_bytes().into()).await.or_unavailable()?.1);
            }
        }
        self.folder(files, pins).await
    }

    pub(crate) async fn folder(&self, mut files: Vec<File>, pins: &mut Vec<Pin>) -> Result<DataInput, Status> {
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let Located { content, pins: held, .. } = self.keep_manifest(Manifest { files, ..Manifest::default() }).await?;
        pins.extend(held);
        Ok(DataInput { content: Some(content), ..DataInput::default() })
    }
}
