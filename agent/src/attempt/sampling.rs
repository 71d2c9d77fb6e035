//! What a running command uses, recorded as system metrics.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use runyard_proto::{MetricPoint, MetricRecord, record::Record, unix_millis};

use super::Attempt;
use crate::{
    machine,
    runtime::{Sandbox, Usage},
};

/// Soon enough that a short run has a sample, and late enough that a trivial one pays for none.
const FIRST_SAMPLE: Duration = Duration::from_secs(1);

impl Attempt {
    pub(super) async fn sample(&self, sandbox: &Sandbox<'_>) -> Infallible {
        let interval = Duration::from_millis(self.work.sample_milliseconds.into()).max(FIRST_SAMPLE);
        let mut step = self.spool.next_system_step();
        // An adopted command has used CPU time that belongs to no interval of this agent's.
        let mut previous = (step == 0).then(|| (Instant::now(), Usage::default()));
        tokio::time::sleep(FIRST_SAMPLE).await;
        loop {
            if let Some(usage) = sandbox.usage().await {
                let mut values = vec![
                    ("memory_bytes".to_owned(), usage.memory as f64),
                    ("disk_read_bytes".into(), usage.disk_read as f64),
                    ("disk_written_bytes".into(), usage.disk_written as f64),
                    ("disk_free_bytes".into(), machine::disk_space(&self.folder.root).0 as f64),
                ];
                if let Some((at, before)) = previous.replace((Instant::now(), usage)) {
                    values.push((
                        "cpus".into(),
                        usage.cpu_time.saturating_sub(before.cpu_time).div_duration_f64(at.elapsed()),
                    ));
                }
                values.extend(self.gpu_values());
                let timestamp = unix_millis();
                let record = |(name, value)| {
                    Record::Metric(MetricRecord {
                        name,
                        point: Some(MetricPoint { step, value, timestamp }),
                        system: true,
                    })
                };
                if let Err(error) = self.spool.append(values.into_iter().map(record).collect()) {
                    tracing::warn!(%error, "cannot record a sample");
                }
                step += 1;
            }
            tokio::time::sleep(interval).await;
        }
    }

    /// Numbered as the command sees them.
    fn gpu_values(&self) -> Vec<(String, f64)> {
        let uuids = self.assigned.borrow().as_ref().map(|assignment| assignment.gpu_uuids.clone()).unwrap_or_default();
        let usages =
            uuids.iter().enumerate().filter_map(|(index, uuid)| Some((index, self.node.machine.gpu_usage(uuid)?)));
        let values = usages.flat_map(|(index, usage)| {
            [
                (format!("gpu_{index}_utilization_percent"), usage.utilization_percent.into()),
                (format!("gpu_{index}_memory_bytes"), usage.memory as f64),
            ]
        });
        values.collect()
    }
}
