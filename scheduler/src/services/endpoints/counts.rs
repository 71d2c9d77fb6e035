//! The last hour's requests to one deployment, by the minute.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use runyard_proto::{RequestCounts, RequestSpan};

const MINUTE: i64 = 60_000;
/// The ratio between the latencies of neighbouring buckets.
const GROWTH: f64 = 1.1;

#[derive(Default)]
pub(crate) struct Counts(VecDeque<Span>);

#[derive(Default)]
struct Span {
    began_at: i64,
    rejected: u64,
    failed: u64,
    /// Counts of requests, by the logarithm of their latency in microseconds.
    latencies: BTreeMap<i32, u64>,
}

impl Counts {
    pub fn add(&mut self, now: i64, status: u16, took: Duration) {
        let began_at = now - now % MINUTE;
        if self.0.back().is_none_or(|last| last.began_at < began_at) {
            self.0.retain(|span| span.is_recent(now));
            self.0.push_back(Span {
                began_at,
                ..Span::default()
            });
        }
        let Some(span) = self.0.back_mut() else {
            return;
        };
        if status == 429 {
            span.rejected += 1;
        } else {
            span.failed += u64::from(status >= 400);
            let bucket = (took.as_micros().max(1) as f64).log(GROWTH).round() as i32;
            *span.latencies.entry(bucket).or_default() += 1;
        }
    }

    pub fn shown(&self, now: i64) -> RequestCounts {
        let recent = || self.0.iter().filter(|span| span.is_recent(now));
        let mut total = Span {
            began_at: now - 60 * MINUTE,
            ..Span::default()
        };
        for span in recent() {
            total.rejected += span.rejected;
            total.failed += span.failed;
            for (bucket, count) in &span.latencies {
                *total.latencies.entry(*bucket).or_default() += count;
            }
        }
        RequestCounts {
            total: Some(total.shown()),
            minutes: recent().map(Span::shown).collect(),
        }
    }
}

impl Span {
    fn is_recent(&self, now: i64) -> bool {
        now - self.began_at < 60 * MINUTE
    }

    fn shown(&self) -> RequestSpan {
        let answered: u64 = self.latencies.values().sum();
        let percentile = |percent: u64| {
            let mut seen = 0;
            for (bucket, count) in &self.latencies {
                seen += count;
                if seen * 100 >= answered * percent {
                    return GROWTH.powi(*bucket) / 1000.0;
                }
            }
            0.0
        };
        RequestSpan {
            began_at: self.began_at,
            count: answered + self.rejected,
            rejected: self.rejected,
            failed: self.failed,
            p50_milliseconds: percentile(50),
            p95_milliseconds: percentile(95),
            p99_milliseconds: percentile(99),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_five_percent_and_an_hour_is_kept() {
        let mut counts = Counts::default();
        counts.add(0, 500, Duration::from_secs(99));
        for at in 1..=100 {
            let took = Duration::from_millis(at as u64);
            counts.add(61 * MINUTE + at * 1000, 200, took);
        }
        counts.add(63 * MINUTE, 429, Duration::from_secs(9));
        let RequestCounts { total, minutes } = counts.shown(63 * MINUTE);
        let total = total.unwrap();
        assert_eq!(
            (total.count, total.rejected, total.failed, minutes.len()),
            (101, 1, 0, 3)
        );
        for (shown, exact) in [
            (total.p50_milliseconds, 50.0),
            (total.p99_milliseconds, 99.0),
        ] {
            assert!((shown / exact - 1.0).abs() < 0.05, "{shown}");
        }
    }
}
