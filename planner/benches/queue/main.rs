//! Utilisation and waits under a mixed workload, beside first come, first served.
//!
//! `cargo bench --bench queue -- [--jobs N] [--seeds N] [--load L]`

mod replay;
mod workload;

use std::io::{self, Write};

use runyard_planner::Refusal;

use self::{
    replay::{GPUS_A_NODE, NODES, Record, replay},
    workload::{Job, USERS},
};

type Runs = Vec<(Vec<Job>, Record)>;

fn option<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::args()
        .skip_while(|argument| argument != name)
        .nth(1)?
        .parse()
        .ok()
}

fn utilisation(runs: &Runs) -> String {
    let percent = |(_, record): &(_, Record)| {
        let available = record.queued_seconds * u64::from(NODES * GPUS_A_NODE);
        100.0 * record.used_while_queued as f64 / available as f64
    };
    let min = runs.iter().map(percent).fold(100.0, f64::min);
    let max = runs.iter().map(percent).fold(0.0, f64::max);
    let mean = runs.iter().map(percent).sum::<f64>() / runs.len() as f64;
    format!("{mean:.1}% ({min:.1} to {max:.1})")
}

/// The median, the 95th percentile and the longest, in minutes.
fn waits(runs: &Runs, counts: impl Fn(&Job) -> bool) -> String {
    let all = runs
        .iter()
        .flat_map(|(jobs, record)| jobs.iter().zip(&record.waits));
    let mut waits: Vec<_> = all
        .filter(|(job, _)| counts(job))
        .map(|(_, wait)| wait / 60)
        .collect();
    waits.sort();
    [50, 95, 100]
        .map(|percent| {
            waits
                .get(waits.len().saturating_sub(1) * percent / 100)
                .map_or("-".into(), u64::to_string)
        })
        .join(" / ")
}

fn replay_seeds(seeds: u64, count: usize, load: f64, one_at_a_time: bool) -> Result<Runs, Refusal> {
    let mut runs = Vec::new();
    for seed in 0..seeds {
        let jobs = workload::generate(seed, count, load * f64::from(NODES * GPUS_A_NODE));
        let record = replay(&jobs, one_at_a_time)?;
        runs.push((jobs, record));
    }
    Ok(runs)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let count: usize = option("--jobs").unwrap_or(10_000);
    let seeds: u64 = option("--seeds").unwrap_or(3);
    let loads = option::<f64>("--load").map_or(vec![0.95, 1.1], |load| vec![load]);
    for load in loads {
        let runyard = replay_seeds(seeds, count, load, false)?;
        let first_come = replay_seeds(seeds, count, load, true)?;
        let row = |name: &str, cell: &dyn Fn(&Runs) -> String| {
            writeln!(
                io::stdout(),
                "| {name} | {} | {} |",
                cell(&runyard),
                cell(&first_come)
            )
        };
        writeln!(
            io::stdout(),
            "\n| Load {load}, {seeds} × {count} jobs | Runyard | First come, first served |\n|---|---|---|"
        )?;
        row("GPUs in use while a job waits", &utilisation)?;
        row("Hours until the last job ends", &|runs| {
            let total_seconds: u64 = runs.iter().map(|(_, record)| record.last_end).sum();
            (total_seconds / seeds / 3600).to_string()
        })?;
        row("Wait in minutes: median / 95% / longest", &|runs| {
            waits(runs, |_| true)
        })?;
        row("Of jobs of 1 to 4 GPUs", &|runs| {
            waits(runs, |job| job.gpus <= 4)
        })?;
        row("Of jobs of 16 or 32 GPUs", &|runs| {
            waits(runs, |job| job.gpus >= 16)
        })?;
        row("Of the heaviest user", &|runs| {
            waits(runs, |job| job.user == USERS[0].0)
        })?;
        row("Of the lightest user", &|runs| {
            waits(runs, |job| job.user == USERS[4].0)
        })?;
    }
    Ok(())
}
