//! A seeded stream of jobs. As in published traces, most are small, and the large ones use most of the GPU time.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};

/// GPUs, and how many jobs of a hundred have that many.
const SIZES: [(u32, u32); 6] = [(1, 45), (2, 15), (4, 15), (8, 15), (16, 6), (32, 4)];
/// The first submits half of all jobs.
pub const USERS: [(&str, u32); 5] = [("a", 50), ("b", 20), ("c", 15), ("d", 10), ("e", 5)];
const SECONDS: [f64; 2] = [300.0, 12.0 * 3600.0];
const WITH_A_LIMIT: f64 = 0.7;
const LIMIT_HOURS: [u64; 7] = [1, 2, 4, 8, 12, 24, 48];

pub struct Job {
    pub submitted: u64,
    pub user: &'static str,
    pub gpus: u32,
    pub seconds: u64,
    pub limit: Option<u64>,
}

/// Jobs come at random, and on average ask for `demand` GPUs' worth of work.
pub fn generate(seed: u64, count: usize, demand: f64) -> Vec<Job> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut jobs: Vec<_> = (0..count).map(|_| draw_job(&mut random)).collect();
    let work: u64 = jobs
        .iter()
        .map(|job| u64::from(job.gpus) * job.seconds)
        .sum();
    let mean_gap = work as f64 / demand / count as f64;
    let mut clock = 0.0;
    for job in &mut jobs {
        clock -= mean_gap * (1.0 - random.random::<f64>()).ln();
        job.submitted = clock as u64;
    }
    jobs
}

fn draw_job(random: &mut Xoshiro256PlusPlus) -> Job {
    let seconds = random.random_range(SECONDS[0].ln()..SECONDS[1].ln()).exp();
    // People overestimate, and round up.
    let estimate = seconds * random.random_range(1.1..3.0);
    let limit = LIMIT_HOURS
        .iter()
        .map(|hours| hours * 3600)
        .find(|limit| *limit as f64 >= estimate);
    let user = USERS
        .choose_weighted(random, |(_, weight)| *weight)
        .map_or("", |(user, _)| user);
    let gpus = SIZES
        .choose_weighted(random, |(_, weight)| *weight)
        .map_or(1, |(gpus, _)| *gpus);
    let has_limit = limit.is_some() && random.random_bool(WITH_A_LIMIT);
    Job {
        submitted: 0,
        user,
        gpus,
        seconds: seconds as u64,
        limit: if has_limit { limit } else { None },
    }
}
