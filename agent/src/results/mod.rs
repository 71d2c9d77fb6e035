//! Getting an attempt's logs, metrics and files to the scheduler. All wait on the node's disk until they are stored.

mod logs;
mod mlflow;
mod outputs;
mod records;
mod spool;
mod tracking;

pub(crate) use self::{
    logs::ship_log,
    outputs::{collect_outputs, sync_logs_folder},
    records::ship_records,
    spool::Spool,
    tracking::{Tracking, experiment_id},
};
