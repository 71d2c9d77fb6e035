//! From files and flags to things that the scheduler has: validating, uploading and submitting.

use std::path::{Path, PathBuf};

use clap::Args;
use runyard_client::{Connection, Snapshot, upload_snapshot};
use runyard_proto::{
    Asset, AssetKind, AssetRef, Content, ContentRole, CreateAssetRequest, CreateAssetResponse,
    GetAssetRequest, GetServerStatusRequest, JobPart, JobSpec, Run, SubmitRunRequest, asset,
    content::Location, text,
};
use runyard_spec::{Definition, Diagnostic, Document, Draft, Kind, Paths, Restriction};

use crate::{
    connect::Context,
    error::bad_input,
    git,
    home::Home,
    interrupt,
    terminal::{self, StatusLine},
};

#[derive(Args)]
pub struct Overrides {
    /// Change the file before it is validated, as in --set inputs.rate=0.1
    #[arg(long, value_name = "KEY=VALUE", num_args = 1..)]
    pub set: Vec<String>,
}

#[derive(Args, Default)]
pub struct Tags {
    #[arg(long, value_name = "KEY=VALUE", num_args = 1..)]
    tags: Vec<String>,
}

/// A flag, the key that it stands for, and its value if it was given.
pub type Flag<'a> = (&'a str, &'a str, Option<String>);

impl Overrides {
    pub fn apply(&self, draft: &mut Draft) -> Result<(), Diagnostic> {
        self.set
            .iter()
            .try_for_each(|assignment| draft.set(assignment))
    }

    /// The file, if any, with the flags and then `--set` on top.
    pub fn load(
        &self,
        file: Option<&Path>,
        flags: &[Flag],
        tags: &Tags,
        kind: Kind,
    ) -> anyhow::Result<Document> {
        self.load_over(&serde_json::Value::Null, file, flags, tags, kind)
    }

    /// The same, with what there is now in place of a file that is not given.
    pub fn load_over(
        &self,
        current: &serde_json::Value,
        file: Option<&Path>,
        flags: &[Flag],
        tags: &Tags,
        kind: Kind,
    ) -> anyhow::Result<Document> {
        let document = self.read(current, file, flags, tags, kind)?;
        accept(&document)?;
        Ok(document)
    }

    /// The same, short of [accepting](accept) it.
    pub fn read(
        &self,
        current: &serde_json::Value,
        file: Option<&Path>,
        flags: &[Flag],
        tags: &Tags,
        kind: Kind,
    ) -> anyhow::Result<Document> {
        let draft = match file {
            Some(file) => Draft::from_file(file)?,
            None if current.is_null() => Draft::empty(),
            None => draft_of(current)?,
        };
        validate(&self.edit(draft, flags, tags)?, file, kind)
    }

    /// With the flags and then `--set` on top.
    pub fn edit(&self, mut draft: Draft, flags: &[Flag], tags: &Tags) -> Result<Draft, Diagnostic> {
        for (flag, key, value) in flags {
            value
                .iter()
                .try_for_each(|value| draft.set_from_flag(flag, key, value))?;
        }
        for (name, value) in tags
            .tags
            .iter()
            .map(|tag| tag.split_once('=').unwrap_or((tag, "")))
        {
            draft.set_tag(name, value)?;
        }
        self.apply(&mut draft).map(|()| draft)
    }
}

pub fn draft_of(current: &serde_json::Value) -> Result<Draft, Diagnostic> {
    Draft::from_reader("what it is now", format!("{current:#}").as_bytes())
}

pub fn validate(draft: &Draft, file: Option<&Path>, kind: Kind) -> anyhow::Result<Document> {
    draft
        .validate(kind, Paths::MustExist)
        .map_err(|error| match (file, draft.kind()) {
            (Some(file), Ok(other))
                if other != kind && draft.validate(other, Paths::Unchecked).is_ok() =>
            {
                bad_input(
                    format!("{} is a {} file", file.display(), other.name()),
                    format!(
                        "use `runyard {} create`, or `runyard run`",
                        other.name().replace('_', "-")
                    ),
                )
            }
            _ => error.into(),
        })
}

/// A path on the command line is relative to the current folder, not to the file.
pub fn path_flag(path: Option<&PathBuf>) -> anyhow::Result<Option<String>> {
    let absolute = |path: &PathBuf| {
        if path.to_string_lossy().contains(":/") {
            Ok(path.clone())
        } else {
            std::path::absolute(path)
        }
    };
    Ok(path
        .map(absolute)
        .transpose()?
        .map(|path| path.display().to_string()))
}

/// Shows the document's warnings, and refuses it if part of it cannot run.
pub fn accept(document: &Document) -> Result<(), Diagnostic> {
    document
        .warnings
        .iter()
        .for_each(|warning| terminal::warn(warning.summary()));
    // Whether it can run is asked of the job that uses it.
    if matches!(&document.definition, Definition::Asset(asset) if asset.kind() == AssetKind::Component)
    {
        document
            .unsupported
            .iter()
            .for_each(|warning| terminal::warn(warning.summary()));
        return Ok(());
    }
    document.unsupported.first().cloned().map_or(Ok(()), Err)
}

/// For a document that is about to take effect.
pub async fn require_waivers(context: &Context, document: &Document) -> anyhow::Result<()> {
    if document.restrictions.is_empty() {
        return Ok(());
    }
    let status = context
        .connect()
        .await?
        .server()
        .get_server_status(GetServerStatusRequest {})
        .await?
        .into_inner();
    let mut refusals = Vec::new();
    for Restriction { key, refusal } in &document.restrictions {
        if status.waived_keys.contains(key) {
            terminal::warn(format!("`{key}` is ignored, since an admin has waived it"));
        } else {
            refusals.push(refusal.clone());
        }
    }
    // All at once, since waiving each takes a restart.
    let Some(last) = refusals.pop() else {
        return Ok(());
    };
    refusals
        .iter()
        .for_each(|refusal| terminal::warn(refusal.summary()));
    Err(last.into())
}

/// Reads a document to its end, with the registered components that it names.
pub async fn complete(context: &Context, mut document: Document) -> anyhow::Result<Document> {
    let shown: Vec<_> = document.warnings.iter().map(Diagnostic::summary).collect();
    let mut unpinned = Vec::new();
    while let Some(incomplete) = document.incomplete.take() {
        let (workspace, asset) = (
            context.workspace.clone(),
            Some(incomplete.component.clone()),
        );
        let request = GetAssetRequest {
            workspace,
            kind: AssetKind::Component.into(),
            asset,
        };
        document = match context
            .connect()
            .await?
            .assets()
            .get_asset(request)
            .await
            .map(|reply| reply.into_inner())
        {
            Ok(Asset {
                name,
                version,
                spec: Some(asset::Spec::Component(component)),
                ..
            }) => {
                if incomplete.component.version.is_empty() {
                    unpinned.push(AssetRef::new(name, version));
                }
                incomplete.supply(component)?
            }
            Ok(_) => anyhow::bail!("{} is not a component", incomplete.component),
            Err(status) if status.code() == tonic::Code::NotFound => {
                return Err(incomplete
                    .error(
                        status.message(),
                        "register it with `runyard component create -f FILE`",
                    )
                    .into());
            }
            Err(status) => return Err(status.into()),
        };
    }
    document
        .warnings
        .iter()
        .map(Diagnostic::summary)
        .filter(|warning| !shown.contains(warning))
        .for_each(terminal::warn);
    require_waivers(context, &document).await?;
    match &mut document.definition {
        Definition::Job(job) => job.unpinned_components = unpinned,
        Definition::Schedule(schedule) => schedule
            .job
            .iter_mut()
            .for_each(|job| job.unpinned_components = unpinned.clone()),
        _ => {}
    }
    match document.unsupported.first() {
        Some(refusal) if !matches!(document.definition, Definition::Asset(_)) => {
            Err(refusal.clone().into())
        }
        _ => Ok(document),
    }
}

/// Replaces each local path by its uploaded manifest. Returns warnings.
pub async fn upload(
    connection: &Connection,
    contents: Vec<(ContentRole, &mut Content)>,
) -> anyhow::Result<Vec<String>> {
    let (mut warnings, hashes) = (
        Vec::new(),
        Home::locate().ok().map(|home| home.path().join("hashes")),
    );
    // A pipeline's steps often share a folder.
    let mut uploaded: Vec<(ContentRole, String, Content)> = Vec::new();
    for (role, content) in contents {
        let Some(Location::LocalPath(path)) = &content.location.clone() else {
            continue;
        };
        if let Some((.., same)) = uploaded
            .iter()
            .find(|(other_role, other, _)| (other_role, other) == (&role, path))
        {
            *content = same.clone();
            continue;
        }
        let reading = StatusLine::new();
        reading.show(&format!("reading {path}"), 0, 0);
        let snapshot = Snapshot::take(Path::new(path), &role, hashes.as_deref())
            .map_err(|error| bad_input(format!("{error:#}"), "nothing was submitted"))?;
        drop(reading);
        snapshot.warnings.iter().for_each(terminal::warn);
        upload_snapshot(
            connection,
            &snapshot,
            terminal::transfer(format!(
                "uploading {path} ({})",
                text::counted(snapshot.manifest.files.len(), "file")
            )),
        )
        .await?;
        warnings.extend(snapshot.warnings);
        *content = Content::uploaded(snapshot.hash);
        uploaded.push((role, path.clone(), content.clone()));
    }
    Ok(warnings)
}

pub async fn create_asset(
    context: &Context,
    mut asset: Asset,
) -> anyhow::Result<CreateAssetResponse> {
    let connection = context.connect().await?;
    upload(&connection, asset.contents_mut()).await?;
    let request = CreateAssetRequest {
        workspace: context.workspace.clone(),
        asset: Some(asset),
    };
    Ok(connection
        .assets()
        .create_asset(request)
        .await?
        .into_inner())
}

/// Uploads what the job refers to.
pub async fn prepare(
    context: &Context,
    mut job: JobSpec,
    warnings: &[Diagnostic],
) -> anyhow::Result<SubmitRunRequest> {
    let mut warnings: Vec<_> = warnings.iter().map(Diagnostic::summary).collect();
    let code = job.parts_mut().into_iter().find_map(|part| match part {
        JobPart::Command { command, .. } => command.code.clone()?.location,
        JobPart::PipelineInputs(_) => None,
    });
    if let Some(Location::LocalPath(code)) = code {
        job.properties = git::properties(code.as_ref())
            .into_iter()
            .chain(job.properties)
            .collect();
    }
    // The upload rides out a restart, as the submission after it does.
    context.is_committed.set(true);
    let upload_all = async |connection: Connection| {
        let mut job = job.clone();
        let warnings = upload(&connection, job.contents_mut()).await?;
        Ok((job, warnings))
    };
    let (mut job, upload_warnings) = context.retry(|| 0, upload_all).await?;
    warnings.extend(upload_warnings);
    if job.experiment_name.is_empty() {
        // As in Azure, it is named after the current folder.
        let folder = std::env::current_dir().unwrap_or_default();
        job.experiment_name = folder
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .replace(' ', "");
    }
    let (workspace, idempotency_key) = (context.workspace.clone(), idempotency_key());
    Ok(SubmitRunRequest {
        workspace,
        job: Some(job),
        idempotency_key,
        warnings,
        ..SubmitRunRequest::default()
    })
}

/// It begins with the time, so that the store adds to the end of its index.
pub fn idempotency_key() -> String {
    format!(
        "{:012x}{:020x}",
        runyard_proto::unix_millis(),
        rand::random::<u128>() >> 48
    )
}

pub async fn submit(context: &Context, request: SubmitRunRequest) -> anyhow::Result<Run> {
    // A try that seemed to fail may have gone through. The key makes the next one harmless.
    context.is_committed.set(true);
    let submit = async |connection: Connection| {
        Ok(connection
            .runs()
            .submit_run(request.clone())
            .await?
            .into_inner())
    };
    let run = context.retry(|| 0, submit).await?;
    interrupt::note_run(&run.name);
    run.warnings
        .iter()
        .filter(|warning| !request.warnings.contains(warning))
        .for_each(terminal::warn);
    Ok(run)
}
