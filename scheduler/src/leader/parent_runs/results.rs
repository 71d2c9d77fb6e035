//! Handing results from run to run. A parent gets rows of its own, so that it reads like any other run.

use prost::Message;
use runyard_control::{Verdict, automl, parallel, sweep};
use runyard_planner::RunId;
use runyard_proto::*;
use tonic::Status;

use super::{
    REUSE,
    controller::{ChildRun, Controller},
};
use crate::{
    blobs::Pin,
    error::OrUnavailable,
    leader::Leader,
    store::{AttemptMetadata, Copied, StoredRun, Tree, outside_sequence},
};

/// As a step's output, it stands for the step's artifacts.
const ARTIFACTS: &str = "artifacts";

impl Controller {
    /// The one child whose results are its parent's. A pipeline has none.
    pub(super) fn source(&self) -> Option<&ChildRun> {
        let (job, situation) = (&self.parent.job, self.situation());
        let completed = |key| {
            situation
                .child(key)
                .filter(|child| child.status == RunStatus::Completed)
        };
        let child = match job.run_type() {
            RunType::Sweep => sweep::best(job.objective()?, &situation.numbered()),
            RunType::Automl => completed(automl::FINISH),
            // One that has failed over colliding files holds them all.
            RunType::Parallel => situation.child(parallel::COLLECT),
            _ => None,
        };
        self.member(&child?.key)
    }

    /// Also for a parent that has failed, so that what was achieved is not lost.
    pub(super) async fn adopt_results(&self) -> Result<(), Status> {
        let (leader, parent) = (&self.leader, &self.parent);
        if let Some(ChildRun { run, .. }) = self.source() {
            for name in parent.job.outputs().keys().map(String::as_str).chain([""]) {
                leader.adopt_output(run, name, parent, name).await?;
            }
            return leader
                .store
                .copy_results(run.last_attempt(), parent.state.id, Copied::Metrics)
                .await
                .or_unavailable();
        }
        for ChildRun { run, .. } in self
            .members
            .iter()
            .filter(|member| member.run.state.status() == RunStatus::Completed)
        {
            for (name, output) in run
                .job
                .outputs()
                .iter()
                .filter(|(_, output)| !output.pipeline_output.is_empty())
            {
                leader
                    .adopt_output(
                        run,
                        leader.where_written(run, name).await?,
                        parent,
                        &output.pipeline_output,
                    )
                    .await?;
            }
        }
        Ok(())
    }
}

impl Leader {
    /// An empty name is the artifacts.
    async fn adopt_output(
        &self,
        from: &StoredRun,
        name: &str,
        to: &StoredRun,
        new_name: &str,
    ) -> Result<(), Status> {
        let output = self
            .outputs_of(from)
            .await?
            .remove(name)
            .unwrap_or_default();
        if let Some(place) = &output.external {
            self.store
                .put_notes(
                    to.last_attempt(),
                    vec![(
                        AttemptMetadata::Place,
                        new_name.into(),
                        place.encode_to_vec(),
                    )],
                )
                .await
                .or_unavailable()?;
        }
        let copied = Copied::Output {
            from: name,
            to: new_name,
            is_file: output.r#type() == DataType::UriFile,
        };
        self.store
            .copy_results(from.last_attempt(), to.state.id, copied)
            .await
            .or_unavailable()?;
        if name.is_empty() {
            self.adopt_logged_models(from, to, new_name).await
        } else {
            Ok(())
        }
    }

    /// MLflow 3 keeps them apart from the artifacts, among which they are shown.
    async fn adopt_logged_models(
        &self,
        from: &StoredRun,
        to: &StoredRun,
        output: &str,
    ) -> Result<(), Status> {
        let files = self.model_files(from, from.last_attempt()).await?;
        let record = |(file, sequence)| Record {
            sequence,
            record: Some(record::Record::File(FileRecord {
                output: output.into(),
                file: Some(file),
                ..<_>::default()
            })),
        };
        let first = outside_sequence(files.len());
        let records: Vec<_> = files.into_iter().zip(first..).map(record).collect();
        if records.is_empty() {
            Ok(())
        } else {
            self.store
                .add_records(to.last_attempt(), &records)
                .await
                .or_unavailable()
        }
    }

    /// For a step that reuses `original`.
    pub(super) async fn take_results_of(
        &self,
        original: RunId,
        run: &StoredRun,
    ) -> Result<Verdict, Status> {
        if let Some(original) = self.store.kept_run(original).await.or_unavailable()? {
            self.store
                .copy_results(original.last_attempt(), run.state.id, Copied::Everything)
                .await
                .or_unavailable()?;
            self.adopt_logged_models(&original, run, "").await?;
        }
        // Only if it is there afterwards was it whole.
        Ok(match self.store.kept_run(original).await.or_unavailable()? {
            Some(_) => Verdict {
                status: RunStatus::Completed,
                reason: run.job.properties.get(REUSE).cloned().unwrap_or_default(),
            },
            None => Verdict {
                status: RunStatus::Failed,
                reason: "The run that it was reusing has just been deleted. Submit the pipeline again.".into(),
            },
        })
    }

    /// The output itself, or the empty name of the artifacts.
    async fn where_written<'a>(&self, run: &StoredRun, output: &'a str) -> Result<&'a str, Status> {
        let is_unwritten = async || {
            Ok::<_, Status>(
                self.store
                    .files_at(
                        Tree::Run {
                            id: run.last_attempt(),
                            output,
                        },
                        "",
                    )
                    .await
                    .or_unavailable()?
                    .is_empty(),
            )
        };
        Ok(if output == ARTIFACTS && is_unwritten().await? {
            ""
        } else {
            output
        })
    }

    /// `run` has ended.
    pub(super) async fn output_as_input(
        &self,
        run: &StoredRun,
        name: &str,
        pins: &mut Vec<Pin>,
    ) -> Result<DataInput, Status> {
        let (name, run_name) = (self.where_written(run, name).await?, &run.state.name);
        let output = self.outputs_of(run).await?.remove(name).unwrap_or_default();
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
        let written = self
            .written_output(
                run.last_attempt(),
                name,
                input.r#type() == DataType::UriFile,
            )
            .await;
        let mut entries = written
            .map_err(|status| within(run_name.as_str(), status))?
            .into_entries();
        if name.is_empty() {
            entries.extend(self.model_files(run, run.last_attempt()).await?);
        }
        let located = self
            .keep_manifest(&run.workspace, Manifest::from_entries(entries))
            .await?;
        pins.extend(located.pins);
        Ok(DataInput {
            content: Some(located.content),
            ..input
        })
    }
}

fn within(run: &str, status: Status) -> Status {
    Status::new(status.code(), format!("in {run}, {}", status.message()))
}
