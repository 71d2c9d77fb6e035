//! Outputs that lie in a bucket or a mounted folder: whether they may go there, and making them whole once the command
//! has succeeded on every node.

use std::{path::Path, time::Duration};

use runyard_proto::{
    ClaimPlaceRequest, ClaimPlaceResponse, File, GetPublicationRequest, Port, Publication,
    record::Record, text,
};

use super::{
    shares::Share,
    walk::{Entry, Tree, Walker},
};
use crate::{
    attempt::Attempt,
    cache::{Access, Destination},
    failure::Failure,
    files,
    remote::{Earlier, Plan, Upload},
    retry::retry_forever,
};

/// The first look at a bucket only spares a run that could not be published, so it must not hold the start up.
const PRECHECK_TIMEOUT: Duration = Duration::from_secs(3);

fn for_buckets(attempt: &Attempt) -> impl Iterator<Item = &Port> {
    attempt.outputs().iter().filter(|output| {
        !output.direct
            && output
                .external
                .as_ref()
                .is_some_and(|external| !external.url.is_empty())
    })
}

/// What several nodes wrote is put together at the scheduler first.
pub(super) fn goes_straight_to_bucket(attempt: &Attempt, output: &str) -> bool {
    attempt.nodes() == 1 && for_buckets(attempt).any(|port| port.name == output)
}

/// Asks the scheduler, before the command starts, whether the outputs may go to their buckets. The other nodes wait
/// for the first.
pub(crate) async fn claim_places(attempt: &Attempt) -> Result<(), Failure> {
    if attempt.folder.id.rank > 0 {
        return Ok(());
    }
    for output in for_buckets(attempt) {
        let upload = Upload::new(output)?;
        let earlier = tokio::time::timeout(PRECHECK_TIMEOUT, upload.earlier()).await;
        let newest_change = earlier
            .ok()
            .and_then(|earlier| earlier.ok()??.newest_change());
        let request = ClaimPlaceRequest {
            newest_change,
            only_asks: true,
            ..ClaimPlaceRequest::default()
        };
        claim(attempt, output, request).await?;
    }
    Ok(())
}

/// Moves earlier results out of the way in mounted folders.
pub(crate) async fn clear_shares(attempt: &Attempt) -> Result<(), Failure> {
    if attempt.folder.id.rank == 0 {
        for share in Share::all_of(attempt) {
            share.claim_and_clear().await?;
        }
    }
    Ok(())
}

/// Undoes the changes to mounted folders, for an attempt that has not succeeded.
pub(super) async fn withdraw(attempt: &Attempt, may_be_resumed: bool) {
    if attempt.folder.id.rank > 0 {
        return;
    }
    for share in Share::all_of(attempt) {
        if !may_be_resumed {
            share.put_earlier_result_back().await;
        } else if share.has_earlier_result() {
            share.warn_of_earlier_result();
        }
    }
}

pub(super) async fn claim(
    attempt: &Attempt,
    output: &Port,
    request: ClaimPlaceRequest,
) -> Result<ClaimPlaceResponse, Failure> {
    let request = ClaimPlaceRequest {
        id: Some(attempt.folder.id),
        output: output.name.clone(),
        ..request
    };
    let call = || async {
        attempt
            .node
            .connection
            .agents()
            .claim_place(request.clone())
            .await
    };
    let answer = retry_forever(call).await?.into_inner();
    if answer.refusal.is_empty() {
        Ok(answer)
    } else {
        Err(Failure::User(answer.refusal))
    }
}

/// The run's own files come first: a bucket may hang, and a run that cannot complete must publish nothing.
pub(super) async fn publish(attempt: &Attempt) -> Result<(), Failure> {
    if for_buckets(attempt).next().is_none() && Share::all_of(attempt).is_empty() {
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
    let mut publication = Publication {
        is_publisher: true,
        ..Publication::default()
    };
    if attempt.nodes() > 1 {
        let request = GetPublicationRequest {
            id: Some(attempt.folder.id),
        };
        let call = || async {
            attempt
                .node
                .connection
                .agents()
                .get_publication(request)
                .await
        };
        publication = retry_forever(call).await?.into_inner();
    }
    if !publication.is_publisher {
        return Ok(());
    }

    let kept_instead = |failure: Failure| {
        Failure::User(format!(
            "{}. The output is kept with the run instead.",
            failure.to_string().trim_end_matches('.')
        ))
    };
    let shares = Share::all_of(attempt);
    for share in &shares {
        share.require_files()?;
    }
    send_to_buckets(attempt, &publication)
        .await
        .map_err(kept_instead)?;
    for share in shares {
        share.conclude().await?;
    }
    let published = for_buckets(attempt).map(|output| Record::PublishedOutput(output.name.clone()));
    Ok(attempt.spool.append(published.collect())?)
}

/// Each stage is done for every output before the next, so that a fault in one spoils no other's earlier result.
async fn send_to_buckets(attempt: &Attempt, publication: &Publication) -> Result<(), Failure> {
    let walker = Walker::new(&attempt.folder)?;
    let mut all = Vec::new();
    for output in for_buckets(attempt) {
        let merged = publication.manifests.get(&output.name);
        all.push(Outgoing::prepare(attempt, &walker, output, merged).await?);
    }

    for only_asks in [true, false] {
        for outgoing in &all {
            let request = ClaimPlaceRequest {
                newest_change: outgoing.earlier.as_ref().and_then(Earlier::newest_change),
                only_asks,
                ..ClaimPlaceRequest::default()
            };
            claim(attempt, outgoing.output, request).await?;
        }
    }
    for outgoing in &all {
        let open = |file: &File| {
            let place: usize = file.hash.parse().map_err(std::io::Error::other)?;
            walker.open(&outgoing.entries[place].source)
        };
        outgoing
            .upload
            .send(&outgoing.plan, &open, &attempt.reporter)
            .await?;
    }
    for outgoing in all.iter().filter(|outgoing| !outgoing.output.merges) {
        outgoing.conclude(attempt).await?;
    }
    Ok(())
}

struct Outgoing<'a> {
    output: &'a Port,
    upload: Upload<'a>,
    entries: Vec<Entry>,
    plan: Plan,
    /// `None` if the bucket may not be listed.
    earlier: Option<Earlier>,
}

impl<'a> Outgoing<'a> {
    /// `merged` is the manifest of what several nodes wrote.
    async fn prepare(
        attempt: &Attempt,
        walker: &Walker,
        output: &'a Port,
        merged: Option<&String>,
    ) -> Result<Self, Failure> {
        let mut tree = Tree::of_output(&output.name);
        if let Some(manifest) = merged {
            tree.folder = Path::new("inputs/.merged").join(&output.name);
            let folder = attempt.folder.shared.join(&tree.folder);
            files::remove_tree(&folder)?;
            let activity = attempt
                .reporter
                .activity(format!("gathering the output {}", output.name));
            let to = Destination::new(folder, Access::Linked);
            attempt
                .node
                .cache
                .lay_out(
                    &attempt.node.connection,
                    manifest,
                    to,
                    activity.on_progress(),
                )
                .await?;
        }

        let walker = walker.clone();
        let listing = files::blocking(move || Ok(walker.list(&[tree]))).await?;
        if !listing.problems.is_empty() {
            return Err(Failure::User(format!(
                "Its outputs are not whole: {}",
                text::some_of(listing.problems)
            )));
        }

        // Each file's place in the listing stands for its content.
        let numbered = listing.entries.iter().enumerate();
        let files = numbered.map(|(place, entry)| File {
            hash: place.to_string(),
            ..entry.file.clone()
        });
        let upload = Upload::new(output)?;
        let plan = upload.plan(files.collect())?;
        let earlier = upload.earlier().await?;
        if plan.is_empty()
            && earlier
                .as_ref()
                .is_some_and(|earlier| earlier.newest_change().is_some())
        {
            let name = &output.name;
            return Err(Failure::User(format!(
                "The command wrote no file to ${{{{outputs.{name}}}}}, so the earlier result in its bucket has not been replaced"
            )));
        }
        Ok(Self {
            output,
            upload,
            entries: listing.entries,
            plan,
            earlier,
        })
    }

    /// Comes after the sending, so that the place is never without a result.
    async fn conclude(&self, attempt: &Attempt) -> Result<(), Failure> {
        let Some(earlier) = &self.earlier else {
            let name = &self.output.name;
            let warning = format!(
                "The bucket of the output {name} may not be listed, so whatever else was at its path is still there."
            );
            attempt.warn(&format!("unlisted output {name}"), warning);
            return Ok(());
        };
        self.upload.remove(earlier, &self.plan).await?;
        let newest_change = self.upload.written_until(&self.plan).await?;
        let request = ClaimPlaceRequest {
            newest_change,
            is_written: true,
            ..ClaimPlaceRequest::default()
        };
        claim(attempt, self.output, request).await?;
        Ok(())
    }
}
