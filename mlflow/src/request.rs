//! What a request is for, and its arguments, whether they came in its query or its body.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;

#[derive(Debug, PartialEq)]
pub enum Route {
    /// Such as `runs/get`.
    Api(String),
    /// An artifact's path. It is empty where a folder is listed.
    Artifact(String),
}

impl Route {
    /// `path` is as it was sent, without its query.
    pub fn of(path: &str) -> Result<Self, Error> {
        let path = percent_decode_str(path)
            .decode_utf8()
            .map_err(|_| Error::invalid("the path is not UTF-8"))?;
        // MLflow 1 has its registry under `preview`.
        let api = path
            .strip_prefix("/api/2.0/mlflow/")
            .or(path.strip_prefix("/api/2.0/preview/mlflow/"));
        if let Some(name) = api {
            return Ok(Self::Api(name.into()));
        }
        match runyard_proto::blob::below("/api/2.0/mlflow-artifacts/artifacts", &path) {
            Some(artifact) => Ok(Self::Artifact(artifact.into())),
            None => Err(Error::unserved(&path)),
        }
    }
}

pub struct Arguments(pub Value);

impl Arguments {
    /// The body is taken for JSON, whatever its content type says.
    pub fn new(query: &str, body: &[u8]) -> Result<Self, Error> {
        let mut all: Map<_, _> = match body.trim_ascii() {
            b"" | b"null" => Map::new(),
            body => serde_json::from_slice(body)
                .map_err(|error| Error::invalid(format!("the request is not valid: {error}")))?,
        };
        for (key, value) in url::form_urlencoded::parse(query.as_bytes()) {
            match all.entry(key).or_insert(Value::Null) {
                Value::Array(values) => values.push(value.into()),
                first @ Value::Null => *first = value.into(),
                first => *first = vec![first.take(), value.into()].into(),
            }
        }
        Ok(Self(all.into()))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        T::deserialize(&self.0)
            .map_err(|error| Error::invalid(format!("the request is not valid: {error}")))
    }

    /// Empty if absent.
    pub fn text(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap_or_default()
    }

    pub fn required(&self, key: &str) -> Result<&str, Error> {
        match self.text(key) {
            "" => Err(Error::invalid(format!("the request needs `{key}`"))),
            text => Ok(text),
        }
    }

    /// Old clients send only `run_uuid`.
    pub fn run_id(&self) -> Result<&str, Error> {
        self.required("run_id")
            .or_else(|error| self.required("run_uuid").map_err(|_| error))
    }

    /// Protobuf's JSON may write a number as a string.
    pub fn number(&self, key: &str) -> Option<i64> {
        self.0[key].as_i64().or_else(|| self.text(key).parse().ok())
    }

    /// A query has one value where a body has a list of one.
    pub fn list(&self, key: &str) -> &[Value] {
        match &self.0[key] {
            Value::Array(values) => values,
            Value::Null => &[],
            value => std::slice::from_ref(value),
        }
    }

    pub fn texts(&self, key: &str) -> Vec<&str> {
        self.list(key).iter().filter_map(Value::as_str).collect()
    }

    pub fn labels(&self, key: &str) -> BTreeMap<String, String> {
        crate::labels_of(&self.0[key])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_key_is_a_list_and_a_path_is_decoded() {
        let arguments = Arguments::new("a=1&a=x+y&b=7", r#"{"c": "é"}"#.as_bytes()).unwrap();
        assert_eq!(arguments.texts("a"), ["1", "x y"]);
        assert_eq!(arguments.number("b"), Some(7));
        assert_eq!(arguments.texts("c"), ["é"]);
        assert_eq!(
            Route::of("/api/2.0/mlflow-artifacts/artifacts/a+b/%C3%A9").unwrap(),
            Route::Artifact("a+b/é".into())
        );
        assert_eq!(
            Route::of("/api/3.0/mlflow/traces").unwrap_err().1,
            "ENDPOINT_NOT_FOUND"
        );
    }
}
