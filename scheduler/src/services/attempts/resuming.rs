//! Starting an attempt with what the previous attempt has saved.

use runyard_planner::Attempt;
use runyard_proto::*;
use runyard_store::StoredRun;

use super::work::WorkOrders;
use crate::error::Error;

impl WorkOrders {
    /// Whether the run's outputs are saved as it goes, for a next attempt.
    pub fn resumes(&self, run: &StoredRun) -> bool {
        let Some(job) = run.job.command() else {
            return false;
        };
        if run.state.request().is_none() {
            return false;
        }
        job.resume.unwrap_or_else(|| {
            run.state.terms.is_spot
                || run.state.attempts.iter().any(Attempt::is_preempted)
                || self
                    .compute_cache
                    .get(run.state.compute.as_str())
                    .is_some_and(|compute| compute.low_priority)
        })
    }

    /// Gives the rank the previous attempt's files and metrics. Returns `Work.resumed` and
    /// `Work.resumed_order`.
    pub async fn resume(
        &self,
        workspace: &str,
        id: AttemptId,
    ) -> Result<(String, Vec<u32>), Error> {
        let inherited = self.store.inherit(id).await?;
        let oldest_first: Vec<_> = inherited
            .into_iter()
            .filter_map(|(output, file)| on_the_node(&output, file))
            .collect();
        if oldest_first.is_empty() {
            return Ok(Default::default());
        }
        let manifest = Manifest::from_entries(oldest_first.clone());
        let index_of = |entry: &File| {
            manifest
                .files
                .binary_search_by(|file| file.path.cmp(&entry.path))
                .ok()
        };
        let order = oldest_first
            .iter()
            .filter_map(index_of)
            .map(|index| index as u32)
            .collect();
        let located = self.manifests.put(workspace, manifest).await?;
        Ok((located.content.manifest().into(), order))
    }
}

/// The file with the path at which the agent restores it. `None` for an artifact that was not in
/// the working directory.
fn on_the_node(output: &str, file: File) -> Option<File> {
    let path = if !output.is_empty() {
        format!("outputs/{output}/{}", file.path)
    } else if file.path.starts_with("outputs/") || file.path.starts_with("logs/") {
        blob::join("work", &file.path)
    } else {
        return None;
    };
    Some(File { path, ..file })
}
