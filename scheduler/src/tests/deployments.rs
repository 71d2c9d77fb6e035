//! The deployment controller.

use runyard_proto::{Deployment, Endpoint, OnlineSettings, RunStatus, deployment};
use runyard_store::{DeploymentRecord, EndpointRecord, Revision};

use super::*;
use crate::{controllers::deployments, server::wiring::controllers::deployment_deps};

const ENDPOINT: &str = "scorer";
const DEPLOYMENT: &str = "blue";
const SERVER: &str = "command: serve\nenvironment: host\ncompute: pool";

/// A deployment that has yet to prove its first revision.
fn rolling_out(replicas: u32, job_file: &str) -> DeploymentRecord {
    let settings = OnlineSettings {
        min_instances: replicas,
        max_instances: replicas,
        ..OnlineSettings::default()
    };
    let deployment = Deployment {
        owner: USER.into(),
        kind: Some(deployment::Kind::Online(settings)),
        ..Deployment::default()
    };
    let wanted = Revision {
        number: 1,
        deployment,
        job: job(job_file),
    };
    DeploymentRecord {
        wanted,
        ..DeploymentRecord::default()
    }
}

/// Stores the deployment, and starts the controller on it as a new term does.
async fn start_controller(fixture: &Fixture, events: Events, deployment: DeploymentRecord) {
    let Fixture { core, services, .. } = fixture;
    let record = EndpointRecord {
        endpoint: Endpoint {
            name: ENDPOINT.into(),
            ..Endpoint::default()
        },
        deployments: [(DEPLOYMENT.into(), deployment)].into(),
        ..EndpointRecord::default()
    };
    core.store
        .put_endpoint(DEFAULT_WORKSPACE, &record)
        .await
        .unwrap();
    services.endpoints.load().await.unwrap();

    let deps = deployment_deps(core, services);
    core.term
        .spawn(deployments::run(deps.into(), events.added.deployments));
}

async fn stored(fixture: &Fixture) -> Option<DeploymentRecord> {
    let (_, mut endpoint) = fixture.core.store.endpoints().await.unwrap().remove(0);
    endpoint.deployments.remove(DEPLOYMENT)
}

/// Waits until the record names so many replicas, and each has its run.
async fn replica_runs(fixture: &Fixture, count: usize) -> Vec<Run> {
    wait_for("the replicas' runs", async || {
        let mut runs = Vec::new();
        for name in stored(fixture).await?.replicas.keys() {
            runs.push(fixture.find_run(name).await?.state);
        }
        (runs.len() == count).then_some(runs)
    })
    .await
}

async fn wait_until_given_up(fixture: &Fixture) -> DeploymentRecord {
    wait_for("a rollout to fail, and its replicas to end", async || {
        let record = stored(fixture).await?;
        (!record.failure.is_empty() && record.replicas.is_empty()).then_some(record)
    })
    .await
}

async fn status_of(fixture: &Fixture, run: RunId) -> RunStatus {
    fixture.core.store.run(run).await.unwrap().state.status()
}

#[tokio::test]
async fn a_replica_that_fails_before_it_is_ready_fails_the_rollout_and_ends_the_others() {
    let (fixture, events) = Fixture::new().await;
    start_controller(&fixture, events, rolling_out(2, SERVER)).await;
    let mut runs = replica_runs(&fixture, 2).await;
    runs.sort_by_key(|run| run.id);

    // The node has room for the older run only.
    fixture.add_node("first").await;
    let rejected = Outcome::new(OutcomeKind::UserFailure, "Its model is missing.");
    fixture
        .report(runs[0].id, Phase::Done, Some(rejected))
        .await;
    let other = runs[1].id;
    wait_for("the other replica to be told to stop", async || {
        (status_of(&fixture, other).await == RunStatus::CancelRequested).then_some(())
    })
    .await;
    fixture.finish(other, OutcomeKind::Stopped).await;

    let record = wait_until_given_up(&fixture).await;
    assert!(
        record.failure.contains("Its model is missing."),
        "{}",
        record.failure
    );
    assert_eq!(record.last_replica, runs[0].name.as_str());
}

#[tokio::test]
async fn a_replica_that_is_refused_fails_the_rollout() {
    let (fixture, events) = Fixture::new().await;
    let deployment = rolling_out(1, &SERVER.replace("pool", "gone"));
    start_controller(&fixture, events, deployment).await;

    let record = wait_until_given_up(&fixture).await;
    assert!(
        record.failure.starts_with("It could not be submitted: "),
        "{}",
        record.failure
    );
    assert_eq!(record.last_replica, "");
}

#[tokio::test]
async fn a_replica_of_a_proven_revision_is_replaced_when_it_fails() {
    let (fixture, events) = Fixture::new().await;
    fixture.add_node("first").await;
    let deployment = DeploymentRecord {
        is_proven: true,
        ..rolling_out(1, SERVER)
    };
    start_controller(&fixture, events, deployment).await;
    let failed = replica_runs(&fixture, 1).await[0].id;

    fixture.finish(failed, OutcomeKind::UserFailure).await;
    wait_for("a replacement", async || {
        (replica_runs(&fixture, 1).await[0].id != failed).then_some(())
    })
    .await;
    assert_eq!(stored(&fixture).await.unwrap().failure, "");
}

#[tokio::test]
async fn replicas_from_an_earlier_term_are_adopted_and_end_with_their_deployment() {
    let (fixture, events) = Fixture::new().await;
    let submitted = fixture
        .submit(&format!("name: submitted\n{SERVER}"))
        .await
        .unwrap();
    let deployment = DeploymentRecord {
        replicas: [("submitted".into(), 1), ("unsubmitted".into(), 1)].into(),
        ..rolling_out(2, SERVER)
    };
    start_controller(&fixture, events, deployment).await;
    let runs = replica_runs(&fixture, 2).await;
    assert_eq!(runs[0].id, submitted);
    assert_eq!(runs[1].name.as_str(), "unsubmitted");

    let endpoints = &fixture.services.endpoints;
    let handle = endpoints.find(DEFAULT_WORKSPACE, ENDPOINT).unwrap();
    let delete = |endpoint: &mut EndpointRecord| {
        endpoint
            .deployments
            .get_mut(DEPLOYMENT)
            .unwrap()
            .is_deleting = true;
        Ok(())
    };
    endpoints.change(&handle, delete).await.unwrap();
    wait_for("the deployment to go", async || {
        stored(&fixture).await.is_none().then_some(())
    })
    .await;
    for run in runs {
        assert_eq!(status_of(&fixture, run.id).await, RunStatus::Canceled);
    }
    assert_eq!(fixture.read(|planner| planner.live_runs().count()).await, 0);
}
