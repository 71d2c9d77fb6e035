//! MLflow's JSON, as its clients send and expect it.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use runyard_proto::{KeyValue, MetricPoint, MetricRecord, record::Record, text, unix_millis};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::{Value, json};

/// MLflow's own limits are 250 and 8000. These only keep a record small.
const MAX_KEY_BYTES: usize = 1000;
const MAX_VALUE_BYTES: usize = 64 << 10;

/// Clients branch on the code.
pub(super) struct Error(pub StatusCode, pub &'static str, pub String);

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, "INVALID_PARAMETER_VALUE", message.into())
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self(StatusCode::NOT_FOUND, "RESOURCE_DOES_NOT_EXIST", message.into())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL_ERROR", format!("the node cannot keep it: {error}"))
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"error_code": self.1, "message": text::shorten(&self.2, 2000)}))).into_response()
    }
}

/// Whatever the content type says.
pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(body).map_err(|error| Error::invalid(format!("the request is not valid: {error}")))
}

/// Old clients send only the second.
#[derive(Deserialize)]
pub(super) struct RunId {
    run_id: Option<String>,
    run_uuid: Option<String>,
}

impl RunId {
    pub fn get(&self) -> &str {
        self.run_id.as_ref().or(self.run_uuid.as_ref()).map_or("", String::as_str)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Batch {
    pub metrics: Vec<Metric>,
    pub params: Vec<Label>,
    pub tags: Vec<Label>,
}

#[derive(Deserialize)]
pub(super) struct Metric {
    key: String,
    #[serde(deserialize_with = "number")]
    value: f64,
    #[serde(default = "unix_millis", deserialize_with = "number")]
    timestamp: i64,
    #[serde(default, deserialize_with = "number")]
    step: i64,
}

#[derive(Deserialize)]
pub(super) struct Label {
    pub key: String,
    #[serde(default)]
    pub value: String,
}

/// Protobuf's JSON writes 64-bit integers, NaN and the infinities as strings.
fn number<'de, D: Deserializer<'de>, T: std::str::FromStr + Deserialize<'de>>(deserializer: D) -> Result<T, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Written<T> {
        Bare(T),
        Quoted(String),
    }
    match Written::deserialize(deserializer)? {
        Written::Bare(number) => Ok(number),
        Written::Quoted(text) => {
            text.parse().map_err(|_| serde::de::Error::custom(format!("{text:?} is not a number")))
        }
    }
}

impl Batch {
    pub fn into_records(self) -> Result<Vec<Record>, Error> {
        let labels = || self.params.iter().chain(&self.tags);
        let mut keys = self.metrics.iter().map(|metric| &metric.key).chain(labels().map(|label| &label.key));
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
        let pair = |Label { key, value }| KeyValue { key, value };
        let metric = |Metric { key, value, timestamp, step }| MetricRecord {
            name: key,
            point: Some(MetricPoint { step, value, timestamp }),
            system: false,
        };
        let metrics = self.metrics.into_iter().map(metric).map(Record::Metric);
        Ok(metrics
            .chain(self.params.into_iter().map(pair).map(Record::Parameter))
            .chain(self.tags.into_iter().map(pair).map(Record::Tag))
            .collect())
    }
}

pub(super) fn labels_json<'a>(labels: impl IntoIterator<Item = (&'a String, &'a String)>) -> Value {
    labels.into_iter().map(|(key, value)| json!({"key": key, "value": value})).collect()
}

pub(super) fn metric_json((key, point): (&String, &MetricPoint)) -> Value {
    let value = text::non_finite(point.value).map_or_else(|| json!(point.value), Value::from);
    json!({"key": key, "value": value, "timestamp": point.timestamp, "step": point.step})
}
