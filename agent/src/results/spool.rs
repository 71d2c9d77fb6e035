//! An append-only file of an attempt's metrics, parameters, tags and files, so that the command never waits for
//! the scheduler. A record's sequence number is its offset.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use runyard_proto::{KeyValue, MetricPoint, Record, record};
use tempfile::{NamedTempFile, TempPath};
use tokio::sync::watch;

use crate::{attempt_folder::Folder, run_log::RunLog};

/// Far more than any one record.
const BATCH_BYTES: usize = 512 << 10;
/// Ten of MLflow's largest batches.
const MAX_UNANSWERED: usize = 10_000;

pub(crate) struct Spool {
    file: File,
    /// How much of the spool is stored, as eight bytes.
    shipped: PathBuf,
    /// Files that records name, by hash, until they are uploaded.
    staged: PathBuf,
    /// By hash, how many records that have not been shipped need the staged file.
    needed: Mutex<HashMap<String, u32>>,
    summary: Mutex<Summary>,
    length: watch::Sender<u64>,
    stored: watch::Sender<u64>,
    /// The scheduler has refused some of it for good.
    has_been_refused: AtomicBool,
    /// Held while the command's files are collected, and set once that has been done for the last time.
    pub(super) is_collected: Mutex<bool>,
}

/// What an MLflow client can read back.
#[derive(Default)]
pub(super) struct Summary {
    pub parameters: BTreeMap<String, String>,
    pub tags: BTreeMap<String, String>,
    pub removed_tags: HashSet<String>,
    pub latest_metrics: BTreeMap<String, MetricPoint>,
    pub label_bytes: usize,
    next_system_step: i64,
    /// How many metrics, parameters and tags the command has logged.
    logged: u64,
    /// The last metrics that an earlier agent kept. It may have died before it answered, and the client then repeats them.
    unanswered: HashSet<Vec<u8>>,
}

fn identity(record: &record::Record) -> Option<Vec<u8>> {
    match record {
        record::Record::Metric(metric) if !metric.system => Some(metric.encode_to_vec()),
        _ => None,
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    File::options()
        .create(true)
        .truncate(false)
        .read(true)
        .write(true)
        .open(path)
}

impl Summary {
    fn note(&mut self, record: record::Record) {
        let mut put = |labels: &mut BTreeMap<String, String>, label: KeyValue| {
            let key_bytes = label.key.len();
            self.label_bytes += key_bytes + label.value.len();
            self.label_bytes -= labels
                .insert(label.key, label.value)
                .map_or(0, |old| key_bytes + old.len());
        };
        let is_logged_by_command = match &record {
            record::Record::Metric(metric) => !metric.system,
            record::Record::Parameter(_) | record::Record::Tag(_) => true,
            _ => false,
        };
        if is_logged_by_command {
            self.logged += 1;
        }
        match record {
            record::Record::Parameter(parameter) => put(&mut self.parameters, parameter),
            record::Record::Tag(tag) => put(&mut self.tags, tag),
            record::Record::RemovedTag(key) => {
                self.label_bytes -= self
                    .tags
                    .remove(&key)
                    .map_or(0, |old| key.len() + old.len());
                self.removed_tags.insert(key);
            }
            record::Record::Metric(metric) if metric.system => {
                self.next_system_step = metric.point.unwrap_or_default().step + 1
            }
            record::Record::Metric(metric) => {
                let point = metric.point.unwrap_or_default();
                let latest = self.latest_metrics.entry(metric.name).or_insert(point);
                if runyard_mlflow::is_later(&point, latest) {
                    *latest = point;
                }
            }
            _ => {}
        }
    }
}

impl Spool {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        let spool = Self {
            file: open_or_create(&folder.root.join("spool"))?,
            shipped: folder.root.join("shipped"),
            staged: folder.root.join("staged"),
            needed: Mutex::default(),
            summary: Mutex::default(),
            length: watch::Sender::new(0),
            stored: watch::Sender::new(0),
            has_been_refused: AtomicBool::new(false),
            is_collected: Mutex::default(),
        };

        let on_disk = spool.file.metadata()?.len();
        let mut length = 0;
        let mut last = VecDeque::new();
        loop {
            let (records, next) = spool.read(length, on_disk)?;
            if next <= length {
                break;
            }
            for record in records.into_iter().flat_map(|record| record.record) {
                if let Some(metric) = identity(&record) {
                    last.push_back(metric);
                }
                last.drain(..last.len().saturating_sub(MAX_UNANSWERED));
                spool.summary().note(record);
            }
            length = next;
        }
        spool.summary().unanswered = last.into_iter().collect();
        // A crash may have left half a record, which nobody was told had been kept.
        spool.file.set_len(length)?;
        spool.length.send_replace(length);
        spool.stored.send_replace(spool.shipped());
        Ok(spool)
    }

    pub(super) fn shipped(&self) -> u64 {
        let bytes = fs::read(&self.shipped)
            .ok()
            .and_then(|bytes| bytes.try_into().ok());
        bytes
            .map_or(0, u64::from_le_bytes)
            .min(*self.length.borrow())
    }

    pub(super) fn note_shipped(&self, offset: u64) {
        // If the offset is not stored, an adopting agent only sends more again, and so meets the refusal too.
        if !self.has_been_refused() {
            let _ = open_or_create(&self.shipped)
                .and_then(|file| file.write_all_at(&offset.to_le_bytes(), 0));
        }
        self.stored.send_replace(offset);
    }

    pub(super) fn note_refusal(&self) {
        self.has_been_refused.store(true, Ordering::Relaxed);
    }

    pub(super) fn has_been_refused(&self) -> bool {
        self.has_been_refused.load(Ordering::Relaxed)
    }

    /// Returns once the scheduler has taken or refused all that is in the spool now.
    pub(super) async fn drained(&self) {
        let length = *self.length.borrow();
        let _ = self
            .stored
            .subscribe()
            .wait_for(|stored| *stored >= length)
            .await;
    }

    pub fn append(&self, mut records: Vec<record::Record>) -> io::Result<()> {
        let mut summary = self.summary();
        if !summary.unanswered.is_empty() {
            records.retain(|record| {
                identity(record).is_none_or(|metric| !summary.unanswered.contains(&metric))
            });
        }

        let start = *self.length.borrow();
        let mut bytes = Vec::new();
        for record in &records {
            Record {
                sequence: start + bytes.len() as u64,
                record: Some(record.clone()),
            }
            .encode_length_delimited(&mut bytes)?;
        }
        if let Err(error) = self.file.write_all_at(&bytes, start) {
            let _ = self.file.set_len(start);
            return Err(error);
        }
        for record in records {
            summary.note(record);
        }
        self.length.send_replace(start + bytes.len() as u64);
        Ok(())
    }

    /// Adds to the run's warnings, and to its log. A later warning with the same key replaces this one.
    pub fn warn(&self, log: &RunLog, key: &str, warning: String) {
        log.write_line(&warning);
        let warning = KeyValue {
            key: key.into(),
            value: log.without_secrets(&warning),
        };
        if let Err(error) = self.append(vec![record::Record::Warning(warning)]) {
            tracing::warn!(%error, "cannot record a warning");
        }
    }

    /// Some whole records between the two offsets, and the offset after them.
    pub(super) fn read(&self, start: u64, end: u64) -> io::Result<(Vec<Record>, u64)> {
        let mut bytes = vec![0; (end - start).min(BATCH_BYTES as u64) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        let mut records = Vec::new();
        let mut rest = bytes.as_slice();
        let mut next = start;
        while let Ok(record) = Record::decode_length_delimited(&mut rest) {
            records.push(record);
            next = start + (bytes.len() - rest.len()) as u64;
        }
        Ok((records, next))
    }

    pub(super) fn length(&self) -> watch::Receiver<u64> {
        self.length.subscribe()
    }

    pub(super) fn summary(&self) -> MutexGuard<'_, Summary> {
        self.summary.lock()
    }

    pub fn logged(&self) -> u64 {
        self.summary().logged
    }

    pub fn next_system_step(&self) -> i64 {
        self.summary().next_system_step
    }

    pub(super) fn staged(&self, hash: &str) -> PathBuf {
        self.staged.join(hash)
    }

    pub(super) fn keep_staged(&self, hash: &str, content: TempPath) -> io::Result<()> {
        let mut needed = self.needed.lock();
        // Renaming one link of a file onto another leaves both, so the drop of `content` must still remove it.
        fs::rename(&content, self.staged(hash))?;
        *needed.entry(hash.into()).or_default() += 1;
        Ok(())
    }

    /// Call this for a record that has been shipped. If no other record needs its file, `dispose` gets the file.
    pub(super) fn release_staged(&self, hash: &str, dispose: impl FnOnce(PathBuf)) {
        let mut needed = self.needed.lock();
        match needed.remove(hash) {
            Some(count @ 2..) => {
                needed.insert(hash.into(), count - 1);
            }
            _ => dispose(self.staged(hash)),
        }
    }

    pub(super) fn temporary_file(&self) -> io::Result<NamedTempFile> {
        // Not with its parents, or a thread that outlives the attempt would bring its folder back.
        match fs::create_dir(&self.staged) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => NamedTempFile::new_in(&self.staged),
        }
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn a_reopened_spool_remembers_all_but_a_torn_record() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder {
            root: root.path().into(),
            ..Folder::default()
        };
        let parameter = |key: &str| {
            record::Record::Parameter(KeyValue {
                key: key.into(),
                value: "v".repeat(1000),
            })
        };
        let spool = Spool::open(&folder).unwrap();
        spool
            .append((0..1000).map(|key| parameter(&key.to_string())).collect())
            .unwrap();
        spool.file.set_len(*spool.length.borrow() - 1).unwrap();

        let reopened = Spool::open(&folder).unwrap();
        assert_eq!(reopened.summary().parameters.len(), 999);
        let before = *reopened.length.borrow();
        reopened.append(vec![parameter("next")]).unwrap();
        let (records, _) = reopened.read(before, *reopened.length.borrow()).unwrap();
        assert_eq!(
            records,
            [Record {
                sequence: before,
                record: Some(parameter("next"))
            }]
        );
    }

    #[test]
    fn a_metric_that_a_client_repeats_to_the_next_agent_is_kept_once() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder {
            root: root.path().into(),
            ..Folder::default()
        };
        let metric = |step| {
            let point = Some(MetricPoint {
                step,
                value: f64::NAN,
                timestamp: 7,
            });
            record::Record::Metric(runyard_proto::MetricRecord {
                name: "loss".into(),
                point,
                ..Default::default()
            })
        };
        Spool::open(&folder)
            .unwrap()
            .append(vec![metric(1), metric(2)])
            .unwrap();
        let reopened = Spool::open(&folder).unwrap();
        reopened.append(vec![metric(2), metric(3)]).unwrap();
        assert_eq!(
            reopened.read(0, *reopened.length.borrow()).unwrap().0.len(),
            3
        );
    }
}
