//! Getting an attempt's logs, metrics and files to the scheduler. All wait on the node's disk until they are stored.

mod checkpoints;
mod closings;
mod code;
mod collector;
mod experiment;
mod forwarding;
mod home;
mod logs;
mod open_files;
mod outputs;
mod publishing;
mod records;
mod shares;
mod spool;
mod tracking;
mod unfinished;
mod upload_index;
mod walk;
mod workdir;

pub(crate) use self::{
    checkpoints::{keep_saved, restore_outputs, watch_closings},
    closings::Closings,
    code::{code_time, note_code},
    home::Home,
    logs::ship_log,
    outputs::collect_outputs,
    publishing::{claim_places, clear_shares},
    records::ship_records,
    spool::Spool,
    tracking::Tracking,
};
