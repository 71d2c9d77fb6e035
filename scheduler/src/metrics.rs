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

use crate::now;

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

    /// Only the leader has a census.
    pub fn encode(&self, census: Option<GaugeSnapshot>, has_room: bool) -> String {
        let mut all = Registry::with_prefix("runyard");
        all.register(
            "leader",
            "Whether this scheduler leads",
            ConstGauge::new(i64::from(census.is_some())),
        );
        all.register(
            "disk_full",
            "Whether new runs are refused for lack of space",
            ConstGauge::new(i64::from(!has_room)),
        );
        all.register(
            "terms",
            "Times that it has begun to lead",
            self.terms.clone(),
        );
        all.register("runs_submitted", "Runs accepted", self.submitted.clone());
        all.register(
            "runs_ended",
            "Runs and builds that reached a final status",
            self.ended.clone(),
        );
        all.register(
            "retries",
            "Attempts beyond the first, of runs that have ended",
            self.retried.clone(),
        );
        all.register(
            "log_bytes",
            "Bytes of logs received",
            self.log_bytes.clone(),
        );
        all.register(
            "uploaded_bytes",
            "Bytes of code, data and results received",
            self.uploaded_bytes.clone(),
        );
        all.register(
            "collected_bytes",
            "Bytes of blobs deleted",
            self.collected_bytes.clone(),
        );
        all.register(
            "commit_seconds",
            "Time taken to make a decision durable",
            self.commit_seconds.clone(),
        );
        if let Some(GaugeSnapshot {
            runs,
            nodes,
            gpus,
            assigned_gpus,
        }) = census
        {
            all.register("runs", "Live runs and builds", runs);
            all.register("nodes", "Nodes", nodes);
            all.register("gpus", "GPUs that nodes offer", gpus);
            all.register("gpus_assigned", "GPUs that runs hold", assigned_gpus);
        }
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &all);
        text
    }
}

impl GaugeSnapshot {
    pub fn take(planner: &Planner) -> Self {
        let census = Self::default();
        for view in planner
            .compute_names()
            .filter_map(|name| planner.view_compute(now(), name))
        {
            let compute = || ("compute", view.compute.name.to_string());
            for state in NodeState::ALL {
                let count = view.nodes.iter().filter(|node| node.state == state).count();
                census
                    .nodes
                    .get_or_create(&[compute(), ("state", state.name())])
                    .set(count as i64);
            }
            for status in LIVE {
                census
                    .runs
                    .get_or_create(&[compute(), ("status", status.name().into())])
                    .set(0);
            }
            let gpus = view
                .nodes
                .iter()
                .map(|node| i64::from(node.node.capacity.gpus))
                .sum();
            census.gpus.get_or_create(&[compute()]).set(gpus);
            census.assigned_gpus.get_or_create(&[compute()]).set(0);
        }
        let mut assigned = std::collections::HashSet::new();
        for run in planner.live_runs() {
            let compute = || ("compute", run.compute.to_string());
            census
                .runs
                .get_or_create(&[compute(), ("status", run.status().name().into())])
                .inc();
            for (_, rank) in run
                .live_attempt()
                .into_iter()
                .flat_map(|attempt| attempt.present())
            {
                // Fractions of one GPU count as that one.
                let new = rank
                    .gpus
                    .iter()
                    .filter(|gpu| assigned.insert((&rank.node, *gpu)))
                    .count();
                // A pod's GPUs are Kubernetes's to name, and all are its run's.
                let pod = planner
                    .node(&rank.node)
                    .filter(|node| node.purpose.is_some());
                census
                    .assigned_gpus
                    .get_or_create(&[compute()])
                    .inc_by(pod.map_or(new as i64, |pod| pod.capacity.gpus.into()));
            }
        }
        census
    }
}
