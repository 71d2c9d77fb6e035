//! Many runs through the real binary and a Docker engine of its own, while one random fault follows another.
//! It ends with 0 only if no run was lost, none ran twice without cause, every log and result is right, and nothing is left.
//!
//! Usage, as root: cargo bench --bench soak [-- --runs N] [--store sqlite|postgres] [--seed S]
#![allow(clippy::unwrap_used)]

mod audit;
mod faults;
mod results;
mod site;
#[path = "../../support/mod.rs"]
mod support;
mod work;

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    process::ExitCode,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};

use crate::{faults::Storm, site::Site, support::option, work::Work};

/// At full size, one step takes minutes.
const WAIT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(240);

const CLIENTS: usize = 16;

fn main() -> ExitCode {
    let (runs, store, seed) = (
        option("--runs", 2000),
        option("--store", "sqlite".to_owned()),
        option("--seed", rand::random::<u32>()),
    );
    assert!(
        ["sqlite", "postgres"].contains(&store.as_str()),
        "--store is sqlite or postgres"
    );
    support::components::set_up(&["docker", "dockerd", "postgres", "minio"]);
    println!("{runs} runs on {store}, with --seed {seed}");
    let (mut random, began) = (StdRng::seed_from_u64(seed.into()), Instant::now());
    let jobs: Vec<_> = (0..runs)
        .map(|number| Work::draw(number, &mut random))
        .collect();
    let (client, mut site) = Site::start(store == "postgres");
    let mut storm = Storm::new(random, &site);

    // However few the runs, they are spread over one of every kind of fault.
    let (next, allowed, finished) = (
        AtomicUsize::new(0),
        AtomicUsize::new(0),
        AtomicUsize::new(0),
    );
    let followed: Vec<_> = thread::scope(|scope| {
        let work = || {
            let mut followed = Vec::new();
            while let Some(job) = jobs.get(next.fetch_add(1, SeqCst)) {
                while job.number() >= allowed.load(SeqCst) {
                    thread::sleep(Duration::from_millis(20));
                }
                followed.push((job, job.submit_and_follow(&client)));
                let count = finished.fetch_add(1, SeqCst) + 1;
                if count % 200 == 0 {
                    println!(
                        "{:6.0} s  {count} runs have ended",
                        began.elapsed().as_secs_f64()
                    );
                }
            }
            followed
        };
        let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(work)).collect();
        while storm.count() < storm.round_length()
            || !clients.iter().all(|client| client.is_finished())
        {
            allowed.store(
                (runs * (storm.count() + 1)).div_ceil(storm.round_length()),
                SeqCst,
            );
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| storm.strike(&mut site, &client)))
            {
                // The clients would wait for their turns for ever.
                next.store(runs, SeqCst);
                allowed.store(usize::MAX, SeqCst);
                resume_unwind(panic);
            }
        }
        clients
            .into_iter()
            .flat_map(|client| client.join().unwrap())
            .collect()
    });
    println!(
        "{} faults in {:.0} s:",
        storm.count(),
        began.elapsed().as_secs_f64()
    );
    storm.print_summary();

    let audit = audit::Audit::of(&client, &site, &storm, &followed);
    audit.print();
    if audit.is_clean() {
        return ExitCode::SUCCESS;
    }
    site.keep_logs();
    ExitCode::FAILURE
}
