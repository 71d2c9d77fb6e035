//! Metrics, thinned for drawing.

use runyard_proto::{Chart, ChartRequest, MAX_NODES, MetricPoint, ReadChartsRequest, Span};
use runyard_store::MetricCursor;

use super::{ViewsApi, thinning::Thinning};
use crate::{
    error::{Error, OrUnavailable},
    services::runs::reader::attempt_id,
};

const MAX_CHARTS: usize = 200;
const DEFAULT_BUCKETS: u32 = 500;
const MAX_BUCKETS: u32 = 2000;
/// In one reply, so that it fits a message.
const MAX_BUCKETS_IN_ALL: usize = 150_000;

impl ViewsApi {
    pub(super) async fn charts(&self, request: ReadChartsRequest) -> Result<Vec<Chart>, Error> {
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
                .await
                .or_unavailable()?;
            charts.push(Chart {
                metric,
                points: thinning.points(),
                count: thinning.count,
                marks: cursor.into_list(),
            });
        }
        Ok(charts)
    }
}
