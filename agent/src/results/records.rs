//! Shipping the spool. An adopting agent starts from its beginning, since the scheduler ignores repeats.

use std::{collections::BTreeMap, fs, time::Duration};

use runyard_client::{BlobSource, upload_blobs};
use runyard_proto::{FileRecord, Record, StoreRecordsRequest, record};
use tokio_util::sync::CancellationToken;

use crate::{attempt::Attempt, retry::persistently};

/// Each call costs the scheduler a commit, so a script that logs in a tight loop gets batches.
const SHORTEST_GAP: Duration = Duration::from_millis(100);

/// Returns once `ended` is set and every record is stored.
pub(crate) async fn ship_records(attempt: &Attempt, ended: &CancellationToken) -> anyhow::Result<()> {
    let (mut length, mut offset) = (attempt.spool.length(), 0);
    loop {
        let is_last_pass = ended.is_cancelled();
        let end = *length.borrow_and_update();
        while offset < end {
            let (records, next) = attempt.spool.read(offset, end)?;
            anyhow::ensure!(next > offset, "the spool is damaged at byte {offset}");
            store(attempt, records).await?;
            offset = next;
        }
        if is_last_pass {
            return Ok(());
        }
        ended.run_until_cancelled(async { tokio::join!(length.changed(), tokio::time::sleep(SHORTEST_GAP)) }).await;
    }
}

async fn store(attempt: &Attempt, records: Vec<Record>) -> anyhow::Result<()> {
    let connection = &attempt.node.connection;
    let mut blobs = BTreeMap::new();
    for record in &records {
        if let Some(record::Record::File(FileRecord { file: Some(file), .. })) = &record.record {
            blobs.insert(
                file.hash.clone(),
                BlobSource::File { path: attempt.spool.staged(&file.hash), size: file.size },
            );
        }
    }
    if !blobs.is_empty() {
        let activity = attempt.reporter.activity("uploading its files");
        persistently(|| upload_blobs(connection, &blobs, activity.on_progress())).await?;
    }
    let request = StoreRecordsRequest { id: Some(attempt.folder.id), records };
    persistently(|| async { connection.agents().store_records(request.clone()).await }).await?;
    for hash in blobs.keys() {
        // A later record of the same content finds it stored, and needs no file.
        let _ = fs::remove_file(attempt.spool.staged(hash));
    }
    Ok(())
}
