//! Whether an output may go where its job says, without taking the only copy of anything.

use runyard_proto::{refusal::refuse, *};
use tonic::{Code, Status};

use crate::{
    error::{OrUnavailable, invalid, may_pass, with_hint},
    leader::{Leader, references::resolve::kind_of},
    store::{Note, StoredRun},
};

const OWN_PATH: &str = "put `${{name}}` in its `path`, so that each run has a place of its own";

impl Leader {
    /// `output` has been placed. It is asked at submit, and again before anything is written.
    pub(crate) async fn check_place(&self, workspace: &str, name: &str, output: &Output) -> Result<(), Status> {
        if let Some(place) = &output.external
            && let Some((holder, version)) = self.store.version_within(place).await.or_unavailable()?
        {
            let version = if holder == workspace { version.to_string() } else { "another workspace's asset".into() };
            let message = format!("the output {name} would write over {version}, whose files are at {}", place.shown());
            return Err(refuse(Code::FailedPrecondition, message, OWN_PATH));
        }
        if !output.built_in_path.is_empty() && output.if_exists() == IfExists::Unspecified {
            let uploaded = self.store.uploaded_files(workspace, &output.built_in_path).await.or_unavailable()?;
            if let Some(file) = uploaded.first() {
                return Err(occupied(name, &tree::shown(&file.path)));
            }
        }
        Ok(())
    }

    pub(crate) async fn require_free_version(
        &self,
        workspace: &str,
        name: &str,
        output: &Output,
    ) -> Result<(), Status> {
        let Some(asset) = output.asset.as_ref().filter(|asset| !asset.version.is_empty()) else { return Ok(()) };
        match self.store.find_asset(workspace, kind_of(output), asset).await.or_unavailable()? {
            Some(_) => Err(version_taken(name, asset)),
            None => Ok(()),
        }
    }

    /// What was at the place before `first_attempt` began is no part of the result.
    pub(crate) async fn claim_place_for(
        &self,
        run: &StoredRun,
        first_attempt: AttemptId,
        request: ClaimPlaceRequest,
    ) -> Result<ClaimPlaceResponse, Status> {
        let name = &request.output;
        let output = run.job.outputs().get(name).ok_or_else(|| invalid("the job has no such output"))?;
        match self.become_writer(run, output, &request).await {
            Err(status) if may_pass(&status) => return Err(status),
            Err(status) => {
                let refusal = format!("Nothing was written to its place: {}.", with_hint(&status));
                return Ok(ClaimPlaceResponse { refusal, ..ClaimPlaceResponse::default() });
            }
            Ok(()) => {}
        }
        if output.external.as_ref().is_some_and(|place| !place.url.is_empty()) {
            return Ok(ClaimPlaceResponse::default());
        }
        let note = (Note::StaleUntil, name.clone(), request.newest_change.to_string().into());
        self.store.put_notes(first_attempt, vec![note]).await.or_unavailable()?;
        let first = self.store.note(first_attempt, Note::StaleUntil, name).await.or_unavailable()?.unwrap_or_default();
        let stale_until = String::from_utf8_lossy(&first).parse().unwrap_or(0);
        Ok(ClaimPlaceResponse { stale_until, ..ClaimPlaceResponse::default() })
    }

    async fn become_writer(&self, run: &StoredRun, output: &Output, request: &ClaimPlaceRequest) -> Result<(), Status> {
        let (workspace, name) = (&run.workspace, &request.output);
        let place = output.external.as_ref().ok_or_else(|| invalid("the output has no place"))?;
        self.check_place(workspace, name, output).await?;
        if output.merges() {
            return Ok(());
        }
        loop {
            let last = self.store.last_writer(workspace, place).await.or_unavailable()?;
            if last == Some(run.state.id) {
                return Ok(());
            }
            if request.is_occupied && last.is_none() && output.if_exists() != IfExists::Replace {
                return Err(occupied(name, &place.shown()));
            }
            if request.only_asks {
                return Ok(());
            }
            let live_writer = self.engine.read(move |planner| Some(planner.run(last?)?.name.clone())).await?;
            if let Some(other) = live_writer {
                let message = format!("the run {other} is writing to {}, as the output {name} would", place.shown());
                return Err(refuse(
                    Code::FailedPrecondition,
                    message,
                    format!("{OWN_PATH}, or give it `if_exists: merge`"),
                ));
            }
            if self.store.claim_place(workspace, place, last, run.state.id).await.or_unavailable()? {
                return Ok(());
            }
        }
    }
}

/// Outside the scheduler's own store, the best trial's files must not be replaced by a later trial's.
pub(crate) fn require_own_paths<'a>(of_trial: impl Iterator<Item = (&'a String, &'a Output)>) -> Result<(), Status> {
    let is_shared = |output: &Output| runyard_spec::uri::with_run_name(&output.path, "") == output.path;
    match { of_trial }.find(|(_, output)| output.external.is_some() && !output.merges() && is_shared(output)) {
        Some((name, _)) => Err(refuse(
            Code::InvalidArgument,
            format!("every trial would write the output {name} to one place"),
            OWN_PATH,
        )),
        None => Ok(()),
    }
}

pub(crate) fn version_taken(output: &str, asset: &AssetRef) -> Status {
    let message = format!("the output {output} asks for {asset}, which exists, and a version never changes");
    refuse(Code::FailedPrecondition, message, "give it another `version`, or none to get the next")
}

fn occupied(output: &str, place: &str) -> Status {
    let message = format!("the output {output} would replace {place}, which no run has written");
    refuse(
        Code::FailedPrecondition,
        message,
        format!("{OWN_PATH}, or give it `if_exists: replace` or `if_exists: merge`"),
    )
}
