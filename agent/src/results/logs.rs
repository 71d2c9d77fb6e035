//! Shipping a log file from whatever offset the scheduler names.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use runyard_proto::{AppendLogRequest, AppendLogResponse, blob::CHUNK_BYTES};
use rustix::fs::{FallocateFlags, SeekFrom};
use tokio_util::sync::CancellationToken;

use crate::{
    attempt::{Attempt, Log},
    files, machine,
    retry::retry_forever,
};

/// Followers get bytes at once. This is only how long those may wait to be made durable.
const FLUSH_AFTER: Duration = Duration::from_secs(3);
/// A burst of short lines should not become a call for each.
const MIN_GAP: Duration = Duration::from_millis(10);
/// The end of the log is kept, for explaining a failure. What is stored before that is freed in steps of this size.
const KEPT_BYTES: u64 = 16 << 20;
const KEPT_ON_A_FULL_DISK: u64 = 256 << 10;

/// Returns once `ended` is set and the whole log is stored.
pub(crate) async fn ship_log(
    attempt: &Attempt,
    log: &Log,
    ended: &CancellationToken,
) -> anyhow::Result<()> {
    let (file, stream, rank) = (
        Arc::new(files::open_without_following(&log.path)?),
        log.stream,
        log.rank,
    );
    let mut changes = attempt
        .node
        .watcher
        .watch(&attempt.folder.log_folder(stream));
    let append = async |offset, data: Bytes, flush| {
        let request = AppendLogRequest {
            id: Some(attempt.folder.id),
            stream: stream.into(),
            rank,
            offset,
            data,
            flush,
        };
        let call = || async {
            attempt
                .node
                .connection
                .agents()
                .append_log(request.clone())
                .await
        };
        retry_forever(call).await.map(tonic::Response::into_inner)
    };
    // An adopted log may have been shipped, and freed, in part.
    let mut at = if file.metadata()?.len() > 0 {
        append(0, Bytes::new(), false).await?
    } else {
        AppendLogResponse::default()
    };
    let (mut unstored_since, mut freed, mut reported_gap) = (None, 0, 0);
    loop {
        let is_tight =
            at.stored > 2 * KEPT_ON_A_FULL_DISK && machine::disk_is_low(&attempt.folder.root);
        let kept = if is_tight {
            KEPT_ON_A_FULL_DISK
        } else {
            KEPT_BYTES
        };
        if at.stored >= freed + 2 * kept {
            freed = at.stored - kept;
            let _ = rustix::fs::fallocate(
                &*file,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                0,
                freed,
            );
        }
        let is_last_pass = ended.is_cancelled();
        let length = file.metadata()?.len();
        let kept_from = rustix::fs::seek(&*file, SeekFrom::Data(at.received)).unwrap_or(0);
        if kept_from > at.received.max(reported_gap) {
            reported_gap = kept_from;
            let gap = format!("Bytes {} to {kept_from} of the log", at.received);
            attempt.log_system(format!(
                "{gap} read as zeros: the scheduler had stored them, and was then restored from a backup."
            ));
        }
        let data = read(&file, at.received, length).await?;
        let reaches_end = at.received + data.len() as u64 >= length;
        let flush = (is_last_pass && reaches_end)
            || unstored_since.is_some_and(|since: Instant| since.elapsed() >= FLUSH_AFTER);
        if !data.is_empty() || (flush && at.stored < at.received) {
            let stored_before = at.stored;
            at = append(at.received, data, flush).await?;
            if at.stored > stored_before {
                attempt.reporter.note_headway();
            }
            unstored_since =
                (at.stored < at.received).then(|| unstored_since.unwrap_or_else(Instant::now));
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

async fn read(file: &Arc<File>, offset: u64, length: u64) -> std::io::Result<Bytes> {
    let (file, wanted) = (
        file.clone(),
        length.saturating_sub(offset).min(CHUNK_BYTES as u64) as usize,
    );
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
