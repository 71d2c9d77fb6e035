//! What a command is given: its code, its inputs from the scheduler and from URLs, and its places on mounted shares.

mod bucket;
mod download;
mod shares;
mod staging;
mod web;

pub(crate) use self::{
    download::Downloader,
    shares::ShareMounts,
    staging::{INPUTS_MOUNT, Paths, Staging},
};
