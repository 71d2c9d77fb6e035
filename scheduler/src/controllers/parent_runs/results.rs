//! Handing results from run to run. A parent gets rows of its own, so that it can be read like any
//! other run.

use std::sync::Arc;

use prost::Message;
use runyard_control::{Verdict, automl, parallel, sweep};
use runyard_planner::RunId;
use runyard_proto::*;
use runyard_store::{
    AttemptMetadata, Copied, Store, StoredRun, Tree, blobs::Pin, outside_sequence,
};

use super::controller::{ChildRun, Controller};
use crate::{
    error::Error,
    services::{references::manifests::Manifests, runs::reader::RunReader},
};

/// As the name of a step's output, this stands for the step's artifacts.
const ARTIFACTS: &str = "artifacts";

impl Controller {
    /// The one child whose results are its parent's. A pipeline has none.
    pub(super) fn source(&self) -> Option<&ChildRun> {
        let job = &self.parent.job;
        let parent_state = self.parent_state();
        let completed = |key| {
            parent_state
                .child(key)
                .filter(|child| child.status == RunStatus::Completed)
        };
        let child = match job.run_type() {
            RunType::Sweep => sweep::best(job.objective()?, &parent_state.numbered()),
            RunType::Automl => completed(automl::FINISH),
            // A collect run that has failed over colliding files still holds them all.
            RunType::Parallel => parent_state.child(parallel::COLLECT),
            _ => None,
        };
        self.child_run(&child?.key)
    }

    /// Copies the children's results to the parent, even if it has failed, so that what was
    /// achieved is not lost.
    pub(super) async fn adopt_results(&self) -> Result<(), Error> {
        let deps = &self.deps;
        let parent = &self.parent;
        if let Some(ChildRun { run, .. }) = self.source() {
            for name in parent.job.outputs().keys().map(String::as_str).chain([""]) {
                deps.result_copier
                    .adopt_output(run, name, parent, name)
                    .await?;
            }
            deps.store
                .copy_results(run.last_attempt(), parent.state.id, Copied::Metrics)
                .await?;
            return Ok(());
        }

        for ChildRun { run, .. } in &self.child_runs {
            if run.state.status() != RunStatus::Completed {
                continue;
            }
            for (name, output) in run.job.outputs() {
                if output.pipeline_output.is_empty() {
                    continue;
                }
                let name = deps.result_copier.where_written(run, name).await?;
                deps.result_copier
                    .adopt_output(run, name, parent, &output.pipeline_output)
                    .await?;
            }
        }
        Ok(())
    }
}

/// Gives one run's results to another.
pub(crate) struct ResultCopier {
    pub store: Store,
    pub manifests: Arc<Manifests>,
    pub run_reader: Arc<RunReader>,
}

impl ResultCopier {
    /// An empty name means the artifacts.
    async fn adopt_output(
        &self,
        from: &StoredRun,
        name: &str,
        to: &StoredRun,
        new_name: &str,
    ) -> Result<(), Error> {
        let output = self
            .run_reader
            .outputs_of(from)
            .await?
            .remove(name)
            .unwrap_or_default();
        if let Some(place) = &output.external {
            let note = (
                AttemptMetadata::Place,
                new_name.into(),
                place.encode_to_vec(),
            );
            self.store.put_notes(to.last_attempt(), vec![note]).await?;
        }

        let copied = Copied::Output {
            from: name,
            to: new_name,
            is_file: output.r#type() == DataType::UriFile,
        };
        self.store
            .copy_results(from.last_attempt(), to.state.id, copied)
            .await?;
        if name.is_empty() {
            self.adopt_logged_models(from, to, new_name).await?;
        }
        Ok(())
    }

    /// MLflow 3 keeps logged models apart from the artifacts, among which they are shown.
    async fn adopt_logged_models(
        &self,
        from: &StoredRun,
        to: &StoredRun,
        output: &str,
    ) -> Result<(), Error> {
        let files = self
            .run_reader
            .model_files(from, from.last_attempt())
            .await?;
        let record = |(file, sequence)| Record {
            sequence,
            record: Some(record::Record::File(FileRecord {
                output: output.into(),
                file: Some(file),
                ..FileRecord::default()
            })),
        };
        let first = outside_sequence(files.len());
        let records: Vec<_> = files.into_iter().zip(first..).map(record).collect();
        if records.is_empty() {
            return Ok(());
        }
        Ok(self.store.add_records(to.last_attempt(), &records).await?)
    }

    /// For a step that reuses `original`.
    pub(super) async fn take_results_of(
        &self,
        original: RunId,
        run: &StoredRun,
    ) -> Result<Verdict, Error> {
        if let Some(original) = self.store.kept_run(original).await? {
            self.store
                .copy_results(original.last_attempt(), run.state.id, Copied::Everything)
                .await?;
            self.adopt_logged_models(&original, run, "").await?;
        }

        // The copy is known to be complete only if the original still exists afterwards.
        let remaining = self.store.kept_run(original).await?;
        if remaining.is_none() {
            let reason =
                "The run that it was reusing has just been deleted. Submit the pipeline again.";
            return Ok(Verdict {
                status: RunStatus::Failed,
                reason: reason.into(),
            });
        }
        Ok(Verdict {
            status: RunStatus::Completed,
            reason: run.notes.reuse_reason.clone().unwrap_or_default(),
        })
    }

    /// Returns `output`, or the empty name if `output` stands for the artifacts.
    async fn where_written<'a>(&self, run: &StoredRun, output: &'a str) -> Result<&'a str, Error> {
        if output != ARTIFACTS {
            return Ok(output);
        }
        let tree = Tree::Run {
            id: run.last_attempt(),
            output,
        };
        let files = self.store.files_at(tree, "").await?;
        Ok(if files.is_empty() { "" } else { output })
    }

    /// `run` must have ended.
    pub(super) async fn output_as_input(
        &self,
        run: &StoredRun,
        name: &str,
        pins: &mut Vec<Pin>,
    ) -> Result<DataInput, Error> {
        let name = self.where_written(run, name).await?;
        let run_name = &run.state.name;
        let output = self
            .run_reader
            .outputs_of(run)
            .await?
            .remove(name)
            .unwrap_or_default();
        let source = format!(
            "azureml://jobs/{run_name}/outputs/{}",
            if name.is_empty() { ARTIFACTS } else { name }
        );
        let input = DataInput {
            r#type: output.r#type,
            source,
            ..DataInput::default()
        };
        if let Some(place) = output.external {
            return Ok(DataInput {
                content: Some(place.into()),
                ..input
            });
        }

        let is_file = input.r#type() == DataType::UriFile;
        let written = self
            .run_reader
            .written_output(run.last_attempt(), name, is_file)
            .await;
        let mut entries = written
            .map_err(|error| prefix_with_run(run_name.as_str(), error))?
            .into_entries();
        if name.is_empty() {
            entries.extend(self.run_reader.model_files(run, run.last_attempt()).await?);
        }
        let located = self
            .manifests
            .put(&run.workspace, Manifest::from_entries(entries))
            .await?;
        pins.extend(located.pins);
        Ok(DataInput {
            content: Some(located.content),
            ..input
        })
    }
}

fn prefix_with_run(run: &str, error: Error) -> Error {
    Error::new(error.kind(), format!("in {run}, {}", error.message()))
}
