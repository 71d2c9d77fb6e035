//! The index of log segments.

use runyard_planner::RunId;
use runyard_proto::LogStream;
use sqlx::{
    Any, Row,
    any::{AnyArguments, AnyRow},
    query::Query,
};

use super::Store;
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogKey {
    pub run: RunId,
    pub attempt: u32,
    pub rank: u32,
    pub stream: LogStream,
}

impl LogKey {
    pub fn new(run: RunId, attempt: u32, rank: u32, stream: LogStream) -> Self {
        let stream = if stream == LogStream::Unspecified {
            LogStream::User
        } else {
            stream
        };
        Self {
            run,
            attempt,
            rank,
            stream,
        }
    }
}

pub struct Segment {
    pub start: u64,
    pub end: u64,
    pub data: SegmentData,
}

pub enum SegmentData {
    Row(Vec<u8>),
    Blob(String),
}

/// Binds the key as `$1` to `$4`.
fn query_log(sql: &'static str, key: LogKey) -> Query<'static, Any, AnyArguments> {
    sqlx::query(sql)
        .bind(key.run.0 as i64)
        .bind(i64::from(key.attempt))
        .bind(i64::from(key.rank))
        .bind(key.stream as i64)
}

impl Store {
    pub async fn add_log_segment(&self, key: LogKey, segment: Segment) -> Result<()> {
        let (data, hash) = match segment.data {
            SegmentData::Row(data) => (Some(data), None),
            SegmentData::Blob(hash) => (None, Some(hash)),
        };
        let sql = "INSERT INTO log_segments (run, attempt, rank, stream, start_offset, end_offset,
                   data, blob_hash)
                   VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING";
        let insert = query_log(sql, key)
            .bind(segment.start as i64)
            .bind(segment.end as i64)
            .bind(data)
            .bind(hash);
        self.write(insert).await?;
        Ok(())
    }

    pub async fn log_length(&self, key: LogKey) -> Result<u64> {
        let sql = "SELECT MAX(end_offset) FROM log_segments
                   WHERE run = $1 AND attempt = $2 AND rank = $3 AND stream = $4";
        let length: Option<i64> = query_log(sql, key)
            .fetch_one(&self.readers)
            .await?
            .try_get(0)?;
        Ok(length.unwrap_or(0) as u64)
    }

    /// The first segments that end after `offset`. They may overlap, where a write was repeated.
    pub async fn log_segments_after(
        &self,
        key: LogKey,
        offset: u64,
        limit: usize,
    ) -> Result<Vec<Segment>> {
        let sql = "SELECT start_offset, end_offset, data, blob_hash FROM log_segments
                   WHERE run = $1 AND attempt = $2 AND rank = $3 AND stream = $4 AND end_offset > $5
                   ORDER BY end_offset LIMIT $6";
        let offset = i64::try_from(offset).unwrap_or(i64::MAX);
        let rows = query_log(sql, key)
            .bind(offset)
            .bind(limit as i64)
            .fetch_all(&self.readers)
            .await?;
        let decode = |row: &AnyRow| {
            let data = match row.try_get("blob_hash")? {
                Some(hash) => SegmentData::Blob(hash),
                None => SegmentData::Row(row.try_get("data")?),
            };
            let offset = |column| row.try_get::<i64, _>(column).map(|offset| offset as u64);
            Ok(Segment {
                start: offset("start_offset")?,
                end: offset("end_offset")?,
                data,
            })
        };
        rows.iter().map(decode).collect()
    }
}
