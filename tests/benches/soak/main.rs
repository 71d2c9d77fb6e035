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
    process::{ExitCode, Output},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::StdRng};

use crate::{
    faults::FaultInjector,
    site::Site,
    support::{TestHome, option},
    work::Work,
};

/// At full size, one step takes minutes.
const WAIT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(240);

const CLIENTS: usize = 16;

fn main() -> ExitCode {
    let runs = option("--runs", 2000);
    let store = option("--store", "sqlite".to_owned());
    let seed = option("--seed", rand::random::<u32>());
    assert!(
        ["sqlite", "postgres"].contains(&store.as_str()),
        "--store is sqlite or postgres"
    );
    support::components::set_up(&["docker", "dockerd", "postgres", "minio"]);
    println!("{runs} runs on {store}, with --seed {seed}");

    let mut random = StdRng::seed_from_u64(seed.into());
    let began = Instant::now();
    let jobs: Vec<_> = (0..runs)
        .map(|number| Work::draw(number, &mut random))
        .collect();
    let (client, mut site) = Site::start(store == "postgres");
    let mut injector = FaultInjector::new(random, &site);

    let followed = follow_through_faults(&jobs, &client, &mut site, &mut injector, began);
    println!(
        "{} faults in {:.0} s:",
        injector.count(),
        began.elapsed().as_secs_f64()
    );
    injector.print_summary();

    let audit = audit::Audit::of(&client, &site, &injector, &followed);
    audit.print();
    if audit.is_clean() {
        return ExitCode::SUCCESS;
    }
    site.keep_logs();
    ExitCode::FAILURE
}

/// Submits and follows every job while faults are injected. Returns what each follower printed.
fn follow_through_faults<'a>(
    jobs: &'a [Work],
    client: &TestHome,
    site: &mut Site,
    injector: &mut FaultInjector,
    began: Instant,
) -> Vec<(&'a Work, Output)> {
    // However few the runs, they are spread over one of every kind of fault.
    let next = AtomicUsize::new(0);
    let allowed = AtomicUsize::new(0);
    let finished = AtomicUsize::new(0);
    thread::scope(|scope| {
        let work = || {
            let mut followed = Vec::new();
            while let Some(job) = jobs.get(next.fetch_add(1, SeqCst)) {
                while job.number() >= allowed.load(SeqCst) {
                    thread::sleep(Duration::from_millis(20));
                }
                followed.push((job, job.submit_and_follow(client)));
                let count = finished.fetch_add(1, SeqCst) + 1;
                if count.is_multiple_of(200) {
                    println!(
                        "{:6.0} s  {count} runs have ended",
                        began.elapsed().as_secs_f64()
                    );
                }
            }
            followed
        };
        let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(work)).collect();

        while injector.count() < injector.round_length()
            || !clients.iter().all(|client| client.is_finished())
        {
            let share = (jobs.len() * (injector.count() + 1)).div_ceil(injector.round_length());
            allowed.store(share, SeqCst);
            let outcome = catch_unwind(AssertUnwindSafe(|| injector.inject(site, client)));
            if let Err(panic) = outcome {
                // The clients would wait for ever to be allowed their next job.
                next.store(jobs.len(), SeqCst);
                allowed.store(usize::MAX, SeqCst);
                resume_unwind(panic);
            }
        }
        clients
            .into_iter()
            .flat_map(|client| client.join().unwrap())
            .collect()
    })
}
