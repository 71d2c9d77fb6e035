//! Getting an attempt's logs, metrics and files to the scheduler. All wait on the node's disk until they are stored.

mod bucket_upload;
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
mod unstored;
mod upload_index;
mod walk;
mod workdir;

use runyard_proto::{Port, Work};

pub(crate) use self::{
    checkpoints::Checkpoints,
    closings::Closings,
    forwarding::Forwarder,
    home::Home,
    logs::LogShipper,
    outputs::FinalUpload,
    publishing::Publisher,
    records::RecordShipper,
    spool::Spool,
    tracking::Tracking,
    unstored::{Unstored, keep_unstored_files},
};

fn outputs_of(work: &Work) -> &[Port] {
    work.command
        .as_ref()
        .map_or(&[], |command| &command.outputs)
}

fn node_count(work: &Work) -> u32 {
    work.command
        .as_ref()
        .map_or(1, |command| command.layout().nodes)
}
