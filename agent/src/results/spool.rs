//! An append-only file of an attempt's metrics, parameters, tags and files, so that the command never waits for
//! the scheduler. A record's sequence number is its offset.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Mutex, MutexGuard, PoisonError},
};

use prost::Message;
use runyard_proto::{MetricPoint, Record, record};
use tempfile::NamedTempFile;
use tokio::sync::watch;

use crate::attempt::Folder;

/// Far more than any one record.
const BATCH_BYTES: usize = 512 << 10;

pub(crate) struct Spool {
    file: File,
    /// Files that records name, by hash, until they are uploaded.
    staged: PathBuf,
    summary: Mutex<Summary>,
    length: watch::Sender<u64>,
    /// Held while the command's files are collected, and set once that has been done for the last time.
    pub(super) is_collected: Mutex<bool>,
}

/// What an MLflow client can read back.
#[derive(Default)]
pub(super) struct Summary {
    pub parameters: BTreeMap<String, String>,
    pub tags: BTreeMap<String, String>,
    pub latest_metrics: BTreeMap<String, MetricPoint>,
    next_system_step: i64,
}

impl Summary {
    fn note(&mut self, record: record::Record) {
        match record {
            record::Record::Parameter(parameter) => drop(self.parameters.insert(parameter.key, parameter.value)),
            record::Record::Tag(tag) => drop(self.tags.insert(tag.key, tag.value)),
            record::Record::Metric(metric) if metric.system => {
                self.next_system_step = metric.point.unwrap_or_default().step + 1
            }
            record::Record::Metric(metric) => {
                let point = metric.point.unwrap_or_default();
                let latest = self.latest_metrics.entry(metric.name).or_insert(point);
                if (point.step, point.timestamp) >= (latest.step, latest.timestamp) {
                    *latest = point;
                }
            }
            record::Record::File(_) => {}
        }
    }
}

impl Spool {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        let file =
            File::options().create(true).truncate(false).read(true).write(true).open(folder.root.join("spool"))?;
        let spool = Self {
            file,
            staged: folder.root.join("staged"),
            summary: Mutex::default(),
            length: watch::Sender::new(0),
            is_collected: Mutex::default(),
        };
        fs::create_dir_all(&spool.staged)?;
        let (on_disk, mut length) = (spool.file.metadata()?.len(), 0);
        while let (records, next) = spool.read(length, on_disk)?
            && next > length
        {
            records.into_iter().flat_map(|record| record.record).for_each(|record| spool.summary().note(record));
            length = next;
        }
        // A crash may have left half a record, which nobody was told had been kept.
        spool.file.set_len(length)?;
        spool.length.send_replace(length);
        Ok(spool)
    }

    pub fn append(&self, records: Vec<record::Record>) -> io::Result<()> {
        let mut summary = self.summary();
        let start = *self.length.borrow();
        let mut bytes = Vec::new();
        for record in &records {
            Record { sequence: start + bytes.len() as u64, record: Some(record.clone()) }
                .encode_length_delimited(&mut bytes)?;
        }
        if let Err(error) = self.file.write_all_at(&bytes, start) {
            let _ = self.file.set_len(start);
            return Err(error);
        }
        records.into_iter().for_each(|record| summary.note(record));
        self.length.send_replace(start + bytes.len() as u64);
        Ok(())
    }

    /// Some whole records between the two offsets, and the offset after them.
    pub(super) fn read(&self, start: u64, end: u64) -> io::Result<(Vec<Record>, u64)> {
        let mut bytes = vec![0; (end - start).min(BATCH_BYTES as u64) as usize];
        self.file.read_exact_at(&mut bytes, start)?;
        let (mut records, mut rest, mut next) = (Vec::new(), bytes.as_slice(), start);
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
        self.summary.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn next_system_step(&self) -> i64 {
        self.summary().next_system_step
    }

    pub(super) fn staged(&self, hash: &str) -> PathBuf {
        self.staged.join(hash)
    }

    pub(super) fn temporary_file(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(&self.staged)
    }
}

#[cfg(test)]
mod tests {
    use runyard_proto::{AttemptId, KeyValue};

    use super::*;

    #[test]
    fn a_reopened_spool_remembers_all_but_a_torn_record() {
        let root = tempfile::tempdir().unwrap();
        let folder = Folder { id: AttemptId::default(), name: String::new(), root: root.path().into() };
        let parameter = |key: &str| record::Record::Parameter(KeyValue { key: key.into(), value: "v".repeat(1000) });
        let spool = Spool::open(&folder).unwrap();
        spool.append((0..1000).map(|key| parameter(&key.to_string())).collect()).unwrap();
        spool.file.set_len(*spool.length.borrow() - 1).unwrap();

        let reopened = Spool::open(&folder).unwrap();
        assert_eq!(reopened.summary().parameters.len(), 999);
        let before = *reopened.length.borrow();
        reopened.append(vec![parameter("next")]).unwrap();
        let (records, _) = reopened.read(before, *reopened.length.borrow()).unwrap();
        assert_eq!(records, [Record { sequence: before, record: Some(parameter("next")) }]);
    }
}
