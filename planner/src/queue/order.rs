//! The order in which waiting runs are offered capacity.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

use runyard_proto::Priority;

use crate::{ComputeName, Planner, Run, RunId, Timestamp, queue::groups::Group};

/// The run with the smallest key goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueKey {
    pub class: Class,
    pub claim: Claim,
    run: RunId,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    /// It is its owner's oldest, and nothing has moved for too long. This is why no run starves.
    Overdue,
    Ordinary(Reverse<Priority>),
    Spot(Reverse<Priority>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Claim {
    Head,
    /// By age alone, whatever its owner has used.
    Age,
    FairShare {
        score: u64,
    },
}

/// A walk through some computes' queues. The rest of a run's group is skipped unless
/// [`Self::continue_group`] is called.
pub(crate) struct QueueIter(BinaryHeap<Reverse<(QueueKey, ComputeName, Arc<Group>)>>);

impl QueueIter {
    pub fn new<'a>(
        planner: &Planner,
        now: Timestamp,
        computes: impl IntoIterator<Item = &'a ComputeName>,
    ) -> Self {
        let mut heap = BinaryHeap::new();
        for compute in computes {
            for (group, runs) in planner.computes[compute].queue.groups() {
                let key = planner.queue_key(now, compute, group, runs[0]);
                heap.push(Reverse((key, compute.clone(), group.clone())));
            }
        }
        Self(heap)
    }

    pub fn next(&mut self, planner: &Planner, now: Timestamp) -> Option<(RunId, Arc<Group>)> {
        loop {
            let Reverse((key, compute, group)) = self.0.pop()?;
            // The owner's score may have risen since the key was computed.
            let current = planner.queue_key(now, &compute, &group, key.run);
            if current <= key {
                return Some((key.run, group));
            }
            self.0.push(Reverse((current, compute, group)));
        }
    }

    pub fn continue_group(
        &mut self,
        planner: &Planner,
        now: Timestamp,
        served: RunId,
        group: Arc<Group>,
    ) {
        let compute = &planner.runs[&served].compute;
        if let Some(next) = planner.computes[compute].queue.next_in(&group, served) {
            let key = planner.queue_key(now, compute, &group, next);
            self.0.push(Reverse((key, compute.clone(), group)));
        }
    }
}

impl Planner {
    pub(crate) fn queue_key(
        &self,
        now: Timestamp,
        compute: &ComputeName,
        group: &Group,
        run: RunId,
    ) -> QueueKey {
        let class = match self.overdue_at(compute, group, run) {
            Some(at) if at <= now => Class::Overdue,
            _ if group.is_spot => Class::Spot(Reverse(group.priority)),
            _ => Class::Ordinary(Reverse(group.priority)),
        };
        let claim = match self.computes[compute].queue.head {
            Some(head) if head == run => Claim::Head,
            _ if group.is_lone || class == Class::Overdue => Claim::Age,
            _ => Claim::FairShare {
                score: self.score(now, &group.owner),
            },
        };
        QueueKey { class, claim, run }
    }

    pub(crate) fn overdue_at(
        &self,
        compute: &ComputeName,
        group: &Group,
        run: RunId,
    ) -> Option<Timestamp> {
        let (front, since) = self.computes[compute].queue.fronts.get(&group.owner)?;
        (*front == run).then(|| since.after(self.settings.queue_patience_seconds))
    }

    /// Called when an attempt has ended. The owner's runs of the same group are making progress, however long each of
    /// them takes, so they are not overdue.
    pub(crate) fn note_turnover(&mut self, now: Timestamp, id: RunId) {
        let run = &self.runs[&id];
        let Some(entry) = self.computes.get_mut(&run.compute) else {
            return;
        };
        let Some((front, since)) = entry.queue.fronts.get_mut(&run.terms.owner) else {
            return;
        };
        let group_of = |run: &Run| {
            run.group().map(|group| Group {
                is_lone: false,
                ..group
            })
        };
        if self.runs.get(front).and_then(|front| group_of(front)) == group_of(run) {
            *since = now;
        }
    }

    /// The run's position in its queue, counted from 1, if nobody's usage changes.
    pub(crate) fn place_of(&self, now: Timestamp, run: &Run, group: &Group) -> usize {
        let own = self.queue_key(now, &run.compute, group, run.id);
        let mut place = 1;
        for (group, runs) in self.computes[&run.compute].queue.groups() {
            // Only a group's first run can be overdue or the head. The rest differ in their ages alone.
            let first = self.queue_key(now, &run.compute, group, runs[0]);
            let last = self.queue_key(now, &run.compute, group, runs[runs.len() - 1]);
            let ahead = runs.partition_point(|&run| QueueKey { run, ..last } < own);
            place += ahead.max(usize::from(first < own));
        }
        place
    }
}
