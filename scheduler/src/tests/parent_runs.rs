//! The controllers of parent runs.

use runyard_proto::{LogStream, RunStatus};
use runyard_store::LogKey;
use tokio::sync::Mutex;

use super::*;
use crate::{
    controllers::parent_runs::ParentDeps, server::wiring::controllers::parent_deps, term::Term,
};

const SWEEP: &str = "
type: sweep
name: tune
compute: pool
trial: {command: 'train ${{search_space.rate}}', environment: host}
search_space: {rate: {type: choice, values: [1, 2, 3]}}
sampling_algorithm: grid
objective: {goal: minimize, primary_metric: loss}
limits: {max_total_trials: 3, max_concurrent_trials: 2}
";

/// The planner's commits, which one controller at a time hears of.
type Commits = Arc<Mutex<mpsc::UnboundedReceiver<Run>>>;

/// It has a node for each trial, so that only the sweep's own limit holds a trial back.
async fn fixture_with_nodes() -> (Fixture, Commits) {
    let (fixture, events) = Fixture::new().await;
    for name in ["first", "second", "third"] {
        fixture.add_node(name).await;
    }
    (fixture, Arc::new(events.runs.into()))
}

/// Starts with no memory, as in a new term. Returns the term, whose end stops the controller.
async fn start_controller(fixture: &Fixture, commits: &Commits) -> Term {
    let Fixture { core, services, .. } = fixture;
    let term = Term::new(core.term.shutdown.child_token(), None);
    let deps = Arc::new(ParentDeps {
        term: term.clone(),
        parents: Arc::default(),
        ..parent_deps(core, services)
    });

    let mut commits = commits.clone().lock_owned().await;
    let live: Vec<_> = fixture
        .read(|planner| planner.live_runs().cloned().collect())
        .await;
    for run in &live {
        deps.track(run);
    }
    term.spawn(async move {
        while let Some(run) = commits.recv().await {
            deps.track(&run);
        }
    });
    term
}

async fn trial(fixture: &Fixture, number: u32) -> StoredRun {
    let name = format!("tune_{number}");
    wait_for(&name, async || fixture.find_run(&name).await).await
}

async fn complete_trial(fixture: &Fixture, number: u32) {
    let id = trial(fixture, number).await.state.id;
    fixture.finish(id, OutcomeKind::Succeeded).await;
}

async fn ended_sweep(fixture: &Fixture) -> StoredRun {
    wait_for("the sweep's end", async || {
        fixture
            .find_run("tune")
            .await
            .filter(|sweep| sweep.state.end.is_some())
    })
    .await
}

async fn log_of(fixture: &Fixture, run: RunId) -> String {
    let key = LogKey::new(run, 1, 0, LogStream::User);
    let logs = &fixture.core.logs;
    let length = logs.length(key).await.unwrap();
    let log = logs.read_all(key, 0..length).await.unwrap();
    String::from_utf8_lossy(&log).into()
}

/// The controller writes this line in the round after the one that started the trials.
async fn wait_for_first_trials(fixture: &Fixture, sweep: RunId) {
    wait_for("two trials", async || {
        log_of(fixture, sweep)
            .await
            .contains("Submitted tune_1")
            .then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_sweep_starts_trials_up_to_its_limit_and_concludes_when_they_have_ended() {
    let (fixture, commits) = fixture_with_nodes().await;
    start_controller(&fixture, &commits).await;
    let sweep = fixture.submit(SWEEP).await.unwrap();
    wait_for_first_trials(&fixture, sweep).await;
    assert!(fixture.find_run("tune_2").await.is_none());

    complete_trial(&fixture, 0).await;
    let last = trial(&fixture, 2).await;
    assert_eq!(last.job.command().unwrap().search_space["rate"], "3");
    fixture
        .finish(last.state.id, OutcomeKind::UserFailure)
        .await;
    complete_trial(&fixture, 1).await;

    let end = ended_sweep(&fixture).await.state.end.unwrap();
    assert_eq!(end.status, RunStatus::Completed);
    assert!(
        end.reason.contains("2 completed, 0 stopped, 1 failed"),
        "{}",
        end.reason
    );
}

#[tokio::test]
async fn a_controller_that_is_started_again_doubles_no_child_and_no_line_of_the_log() {
    let (fixture, commits) = fixture_with_nodes().await;
    let term = start_controller(&fixture, &commits).await;
    let id = fixture.submit(SWEEP).await.unwrap();
    wait_for_first_trials(&fixture, id).await;

    term.shutdown.cancel();
    complete_trial(&fixture, 0).await;
    // A new term hears of no commit from before it.
    while commits.lock().await.try_recv().is_ok() {}
    start_controller(&fixture, &commits).await;
    complete_trial(&fixture, 1).await;
    complete_trial(&fixture, 2).await;

    let sweep = ended_sweep(&fixture).await;
    assert_eq!(sweep.state.status(), RunStatus::Completed);
    assert_eq!(fixture.core.store.children(&sweep).await.unwrap().len(), 3);
    let log = log_of(&fixture, id).await;
    assert_eq!(log.matches("Submitted tune_").count(), 3, "{log}");
    assert_eq!(log.matches("Completed tune_").count(), 3, "{log}");
}

#[tokio::test]
async fn a_canceled_sweep_ends_after_its_trials_and_starts_no_more() {
    let (fixture, events) = Fixture::new().await;
    start_controller(&fixture, &Arc::new(events.runs.into())).await;
    let id = fixture.submit(SWEEP).await.unwrap();
    wait_for_first_trials(&fixture, id).await;

    fixture.core.planner.apply(Input::Cancel(id)).await.unwrap();
    let sweep = ended_sweep(&fixture).await;
    assert_eq!(sweep.state.status(), RunStatus::Canceled);
    assert_eq!(trial(&fixture, 1).await.state.status(), RunStatus::Canceled);
    assert!(fixture.find_run("tune_2").await.is_none());
}
