//! When a busy node will have capacity for a run.

use std::{cmp::Reverse, collections::BTreeSet};

use runyard_proto::Phase;

use crate::{
    Capacity, ComputeName, GpuId, NodeName, Planner, Request, Run, RunId, Timestamp,
    model::node::NodeEntry, placement::fit::FreeCapacity, queue::groups::Group,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum When {
    /// Or as soon as spot runs have been cleared away.
    Now,
    By(Timestamp),
    Unknown,
}

/// When and where one rank could start.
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

/// A run or a slice, which will give back its capacity and its GPUs.
struct Allocation {
    until: When,
    victims: Vec<RunId>,
    /// What it takes of this node. `None` if it is on another node of the machine.
    share: Option<Request>,
    gpus: Vec<GpuId>,
}

impl Availability {
    /// The smallest is best. Among nodes with no known time, the emptiest is likely to be free first.
    pub fn rating(&self) -> (When, usize, Reverse<(u32, u64, u64)>) {
        (
            self.when,
            self.victims.len(),
            Reverse((self.free.gpus, self.free.cpu_millis, self.free.memory)),
        )
    }
}

impl Planner {
    /// When one rank could start on the node itself. With `slice`, one entry for each slice of that size that the node
    /// holds and the run wants.
    pub(crate) fn availabilities(
        &self,
        now: Timestamp,
        compute: &ComputeName,
        group: &Group,
        node: &NodeEntry,
        slice: Option<Capacity>,
    ) -> Vec<Availability> {
        let demand = &group.demand;
        let mut free_capacity = node.free_capacity.clone();
        let request = slice.map_or(demand.request, Capacity::as_share);
        let taken = request.need(free_capacity.capacity);
        let gpus = demand
            .request
            .need(slice.unwrap_or(free_capacity.capacity))
            .gpus;
        let wanted = if slice.is_some() {
            demand.nodes as usize
        } else {
            1
        };
        let healthy: BTreeSet<_> = self
            .healthy_gpus(node, &demand.constraints)
            .cloned()
            .collect();
        let mut usable: BTreeSet<_> = self.free_gpus(node, &demand.constraints).cloned().collect();
        let mut allocations = self
            .allocations_by_end(now, compute, group, node)
            .into_iter();

        let mut found = Vec::new();
        let mut when = When::Now;
        let mut victims = Vec::new();
        while found.len() < wanted {
            let has_gpus = node.record.machine.is_none()
                || free_capacity
                    .joinable(request)
                    .any(|gpu| healthy.contains(gpu))
                || (taken.gpus <= free_capacity.free.gpus
                    && gpus as usize * (found.len() + 1) <= usable.len());
            if has_gpus && free_capacity.fit(request).is_ok() {
                free_capacity.take(request);
                found.push(Availability {
                    node: node.record.name.clone(),
                    when,
                    taken,
                    gpus,
                    is_slice: slice.is_some(),
                    victims: std::mem::take(&mut victims),
                    free: node.free_capacity.free,
                });
                continue;
            }

            let Some(allocation) = allocations.next() else {
                break;
            };
            if helps(&allocation, &free_capacity, taken, has_gpus) {
                if let Some(share) = allocation.share {
                    free_capacity.give_back(share, &allocation.gpus);
                }
                let is_freed =
                    |gpu: &GpuId| healthy.contains(gpu) && !free_capacity.shared.contains_key(gpu);
                usable.extend(allocation.gpus.into_iter().filter(is_freed));
                when = allocation.until;
                victims.extend(allocation.victims);
            }
        }
        found
    }

    /// All that uses the node or its machine's GPUs, in the order in which it would go.
    fn allocations_by_end(
        &self,
        now: Timestamp,
        compute: &ComputeName,
        group: &Group,
        node: &NodeEntry,
    ) -> Vec<Allocation> {
        let mut allocations = self.allocations(now, group, node);
        allocations.extend(self.neighbours(now, compute, group, node));
        // Of spot runs, the youngest have least to lose.
        allocations.sort_by_key(|Allocation { until, victims, .. }| {
            (
                *until,
                victims.len(),
                Reverse(victims.iter().min().copied()),
            )
        });
        allocations
    }

    /// When nothing will be left in a slice.
    pub(crate) fn emptying(
        &self,
        now: Timestamp,
        group: &Group,
        slice: &NodeEntry,
    ) -> Availability {
        let allocation = self.allocation_of_slice(now, group, slice);
        Availability {
            node: slice.record.name.clone(),
            when: allocation.until,
            taken: slice.record.capacity,
            gpus: 0,
            is_slice: false,
            victims: allocation.victims,
            free: slice.free_capacity.free,
        }
    }

    fn allocations(&self, now: Timestamp, waiting: &Group, node: &NodeEntry) -> Vec<Allocation> {
        let of_run = |run: &Run| {
            let attempt = run.live_attempt()?;
            let number = attempt.rank_on(&node.record.name)?;
            let (request, gpus) = attempt.ranks[number].share(run.request());
            let is_victim = !waiting.is_spot && run.is_preemptible();
            let until = if is_victim || attempt.is_preempted() {
                When::Now
            } else {
                self.latest_end(now, run)
            };
            Some(Allocation {
                until,
                victims: if is_victim { vec![run.id] } else { Vec::new() },
                share: Some(request?),
                gpus,
            })
        };
        let abandoned = node.record.abandoned.iter().map(|attempt| Allocation {
            until: When::By(now),
            victims: Vec::new(),
            share: attempt.request,
            gpus: attempt.gpus.clone(),
        });
        node.runs
            .iter()
            .filter_map(|id| of_run(&self.runs[id]))
            .chain(abandoned)
            .collect()
    }

    /// The node's slices that could be reclaimed, and the runs of other nodes that hold its machine's GPUs.
    fn neighbours(
        &self,
        now: Timestamp,
        compute: &ComputeName,
        group: &Group,
        node: &NodeEntry,
    ) -> Vec<Allocation> {
        let slices = node
            .slices
            .iter()
            .map(|name| &self.nodes[name])
            .filter(|slice| self.is_reclaimable_once_idle(slice, compute, &group.demand))
            .map(|slice| self.allocation_of_slice(now, group, slice));

        let gpu_holders: BTreeSet<_> = self
            .healthy_gpus(node, &group.demand.constraints)
            .filter_map(|gpu| self.holder_of(node, gpu))
            .filter(|name| **name != node.record.name && !node.slices.contains(name))
            .collect();
        // A run that is preempted for another queue would take its GPUs back at once.
        let competes = |name: &NodeName| self.policy_of(name).competes_for_machines();
        let on_other_nodes = gpu_holders
            .into_iter()
            .filter(|name| competes(name) && competes(&node.record.name))
            .flat_map(|name| self.allocations(now, group, &self.nodes[name]))
            .map(|allocation| Allocation {
                share: None,
                ..allocation
            });

        slices.chain(on_other_nodes).collect()
    }

    fn allocation_of_slice(&self, now: Timestamp, group: &Group, slice: &NodeEntry) -> Allocation {
        let mut whole = Allocation {
            until: When::Now,
            victims: Vec::new(),
            share: Some(slice.record.capacity.as_share()),
            gpus: Vec::new(),
        };
        for part in self.allocations(now, group, slice) {
            whole.until = whole.until.max(part.until);
            whole.victims.extend(part.victims);
            whole.gpus.extend(part.gpus);
        }
        whole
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

/// Whether the allocation holds a resource that is lacking. A spot run is not preempted for nothing.
fn helps(
    allocation: &Allocation,
    free_capacity: &FreeCapacity,
    wanted: Capacity,
    has_gpus: bool,
) -> bool {
    let share = allocation
        .share
        .map(|share| share.need(free_capacity.capacity))
        .unwrap_or_default();
    (wanted.cpu_millis > free_capacity.free.cpu_millis && share.cpu_millis > 0)
        || (wanted.memory > free_capacity.free.memory && share.memory > 0)
        || (!has_gpus && (share.gpus > 0 || !allocation.gpus.is_empty()))
}
