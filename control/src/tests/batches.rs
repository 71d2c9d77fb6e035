use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::batches::*;

const TOTAL: u64 = 12;
const RETRIES: u32 = 2;

/// Workers die, calls are repeated or come from attempts that were given up, and the scheduler restarts.
#[test]
fn each_mini_batch_is_settled_once_by_a_try_that_really_ran() {
    for seed in 0..2000 {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let (mut ledger, mut stored) = (
            LeaseTable::restore(TOTAL, []),
            BTreeMap::<u64, Batch>::new(),
        );
        let (mut attempts, mut last_word) = ([1, 1], BTreeMap::new());
        let (mut ran, mut failures) = (BTreeSet::new(), BTreeMap::<u64, u32>::new());
        for step in 0.. {
            let (run, slot, is_stormy) = (
                random.random_range(0..2),
                random.random_range(0..2),
                step < 60,
            );
            if is_stormy && random.random_bool(0.1) {
                attempts[run] += 1;
                ledger = LeaseTable::restore(TOTAL, stored.values().cloned());
            }
            let attempt = if is_stormy && random.random_bool(0.2) {
                random.random_range(1..=attempts[run])
            } else {
                attempts[run]
            };
            let (holder, id) = (
                Holder {
                    run: run as u64,
                    attempt,
                    slot,
                },
                (run, attempt, slot),
            );
            let settled = last_word
                .get(&id)
                .cloned()
                .and_then(|finished| ledger.finish(holder, finished, RETRIES));
            let leased = ledger.lease(holder, |holder| {
                attempts[holder.run as usize] == holder.attempt
            });
            if let Some(batch) = settled
                .as_ref()
                .filter(|_| !last_word[&id].error.is_empty())
            {
                *failures.entry(batch.number).or_default() += 1;
            }
            for batch in settled.into_iter().chain(leased.clone()) {
                let before = stored.insert(batch.number, batch);
                assert!(
                    before.is_none_or(|before| before.state != State::Settled),
                    "seed {seed}"
                );
            }
            // The answer may be lost, and then the same call comes again.
            if let Some(batch) = leased.filter(|_| !(is_stormy && random.random_bool(0.2))) {
                let error = if batch.number == 5 { "always" } else { "" }.into();
                ran.insert((batch.number, batch.tries, id));
                last_word.insert(
                    id,
                    Finished {
                        number: batch.number,
                        r#try: batch.tries,
                        failed_items: 3,
                        error,
                    },
                );
            }
            if ledger.tally.is_complete() {
                break;
            }
            assert!(step < 1000, "seed {seed} never ends");
        }
        assert_eq!(
            ledger.tally,
            Tally {
                total: TOTAL,
                succeeded: 11,
                failed: 1,
                failed_items: 3,
                first_error: "always".into()
            }
        );
        assert_eq!(
            (failures, stored.len() as u64),
            ([(5, RETRIES + 1)].into(), TOTAL)
        );
        for Batch {
            number,
            tries,
            holder,
            ..
        } in stored.into_values()
        {
            assert!(
                ran.contains(&(
                    number,
                    tries,
                    (holder.run as usize, holder.attempt, holder.slot)
                )),
                "seed {seed}"
            );
        }
    }
}
