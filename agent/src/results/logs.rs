//! Shipping a log file from whatever offset the scheduler names.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use runyard_client::Connection;
use runyard_proto::{AppendLogRequest, AppendLogResponse, blob::CHUNK_BYTES};
use rustix::fs::{FallocateFlags, SeekFrom};
use tokio_util::sync::CancellationToken;

use crate::{
    attempt_folder::{Folder, Log},
    files, machine,
    reporter::Reporter,
    retry::retry_forever,
    run_log::RunLog,
    watcher::Watcher,
};

/// Followers get bytes at once. This is only how long those may wait to be made durable.
const FLUSH_AFTER: Duration = Duration::from_secs(3);
/// A burst of short lines should not become a call for each.
const MIN_GAP: Duration = Duration::from_millis(10);
/// The end of the log is kept, for explaining a failure. What is stored before that is freed in steps of this size.
const KEPT_BYTES: u64 = 16 << 20;
const KEPT_ON_A_FULL_DISK: u64 = 256 << 10;

pub(crate) struct LogShipper<'a> {
    pub connection: &'a Connection,
    pub watcher: &'a Watcher,
    pub folder: &'a Folder,
    pub reporter: &'a Reporter,
    pub log: &'a RunLog,
}

impl LogShipper<'_> {
    /// Returns once `ended` is set and the whole log is stored.
    pub async fn ship_log(&self, log: &Log, ended: &CancellationToken) -> anyhow::Result<()> {
        let file = Arc::new(files::open_without_following(&log.path)?);
        let stream = log.stream;
        let rank = log.rank;
        let mut changes = self.watcher.watch(&self.folder.log_folder(stream));
        let append = async |offset, data: Bytes, flush| {
            let request = AppendLogRequest {
                id: Some(self.folder.id),
                stream: stream.into(),
                rank,
                offset,
                data,
                flush,
            };
            let call = || async { self.connection.agents().append_log(request.clone()).await };
            retry_forever(call).await.map(tonic::Response::into_inner)
        };

        // An adopted log may have been shipped, and freed, in part.
        let mut offsets = if file.metadata()?.len() > 0 {
            append(0, Bytes::new(), false).await?
        } else {
            AppendLogResponse::default()
        };
        let mut unstored_since = None;
        let mut freed = 0;
        let mut reported_gap = 0;
        loop {
            free_stored_part(&file, &self.folder.root, offsets.stored, &mut freed);
            let is_last_pass = ended.is_cancelled();
            let length = file.metadata()?.len();
            let kept_from = rustix::fs::seek(&*file, SeekFrom::Data(offsets.received)).unwrap_or(0);
            if kept_from > offsets.received.max(reported_gap) {
                reported_gap = kept_from;
                let gap = format!("Bytes {} to {kept_from} of the log", offsets.received);
                self.log.write_line(format!(
                    "{gap} read as zeros: the scheduler had stored them, and was then restored from a backup."
                ));
            }

            let data = read(&file, offsets.received, length).await?;
            let reaches_end = offsets.received + data.len() as u64 >= length;
            let flush = (is_last_pass && reaches_end)
                || unstored_since.is_some_and(|since: Instant| since.elapsed() >= FLUSH_AFTER);
            if !data.is_empty() || (flush && offsets.stored < offsets.received) {
                let stored_before = offsets.stored;
                offsets = append(offsets.received, data, flush).await?;
                if offsets.stored > stored_before {
                    self.reporter.note_headway();
                }
                unstored_since = (offsets.stored < offsets.received)
                    .then(|| unstored_since.unwrap_or_else(Instant::now));
                if reaches_end {
                    ended.run_until_cancelled(tokio::time::sleep(MIN_GAP)).await;
                }
            } else if is_last_pass {
                return Ok(());
            } else {
                ended.run_until_cancelled(changes.next()).await;
            }
        }
    }
}

/// Gives back the disk space of what the scheduler has stored, but for its end. `freed` is how far that has got.
fn free_stored_part(file: &File, folder: &Path, stored: u64, freed: &mut u64) {
    let is_tight = stored > 2 * KEPT_ON_A_FULL_DISK && machine::disk_is_low(folder);
    let kept = if is_tight {
        KEPT_ON_A_FULL_DISK
    } else {
        KEPT_BYTES
    };
    if stored >= *freed + 2 * kept {
        *freed = stored - kept;
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(file, flags, 0, *freed);
    }
}

async fn read(file: &Arc<File>, offset: u64, length: u64) -> std::io::Result<Bytes> {
    let file = file.clone();
    let wanted = length.saturating_sub(offset).min(CHUNK_BYTES as u64) as usize;
    if wanted == 0 {
        return Ok(Bytes::new());
    }
    files::blocking(move || {
        let mut data = vec![0; wanted];
        let count = file.read_at(&mut data, offset)?;
        data.truncate(count);
        Ok(data.into())
    })
    .await
}
