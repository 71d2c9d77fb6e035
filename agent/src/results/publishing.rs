//! Outputs that lie in a bucket or a mounted folder: whether they may go there, and making them whole once the command
//! has succeeded on every node.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use runyard_proto::{
    ClaimPlaceRequest, External, File, GetPublicationRequest, Port, Publication, record::Record, text, tree,
};
use walkdir::WalkDir;

use super::walk::{Tree, Walker};
use crate::{
    attempt::Attempt,
    cache::{Access, Destination},
    docker::Mount,
    failure::Failure,
    files,
    remote::Upload,
    retry::persistently,
};

/// The first look at a bucket only spares a run that could not be published, so it must not hold the start up.
const FIRST_LOOK_TIMEOUT: Duration = Duration::from_secs(3);

fn bucket_of(output: &Port) -> Option<&External> {
    output.external.as_ref().filter(|place| !place.url.is_empty() && !output.direct)
}

fn folder_of(output: &Port) -> Option<PathBuf> {
    output.external.as_ref().filter(|place| place.url.is_empty()).map(|place| place.shown().into())
}

/// What several nodes wrote is put together at the scheduler first.
pub(super) fn goes_straight_to_bucket(attempt: &Attempt, output: &str) -> bool {
    attempt.nodes() == 1 && attempt.outputs().any(|port| port.name == output && bucket_of(port).is_some())
}

/// Before the command starts. The other nodes wait for the first.
pub(crate) async fn claim_places(attempt: &Attempt) -> Result<(), Failure> {
    for output in attempt.outputs().filter(|_| attempt.folder.id.rank == 0) {
        if let Some(path) = folder_of(output) {
            let newest = if output.merges { None } else { files::blocking(move || Ok(newest_change(&path))).await? };
            let request = ClaimPlaceRequest {
                is_occupied: newest.is_some(),
                newest_change: newest.unwrap_or(0),
                ..ClaimPlaceRequest::default()
            };
            claim(attempt, output, request).await?;
            wait_for_clock_step(newest).await;
        } else if bucket_of(output).is_some() {
            let upload = Upload::new(output)?;
            let is_occupied =
                matches!(tokio::time::timeout(FIRST_LOOK_TIMEOUT, upload.is_occupied()).await, Ok(Ok(true)));
            claim(attempt, output, ClaimPlaceRequest { is_occupied, only_asks: true, ..<_>::default() }).await?;
        }
    }
    Ok(())
}

/// `None` if it holds no file.
fn newest_change(path: &Path) -> Option<i64> {
    let mut has_files = false;
    let mut newest = 0;
    for metadata in WalkDir::new(path).into_iter().flatten().filter_map(|entry| entry.metadata().ok()) {
        has_files |= !metadata.is_dir();
        newest = newest.max(files::changed_at(&metadata));
    }
    has_files.then_some(newest)
}

/// Where times are kept in whole seconds, the command's first write must not have the time of an earlier run's last.
async fn wait_for_clock_step(newest: Option<i64>) {
    if newest.is_some_and(|time| time % 1_000_000_000 == 0) {
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

/// Returns the time up to which a mounted folder's files are an earlier run's, or 0.
async fn claim(attempt: &Attempt, output: &Port, request: ClaimPlaceRequest) -> Result<i64, Failure> {
    let request = ClaimPlaceRequest { id: Some(attempt.folder.id), output: output.name.clone(), ..request };
    let call = || async { attempt.node.connection.agents().claim_place(request.clone()).await };
    let answer = persistently(call).await?.into_inner();
    if answer.refusal.is_empty() { Ok(answer.stale_until) } else { Err(Failure::User(answer.refusal)) }
}

/// The run's own files come first: a bucket may hang, and a run that cannot complete must publish nothing.
pub(super) async fn publish(attempt: &Attempt) -> Result<(), Failure> {
    if attempt.outputs().all(|output| bucket_of(output).is_none() && folder_of(output).is_none()) {
        return Ok(());
    }
    attempt.spool.drained().await;
    if attempt.spool.has_been_refused() {
        return Err(Failure::User("Its outputs were not published.".into()));
    }
    tokio::select! {
        biased;
        () = attempt.cancellation() => Err(Failure::Canceled),
        published = publish_all(attempt) => published,
    }
}

async fn publish_all(attempt: &Attempt) -> Result<(), Failure> {
    let mut publication = Publication { is_publisher: true, ..Publication::default() };
    if attempt.nodes() > 1 {
        let request = GetPublicationRequest { id: Some(attempt.folder.id) };
        let call = || async { attempt.node.connection.agents().get_publication(request).await };
        publication = persistently(call).await?.into_inner();
    }
    for output in attempt.outputs().filter(|_| publication.is_publisher) {
        if let Some(path) = folder_of(output).filter(|_| !output.merges) {
            set_aside_stale_files(attempt, output, &path).await?;
        } else if bucket_of(output).is_some() {
            let sent = send_to_bucket(attempt, output, publication.manifests.get(&output.name)).await;
            let failed = |failure: Failure| {
                Failure::User(format!(
                    "{}. The output is kept with the run instead.",
                    failure.to_string().trim_end_matches('.')
                ))
            };
            sent.map_err(failed)?;
        }
    }
    let published = attempt.outputs().filter(|output| publication.is_publisher && bucket_of(output).is_some());
    Ok(attempt.spool.append(published.map(|output| Record::PublishedOutput(output.name.clone())).collect())?)
}

/// `merged` is the manifest of what several nodes wrote.
async fn send_to_bucket(attempt: &Attempt, output: &Port, merged: Option<&String>) -> Result<(), Failure> {
    let mut tree = Tree::of_output(&output.name);
    if let Some(manifest) = merged {
        tree.folder = Path::new("inputs/.merged").join(&output.name);
        let folder = attempt.folder.shared.join(&tree.folder);
        files::remove_tree(&folder)?;
        let activity = attempt.reporter.activity(format!("gathering the output {}", output.name));
        let to = Destination::new(folder, Access::Linked);
        attempt.node.cache.lay_out(&attempt.node.connection, manifest, to, activity.on_progress()).await?;
    }
    let walker = Walker::new(&attempt.folder)?;
    let lister = walker.clone();
    let listing = files::blocking(move || Ok(lister.list(&[tree]))).await?;
    if !listing.problems.is_empty() {
        return Err(Failure::User(format!("Its outputs are not whole: {}", text::some_of(listing.problems))));
    }
    // Each file's place in the listing stands for its content.
    let numbered = listing.entries.iter().enumerate();
    let entries: Vec<_> =
        numbered.map(|(place, entry)| File { hash: place.to_string(), ..entry.file.clone() }).collect();
    let open = |file: &File| {
        let place: usize = file.hash.parse().map_err(std::io::Error::other)?;
        walker.open(&listing.entries[place].source)
    };
    let upload = Upload::new(output)?;
    let plan = upload.plan(entries)?;
    let is_occupied = upload.is_occupied().await;
    let request = ClaimPlaceRequest { is_occupied: matches!(is_occupied, Ok(true)), ..ClaimPlaceRequest::default() };
    claim(attempt, output, request).await?;
    upload.send(&plan, &open, &attempt.reporter).await?;
    match is_occupied {
        Ok(true) => upload.remove_all_but(&plan).await?,
        Ok(false) => {}
        Err(failure) => attempt.warn(
            &format!("unlisted output {}", output.name),
            format!("Whatever else was at the place of the output {} is still there. {failure}", output.name),
        ),
    }
    Ok(())
}

async fn set_aside_stale_files(attempt: &Attempt, output: &Port, path: &Path) -> Result<(), Failure> {
    let until = claim(attempt, output, ClaimPlaceRequest::default()).await?;
    let Some((parent, name)) = path.parent().zip(path.file_name()).filter(|_| until > 0) else { return Ok(()) };
    let aside = parent.join(format!(".{}.before-{}", name.display(), attempt.work.run_name));
    let mut arguments =
        vec!["set-aside".into(), path.display().to_string(), aside.display().to_string(), until.to_string()];
    let account = attempt.work.setting.iter().flat_map(|setting| &setting.account);
    let ids = account.flat_map(|it| [it.uid, it.gid].into_iter().chain(it.groups.clone()));
    let account: Vec<_> = ids.map(|id| id.to_string()).collect();
    let is_done = match attempt.node.docker.as_ref().filter(|_| attempt.work.environment.is_some()) {
        Some(engine) => {
            arguments.extend(account);
            let mount = Mount { source: parent.into(), target: parent.into(), writable: true };
            attempt.folder.run_shim_in_container(engine, &attempt.node.cache, arguments, mount).await?
        }
        None => tokio::process::Command::new(attempt.node.cache.shim()?).args(arguments).status().await?.success(),
    };
    let (name, aside_shown) = (&output.name, tree::shown(&aside.to_string_lossy()));
    if !is_done {
        return Err(Failure::User(format!(
            "The output {name} holds files of an earlier run, which could not be moved to {aside_shown}. \
             Give its `path` a `${{{{name}}}}`, or let the job write in {}.",
            parent.display()
        )));
    }
    if aside.symlink_metadata().is_ok() {
        let warning =
            format!("What an earlier run or attempt had left in the output {name} has been moved to {aside_shown}.");
        attempt.warn(&format!("stale output {name}"), warning);
    }
    Ok(())
}
