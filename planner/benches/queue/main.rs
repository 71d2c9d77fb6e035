//! Utilisation and waits under a mixed workload, beside first come, first served.
//!
//! `cargo bench --bench queue -- [--jobs N] [--seeds N] [--load L]`

mod replay;
mod workload;

use std::io::{self, Write};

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
    let percent = |(_, it): &(_, Record)| {
        100.0 * it.used_while_queued as f64
            / (it.queued_seconds * u64::from(NODES * GPUS_A_NODE)) as f64
    };
    let (least, most) = (
        runs.iter().map(percent).fold(100.0, f64::min),
        runs.iter().map(percent).fold(0.0, f64::max),
    );
    format!(
        "{:.1}% ({least:.1} to {most:.1})",
        runs.iter().map(percent).sum::<f64>() / runs.len() as f64
    )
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

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (count, seeds): (usize, u64) = (
        option("--jobs").unwrap_or(10_000),
        option("--seeds").unwrap_or(3),
    );
    for load in option::<f64>("--load").map_or(vec![0.95, 1.1], |load| vec![load]) {
        let mut columns = Vec::new();
        for one_at_a_time in [false, true] {
            let jobs = (0..seeds)
                .map(|seed| workload::generate(seed, count, load * f64::from(NODES * GPUS_A_NODE)));
            columns.push(
                jobs.map(|jobs| replay(&jobs, one_at_a_time).map(|it| (jobs, it)))
                    .collect::<Result<Runs, _>>()?,
            );
        }
        let row = |name: &str, cell: &dyn Fn(&Runs) -> String| {
            writeln!(
                io::stdout(),
                "| {name} | {} | {} |",
                cell(&columns[0]),
                cell(&columns[1])
            )
        };
        writeln!(
            io::stdout(),
            "\n| Load {load}, {seeds} × {count} jobs | Runyard | First come, first served |\n|---|---|---|"
        )?;
        row("GPUs in use while a job waits", &utilisation)?;
        row("Hours until the last job ends", &|runs| {
            (runs.iter().map(|(_, it)| it.last_end).sum::<u64>() / seeds / 3600).to_string()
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
