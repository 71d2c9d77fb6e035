//! The garbage collector.

use runyard_proto::{AttemptId, File, FileRecord, Record, record};
use runyard_store::outside_sequence;

use super::*;
use crate::server::wiring::controllers::collector;

const JOB: &str = "command: 'true'\nenvironment: host\ncompute: pool";

fn start_collector(fixture: &Fixture) {
    let core = &fixture.core;
    core.term.spawn(Arc::new(collector(core)).run());
}

async fn completed_run(fixture: &Fixture) -> RunId {
    let run = fixture.submit(JOB).await.unwrap();
    fixture.finish(run, OutcomeKind::Succeeded).await;
    run
}

/// Returns the hash of the artifact's blob. The text is the artifact's name too.
async fn add_artifact(fixture: &Fixture, run: RunId, text: &'static str) -> String {
    let Core { blobs, store, .. } = &fixture.core;
    let (hash, _pin) = blobs
        .put(text.into(), Some(DEFAULT_WORKSPACE))
        .await
        .unwrap();
    let file = File {
        path: text.into(),
        size: text.len() as u64,
        hash: hash.clone(),
        ..File::default()
    };
    let record = Record {
        sequence: outside_sequence(1),
        record: Some(record::Record::File(FileRecord {
            file: Some(file),
            ..FileRecord::default()
        })),
    };
    store
        .add_records(AttemptId::new(run.0, 1), &[record])
        .await
        .unwrap();
    hash
}

async fn has_blob(fixture: &Fixture, hash: &str) -> bool {
    fixture.core.blobs.read(hash, 0..1).await.is_ok()
}

async fn wait_until_collected(fixture: &Fixture, hash: &str) {
    wait_for("a blob to be collected", async || {
        (!has_blob(fixture, hash).await).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_deleted_run_is_purged_with_the_blobs_that_no_other_run_has() {
    let (fixture, _) = Fixture::new().await;
    fixture.add_node("first").await;
    let deleted = completed_run(&fixture).await;
    let kept = completed_run(&fixture).await;
    let own = add_artifact(&fixture, deleted, "own").await;
    let shared = add_artifact(&fixture, deleted, "shared").await;
    add_artifact(&fixture, kept, "shared").await;
    assert!(has_blob(&fixture, &own).await);

    start_collector(&fixture);
    let store = &fixture.core.store;
    store.delete_run(deleted).await.unwrap();
    fixture.core.gc_trigger.note_deletion();

    wait_until_collected(&fixture, &own).await;
    assert!(store.run(deleted).await.is_err());
    assert!(store.run(kept).await.is_ok());
    assert!(has_blob(&fixture, &shared).await);
}

#[tokio::test]
async fn a_run_past_its_retention_is_purged_unless_it_is_live() {
    let (fixture, _) = Fixture::with_config("retention_days = 1e-9").await;
    fixture.add_node("first").await;
    let live = fixture.submit(JOB).await.unwrap();
    fixture.add_node("second").await;
    let ended = completed_run(&fixture).await;
    let artifact = add_artifact(&fixture, ended, "old").await;
    assert!(has_blob(&fixture, &artifact).await);

    start_collector(&fixture);
    wait_until_collected(&fixture, &artifact).await;
    let store = &fixture.core.store;
    assert!(store.run(ended).await.is_err());
    assert!(store.kept_run(live).await.unwrap().is_some());
}
