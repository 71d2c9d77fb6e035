//! Shipping the spool. An adopting agent may send some records again, which the scheduler ignores.

use std::{
    collections::BTreeMap,
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use runyard_client::{BlobSource, OnProgress, upload_blobs};
use runyard_proto::{FileRecord, Record, StoreRecordsRequest, record};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use crate::{attempt::Attempt, retry::persistently};

/// Each call costs the scheduler a commit, so a script that logs in a tight loop gets batches.
const SHORTEST_GAP: Duration = Duration::from_millis(100);

/// Returns once `ended` is set and every record is stored.
pub(crate) async fn ship_records(attempt: &Attempt, ended: &CancellationToken) -> anyhow::Result<()> {
    let (mut length, mut offset) = (attempt.spool.length(), attempt.spool.shipped());
    loop {
        let is_last_pass = ended.is_cancelled();
        let end = *length.borrow_and_update();
        while offset < end {
            let (records, next) = attempt.spool.read(offset, end)?;
            anyhow::ensure!(next > offset, "the spool is damaged at byte {offset}");
            let blobs = blobs_of(attempt, &records);
            let outputs =
                records.iter().filter(|_| attempt.work.caches_outputs).filter_map(output_hash).collect::<Vec<_>>();
            store(attempt, records, &blobs).await?;
            for hash in outputs {
                attempt.node.cache.keep_output(&hash, attempt.spool.staged(&hash));
            }
            offset = next;
            attempt.spool.note_shipped(offset);
            attempt.reporter.note_headway();
            for hash in blobs.keys() {
                // A later record of the same content finds it stored, and needs no file.
                let _ = fs::remove_file(attempt.spool.staged(hash));
            }
        }
        if is_last_pass {
            return Ok(());
        }
        ended.run_until_cancelled(async { tokio::join!(length.changed(), tokio::time::sleep(SHORTEST_GAP)) }).await;
    }
}

fn blobs_of(attempt: &Attempt, records: &[Record]) -> BTreeMap<String, BlobSource> {
    let blob = |record: &Record| match &record.record {
        Some(record::Record::File(FileRecord { file: Some(file), .. })) => {
            Some((file.hash.clone(), BlobSource::File { path: attempt.spool.staged(&file.hash), size: file.size }))
        }
        _ => None,
    };
    records.iter().filter_map(blob).collect()
}

fn output_hash(record: &Record) -> Option<String> {
    match &record.record {
        Some(record::Record::File(FileRecord { output, file: Some(file) })) if !output.is_empty() => {
            Some(file.hash.clone())
        }
        _ => None,
    }
}

async fn store(attempt: &Attempt, records: Vec<Record>, blobs: &BTreeMap<String, BlobSource>) -> anyhow::Result<()> {
    let connection = &attempt.node.connection;
    let activity = (!blobs.is_empty()).then(|| attempt.reporter.activity("uploading its files"));
    let (show, reporter, furthest) =
        (activity.as_ref().map(|it| it.on_progress()), attempt.reporter.clone(), AtomicU64::new(0));
    let on_progress: OnProgress = Arc::new(move |done, total| {
        show.iter().for_each(|show| show(done, total));
        // Sending the same bytes again and again is no headway.
        if furthest.fetch_max(done, Ordering::Relaxed) < done {
            reporter.note_headway();
        }
    });
    let request = StoreRecordsRequest { id: Some(attempt.folder.id), records };
    let upload_and_store = || async {
        upload_blobs(connection, blobs, on_progress.clone()).await?;
        let stored = connection.agents().store_records(request.clone()).await;
        // A blob can be collected in between, and is then uploaded again.
        let as_transient = |status: Status| {
            if status.code() == Code::NotFound { Status::unavailable(status.message()) } else { status }
        };
        anyhow::Ok(stored.map_err(as_transient)?)
    };
    persistently(upload_and_store).await.map(drop)
}
