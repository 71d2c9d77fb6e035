//! The order in which waiting runs are offered room.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

use runyard_proto::Priority;

use crate::{ComputeName, Planner, Run, RunId, Timestamp, queue::Group};

/// The least goes first.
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

/// A walk through some computes' queues. Unless a run is [served](Self::go_on), the rest of its group is passed over.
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
                heap.push(Reverse((
                    planner.turn(now, compute, group, runs[0]),
                    compute.clone(),
                    group.clone(),
                )));
            }
        }
        Self(heap)
    }

    pub fn next(&mut self, planner: &Planner, now: Timestamp) -> Option<(RunId, Arc<Group>)> {
        loop {
            let Reverse((turn, compute, group)) = self.0.pop()?;
            // Its owner may have been given something since.
            let current = planner.turn(now, &compute, &group, turn.run);
            if current <= turn {
                return Some((turn.run, group));
            }
            self.0.push(Reverse((current, compute, group)));
        }
    }

    pub fn go_on(&mut self, planner: &Planner, now: Timestamp, served: RunId, group: Arc<Group>) {
        let compute = &planner.runs[&served].compute;
        if let Some(next) = planner.computes[compute].queue.next_in(&group, served) {
            self.0.push(Reverse((
                planner.turn(now, compute, &group, next),
                compute.clone(),
                group,
            )));
        }
    }
}

impl Planner {
    pub(crate) fn turn(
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
        let (_, since) = self.computes[compute]
            .queue
            .fronts
            .get(&group.owner)
            .filter(|(front, _)| *front == run)?;
        Some(since.after(self.settings.queue_patience_seconds))
    }

    /// An attempt has ended. Its equals are being served, however long each of them runs, and are not overdue.
    pub(crate) fn note_turnover(&mut self, now: Timestamp, id: RunId) {
        let run = &self.runs[&id];
        let Some(queue) = self
            .computes
            .get_mut(&run.compute)
            .map(|entry| &mut entry.queue)
        else {
            return;
        };
        let Some((front, since)) = queue.fronts.get_mut(&run.terms.owner) else {
            return;
        };
        let likeness = |run: &Run| {
            run.group().map(|group| Group {
                is_lone: false,
                ..group
            })
        };
        if self.runs.get(front).and_then(|front| likeness(front)) == likeness(run) {
            *since = now;
        }
    }

    /// From 1, if nobody's use changes.
    pub(crate) fn place_of(&self, now: Timestamp, run: &Run, group: &Group) -> usize {
        let own = self.turn(now, &run.compute, group, run.id);
        let ahead = self.computes[&run.compute]
            .queue
            .groups()
            .map(|(group, runs)| {
                // Only a group's first run can be overdue or the head. The rest differ in their ages alone.
                let [first, last] =
                    [0, runs.len() - 1].map(|at| self.turn(now, &run.compute, group, runs[at]));
                runs.partition_point(|other| {
                    QueueKey {
                        run: *other,
                        ..last
                    } < own
                })
                .max((first < own).into())
            });
        1 + ahead.sum::<usize>()
    }
}
