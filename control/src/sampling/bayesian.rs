//! Bayesian sampling: a Gaussian process over the trials so far, and the point with the highest
//! expected improvement.

use nalgebra::{DMatrix, DVector};
use rand::{Rng, RngExt};
use runyard_proto::Objective;
use statrs::distribution::{Continuous, ContinuousCDF, Normal};

use super::{Observation, Outcome, Space};
use crate::signed_score;

/// Fitting costs the cube of this. Beyond it, the best and the latest trials are kept.
const MAX_POINTS: usize = 200;
const CANDIDATES: usize = 1000;
const LENGTH_SCALES: [f64; 6] = [0.07, 0.14, 0.25, 0.4, 0.7, 1.2];
const NOISES: [f64; 3] = [1e-5, 1e-2, 0.2];

/// `fallback` is used until enough trials have a score.
pub(super) fn propose(
    space: &Space,
    objective: &Objective,
    tried: &[Observation],
    fallback: Vec<f64>,
    random: &mut impl Rng,
) -> Vec<f64> {
    let known: Vec<_> = tried
        .iter()
        .map(|trial| space.features(&trial.point))
        .collect();
    let is_new = |point: &Vec<f64>| !known.contains(&space.features(point));
    let mut candidates = vec![fallback.clone()];
    for _ in 0..CANDIDATES {
        candidates.push(fallback.iter().map(|_| random.random()).collect());
    }

    let min_scored = (space.dimensions() + 3).clamp(5, 12);
    let scores = standardised(objective, tried, min_scored);
    let order = trials_to_fit(&scores);
    let points: Vec<_> = order.iter().map(|index| known[*index].as_slice()).collect();
    let targets = DVector::from_iterator(order.len(), order.iter().map(|index| scores[*index]));
    let Some(process) = GaussianProcess::fit(&points, &targets) else {
        return candidates.into_iter().find(is_new).unwrap_or(fallback);
    };

    for _ in 0..CANDIDATES {
        let leader = &tried[order[random.random_range(0..3)]];
        candidates.push(point_near(&leader.point, random));
    }
    let best = scores[order[0]];
    let with_improvement = |point: Vec<f64>| {
        let improvement = process.expected_improvement(&space.features(&point), best);
        (improvement, point)
    };
    candidates
        .into_iter()
        .filter(is_new)
        .map(with_improvement)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map_or(fallback, |(_, point)| point)
}

/// The indices of at most [`MAX_POINTS`] trials, the best first.
fn trials_to_fit(scores: &[f64]) -> Vec<usize> {
    let mut order: Vec<_> = (0..scores.len()).collect();
    order.sort_by(|a, b| scores[*b].total_cmp(&scores[*a]));
    if order.len() > MAX_POINTS {
        order[MAX_POINTS / 2..].sort_by(|a, b| b.cmp(a));
        order.truncate(MAX_POINTS);
    }
    order
}

fn point_near(point: &[f64], random: &mut impl Rng) -> Vec<f64> {
    let reach = 0.4 * random.random::<f64>().powi(2);
    point
        .iter()
        .map(|position| (position + reach * random.random_range(-1.0..1.0)).clamp(0.0, 1.0))
        .collect()
}

/// The trials' scores, scaled to mean 0 and deviation 1. Empty if fewer than `min_scored` have a
/// score.
///
/// A trial that failed counts as the worst. A trial that still runs counts as middling, so that the
/// next goes elsewhere.
fn standardised(objective: &Objective, tried: &[Observation], min_scored: usize) -> Vec<f64> {
    let score_of = |trial: &Observation| match trial.result {
        Outcome::Score(score) if score.is_finite() => Some(signed_score(objective, score)),
        _ => None,
    };
    let mut scored: Vec<_> = tried.iter().filter_map(score_of).collect();
    if scored.len() < min_scored {
        return Vec::new();
    }
    scored.sort_by(f64::total_cmp);
    let worst = scored[0];
    let median = scored[scored.len() / 2];
    let best = scored[scored.len() - 1];

    // A loss that has diverged must not flatten all the rest.
    let unit = if best > median {
        best - median
    } else {
        (best - worst).max(f64::MIN_POSITIVE)
    };
    let warped = |trial: &Observation| {
        let score = match score_of(trial) {
            Some(score) => score,
            None if matches!(trial.result, Outcome::Pending) => median,
            None => worst,
        };
        -((best - score) / unit).ln_1p()
    };
    let scores = DVector::from_iterator(tried.len(), tried.iter().map(warped));
    let mean = scores.mean();
    let deviation = scores.variance().sqrt().max(1e-12);
    scores
        .iter()
        .map(|score| (score - mean) / deviation)
        .collect()
}

struct GaussianProcess<'a> {
    points: &'a [&'a [f64]],
    length_scale: f64,
    /// The Cholesky factor of the points' covariance, and its inverse times their scores.
    factor: DMatrix<f64>,
    whitened: DVector<f64>,
}

impl<'a> GaussianProcess<'a> {
    /// Chooses the length scale and the noise that explain the scores best.
    fn fit(points: &'a [&'a [f64]], scores: &DVector<f64>) -> Option<Self> {
        let count = points.len();
        let diagonal = (points.first()?.len() as f64).sqrt().max(1.0);
        let fit = |(scale, noise): (f64, f64)| {
            let length_scale = scale * diagonal;
            let entry = |a: usize, b: usize| {
                matern(points[a], points[b], length_scale) + if a == b { noise } else { 0.0 }
            };
            let factor = DMatrix::from_fn(count, count, entry).cholesky()?.unpack();
            let whitened = factor.solve_lower_triangular(scores)?;
            let cost = whitened.norm_squared() / 2.0 + factor.diagonal().map(f64::ln).sum();
            let process = Self {
                points,
                length_scale,
                factor,
                whitened,
            };
            Some((cost, process))
        };
        let fits = LENGTH_SCALES
            .into_iter()
            .flat_map(|scale| NOISES.map(|noise| (scale, noise)))
            .filter_map(fit);
        fits.min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, process)| process)
    }

    fn expected_improvement(&self, point: &[f64], best: f64) -> f64 {
        let mut near = DVector::from_iterator(
            self.points.len(),
            self.points
                .iter()
                .map(|other| matern(point, other, self.length_scale)),
        );
        self.factor.solve_lower_triangular_mut(&mut near);
        let gain = near.dot(&self.whitened) - best;
        let deviation = (1.0 - near.norm_squared()).max(1e-12).sqrt();
        gain * Normal::standard().cdf(gain / deviation)
            + deviation * Normal::standard().pdf(gain / deviation)
    }
}

/// The Matérn 5/2 kernel.
fn matern(a: &[f64], b: &[f64], length_scale: f64) -> f64 {
    let distance =
        (5.0 * a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>()).sqrt() / length_scale;
    (1.0 + distance + distance * distance / 3.0) * (-distance).exp()
}
