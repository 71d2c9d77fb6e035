//! `runyard job download`.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, ensure};
use clap::Args;
use runyard_client::{BlobSink, download_blobs};
use runyard_proto::{RunFile, blob, run_file::Source, text};

use super::results::{self, NamedAttempt};
use crate::{connect::Context, error::refused, interrupt, terminal};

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
}

pub async fn run(context: &Context, arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { of, download_path: root, all, output_name } = arguments;
    let mut files = results::files(context, &of.name, of.number()).await?;
    files.retain(|file| all || file.output == output_name.as_deref().unwrap_or_default());
    if let Some(output) = output_name.filter(|_| files.is_empty()) {
        return Err(refused(
            format!("{} has no files in an output named {output}", of.name),
            format!("see `runyard job files -n {}`", of.name),
        ));
    }
    create_folder(&root)?;
    // Files with equal content are downloaded once.
    let mut targets = BTreeMap::<_, (u64, Vec<_>)>::new();
    for file in &files {
        let path = target(&root, file)?;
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
    let staging = tempfile::Builder::new().prefix(".runyard-partial-").tempdir_in(&root)?;
    interrupt::note_download(staging.path());
    download_blobs(&context.connect().await?, &blobs, staging.path(), place, terminal::transfer("downloading".into()))
        .await?;
    let size = text::bytes(files.iter().map(|file| file.size).sum());
    terminal::step("Downloaded", format!("{} ({size}) to {}", text::counted(files.len(), "file"), root.display()));
    Ok(())
}

/// Its folder is created.
fn target(root: &Path, file: &RunFile) -> anyhow::Result<PathBuf> {
    let folder = if file.output.is_empty() { "artifacts".into() } else { format!("named-outputs/{}", file.output) };
    let relative = format!("{folder}/{}", file.path);
    ensure!(blob::is_contained_path(&relative), "the scheduler named a file outside the run: {relative:?}");
    let path = root.join(relative);
    create_folder(path.parent().unwrap_or(root)).map(|()| path)
}

fn create_folder(folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot create the folder {}", folder.display()))
}
