//! How long a job that does nothing takes on a warm node, from the start of the command to its exit, beside a
//! bare `docker run` of the same image. Rounds alternate, so that both see the same machine.
//!
//! Usage: cargo bench --bench start [-- --rounds N]
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

use std::{process::Command, time::Instant};

use support::{Yard, bed, stdout, wait_until};

const WARM_UP_ROUNDS: usize = 3;

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let rounds = arguments
        .iter()
        .position(|argument| argument == "--rounds")
        .map_or(50, |at| arguments[at + 1].parse().unwrap());
    assert!(bed::has("docker"), "this needs Docker, and scripts/setup");
    let yard = Yard::new();
    let job = |environment| yard.command(&format!("job create --stream -f {}", yard.job("true", environment)));
    let mut bare = Command::new("docker");
    bare.args(["run", "--rm", "--network", "host", bed::IMAGE, "sh", "-c", "true"]);
    let mut contenders = [
        ("docker run --rm --network host", bare, Vec::new()),
        ("runyard, in a container", job(bed::IN_CONTAINER), Vec::new()),
        ("runyard, environment: host", job(bed::ON_HOST), Vec::new()),
    ];
    for round in 0..WARM_UP_ROUNDS + rounds {
        for (_, command, times) in &mut contenders {
            let start = Instant::now();
            stdout(command);
            times.extend((round >= WARM_UP_ROUNDS).then(|| start.elapsed().as_secs_f64() * 1000.0));
            // Runyard removes its container after it has answered, which must not slow the next contender.
            wait_until("the clean-up", || yard.attempt_folders().is_empty());
        }
    }
    println!("{:32} {:>10} {:>10} {:>14}", format!("{rounds} rounds"), "median ms", "p90 ms", "× docker run");
    let mut baseline = None;
    for (name, _, times) in &mut contenders {
        times.sort_by(f64::total_cmp);
        let (median, slow) = (times[times.len() / 2], times[times.len() * 9 / 10]);
        println!("{name:32} {median:10.1} {slow:10.1} {:14.2}", median / *baseline.get_or_insert(median));
    }
}
