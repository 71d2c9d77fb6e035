use runyard_planner::{Capacity, Input, Planner, Policy, Request, RunId, Snapshot};
use runyard_proto::{ComputeSpec, JobSpec};
use tempfile::TempDir;

use super::{NewRun, Store};
use crate::{Config, now};

pub async fn store_with_a_run() -> (TempDir, Store, RunId) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&folder.path().join("runyard.db")).await.unwrap();
    store.set_local_token("user", "hash").await.unwrap();

    let mut planner = Planner::restore(now(), Config::default().planner_settings(), Snapshot::default());
    let node_capacity = Capacity { cpu_millis: 1000, memory: 0, gpus: 0 };
    let policy = Policy { provider: "local".into(), node_capacity, min_nodes: 0, max_nodes: 1, idle_seconds: 0 };
    planner.apply(now(), Input::PutCompute { name: "c".into(), policy }).unwrap();
    let id = planner.next_run_id();
    let request = Request::WholeNode;
    let submit =
        Input::Submit { name: "r".into(), compute: "c".into(), request, environment: None, timeout_seconds: None };
    planner.apply(now(), submit).unwrap();

    let mut batch = store.batch();
    batch.put_compute_spec(ComputeSpec { name: "c".into(), ..ComputeSpec::default() });
    let (workspace, owner, name) = ("default".into(), "user".into(), "r".into());
    let run = NewRun { workspace, owner, name, job: JobSpec::default(), idempotency_key: None, warnings: Vec::new() };
    batch.insert_run(id, &run).await.unwrap();
    batch.commit(&planner.decide(now())).await.unwrap();
    (folder, store, id)
}
