//! The calls that log to a run, as records.

use std::collections::BTreeMap;

use runyard_proto::{
    KeyValue, MAX_KEY_BYTES, MAX_VALUE_BYTES, MetricPoint, MetricRecord, record::Record,
    unix_millis,
};
use runyard_text as text;
use serde::{Deserialize, Deserializer, Serialize};

use crate::{Arguments, Error};

/// All of a run's parameters and tags are sent in one message.
const MAX_LABEL_BYTES: usize = 4 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Batch {
    metrics: Vec<Metric>,
    params: Vec<Label>,
    tags: Vec<Label>,
}

#[derive(Deserialize)]
struct Metric {
    key: String,
    #[serde(deserialize_with = "number")]
    value: f64,
    #[serde(default = "unix_millis", deserialize_with = "number")]
    timestamp: i64,
    #[serde(default, deserialize_with = "number")]
    step: i64,
    #[serde(default)]
    model_id: String,
    #[serde(default)]
    dataset_name: String,
    #[serde(default)]
    dataset_digest: String,
}

#[derive(Deserialize, Serialize)]
struct Label {
    key: String,
    #[serde(default)]
    value: String,
}

/// Protobuf's JSON writes 64-bit integers, NaN and the infinities as strings.
fn number<'de, D: Deserializer<'de>, T: std::str::FromStr + Deserialize<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Written<T> {
        Bare(T),
        Quoted(String),
    }
    match Written::deserialize(deserializer)? {
        Written::Bare(number) => Ok(number),
        Written::Quoted(text) => text
            .parse()
            .map_err(|_| serde::de::Error::custom(format!("{text:?} is not a number"))),
    }
}

impl Batch {
    /// `None` if the route is not one that logs.
    pub fn of(route: &str, arguments: &Arguments) -> Result<Option<Self>, Error> {
        Ok(Some(match route {
            "runs/log-batch" => arguments.parse()?,
            "runs/log-metric" => Self {
                metrics: vec![arguments.parse()?],
                ..Self::default()
            },
            "runs/log-parameter" => Self {
                params: vec![arguments.parse()?],
                ..Self::default()
            },
            "runs/set-tag" => Self {
                tags: vec![arguments.parse()?],
                ..Self::default()
            },
            _ => return Ok(None),
        }))
    }

    pub fn of_tags(tags: impl IntoIterator<Item = (String, String)>) -> Self {
        Self {
            tags: tags
                .into_iter()
                .map(|(key, value)| Label { key, value })
                .collect(),
            ..Self::default()
        }
    }

    /// The body of a `runs/log-batch` call for its parameters alone, if it has any.
    pub fn parameters_call(&self, run: &str) -> Option<Vec<u8>> {
        if !self.has_parameters() {
            return None;
        }
        let body = serde_json::json!({"run_id": run, "params": self.params});
        Some(body.to_string().into_bytes())
    }

    pub fn has_parameters(&self) -> bool {
        !self.params.is_empty()
    }

    pub fn has_labels(&self) -> bool {
        !(self.params.is_empty() && self.tags.is_empty())
    }

    /// The run has these `parameters` already, and `label_bytes` of parameters and tags.
    pub fn into_records(
        self,
        parameters: &BTreeMap<String, String>,
        label_bytes: usize,
    ) -> Result<Vec<Record>, Error> {
        self.check_parameters_unchanged(parameters)?;
        self.check_sizes(label_bytes)?;

        let mut records =
            Vec::with_capacity(self.metrics.len() + self.params.len() + self.tags.len());
        records.extend(self.metrics.into_iter().map(Metric::into_record));
        for Label { key, value } in self.params {
            records.push(Record::Parameter(KeyValue { key, value }));
        }
        for Label { key, value } in self.tags {
            records.push(Record::Tag(KeyValue { key, value }));
        }
        Ok(records)
    }

    fn check_parameters_unchanged(
        &self,
        parameters: &BTreeMap<String, String>,
    ) -> Result<(), Error> {
        let mut in_batch = BTreeMap::new();
        for Label { key, value: new } in &self.params {
            let earlier_in_batch = in_batch.insert(key, new);
            if let Some(old) = earlier_in_batch.or(parameters.get(key))
                && old != new
            {
                return Err(Error::invalid(format!(
                    "the parameter {key:?} is already {old:?}, and cannot become {new:?}; use a tag or a metric for what changes"
                )));
            }
        }
        Ok(())
    }

    fn check_sizes(&self, label_bytes: usize) -> Result<(), Error> {
        let labels = || self.params.iter().chain(&self.tags);
        let mut keys = self
            .metrics
            .iter()
            .map(|metric| &metric.key)
            .chain(labels().map(|label| &label.key));
        if let Some(key) = keys.find(|key| key.is_empty() || key.len() > MAX_KEY_BYTES) {
            return Err(Error::invalid(format!(
                "a key needs 1 to {MAX_KEY_BYTES} bytes, and {:?} has {}",
                text::shorten(key, 50),
                key.len()
            )));
        }
        if let Some(label) = labels().find(|label| label.value.len() > MAX_VALUE_BYTES) {
            return Err(Error::invalid(format!(
                "the value of {:?} has more than {MAX_VALUE_BYTES} bytes; log it as an artifact",
                label.key
            )));
        }

        let added: usize = labels()
            .map(|label| label.key.len() + label.value.len())
            .sum();
        if added > 0 && label_bytes + added > MAX_LABEL_BYTES {
            let limit = text::bytes(MAX_LABEL_BYTES as u64);
            return Err(Error::invalid(format!(
                "a run's parameters and tags may total {limit}; log the rest as an artifact"
            )));
        }

        let has_long_names = |metric: &Metric| {
            metric.model_id.len() + metric.dataset_name.len() + metric.dataset_digest.len()
                > MAX_KEY_BYTES
        };
        if self.metrics.iter().any(has_long_names) {
            return Err(Error::invalid(format!(
                "a metric's model and dataset have names of at most {MAX_KEY_BYTES} bytes"
            )));
        }
        Ok(())
    }
}

impl Metric {
    fn into_record(self) -> Record {
        let point = MetricPoint {
            step: self.step,
            value: self.value,
            timestamp: self.timestamp,
        };
        Record::Metric(MetricRecord {
            name: self.key,
            point: Some(point),
            system: false,
            model_id: self.model_id,
            dataset_name: self.dataset_name,
            dataset_digest: self.dataset_digest,
        })
    }
}
