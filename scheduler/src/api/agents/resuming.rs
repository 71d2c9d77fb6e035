//! Starting an attempt with what the last one has saved.

use runyard_planner::Attempt;
use runyard_proto::*;
use tonic::Status;

use crate::{error::OrUnavailable, leader::Leader, store::StoredRun};

impl Leader {
    /// Whether the run's outputs are saved as it goes, for a next attempt.
    pub(in crate::api) fn resumes(&self, run: &StoredRun) -> bool {
        let Some(job) = run.job.command().filter(|_| run.state.request().is_some()) else { return false };
        job.resume.unwrap_or_else(|| {
            run.state.terms.is_spot
                || run.state.attempts.iter().any(Attempt::is_preempted)
                || self.computes.get(run.state.compute.as_str()).is_some_and(|compute| compute.low_priority)
        })
    }

    /// Gives the attempt the last one's files and metrics. Returns `Work.resumed` and `Work.resumed_order`.
    pub(in crate::api) async fn resume(&self, id: AttemptId) -> Result<(String, Vec<u32>), Status> {
        let on_the_node = |FileRecord { output, file }| {
            let file: File = file?;
            let path = match output.as_str() {
                "" => file.path.starts_with("outputs/").then(|| blob::join("work", &file.path))?,
                name => format!("outputs/{name}/{}", file.path),
            };
            Some(File { path, ..file })
        };
        let oldest_first = self.store.inherit(id).await.or_unavailable()?.into_iter().filter_map(on_the_node);
        let mut files: Vec<_> = oldest_first.enumerate().collect();
        if files.is_empty() {
            return Ok(Default::default());
        }
        files.sort_by(|(_, a), (_, b)| a.path.cmp(&b.path));
        let mut order: Vec<_> = (0..files.len() as u32).collect();
        order.sort_by_key(|place| files[*place as usize].0);
        let manifest = Manifest { files: files.into_iter().map(|(_, file)| file).collect(), ..Manifest::default() };
        Ok((self.keep_manifest(manifest).await?.content.manifest().into(), order))
    }
}
