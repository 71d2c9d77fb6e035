//! `runyard job watch`: all that a small display shows of a run, whenever it changes.

use std::{collections::BTreeMap, io::Write, time::Duration};

use runyard_client::Connection;
use runyard_proto::*;
use serde_json::{Value, json};
use tonic::Status;

use crate::{connect::Context, output::json};

const MIN_INTERVAL: Duration = Duration::from_millis(500);
/// The scheduler sends a message at least every 5 seconds.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);
const LOG_BYTES: u64 = 16 << 10;
const MAX_CHARTS: usize = 12;
const BUCKETS: u32 = 200;

struct Watcher<'a> {
    context: &'a Context,
    name: String,
    charts: BTreeMap<String, Chart>,
    /// The attempt that `charts` belong to.
    charts_attempt: u32,
    last: Value,
}

pub async fn run(context: &Context, name: String) -> anyhow::Result<()> {
    let mut watcher = Watcher {
        context,
        name,
        charts: BTreeMap::new(),
        charts_attempt: 0,
        last: Value::Null,
    };
    loop {
        let Err(error) = watcher.follow(&context.connect().await?).await else {
            return Ok(());
        };
        let is_transient = error
            .downcast_ref()
            .is_some_and(runyard_client::is_transient);
        if watcher.last.is_null() || !is_transient {
            return Err(error);
        }
        let mut stale = watcher.last.clone();
        stale["stale"] = true.into();
        watcher.print(stale)?;
        tokio::time::sleep(MIN_INTERVAL).await;
        context.rediscover().await;
    }
}

impl Watcher<'_> {
    /// Prints each change, until the run has ended.
    async fn follow(&mut self, connection: &Connection) -> anyhow::Result<()> {
        let request = WatchRequest {
            workspace: self.context.workspace.clone(),
            run: self.name.clone(),
        };
        let mut changes = connection.views().watch(request).await?.into_inner();
        loop {
            let next = tokio::time::timeout(SILENCE_TIMEOUT, changes.message()).await;
            if next.unwrap_or(Ok(None))?.is_none() {
                return Err(Status::unavailable("the scheduler has fallen silent").into());
            }
            let (snapshot, has_ended) = self.read(connection).await?;
            self.print(snapshot)?;
            if has_ended {
                return Ok(());
            }
            tokio::time::sleep(MIN_INTERVAL).await;
        }
    }

    /// The run is read first, so that a run which has ended is shown with all its results.
    async fn read(&mut self, connection: &Connection) -> Result<(Value, bool), Status> {
        let workspace = self.context.workspace.clone();
        let name = self.name.clone();
        let request = GetRunRequest {
            workspace: workspace.clone(),
            name: name.clone(),
        };
        let run = connection.runs().get_run(request).await?.into_inner();
        // A serverless run's compute is hidden.
        let compute = connection
            .computes()
            .get_compute(GetComputeRequest {
                name: run.compute.clone(),
            })
            .await
            .ok();

        let request = ReadLogRequest {
            workspace,
            name,
            tail_bytes: Some(LOG_BYTES),
            ..Default::default()
        };
        let mut chunks = connection.runs().read_log(request).await?.into_inner();
        let mut log = Vec::new();
        while let Some(chunk) = chunks.message().await? {
            log.extend(chunk.data);
        }
        self.read_charts(connection, run.attempts.len().max(1) as u32)
            .await?;

        let points = |chart: &Chart| {
            (
                chart.metric.clone(),
                chart.points.iter().map(json::point).collect::<Value>(),
            )
        };
        let snapshot = json!({
            "run": json::run(&run),
            "compute": compute.map(|compute| json::compute(compute.get_ref())),
            "log": String::from_utf8_lossy(&log),
            "metrics": self.charts.values().map(points).collect::<Value>(),
            "stale": false,
        });
        Ok((snapshot, run.status().is_final()))
    }

    async fn read_charts(&mut self, connection: &Connection, attempt: u32) -> Result<(), Status> {
        let workspace = self.context.workspace.clone();
        let name = self.name.clone();
        let request = ReadMetricsRequest {
            workspace: workspace.clone(),
            name: name.clone(),
            attempt,
            system: false,
        };
        let names = connection
            .views()
            .list_metrics(request)
            .await?
            .into_inner()
            .names;

        // New points are added to those at hand. Once that makes too many, all are thinned afresh.
        let is_same_attempt = self.charts_attempt == attempt;
        let mut known = std::mem::take(&mut self.charts);
        known.retain(|_, chart| is_same_attempt && chart.points.len() < 8 * BUCKETS as usize);
        let chart_request = |metric: String| {
            let marks = known
                .get(&metric)
                .map(|chart| chart.marks.clone())
                .unwrap_or_default();
            ChartRequest {
                metric,
                marks,
                ..Default::default()
            }
        };
        let charts = names
            .into_iter()
            .take(MAX_CHARTS)
            .map(chart_request)
            .collect();
        let request = ReadChartsRequest {
            workspace,
            name,
            attempt,
            system: false,
            charts,
            buckets: BUCKETS,
        };

        let reply = connection.views().read_charts(request).await?;
        for mut chart in reply.into_inner().charts {
            let earlier = known.remove(&chart.metric).unwrap_or_default();
            chart.points.splice(..0, earlier.points);
            self.charts.insert(chart.metric.clone(), chart);
        }
        self.charts_attempt = attempt;
        Ok(())
    }

    fn print(&mut self, snapshot: Value) -> std::io::Result<()> {
        if snapshot != self.last {
            writeln!(std::io::stdout(), "{snapshot}")?;
            self.last = snapshot;
        }
        Ok(())
    }
}
