//! Reading a run's logs, metrics and files.

mod files;
mod follow;
mod logs;
mod metrics;
mod thinning;

use std::sync::Arc;

use runyard_proto::LogPosition;
use runyard_store::{LogKey, Store, logs::Logs};

use super::{reader::RunReader, view::RunViews};
use crate::{cluster::notifications::Notifications, error::Error, term::Term};

pub(crate) struct RunResults {
    pub term: Term,
    pub store: Store,
    pub logs: Arc<Logs>,
    pub notifications: Arc<Notifications>,
    pub run_reader: Arc<RunReader>,
    pub run_views: Arc<RunViews>,
}

fn position(run: &str, key: LogKey, offset: u64) -> LogPosition {
    LogPosition {
        run: run.into(),
        attempt: key.attempt,
        rank: key.rank,
        stream: key.stream.into(),
        offset,
    }
}

fn part_is_missing(run: &str) -> Error {
    Error::data_loss(format!(
        "a part of the log of {run} is missing from the store"
    ))
}
