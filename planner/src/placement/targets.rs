//! Where a run could start now: on all of its nodes, or on none.

use std::cmp::Reverse;

use crate::{
    Capacity, FailureKind, GpuId, MachineId, NodeName, Planner, Request, Run,
    model::node::NodeEntry,
    placement::{constraints::Demand, fit::FreeCapacity, reservation::Reservation},
    queue::quotas::{Holding, RemainingQuota},
};

/// How many nodes are compared at a time, unless much depends on the choice.
const BATCH_SIZE: usize = 16;
/// Above this many bytes, every node with free capacity is compared, to find one that has the data.
const LARGE_DOWNLOAD: u64 = 4 << 30;

/// The place of one rank.
pub(crate) struct Target {
    pub node: NodeName,
    /// Set if the rank goes to a new slice of the node.
    pub slice: Option<Capacity>,
    pub gpus: Vec<GpuId>,
}

pub(crate) struct Search<'a> {
    pub run: &'a Run,
    pub demand: &'a Demand,
    pub remaining_quota: RemainingQuota,
    /// The run must delay none of these.
    pub reservations: &'a [&'a Reservation],
}

#[derive(Default)]
struct Found {
    targets: Vec<Target>,
    gpus: Vec<(MachineId, GpuId)>,
}

/// How well a node suits a run. The smallest is best, and the fields are in order of importance.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rating {
    has_failed_the_run: bool,
    must_release_a_slice: bool,
    cannot_share_a_gpu: bool,
    /// The fewer, the more GPUs stay together for other runs.
    free_gpus: u32,
    cached_bytes: Reverse<u64>,
    /// Packing small runs onto the fullest node lets whole nodes stay free or fall idle.
    free_cpu_millis: u64,
    free_memory: u64,
}

impl Planner {
    pub(crate) fn find_targets(&self, search: &Search) -> Option<Vec<Target>> {
        let Search { run, demand, .. } = *search;
        let compute = &run.compute;
        let is_on_instance = demand.request == Request::OnInstance;
        let existing = self
            .nodes
            .with_capacity_for(compute, demand.request)
            .filter(|node| !self.is_reclaimable(node, compute, demand))
            .filter(|node| !is_on_instance || self.host_on(node).is_some());
        let taken_of = |node: &NodeEntry| self.could_hold(node, demand).then_some(demand.request);

        let mut found = Found::default();
        for (node, free_capacity) in self.best_first(search, existing, taken_of) {
            let is_added = self.try_target(search, node, &free_capacity, None, &mut found);
            if is_added && found.targets.len() == demand.nodes as usize {
                return Some(found.targets);
            }
        }
        if is_on_instance || self.computes[compute].record.policy.pool.is_none() {
            return None;
        }
        self.complete_with_new_slices(search, found)
    }

    /// Finds a new slice for each rank that `found` has no target for.
    fn complete_with_new_slices(&self, search: &Search, mut found: Found) -> Option<Vec<Target>> {
        let compute = &search.run.compute;
        let wanted = search.demand.nodes as usize;
        let promised: usize = search
            .reservations
            .iter()
            .filter(|reservation| reservation.compute == *compute)
            .map(|reservation| reservation.slices)
            .sum();
        let reclaimable = self
            .nodes_of(compute)
            .filter(|slice| self.is_reclaimable(slice, compute, search.demand))
            .count();
        if self.slices_allowed(compute, reclaimable) < wanted - found.targets.len() + promised {
            return None;
        }

        let booking = |host: &NodeEntry| self.booking(compute, host, search.demand);
        let taken_of = |host: &NodeEntry| booking(host).map(Capacity::as_share);
        for (host, mut free_capacity) in
            self.best_first(search, self.machines_for(compute), taken_of)
        {
            let slice = booking(host)?;
            let empty_slice = FreeCapacity::empty(slice);
            while free_capacity.fit(slice.as_share()).is_ok() {
                let is_added = self.try_target(search, host, &empty_slice, Some(slice), &mut found);
                if !is_added {
                    break;
                }
                free_capacity.take(slice.as_share());
                if found.targets.len() == wanted {
                    return Some(found.targets);
                }
            }
        }
        None
    }

    /// The instance's own run, on whose GPUs a [`Request::OnInstance`] job works.
    pub(crate) fn host_on(&self, node: &NodeEntry) -> Option<&Run> {
        let is_host = |run: &&Run| run.request().is_some_and(Request::is_hosting);
        node.runs.iter().map(|run| &*self.runs[run]).find(is_host)
    }

    /// The nodes that could give what would be taken of them, each with its free capacity, by
    /// [`Rating`] within each batch.
    fn best_first<'a>(
        &'a self,
        &Search { run, demand, .. }: &Search<'a>,
        nodes: impl Iterator<Item = &'a NodeEntry>,
        taken_of: impl Fn(&NodeEntry) -> Option<Request>,
    ) -> impl Iterator<Item = (&'a NodeEntry, FreeCapacity)> {
        let failed: Vec<_> = run
            .attempts
            .iter()
            .filter(|attempt| attempt.blame == Some(FailureKind::Platform))
            .flat_map(|attempt| &attempt.ranks)
            .filter_map(|rank| self.nodes.get(&rank.node))
            .map(NodeEntry::agent)
            .collect();
        let bytes: u64 = run.uses.iter().map(|(_, bytes)| bytes).sum();
        let batch_size = if failed.is_empty() && bytes <= LARGE_DOWNLOAD {
            BATCH_SIZE
        } else {
            usize::MAX
        };

        let rate = move |node: &'a NodeEntry| {
            let free_capacity = self.free_capacity_without(node, |slice| {
                self.is_reclaimable(slice, &run.compute, demand)
            });
            // The cheap test comes first, since in a busy cluster nearly every node fails it.
            if free_capacity.free.cpu_millis == 0 {
                return None;
            }
            let request = taken_of(node).filter(|request| free_capacity.fit(*request).is_ok())?;
            let free = node.free_capacity.free;
            let rating = Rating {
                has_failed_the_run: failed.contains(&node.agent()),
                must_release_a_slice: node.free_capacity.fit(request).is_err(),
                cannot_share_a_gpu: free_capacity.joinable(request).next().is_none(),
                free_gpus: free.gpus,
                cached_bytes: Reverse(node.cached_bytes(run)),
                free_cpu_millis: free.cpu_millis,
                free_memory: free.memory,
            };
            Some((rating, node, free_capacity))
        };
        let mut rated = nodes
            .filter(|node| node.takes_work() && node.meets(&demand.constraints))
            .filter_map(rate);
        let batches = std::iter::from_fn(move || {
            let mut batch: Vec<_> = rated.by_ref().take(batch_size).collect();
            batch.sort_by_key(|&(rating, node, _)| (rating, &node.record.name));
            (!batch.is_empty()).then_some(batch)
        });
        batches
            .flatten()
            .map(|(_, node, free_capacity)| (node, free_capacity))
    }

    /// Adds a target on the node to `found` if it can, and returns whether it did. `free_capacity` is that of the new
    /// slice, if there is one.
    fn try_target(
        &self,
        search: &Search,
        node: &NodeEntry,
        free_capacity: &FreeCapacity,
        slice: Option<Capacity>,
        found: &mut Found,
    ) -> bool {
        let Demand {
            request,
            constraints,
            nodes,
        } = search.demand;
        let wanted = Holding::of(*request, free_capacity.capacity, *nodes);
        let is_allowed =
            search.remaining_quota.allows(wanted) && self.machine_allows(node, search.run, wanted);
        if !is_allowed {
            return false;
        }
        let Some(gpus) = self.pick_gpus(node, free_capacity, *request, constraints, &found.gpus)
        else {
            return false;
        };

        let target = Target {
            node: node.record.name.clone(),
            slice,
            gpus,
        };
        if search
            .reservations
            .iter()
            .any(|reservation| self.takes_from(reservation, search.demand, &target))
        {
            return false;
        }

        if let Some(machine) = node.machine_id() {
            for gpu in &target.gpus {
                found.gpus.push((machine.clone(), gpu.clone()));
            }
        }
        found.targets.push(target);
        true
    }
}
