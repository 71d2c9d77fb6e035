//! Starting an attempt with what the last one has saved.

use runyard_planner::Attempt;
use runyard_proto::*;
use tonic::Status;

use crate::{error::OrUnavailable, leader::Leader, store::StoredRun};

impl Leader {
    /// Whether the run's outputs are saved as it goes, for a next attempt.
    pub(in crate::api) fn resumes(&self, run: &StoredRun) -> bool {
        let Some(job) = run.job.command().filter(|_| run.state.request().is_some()) else {
            return false;
        };
        job.resume.unwrap_or_else(|| {
            run.state.terms.is_spot
                || run.state.attempts.iter().any(Attempt::is_preempted)
                || self
                    .computes
                    .get(run.state.compute.as_str())
                    .is_some_and(|compute| compute.low_priority)
        })
    }

    /// Gives the rank the last one's files and metrics. Returns `Work.resumed` and `Work.resumed_order`.
    pub(in crate::api) async fn resume(
        &self,
        workspace: &str,
        id: AttemptId,
    ) -> Result<(String, Vec<u32>), Status> {
        let on_the_node = |(output, file): (String, File)| {
            let path = match output.as_str() {
                "" if ["outputs/", "logs/"]
                    .iter()
                    .any(|folder| file.path.starts_with(folder)) =>
                {
                    blob::join("work", &file.path)
                }
                "" => return None,
                name => format!("outputs/{name}/{}", file.path),
            };
            Some(File { path, ..file })
        };
        let inherited = self.store.inherit(id).await.or_unavailable()?;
        let oldest_first: Vec<_> = inherited.into_iter().filter_map(on_the_node).collect();
        if oldest_first.is_empty() {
            return Ok(Default::default());
        }
        let manifest = Manifest::from_entries(oldest_first.clone());
        let place_of = |entry: &File| {
            manifest
                .files
                .binary_search_by(|file| file.path.cmp(&entry.path))
                .ok()
        };
        let order = oldest_first
            .iter()
            .filter_map(place_of)
            .map(|place| place as u32)
            .collect();
        Ok((
            self.keep_manifest(workspace, manifest)
                .await?
                .content
                .manifest()
                .into(),
            order,
        ))
    }
}
