//! The pod controller.

use std::collections::BTreeMap;

use axum::{
    Json, Router,
    extract::{Path as UrlPath, Query, State},
    http::StatusCode,
    routing::get,
};
use parking_lot::Mutex;
use runyard_proto::{AttemptId, Image, KubernetesSpec, Record, RunStatus, UsedEnvironment, record};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::*;
use crate::{
    auth::Caller,
    clock::now,
    controllers::pods::PodController,
    providers::{CreateNodeRequest, Provider},
    server::wiring::controllers::pod_controller,
};

const JOB: &str = "name: train\ncommand: 'true'\nenvironment: {image: 'trainer:1'}\ncompute: pods";

/// The state of a fake API server, which has only the pods of one namespace.
#[derive(Default)]
struct ApiServer {
    pods: BTreeMap<String, Value>,
    /// How often it has been asked to create a pod.
    creations: usize,
    /// Why it forbids new pods, if it does.
    refusal: Option<&'static str>,
}

type SharedServer = Arc<Mutex<ApiServer>>;
type Response = (StatusCode, Json<Value>);

fn failure(code: StatusCode, message: String) -> Response {
    let status = json!({"status": "Failure", "code": code.as_u16(), "message": message});
    (code, Json(status))
}

fn pod_or_not_found(pod: Option<Value>) -> Response {
    match pod {
        Some(pod) => (StatusCode::OK, Json(pod)),
        None => failure(StatusCode::NOT_FOUND, "no such pod".into()),
    }
}

async fn create_pod(State(server): State<SharedServer>, Json(pod): Json<Value>) -> Response {
    let mut server = server.lock();
    server.creations += 1;
    let name = pod["metadata"]["name"].as_str().unwrap();
    if let Some(why) = server.refusal {
        let message = format!(r#"pods "{name}" is forbidden: {why}"#);
        return failure(StatusCode::FORBIDDEN, message);
    }
    server.pods.insert(name.into(), pod.clone());
    (StatusCode::CREATED, Json(pod))
}

async fn get_pod(State(server): State<SharedServer>, UrlPath(name): UrlPath<String>) -> Response {
    pod_or_not_found(server.lock().pods.get(&name).cloned())
}

async fn delete_pod(
    State(server): State<SharedServer>,
    UrlPath(name): UrlPath<String>,
) -> Response {
    pod_or_not_found(server.lock().pods.remove(&name))
}

/// The watch that follows a listing never reports anything.
async fn list_pods(
    State(server): State<SharedServer>,
    Query(query): Query<BTreeMap<String, String>>,
) -> Json<Value> {
    if query.contains_key("watch") {
        return std::future::pending().await;
    }
    let pods: Vec<_> = server.lock().pods.values().cloned().collect();
    Json(json!({"metadata": {"resourceVersion": "1"}, "items": pods}))
}

/// Serves on loopback until the test ends, and writes a kubeconfig that names the server.
async fn serve(server: SharedServer, kubeconfig: &Path) {
    let router = Router::new()
        .route(
            "/api/v1/namespaces/ml/pods",
            get(list_pods).post(create_pod),
        )
        .route(
            "/api/v1/namespaces/ml/pods/{name}",
            get(get_pod).delete(delete_pod),
        )
        .with_state(server);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());

    let config = json!({
        "clusters": [{"name": "fake", "cluster": {"server": url}}],
        "contexts": [{"name": "fake", "context": {"cluster": "fake"}}],
    });
    std::fs::write(kubeconfig, config.to_string()).unwrap();
}

/// A compute in the fake server's namespace, and a run for which the planner wants nodes.
struct Cluster {
    fixture: Fixture,
    server: SharedServer,
    controller: Arc<PodController>,
    compute: ComputeSpec,
    run: RunId,
    nodes: Vec<NodeName>,
}

impl Cluster {
    async fn new() -> Self {
        Self::with_ranks(1).await
    }

    async fn with_ranks(count: u32) -> Self {
        let (fixture, mut events) = Fixture::new().await;
        let Fixture { core, services, .. } = &fixture;
        let server = SharedServer::default();
        let kubeconfig = core.host.home.join("kubeconfig");
        serve(server.clone(), &kubeconfig).await;
        let controller = Arc::new(pod_controller(core, services));

        let settings = KubernetesSpec {
            namespace: "ml".into(),
            kubeconfig: kubeconfig.display().to_string(),
            context: "fake".into(),
            agent_image: "runyard:1".into(),
            gang_timeout_seconds: 300,
            ..KubernetesSpec::default()
        };
        let compute = ComputeSpec {
            name: "pods".into(),
            r#type: ComputeType::Kubernetes.into(),
            max_instances: count,
            kubernetes: Some(settings),
            ..ComputeSpec::default()
        };
        let compute = services.computes.put(compute).await.unwrap();
        let job = format!("{JOB}\nresources: {{instance_count: {count}}}");
        let run = fixture.submit(&job).await.unwrap();
        let mut nodes = Vec::new();
        for _ in 0..count {
            let Ok(Effect::CreateNode { node, .. }) = events.effects.try_recv() else {
                panic!("the planner has not asked for a node");
            };
            nodes.push(node);
        }
        Self {
            fixture,
            server,
            controller,
            compute,
            run,
            nodes,
        }
    }

    async fn create(&self) {
        for node in &self.nodes {
            let request = CreateNodeRequest {
                node: node.clone(),
                compute: self.compute.clone(),
                secret: new_secret(),
            };
            let created = tokio::time::timeout(WAIT_TIMEOUT, self.controller.create(request)).await;
            created.expect("gave up waiting for `create`").unwrap();
        }
    }

    fn pods(&self) -> Vec<Value> {
        self.server.lock().pods.values().cloned().collect()
    }
}

#[tokio::test]
async fn a_pod_is_created_once_and_deleted_once_however_often_that_is_asked() {
    let cluster = Cluster::new().await;
    cluster.create().await;
    cluster.create().await;
    assert_eq!(cluster.server.lock().creations, 1);
    let pod = &cluster.pods()[0];
    let node = &cluster.nodes[0];
    assert_eq!(
        pod["metadata"]["annotations"]["runyard/node"],
        node.as_str()
    );
    assert_eq!(pod["spec"]["containers"][0]["image"], "trainer:1");

    cluster.controller.delete(node).await.unwrap();
    assert!(cluster.pods().is_empty());
    cluster.controller.delete(node).await.unwrap();
}

#[tokio::test]
async fn a_full_quota_holds_the_run_with_its_reason_until_there_is_room() {
    let cluster = Cluster::new().await;
    cluster.server.lock().refusal = Some("exceeded quota: gpus");

    let make_room_once_held = async {
        let run = cluster.run;
        let explain = move |planner: &Planner| {
            let run = planner.run(run).unwrap();
            (
                planner.explain(now(), run),
                planner.explain_fully(now(), run).remedies,
            )
        };
        let remedies = wait_for("the run to be held", async || {
            let (reason, remedies) = cluster.fixture.read(explain).await;
            let is_held = reason == "Kubernetes has not taken its pod yet: exceeded quota: gpus.";
            is_held.then_some(remedies)
        })
        .await;
        // Only a lack of quota or of room has this remedy.
        assert!(remedies[0].starts_with("With less in `resources`"));
        assert!(cluster.pods().is_empty());

        cluster.server.lock().refusal = None;
        cluster.fixture.core.clusters.pod_has_gone.notify_waiters();
    };
    tokio::join!(cluster.create(), make_room_once_held);
    assert_eq!(cluster.pods().len(), 1);
}

#[tokio::test]
async fn a_refused_pod_fails_its_run() {
    let cluster = Cluster::new().await;
    cluster.server.lock().refusal = Some("maximum cpu usage per Pod is 1");
    cluster.create().await;

    let end = wait_for("the run to end", async || {
        cluster.fixture.find_run("train").await?.state.end
    })
    .await;
    assert_eq!(end.status, RunStatus::Failed);
    assert_eq!(
        end.reason,
        "Kubernetes refuses its pod: maximum cpu usage per Pod is 1."
    );
    assert_eq!(cluster.server.lock().creations, 1);
}

#[tokio::test]
async fn the_watch_deletes_a_pod_that_is_no_node_unless_it_has_another_owner() {
    let cluster = Cluster::new().await;
    cluster.create().await;
    let own = cluster.pods().remove(0);
    let add_copy = |name: &str, owner: &Value| {
        let mut pod = own.clone();
        pod["metadata"]["name"] = name.into();
        pod["metadata"]["labels"]["runyard/owner"] = owner.clone();
        cluster.server.lock().pods.insert(name.into(), pod);
    };
    // Pods are listed by name, so the stray pod is the last to be judged.
    add_copy("foreign", &"another".into());
    add_copy("stray", &own["metadata"]["labels"]["runyard/owner"]);

    cluster.controller.clone().start();
    wait_for("the stray pod to go", async || {
        (!cluster.server.lock().pods.contains_key("stray")).then_some(())
    })
    .await;
    assert_eq!(cluster.pods().len(), 2);
}

#[tokio::test]
async fn an_image_is_identified_from_the_pod_of_the_rank_that_reports_it() {
    const DIGEST: &str = "registry.example/trainer@sha256:12ab";
    let cluster = Cluster::with_ranks(2).await;
    let Cluster { fixture, run, .. } = &cluster;
    cluster.create().await;
    for node in &cluster.nodes {
        fixture.connect(node).await;
    }
    let node = wait_for("the run to be placed", async || {
        let state = fixture.find_run("train").await?.state;
        Some(state.live_attempt()?.ranks[1].node.clone())
    })
    .await;

    // Only the second rank's container has started.
    for pod in cluster.server.lock().pods.values_mut() {
        if pod["metadata"]["annotations"]["runyard/node"] == node.as_str() {
            let name = &pod["spec"]["containers"][0]["name"];
            pod["status"] = json!({"containerStatuses": [{"name": name, "imageID": DIGEST}]});
        }
    }
    let image = Image {
        name: "trainer:1".into(),
        ..Image::default()
    };
    let used = UsedEnvironment {
        image: Some(image),
        ..UsedEnvironment::default()
    };
    let record = Record {
        sequence: 1,
        record: Some(record::Record::Used(used)),
    };
    let attempt = AttemptId {
        rank: 1,
        ..AttemptId::new(run.0, 1)
    };
    let records = &fixture.services.records;
    let caller = Caller::Node(node);
    records.add(&caller, attempt, vec![record]).await.unwrap();

    let view = fixture.services.run_views.view_by_id(*run).await.unwrap();
    assert_eq!(view.used.unwrap().image.unwrap().digest, DIGEST);
}
