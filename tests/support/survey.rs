//! Everything that one token can get out of a scheduler, knowing every name and every hash.

use base64::{Engine, prelude::BASE64_STANDARD};
use prost_reflect::{DescriptorPool, FieldDescriptor, Kind, MessageDescriptor};
use runyard_proto::DESCRIPTORS;
use serde_json::{Value, json};

use super::{TestHome, children};

/// Its stream has no end, and carries no data.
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
    /// For every enum.
    number: i32,
}

impl Guess<'_> {
    fn message(self, message: &MessageDescriptor, depth: usize) -> Value {
        let is_first_choice = |field: &FieldDescriptor| {
            let choices = field
                .containing_oneof()
                .filter(|_| field.name() != "manifest");
            choices.is_none_or(|it| {
                message.name() != "Content" && it.fields().next().as_ref() == Some(field)
            })
        };
        let fields = message
            .fields()
            .filter(|field| !field.is_map() && is_first_choice(field));
        let filled = fields.filter_map(|field| {
            let value = self.value(&field, depth)?;
            Some((
                field.name().to_owned(),
                if field.is_list() {
                    json!([value])
                } else {
                    value
                },
            ))
        });
        Value::Object(filled.collect())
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
        let mut requests = Vec::new();
        for service in DescriptorPool::decode(DESCRIPTORS).unwrap().services() {
            for method in service
                .methods()
                .filter(|it| !it.is_client_streaming() && it.name() != ENDLESS)
            {
                let path = format!("/ui/call/{}/{}", service.name(), method.name());
                for workspace in ["vision", "speech"] {
                    let first = Guess {
                        workspace,
                        name: names[0],
                        hash: &hashes[0],
                        number: 0,
                    };
                    let by_name = names.iter().flat_map(|name| {
                        (0..4).map(|number| Guess {
                            name,
                            number,
                            ..first
                        })
                    });
                    let guesses = by_name.chain(hashes.iter().map(|hash| Guess { hash, ..first }));
                    let bodies = guesses
                        .map(|guess| guess.message(&method.input(), 0))
                        .chain([json!({})]);
                    requests.extend(bodies.map(|body| ("POST", path.clone(), body.to_string())));
                }
            }
        }
        for name in names {
            for (method, route) in MLFLOW_ROUTES.map(|route| route.split_once(' ').unwrap()) {
                let route = route.replace("NAME", name);
                let paths = ["", "/workspaces/vision", "/workspaces/speech"]
                    .map(|it| format!("{it}/api/2.0/{route}"));
                requests.extend(paths.map(|path| (method, path, String::new())));
            }
            requests.push((
                "POST",
                format!("/endpoints/vision/{name}/score"),
                "{}".into(),
            ));
        }
        requests.extend(
            ["/metrics", "/readyz", "/join.sh", "/"]
                .map(|path| ("GET", path.into(), String::new())),
        );
        for hash in &hashes {
            let form = format!(
                "token={token}&call=Blobs/DownloadBlobs&request={}",
                json!({"hashes": [hash]})
            );
            requests.push(("POST", "/ui/download".into(), form));
        }
        let mut seen = std::collections::HashSet::new();
        requests.retain(|request| seen.insert(request.clone()));
        self.answers_to(token, requests)
    }

    fn answers_to(&self, token: &str, requests: Vec<(&str, String, String)>) -> String {
        runyard_client::tls::install_provider();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let address = self.read("home/listen");
        let mut answers = String::new();
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            for (method, path, body) in requests {
                let request =
                    client.request(method.parse().unwrap(), format!("http://{address}{path}"));
                let answer = async {
                    request
                        .bearer_auth(token)
                        .body(body)
                        .send()
                        .await?
                        .bytes()
                        .await
                }
                .await;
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
