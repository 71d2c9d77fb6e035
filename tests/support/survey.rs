//! Everything that one token can get out of a scheduler, knowing every name and every hash.

use std::collections::HashSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use prost_reflect::{DescriptorPool, FieldDescriptor, Kind, MessageDescriptor};
use runyard_proto::DESCRIPTORS;
use serde_json::{Value, json};

use super::{TestHome, children};

/// The method whose stream has no end, and carries no data.
const ENDLESS: &str = "Watch";
const MLFLOW_ROUTES: [&str; 12] = [
    "GET mlflow/runs/get?run_id=NAME",
    "GET mlflow/artifacts/list?run_id=NAME",
    "GET mlflow/metrics/get-history?run_id=NAME&metric_key=loss",
    "GET mlflow/experiments/get-by-name?experiment_name=NAME",
    "GET mlflow/registered-models/get?name=NAME",
    "GET mlflow/model-versions/get?name=NAME&version=1",
    "GET mlflow/model-versions/search",
    "GET mlflow/registered-models/search",
    "GET mlflow-artifacts/artifacts/0/NAME/artifacts/outputs/file",
    "POST mlflow/experiments/search?max_results=100",
    "POST mlflow/runs/search",
    "POST mlflow/logged-models/search",
];

/// What a request's fields are filled with.
#[derive(Clone, Copy)]
struct Guess<'a> {
    workspace: &'a str,
    name: &'a str,
    hash: &'a str,
    /// The value of every enum.
    number: i32,
}

impl Guess<'_> {
    fn message(self, message: &MessageDescriptor, depth: usize) -> Value {
        // A request can set only one field of a `oneof`.
        let is_chosen = |field: &FieldDescriptor| match field.containing_oneof() {
            Some(oneof) if field.name() != "manifest" => {
                message.name() != "Content" && oneof.fields().next().as_ref() == Some(field)
            }
            _ => true,
        };

        let mut filled = serde_json::Map::new();
        for field in message.fields() {
            if field.is_map() || !is_chosen(&field) {
                continue;
            }
            if let Some(value) = self.value(&field, depth) {
                let value = if field.is_list() {
                    json!([value])
                } else {
                    value
                };
                filled.insert(field.name().to_owned(), value);
            }
        }
        Value::Object(filled)
    }

    fn value(self, field: &FieldDescriptor, depth: usize) -> Option<Value> {
        Some(match (field.kind(), field.name()) {
            (Kind::Message(inner), _) if depth < 4 => self.message(&inner, depth + 1),
            (Kind::String, "workspace") => self.workspace.into(),
            (Kind::String, "hash" | "hashes" | "manifest") => self.hash.into(),
            (Kind::String, "name" | "run" | "runs" | "endpoint" | "instance" | "compute") => {
                self.name.into()
            }
            (Kind::Enum(_), _) => self.number.into(),
            _ => return None,
        })
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Request {
    method: &'static str,
    path: String,
    body: String,
}

impl Request {
    fn new(method: &'static str, path: impl Into<String>, body: impl Into<String>) -> Self {
        Self {
            method,
            path: path.into(),
            body: body.into(),
        }
    }
}

/// Each name with each enum value, and then each hash.
fn guesses<'a>(workspace: &'a str, names: &[&'a str], hashes: &'a [String]) -> Vec<Guess<'a>> {
    let first = Guess {
        workspace,
        name: names[0],
        hash: &hashes[0],
        number: 0,
    };
    let mut guesses = Vec::new();
    for name in names {
        guesses.extend((0..4).map(|number| Guess {
            name,
            number,
            ..first
        }));
    }
    guesses.extend(hashes.iter().map(|hash| Guess { hash, ..first }));
    guesses
}

fn rpc_requests(names: &[&str], hashes: &[String]) -> Vec<Request> {
    let mut requests = Vec::new();
    for service in DescriptorPool::decode(DESCRIPTORS).unwrap().services() {
        for method in service.methods() {
            if method.is_client_streaming() || method.name() == ENDLESS {
                continue;
            }
            let path = format!("/ui/call/{}/{}", service.name(), method.name());
            for workspace in ["vision", "speech"] {
                for guess in guesses(workspace, names, hashes) {
                    let body = guess.message(&method.input(), 0);
                    requests.push(Request::new("POST", &path, body.to_string()));
                }
                requests.push(Request::new("POST", &path, "{}"));
            }
        }
    }
    requests
}

fn http_requests(token: &str, names: &[&str], hashes: &[String]) -> Vec<Request> {
    let mut requests = Vec::new();
    for name in names {
        for route in MLFLOW_ROUTES {
            let (method, route) = route.split_once(' ').unwrap();
            let route = route.replace("NAME", name);
            for prefix in ["", "/workspaces/vision", "/workspaces/speech"] {
                let path = format!("{prefix}/api/2.0/{route}");
                requests.push(Request::new(method, path, ""));
            }
        }
        let path = format!("/endpoints/vision/{name}/score");
        requests.push(Request::new("POST", path, "{}"));
    }

    for path in ["/metrics", "/readyz", "/join.sh", "/"] {
        requests.push(Request::new("GET", path, ""));
    }
    for hash in hashes {
        let download = json!({"hashes": [hash]});
        let form = format!("token={token}&call=Blobs/DownloadBlobs&request={download}");
        requests.push(Request::new("POST", "/ui/download", form));
    }
    requests
}

fn decoded(value: &Value) -> String {
    match value {
        Value::String(text) => {
            String::from_utf8_lossy(&BASE64_STANDARD.decode(text).unwrap_or_default()).into()
        }
        Value::Array(items) => items.iter().map(decoded).collect(),
        Value::Object(fields) => fields.values().map(decoded).collect(),
        _ => String::new(),
    }
}

impl TestHome {
    pub fn blob_hashes(&self) -> Vec<String> {
        let blobs = children(self.path("home/blobs"))
            .filter(|path| path.is_dir())
            .flat_map(children);
        let names = blobs.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned());
        names
            .filter(|name| runyard_proto::blob::is_hash(name))
            .collect()
    }

    /// Every answer to every call, and to every HTTP route that reads. No run of `names` may be live, since following
    /// it would not end. The token's own workspace may be changed by this.
    pub fn survey(&self, token: &str, names: &[&str]) -> String {
        let hashes = self.blob_hashes();
        let mut requests = rpc_requests(names, &hashes);
        requests.extend(http_requests(token, names, &hashes));

        let mut seen = HashSet::new();
        requests.retain(|request| seen.insert(request.clone()));
        self.answers_to(token, requests)
    }

    fn answers_to(&self, token: &str, requests: Vec<Request>) -> String {
        runyard_client::tls::install_provider();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let address = self.read("home/listen");
        let mut answers = String::new();
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            for Request { method, path, body } in requests {
                let request =
                    client.request(method.parse().unwrap(), format!("http://{address}{path}"));
                let request = request.bearer_auth(token).body(body);
                let answer = async { request.send().await?.bytes().await }.await;
                // A download that is refused breaks off.
                assert!(
                    answer.is_ok() || path == "/ui/download",
                    "{path}: {answer:?}"
                );

                let answer = String::from_utf8_lossy(&answer.unwrap_or_default()).into_owned();
                let values = answer
                    .lines()
                    .filter_map(|line| serde_json::from_str(line).ok());
                let bytes: String = values.map(|value| decoded(&value)).collect();
                answers += &format!("{path} {answer} {bytes}\n");
            }
        });
        answers
    }
}
