//! Who works on which mini-batch of a parallel step. They are too many to be runs.
//!
//! Every call can be repeated. A mini-batch is settled by one try alone, and only that try's
//! results are collected.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One process of one attempt of a worker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub run: u64,
    pub attempt: u32,
    pub slot: u32,
}

/// The record to store whenever a call returns it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub number: u64,
    /// How often it has been handed out, and to whom last.
    pub tries: u32,
    pub holder: Holder,
    pub state: State,
    /// The tries that failed. Those that were lost with a node do not count.
    failures: u32,
    failed_items: u64,
    error: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    Leased,
    ToRetry,
    Settled,
}

/// A worker's report of a try.
#[derive(Clone, Debug, Deserialize)]
pub struct Finished {
    pub number: u64,
    pub r#try: u32,
    #[serde(default)]
    pub failed_items: u64,
    /// Empty if it succeeded.
    #[serde(default)]
    pub error: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    /// 0 until a worker has split the input.
    pub total: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub failed_items: u64,
    pub first_error: String,
}

#[derive(Default)]
pub struct LeaseTable {
    pub tally: Tally,
    /// Mini-batches from this number on have never been handed out.
    next_fresh: u64,
    unsettled: BTreeMap<u64, Batch>,
}

impl Batch {
    fn is_leased_to(&self, holder: Holder) -> bool {
        self.state == State::Leased && self.holder == holder
    }
}

impl Tally {
    pub fn is_complete(&self) -> bool {
        self.total > 0 && self.succeeded + self.failed >= self.total
    }
}

impl LeaseTable {
    pub fn restore(total: u64, stored: impl IntoIterator<Item = Batch>) -> Self {
        let mut table = Self {
            tally: Tally {
                total,
                ..Tally::default()
            },
            ..Self::default()
        };
        for batch in stored {
            table.record(batch);
        }
        table
    }

    pub fn holders(&self) -> impl Iterator<Item = Holder> {
        self.unsettled.values().map(|batch| batch.holder)
    }

    /// `None` for a repeat, and for a try that has been given to someone else since.
    pub fn finish(
        &mut self,
        holder: Holder,
        finished: Finished,
        max_retries: u32,
    ) -> Option<Batch> {
        let held = self.unsettled.get(&finished.number)?;
        if !held.is_leased_to(holder) || held.tries != finished.r#try {
            return None;
        }
        let has_failed = !finished.error.is_empty();
        let failures = held.failures + u32::from(has_failed);
        let state = if has_failed && failures <= max_retries {
            State::ToRetry
        } else {
            State::Settled
        };
        Some(self.record(Batch {
            state,
            failures,
            failed_items: finished.failed_items,
            error: finished.error,
            ..held.clone()
        }))
    }

    /// `None` if nothing is free. The worker then ends, and does not hold its node in case another
    /// worker dies: the dead worker's next attempt takes up what it left.
    pub fn lease(&mut self, holder: Holder, is_live: impl Fn(Holder) -> bool) -> Option<Batch> {
        let held = self
            .unsettled
            .values()
            .find(|batch| batch.is_leased_to(holder));
        if let Some(held) = held {
            return Some(held.clone());
        }

        let free = self
            .unsettled
            .values()
            .find(|batch| batch.state == State::ToRetry || !is_live(batch.holder));
        let batch = match free {
            Some(free) => Batch {
                tries: free.tries + 1,
                holder,
                state: State::Leased,
                ..free.clone()
            },
            None if self.next_fresh >= self.tally.total => return None,
            None => Batch {
                number: self.next_fresh,
                tries: 1,
                holder,
                state: State::Leased,
                failures: 0,
                failed_items: 0,
                error: String::new(),
            },
        };
        Some(self.record(batch))
    }

    fn record(&mut self, batch: Batch) -> Batch {
        self.next_fresh = self.next_fresh.max(batch.number + 1);
        self.unsettled.remove(&batch.number);
        match batch.state {
            State::Leased | State::ToRetry => {
                self.unsettled.insert(batch.number, batch.clone());
            }
            State::Settled if batch.error.is_empty() => self.tally.succeeded += 1,
            State::Settled => {
                if self.tally.failed == 0 {
                    self.tally.first_error.clone_from(&batch.error);
                }
                self.tally.failed += 1;
                self.tally.failed_items =
                    self.tally.failed_items.saturating_add(batch.failed_items);
            }
        }
        batch
    }
}
