//! Reading metrics.

use std::{
    collections::{BTreeMap, HashMap},
    num::ParseIntError,
    ops::RangeInclusive,
};

use runyard_proto::{AttemptId, MetricPoint};
use sqlx::{FromRow, query_as};

use super::{
    Store,
    results::{BAND, PAGE_ROWS, attempt_id, text},
};
use crate::Result;

const PAGE_POINTS: usize = 50_000;
/// The start of the band of the points from before a resume.
const INHERITED: i64 = -(BAND as i64);

pub struct MetricRow {
    pub name: String,
    sequence: i64,
    pub point: MetricPoint,
}

fn point((step, bits, timestamp): (i64, i64, i64)) -> MetricPoint {
    MetricPoint {
        step,
        value: f64::from_bits(bits as u64),
        timestamp,
    }
}

/// Parses the result of a `string_agg`, which is NULL if there were no rows.
fn parse_numbers(text: Option<String>) -> Result<Vec<i64>, ParseIntError> {
    text.unwrap_or_default()
        .split_ascii_whitespace()
        .map(str::parse)
        .collect()
}

/// How far a metric has been read: the last sequence of each band, since each rank's points rise
/// within its own.
pub struct MetricCursor(Vec<i64>);

fn band_start(sequence: i64) -> i64 {
    sequence - sequence.rem_euclid(BAND as i64)
}

impl MetricCursor {
    pub fn new(given: impl IntoIterator<Item = i64>) -> Self {
        let mut given: Vec<_> = given
            .into_iter()
            .filter(|mark| *mark >= INHERITED)
            .collect();
        given.sort_unstable();
        let mut cursor = Self(Vec::new());
        for mark in given {
            cursor.advance(mark);
        }
        cursor
    }

    pub fn into_list(self) -> Vec<i64> {
        self.0
    }

    fn advance(&mut self, sequence: i64) {
        match self
            .0
            .binary_search_by_key(&band_start(sequence), |mark| band_start(*mark))
        {
            Ok(index) => self.0[index] = sequence,
            Err(index) => self.0.insert(index, sequence),
        }
    }

    /// The ranges of sequences that have not been read. Both ends of each range are exclusive.
    fn gaps(&self) -> Vec<(i64, i64)> {
        let ends = self
            .0
            .iter()
            .map(|mark| band_start(*mark))
            .chain([i64::MAX]);
        let starts = [INHERITED - 1].into_iter().chain(self.0.iter().copied());
        starts
            .zip(ends)
            .filter(|(after, before)| *after < before - 1)
            .collect()
    }
}

impl Store {
    /// By name, then in the order logged. Empty after the last page.
    pub async fn metrics_after(
        &self,
        id: AttemptId,
        system: bool,
        last: Option<&MetricRow>,
    ) -> Result<Vec<MetricRow>> {
        let rows: Vec<(Vec<u8>, i64, i64, i64, i64)> = query_as(
            "SELECT name, sequence, step, value_bits, logged_at FROM metrics
             WHERE run = $1 AND attempt = $2 AND system = $3 AND (name, sequence) > ($4, $5)
             ORDER BY name, sequence LIMIT $6",
        )
        .bind(id.run as i64)
        .bind(i64::from(id.number))
        .bind(i64::from(system))
        .bind(last.map_or("", |last| &last.name).as_bytes())
        .bind(last.map_or(-1, |last| last.sequence))
        .bind(PAGE_ROWS)
        .fetch_all(&self.readers)
        .await?;
        let decode = |(name, sequence, step, bits, timestamp): (_, _, _, i64, _)| MetricRow {
            name: text(name),
            sequence,
            point: point((step, bits, timestamp)),
        };
        Ok(rows.into_iter().map(decode).collect())
    }

    /// One metric's points in the order logged, of those whose time is in the range.
    pub async fn metric_points(
        &self,
        id: AttemptId,
        name: &str,
        times: RangeInclusive<i64>,
        (skip, limit): (i64, i64),
    ) -> Result<Vec<MetricPoint>> {
        // As one text, since fetching a row costs several times as much as finding it.
        let sql = "SELECT string_agg(step || ' ' || value_bits || ' ' || logged_at,
                                     ' ' ORDER BY sequence)
                   FROM (
                       SELECT sequence, step, value_bits, logged_at FROM metrics
                       WHERE run = $1 AND attempt = $2 AND system = 0 AND name = $3
                       AND logged_at BETWEEN $4 AND $5
                       ORDER BY sequence LIMIT $6 OFFSET $7
                   ) AS page";
        let query = sqlx::query_scalar(sql)
            .bind(id.run as i64)
            .bind(i64::from(id.number))
            .bind(name.as_bytes())
            .bind(times.start())
            .bind(times.end())
            .bind(limit)
            .bind(skip);
        let text: Option<String> = query.fetch_one(&self.readers).await?;
        let numbers = parse_numbers(text)?;
        let (points, _) = numbers.as_chunks();
        Ok(points
            .iter()
            .map(|&[step, bits, timestamp]| point((step, bits, timestamp)))
            .collect())
    }

    pub async fn latest_metrics(
        &self,
        ids: &[AttemptId],
    ) -> Result<HashMap<AttemptId, BTreeMap<String, MetricPoint>>> {
        let sql = "SELECT run, attempt, name, step, value_bits, logged_at FROM latest_metrics
                   WHERE run IN (?)";
        let mut all = HashMap::<_, BTreeMap<_, _>>::new();
        for row in self.rows_of_runs(sql, ids).await? {
            let (run, attempt, name, step, bits, timestamp) = FromRow::from_row(&row)?;
            all.entry(attempt_id(run, attempt))
                .or_default()
                .insert(text(name), point((step, bits, timestamp)));
        }
        Ok(all)
    }

    pub async fn metric_names(&self, id: AttemptId, system: bool) -> Result<Vec<String>> {
        // From each name to the next, so that the number of points does not count.
        let sql = "WITH RECURSIVE names (name) AS (
                SELECT (SELECT name FROM metrics
                        WHERE run = $1 AND attempt = $2 AND system = $3 ORDER BY name LIMIT 1)
                UNION ALL
                SELECT (SELECT m.name FROM metrics m
                        WHERE run = $1 AND attempt = $2 AND system = $3 AND m.name > names.name
                        ORDER BY m.name LIMIT 1)
                FROM names WHERE name IS NOT NULL
            ) SELECT name FROM names WHERE name IS NOT NULL";
        let query = sqlx::query_scalar(sql)
            .bind(id.run as i64)
            .bind(i64::from(id.number))
            .bind(i64::from(system));
        let names: Vec<Vec<u8>> = query.fetch_all(&self.readers).await?;
        Ok(names
            .iter()
            .map(|name| String::from_utf8_lossy(name).into_owned())
            .collect())
    }

    /// Calls `each` with the points that `cursor` has not passed, in the order logged.
    pub async fn each_new_point(
        &self,
        (id, system, name): (AttemptId, bool, &str),
        cursor: &mut MetricCursor,
        mut each: impl FnMut(MetricPoint),
    ) -> Result<()> {
        // As one text, since fetching a row costs several times as much as finding it.
        let sql = "SELECT string_agg(sequence || ' ' || step || ' ' || value_bits || ' ' ||
                                     logged_at, ' ' ORDER BY sequence)
                   FROM (
                       SELECT sequence, step, value_bits, logged_at FROM metrics
                       WHERE run = $1 AND attempt = $2 AND system = $3 AND name = $4
                       AND sequence > $5 AND sequence < $6
                       ORDER BY sequence LIMIT $7
                   ) AS page";
        for (mut after, before) in cursor.gaps() {
            loop {
                let query = sqlx::query_scalar(sql)
                    .bind(id.run as i64)
                    .bind(i64::from(id.number))
                    .bind(i64::from(system))
                    .bind(name.as_bytes())
                    .bind(after)
                    .bind(before)
                    .bind(PAGE_POINTS as i64);
                let numbers = parse_numbers(query.fetch_one(&self.readers).await?)?;
                let (page, _) = numbers.as_chunks();
                for &[sequence, step, bits, timestamp] in page {
                    after = sequence;
                    cursor.advance(sequence);
                    each(point((step, bits, timestamp)));
                }
                if page.len() < PAGE_POINTS {
                    break;
                }
            }
        }
        Ok(())
    }
}
