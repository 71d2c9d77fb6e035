//! Choosing a trial's values.
//!
//! Every algorithm picks a point in the unit cube, which has one dimension for each distribution.
//! Except in Bayesian sampling, the point follows from the seed and the trial's number alone.

mod bayesian;
mod space;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use runyard_proto::{SamplingAlgorithm, SweepJob};

use self::space::Space;
pub use self::space::{Values, names};

/// An earlier trial.
pub struct Observation {
    pub point: Vec<f64>,
    pub result: Outcome,
}

#[derive(Clone, Copy)]
pub enum Outcome {
    Pending,
    Failed,
    Score(f64),
}

/// A grid may be smaller than the limit.
pub fn trial_count(sweep: &SweepJob) -> u64 {
    let limit = sweep.limits.unwrap_or_default().max_total.into();
    match sweep.sampling.unwrap_or_default().algorithm() {
        SamplingAlgorithm::Grid => Space::of(sweep).grid_size().min(limit),
        _ => limit,
    }
}

/// Returns the trial's point, which later calls are given, and its values. Bayesian sampling can
/// take a second.
pub fn propose(sweep: &SweepJob, number: u64, tried: &[Observation]) -> (Vec<f64>, Values) {
    let space = Space::of(sweep);
    let sampling = sweep.sampling.unwrap_or_default();
    let seed = sampling.seed.unwrap_or_default();
    // Mixed first, so that neighbouring seeds share no trials.
    let mixed: u64 = Xoshiro256PlusPlus::seed_from_u64(seed).random();
    let mut random = Xoshiro256PlusPlus::seed_from_u64(mixed ^ number);
    let sobol = || {
        (0..space.dimensions() as u32)
            .map(|dimension| sobol(number, dimension, mixed as u32))
            .collect()
    };
    let point = match sampling.algorithm() {
        SamplingAlgorithm::Grid => space.grid_point(number),
        SamplingAlgorithm::Sobol => sobol(),
        SamplingAlgorithm::Bayesian => {
            let objective = sweep.objective.clone().unwrap_or_default();
            bayesian::propose(&space, &objective, tried, sobol(), &mut random)
        }
        SamplingAlgorithm::Random | SamplingAlgorithm::Unspecified => {
            (0..space.dimensions()).map(|_| random.random()).collect()
        }
    };
    let values = space.values(&point);
    (point, values)
}

fn sobol(number: u64, dimension: u32, seed: u32) -> f64 {
    let round = dimension / sobol_burley::NUM_DIMENSIONS;
    let dimension = dimension % sobol_burley::NUM_DIMENSIONS;
    sobol_burley::sample(number as u32, dimension, seed.wrapping_add(round)).into()
}
