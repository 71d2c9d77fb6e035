//! The planner's figures for Prometheus.

use crate::{cluster::planner_handle::PlannerHandle, metrics::GaugeSnapshot};

pub(crate) struct Gauges {
    pub planner: PlannerHandle,
}

impl Gauges {
    /// `None` while the scheduler is stopping.
    pub async fn read(&self) -> Option<GaugeSnapshot> {
        self.planner.read(GaugeSnapshot::take).await.ok()
    }
}
