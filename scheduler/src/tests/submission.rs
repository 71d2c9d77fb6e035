use runyard_proto::{Keeper, RunStatus, SubmitRunRequest};

use super::*;
use crate::error::ErrorKind;

const JOB: &str = "name: train\ncommand: 'true'\nenvironment: host\ncompute: pool";

fn request(owner: &str, job: JobSpec, idempotency_key: &str) -> RunRequest {
    let request = SubmitRunRequest {
        job: Some(job),
        idempotency_key: idempotency_key.into(),
        ..SubmitRunRequest::default()
    };
    RunRequest::from_client(owner, request).unwrap()
}

#[tokio::test]
async fn a_job_is_stored_before_the_answer_and_runs_once_there_is_a_node() {
    let (fixture, mut events) = Fixture::new().await;
    let id = fixture.submit(JOB).await.unwrap();
    let stored = fixture.find_run("train").await.unwrap();
    assert_eq!(stored.owner, USER);
    assert_eq!(stored.state.status(), RunStatus::Queued);
    assert_eq!(events.runs.try_recv().unwrap().id, id);

    fixture.add_node("first").await;
    fixture.finish(id, OutcomeKind::Succeeded).await;
    let stored = fixture.find_run("train").await.unwrap();
    assert_eq!(stored.state.status(), RunStatus::Completed);
}

#[tokio::test]
async fn a_repeated_request_gets_the_first_run_and_another_with_its_name_is_refused() {
    let (fixture, _) = Fixture::new().await;
    let submissions = &fixture.services.submissions;
    let submit = |key| submissions.submit(request(USER, job(JOB), key), None);

    let first = submit("key").await.unwrap();
    let repeated = submit("key").await.unwrap();
    assert!(first.is_new);
    assert!(!repeated.is_new);
    assert_eq!(repeated.id, first.id);

    let error = submit("another key").await.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::AlreadyExists);
    assert!(!error.is_transient());
}

#[tokio::test]
async fn a_refused_job_says_what_was_meant_and_leaves_nothing() {
    let (fixture, _) = Fixture::new().await;
    let error = fixture
        .submit(&JOB.replace("pool", "pooll"))
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert!(error.hint().unwrap().starts_with("did you mean pool?"));

    let with_secret = format!("{JOB}\nenvironment_variables: {{A: '${{{{secrets.ABSENT}}}}'}}");
    let error = fixture.submit(&with_secret).await.unwrap_err();
    assert_eq!(error.message(), "there is no secret named ABSENT");
    assert!(fixture.find_run("train").await.is_none());
}

#[tokio::test]
async fn only_a_member_may_submit() {
    let (fixture, _) = Fixture::new().await;
    let submissions = &fixture.services.submissions;
    let submitted = submissions.submit(request("stranger", job(JOB), ""), None);
    assert_eq!(
        submitted.await.err().unwrap().kind(),
        ErrorKind::PermissionDenied
    );
}

#[tokio::test]
async fn a_client_cannot_set_what_only_the_scheduler_may() {
    let (fixture, _) = Fixture::new().await;
    let mut job = job(JOB);
    job.properties
        .insert("runyard.schedule".into(), "nightly".into());
    let command = job.command_mut().unwrap();
    command.keeper = Some(Keeper {
        endpoint: "theirs".into(),
        ..Keeper::default()
    });
    command.only_observes = true;

    let submissions = &fixture.services.submissions;
    submissions
        .submit(request(USER, job, ""), None)
        .await
        .unwrap();
    let stored = fixture.find_run("train").await.unwrap();
    let command = stored.job.command().unwrap();
    assert_eq!(command.keeper, None);
    assert!(!command.only_observes);
    assert!(stored.job.properties.is_empty());
}

#[tokio::test]
async fn a_job_on_a_cluster_makes_the_planner_ask_for_a_node() {
    let (fixture, mut events) = Fixture::new().await;
    fixture.submit(&JOB.replace("pool", "local")).await.unwrap();
    let effect = events.effects.try_recv().unwrap();
    assert!(matches!(effect, Effect::CreateNode { provider, .. } if provider == "local"));
}

#[tokio::test]
async fn warnings_count_towards_a_jobs_size_even_if_empty() {
    let (fixture, _) = Fixture::new().await;
    let mut request = request(USER, job(JOB), "");
    request.warnings = vec![String::new(); 1 << 20];
    let submitted = fixture.services.submissions.submit(request, None).await;
    assert_eq!(
        submitted.err().unwrap().message(),
        "the job is larger than 1 MiB"
    );
}
