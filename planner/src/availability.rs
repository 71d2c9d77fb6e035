//! When a busy node will have room for a run.

use std::{cmp::Reverse, collections::BTreeSet};

use runyard_proto::Phase;

use crate::{
    Capacity, ComputeName, GpuId, NodeName, Planner, Request, Run, RunId, Timestamp,
    fit::FreeCapacity, node::NodeEntry, queue::Group,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum When {
    /// Or as soon as spot runs have been cleared away.
    Now,
    By(Timestamp),
    Unknown,
}

/// Room for one rank.
pub(crate) struct Availability {
    pub node: NodeName,
    pub when: When,
    /// What the rank or its new slice takes of the node, and how many GPUs the rank is given.
    pub taken: Capacity,
    pub gpus: u32,
    pub is_slice: bool,
    /// The spot runs that are in the way.
    pub victims: Vec<RunId>,
    free: Capacity,
}

/// A run or a slice, which will give back its room and its GPUs.
struct Allocation {
    until: When,
    victims: Vec<RunId>,
    /// `None` for one on another node of the machine.
    room: Option<Request>,
    gpus: Vec<GpuId>,
}

impl Availability {
    /// Of nodes that tell no time, the emptiest is likely to be first.
    pub fn rating(&self) -> (When, usize, Reverse<(u32, u64, u64)>) {
        (
            self.when,
            self.victims.len(),
            Reverse((self.free.gpus, self.free.cpu_millis, self.free.memory)),
        )
    }
}

impl Planner {
    /// For one rank on the node itself, or for as many such slices as it holds and the run wants.
    pub(crate) fn vacancies(
        &self,
        now: Timestamp,
        (compute, group): (&ComputeName, &Group),
        node: &NodeEntry,
        slice: Option<Capacity>,
    ) -> Vec<Availability> {
        let (demand, mut room) = (&group.demand, node.room.clone());
        let request = slice.map_or(demand.request, Capacity::as_share);
        let (taken, gpus) = (
            request.need(room.capacity),
            demand.request.need(slice.unwrap_or(room.capacity)).gpus,
        );
        let sound: BTreeSet<_> = self.sound_gpus(node, &demand.needs).cloned().collect();
        let mut usable: BTreeSet<_> = self.free_gpus(node, &demand.needs).cloned().collect();
        let mut occupants = self.occupants(now, group, node);
        occupants.extend(self.neighbours(now, (compute, group), node));
        // Of spot runs, the youngest have least to lose.
        occupants.sort_by_key(|it| {
            (
                it.until,
                it.victims.len(),
                Reverse(it.victims.iter().min().copied()),
            )
        });

        let (mut found, mut when, mut victims, mut occupants) =
            (Vec::new(), When::Now, Vec::new(), occupants.into_iter());
        while found.len() < slice.map_or(1, |_| demand.nodes as usize) {
            let has_gpus = node.record.machine.is_none()
                || room.joinable(request).any(|gpu| sound.contains(gpu))
                || (taken.gpus <= room.free.gpus
                    && gpus as usize * (found.len() + 1) <= usable.len());
            if has_gpus && room.fit(request).is_ok() {
                room.take(request);
                let (node, free, victims) = (
                    node.record.name.clone(),
                    node.room.free,
                    std::mem::take(&mut victims),
                );
                found.push(Availability {
                    node,
                    when,
                    taken,
                    gpus,
                    is_slice: slice.is_some(),
                    victims,
                    free,
                });
                continue;
            }
            let Some(occupant) = occupants.next() else {
                break;
            };
            if helps(&occupant, &room, taken, has_gpus) {
                occupant
                    .room
                    .iter()
                    .for_each(|share| room.give_back(*share, &occupant.gpus));
                usable.extend(
                    occupant
                        .gpus
                        .into_iter()
                        .filter(|it| sound.contains(it) && !room.shared.contains_key(it)),
                );
                when = occupant.until;
                victims.extend(occupant.victims);
            }
        }
        found
    }

    /// When nothing will be left in a slice.
    pub(crate) fn emptying(
        &self,
        now: Timestamp,
        group: &Group,
        slice: &NodeEntry,
    ) -> Availability {
        let Allocation {
            until: when,
            victims,
            ..
        } = self.as_occupant(now, group, slice);
        let (node, taken, free) = (
            slice.record.name.clone(),
            slice.record.capacity,
            slice.room.free,
        );
        Availability {
            node,
            when,
            taken,
            gpus: 0,
            is_slice: false,
            victims,
            free,
        }
    }

    fn occupants(&self, now: Timestamp, waiting: &Group, node: &NodeEntry) -> Vec<Allocation> {
        let of_run = |run: &Run| {
            let attempt = run.live_attempt()?;
            let (request, gpus) =
                attempt.ranks[attempt.rank_on(&node.record.name)?].share(run.request());
            let is_victim = !waiting.is_spot && run.is_preemptible();
            let until = if is_victim || attempt.is_preempted() {
                When::Now
            } else {
                self.latest_end(now, run)
            };
            Some(Allocation {
                until,
                victims: is_victim.then_some(run.id).into_iter().collect(),
                room: Some(request?),
                gpus,
            })
        };
        let abandoned = node.record.abandoned.iter().map(|it| Allocation {
            until: When::By(now),
            victims: Vec::new(),
            room: it.request,
            gpus: it.gpus.clone(),
        });
        node.runs
            .iter()
            .filter_map(|id| of_run(&self.runs[id]))
            .chain(abandoned)
            .collect()
    }

    /// The node's slices that would give way, and the runs that hold its machine's GPUs from other nodes.
    fn neighbours(
        &self,
        now: Timestamp,
        (compute, group): (&ComputeName, &Group),
        node: &NodeEntry,
    ) -> Vec<Allocation> {
        let slices = node.slices.iter().map(|name| &self.nodes[name]);
        let slices = slices.filter(|slice| self.gives_way(slice, compute, &group.demand));
        let holders = self
            .sound_gpus(node, &group.demand.needs)
            .filter_map(|gpu| self.holder_of(node, gpu));
        let others: BTreeSet<_> = holders
            .filter(|name| **name != node.record.name && !node.slices.contains(name))
            .collect();
        // A run that is preempted for another queue would take its GPUs back at once.
        let is_rival = |name: &&NodeName| {
            [name, &&node.record.name]
                .iter()
                .all(|it| self.policy_of(it).competes_for_machines())
        };
        let others = others
            .into_iter()
            .filter(is_rival)
            .flat_map(|name| self.occupants(now, group, &self.nodes[name]));
        slices
            .map(|slice| self.as_occupant(now, group, slice))
            .chain(others.map(|it| Allocation { room: None, ..it }))
            .collect()
    }

    fn as_occupant(&self, now: Timestamp, group: &Group, slice: &NodeEntry) -> Allocation {
        let within = self.occupants(now, group, slice);
        Allocation {
            until: within.iter().map(|it| it.until).max().unwrap_or(When::Now),
            victims: within.iter().flat_map(|it| it.victims.clone()).collect(),
            room: Some(slice.record.capacity.as_share()),
            gpus: within.into_iter().flat_map(|it| it.gpus).collect(),
        }
    }

    pub(crate) fn latest_end(&self, now: Timestamp, run: &Run) -> When {
        let Some(attempt) = run.live_attempt() else {
            return When::Now;
        };
        if run.stop.is_some() || attempt.is_winding_down() || attempt.phase() >= Phase::Finalizing {
            return When::By(now);
        }
        let limit = run
            .timeout_seconds
            .map(|limit| attempt.started_at.unwrap_or(now).after(limit));
        let stopped_at = [limit, attempt.backfill_deadline.map(|(_, at)| at)]
            .into_iter()
            .flatten()
            .min();
        stopped_at.map_or(When::Unknown, |at| {
            When::By(at.after(self.settings.grace_seconds))
        })
    }
}

/// Whether its going would ease a lack. A spot run is not preempted for nothing.
fn helps(occupant: &Allocation, room: &FreeCapacity, wanted: Capacity, has_gpus: bool) -> bool {
    let share = occupant
        .room
        .map(|share| share.need(room.capacity))
        .unwrap_or_default();
    (wanted.cpu_millis > room.free.cpu_millis && share.cpu_millis > 0)
        || (wanted.memory > room.free.memory && share.memory > 0)
        || (!has_gpus && (share.gpus > 0 || !occupant.gpus.is_empty()))
}
