//! From files and flags to things that the scheduler has: validating, uploading and submitting.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::Args;
use runyard_client::{Connection, Snapshot, upload_blobs};
use runyard_proto::{
    Asset, Content, ContentRole, CreateAssetRequest, CreateAssetResponse, JobSpec, Run, SubmitRunRequest,
    content::Location, text,
};
use runyard_spec::{Diagnostic, Document, Draft, Kind, Paths};

use crate::{
    connect::Context,
    error::bad_input,
    interrupt,
    terminal::{self, StatusLine},
};

const SUBMIT_TRIES: u32 = 5;

#[derive(Args)]
pub struct Overrides {
    /// Change the file before it is validated, as in --set inputs.rate=0.1
    #[arg(long, value_name = "KEY=VALUE", num_args = 1..)]
    pub set: Vec<String>,
}

/// A flag, the key that it stands for, and its value if it was given.
pub type Flag<'a> = (&'a str, &'a str, Option<String>);

impl Overrides {
    pub fn apply(&self, draft: &mut Draft) -> Result<(), Diagnostic> {
        self.set.iter().try_for_each(|assignment| draft.set(assignment))
    }

    /// The file, if any, with the flags and then `--set` on top.
    pub fn load(&self, file: Option<&Path>, flags: &[Flag], kind: Kind) -> anyhow::Result<Document> {
        let mut draft = file.map_or_else(|| Ok(Draft::empty()), Draft::from_file)?;
        for (flag, key, value) in flags {
            value.iter().try_for_each(|value| draft.set_from_flag(flag, key, value))?;
        }
        self.apply(&mut draft)?;
        let document = draft.validate(kind, Paths::MustExist).map_err(|error| match (file, draft.kind()) {
            (Some(file), Ok(other)) if other != kind && draft.validate(other, Paths::Unchecked).is_ok() => bad_input(
                format!("{} is a {} file", file.display(), other.name()),
                format!("use `runyard {} create`, or `runyard run`", other.name()),
            ),
            _ => error.into(),
        })?;
        accept(&document)?;
        Ok(document)
    }
}

/// A path on the command line is relative to the current folder, not to the file.
pub fn path_flag(path: Option<&PathBuf>) -> anyhow::Result<Option<String>> {
    let absolute = |path: &PathBuf| {
        if path.to_string_lossy().contains(":/") { Ok(path.clone()) } else { std::path::absolute(path) }
    };
    Ok(path.map(absolute).transpose()?.map(|path| path.display().to_string()))
}

/// Shows the document's warnings, and refuses it if part of it cannot run.
pub fn accept(document: &Document) -> Result<(), Diagnostic> {
    document.warnings.iter().for_each(|warning| terminal::warn(warning.summary()));
    document.unsupported.first().cloned().map_or(Ok(()), Err)
}

/// Replaces each local path by its uploaded manifest. Returns warnings.
async fn upload(connection: &Connection, contents: Vec<(ContentRole, &mut Content)>) -> anyhow::Result<Vec<String>> {
    let mut warnings = Vec::new();
    for (role, content) in contents {
        let Some(Location::LocalPath(path)) = &content.location else { continue };
        let reading = StatusLine::new();
        reading.show(&format!("reading {path}"), 0, 0);
        let snapshot = Snapshot::take(Path::new(path), &role)
            .map_err(|error| bad_input(format!("{error:#}"), "nothing was submitted"))?;
        drop(reading);
        snapshot.warnings.iter().for_each(terminal::warn);
        upload_blobs(
            connection,
            &snapshot.blobs,
            terminal::transfer(format!("uploading {path} ({})", text::counted(snapshot.manifest.files.len(), "file"))),
        )
        .await?;
        warnings.extend(snapshot.warnings);
        *content = Content::uploaded(snapshot.hash);
    }
    Ok(warnings)
}

pub async fn create_asset(context: &Context, mut asset: Asset) -> anyhow::Result<CreateAssetResponse> {
    let connection = context.connect().await?;
    upload(&connection, asset.contents_mut()).await?;
    let request = CreateAssetRequest { workspace: context.workspace.clone(), asset: Some(asset) };
    Ok(connection.assets().create_asset(request).await?.into_inner())
}

/// Uploads what the job refers to.
pub async fn prepare(context: &Context, mut job: JobSpec, warnings: &[Diagnostic]) -> anyhow::Result<SubmitRunRequest> {
    let connection = context.connect().await?;
    let mut warnings: Vec<_> = warnings.iter().map(Diagnostic::summary).collect();
    warnings.extend(upload(&connection, job.contents_mut()).await?);
    if job.experiment_name.is_empty() {
        // As in Azure, it is named after the current folder.
        let folder = std::env::current_dir().unwrap_or_default();
        job.experiment_name = folder.file_stem().unwrap_or_default().to_string_lossy().replace(' ', "");
    }
    let idempotency_key = format!("{:032x}", rand::random::<u128>());
    Ok(SubmitRunRequest {
        workspace: context.workspace.clone(),
        job: Some(job),
        idempotency_key,
        warnings,
        validate_only: false,
    })
}

pub async fn submit(context: &Context, request: SubmitRunRequest) -> anyhow::Result<Run> {
    let connection = context.connect().await?;
    let mut tries = 1;
    loop {
        match connection.runs().submit_run(request.clone()).await {
            Ok(run) => {
                interrupt::note_run(&run.get_ref().name);
                return Ok(run.into_inner());
            }
            // The first try may have gone through. The key makes the next one harmless.
            Err(status) if runyard_client::is_transient(&status) && tries < SUBMIT_TRIES => {
                tokio::time::sleep(Duration::from_millis(200) * tries).await;
                tries += 1;
            }
            Err(status) => return Err(status.into()),
        }
    }
}
