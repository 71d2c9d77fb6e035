use runyard_planner::{Input, Machine, RunId};
use runyard_proto::{record::Record, *};

use super::{Fixture, file_record, numbered, on_every_backend};
use crate::store::{
    AssetCreation, Existing, LeaseLost, MetricCursor, OnRepeat, RunFilter, Store, StoreLocation,
    TokenOwner,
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

async fn a_snapshot_has_the_live_runs_and_a_batch_that_is_dropped_leaves_nothing(mut bed: Fixture) {
    let (ended, live) = (
        bed.submit("ended", JobSpec::default()).await,
        bed.submit("live", JobSpec::default()).await,
    );
    bed.apply(Input::Cancel(ended)).await;
    let (mut batch, unfinished) = (
        bed.store.batch(),
        Fixture::new_run("unfinished", JobSpec::default()),
    );
    let same_name = crate::store::NewRun {
        idempotency_key: None,
        ..Fixture::new_run("live", JobSpec::default())
    };
    let same_key = crate::store::NewRun {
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

    let snapshot = bed.store.load_snapshot().await.unwrap();
    assert_eq!(
        (snapshot.runs, snapshot.computes.len()),
        (vec![bed.planner.run(live).unwrap().clone()], 1)
    );
    assert!(
        bed.store
            .find_run("default", "unfinished")
            .await
            .unwrap()
            .is_none()
    );
    assert_eq!(
        bed.store.run(ended).await.unwrap().warnings,
        ["it's \0 odd"]
    );
}

async fn a_chart_has_the_points_from_before_a_resume_once(mut bed: Fixture) {
    let first = bed.attempt("run").await;
    let second = AttemptId { number: 2, ..first };
    bed.store
        .add_records(
            first,
            &numbered([1.0, 2.0].map(|value| metric("loss", value))),
        )
        .await
        .unwrap();
    bed.store.inherit(second).await.unwrap();
    let (mut marks, mut values) = (MetricCursor::new([]), Vec::new());
    bed.store
        .each_new_point((second, false, "loss"), &mut marks, |point| {
            values.push(point.value)
        })
        .await
        .unwrap();
    bed.store
        .add_records(second, &numbered([metric("loss", 3.0)]))
        .await
        .unwrap();
    marks = MetricCursor::new(marks.into_list());
    bed.store
        .each_new_point((second, false, "loss"), &mut marks, |point| {
            values.push(point.value)
        })
        .await
        .unwrap();
    assert_eq!(values, [1.0, 2.0, 3.0]);
}

async fn records_sent_again_change_nothing_and_values_come_back_exactly(mut bed: Fixture) {
    let id = bed.attempt("run").await;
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
    bed.store.add_records(id, &records).await.unwrap();
    bed.store.add_records(id, &records[..7]).await.unwrap();

    let rows = bed.store.metrics_after(id, false, None).await.unwrap();
    assert!(
        rows.iter()
            .map(|row| row.point.value.to_bits())
            .eq(values.map(f64::to_bits))
    );
    assert_eq!(
        (rows[0].name.as_str(), rows[0].point.step),
        ("é\0'?", i64::MIN)
    );
    assert!(
        bed.store
            .metrics_after(id, false, rows.last())
            .await
            .unwrap()
            .is_empty()
    );
    assert_eq!(bed.store.labels(id).await.unwrap().tags["t\0"], "new\0");

    for (sequence, value) in [
        (crate::store::outside_sequence(1), "from a notebook"),
        (99, "from the job again"),
    ] {
        bed.store
            .add_records(
                id,
                &[runyard_proto::Record {
                    sequence,
                    record: Some(tag(value)),
                }],
            )
            .await
            .unwrap();
        assert_eq!(bed.store.labels(id).await.unwrap().tags["t\0"], value);
    }
}

async fn runs_and_files_come_in_pages_in_one_order(mut bed: Fixture) {
    let (id, ..) = (
        bed.attempt("first").await,
        bed.attempt("second").await,
        bed.attempt("third").await,
    );
    let commands = || RunFilter {
        of: RunType::Command,
        parent: "",
        archived_too: false,
    };
    let (page, may_have_more) = bed
        .store
        .list_runs("default", commands(), i64::MAX, 2)
        .await
        .unwrap();
    assert!(
        may_have_more
            && page
                .iter()
                .map(|run| run.state.name.as_str())
                .eq(["third", "second"])
    );
    let (page, may_have_more) = bed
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
    bed.store
        .add_records(
            id,
            &numbered(paths.iter().map(|path| file_record(path, "hash"))),
        )
        .await
        .unwrap();
    let mut listed = Vec::new();
    while let page = bed.store.files_after(id, listed.last()).await.unwrap()
        && !page.is_empty()
    {
        listed.extend(page);
    }
    paths.sort();
    assert!(listed.iter().map(|(_, file)| &file.path).eq(&paths));
    assert!(listed[0].1.size == 1 << 40 && listed[0].1.executable);
}

async fn an_asset_gets_a_new_version_only_for_new_content(bed: Fixture) {
    let create = async |version: &str, image: &str| {
        let spec = Some(asset::Spec::Environment(EnvironmentSpec {
            image: image.into(),
            ..<_>::default()
        }));
        let asset = Asset {
            name: "e".into(),
            version: version.into(),
            spec,
            ..Asset::default()
        };
        match bed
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
    let (kind, newest) = (AssetKind::Environment, AssetRef::new("e", "10"));
    assert!(
        bed.store
            .set_archived("default", kind, &newest, true)
            .await
            .unwrap()
    );
    assert_eq!(
        bed.store
            .list_assets("default", kind, "", false)
            .await
            .unwrap()[0]
            .version,
        "9"
    );
    assert_eq!(
        bed.store
            .list_assets("default", kind, "e", true)
            .await
            .unwrap()
            .len(),
        2
    );
}

async fn a_token_goes_with_its_node_or_compute(mut bed: Fixture) {
    let machine = Machine {
        id: "m".into(),
        cpu_millis: 1000,
        memory: 1,
        disk: 1,
        gpus: Vec::new(),
        gpu_kinds: <_>::default(),
    };
    bed.apply(Input::Join {
        node: "box".into(),
        compute: "pool".into(),
        machine,
    })
    .await;
    let holders = [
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
    for ((hash, holder), removal) in holders.into_iter().zip(removals) {
        bed.store.add_token(hash, &holder, None).await.unwrap();
        assert_eq!(bed.store.find_token(hash).await.unwrap(), Some(holder));
        bed.apply(removal).await;
        assert_eq!(bed.store.find_token(hash).await.unwrap(), None);
    }
}

async fn a_deposed_leader_cannot_write(mut bed: Fixture) {
    let (id, standby) = (
        bed.attempt("run").await,
        Store::open(&bed.location).await.unwrap(),
    );
    let stale = standby.lease().await.unwrap();
    bed.store.renew_lease().await.unwrap();
    assert!(
        standby
            .take_lease(&stale, "standby")
            .await
            .unwrap()
            .is_none()
    );

    // Paused inside a transaction, it must neither hold up its successor nor commit afterwards.
    let mut paused = bed.store.batch();
    if bed.location.is_postgres() {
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
    bed.planner
        .apply(crate::now(), Input::Cancel(RunId(id.run)))
        .unwrap();
    assert!(
        paused
            .commit(&bed.planner.decide(crate::now()))
            .await
            .is_err()
    );
    let old = &bed.store;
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
            .all(|write| write.unwrap_err().is::<LeaseLost>())
    );
    assert_eq!(leader.load_snapshot().await.unwrap().runs.len(), 1);
    leader
        .add_records(id, &numbered([tag("new")]))
        .await
        .unwrap();
}

async fn a_deleted_run_leaves_no_row_and_frees_its_name(mut bed: Fixture) {
    let (doomed, kept) = (bed.attempt("doomed").await, bed.attempt("kept").await);
    let records = numbered(
        (0..4500)
            .map(|value| metric("m", value.into()))
            .chain([tag("t"), file_record("f", "hash")]),
    );
    for id in [doomed, kept] {
        bed.store.add_records(id, &records).await.unwrap();
    }
    bed.store.delete_run(RunId(kept.run)).await.unwrap();
    bed.store
        .delete_runs_ended_before(i64::MAX, &[])
        .await
        .unwrap();
    bed.delete(RunId(doomed.run)).await;

    assert!(
        bed.store
            .metrics_after(doomed, false, None)
            .await
            .unwrap()
            .is_empty()
    );
    assert_eq!(
        bed.store
            .metrics_after(kept, false, None)
            .await
            .unwrap()
            .len(),
        4500
    );
    assert!(
        bed.store
            .find_run("default", "kept")
            .await
            .unwrap()
            .is_some(),
        "a live run is never deleted"
    );
    assert_ne!(bed.attempt("doomed").await, doomed);
}

async fn a_copy_has_everything_or_nothing(mut bed: Fixture) {
    let id = bed.attempt("run").await;
    bed.store
        .add_records(
            id,
            &numbered([metric("m", f64::NAN), tag("t"), file_record("f", "hash")]),
        )
        .await
        .unwrap();
    let folder = tempfile::tempdir().unwrap();
    let copy = Store::open(&StoreLocation::in_home(folder.path()))
        .await
        .unwrap()
        .take_lease_at_once()
        .await
        .unwrap();
    bed.store
        .copy_to(&copy, &[("added", "yes".into())])
        .await
        .unwrap();

    assert_eq!(
        copy.load_snapshot().await.unwrap().runs,
        bed.store.load_snapshot().await.unwrap().runs
    );
    assert_eq!(
        copy.files_after(id, None).await.unwrap(),
        bed.store.files_after(id, None).await.unwrap()
    );
    assert!(
        copy.metrics_after(id, false, None).await.unwrap()[0]
            .point
            .value
            .is_nan()
    );
    assert_eq!(
        (
            copy.labels(id).await.unwrap().tags.len(),
            copy.setting("added").await.unwrap().unwrap()
        ),
        (1, "yes".into())
    );
    // Into a store that is not empty, nothing at all is copied.
    assert!(copy.copy_to(&bed.store, &[]).await.is_err());
    assert_eq!(bed.store.setting("added").await.unwrap(), None);
}
