//! Endpoints, and calling them as other programs do.

use serde_json::Value;

use super::{TestHome, services::tool, wait_for};

/// A client of an endpoint, which keeps its connection open.
pub struct Caller {
    runtime: tokio::runtime::Runtime,
    client: reqwest::Client,
    pub url: String,
    pub key: String,
}

pub struct Answer {
    pub status: u16,
    pub deployment: String,
    pub body: String,
}

impl Caller {
    pub fn new(url: String, key: String) -> Self {
        runyard_client::tls::install_provider();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let client = reqwest::Client::builder()
            .no_proxy()
            .timeout(crate::WAIT_TIMEOUT)
            .build()
            .unwrap();
        Self {
            runtime,
            client,
            url,
            key,
        }
    }

    pub fn post(&self, body: &str) -> Answer {
        self.post_to("", body)
    }

    /// With an empty `deployment`, the endpoint chooses.
    pub fn post_to(&self, deployment: &str, body: &str) -> Answer {
        const HEADER: &str = "azureml-model-deployment";
        let mut request = self
            .client
            .post(&self.url)
            .bearer_auth(&self.key)
            .header("content-type", "application/json");
        if !deployment.is_empty() {
            request = request.header(HEADER, deployment);
        }

        self.runtime.block_on(async {
            let answer = request.body(body.to_owned()).send().await.unwrap();
            let deployment = answer
                .headers()
                .get(HEADER)
                .map_or("", |value| value.to_str().unwrap())
                .into();
            Answer {
                status: answer.status().as_u16(),
                deployment,
                body: answer.text().await.unwrap(),
            }
        })
    }
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }
}

impl TestHome {
    /// With `environment: host`, its runs find Azure's inference server, MLflow, JupyterLab and TensorBoard.
    pub fn with_serving_python(self) -> Self {
        let programs = tool("../python-serving/bin").canonicalize().unwrap();
        self.with_variable(
            "PATH",
            format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()),
        )
    }

    pub fn caller(&self, endpoint: &str) -> Caller {
        let ask = |verb: &str, query: &str| {
            self.ok(&format!(
                "online-endpoint {verb} -n {endpoint} --query {query} -o tsv"
            ))
            .trim()
            .to_owned()
        };
        Caller::new(
            ask("show", "scoring_uri"),
            ask("get-credentials", "primaryKey||accessToken"),
        )
    }

    /// Waits for a deployment of the endpoint `web`, and returns the names of its replicas.
    #[track_caller]
    pub fn wait_for_replicas(&self, deployment: &str, count: usize) -> Vec<String> {
        wait_for(&format!("{count} ready replicas"), || {
            let all = self.list(&format!(
                "online-deployment show -e web -n {deployment} --query replicas"
            ));
            let are_ready =
                all.len() == count && all.iter().all(|replica| replica["state"] == "Ready");
            are_ready.then(|| {
                all.iter()
                    .map(|replica| replica["name"].as_str().unwrap().into())
                    .collect()
            })
        })
    }
}
