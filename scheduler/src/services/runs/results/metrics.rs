//! Metrics, whole or thinned for drawing.

use std::sync::Arc;

use futures::Stream;
use runyard_proto::*;
use runyard_store::MetricCursor;

use super::{RunResults, thinning::Thinning};
use crate::{error::Error, services::runs::reader::attempt_id};

const MAX_CHARTS: usize = 200;
const DEFAULT_BUCKETS: u32 = 500;
const MAX_BUCKETS: u32 = 2000;
/// In one reply, so that it fits a message.
const MAX_BUCKETS_IN_ALL: usize = 150_000;

impl RunResults {
    pub async fn list_metrics(
        &self,
        request: ReadMetricsRequest,
    ) -> Result<ListMetricsResponse, Error> {
        let ReadMetricsRequest {
            workspace,
            name,
            attempt,
            system,
        } = request;
        let run = self.run_reader.find(&workspace, &name).await?;
        let id = attempt_id(&run, attempt)?;
        Ok(ListMetricsResponse {
            names: self.store.metric_names(id, system).await?,
        })
    }

    pub async fn read_metrics(
        self: &Arc<Self>,
        request: ReadMetricsRequest,
    ) -> Result<impl Stream<Item = Result<MetricSeries, Error>> + use<>, Error> {
        let service = self.clone();
        let run = self
            .run_reader
            .find(&request.workspace, &request.name)
            .await?;
        let id = attempt_id(&run, request.attempt)?;
        Ok(async_stream::try_stream! {
            let mut last = None;
            loop {
                let mut rows = service
                    .store
                    .metrics_after(id, request.system, last.as_ref())
                    .await?;
                for series in rows.chunk_by(|a, b| a.name == b.name) {
                    let points = series.iter().map(|row| row.point).collect();
                    yield MetricSeries { name: series[0].name.clone(), points };
                }
                last = rows.pop();
                if last.is_none() {
                    break;
                }
            }
        })
    }

    pub async fn read_charts(
        &self,
        request: ReadChartsRequest,
    ) -> Result<ReadChartsResponse, Error> {
        let ReadChartsRequest {
            workspace,
            name,
            attempt,
            system,
            charts: wanted,
            buckets,
        } = request;
        if wanted.len() > MAX_CHARTS {
            return Err(Error::invalid(format!(
                "one call reads at most {MAX_CHARTS} charts"
            )));
        }
        let run = self.run_reader.find(&workspace, &name).await?;
        let id = attempt_id(&run, attempt)?;
        let buckets = if buckets == 0 {
            DEFAULT_BUCKETS
        } else {
            buckets.min(MAX_BUCKETS)
        };
        let buckets = (buckets as usize).min(MAX_BUCKETS_IN_ALL / wanted.len().max(1));

        let mut charts = Vec::new();
        for ChartRequest {
            metric,
            marks,
            steps,
            timestamps,
        } in wanted
        {
            if marks.len() > 2 * MAX_NODES as usize {
                return Err(Error::invalid("`marks` is not one that ReadCharts gave"));
            }
            let mut cursor = MetricCursor::new(marks);
            let mut thinning = Thinning::new(buckets);
            let holds = |span: Option<Span>, at| {
                span.is_none_or(|span| (span.first..=span.last).contains(&at))
            };
            let add = |point: MetricPoint| {
                if holds(steps, point.step) && holds(timestamps, point.timestamp) {
                    thinning.add(point);
                }
            };
            self.store
                .each_new_point((id, system, &metric), &mut cursor, add)
                .await?;
            charts.push(Chart {
                metric,
                points: thinning.points(),
                count: thinning.count,
                marks: cursor.into_list(),
            });
        }
        Ok(ReadChartsResponse { charts })
    }
}
