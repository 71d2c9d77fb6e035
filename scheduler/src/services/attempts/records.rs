//! Taking in an attempt's results.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use prost::Message;
use runyard_planner::RunId;
use runyard_proto::{record::Record as Kind, *};
use runyard_store::{AttemptMetadata, EnvironmentRecord, MlflowEntity, Store, merge_ranks};

use super::builds::prepared_key;
use crate::{
    auth::Caller,
    cluster::{gc_trigger::GcTrigger, notifications::Notifications, parents::ParentRegistry},
    error::Error,
    services::{
        blob_grants::BlobGrants,
        computes::Computes,
        pods::PodNodes,
        references::manifests::Manifests,
        runs::{provenance::Provenance, publications::Publications},
    },
};

/// Stores attempts' metrics, parameters, tags and files.
pub(crate) struct AttemptRecords {
    pub store: Store,
    pub notifications: Arc<Notifications>,
    pub parents: Arc<ParentRegistry>,
    pub gc_trigger: Arc<GcTrigger>,
    pub manifests: Arc<Manifests>,
    pub blob_grants: Arc<BlobGrants>,
    pub computes: Arc<Computes>,
    pub publications: Arc<Publications>,
    pub pod_nodes: Arc<PodNodes>,
    pub provenance: Arc<Provenance>,
}

impl AttemptRecords {
    /// Durable when it returns, and harmless to repeat.
    pub async fn add(
        &self,
        node: &Caller,
        of_rank: AttemptId,
        mut records: Vec<Record>,
    ) -> Result<(), Error> {
        let id = AttemptId::new(of_rank.run, of_rank.number);
        merge_ranks(of_rank.rank, &mut records);
        let hashes = records
            .iter()
            .filter_map(|record| check_record(record).transpose());
        let hashes = hashes.collect::<Result<Vec<_>, _>>()?;
        let _pin = self.manifests.require_blobs(&hashes).await?;
        self.link_metrics_to_models(id, &records).await?;

        // MLflow 3 sends a run's earlier points again, to tie them to a model. Those may be in this
        // very batch.
        let mut linked: Vec<_> = records
            .extract_if(.., |record| {
                metric(record).is_some_and(|metric| !metric.model_id.is_empty())
            })
            .collect();
        let mut rank = None;
        let changes_files = records
            .iter()
            .any(|record| matches!(record.record, Some(Kind::File(_) | Kind::RemovedFile(_))));
        if changes_files {
            let run = self.store.run(RunId(id.run)).await?;
            self.blob_grants
                .grant_files(node, &run.workspace, &hashes)
                .await?;
            rank = (run.state.terms.nodes > 1).then_some(of_rank.rank);
        }
        let left_garbage = self.store.add_records_of_node(id, rank, &records).await?;
        if left_garbage {
            self.gc_trigger.note_garbage();
        }
        if !linked.is_empty() {
            self.drop_known_points(id, &mut linked).await?;
            self.store.add_records(id, &linked).await?;
        }

        let has_user_metrics = !linked.is_empty()
            || records
                .iter()
                .filter_map(metric)
                .any(|metric| !metric.system);
        if has_user_metrics {
            self.parents.note_metrics(RunId(id.run));
        }
        let are_only_samples = linked.is_empty()
            && records
                .iter()
                .all(|record| metric(record).is_some_and(|metric| metric.system));
        for record in records {
            match record.record {
                Some(Kind::Used(used)) => self.note_environment(of_rank, &used).await?,
                Some(Kind::OutputsCollected(_)) => {
                    let is_last = self
                        .publications
                        .is_last_to_collect(id, of_rank.rank)
                        .await?;
                    if is_last {
                        self.publications
                            .plan_publications(id)
                            .await
                            .map_err(final_refusal)?;
                    }
                }
                _ => {}
            }
        }

        self.notifications.results_changed.wake(&RunId(id.run));
        if !are_only_samples {
            self.notifications.anything_changed.wake(&());
        }
        Ok(())
    }

    /// Drops the metric points that the attempt already has with the same step, time and value.
    pub async fn drop_known_points(
        &self,
        id: AttemptId,
        records: &mut Vec<Record>,
    ) -> Result<(), Error> {
        let identity = |name: &str, point: MetricPoint| {
            (
                name.to_owned(),
                point.step,
                point.timestamp,
                point.value.to_bits(),
            )
        };
        let latest = self
            .store
            .latest_metrics(&[id])
            .await?
            .remove(&id)
            .unwrap_or_default();
        let mut spans = BTreeMap::new();
        for metric in records.iter().filter_map(metric) {
            let name = &metric.name;
            let point = metric.point.unwrap_or_default();
            // The usual point comes after all others, and needs no query.
            if latest
                .get(name)
                .is_some_and(|last| (point.step, point.timestamp) <= (last.step, last.timestamp))
            {
                let (from, to) = spans
                    .entry(name)
                    .or_insert((point.timestamp, point.timestamp));
                *from = point.timestamp.min(*from);
                *to = point.timestamp.max(*to);
            }
        }

        let mut known = HashSet::new();
        for (name, (from, to)) in spans {
            let points = self
                .store
                .metric_points(id, name, from..=to, (0, i64::MAX))
                .await?;
            known.extend(points.into_iter().map(|point| identity(name, point)));
        }
        records.retain(|record| {
            metric(record).is_none_or(|metric| {
                !known.contains(&identity(&metric.name, metric.point.unwrap_or_default()))
            })
        });
        Ok(())
    }

    pub async fn link_metrics_to_models(
        &self,
        id: AttemptId,
        records: &[Record],
    ) -> Result<(), Error> {
        let linked: Vec<_> = records
            .iter()
            .filter_map(metric)
            .filter(|metric| runyard_spec::names::asset(&metric.model_id).is_ok())
            .collect();
        if linked.is_empty() {
            return Ok(());
        }
        let run = self.store.run(RunId(id.run)).await?;
        let bodies = linked.into_iter().map(|metric| {
            let body = runyard_mlflow::model_metric_json(metric, run.state.name.as_str());
            let hash = blob::hash(body.to_string().as_bytes());
            (format!("{}/{:.32}", metric.model_id, hash), body)
        });
        self.store
            .add_all_tracked(
                &run.workspace,
                MlflowEntity::ModelMetric,
                run.state.id,
                bodies.collect(),
            )
            .await?;
        Ok(())
    }

    async fn note_environment(
        &self,
        of_rank: AttemptId,
        used: &UsedEnvironment,
    ) -> Result<(), Error> {
        let id = AttemptId::new(of_rank.run, of_rank.number);
        let mut used = used.clone();
        let run = self.store.run(RunId(id.run)).await?;
        let rank = run
            .state
            .live_attempt()
            .and_then(|attempt| attempt.ranks.get(of_rank.rank as usize));
        if let Some(rank) = rank
            && let Some(image) = &mut used.image
            && self.computes.is_kubernetes(&run.state.compute)
        {
            self.pod_nodes.identify(&rank.node, image).await;
            if run.notes.is_observed {
                let identity = [image.id.as_str(), &image.digest].concat();
                self.provenance
                    .record_observations(id, [("its image".into(), identity)].into())
                    .await?;
            }
        }

        let hash = blob::hash(&used.encode_to_vec());
        self.store
            .put_fact(EnvironmentRecord::Used, &hash, &used)
            .await?;
        if let Some(spec) = run.job.environment() {
            let key = prepared_key(&run.workspace, run.state.compute.as_str(), spec);
            self.store
                .put_fact(EnvironmentRecord::Prepared, &key, &true)
                .await?;
        }
        self.store
            .put_notes(
                id,
                vec![(AttemptMetadata::Used, String::new(), hash.into())],
            )
            .await?;
        Ok(())
    }
}

fn metric(record: &Record) -> Option<&MetricRecord> {
    match &record.record {
        Some(Kind::Metric(metric)) => Some(metric),
        _ => None,
    }
}

/// Returns the hash of the blob that the record refers to, if any.
fn check_record(record: &Record) -> Result<Option<String>, Error> {
    let (key, value) = match &record.record {
        Some(Kind::File(FileRecord {
            output,
            file: Some(file),
            ..
        })) => {
            if !matches!(output.as_str(), "" | WORKDIR_OUTPUT) {
                runyard_spec::names::pipeline_port(output).map_err(Error::invalid)?;
            }
            file.check().map_err(Error::invalid)?;
            return Ok(file.is_regular().then(|| file.hash.clone()));
        }
        Some(Kind::Metric(MetricRecord { name, .. }) | Kind::RemovedTag(name)) => (name, ""),
        Some(Kind::RemovedFile(FileRecord {
            output,
            file: Some(file),
            ..
        })) if file.path.contains('\0') || output.contains('\0') => {
            return Err(Error::invalid("a path cannot hold a NUL character"));
        }
        Some(
            Kind::Parameter(label)
            | Kind::Tag(label)
            | Kind::Warning(label)
            | Kind::Observation(label),
        ) => (&label.key, label.value.as_str()),
        _ => return Ok(None),
    };
    if key.len() > MAX_KEY_BYTES || value.len() > MAX_VALUE_BYTES {
        return Err(Error::invalid(format!(
            "a name has at most {MAX_KEY_BYTES} bytes, and a value {MAX_VALUE_BYTES}"
        )));
    }
    Ok(None)
}

/// An agent repeats a call that fails with FAILED_PRECONDITION, and shows no hint.
pub(crate) fn final_refusal(error: Error) -> Error {
    if error.is_transient() {
        error
    } else {
        Error::invalid(error.message_and_hint())
    }
}
