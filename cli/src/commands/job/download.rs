//! Downloading a run's files, or an asset's.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, ensure};
use clap::Args;
use runyard_client::{BlobSink, download_blobs};
use runyard_proto::{File, RunFile, blob, run_file::Source, text};

use crate::{
    commands::job::results::{self, NamedAttempt},
    connect::Context,
    error::refused,
    interrupt,
    output::json,
    terminal,
};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    of: NamedAttempt,
    /// Gets the folders `artifacts` and `named-outputs`
    #[arg(short = 'p', long, default_value = ".", value_name = "DIR")]
    download_path: PathBuf,
    /// The named outputs too
    #[arg(long, conflicts_with = "output_name")]
    all: bool,
    /// Only this named output
    #[arg(long, value_name = "NAME")]
    output_name: Option<String>,
    /// Only this file, as `job files` names it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["all", "output_name"])]
    only: Option<String>,
}

pub async fn run(context: &Context, arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { of, download_path: root, all, output_name, only } = arguments;
    let mut files = results::files(context, &of.name, of.number()).await?;
    let outputs: BTreeSet<_> = files.iter().map(|file| file.output.clone()).filter(|name| !name.is_empty()).collect();
    if !all && only.is_none() && output_name.is_none() && !outputs.is_empty() {
        terminal::say(format!("Named outputs ({}) come only with `--all` or `--output-name`.", text::some_of(outputs)));
    }
    files.retain(|file| match &only {
        Some(path) => json::file(file)["path"] == **path,
        None => all || file.output == output_name.as_deref().unwrap_or_default(),
    });
    let wanted =
        only.map(|path| format!("file {path}")).or(output_name.map(|it| format!("files in an output named {it}")));
    if let Some(wanted) = wanted.filter(|_| files.is_empty()) {
        return Err(refused(format!("{} has no {wanted}", of.name), format!("see `runyard job files -n {}`", of.name)));
    }
    for file in &mut files {
        let folder = if file.output.is_empty() { "artifacts".into() } else { format!("named-outputs/{}", file.output) };
        file.path = format!("{folder}/{}", file.path);
    }
    save(context, &files, &root).await
}

pub async fn manifest(context: &Context, hash: &str, root: &Path) -> anyhow::Result<()> {
    let manifest = runyard_client::download_manifest(&context.connect().await?, hash).await?;
    manifest.empty_folders.iter().try_for_each(|folder| create_folder(&root.join(folder)))?;
    let as_run_file = |File { path, size, hash, executable }| RunFile {
        path,
        size,
        executable,
        source: Some(Source::Hash(hash)),
        ..<_>::default()
    };
    save(context, &manifest.files.into_iter().map(as_run_file).collect::<Vec<_>>(), root).await
}

async fn save(context: &Context, files: &[RunFile], root: &Path) -> anyhow::Result<()> {
    create_folder(root)?;
    // Files with equal content are downloaded once.
    let mut targets = BTreeMap::<_, (u64, Vec<_>)>::new();
    for file in files {
        let path = target(root, file)?;
        match &file.source {
            Some(Source::Hash(hash)) => {
                targets.entry(hash.clone()).or_insert((file.size, Vec::new())).1.push((path, file.executable))
            }
            Some(Source::Log(log)) => {
                let mut copy = fs::File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
                results::copy_log(context, log.clone(), None, &mut copy).await?;
            }
            None => {}
        }
    }
    let blobs: Vec<_> = targets.iter().map(|(hash, (size, _))| (hash.clone(), *size)).collect();
    let place: BlobSink = Box::new(move |hash, downloaded| {
        let mut paths = targets.remove(hash).unwrap_or_default().1.into_iter().peekable();
        while let Some((path, executable)) = paths.next() {
            fs::set_permissions(downloaded.path(), fs::Permissions::from_mode(if executable { 0o755 } else { 0o644 }))?;
            if paths.peek().is_some() || fs::rename(downloaded.path(), &path).is_err() {
                fs::copy(downloaded.path(), &path).with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        Ok(())
    });
    let staging = tempfile::Builder::new().prefix(".runyard-partial-").tempdir_in(root)?;
    interrupt::note_download(staging.path());
    download_blobs(&context.connect().await?, &blobs, staging.path(), place, terminal::transfer("downloading".into()))
        .await?;
    let size = text::bytes(files.iter().map(|file| file.size).sum());
    terminal::step("Downloaded", format!("{} ({size}) to {}", text::counted(files.len(), "file"), root.display()));
    Ok(())
}

/// Its folder is created.
fn target(root: &Path, file: &RunFile) -> anyhow::Result<PathBuf> {
    let relative = &file.path;
    ensure!(blob::is_contained_path(relative), "the scheduler named a file outside the run: {relative:?}");
    let path = root.join(relative);
    create_folder(path.parent().unwrap_or(root)).map(|()| path)
}

fn create_folder(folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create the folder {}", folder.display()))
}
