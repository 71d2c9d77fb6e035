//! Whether an output may go where its job says, without taking the only copy of anything.

use runyard_planner::RunId;
use runyard_proto::*;
use runyard_store::{AttemptMetadata, Store, StoredRun, Tree, locations::canonical};

use crate::{
    cluster::planner_handle::PlannerHandle, error::Error, services::references::resolve::kind_of,
};

const OWN_PATH: &str = "put `${{name}}` in its `path`, so that each run has a place of its own";

/// Decides whether an output may be written where its job says.
pub(crate) struct OutputPlaces {
    pub store: Store,
    pub planner: PlannerHandle,
}

impl OutputPlaces {
    /// For an output that has been placed. It is checked at submit, and again before anything is
    /// written.
    pub async fn check_place(
        &self,
        workspace: &str,
        name: &str,
        output: &Output,
    ) -> Result<(), Error> {
        if let Some(place) = &output.external {
            self.require_no_version(workspace, name, place, false)
                .await?;
        }
        if !output.built_in_path.is_empty() && output.if_exists() == IfExists::Unspecified {
            let uploaded = self
                .store
                .foreign_files(workspace, &output.built_in_path)
                .await?;
            if let Some(file) = uploaded.first() {
                return Err(occupied(name, &tree::shown(&file.path)));
            }
        }
        Ok(())
    }

    /// New files may join a version's folder, but none there may be replaced.
    async fn require_no_version(
        &self,
        workspace: &str,
        name: &str,
        place: &External,
        is_occupied: bool,
    ) -> Result<(), Error> {
        let Some(holder) = self.store.version_at(place, is_occupied).await? else {
            return Ok(());
        };
        let version = if holder.workspace == workspace {
            holder.version.to_string()
        } else {
            "another workspace's asset".into()
        };
        let message = format!(
            "the output {name} would write over {version}, which has files at {}",
            place.shown()
        );
        Err(Error::failed_precondition(message).with_hint(OWN_PATH))
    }

    /// For an output that is empty, and has a path in the built-in datastore.
    pub async fn require_nothing_at(
        &self,
        workspace: &str,
        name: &str,
        path: &str,
    ) -> Result<(), Error> {
        let files = self
            .store
            .files_at(Tree::Datastore { workspace }, path)
            .await?;
        if files.is_empty() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the command wrote no file to ${{{{outputs.{name}}}}}, so the earlier result has not been replaced"
        )))
    }

    /// For reading the output of a run that has ended.
    pub async fn require_unreplaced(
        &self,
        run: &StoredRun,
        name: &str,
        place: &External,
    ) -> Result<(), Error> {
        let last = self.store.last_writer(&run.workspace, place).await?;
        let is_replaced = match (last, &run.state.end) {
            (Some(last), Some(end)) => last.claimed_at > end.at.0,
            _ => false,
        };
        if !is_replaced {
            return Ok(());
        }
        let message = format!(
            "a later run has written to {}, where {} put its output {name}",
            place.shown(),
            run.state.name
        );
        Err(Error::failed_precondition(message)
            .with_hint("name that place itself, to read what is there now"))
    }

    pub async fn require_free_version(
        &self,
        workspace: &str,
        name: &str,
        output: &Output,
    ) -> Result<(), Error> {
        let Some(asset) = output
            .asset
            .as_ref()
            .filter(|asset| !asset.version.is_empty())
        else {
            return Ok(());
        };
        let existing = self
            .store
            .find_asset(workspace, kind_of(output), asset)
            .await?;
        if existing.is_some() {
            return Err(version_taken(name, asset));
        }
        Ok(())
    }

    /// What was at the place before `first_attempt` began is no part of the result.
    pub async fn claim_place_for(
        &self,
        run: &StoredRun,
        first_attempt: AttemptId,
        request: ClaimPlaceRequest,
    ) -> Result<ClaimPlaceResponse, Error> {
        let name = &request.output;
        let output = run
            .job
            .outputs()
            .get(name)
            .ok_or_else(|| Error::invalid("the job has no such output"))?;
        match self.become_writer(run, output, &request).await {
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => {
                let refusal = format!(
                    "Nothing was written to its place: {}.",
                    error.message_and_hint()
                );
                return Ok(ClaimPlaceResponse {
                    refusal,
                    ..ClaimPlaceResponse::default()
                });
            }
            Ok(()) => {}
        }
        if output
            .external
            .as_ref()
            .is_some_and(|place| !place.url.is_empty())
        {
            return Ok(ClaimPlaceResponse::default());
        }

        let note = (
            AttemptMetadata::StaleUntil,
            name.clone(),
            request.newest_change().to_string().into(),
        );
        self.store.put_notes(first_attempt, vec![note]).await?;
        let first = self
            .store
            .note(first_attempt, AttemptMetadata::StaleUntil, name)
            .await?
            .unwrap_or_default();
        let stale_until = String::from_utf8_lossy(&first).parse().unwrap_or(0);

        let place = output.external.clone().unwrap_or_default();
        let writer = self.store.last_writer(&run.workspace, &place).await?;
        let was_earlier_result = writer.is_some_and(|writer| stale_until <= writer.written_until);
        Ok(ClaimPlaceResponse {
            stale_until,
            was_earlier_result,
            ..ClaimPlaceResponse::default()
        })
    }

    async fn become_writer(
        &self,
        run: &StoredRun,
        output: &Output,
        request: &ClaimPlaceRequest,
    ) -> Result<(), Error> {
        let workspace = &run.workspace;
        let name = &request.output;
        let place = output
            .external
            .as_ref()
            .ok_or_else(|| Error::invalid("the output has no place"))?;
        if request.is_written {
            return self
                .store
                .note_written(workspace, place, run.state.id, request.newest_change())
                .await
                .map_err(Error::from);
        }
        self.check_place(workspace, name, output).await?;
        if output.merges() {
            return Ok(());
        }

        loop {
            let last = self.store.last_writer(workspace, place).await?;
            let last_run = last.as_ref().map(|last| last.run);
            if last_run == Some(run.state.id) {
                return Ok(());
            }
            if !request.only_asks
                && let Some(last) = last_run
            {
                self.require_done_with(last, name, place).await?;
            }
            if let Some(newest) = request.newest_change {
                self.require_no_version(workspace, name, place, true)
                    .await?;
                // In a folder, a failed run's files cannot be told from a person's. They are all
                // moved aside.
                let was_written_by_runs =
                    last.is_some_and(|last| place.url.is_empty() || newest <= last.written_until);
                // A request that only asks may come while an earlier run is sending its files.
                let may_be_uploading = request.only_asks && self.is_live(last_run).await?;
                if !was_written_by_runs
                    && !may_be_uploading
                    && output.if_exists() != IfExists::Replace
                {
                    return Err(occupied(name, &format!("files in {}", place.shown())));
                }
            }

            if request.only_asks {
                return Ok(());
            }
            let is_claimed = self
                .store
                .claim_place(workspace, place, last_run, run.state.id)
                .await?;
            if is_claimed {
                return Ok(());
            }
        }
    }

    async fn is_live(&self, run: Option<RunId>) -> Result<bool, Error> {
        self.planner
            .read(move |planner| run.is_some_and(|run| planner.run(run).is_some()))
            .await
    }

    /// A step's result is needed for as long as its pipeline runs.
    async fn require_done_with(
        &self,
        writer: RunId,
        name: &str,
        place: &External,
    ) -> Result<(), Error> {
        let Some(writer) = self.store.kept_run(writer).await? else {
            return Ok(());
        };
        let mut user = writer.state;
        let has_result = user.status() == RunStatus::Completed;
        while user.end.is_some() {
            if !has_result {
                return Ok(());
            }
            let Some(child_of) = user.child_of else {
                return Ok(());
            };
            user = self.store.run(child_of.parent).await?.state;
        }
        let message = format!(
            "the run {} is using {}, which the output {name} would replace",
            user.name,
            place.shown()
        );
        Err(Error::failed_precondition(message)
            .with_hint(format!("{OWN_PATH}, or give it `if_exists: merge`")))
    }
}

/// An output that replaces its place would remove another's files there, or the input that the
/// command is to read.
pub(crate) fn require_separate_places(job: &JobSpec) -> Result<(), Error> {
    let place_of = |output: &Output| match &output.external {
        Some(place) => Some(canonical(place)),
        None if output.built_in_path.is_empty() => None,
        None => Some(format!("built-in://{}", output.built_in_path)),
    };
    let outputs: Vec<_> = job
        .outputs()
        .iter()
        .filter_map(|(name, output)| Some((name, place_of(output)?)))
        .collect();
    let in_folder = |input: &Input| {
        let place = input.data()?.content.as_ref()?.external()?;
        place.url.is_empty().then(|| canonical(place))
    };
    let inputs: Vec<_> = job
        .inputs()
        .iter()
        .filter_map(|(name, input)| Some((name, in_folder(input)?)))
        .collect();

    for (name, place) in &outputs {
        if job.outputs()[*name].merges() {
            continue;
        }
        let other_outputs = outputs
            .iter()
            .filter(|(other, _)| other != name)
            .map(|port| ("output", port));
        let inputs = inputs.iter().map(|port| ("input", port));
        for (kind, (other, other_place)) in other_outputs.chain(inputs) {
            if blob::below(place, other_place).is_some() {
                let message = format!(
                    "the output {name} replaces all that is at its path, and the {kind} {other} lies there"
                );
                let hint = format!("give {name} a path of its own, or `if_exists: merge`");
                return Err(Error::invalid(message).with_hint(hint));
            }
        }
    }
    Ok(())
}

/// Outside the scheduler's own store, the best trial's files must not be replaced by a later
/// trial's.
pub(crate) fn require_own_paths<'a>(
    trial_outputs: impl Iterator<Item = (&'a String, &'a Output)>,
) -> Result<(), Error> {
    let is_shared =
        |output: &Output| runyard_spec::uri::with_run_name(&output.path, "") == output.path;
    for (name, output) in trial_outputs {
        if output.external.is_some() && !output.merges() && is_shared(output) {
            return Err(Error::invalid(format!(
                "every trial would write the output {name} to one place"
            ))
            .with_hint(OWN_PATH));
        }
    }
    Ok(())
}

pub(crate) fn version_taken(output: &str, asset: &AssetRef) -> Error {
    let message =
        format!("the output {output} asks for {asset}, which exists, and a version never changes");
    Error::failed_precondition(message)
        .with_hint("give it another `version`, or none to get the next")
}

fn occupied(output: &str, place: &str) -> Error {
    let message = format!(
        "the output {output} would replace {place}, which no completed run has written there"
    );
    Error::failed_precondition(message).with_hint(format!(
        "{OWN_PATH}, or give it `if_exists: replace` or `if_exists: merge`"
    ))
}
