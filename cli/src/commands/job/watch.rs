//! `runyard job watch`: all that a small display shows of a run, whenever it changes.

use std::{collections::BTreeMap, io::Write, time::Duration};

use runyard_client::Connection;
use runyard_proto::*;
use serde_json::{Value, json};
use tonic::Status;

use crate::{connect::Context, output::json};

const MIN_GAP: Duration = Duration::from_millis(500);
/// The scheduler says something every 5 seconds.
const MAX_SILENCE: Duration = Duration::from_secs(15);
const LOG_BYTES: u64 = 16 << 10;
const MAX_CHARTS: usize = 12;
const BUCKETS: u32 = 200;

struct Watcher<'a> {
    context: &'a Context,
    name: String,
    /// With the attempt that they are of.
    charts: (u32, BTreeMap<String, Chart>),
    last: Value,
}

pub async fn run(context: &Context, name: String) -> anyhow::Result<()> {
    let mut watcher = Watcher {
        context,
        name,
        charts: <_>::default(),
        last: Value::Null,
    };
    loop {
        let Err(error) = watcher.follow(&context.connect().await?).await else {
            return Ok(());
        };
        if watcher.last.is_null()
            || !error
                .downcast_ref()
                .is_some_and(runyard_client::is_transient)
        {
            return Err(error);
        }
        let mut stale = watcher.last.clone();
        stale["stale"] = true.into();
        watcher.print(stale)?;
        tokio::time::sleep(MIN_GAP).await;
        context.look_again().await;
    }
}

impl Watcher<'_> {
    /// Until the run has ended.
    async fn follow(&mut self, connection: &Connection) -> anyhow::Result<()> {
        let request = WatchRequest {
            workspace: self.context.workspace.clone(),
            run: self.name.clone(),
        };
        let mut changes = connection.views().watch(request).await?.into_inner();
        loop {
            let next = tokio::time::timeout(MAX_SILENCE, changes.message()).await;
            next.unwrap_or(Ok(None))?
                .ok_or_else(|| Status::unavailable("the scheduler has fallen silent"))?;
            let (picture, has_ended) = self.read(connection).await?;
            self.print(picture)?;
            if has_ended {
                return Ok(());
            }
            tokio::time::sleep(MIN_GAP).await;
        }
    }

    /// The run comes first, so that one which has ended is shown with all its results.
    async fn read(&mut self, connection: &Connection) -> Result<(Value, bool), Status> {
        let (workspace, name) = (self.context.workspace.clone(), self.name.clone());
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
            ..<_>::default()
        };
        let (mut chunks, mut log) = (
            connection.runs().read_log(request).await?.into_inner(),
            Vec::new(),
        );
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
        let picture = json!({
            "run": json::run(&run),
            "compute": compute.map(|compute| json::compute(compute.get_ref())),
            "log": String::from_utf8_lossy(&log),
            "metrics": self.charts.1.values().map(points).collect::<Value>(),
            "stale": false,
        });
        Ok((picture, run.status().is_final()))
    }

    async fn read_charts(&mut self, connection: &Connection, attempt: u32) -> Result<(), Status> {
        let (workspace, name) = (self.context.workspace.clone(), self.name.clone());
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
        let (of_attempt, mut known) = std::mem::take(&mut self.charts);
        known.retain(|_, chart| of_attempt == attempt && chart.points.len() < 8 * BUCKETS as usize);
        let ask = |metric: String| {
            let marks = known
                .get(&metric)
                .map(|chart| chart.marks.clone())
                .unwrap_or_default();
            ChartRequest {
                metric,
                marks,
                ..<_>::default()
            }
        };
        let charts = names.into_iter().take(MAX_CHARTS).map(ask).collect();
        let request = ReadChartsRequest {
            workspace,
            name,
            attempt,
            system: false,
            charts,
            buckets: BUCKETS,
        };
        for mut chart in connection
            .views()
            .read_charts(request)
            .await?
            .into_inner()
            .charts
        {
            chart
                .points
                .splice(..0, known.remove(&chart.metric).unwrap_or_default().points);
            self.charts.1.insert(chart.metric.clone(), chart);
        }
        self.charts.0 = attempt;
        Ok(())
    }

    fn print(&mut self, picture: Value) -> std::io::Result<()> {
        if picture != self.last {
            writeln!(std::io::stdout(), "{picture}")?;
            self.last = picture;
        }
        Ok(())
    }
}
