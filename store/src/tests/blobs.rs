use std::{io::ErrorKind, time::Duration};

use futures::TryStreamExt;
use prost::Message;
use runyard_client::IncomingBlob;
use runyard_planner::RunId;
use runyard_proto::*;

use super::{Fixture, file_record, numbered, on_every_backend};
use crate::{
    LogKey, OnRepeat,
    blobs::{Access, Blobs, GcMode, Staged, owner},
    logs::Logs,
};

on_every_backend!(
    empty_small_and_large_blobs_come_back_whole_and_in_ranges,
    only_what_nothing_refers_to_is_collected,
    a_manifest_is_known_to_be_whole_for_only_as_long_as_it_is,
    a_place_belongs_to_one_store,
);

async fn missing(blobs: &Blobs, hashes: &[String], verify: bool) -> Vec<String> {
    let access = Access::of_workspace("default");
    blobs
        .missing(&access, hashes.to_vec(), verify)
        .await
        .unwrap()
}

async fn wait_for_next_millisecond() {
    let start = unix_millis();
    while unix_millis() <= start {
        tokio::task::yield_now().await;
    }
}

async fn empty_small_and_large_blobs_come_back_whole_and_in_ranges(fixture: Fixture) {
    let large: Vec<_> = (0..5_000_000_u32).flat_map(u32::to_le_bytes).collect();
    let contents = [&[][..], b"small", &large];
    let hashes: Vec<_> = contents.iter().map(|data| blob::hash(data)).collect();
    assert_eq!(missing(&fixture.blobs, &hashes, false).await, hashes);

    let stage = |data: &&[u8]| {
        let mut incoming = IncomingBlob::begin(
            fixture.blobs.staging(),
            &blob::hash(data),
            data.len() as u64,
            0,
        )
        .unwrap();
        incoming.write(data).unwrap();
        Staged::new(incoming).unwrap().unwrap()
    };
    for _ in 0..2 {
        fixture
            .blobs
            .keep(contents.iter().map(stage).collect(), "default")
            .await
            .unwrap();
    }
    assert!(missing(&fixture.blobs, &hashes, true).await.is_empty());

    for (hash, data) in hashes.iter().zip(contents) {
        assert!(
            fixture
                .blobs
                .read(hash, 0..data.len() as u64)
                .await
                .unwrap()
                == data
        );
    }
    assert_eq!(fixture.blobs.read(&hashes[1], 2..100).await.unwrap(), "all");
    let middle = fixture.blobs.read(&hashes[2], 8_000_000..9_000_000).await;
    assert!(middle.unwrap() == large[8_000_000..9_000_000]);

    fixture.backend().set_marker("owner").await.unwrap();
    for absent in [blob::hash(b"absent"), "./runyard-owner".into()] {
        assert_eq!(
            fixture.blobs.read(&absent, 0..1).await.unwrap_err().kind(),
            ErrorKind::NotFound
        );
    }
    assert_eq!(
        std::fs::read_dir(fixture.blobs.staging()).unwrap().count(),
        0
    );
}

async fn only_what_nothing_refers_to_is_collected(mut fixture: Fixture) {
    let blobs = fixture.blobs.clone();
    let backend = fixture.backend();
    let put = async |data: &[u8]| {
        blobs
            .put(data.to_vec().into(), Some("default"))
            .await
            .unwrap()
            .0
    };
    let manifest_of = async |data: &[u8]| {
        let files = vec![File {
            path: "f".into(),
            hash: put(data).await,
            ..File::default()
        }];
        let manifest = Manifest {
            files,
            ..Manifest::default()
        };
        Some(Content::uploaded(put(&manifest.encode_to_vec()).await))
    };

    let command = CommandJob {
        code: manifest_of(b"code").await,
        ..CommandJob::default()
    };
    let job = JobSpec {
        r#type: Some(job_spec::Type::Command(command)),
        ..JobSpec::default()
    };
    let run = fixture.submit("run", job).await;
    let output = numbered([file_record("f", &put(b"output").await)]);
    fixture.add_records(AttemptId::new(run.0, 1), &output).await;
    let log = LogKey::new(RunId(run.0), 1, 0, LogStream::User);
    Logs::new(fixture.store.clone(), blobs.clone())
        .append(log, 0, &[7; 100_000], true)
        .await
        .unwrap();
    let spec = Some(asset::Spec::Data(DataSpec {
        content: manifest_of(b"data").await,
        ..DataSpec::default()
    }));
    let asset = Asset {
        name: "data".into(),
        spec,
        ..Asset::default()
    };
    fixture
        .store
        .create_asset("default", "user", asset, OnRepeat::Keep)
        .await
        .unwrap();
    let (_, pin) = blobs.put("pinned".into(), None).await.unwrap();
    put(b"garbage").await;
    // As a crash between writing and indexing leaves it.
    backend
        .put(&blob::hash(b"unindexed"), "unindexed".into())
        .await
        .unwrap();

    let left = async || {
        wait_for_next_millisecond().await;
        blobs.collect(GcMode::Everything).await.unwrap();
        backend.list().try_collect::<Vec<_>>().await.unwrap().len()
    };
    assert_eq!(
        left().await,
        7,
        "code and data with their manifests, the output, the log, and the pinned one"
    );
    drop(pin);
    fixture.delete(run).await;
    assert_eq!(left().await, 2);
    assert_eq!(
        blobs.read(&blob::hash(b"data"), 0..4).await.unwrap(),
        "data"
    );
    let code = [blob::hash(b"code")];
    assert_eq!(missing(&blobs, &code, false).await.len(), 1);
}

async fn a_manifest_is_known_to_be_whole_for_only_as_long_as_it_is(fixture: Fixture) {
    for grace in [Duration::ZERO, Duration::from_secs(3600)] {
        let blobs = Blobs::new(fixture.backend(), fixture.store.clone(), grace);
        // Stored with no grace, so that only the promise can keep them.
        let put = async |data: Vec<u8>| {
            fixture
                .blobs
                .put(data.into(), Some("default"))
                .await
                .unwrap()
                .0
        };
        let file = |number: usize| File {
            path: number.to_string(),
            hash: blob::hash(b"file"),
            ..File::default()
        };
        let manifest = Manifest {
            files: (0..100).map(file).collect(),
            ..Manifest::default()
        };
        let hash = put(manifest.encode_to_vec()).await;
        assert_eq!(
            blobs.find_files(&hash, &manifest).await.unwrap().err(),
            Some(blob::hash(b"file"))
        );
        assert!(!blobs.keep_if_whole(&hash));
        put("file".into()).await;
        assert!(blobs.find_files(&hash, &manifest).await.unwrap().is_ok());
        assert!(blobs.keep_if_whole(&hash));

        wait_for_next_millisecond().await;
        let (collected, _) = blobs.collect(GcMode::Indexed).await.unwrap();
        let is_whole = blobs.find_files(&hash, &manifest).await.unwrap().is_ok();
        let expected = if grace.is_zero() {
            (2, false, false)
        } else {
            (0, true, true)
        };
        assert_eq!((collected, is_whole, blobs.keep_if_whole(&hash)), expected);
    }
}

async fn a_place_belongs_to_one_store(fixture: Fixture) {
    let backend = fixture.backend();
    let claim = async |installation| {
        owner::claim(
            &*backend,
            &fixture.blob_location,
            &fixture.store,
            installation,
        )
        .await
    };
    claim("ours").await.unwrap();
    claim("ours").await.unwrap();
    let refusal = claim("theirs").await.unwrap_err().to_string();
    assert!(
        refusal.contains("another installation") && !refusal.contains(super::services::PASSWORD),
        "{refusal}"
    );
    backend.set_marker(&owner::new_mark("ours")).await.unwrap();
    let refusal = claim("ours").await.unwrap_err().to_string();
    assert!(refusal.contains("server migrate"));
}
