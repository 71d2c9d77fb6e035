use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::batches::*;

const TOTAL: u64 = 12;
const RETRIES: u32 = 2;

/// A holder's run, attempt and slot.
type HolderKey = (u64, u32, u32);

fn key_of(holder: Holder) -> HolderKey {
    (holder.run, holder.attempt, holder.slot)
}

/// Two workers with two slots each. Mini-batch 5 always fails.
struct Simulation {
    seed: u64,
    random: Xoshiro256PlusPlus,
    table: LeaseTable,
    stored: BTreeMap<u64, Batch>,
    /// Each worker's current attempt.
    attempts: [u32; 2],
    last_reports: BTreeMap<HolderKey, Finished>,
    /// The mini-batch, the try and the holder of each try that really ran.
    ran: BTreeSet<(u64, u32, HolderKey)>,
    failures: BTreeMap<u64, u32>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        Self {
            seed,
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            table: LeaseTable::restore(TOTAL, []),
            stored: BTreeMap::new(),
            attempts: [1, 1],
            last_reports: BTreeMap::new(),
            ran: BTreeSet::new(),
            failures: BTreeMap::new(),
        }
    }

    fn next_caller(&mut self, has_faults: bool) -> Holder {
        let run: usize = self.random.random_range(0..2);
        let slot = self.random.random_range(0..2);
        if has_faults && self.random.random_bool(0.1) {
            self.attempts[run] += 1;
            self.table = LeaseTable::restore(TOTAL, self.stored.values().cloned());
        }
        let attempt = if has_faults && self.random.random_bool(0.2) {
            self.random.random_range(1..=self.attempts[run])
        } else {
            self.attempts[run]
        };
        Holder {
            run: run as u64,
            attempt,
            slot,
        }
    }

    /// One holder reports its last try, and asks for the next.
    fn step(&mut self, has_faults: bool) {
        let holder = self.next_caller(has_faults);
        let key = key_of(holder);
        if let Some(report) = self.last_reports.get(&key)
            && let Some(batch) = self.table.finish(holder, report.clone(), RETRIES)
        {
            if !report.error.is_empty() {
                *self.failures.entry(batch.number).or_default() += 1;
            }
            self.store(batch);
        }

        let is_live = |holder: Holder| self.attempts[holder.run as usize] == holder.attempt;
        let Some(batch) = self.table.lease(holder, is_live) else {
            return;
        };
        self.store(batch.clone());
        // The answer may be lost, and then the same call comes again.
        if has_faults && self.random.random_bool(0.2) {
            return;
        }

        self.ran.insert((batch.number, batch.tries, key));
        let error = if batch.number == 5 { "always" } else { "" };
        let report = Finished {
            number: batch.number,
            r#try: batch.tries,
            failed_items: 3,
            error: error.into(),
        };
        self.last_reports.insert(key, report);
    }

    fn store(&mut self, batch: Batch) {
        let seed = self.seed;
        let before = self.stored.insert(batch.number, batch);
        assert!(
            before.is_none_or(|before| before.state != State::Settled),
            "seed {seed}"
        );
    }
}

/// Workers die, calls are repeated or come from attempts that were given up, and the scheduler
/// restarts.
#[test]
fn each_mini_batch_is_settled_once_by_a_try_that_really_ran() {
    for seed in 0..2000 {
        let mut simulation = Simulation::new(seed);
        for step in 0.. {
            simulation.step(step < 60);
            if simulation.table.tally.is_complete() {
                break;
            }
            assert!(step < 1000, "seed {seed} never ends");
        }

        let expected = Tally {
            total: TOTAL,
            succeeded: 11,
            failed: 1,
            failed_items: 3,
            first_error: "always".into(),
        };
        assert_eq!(simulation.table.tally, expected);
        assert_eq!(simulation.failures, [(5, RETRIES + 1)].into());
        assert_eq!(simulation.stored.len() as u64, TOTAL);
        for batch in simulation.stored.values() {
            let last_try = (batch.number, batch.tries, key_of(batch.holder));
            assert!(simulation.ran.contains(&last_try), "seed {seed}");
        }
    }
}
