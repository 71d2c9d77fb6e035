//! Saving outputs while the command runs, and putting them back for the next attempt.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use runyard_proto::{UNFINISHED_SUFFIX, text};

use super::{
    collector::{Collector, Found, Tree},
    ledger::{Ledger, Stamp},
};
use crate::{
    attempt::Attempt,
    cache::Access,
    files,
    handoff::{ANSWER_FILE, OpenFiles, QUESTION_FILE, UNFINISHED_FILE},
};

/// How long a save waits for a moment at which no file is being written.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// Between two looks that must agree. Longer than a file's time stamp takes to move on.
const QUIET: Duration = Duration::from_millis(200);
const ANSWER_PAUSE: Duration = Duration::from_millis(50);
/// A command that died of a signal may have been writing what it touched this shortly before.
const SUSPECT_SECONDS: u64 = 3;

type Listing = Vec<(Found, Stamp)>;

/// `./outputs` and the named outputs.
pub(super) fn resumable_trees(attempt: &Attempt) -> Vec<Tree> {
    let named = attempt.work.command.iter().flat_map(|command| &command.outputs);
    [Tree::of_artifacts(attempt, "outputs/")]
        .into_iter()
        .chain(named.map(|it| Tree::of_output(attempt, &it.name)))
        .collect()
}

/// Their times are made up, but in the order in which they were written, since scripts look for the newest.
pub(crate) async fn restore_outputs(attempt: &Attempt) -> anyhow::Result<()> {
    let (node, work, job) = (&attempt.node, &attempt.work, attempt.folder.job());
    if work.resumed.is_empty() {
        return Ok(());
    }
    let activity = attempt.reporter.activity("downloading the last attempt's outputs");
    let manifest = node
        .cache
        .lay_out(&node.connection, &work.resumed, job.clone(), Access::Writable, activity.on_progress())
        .await?;
    let (count, bytes) = (manifest.files.len(), manifest.files.iter().map(|file| file.size).sum());
    let (mut ledger, order) = (Ledger::empty(&attempt.folder), work.resumed_order.clone());
    let note_all = move || {
        let now = SystemTime::now();
        for (age, file) in order.iter().rev().filter_map(|place| manifest.files.get(*place as usize)).enumerate() {
            let (source, named) =
                (job.join(&file.path), file.path.strip_prefix("outputs/").and_then(|it| it.split_once('/')));
            let (output, path) = named.unwrap_or(("", file.path.strip_prefix("work/").unwrap_or_default()));
            let opened = fs::File::open(&source)?;
            opened.set_modified(now - Duration::from_secs(SUSPECT_SECONDS + 1 + age as u64))?;
            ledger.note(
                &Found { source, output: output.into(), path: path.into() },
                Stamp::of(&opened.metadata()?),
                file.hash.clone(),
            );
        }
        ledger.store()
    };
    files::blocking(note_all).await?;
    attempt.say(format!(
        "It starts with the last attempt's outputs: {}, {}.",
        text::counted(count, "file"),
        text::bytes(bytes)
    ));
    Ok(())
}

pub(crate) async fn save_outputs(attempt: &Attempt) -> Infallible {
    if attempt.work.save_seconds == 0 {
        return std::future::pending().await;
    }
    let (interval, mut held_open) = (Duration::from_secs(attempt.work.save_seconds.into()), OpenFiles::default());
    loop {
        tokio::time::sleep(interval).await;
        // Copies must not pile up on the node while the scheduler is away.
        attempt.spool.drained().await;
        if let Err(error) = save(attempt, interval.min(LONGEST_WAIT), &mut held_open).await {
            attempt.say(format!("Its outputs could not be saved this time: {error}."));
        }
    }
}

/// A checkpoint is often several files, so it waits for a quiet moment, though not for files that are always open.
async fn save(attempt: &Attempt, patience: Duration, held_open: &mut OpenFiles) -> io::Result<()> {
    let (collector, began) = (Arc::new(Collector::new(attempt, false)?), Instant::now());
    let list = || {
        let (collector, trees) = (collector.clone(), resumable_trees(attempt));
        files::blocking(move || Ok(stamped(&collector, trees.iter().flat_map(|tree| collector.list(tree)).flatten())))
    };
    let (before, after, open) = loop {
        let before = list().await?;
        tokio::time::sleep(QUIET).await;
        let (open, after) = (ask_for_open_files(attempt).await?, list().await?);
        let unheld = |all: &'_ Listing| {
            all.iter().filter(|(it, stamp)| !is_among(held_open, &collector, it, *stamp)).cloned().collect::<Vec<_>>()
        };
        let (was, is) = (unheld(&before), unheld(&after));
        if (was == is && !is.iter().any(|(it, stamp)| is_among(&open, &collector, it, *stamp)))
            || began.elapsed() > patience
        {
            break (before, after, open);
        }
        tokio::time::sleep(QUIET).await;
    };
    held_open.clone_from(&open);
    let ledger = Ledger::empty(&attempt.folder);
    files::blocking(move || {
        let Some(_turn) = collector.take_turn() else { return Ok(()) };
        let (mut ledger, mut records, mut is_whole) = (ledger.load(), Vec::new(), before.len() == after.len());
        for (found, stamp) in before.iter().filter(|(it, stamp)| !is_among(&open, &collector, it, *stamp)) {
            if ledger.is_current(found, *stamp) {
                continue;
            }
            let copy = collector
                .open(&found.source)
                .ok()
                .map(|file| Ok::<_, io::Error>((collector.stage(&file)?, file.metadata()?)));
            // Whoever has opened it since the shim looked has changed its stamp.
            let Some((staged, _)) = copy.transpose()?.filter(|(_, now)| Stamp::of(now) == *stamp) else {
                is_whole = false;
                continue;
            };
            let hash = staged.0.hash.clone();
            records.extend((!ledger.has_content(found, &hash)).then(|| collector.admit(found, staged)).transpose()?);
            ledger.note(found, *stamp, hash);
        }
        // An old checkpoint goes only once the new one is saved.
        if is_whole {
            records.extend(ledger.remove_all_but(before.iter().map(|(found, _)| found)));
        }
        collector.spool.append(records)?;
        ledger.store()
    })
    .await
}

/// The oldest first.
pub(super) fn stamped(collector: &Collector, all: impl Iterator<Item = Found>) -> Listing {
    let stamp =
        |found: Found| collector.resolve(&found.source).and_then(fs::metadata).ok().map(|it| (found, Stamp::of(&it)));
    let mut listing: Vec<_> = all.filter_map(stamp).collect();
    listing.sort_by_key(|(_, stamp)| stamp.modified);
    listing
}

/// A file that has been renamed or replaced since is another.
fn is_among(open: &OpenFiles, collector: &Collector, found: &Found, stamp: Stamp) -> bool {
    let within = |source: PathBuf| Some(source.strip_prefix(&collector.root).ok()?.to_string_lossy().into_owned());
    !open.0.is_empty()
        && collector
            .resolve(&found.source)
            .ok()
            .and_then(within)
            .is_some_and(|path| open.0.get(&path) == Some(&stamp.inode))
}

async fn ask_for_open_files(attempt: &Attempt) -> io::Result<OpenFiles> {
    let question = attempt.folder.control().join(QUESTION_FILE);
    files::write_atomically(&question, b"", 0o644)?;
    while question.exists() {
        tokio::time::sleep(ANSWER_PAUSE).await;
    }
    Ok(OpenFiles::decode(&attempt.folder.read_from_shim(ANSWER_FILE).unwrap_or_default()))
}

/// What may have been half written when the command ended.
pub(super) struct Unfinished {
    open: OpenFiles,
    /// It died with no warning, so nobody has looked.
    died_at: Option<SystemTime>,
}

impl Unfinished {
    pub fn after(attempt: &Attempt, has_died: bool) -> Self {
        let open = OpenFiles::decode(&attempt.folder.read_from_shim(UNFINISHED_FILE).unwrap_or_default());
        Self { open, died_at: has_died.then(SystemTime::now) }
    }

    /// Gives such files other names, so that they neither replace whole ones nor are resumed from. Returns those names.
    pub fn set_aside(&self, collector: &Collector, ledger: &Ledger, listing: &mut Listing) -> BTreeSet<String> {
        let is_fresh = |found: &Found| {
            let written = fs::metadata(&found.source).and_then(|it| it.modified()).ok();
            self.died_at
                .zip(written)
                .is_some_and(|(died, written)| written + Duration::from_secs(SUSPECT_SECONDS) > died)
        };
        let torn = listing.iter().filter(|(it, stamp)| is_among(&self.open, collector, it, *stamp) || is_fresh(it));
        let torn: BTreeSet<_> =
            torn.map(|(it, _)| (it.output.clone(), extent_of(it, ledger, listing).to_owned())).collect();
        for (found, _) in listing {
            let ancestors = Path::new(&found.path).ancestors().filter_map(Path::to_str);
            if let Some(torn) = ancestors.filter(|it| torn.contains(&(found.output.clone(), (*it).into()))).last() {
                found.path = format!("{torn}{UNFINISHED_SUFFIX}{}", &found.path[torn.len()..]);
            }
        }
        torn.into_iter().map(|(_, path)| format!("{path}{UNFINISHED_SUFFIX}")).collect()
    }
}

/// A new folder whose last file is torn is half a checkpoint. One that has had files since is not.
fn extent_of<'a>(torn: &'a Found, ledger: &Ledger, listing: &Listing) -> &'a str {
    let folder =
        torn.path.rsplit_once('/').map(|(folder, _)| folder).filter(|it| !(torn.output.is_empty() && *it == "outputs"));
    let Some(folder) = folder.filter(|folder| !ledger.has_any_below(&torn.output, folder)) else { return &torn.path };
    let Ok(born) = fs::metadata(&torn.source).and_then(|it| it.created()) else { return &torn.path };
    let mut others = listing
        .iter()
        .filter(|(it, _)| it != torn && it.output == torn.output && Path::new(&it.path).starts_with(folder));
    let is_older =
        |(it, _): &(Found, Stamp)| fs::metadata(&it.source).and_then(|it| it.modified()).is_ok_and(|at| at <= born);
    if others.all(is_older) { folder } else { &torn.path }
}
