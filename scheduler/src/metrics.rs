//! The scheduler's own figures, for Prometheus. docs/operations.md lists them.

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use runyard_planner::Planner;
use runyard_proto::{NodeState, RunStatus};

use crate::clock::now;

type Labels<const N: usize> = [(&'static str, String); N];

const LIVE: [RunStatus; 5] = [
    RunStatus::Queued,
    RunStatus::Preparing,
    RunStatus::Running,
    RunStatus::Finalizing,
    RunStatus::CancelRequested,
];

/// What is counted as it happens, since the process started.
pub(crate) struct Metrics {
    pub terms: Counter,
    pub submitted: Counter,
    pub ended: Family<Labels<1>, Counter>,
    pub retried: Counter,
    pub log_bytes: Counter,
    pub uploaded_bytes: Counter,
    pub collected_bytes: Counter,
    pub commit_seconds: Histogram,
}

/// What is counted when it is asked for.
#[derive(Default)]
pub(crate) struct GaugeSnapshot {
    runs: Family<Labels<2>, Gauge>,
    nodes: Family<Labels<2>, Gauge>,
    gpus: Family<Labels<1>, Gauge>,
    assigned_gpus: Family<Labels<1>, Gauge>,
}

impl Default for Metrics {
    fn default() -> Self {
        let metrics = Self {
            terms: Counter::default(),
            submitted: Counter::default(),
            ended: Family::default(),
            retried: Counter::default(),
            log_bytes: Counter::default(),
            uploaded_bytes: Counter::default(),
            collected_bytes: Counter::default(),
            commit_seconds: Histogram::new(exponential_buckets(0.001, 3.0, 9)),
        };
        // A series that starts at 1 shows no increase.
        for status in [RunStatus::Completed, RunStatus::Failed, RunStatus::Canceled] {
            metrics.count_ended(status, 0);
        }
        metrics
    }
}

impl Metrics {
    pub fn count_ended(&self, status: RunStatus, count: u64) {
        self.ended
            .get_or_create(&[("status", status.name().into())])
            .inc_by(count);
    }

    /// Only the leader has a snapshot.
    pub fn encode(&self, snapshot: Option<GaugeSnapshot>, has_room: bool) -> String {
        let mut registry = Registry::with_prefix("runyard");
        registry.register(
            "leader",
            "Whether this scheduler leads",
            ConstGauge::new(i64::from(snapshot.is_some())),
        );
        registry.register(
            "disk_full",
            "Whether new runs are refused for lack of space",
            ConstGauge::new(i64::from(!has_room)),
        );
        registry.register(
            "terms",
            "Times that it has begun to lead",
            self.terms.clone(),
        );
        registry.register("runs_submitted", "Runs accepted", self.submitted.clone());
        registry.register(
            "runs_ended",
            "Runs and builds that reached a final status",
            self.ended.clone(),
        );
        registry.register(
            "retries",
            "Attempts beyond the first, of runs that have ended",
            self.retried.clone(),
        );
        registry.register(
            "log_bytes",
            "Bytes of logs received",
            self.log_bytes.clone(),
        );
        registry.register(
            "uploaded_bytes",
            "Bytes of code, data and results received",
            self.uploaded_bytes.clone(),
        );
        registry.register(
            "collected_bytes",
            "Bytes of blobs deleted",
            self.collected_bytes.clone(),
        );
        registry.register(
            "commit_seconds",
            "Time taken to make a decision durable",
            self.commit_seconds.clone(),
        );
        if let Some(snapshot) = snapshot {
            snapshot.register(&mut registry);
        }

        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}

impl GaugeSnapshot {
    pub fn take(planner: &Planner) -> Self {
        let snapshot = Self::default();
        snapshot.count_nodes(planner);
        snapshot.count_runs(planner);
        snapshot
    }

    /// Also gives each compute its series of runs and of assigned GPUs, at 0.
    fn count_nodes(&self, planner: &Planner) {
        let views = planner
            .compute_names()
            .filter_map(|name| planner.view_compute(now(), name));
        for view in views {
            let compute = || ("compute", view.compute.name.to_string());
            for state in NodeState::ALL {
                let count = view.nodes.iter().filter(|node| node.state == state).count();
                self.nodes
                    .get_or_create(&[compute(), ("state", state.name())])
                    .set(count as i64);
            }
            for status in LIVE {
                self.runs
                    .get_or_create(&[compute(), ("status", status.name().into())])
                    .set(0);
            }
            let gpus = view
                .nodes
                .iter()
                .map(|node| i64::from(node.node.capacity.gpus))
                .sum();
            self.gpus.get_or_create(&[compute()]).set(gpus);
            self.assigned_gpus.get_or_create(&[compute()]).set(0);
        }
    }

    fn count_runs(&self, planner: &Planner) {
        let mut assigned = std::collections::HashSet::new();
        for run in planner.live_runs() {
            let compute = || ("compute", run.compute.to_string());
            self.runs
                .get_or_create(&[compute(), ("status", run.status().name().into())])
                .inc();
            let Some(attempt) = run.live_attempt() else {
                continue;
            };
            for (_, rank) in attempt.present() {
                // A GPU that several runs share counts once.
                let mut count = 0;
                for gpu in &rank.gpus {
                    if assigned.insert((&rank.node, gpu)) {
                        count += 1;
                    }
                }
                // Kubernetes chooses a pod's GPUs, and all of them belong to the pod's run.
                if let Some(node) = planner.node(&rank.node)
                    && node.purpose.is_some()
                {
                    count = node.capacity.gpus.into();
                }
                self.assigned_gpus.get_or_create(&[compute()]).inc_by(count);
            }
        }
    }

    fn register(self, registry: &mut Registry) {
        registry.register("runs", "Live runs and builds", self.runs);
        registry.register("nodes", "Nodes", self.nodes);
        registry.register("gpus", "GPUs that nodes offer", self.gpus);
        registry.register("gpus_assigned", "GPUs that runs hold", self.assigned_gpus);
    }
}
