//! Keeping the files that a command has written.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use runyard_proto::{KeyValue, Outcome, OutcomeKind, Port, record::Record, text};
use walkdir::WalkDir;

use super::{
    checkpoints::{Unfinished, stamped},
    collector::{Collector, Found, Tree},
    ledger::{Ledger, Stamp},
};
use crate::{attempt::Attempt, failure::Failure, files, remote};

const SYNC_INTERVAL: Duration = Duration::from_secs(5);
/// A large file that keeps growing is uploaded whole each time, so it waits in proportion to its size.
const SYNC_BYTES_A_SECOND: u64 = 256 << 10;

/// The last pass over a command's files.
struct Harvest {
    collector: Collector,
    /// What cannot be kept by its nature, what should have been but could not, and what was half written.
    left_out: Vec<String>,
    failed: Vec<String>,
    set_aside: Vec<String>,
}

/// `./outputs`, `./logs` and the named outputs, however the command ended.
pub(crate) async fn collect_outputs(attempt: &Attempt, outcome: &Outcome) -> anyhow::Result<()> {
    // Its folders may hold only a part of what it was to resume from.
    if !attempt.folder.has_started() && !attempt.work.resumed.is_empty() {
        return Ok(());
    }
    let has_succeeded = outcome.kind() == OutcomeKind::Succeeded;
    let (mut trees, mut unsent) = (vec![Tree::of_artifacts(attempt, "outputs/")], Vec::new());
    let outputs = || attempt.work.command.iter().flat_map(|command| &command.outputs);
    for output in outputs() {
        let tree = Tree::of_output(attempt, &output.name);
        let has_bucket = output.external.as_ref().is_some_and(|place| !place.url.is_empty() && !output.direct);
        // What does not go to its bucket is kept with the run, so that it is not lost.
        if has_bucket && (has_succeeded || !attempt.may_be_resumed(outcome)) {
            let must_exist = has_succeeded && attempt.work.command.iter().all(|it| it.layout().nodes == 1);
            match send_to_bucket(attempt, output, tree.folder.clone(), must_exist).await {
                Ok(true) => continue,
                Ok(false) => attempt
                    .say(format!("Not all of {} could go to its bucket, so it is kept with the run too.", output.name)),
                Err(failure) => unsent
                    .push(format!("{}. It is kept with the run instead", failure.to_string().trim_end_matches('.'))),
            }
        }
        trees.push(tree);
    }
    let mut harvest = Harvest {
        collector: Collector::new(attempt, true)?,
        left_out: Vec::new(),
        failed: Vec::new(),
        set_aside: Vec::new(),
    };
    let has_died = outcome.kind() != OutcomeKind::Stopped && outcome.exit_code.is_none_or(|code| code > 128);
    let resuming =
        attempt.may_be_resumed(outcome).then(|| (Ledger::empty(&attempt.folder), Unfinished::after(attempt, has_died)));
    let (give_up, logs) = (harvest.collector.give_up.clone().drop_guard(), Tree::of_artifacts(attempt, "logs/"));
    let collect_all = move || {
        drop(harvest.collector.take_turn());
        match resuming {
            Some((ledger, unfinished)) => harvest.keep_changes(&trees, ledger.load(), &unfinished)?,
            None => trees.iter().for_each(|tree| harvest.keep_all(tree)),
        }
        harvest.keep_all(&logs);
        Ok(harvest)
    };
    let give_up_when_stopped = async {
        attempt.stop_requested().await;
        drop(give_up);
        std::future::pending().await
    };
    let Harvest { left_out, failed, set_aside, .. } = tokio::select! {
        collected = files::blocking(collect_all) => collected?,
        never = give_up_when_stopped => never,
    };
    if !left_out.is_empty() {
        attempt.say(format!("Not kept with the run: {}.", text::some_of(left_out)));
    }
    if !set_aside.is_empty() {
        attempt.say(format!("Kept under other names, since they may be half written: {}.", text::some_of(set_aside)));
    }
    anyhow::ensure!(failed.is_empty() && unsent.is_empty(), "{}", text::some_of(unsent.into_iter().chain(failed)));
    if has_succeeded && outputs().next().is_some() {
        warn_of_empty_outputs(attempt)?;
        attempt.spool.append(vec![Record::OutputsCollected(true)])?;
    }
    Ok(())
}

/// The script has probably saved its model somewhere else. A step or one rank may have had nothing to write.
fn warn_of_empty_outputs(attempt: &Attempt) -> anyhow::Result<()> {
    let command = attempt.work.command.iter().filter(|it| it.layout().nodes == 1 && !attempt.work.caches_outputs);
    for Port { name, .. } in command.flat_map(|it| &it.outputs).filter(|port| port.external.is_none()) {
        if std::fs::read_dir(Tree::of_output(attempt, name).folder).is_ok_and(|mut files| files.next().is_none()) {
            let value = format!(
                "The output {name} is empty. Of what the command wrote, only ${{{{outputs.{name}}}}}, ./outputs and ./logs are kept."
            );
            attempt.say(&value);
            attempt.spool.append(vec![Record::Warning(KeyValue { key: format!("empty output {name}"), value })])?;
        }
    }
    Ok(())
}

impl Harvest {
    fn keep_all(&mut self, tree: &Tree) {
        for found in self.collector.list(tree) {
            match found {
                Ok(found) => self.keep(&found),
                Err(left_out) => self.left_out.push(left_out),
            }
        }
    }

    fn keep(&mut self, found: &Found) {
        let shown = text::printable(&found.path);
        match self.collector.open(&found.source).map(|file| self.collector.keep(found, &file)) {
            Ok(Ok(())) => {}
            Ok(Err(why)) => self.failed.push(format!("{shown} ({why})")),
            Err(why) => self.left_out.push(format!("{shown} ({why})")),
        }
    }

    fn keep_changes(&mut self, trees: &[Tree], mut ledger: Ledger, unfinished: &Unfinished) -> io::Result<()> {
        let mut present = Vec::new();
        for found in trees.iter().flat_map(|tree| self.collector.list(tree)).collect::<Vec<_>>() {
            match found {
                Ok(found) if self.collector.resolve(&found.source).is_ok() => present.push(found),
                Ok(unreachable) => self.keep(&unreachable),
                Err(left_out) => self.left_out.push(left_out),
            }
        }
        let mut changed = stamped(&self.collector, present.iter().cloned());
        changed.retain(|(found, stamp)| !ledger.is_current(found, *stamp));
        self.set_aside.extend(unfinished.set_aside(&self.collector, &ledger, &mut changed));
        changed.iter().for_each(|(found, _)| self.keep(found));
        // An old checkpoint goes only once the new one is saved.
        let is_whole = self.set_aside.is_empty() && self.failed.is_empty();
        let removals = if is_whole { ledger.remove_all_but(present.iter()) } else { Vec::new() };
        self.collector.patiently(|| self.collector.spool.append(removals.clone()))
    }
}

/// Returns whether that was all that the folder holds.
async fn send_to_bucket(attempt: &Attempt, output: &Port, folder: PathBuf, must_exist: bool) -> Result<bool, Failure> {
    let (collector, single) = (Arc::new(Collector::new(attempt, true)?), output.is_file.then(|| output.name.clone()));
    let opener = collector.clone();
    let list = move || {
        let entries =
            WalkDir::new(&folder).into_iter().filter(|entry| !entry.as_ref().is_ok_and(|it| it.file_type().is_dir()));
        let sendable = |entry: walkdir::Result<walkdir::DirEntry>| {
            let source =
                entry.ok().map(walkdir::DirEntry::into_path).filter(|source| collector.open(source).is_ok())?;
            let path = source.strip_prefix(&folder).ok()?.to_string_lossy().into_owned();
            single
                .as_ref()
                .is_none_or(|name| *name == path)
                .then(|| (if single.is_some() { String::new() } else { path }, source))
        };
        Ok(entries.map(sendable).collect::<Vec<_>>())
    };
    let found = files::blocking(list).await?;
    let (is_all, files) = (found.iter().all(Option::is_some), found.into_iter().flatten().collect::<Vec<_>>());
    if output.is_file && files.is_empty() && must_exist {
        return Err(Failure::User(format!(
            "The output {} is a uri_file, but the command wrote no file at its path.",
            output.name
        )));
    }
    remote::upload(output, files, &|source| opener.open(source), &attempt.reporter).await.map(|()| is_all)
}

/// Keeps `./logs` up to date while the command runs. What fails here is tried again at the end.
pub(crate) async fn sync_logs_folder(attempt: &Attempt) -> Infallible {
    // How each file was when it was last spooled, and when that was.
    let mut seen = HashMap::<PathBuf, (Stamp, Instant)>::new();
    loop {
        tokio::time::sleep(SYNC_INTERVAL).await;
        let (Ok(collector), tree) = (Collector::new(attempt, false), Tree::of_artifacts(attempt, "logs/")) else {
            continue;
        };
        let sync = move || {
            let turn = collector.take_turn();
            for found in collector.list(&tree).flatten().filter(|_| turn.is_some()) {
                let Ok((metadata, file)) = collector.open(&found.source).and_then(|it| Ok((it.metadata()?, it))) else {
                    continue;
                };
                let (stamp, rest) = (Stamp::of(&metadata), Duration::from_secs(metadata.len() / SYNC_BYTES_A_SECOND));
                if seen.get(&found.source).is_none_or(|(last, at)| *last != stamp && at.elapsed() >= rest) {
                    seen.insert(found.source.clone(), (stamp, Instant::now()));
                    let _ = collector.keep(&found, &file);
                }
            }
            Ok(seen)
        };
        seen = files::blocking(sync).await.unwrap_or_default();
    }
}
