//! Getting an attempt's logs, metrics and files to the scheduler. All wait on the node's disk until they are stored.

mod checkpoints;
mod collector;
mod experiment;
mod forwarding;
mod home;
mod ledger;
mod logs;
mod outputs;
mod records;
mod spool;
mod tracking;

pub(crate) use self::{
    checkpoints::{restore_outputs, save_outputs},
    home::Home,
    logs::ship_log,
    outputs::{collect_outputs, sync_logs_folder},
    records::ship_records,
    spool::Spool,
    tracking::Tracking,
};
