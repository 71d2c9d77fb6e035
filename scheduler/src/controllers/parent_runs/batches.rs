//! Finding the results of a parallel step's mini-batches that count.

use std::collections::HashMap;

use runyard_control::batches::State;
use runyard_proto::*;
use runyard_store::Tree;

use super::controller::Controller;
use crate::error::Error;

/// A folder among a worker's artifacts. It holds `NUMBER.TRY` for each mini-batch, and `end.SLOT`
/// for what came after the last.
const RESULTS: &str = "mini_batches";

impl Controller {
    /// For each mini-batch, the files of the try that settled it, in a folder named by the
    /// mini-batch's number.
    pub(super) async fn batch_results(&self) -> Result<Vec<File>, Error> {
        let batches = self.deps.store.mini_batches(self.parent.state.id).await?;
        let settled = batches.iter().filter(|batch| batch.state == State::Settled);
        let counted: HashMap<_, _> = settled
            .map(|batch| (format!("{}.{}", batch.number, batch.tries), batch))
            .collect();

        let mut results = Vec::new();
        for (worker, child_run) in self.children.iter().zip(&self.child_runs) {
            let attempts = child_run.run.state.attempts.len() as u32;
            for id in (1..=attempts).map(|number| AttemptId::new(child_run.run.state.id.0, number))
            {
                let files = self
                    .deps
                    .store
                    .files_at(Tree::Run { id, output: "" }, RESULTS)
                    .await?;
                for file in files {
                    let Some((folder, rest)) =
                        blob::below(RESULTS, &file.path).and_then(|path| path.split_once('/'))
                    else {
                        continue;
                    };
                    let folder = match counted.get(folder) {
                        Some(batch)
                            if (batch.holder.run, batch.holder.attempt) == (id.run, id.number) =>
                        {
                            batch.number.to_string()
                        }
                        None if folder.starts_with("end.") => {
                            format!("{folder}.{}.{}", worker.key, id.number)
                        }
                        _ => continue,
                    };
                    results.push(File {
                        path: blob::join(&folder, rest),
                        ..file
                    });
                }
            }
        }
        Ok(results)
    }
}
