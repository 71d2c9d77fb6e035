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

use runyard_client::{BlobSource, Connection, OnProgress, upload_blobs};
use runyard_proto::{AttemptId, FileRecord, Record, StoreRecordsRequest, WORKDIR_OUTPUT, record};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use super::Spool;
use crate::{cache::Cache, reporter::Reporter, retry::retry_forever};

/// Each call costs the scheduler a commit, so a script that logs in a tight loop gets batches.
const MIN_GAP: Duration = Duration::from_millis(100);

pub(crate) struct RecordShipper<'a> {
    pub id: AttemptId,
    pub cache: &'a Cache,
    pub connection: &'a Connection,
    pub spool: &'a Spool,
    pub reporter: &'a Reporter,
    /// A later step may need the named outputs, so they go into the cache once they are shipped.
    pub caches_outputs: bool,
}

impl RecordShipper<'_> {
    /// Returns once `ended` is set and every record is stored or refused. One refusal does not keep the rest back.
    pub async fn ship_records(&self, ended: &CancellationToken) -> anyhow::Result<()> {
        let mut length = self.spool.length();
        let mut offset = self.spool.shipped();
        let mut result = Ok(());
        loop {
            let is_last_pass = ended.is_cancelled();
            let end = *length.borrow_and_update();
            while offset < end {
                let (next, shipped) = match self.spool.read(offset, end) {
                    Ok((records, next)) if next > offset => (next, self.ship(records).await),
                    Ok(_) => (
                        end,
                        Err(anyhow::anyhow!("the spool is damaged at byte {offset}")),
                    ),
                    Err(error) => (end, Err(error.into())),
                };
                if shipped.is_err() {
                    self.spool.note_refusal();
                }
                result = result.and(shipped);
                offset = next;
                self.spool.note_shipped(offset);
                self.reporter.note_headway();
            }
            if is_last_pass {
                return result;
            }
            let next_batch = async { tokio::join!(length.changed(), tokio::time::sleep(MIN_GAP)) };
            ended.run_until_cancelled(next_batch).await;
        }
    }

    async fn ship(&self, records: Vec<Record>) -> anyhow::Result<()> {
        let mut blobs = BTreeMap::new();
        let mut files = Vec::new();
        for record in &records {
            let Some(record::Record::File(FileRecord {
                output,
                file: Some(file),
                grown_from,
                ..
            })) = &record.record
            else {
                continue;
            };
            if !file.is_regular() {
                continue;
            }
            let path = self.spool.staged(&file.hash);
            let size = file.size;
            let source = match grown_from.clone() {
                Some(base) => BlobSource::GrownFile { path, size, base },
                None => BlobSource::File { path, size },
            };
            blobs.insert(file.hash.clone(), source);
            let is_wanted_here =
                self.caches_outputs && !output.is_empty() && output != WORKDIR_OUTPUT;
            files.push((file.clone(), is_wanted_here));
        }

        self.store(records, &blobs).await?;
        for (file, is_wanted_here) in files {
            self.spool.release_staged(&file.hash, |staged| {
                if is_wanted_here {
                    self.cache.keep_output(&file, staged.clone());
                }
                let _ = fs::remove_file(staged);
            });
        }
        Ok(())
    }

    async fn store(
        &self,
        records: Vec<Record>,
        blobs: &BTreeMap<String, BlobSource>,
    ) -> anyhow::Result<()> {
        let connection = self.connection;
        let activity = (!blobs.is_empty()).then(|| self.reporter.activity("uploading its files"));
        let show = activity.as_ref().map(|activity| activity.on_progress());
        let reporter = self.reporter.clone();
        let furthest = AtomicU64::new(0);
        let on_progress: OnProgress = Arc::new(move |done, total| {
            if let Some(show) = &show {
                show(done, total);
            }
            // Sending the same bytes again and again is no headway.
            if furthest.fetch_max(done, Ordering::Relaxed) < done {
                reporter.note_headway();
            }
        });
        let request = StoreRecordsRequest {
            id: Some(self.id),
            records,
        };
        let upload_and_store = || async {
            upload_blobs(connection, blobs, on_progress.clone()).await?;
            let stored = connection.agents().store_records(request.clone()).await;
            // A blob can be collected in between, and is then uploaded again.
            let as_transient = |status: Status| {
                if status.code() == Code::NotFound {
                    Status::unavailable(status.message())
                } else {
                    status
                }
            };
            anyhow::Ok(stored.map_err(as_transient)?)
        };
        retry_forever(upload_and_store).await?;
        Ok(())
    }
}
