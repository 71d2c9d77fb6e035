//! Lists of runs and of experiments.

use std::collections::HashMap;

use runyard_proto::*;
use runyard_store::{Condition, Labels, MlflowEntity, StoredRun};
use runyard_text as text;

use super::RunQueries;
use crate::error::Error;

const DEFAULT_PAGE_SIZE: u32 = 50;
const MAX_PAGE_SIZE: u32 = 200;
const MAX_TERMS: usize = 20;
const MAX_COLUMNS: usize = 200;
const MAX_CELL_LENGTH: usize = 200;

impl RunQueries {
    pub async fn search(
        &self,
        mut request: SearchRunsRequest,
    ) -> Result<SearchRunsResponse, Error> {
        if request.words.len() > MAX_TERMS
            || request.conditions.len() > MAX_TERMS
            || request.statuses.len() > MAX_TERMS
        {
            return Err(Error::invalid(format!(
                "a search has at most {MAX_TERMS} words, and as many conditions"
            )));
        }
        request.workspace = self.workspaces.resolve(&request.workspace).await?;
        request.page_size = if request.page_size == 0 {
            DEFAULT_PAGE_SIZE
        } else {
            request.page_size.min(MAX_PAGE_SIZE)
        };
        let conditions = request
            .conditions
            .iter()
            .map(condition)
            .collect::<Result<Vec<_>, _>>()?;

        let (ids, total) = self.store.search_runs(&request, &conditions).await?;
        let mut stored = Vec::new();
        for id in ids {
            if let Some(run) = self.store.kept_run(id).await? {
                stored.push(run);
            }
        }

        let views = self.run_views.view_runs(&mut stored).await?;
        let attempts = stored
            .iter()
            .map(StoredRun::last_attempt)
            .collect::<Vec<_>>();
        let mut labels = self.store.labels_of(&attempts).await?;
        let mut metrics = self.store.latest_metrics(&attempts).await?;
        let row = |(run, id): (Run, &AttemptId)| {
            let labels = labels.remove(id).unwrap_or_default();
            let metrics = metrics.remove(id).unwrap_or_default();
            table_row(run, labels, metrics, &request.order_key)
        };
        Ok(SearchRunsResponse {
            rows: views.into_iter().zip(&attempts).map(row).collect(),
            total,
        })
    }

    pub async fn list_experiments(
        &self,
        request: ListExperimentsRequest,
    ) -> Result<ListExperimentsResponse, Error> {
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let counts = self.store.experiment_counts(&workspace).await?;
        let known = self
            .store
            .all_tracked(&workspace, MlflowEntity::Experiment, "")
            .await?;
        let names: HashMap<_, _> = known
            .iter()
            .filter_map(|experiment| {
                let id = experiment["experiment_id"].as_str()?;
                Some((id, experiment["name"].as_str()?))
            })
            .collect();
        let summaries = counts.into_iter().filter_map(|count| {
            let name = (*names.get(count.id.as_str())?).into();
            Some(ExperimentSummary {
                name,
                runs: count.runs,
                live_runs: count.live_runs,
                last_run_at: count.last_run_at,
            })
        });
        Ok(ListExperimentsResponse {
            experiments: summaries.collect(),
        })
    }
}

/// Cuts a run down to what a table of runs shows.
fn table_row(
    mut run: Run,
    mut labels: Labels,
    metrics: impl IntoIterator<Item = (String, MetricPoint)>,
    order_key: &str,
) -> RunRow {
    let job = run.job.take().unwrap_or_default();
    let logged_name = labels.tags.remove(runyard_mlflow::NAME_TAG);
    run.job = Some(JobSpec {
        name: job.name,
        display_name: logged_name.unwrap_or(job.display_name),
        experiment_name: job.experiment_name,
        ..JobSpec::default()
    });
    run.parameters = labels
        .parameters
        .into_iter()
        .take(MAX_COLUMNS)
        .map(|(key, value)| (key, text::shorten(&value, MAX_CELL_LENGTH).into_owned()))
        .collect();

    // A run with many metrics must still show the metric that the list is sorted by.
    let metrics = metrics
        .into_iter()
        .enumerate()
        .filter(|(index, (name, _))| *index < MAX_COLUMNS || name == order_key)
        .map(|(_, (name, point))| (name, point.value))
        .collect();
    RunRow {
        run: Some(run),
        metrics,
    }
}

fn condition(given: &RunCondition) -> Result<Condition, Error> {
    let key = given.key.clone();
    let value = given.value.clone();
    let one_of = |what: &str, operators: &[&'static str]| {
        let found = operators
            .iter()
            .copied()
            .find(|operator| *operator == given.operator);
        found.ok_or_else(|| {
            Error::invalid(format!(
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
                Error::invalid(format!("a metric is compared with a number, not `{value}`"))
            })?;
            Ok(Condition::Metric {
                key,
                operator: one_of("a metric", &["=", "!=", "<", "<=", ">", ">="])?,
                value,
            })
        }
        _ => Err(Error::invalid(
            "a condition is about a metric or a parameter",
        )),
    }
}
