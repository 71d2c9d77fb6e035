//! Downloading a run's files, or an asset's.
//!
//! Each folder that is written holds that one result afterwards. The result is assembled in a staging folder, and then moved into place.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::Context as _;
use clap::Args;
use runyard_client::{BlobSink, download_blobs, hash_file, tree as disk};
use runyard_proto::{
    File, LogPosition, Manifest, RunFile, blob,
    run_file::Source,
    tree::{self, Links, local_path},
};
use runyard_text as text;
use walkdir::WalkDir;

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
    /// Gets the folders `artifacts`, `named-outputs` and `workdir`
    #[arg(short = 'p', long, default_value = ".", value_name = "DIR")]
    download_path: PathBuf,
    /// The named outputs and the working folder too
    #[arg(long, conflicts_with = "output_name")]
    all: bool,
    /// Only this named output
    #[arg(long, value_name = "NAME")]
    output_name: Option<String>,
    /// Only this file or folder, as `job files` names it
    #[arg(long, value_name = "PATH", conflicts_with_all = ["all", "output_name"])]
    only: Option<String>,
    /// Replace those folders whole, if they hold other files
    #[arg(long)]
    overwrite: bool,
}

/// Paths are relative to the download folder.
struct Download {
    manifest: Manifest,
    logs: Vec<(String, LogPosition)>,
    /// The files and folders that the download replaces.
    units: BTreeSet<String>,
}

pub async fn run(context: &Context, arguments: Arguments) -> anyhow::Result<()> {
    let Arguments {
        of,
        download_path,
        all,
        output_name,
        only,
        overwrite,
    } = arguments;
    let files = results::files(context, &of.name, of.number()).await?;
    let unit = match (&only, &output_name) {
        (Some(path), _) => Some(unit_of_path(&files, path)),
        (None, Some(name)) => Some(format!("named-outputs/{name}")),
        (None, None) if all => None,
        (None, None) => {
            mention_omitted_files(&files);
            Some("artifacts".into())
        }
    };
    if all || output_name.is_some() {
        mention_outputs_elsewhere(context, &of.name, output_name.as_deref()).await?;
    }

    let download = Download::of_run(files, unit).map_err(anyhow::Error::msg)?;
    let wanted = only
        .map(|path| format!("file {path}"))
        .or(output_name.map(|name| format!("files in an output named {name}")));
    if let Some(wanted) = wanted
        && download.units.is_empty()
    {
        return Err(refused(
            format!("{} has no {wanted}", of.name),
            format!("see `runyard job files -n {}`", of.name),
        ));
    }
    download.save(context, &download_path, overwrite).await
}

fn is_artifact(file: &RunFile) -> bool {
    file.output.is_empty() && !file.is_in_workdir
}

/// Where a path from `job files` is within the download folder.
fn unit_of_path(files: &[RunFile], path: &str) -> String {
    let path = path.trim_end_matches('/');
    let first_match = files
        .iter()
        .find(|file| blob::below(path, &json::file_path(file)).is_some());
    if first_match.is_none_or(is_artifact) {
        format!("artifacts/{path}")
    } else {
        path.into()
    }
}

async fn mention_outputs_elsewhere(
    context: &Context,
    name: &str,
    only: Option<&str>,
) -> anyhow::Result<()> {
    let request = runyard_proto::GetRunRequest {
        workspace: context.workspace.clone(),
        name: name.into(),
    };
    let run = context
        .connect()
        .await?
        .runs()
        .get_run(request)
        .await?
        .into_inner();
    let outputs = run
        .job
        .iter()
        .flat_map(|job| job.outputs())
        .filter(|(name, _)| only.is_none_or(|only| only == *name));
    for (name, output) in outputs {
        let Some(place) = &output.external else {
            continue;
        };
        if place.url.is_empty() || run.status() == runyard_proto::RunStatus::Completed {
            terminal::say(format!(
                "The output {name} is at {}; copy it from there.",
                place.shown()
            ));
        }
    }
    Ok(())
}

fn mention_omitted_files(files: &[RunFile]) {
    let outputs: BTreeSet<_> = files
        .iter()
        .map(|file| &file.output)
        .filter(|name| !name.is_empty())
        .collect();
    if !outputs.is_empty() {
        terminal::say(format!(
            "Named outputs ({}) come only with `--all` or `--output-name`.",
            text::some_of(outputs)
        ));
    }
    if files.iter().any(|file| file.is_in_workdir) {
        terminal::say("What it left in its working folder comes only with `--all`.");
    }
}

/// Writes the manifest's tree as the folder `name` in `root`.
pub async fn manifest(
    context: &Context,
    hash: &str,
    root: &Path,
    name: &str,
    overwrite: bool,
) -> anyhow::Result<()> {
    let manifest = runyard_client::download_manifest(&context.connect().await?, hash).await?;
    let within = |entry: File| File {
        path: blob::join(name, &entry.path),
        ..entry
    };
    let mut entries: Vec<_> = manifest.into_entries().into_iter().map(within).collect();
    if entries.is_empty() {
        entries.push(File::empty_folder(name));
    }
    let download = Download {
        manifest: Manifest::from_entries(entries),
        logs: Vec::new(),
        units: [name.into()].into(),
    };
    download.save(context, root, overwrite).await
}

impl Download {
    /// `unit` is the one file or folder that is wanted, if not all are.
    fn of_run(files: Vec<RunFile>, unit: Option<String>) -> Result<Self, String> {
        let mut entries = Vec::new();
        let mut logs = Vec::new();
        for file in files {
            let folder = if is_artifact(&file) { "artifacts" } else { "" };
            let path = blob::join(folder, &json::file_path(&file));
            let RunFile {
                size,
                executable,
                r#type,
                mode,
                target,
                source,
                ..
            } = file;
            let entry = File {
                path,
                size,
                executable,
                r#type,
                mode,
                target,
                hash: String::new(),
            };
            match source {
                Some(Source::Log(log)) => logs.push((entry.path, log)),
                Some(Source::Hash(hash)) => entries.push(File { hash, ..entry }),
                None => entries.push(entry),
            }
        }

        if let Some(unit) = &unit {
            entries = tree::select(&entries, unit, Links::Keep)?;
            logs.retain(|(path, _)| blob::below(unit, path).is_some());
        }
        let paths = entries
            .iter()
            .map(|entry| &entry.path)
            .chain(logs.iter().map(|(path, _)| path));
        let units = paths
            .map(|path| {
                unit.as_deref()
                    .or(path.split('/').next())
                    .unwrap_or_default()
                    .into()
            })
            .collect();
        Ok(Self {
            manifest: Manifest::from_entries(entries),
            logs,
            units,
        })
    }

    async fn save(self, context: &Context, root: &Path, overwrite: bool) -> anyhow::Result<()> {
        self.check().map_err(|why| {
            anyhow::anyhow!("the scheduler's list of files cannot be used: {why}")
        })?;
        let cannot_write = || format!("cannot write in {}", root.display());
        fs::create_dir_all(root).with_context(cannot_write)?;
        let temporary = tempfile::Builder::new()
            .prefix(".runyard-partial-")
            .tempdir_in(root)?;
        let staging = Staging(temporary.keep());
        interrupt::note_download(&staging.0);

        let new = staging.0.join("new");
        disk::create_folders(&new, &self.manifest).with_context(cannot_write)?;
        for (path, log) in &self.logs {
            let path = new.join(path);
            fs::create_dir_all(path.parent().unwrap_or(&new))?;
            results::copy_log(context, log.clone(), None, &mut fs::File::create(path)?).await?;
        }
        if !overwrite {
            self.refuse_to_lose_files(root, &new)?;
        }
        self.fetch_files(context, &staging.0, &new).await?;
        if !overwrite {
            // Somebody may have put a file there meanwhile.
            self.refuse_to_lose_files(root, &new)?;
        }

        disk::add_links_and_modes(&new, &self.manifest).with_context(cannot_write)?;
        for (number, unit) in self.units.iter().enumerate() {
            let target = root.join(local_path(unit));
            let source = new.join(local_path(unit));
            let replaced = staging.0.join(number.to_string());
            move_in(&source, &target, &replaced)
                .with_context(|| format!("cannot write {}", target.display()))?;
        }

        self.print_summary(root);
        Ok(())
    }

    fn print_summary(&self, root: &Path) {
        let count = text::counted(self.manifest.files.len() + self.logs.len(), "file");
        let logs = self
            .logs
            .iter()
            .filter_map(|(path, _)| fs::metadata(root.join(path)).ok())
            .map(|log| log.len());
        let files = self.manifest.files.iter().map(|file| file.size);
        let size = text::bytes(files.chain(logs).sum());
        terminal::step(
            "Downloaded",
            format!("{count} ({size}) to {}", root.display()),
        );
    }

    /// Refuses paths and links that leave the folder. Length is not checked: a run's longest path gets a prefix here.
    fn check(&self) -> Result<(), String> {
        let mut entries = self.manifest.clone().into_entries();
        entries.extend(self.logs.iter().map(|(path, _)| File::empty_folder(path)));
        let leaves = |path: &str| path.split('/').any(|step| matches!(step, "" | "." | ".."));
        let is_bad = |entry: &&File| {
            leaves(&entry.path)
                || (entry.is_link() && !tree::is_contained_link(&entry.path, &entry.target))
        };
        match entries.iter().find(is_bad) {
            Some(entry) => Err(format!("{:?} leaves its folder", tree::shown(&entry.path))),
            None => Ok(()),
        }
    }

    /// An earlier download of the same result loses nothing, also if its logs have grown since.
    fn refuse_to_lose_files(&self, root: &Path, new: &Path) -> anyhow::Result<()> {
        let entries = self.manifest.files.iter().chain(&self.manifest.others);
        let by_path: HashMap<_, _> = entries
            .map(|entry| (local_path(&entry.path), entry))
            .collect();
        let mut lost = Vec::new();
        for unit in &self.units {
            let unit = root.join(local_path(unit));
            if unit.symlink_metadata().is_err() {
                continue;
            }
            for found in WalkDir::new(unit)
                .follow_root_links(false)
                .sort_by_file_name()
            {
                let found = found?;
                let within = found.path().strip_prefix(root)?;
                let is_covered = match by_path.get(within) {
                    _ if found.file_type().is_dir() => true,
                    Some(link) if found.file_type().is_symlink() => {
                        fs::read_link(found.path())? == local_path(&link.target)
                    }
                    _ if !found.file_type().is_file() => false,
                    Some(file) => {
                        found.metadata()?.len() == file.size
                            && hash_file(fs::File::open(found.path())?)?.0 == file.hash
                    }
                    None => is_prefix_of(found.path(), &new.join(within)).unwrap_or(false),
                };
                if !is_covered {
                    lost.push(text::printable(&found.path().to_string_lossy()));
                }
            }
        }

        if lost.is_empty() {
            return Ok(());
        }
        let message = format!(
            "the download would replace or mix with other files: {}",
            text::some_of(lost)
        );
        Err(refused(
            message,
            "choose another `--download-path`, or give `--overwrite` to delete them",
        ))
    }

    /// Files with equal content are downloaded once.
    async fn fetch_files(
        &self,
        context: &Context,
        staging: &Path,
        new: &Path,
    ) -> anyhow::Result<()> {
        let mut targets = BTreeMap::<_, Vec<_>>::new();
        let mut blobs = BTreeSet::new();
        for file in &self.manifest.files {
            targets
                .entry(file.hash.clone())
                .or_default()
                .push((new.join(local_path(&file.path)), file.permissions()));
            blobs.insert((file.hash.clone(), file.size));
        }

        let sink: BlobSink = Box::new(move |hash, downloaded| {
            let mut paths = targets
                .remove(hash)
                .unwrap_or_default()
                .into_iter()
                .peekable();
            while let Some((path, mode)) = paths.next() {
                let written = match paths.peek() {
                    Some(_) => fs::copy(downloaded.path(), &path).map(drop),
                    None => fs::rename(downloaded.path(), &path),
                };
                let written = written
                    .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(mode)));
                written.with_context(|| format!("cannot write {}", path.display()))?;
            }
            Ok(())
        });
        let blobs: Vec<_> = blobs.into_iter().collect();
        let connection = context.connect().await?;
        let progress = terminal::transfer("downloading".into());
        download_blobs(&connection, &blobs, staging, sink, progress).await
    }
}

/// Removed when it is dropped, with the read-only folders that it may hold.
struct Staging(PathBuf);

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = disk::remove_tree(&self.0);
    }
}

fn is_prefix_of(old: &Path, new: &Path) -> io::Result<bool> {
    let (hash, size) = hash_file(fs::File::open(old)?)?;
    Ok(hash_file(fs::File::open(new)?.take(size))?.0 == hash)
}

/// What was at `target` goes to `old`, and comes back if the move fails.
fn move_in(source: &Path, target: &Path, old: &Path) -> io::Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    let has_old = target.symlink_metadata().is_ok();
    if has_old {
        fs::rename(target, old)?;
    }
    fs::rename(source, target).inspect_err(|_| {
        if has_old {
            let _ = fs::rename(old, target);
        }
    })
}
