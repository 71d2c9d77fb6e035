//! The node controller.

use anyhow::anyhow;
use async_trait::async_trait;
use runyard_store::TokenOwner;
use tokio::sync::oneshot;

use super::*;
use crate::{
    auth::hash_token,
    clock::now,
    controllers::nodes::{Driver, NodeController},
    providers::{CreateNodeRequest, Inventory, Provider, Providers},
};

/// It only makes the provider's name known. The fake takes the place of the programs.
const CONFIG: &str = "[providers.cloud]\ntype = 'command'\ncreate = '-'\nlist = '-'\ndelete = '-'";
const JOB: &str = "command: 'true'\nenvironment: host\ncompute: cluster";

type Reply<T> = oneshot::Sender<anyhow::Result<T>>;

enum Call {
    Create(Box<CreateNodeRequest>, Reply<()>),
    Delete(NodeName, Reply<()>),
    List(Reply<Vec<NodeName>>),
}

/// Passes each call on to the test, and waits for the test's reply.
struct FakeProvider(mpsc::UnboundedSender<Call>);

impl FakeProvider {
    async fn ask<T>(&self, call: impl FnOnce(Reply<T>) -> Call) -> anyhow::Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(call(reply));
        answer.await?
    }
}

#[async_trait]
impl Provider for FakeProvider {
    async fn create(&self, request: CreateNodeRequest) -> anyhow::Result<()> {
        self.ask(|reply| Call::Create(request.into(), reply)).await
    }

    async fn delete(&self, node: &NodeName) -> anyhow::Result<()> {
        self.ask(|reply| Call::Delete(node.clone(), reply)).await
    }

    fn inventory(&self) -> Option<&dyn Inventory> {
        Some(self)
    }
}

#[async_trait]
impl Inventory for FakeProvider {
    async fn list(&self) -> anyhow::Result<Vec<NodeName>> {
        self.ask(Call::List).await
    }

    fn list_interval(&self) -> Duration {
        Duration::from_millis(1)
    }

    fn overdue(&self) -> Vec<NodeName> {
        Vec::new()
    }
}

/// A compute of at most one node, from the fake provider, and a run that waits for that node.
struct Cluster {
    fixture: Fixture,
    controller: Arc<NodeController>,
    calls: mpsc::UnboundedReceiver<Call>,
    run: RunId,
}

impl Cluster {
    async fn new() -> Self {
        let (fixture, Events { mut effects, .. }) = Fixture::with_config(CONFIG).await;
        let core = &fixture.core;
        let (call_sender, calls) = mpsc::unbounded_channel();
        let mut providers = Providers::default();
        providers.insert("cloud", Arc::new(FakeProvider(call_sender)));
        let controller = Arc::new(NodeController {
            installation: core.installation.clone(),
            term: core.term.clone(),
            store: core.store.clone(),
            planner: core.planner.clone(),
            agents: core.agents.clone(),
            compute_cache: core.compute_cache.clone(),
            providers: providers.into(),
        });
        let mut driver = Driver::new(controller.clone());
        core.term.spawn(async move {
            while let Some(effect) = effects.recv().await {
                driver.carry_out(effect);
            }
        });

        let compute = ComputeSpec {
            name: "cluster".into(),
            provider: "cloud".into(),
            max_instances: 1,
            allow_host_environment: true,
            ..ComputeSpec::default()
        };
        fixture.services.computes.put(compute).await.unwrap();
        let run = fixture.submit(JOB).await.unwrap();
        Self {
            fixture,
            controller,
            calls,
            run,
        }
    }

    async fn next_call(&mut self) -> Call {
        wait_for("a call to the provider", async || {
            self.calls.try_recv().ok()
        })
        .await
    }

    async fn answer_create(&mut self, answer: anyhow::Result<()>) -> CreateNodeRequest {
        let Call::Create(request, reply) = self.next_call().await else {
            panic!("the next call is not `create`");
        };
        reply.send(answer).unwrap();
        *request
    }

    async fn expect_delete(&mut self, expected: &NodeName) -> Reply<()> {
        let Call::Delete(node, reply) = self.next_call().await else {
            panic!("the next call is not `delete`");
        };
        assert_eq!(node, *expected);
        reply
    }

    async fn expect_list(&mut self) -> Reply<Vec<NodeName>> {
        let Call::List(reply) = self.next_call().await else {
            panic!("the next call is not `list`");
        };
        reply
    }

    async fn has_node(&self, node: &NodeName) -> bool {
        let node = node.clone();
        let has_node = move |planner: &Planner| planner.node(&node).is_some();
        self.fixture.read(has_node).await
    }
}

#[tokio::test]
async fn the_node_that_the_planner_asks_for_is_created_with_a_credential_of_its_own() {
    let mut cluster = Cluster::new().await;
    let request = cluster.answer_create(Ok(())).await;
    assert_eq!(request.compute.name, "cluster");
    assert!(cluster.has_node(&request.node).await);

    let mut batch = cluster.fixture.core.store.batch();
    let owner = batch
        .find_token(&hash_token(&request.secret))
        .await
        .unwrap();
    assert!(matches!(owner, Some(TokenOwner::Node(node)) if node == request.node));
}

#[tokio::test]
async fn a_failed_create_is_the_reason_why_the_run_waits() {
    let mut cluster = Cluster::new().await;
    let error = anyhow!("out of stock").context("in zone b");
    let node = cluster.answer_create(Err(error)).await.node;
    // The provider may have made a part of the machine.
    let _unanswered = cluster.expect_delete(&node).await;

    let run = cluster.run;
    let explain = move |planner: &Planner| planner.explain(now(), planner.run(run).unwrap());
    let reason = cluster.fixture.read(explain).await;
    assert!(
        reason.contains("A node could not be started: in zone b: out of stock."),
        "{reason}"
    );
}

#[tokio::test]
async fn a_failed_delete_is_tried_again_and_the_node_stays_until_it_succeeds() {
    let mut cluster = Cluster::new().await;
    let node = cluster.answer_create(Err(anyhow!("no boot"))).await.node;
    let first = cluster.expect_delete(&node).await;
    first.send(Err(anyhow!("it is locked"))).unwrap();

    let second = cluster.expect_delete(&node).await;
    assert!(cluster.has_node(&node).await);
    let error = cluster.fixture.core.agents.release_error(&node);
    assert_eq!(error.as_deref(), Some("it is locked"));

    second.send(Ok(())).unwrap();
    wait_for("the node to go", async || {
        (!cluster.has_node(&node).await).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_listed_machine_is_deleted_only_if_it_is_no_node() {
    let mut cluster = Cluster::new().await;
    let node = cluster.answer_create(Ok(())).await.node;
    let leaked = NodeName::from("cluster-99");

    cluster.controller.spawn_reconcilers();
    let listing = cluster.expect_list().await;
    listing.send(Ok(vec![node, leaked.clone()])).unwrap();
    cluster.expect_delete(&leaked).await.send(Ok(())).unwrap();
    // The next round begins with no other deletion.
    cluster.expect_list().await;
}
