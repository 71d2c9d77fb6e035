//! One store suite and one blob suite, each test on every backend.

mod blobs;
mod logs;
#[path = "../../../tests/support/services.rs"]
mod services;
mod store;

use std::{sync::Arc, time::Duration};

use runyard_planner::{Input, Planner, Policy, Request, RunId, Settings, Snapshot, Timestamp};
use runyard_proto::{AttemptId, ComputeSpec, JobSpec};
use tempfile::TempDir;

use self::services::{Minio, Postgres};
use crate::{
    NewRun, Peer, Store, StoreLocation,
    blobs::{Backend, BlobLocation, Blobs},
};

const SETTINGS: Settings = Settings {
    node_lost_after_seconds: 300,
    node_start_timeout_seconds: 600,
    build_timeout_seconds: 3600,
    finalize_timeout_seconds: 6 * 3600,
    max_attempts: 3,
    grace_seconds: 30,
    queue_patience_seconds: 4 * 3600,
    fair_share_half_life_seconds: 24 * 3600,
};

/// Makes a module of tests from each `async fn(Fixture)`.
macro_rules! on_every_backend {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn sqlite_and_a_folder() {
                super::$test($crate::tests::Fixture::open(None).await).await;
            }

            #[runyard_needs::needs(postgres, minio)]
            #[tokio::test]
            async fn postgres_and_s3() {
                let services = ($crate::tests::Postgres::start(), $crate::tests::Minio::start());
                super::super::$test($crate::tests::Fixture::open(Some(services)).await).await;
            }
        }
    )*};
}
use on_every_backend;

struct Fixture {
    location: StoreLocation,
    blob_location: BlobLocation,
    store: Store,
    /// With no grace for uploads.
    blobs: Blobs,
    planner: Planner,
    home: TempDir,
    _services: Option<(Postgres, Minio)>,
}

impl Fixture {
    /// With the lease, a user, and the compute `pool`.
    async fn open(services: Option<(Postgres, Minio)>) -> Self {
        let home = tempfile::tempdir().unwrap();
        let (location, blob_location) = match &services {
            Some((postgres, minio)) => (
                StoreLocation::parse(&postgres.url()).unwrap(),
                BlobLocation::parse(&minio.url()).unwrap(),
            ),
            None => (
                StoreLocation::in_home(home.path()),
                BlobLocation::in_home(home.path()),
            ),
        };
        let store = Store::open(&location)
            .await
            .unwrap()
            .take_lease_at_once()
            .await
            .unwrap();
        let own = Peer {
            id: "own".into(),
            addresses: Vec::new(),
            user: "user".into(),
            token_hash: String::new(),
        };
        store.announce(&own).await.unwrap();

        let mut planner = Planner::restore(now(), SETTINGS, Snapshot::default());
        let put_compute = Input::PutCompute {
            name: "pool".into(),
            policy: Policy::ATTACHED,
        };
        planner.apply(now(), put_compute).unwrap();
        let mut batch = store.batch();
        batch.put_compute_spec(ComputeSpec {
            name: "pool".into(),
            ..ComputeSpec::default()
        });
        batch.commit(&planner.decide(now())).await.unwrap();

        let blobs = Blobs::new(
            blob_location.open(home.path()).unwrap(),
            store.clone(),
            Duration::ZERO,
        );
        Self {
            location,
            blob_location,
            store,
            blobs,
            planner,
            home,
            _services: services,
        }
    }

    /// Its idempotency key is its name in capitals.
    fn new_run(name: &str, job: JobSpec) -> NewRun {
        NewRun {
            workspace: "default".into(),
            owner: "user".into(),
            name: name.into(),
            job,
            notes: crate::RunNotes::default(),
            idempotency_key: Some(name.to_uppercase()),
            warnings: vec!["it's \0 odd".into()],
            parent: String::new(),
            created_at: runyard_proto::unix_millis(),
        }
    }

    async fn submit(&mut self, name: &str, job: JobSpec) -> RunId {
        let id = self.planner.next_run_id();
        let submit = Input::Submit {
            child_of: None,
            name: name.into(),
            compute: "pool".into(),
            request: Request::WholeNode,
            needs: Default::default(),
            terms: Default::default(),
            uses: Vec::new(),
            environment: None,
            timeout_seconds: None,
        };
        self.planner.apply(now(), submit).unwrap();
        let mut batch = self.store.batch();
        batch.submissions.add(id, Self::new_run(name, job));
        batch.commit(&self.planner.decide(now())).await.unwrap();
        id
    }

    async fn add_records(&self, id: AttemptId, records: &[runyard_proto::Record]) {
        self.store.add_records(id, records).await.unwrap();
    }

    fn backend(&self) -> Arc<dyn Backend> {
        self.blob_location.open(self.home.path()).unwrap()
    }

    async fn attempt(&mut self, name: &str) -> AttemptId {
        AttemptId::new(self.submit(name, JobSpec::default()).await.0, 1)
    }

    async fn apply(&mut self, input: Input) {
        self.planner.apply(now(), input).unwrap();
        self.store
            .batch()
            .commit(&self.planner.decide(now()))
            .await
            .unwrap();
    }

    async fn delete(&mut self, run: RunId) {
        self.apply(Input::Cancel(run)).await;
        self.store.delete_run(run).await.unwrap();
        assert_eq!(self.store.purge_deleted_runs().await.unwrap(), 1);
    }
}

fn now() -> Timestamp {
    Timestamp(runyard_proto::unix_millis())
}

fn numbered(
    records: impl IntoIterator<Item = runyard_proto::record::Record>,
) -> Vec<runyard_proto::Record> {
    records
        .into_iter()
        .zip(0..)
        .map(|(record, sequence)| runyard_proto::Record {
            sequence,
            record: Some(record),
        })
        .collect()
}

fn file_record(path: &str, hash: &str) -> runyard_proto::record::Record {
    let file = runyard_proto::File {
        path: path.into(),
        hash: hash.into(),
        size: 1 << 40,
        executable: true,
        ..Default::default()
    };
    runyard_proto::record::Record::File(runyard_proto::FileRecord {
        file: Some(file),
        ..Default::default()
    })
}
