//! Lists of runs and of experiments.

use std::collections::HashMap;

use runyard_proto::*;
use tonic::Status;

use crate::{
    error::{OrUnavailable, invalid},
    leader::Leader,
    store::{Condition, MlflowEntity, StoredRun},
};

const USUAL_PAGE: u32 = 50;
const MAX_PAGE_SIZE: u32 = 200;
const MAX_TERMS: usize = 20;
const MAX_COLUMNS: usize = 200;
const MAX_CELL_LENGTH: usize = 200;

impl Leader {
    pub(super) async fn matching_runs(
        &self,
        mut request: SearchRunsRequest,
    ) -> Result<SearchRunsResponse, Status> {
        if [
            request.words.len(),
            request.conditions.len(),
            request.statuses.len(),
        ]
        .iter()
        .any(|it| *it > MAX_TERMS)
        {
            return Err(invalid(format!(
                "a search has at most {MAX_TERMS} words, and as many conditions"
            )));
        }
        request.workspace = self.workspace(&request.workspace).await?;
        request.page_size = if request.page_size == 0 {
            USUAL_PAGE
        } else {
            request.page_size.min(MAX_PAGE_SIZE)
        };
        let conditions = request
            .conditions
            .iter()
            .map(condition)
            .collect::<Result<Vec<_>, _>>()?;
        let (ids, total) = self
            .store
            .search_runs(&request, &conditions)
            .await
            .or_unavailable()?;
        let mut stored = Vec::new();
        for id in ids {
            stored.extend(self.store.kept_run(id).await.or_unavailable()?);
        }
        let views = self.view_runs(&mut stored).await?;
        let attempts = stored
            .iter()
            .map(StoredRun::last_attempt)
            .collect::<Vec<_>>();
        let mut labels = self.store.labels_of(&attempts).await.or_unavailable()?;
        let mut metrics = self
            .store
            .latest_metrics(&attempts)
            .await
            .or_unavailable()?;
        let row = |(mut run, id): (Run, &AttemptId)| {
            let mut labels = labels.remove(id).unwrap_or_default();
            let JobSpec {
                name,
                display_name,
                experiment_name,
                ..
            } = run.job.take().unwrap_or_default();
            let display_name = labels
                .tags
                .remove(runyard_mlflow::NAME_TAG)
                .unwrap_or(display_name);
            run.job = Some(JobSpec {
                name,
                display_name,
                experiment_name,
                ..JobSpec::default()
            });
            let cut = |(key, value): (String, String)| {
                (key, text::shorten(&value, MAX_CELL_LENGTH).into_owned())
            };
            run.parameters = labels
                .parameters
                .into_iter()
                .take(MAX_COLUMNS)
                .map(cut)
                .collect();
            // A run that has many must still show the one that the list is sorted by.
            let last = metrics
                .remove(id)
                .unwrap_or_default()
                .into_iter()
                .enumerate();
            let last = last
                .filter(|(place, (name, _))| *place < MAX_COLUMNS || *name == request.order_key);
            RunRow {
                run: Some(run),
                metrics: last.map(|(_, (name, point))| (name, point.value)).collect(),
            }
        };
        Ok(SearchRunsResponse {
            rows: views.into_iter().zip(&attempts).map(row).collect(),
            total,
        })
    }

    pub(super) async fn experiment_summaries(
        &self,
        workspace: &str,
    ) -> Result<Vec<ExperimentSummary>, Status> {
        let workspace = self.workspace(workspace).await?;
        let counts = self
            .store
            .experiment_counts(&workspace)
            .await
            .or_unavailable()?;
        let known = self
            .store
            .all_tracked(&workspace, MlflowEntity::Experiment, "")
            .await
            .or_unavailable()?;
        let names: HashMap<_, _> = known
            .iter()
            .filter_map(|it| Some((it["experiment_id"].as_str()?, it["name"].as_str()?)))
            .collect();
        let summaries = counts.into_iter().filter_map(|it| {
            let name = (*names.get(it.id.as_str())?).into();
            Some(ExperimentSummary {
                name,
                runs: it.runs,
                live_runs: it.live_runs,
                last_run_at: it.last_run_at,
            })
        });
        Ok(summaries.collect())
    }
}

fn condition(given: &RunCondition) -> Result<Condition, Status> {
    let (key, value) = (given.key.clone(), given.value.clone());
    let one_of = |what: &str, operators: &[&'static str]| {
        let found = operators
            .iter()
            .copied()
            .find(|operator| *operator == given.operator);
        found.ok_or_else(|| {
            invalid(format!(
                "{what} is compared with one of {}",
                operators.join(" ")
            ))
        })
    };
    match given.field() {
        RunField::Parameter => Ok(Condition::Parameter {
            key,
            operator: one_of("a parameter", &["=", "!="])?,
            value,
        }),
        RunField::Metric => {
            let number = value.parse().ok().filter(|number: &f64| !number.is_nan());
            let value = number.ok_or_else(|| {
                invalid(format!("a metric is compared with a number, not `{value}`"))
            })?;
            Ok(Condition::Metric {
                key,
                operator: one_of("a metric", &["=", "!=", "<", "<=", ">", ">="])?,
                value,
            })
        }
        _ => Err(invalid("a condition is about a metric or a parameter")),
    }
}
