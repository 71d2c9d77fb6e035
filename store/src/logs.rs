//! Logs: immutable stored segments, and after them a tail in memory, from which followers are
//! served at once.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use memchr::memmem;
use parking_lot::Mutex;
use runyard_planner::RunId;
use runyard_proto::{AppendLogResponse, LogStream, blob::CHUNK_BYTES};

use crate::{
    LogKey, Result, Segment, SegmentData, Store, StoreError, blobs::Blobs, notify::KeyedNotify,
};

const SEGMENT_BYTES: usize = 4 << 20;
const MAX_ROW_BYTES: usize = 32 << 10;

pub struct Logs {
    store: Store,
    blobs: Blobs,
    open: Mutex<BTreeMap<LogKey, Arc<tokio::sync::Mutex<Tail>>>>,
    pub grown: KeyedNotify<RunId>,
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
        Self {
            store,
            blobs,
            open: Mutex::default(),
            grown: KeyedNotify::default(),
        }
    }

    pub async fn append(
        &self,
        key: LogKey,
        offset: u64,
        data: &[u8],
        flush: bool,
    ) -> Result<AppendLogResponse> {
        let tail = match self.tail(key) {
            Some(tail) => tail,
            None => {
                let tail = Tail {
                    stored: self.store.log_length(key).await?,
                    pending: Vec::new(),
                };
                self.open
                    .lock()
                    .entry(key)
                    .or_insert(Arc::new(tail.into()))
                    .clone()
            }
        };
        let mut tail = tail.lock().await;
        // While the store fails, the rest waits on the agent's disk.
        if tail.pending.len() >= SEGMENT_BYTES {
            self.flush(key, &mut tail).await?;
        }
        if let Some(overlap) = tail.received().checked_sub(offset)
            && let Some(new) = data.get(overlap as usize..)
            && !new.is_empty()
        {
            tail.pending.extend_from_slice(new);
            self.grown.wake(&key.run);
        }
        if flush || tail.pending.len() >= SEGMENT_BYTES {
            self.flush(key, &mut tail).await?;
        }
        Ok(AppendLogResponse {
            received: tail.received(),
            stored: tail.stored,
        })
    }

    async fn flush(&self, key: LogKey, tail: &mut Tail) -> Result<()> {
        let (data, _pin) = match tail.pending.len() {
            0 => return Ok(()),
            1..=MAX_ROW_BYTES => (SegmentData::Row(tail.pending.clone()), None),
            _ => {
                let (hash, pin) = self
                    .blobs
                    .put(Bytes::copy_from_slice(&tail.pending), None)
                    .await?;
                (SegmentData::Blob(hash), Some(pin))
            }
        };
        let segment = Segment {
            start: tail.stored,
            end: tail.received(),
            data,
        };
        self.store.add_log_segment(key, segment).await?;
        *tail = Tail {
            stored: tail.received(),
            pending: Vec::new(),
        };
        Ok(())
    }

    /// The run's logs that are held in memory.
    pub fn open_logs(&self, run: RunId) -> Vec<LogKey> {
        let first = |run| LogKey {
            run,
            attempt: 0,
            rank: 0,
            stream: LogStream::Unspecified,
        };
        self.open
            .lock()
            .range(first(run)..first(RunId(run.0 + 1)))
            .map(|(key, _)| *key)
            .collect()
    }

    /// Stores what a lost agent never flushed, since followers have already seen it.
    pub async fn close(&self, key: LogKey) -> Result<()> {
        if let Some(tail) = self.tail(key) {
            self.flush(key, &mut *tail.lock().await).await?;
            self.open.lock().remove(&key);
        }
        Ok(())
    }

    /// Drops the in-memory logs of a deleted run.
    pub fn discard(&self, run: RunId) {
        self.open.lock().retain(|key, _| key.run != run);
    }

    pub async fn close_all(&self) -> Result<()> {
        let keys: Vec<_> = self.open.lock().keys().copied().collect();
        for key in keys {
            self.close(key).await?;
        }
        Ok(())
    }

    pub async fn length(&self, key: LogKey) -> Result<u64> {
        match self.tail(key) {
            Some(tail) => Ok(tail.lock().await.received()),
            None => self.store.log_length(key).await,
        }
    }

    /// Some of the bytes from `offset` on. Empty at the log's present end.
    pub async fn read(&self, key: LogKey, offset: u64) -> Result<Bytes> {
        if let Some(tail) = self.tail(key) {
            let tail = tail.lock().await;
            if let Some(start) = offset.checked_sub(tail.stored) {
                let rest = tail.pending.get(start as usize..).unwrap_or_default();
                return Ok(Bytes::copy_from_slice(&rest[..rest.len().min(CHUNK_BYTES)]));
            }
        }

        let limit = CHUNK_BYTES / MAX_ROW_BYTES;
        let mut data = Vec::new();
        for segment in self.store.log_segments_after(key, offset, limit).await? {
            let skip = (offset + data.len() as u64).saturating_sub(segment.start);
            match segment.data {
                SegmentData::Row(bytes) => {
                    data.extend_from_slice(bytes.get(skip as usize..).unwrap_or_default())
                }
                SegmentData::Blob(hash) if data.is_empty() => {
                    let range = skip..skip + CHUNK_BYTES as u64;
                    return Ok(self.blobs.read(&hash, range).await?);
                }
                SegmentData::Blob(_) => break,
            }
        }
        Ok(data.into())
    }

    /// The log must reach to the range's end.
    pub async fn read_all(&self, key: LogKey, range: std::ops::Range<u64>) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        while range.start + (all.len() as u64) < range.end {
            let data = self.read(key, range.start + all.len() as u64).await?;
            if data.is_empty() {
                return Err(StoreError::unavailable("a segment of the log is missing"));
            }
            all.extend_from_slice(&data);
        }
        all.truncate((range.end - range.start) as usize);
        Ok(all)
    }

    /// Where the last `lines` lines before `end` begin. It reads backwards, so a long log costs no
    /// more.
    pub async fn start_of_last_lines(&self, key: LogKey, end: u64, lines: u64) -> Result<u64> {
        if lines == 0 {
            return Ok(end);
        }
        // A newline at the very end starts no line.
        let mut window_end = end.saturating_sub(1);
        let mut wanted = lines;
        while window_end > 0 {
            let start = window_end.saturating_sub(CHUNK_BYTES as u64 / 4);
            let window = self.read_all(key, start..window_end).await?;
            for (index, byte) in window.iter().enumerate().rev() {
                if *byte != b'\n' {
                    continue;
                }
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
        self.open.lock().get(&key).cloned()
    }
}

/// Where `text` first lies in a window of a log, or last if `backwards`. Lowers the window's case.
pub fn find_in_any_case(window: &mut [u8], text: &str, backwards: bool) -> Option<usize> {
    let text = text.to_ascii_lowercase();
    window.make_ascii_lowercase();
    if backwards {
        memmem::rfind(window, text.as_bytes())
    } else {
        memmem::find(window, text.as_bytes())
    }
}
