use runyard_planner::{Input, Machine, RunId};
use runyard_proto::{record::Record, *};

use super::{Fixture, file_record, now, numbered, on_every_backend};
use crate::{
    AssetCreation, Existing, MetricCursor, NewRun, OnRepeat, RunFilter, Store, StoreError,
    StoreLocation, TokenOwner,
};

on_every_backend!(
    a_snapshot_has_the_live_runs_and_a_batch_that_is_dropped_leaves_nothing,
    records_sent_again_change_nothing_and_values_come_back_exactly,
    a_chart_has_the_points_from_before_a_resume_once,
    runs_and_files_come_in_pages_in_one_order,
    an_asset_gets_a_new_version_only_for_new_content,
    a_token_goes_with_its_node_or_compute,
    a_deposed_leader_cannot_write,
    a_deleted_run_leaves_no_row_and_frees_its_name,
    a_copy_has_everything_or_nothing,
);

fn metric(name: &str, value: f64) -> Record {
    Record::Metric(MetricRecord {
        name: name.into(),
        point: Some(MetricPoint {
            value,
            step: i64::MIN,
            timestamp: 1,
        }),
        ..MetricRecord::default()
    })
}

fn tag(value: &str) -> Record {
    Record::Tag(KeyValue {
        key: "t\0".into(),
        value: value.into(),
    })
}

async fn a_snapshot_has_the_live_runs_and_a_batch_that_is_dropped_leaves_nothing(
    mut fixture: Fixture,
) {
    let ended = fixture.submit("ended", JobSpec::default()).await;
    let live = fixture.submit("live", JobSpec::default()).await;
    fixture.apply(Input::Cancel(ended)).await;

    let mut batch = fixture.store.batch();
    let unfinished = Fixture::new_run("unfinished", JobSpec::default());
    let same_name = NewRun {
        idempotency_key: None,
        ..Fixture::new_run("live", JobSpec::default())
    };
    let same_key = NewRun {
        name: "other".into(),
        ..Fixture::new_run("ended", JobSpec::default())
    };
    batch
        .look_up(&[&unfinished, &same_name, &same_key])
        .await
        .unwrap();
    assert!(batch.submissions.existing(&unfinished).is_none());
    batch.submissions.add(RunId(99), unfinished.clone());
    assert!(matches!(
        batch.submissions.existing(&unfinished),
        Some(Existing::SameKey(RunId(99)))
    ));
    assert!(matches!(
        batch.submissions.existing(&same_name),
        Some(Existing::SameName)
    ));
    assert!(
        matches!(batch.submissions.existing(&same_key), Some(Existing::SameKey(id)) if id == ended)
    );
    drop(batch);

    let snapshot = fixture.store.load_snapshot().await.unwrap();
    assert_eq!(snapshot.runs, [fixture.planner.run(live).unwrap().clone()]);
    assert_eq!(snapshot.computes.len(), 1);
    assert!(
        fixture
            .store
            .find_run("default", "unfinished")
            .await
            .unwrap()
            .is_none()
    );
    assert_eq!(
        fixture.store.run(ended).await.unwrap().warnings,
        ["it's \0 odd"]
    );
}

async fn a_chart_has_the_points_from_before_a_resume_once(mut fixture: Fixture) {
    let first = fixture.attempt("run").await;
    let second = AttemptId { number: 2, ..first };
    fixture
        .add_records(
            first,
            &numbered([1.0, 2.0].map(|value| metric("loss", value))),
        )
        .await;
    fixture.store.inherit(second).await.unwrap();
    let mut cursor = MetricCursor::new([]);
    let mut values = Vec::new();
    fixture
        .store
        .each_new_point((second, false, "loss"), &mut cursor, |point| {
            values.push(point.value)
        })
        .await
        .unwrap();
    fixture
        .add_records(second, &numbered([metric("loss", 3.0)]))
        .await;
    cursor = MetricCursor::new(cursor.into_list());
    fixture
        .store
        .each_new_point((second, false, "loss"), &mut cursor, |point| {
            values.push(point.value)
        })
        .await
        .unwrap();
    assert_eq!(values, [1.0, 2.0, 3.0]);
}

async fn records_sent_again_change_nothing_and_values_come_back_exactly(mut fixture: Fixture) {
    let id = fixture.attempt("run").await;
    let values = [
        f64::NAN,
        f64::NAN,
        f64::INFINITY,
        f64::NEG_INFINITY,
        -0.0,
        0.1,
    ];
    let records = numbered(
        values
            .map(|value| metric("é\0'?", value))
            .into_iter()
            .chain([tag("old"), tag("new\0")]),
    );
    fixture.add_records(id, &records).await;
    fixture.add_records(id, &records[..7]).await;

    let rows = fixture.store.metrics_after(id, false, None).await.unwrap();
    assert!(
        rows.iter()
            .map(|row| row.point.value.to_bits())
            .eq(values.map(f64::to_bits))
    );
    assert_eq!(rows[0].name, "é\0'?");
    assert_eq!(rows[0].point.step, i64::MIN);
    assert!(
        fixture
            .store
            .metrics_after(id, false, rows.last())
            .await
            .unwrap()
            .is_empty()
    );
    assert_eq!(fixture.store.labels(id).await.unwrap().tags["t\0"], "new\0");

    for (sequence, value) in [
        (crate::outside_sequence(1), "from a notebook"),
        (99, "from the job again"),
    ] {
        let record = runyard_proto::Record {
            sequence,
            record: Some(tag(value)),
        };
        fixture.add_records(id, &[record]).await;
        assert_eq!(fixture.store.labels(id).await.unwrap().tags["t\0"], value);
    }
}

async fn runs_and_files_come_in_pages_in_one_order(mut fixture: Fixture) {
    let id = fixture.attempt("first").await;
    fixture.attempt("second").await;
    fixture.attempt("third").await;
    let commands = || RunFilter {
        of: RunType::Command,
        parent: "",
        archived_too: false,
    };
    let (page, may_have_more) = fixture
        .store
        .list_runs("default", commands(), i64::MAX, 2)
        .await
        .unwrap();
    let names: Vec<_> = page.iter().map(|run| run.state.name.as_str()).collect();
    assert_eq!(names, ["third", "second"]);
    assert!(may_have_more);
    let (page, may_have_more) = fixture
        .store
        .list_runs("default", commands(), 2, 2)
        .await
        .unwrap();
    assert_eq!((page.len(), may_have_more), (1, false));

    // A path that does not compress is the hardest on an index.
    let longest: String = (0..32).map(|part| blob::hash(&[part])).collect();
    let mut paths: Vec<_> = (0..6000)
        .map(|number| format!("{}{number}", ["a", "B", "_", "é"][number % 4]))
        .chain([longest])
        .collect();
    fixture
        .add_records(
            id,
            &numbered(paths.iter().map(|path| file_record(path, "hash"))),
        )
        .await;
    let mut listed = Vec::new();
    loop {
        let page = fixture.store.files_after(id, listed.last()).await.unwrap();
        if page.is_empty() {
            break;
        }
        listed.extend(page);
    }
    paths.sort();
    assert!(listed.iter().map(|(_, file)| &file.path).eq(&paths));
    assert!(listed[0].1.size == 1 << 40 && listed[0].1.executable);
}

async fn an_asset_gets_a_new_version_only_for_new_content(fixture: Fixture) {
    let create = async |version: &str, image: &str| {
        let spec = Some(asset::Spec::Environment(EnvironmentSpec {
            image: image.into(),
            ..Default::default()
        }));
        let asset = Asset {
            name: "e".into(),
            version: version.into(),
            spec,
            ..Asset::default()
        };
        match fixture
            .store
            .create_asset("default", "user", asset, OnRepeat::Keep)
            .await
            .unwrap()
        {
            AssetCreation::Created(asset) => format!("new {}", asset.version),
            AssetCreation::Unchanged(asset) => format!("old {}", asset.version),
            AssetCreation::Conflict => "conflict".into(),
        }
    };
    let results = [
        create("9", "a").await,
        create("", "a").await,
        create("9", "b").await,
        create("", "b").await,
    ];
    assert_eq!(results, ["new 9", "old 9", "conflict", "new 10"]);

    let kind = AssetKind::Environment;
    let newest = AssetRef::new("e", "10");
    assert!(
        fixture
            .store
            .set_archived("default", kind, &newest, true)
            .await
            .unwrap()
    );
    assert_eq!(
        fixture
            .store
            .list_assets("default", kind, "", false)
            .await
            .unwrap()[0]
            .version,
        "9"
    );
    assert_eq!(
        fixture
            .store
            .list_assets("default", kind, "e", true)
            .await
            .unwrap()
            .len(),
        2
    );
}

async fn a_token_goes_with_its_node_or_compute(mut fixture: Fixture) {
    let machine = Machine {
        id: "m".into(),
        cpu_millis: 1000,
        memory: 1,
        disk: 1,
        gpus: Vec::new(),
        gpu_kinds: Default::default(),
    };
    fixture
        .apply(Input::Join {
            node: "box".into(),
            compute: "pool".into(),
            machine,
        })
        .await;
    let owners = [
        ("of the node", TokenOwner::Node("box".into())),
        ("of the pool", TokenOwner::Joining("pool".into())),
    ];
    let removals = [
        Input::RemoveNode {
            node: "box".into(),
            compute: "pool".into(),
            force: false,
        },
        Input::DeleteCompute("pool".into()),
    ];
    for ((hash, owner), removal) in owners.into_iter().zip(removals) {
        fixture.store.add_token(hash, &owner, None).await.unwrap();
        assert_eq!(fixture.store.find_token(hash).await.unwrap(), Some(owner));
        fixture.apply(removal).await;
        assert_eq!(fixture.store.find_token(hash).await.unwrap(), None);
    }
}

async fn a_deposed_leader_cannot_write(mut fixture: Fixture) {
    let id = fixture.attempt("run").await;
    let standby = Store::open(&fixture.location).await.unwrap();
    let stale = standby.lease().await.unwrap();
    fixture.store.renew_lease().await.unwrap();
    assert!(
        standby
            .take_lease(&stale, "standby")
            .await
            .unwrap()
            .is_none()
    );

    // A leader that is paused inside a transaction must neither hold up its successor nor commit
    // afterwards.
    let mut paused = fixture.store.batch();
    if fixture.location.is_postgres() {
        paused
            .look_up(&[&Fixture::new_run("late", JobSpec::default())])
            .await
            .unwrap();
    }
    let leader = standby
        .take_lease(&standby.lease().await.unwrap(), "standby")
        .await
        .unwrap()
        .unwrap();
    fixture
        .planner
        .apply(now(), Input::Cancel(RunId(id.run)))
        .unwrap();
    assert!(paused.commit(&fixture.planner.decide(now())).await.is_err());
    let old = &fixture.store;
    let writes = [
        old.renew_lease().await,
        old.give_up_lease().await,
        old.add_records(id, &numbered([tag("late")])).await,
        old.delete_run(RunId(id.run)).await,
        old.unindex_blobs(&["hash".into()]).await,
        old.add_token("hash", &TokenOwner::Joining("pool".into()), None)
            .await,
    ];
    assert!(
        writes
            .into_iter()
            .all(|write| matches!(write, Err(StoreError::LeaseLost)))
    );
    assert_eq!(leader.load_snapshot().await.unwrap().runs.len(), 1);
    leader
        .add_records(id, &numbered([tag("new")]))
        .await
        .unwrap();
}

async fn a_deleted_run_leaves_no_row_and_frees_its_name(mut fixture: Fixture) {
    let doomed = fixture.attempt("doomed").await;
    let kept = fixture.attempt("kept").await;
    let records = numbered(
        (0..4500)
            .map(|value| metric("m", value.into()))
            .chain([tag("t"), file_record("f", "hash")]),
    );
    for id in [doomed, kept] {
        fixture.add_records(id, &records).await;
    }
    fixture.store.delete_run(RunId(kept.run)).await.unwrap();
    fixture
        .store
        .delete_runs_ended_before(i64::MAX, &[])
        .await
        .unwrap();
    fixture.delete(RunId(doomed.run)).await;

    assert!(
        fixture
            .store
            .metrics_after(doomed, false, None)
            .await
            .unwrap()
            .is_empty()
    );
    assert_eq!(
        fixture
            .store
            .metrics_after(kept, false, None)
            .await
            .unwrap()
            .len(),
        4500
    );
    assert!(
        fixture
            .store
            .find_run("default", "kept")
            .await
            .unwrap()
            .is_some(),
        "a live run is never deleted"
    );
    assert_ne!(fixture.attempt("doomed").await, doomed);
}

async fn a_copy_has_everything_or_nothing(mut fixture: Fixture) {
    let id = fixture.attempt("run").await;
    fixture
        .add_records(
            id,
            &numbered([metric("m", f64::NAN), tag("t"), file_record("f", "hash")]),
        )
        .await;
    let folder = tempfile::tempdir().unwrap();
    let copy = Store::open(&StoreLocation::in_home(folder.path()))
        .await
        .unwrap()
        .take_lease_at_once()
        .await
        .unwrap();
    fixture
        .store
        .copy_to(&copy, &[("added", "yes".into())])
        .await
        .unwrap();

    assert_eq!(
        copy.load_snapshot().await.unwrap().runs,
        fixture.store.load_snapshot().await.unwrap().runs
    );
    assert_eq!(
        copy.files_after(id, None).await.unwrap(),
        fixture.store.files_after(id, None).await.unwrap()
    );
    assert!(
        copy.metrics_after(id, false, None).await.unwrap()[0]
            .point
            .value
            .is_nan()
    );
    assert_eq!(copy.labels(id).await.unwrap().tags.len(), 1);
    assert_eq!(copy.setting("added").await.unwrap().unwrap(), "yes");

    // Into a store that is not empty, nothing at all is copied.
    assert!(copy.copy_to(&fixture.store, &[]).await.is_err());
    assert_eq!(fixture.store.setting("added").await.unwrap(), None);
}
