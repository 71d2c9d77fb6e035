//! Logs: immutable stored segments, and after them a tail in memory, from which followers are served at once.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use runyard_planner::RunId;
use runyard_proto::{AppendLogResponse, LogStream, blob::CHUNK_BYTES};

use crate::{
    blobs::Blobs,
    store::{Segment, SegmentData, Store},
    wakers::{Wakers, lock},
};

const SEGMENT_BYTES: usize = 4 << 20;
const LONGEST_ROW_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogKey {
    pub run: RunId,
    pub attempt: u32,
    pub rank: u32,
    pub stream: LogStream,
}

impl LogKey {
    pub fn new(run: RunId, attempt: u32, rank: u32, stream: LogStream) -> Self {
        Self { run, attempt, rank, stream: if stream == LogStream::Unspecified { LogStream::User } else { stream } }
    }
}

pub(crate) struct Logs {
    store: Store,
    blobs: Blobs,
    open: Mutex<BTreeMap<LogKey, Arc<tokio::sync::Mutex<Tail>>>>,
    pub grown: Wakers<RunId>,
}

struct Tail {
    stored: u64,
    /// The bytes after `stored`. The agent keeps them too, and sends them again if they are lost.
    pending: Vec<u8>,
}

impl Tail {
    fn received(&self) -> u64 {
        self.stored + self.pending.len() as u64
    }
}

impl Logs {
    pub fn new(store: Store, blobs: Blobs) -> Self {
        Self { store, blobs, open: Mutex::default(), grown: Wakers::default() }
    }

    pub async fn append(
        &self,
        key: LogKey,
        offset: u64,
        data: &[u8],
        flush: bool,
    ) -> anyhow::Result<AppendLogResponse> {
        let tail = match self.tail(key) {
            Some(tail) => tail,
            None => {
                let tail = Tail { stored: self.store.log_length(key).await?, pending: Vec::new() };
                lock(&self.open).entry(key).or_insert(Arc::new(tail.into())).clone()
            }
        };
        let mut tail = tail.lock().await;
        let overlap = tail.received().checked_sub(offset);
        if let Some(new) = overlap.and_then(|overlap| data.get(overlap as usize..)).filter(|new| !new.is_empty()) {
            tail.pending.extend_from_slice(new);
            self.grown.wake(&key.run);
        }
        if flush || tail.pending.len() >= SEGMENT_BYTES {
            self.flush(key, &mut tail).await?;
        }
        Ok(AppendLogResponse { received: tail.received(), stored: tail.stored })
    }

    async fn flush(&self, key: LogKey, tail: &mut Tail) -> anyhow::Result<()> {
        let data = match tail.pending.len() {
            0 => return Ok(()),
            1..=LONGEST_ROW_BYTES => SegmentData::Row(tail.pending.clone()),
            _ => SegmentData::Blob(self.blobs.put(Bytes::copy_from_slice(&tail.pending)).await?),
        };
        self.store.add_log_segment(key, Segment { start: tail.stored, end: tail.received(), data }).await?;
        *tail = Tail { stored: tail.received(), pending: Vec::new() };
        Ok(())
    }

    /// The run's logs that are held in memory.
    pub fn open_logs(&self, run: RunId) -> Vec<LogKey> {
        let first = |run| LogKey { run, attempt: 0, rank: 0, stream: LogStream::Unspecified };
        lock(&self.open).range(first(run)..first(RunId(run.0 + 1))).map(|(key, _)| *key).collect()
    }

    /// Stores what a lost agent never flushed, since followers have already seen it.
    pub async fn close(&self, key: LogKey) -> anyhow::Result<()> {
        if let Some(tail) = self.tail(key) {
            self.flush(key, &mut *tail.lock().await).await?;
            lock(&self.open).remove(&key);
        }
        Ok(())
    }

    pub async fn length(&self, key: LogKey) -> anyhow::Result<u64> {
        match self.tail(key) {
            Some(tail) => Ok(tail.lock().await.received()),
            None => self.store.log_length(key).await,
        }
    }

    /// Some of the bytes from `offset` on. Empty at the log's present end.
    pub async fn read(&self, key: LogKey, offset: u64) -> anyhow::Result<Bytes> {
        if let Some(tail) = self.tail(key) {
            let tail = tail.lock().await;
            if let Some(start) = offset.checked_sub(tail.stored) {
                let rest = tail.pending.get(start as usize..).unwrap_or_default();
                return Ok(Bytes::copy_from_slice(&rest[..rest.len().min(CHUNK_BYTES)]));
            }
        }
        let mut data = Vec::new();
        for segment in self.store.log_segments_after(key, offset, CHUNK_BYTES / LONGEST_ROW_BYTES).await? {
            let skip = (offset + data.len() as u64).saturating_sub(segment.start);
            match segment.data {
                SegmentData::Row(bytes) => data.extend_from_slice(bytes.get(skip as usize..).unwrap_or_default()),
                SegmentData::Blob(hash) if data.is_empty() => {
                    return Ok(self.blobs.read(&hash, skip, CHUNK_BYTES).await?);
                }
                SegmentData::Blob(_) => break,
            }
        }
        Ok(data.into())
    }

    /// Where the last `lines` lines before `end` begin. It reads backwards, so a long log costs no more.
    pub async fn start_of_last_lines(&self, key: LogKey, end: u64, lines: u64) -> anyhow::Result<u64> {
        if lines == 0 {
            return Ok(end);
        }
        // A newline at the very end starts no line.
        let (mut window_end, mut wanted) = (end.saturating_sub(1), lines);
        while window_end > 0 {
            let start = window_end.saturating_sub(CHUNK_BYTES as u64 / 4);
            let mut window = Vec::new();
            while start + (window.len() as u64) < window_end {
                let data = self.read(key, start + window.len() as u64).await?;
                anyhow::ensure!(!data.is_empty(), "a segment of the log is missing");
                window.extend_from_slice(&data);
            }
            window.truncate((window_end - start) as usize);
            for (index, _) in window.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
                wanted -= 1;
                if wanted == 0 {
                    return Ok(start + index as u64 + 1);
                }
            }
            window_end = start;
        }
        Ok(0)
    }

    fn tail(&self, key: LogKey) -> Option<Arc<tokio::sync::Mutex<Tail>>> {
        lock(&self.open).get(&key).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::testing::store_with_a_run;

    async fn whole(logs: &Logs, key: LogKey) -> Vec<u8> {
        let mut all = Vec::new();
        while let data = logs.read(key, all.len() as u64).await.unwrap()
            && !data.is_empty()
        {
            all.extend_from_slice(&data);
        }
        all
    }

    #[tokio::test]
    async fn overlaps_are_trimmed_gaps_are_refused_and_only_flushed_bytes_count_as_stored() {
        let (folder, store, run) = store_with_a_run().await;
        let open = || Logs::new(store.clone(), Blobs::open(folder.path().join("blobs")).unwrap());
        let (logs, key) = (open(), LogKey::new(run, 1, 0, LogStream::User));
        let at = |received, stored| AppendLogResponse { received, stored };
        assert_eq!(logs.append(key, 0, b"abc", true).await.unwrap(), at(3, 3));
        assert_eq!(logs.append(key, 1, b"bcde", false).await.unwrap(), at(5, 3));
        assert_eq!(logs.append(key, 9, b"zzz", false).await.unwrap(), at(5, 3));
        assert_eq!(whole(&logs, key).await, b"abcde");

        let restarted = open();
        assert_eq!(restarted.append(key, 5, b"f", true).await.unwrap(), at(3, 3));
    }

    #[tokio::test]
    async fn rows_blobs_and_the_tail_read_as_one_log() {
        let (folder, store, run) = store_with_a_run().await;
        let logs = Logs::new(store, Blobs::open(folder.path().join("blobs")).unwrap());
        let key = LogKey::new(run, 1, 0, LogStream::User);
        let text: String = (0..300_000).map(|line| format!("{line:07}\n")).collect();
        let cuts = [0, 10, 30, 2_000_001, 2_000_100, 2_399_990, text.len()];
        for cut in cuts.windows(2) {
            logs.append(key, cut[0] as u64, &text.as_bytes()[cut[0]..cut[1]], cut[1] < text.len()).await.unwrap();
        }
        assert!(whole(&logs, key).await == text.as_bytes());
        for (lines, start) in [(0, 2_400_000), (1, 2_399_992), (299_999, 8), (1_000_000, 0)] {
            assert_eq!(logs.start_of_last_lines(key, text.len() as u64, lines).await.unwrap(), start);
        }
    }
}
