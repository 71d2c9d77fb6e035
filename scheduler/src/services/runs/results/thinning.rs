//! Fewer points with the same outline: a spike or a NaN in a million points is still there.

use runyard_proto::MetricPoint;

/// A point with its index in the series.
type Kept = Option<(u64, MetricPoint)>;

/// Takes a series of unknown length in one pass: whenever its buckets run out, neighbours are
/// merged.
pub(super) struct Thinning {
    max_buckets: usize,
    width: u64,
    buckets: Vec<Bucket>,
    ends: [Kept; 2],
    pub count: u64,
}

#[derive(Clone, Copy, Default)]
struct Bucket {
    lowest: Kept,
    highest: Kept,
    not_finite: Kept,
}

impl Bucket {
    fn merged(self, later: Self) -> Self {
        let pick = |a: Kept, b: Kept, wins: fn(&f64, &f64) -> bool| match a.zip(b) {
            Some(((_, earlier), (_, later))) if wins(&later.value, &earlier.value) => b,
            _ => a.or(b),
        };
        Self {
            lowest: pick(self.lowest, later.lowest, f64::lt),
            highest: pick(self.highest, later.highest, f64::gt),
            not_finite: self.not_finite.or(later.not_finite),
        }
    }
}

impl Thinning {
    pub fn new(max_buckets: usize) -> Self {
        Self {
            max_buckets: max_buckets.max(1),
            width: 1,
            buckets: Vec::new(),
            ends: [None; 2],
            count: 0,
        }
    }

    pub fn add(&mut self, point: MetricPoint) {
        if self.count / self.width == self.max_buckets as u64 {
            let merge =
                |pair: &[Bucket]| pair.iter().copied().fold(Bucket::default(), Bucket::merged);
            self.buckets = self.buckets.chunks(2).map(merge).collect();
            self.width *= 2;
        }
        let kept = Some((self.count, point));
        let index = (self.count / self.width) as usize;
        let alone = if point.value.is_finite() {
            Bucket {
                lowest: kept,
                highest: kept,
                not_finite: None,
            }
        } else {
            Bucket {
                not_finite: kept,
                ..Bucket::default()
            }
        };
        self.buckets.resize(index + 1, Bucket::default());
        self.buckets[index] = self.buckets[index].merged(alone);
        self.ends = [self.ends[0].or(kept), kept];
        self.count += 1;
    }

    pub fn points(&self) -> Vec<MetricPoint> {
        let extremes = self
            .buckets
            .iter()
            .flat_map(|bucket| [bucket.lowest, bucket.highest, bucket.not_finite]);
        let by_index: std::collections::BTreeMap<_, _> =
            extremes.chain(self.ends).flatten().collect();
        by_index.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps_kept(buckets: usize, count: i64, value: impl Fn(i64) -> f64) -> Vec<i64> {
        let mut thinning = Thinning::new(buckets);
        for step in 0..count {
            thinning.add(MetricPoint {
                step,
                value: value(step),
                timestamp: 0,
            });
        }
        thinning.points().iter().map(|point| point.step).collect()
    }

    #[test]
    fn a_short_series_is_whole() {
        assert_eq!(steps_kept(5, 5, |_| 1.0), [0, 1, 2, 3, 4]);
        assert_eq!(steps_kept(5, 0, |_| 1.0), [0; 0]);
    }

    #[test]
    fn a_long_one_keeps_its_ends_its_spikes_and_its_nan() {
        let value = |step| match step {
            1234 => 1e9,
            1235 => -1e9,
            1236 => f64::NAN,
            _ => (step as f64).sin(),
        };
        for buckets in [1, 7, 100] {
            let kept = steps_kept(buckets, 100_000, value);
            assert!(
                [0, 1234, 1235, 1236, 99_999]
                    .iter()
                    .all(|step| kept.contains(step)),
                "{kept:?}"
            );
            assert!(
                kept.is_sorted() && (buckets..=2 * buckets + 3).contains(&kept.len()),
                "{kept:?}"
            );
        }
    }
}
