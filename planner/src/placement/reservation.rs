//! Reserving nodes for a blocked run, and backfilling other runs onto them.
//!
//! Without this, a steady stream of small runs would keep a large one waiting for ever. Reservations are worked out
//! afresh in every decision. They are stable, because a reserved node only gets emptier.

use std::collections::BTreeMap;

use crate::{
    Capacity, ComputeName, MachineId, NodeName, Planner, Run, RunId, Timestamp,
    model::node::NodeEntry,
    placement::{
        availability::{Availability, When},
        constraints::Demand,
        targets::Target,
    },
    queue::{
        groups::Group,
        quotas::{Holding, RemainingQuota},
    },
};

/// The time that a run is assumed to need before its command starts, which its time limit does not cover.
const START_MARGIN_SECONDS: u64 = 60;
/// How many nodes of a large compute are compared. Small in tests, so that the simulation covers both cases.
const MAX_CONSIDERED: usize = if cfg!(test) { 2 } else { 128 };

pub(crate) struct Reservation {
    pub run: RunId,
    pub compute: ComputeName,
    /// What the run will take of each node.
    pub nodes: BTreeMap<NodeName, Capacity>,
    /// The machines whose GPUs it waits for, whichever node has them.
    machines: Vec<MachineId>,
    /// How many slices will be carved for it.
    pub slices: usize,
    /// When the last of the nodes is free, if every run in the way has a time limit.
    pub starts_by: Option<Timestamp>,
    /// Nothing is in the way but spot runs and the start of nodes.
    pub is_being_cleared: bool,
    pub victims: Vec<RunId>,
}

impl Planner {
    /// Chooses the nodes that will be free soonest. `None` if new ones will do, or if waiting would not help.
    pub(crate) fn reserve(
        &self,
        now: Timestamp,
        id: RunId,
        group: &Group,
        remaining_quota: RemainingQuota,
        earlier: &[Reservation],
    ) -> Option<Reservation> {
        let compute = &self.runs[&id].compute;
        let demand = &group.demand;
        let wanted = self.nodes_to_reserve(compute, group)?;
        let is_pooled = self.computes[compute].record.policy.pool.is_some();
        let is_open = |node: &&NodeEntry| {
            let is_taken_by = |reservation: &Reservation| {
                reservation.nodes.contains_key(&node.record.name)
                    || reservation.nodes.contains_key(node.agent())
            };
            (node.takes_work() || node.is_starting())
                && node.may_meet(&demand.constraints)
                && !earlier.iter().any(is_taken_by)
        };
        let is_allowed =
            |size| remaining_quota.allows(Holding::of(demand.request, size, demand.nodes));
        let (leaving, staying): (Vec<_>, Vec<_>) = self
            .reservation_candidates(compute, group, is_open)
            .into_iter()
            .partition(|node| self.is_reclaimable_once_idle(node, compute, demand));

        let mut availabilities = Vec::new();
        for node in staying {
            if self.could_hold(node, demand) && is_allowed(node.record.capacity) {
                availabilities.extend(self.availabilities(now, compute, group, node, None));
            }
        }
        let mut max_slices = 0;
        if is_pooled {
            for host in self.machines_for(compute).filter(is_open) {
                if let Some(slice) = self.booking(compute, host, demand)
                    && is_allowed(slice)
                {
                    availabilities.extend(self.availabilities(
                        now,
                        compute,
                        group,
                        host,
                        Some(slice),
                    ));
                }
            }
            max_slices = self.slices_allowed(compute, leaving.len());
        }
        let mut chosen = self.soonest(availabilities, wanted, max_slices, demand)?;

        // At `max_instances`, an old slice must go for each new one.
        let slices = chosen
            .iter()
            .filter(|availability| availability.is_slice)
            .count();
        let mut old: Vec<_> = leaving
            .into_iter()
            .map(|slice| self.emptying(now, group, slice))
            .collect();
        old.sort_by_key(Availability::rating);
        let needed = (0..old.len())
            .find(|gone| self.slices_allowed(compute, *gone) >= slices)
            .unwrap_or(old.len());
        chosen.extend(old.into_iter().take(needed));
        Some(self.reservation_of(now, id, group, chosen))
    }

    /// How many existing nodes a run of the group must wait for. `None` if new nodes will do.
    fn nodes_to_reserve(&self, compute: &ComputeName, group: &Group) -> Option<usize> {
        let record = &self.computes[compute].record;
        let new_nodes = if record.policy.pool.is_some() || record.failure.is_some() {
            0
        } else {
            self.headroom(compute)
        };
        let wanted = (group.demand.nodes as usize).saturating_sub(new_nodes);
        if wanted == 0 {
            return None;
        }
        if group.demand.nodes == 1 && !self.may_preempt(group) && self.nodes.has_starting(compute) {
            return None;
        }
        Some(wanted)
    }

    /// The open nodes. In a large compute, only those that were reserved before and the emptiest
    /// that could hold the run.
    fn reservation_candidates(
        &self,
        compute: &ComputeName,
        group: &Group,
        is_open: impl Fn(&&NodeEntry) -> bool,
    ) -> Vec<&NodeEntry> {
        let entry = &self.computes[compute];
        if entry.nodes.len() <= MAX_CONSIDERED
            || entry.record.policy.pool.is_some()
            || self.may_preempt(group)
        {
            return self.nodes_of(compute).filter(is_open).collect();
        }
        let reserved = entry
            .previously_reserved
            .intersection(&entry.nodes)
            .map(|name| &self.nodes[name])
            .filter(&is_open);
        let others = self
            .nodes
            .emptiest_first(compute)
            .filter(|node| !entry.previously_reserved.contains(&node.record.name))
            .filter(|node| is_open(node) && self.could_hold(node, &group.demand));
        reserved
            .chain(others.take(MAX_CONSIDERED + group.demand.nodes as usize))
            .collect()
    }

    fn soonest(
        &self,
        mut all: Vec<Availability>,
        wanted: usize,
        mut slices: usize,
        demand: &Demand,
    ) -> Option<Vec<Availability>> {
        all.sort_by_key(Availability::rating);
        let mut chosen = Vec::new();
        let mut gpus_left = BTreeMap::new();
        for availability in all {
            let node = &self.nodes[&availability.node];
            // Nodes that share a machine would each count its GPUs.
            let gpus = || self.healthy_gpus(node, &demand.constraints).count() as u32;
            let mut unknown = u32::MAX;
            let left = match node.machine_id() {
                Some(id) => gpus_left.entry(id).or_insert_with(gpus),
                None => &mut unknown,
            };
            if chosen.len() < wanted
                && availability.gpus <= *left
                && (slices > 0 || !availability.is_slice)
            {
                *left -= availability.gpus;
                slices -= usize::from(availability.is_slice);
                chosen.push(availability);
            }
        }
        (chosen.len() == wanted).then_some(chosen)
    }

    fn reservation_of(
        &self,
        now: Timestamp,
        run: RunId,
        group: &Group,
        chosen: Vec<Availability>,
    ) -> Reservation {
        let when = chosen
            .iter()
            .map(|availability| availability.when)
            .max()
            .unwrap_or(When::Unknown);
        let mut nodes = BTreeMap::<_, Capacity>::new();
        for Availability { node, taken, .. } in &chosen {
            let total = nodes.entry(node.clone()).or_default();
            total.cpu_millis += taken.cpu_millis;
            total.memory += taken.memory;
            total.gpus += taken.gpus;
        }
        let with_gpus = chosen.iter().filter(|availability| availability.gpus > 0);
        Reservation {
            run,
            compute: self.runs[&run].compute.clone(),
            machines: with_gpus
                .filter_map(|availability| self.nodes[&availability.node].machine_id().cloned())
                .collect(),
            slices: chosen
                .iter()
                .filter(|availability| availability.is_slice)
                .count(),
            starts_by: match when {
                When::Now => Some(now),
                When::By(time) => Some(time),
                When::Unknown => None,
            },
            is_being_cleared: when == When::Now && self.may_preempt(group),
            victims: chosen
                .into_iter()
                .flat_map(|availability| availability.victims)
                .collect(),
            nodes,
        }
    }

    /// Whether starting `run` on `targets` could delay the run that has the reservation.
    pub(crate) fn is_delayed_by(
        &self,
        reservation: &Reservation,
        run: &Run,
        demand: &Demand,
        targets: &[Target],
    ) -> bool {
        let slices = targets
            .iter()
            .filter(|target| target.slice.is_some())
            .count();
        if reservation.compute == run.compute && reservation.slices > 0 && slices > 0 {
            let reclaimable = self
                .nodes_of(&run.compute)
                .filter(|slice| self.is_reclaimable(slice, &run.compute, demand))
                .count();
            if self.slices_allowed(&run.compute, reclaimable) < slices + reservation.slices {
                return true;
            }
        }
        targets
            .iter()
            .any(|target| self.takes_from(reservation, demand, target))
    }

    pub(crate) fn takes_from(
        &self,
        reservation: &Reservation,
        demand: &Demand,
        target: &Target,
    ) -> bool {
        let node = &self.nodes[&target.node];
        let Some(need) = reservation.nodes.get(&target.node) else {
            return match &node.record.host {
                // The run would keep the slice on a reserved host, which matters unless the slice stays in any case.
                Some(host) => reservation.nodes.contains_key(host) && !self.is_within_minimum(node),
                None => {
                    !target.gpus.is_empty()
                        && node
                            .machine_id()
                            .is_some_and(|id| reservation.machines.contains(id))
                }
            };
        };
        let taken = target
            .slice
            .unwrap_or(demand.request.need(node.record.capacity));
        let free = node.free_capacity.free;
        let leaves_enough =
            |taken: u64, free: u64, need: u64| taken == 0 || need == 0 || free >= taken + need;
        !(leaves_enough(taken.cpu_millis, free.cpu_millis, need.cpu_millis)
            && leaves_enough(taken.memory, free.memory, need.memory)
            && (taken.gpus == 0 || need.gpus == 0))
    }

    /// When a run that was backfilled onto the reserved nodes must be told to stop.
    pub(crate) fn backfill_deadline(&self, reservation: &Reservation) -> Option<Timestamp> {
        Some(reservation.starts_by?.before(self.settings.grace_seconds))
    }

    pub(crate) fn ends_before(
        &self,
        now: Timestamp,
        group: &Group,
        reservation: &Reservation,
    ) -> bool {
        group
            .timeout_seconds
            .is_some_and(|limit| limit <= self.max_backfill_seconds(now, reservation))
    }

    /// The longest time limit with which a run is backfilled onto the reserved nodes. 0 if no run is.
    pub(crate) fn max_backfill_seconds(&self, now: Timestamp, reservation: &Reservation) -> u64 {
        self.backfill_deadline(reservation).map_or(0, |at| {
            now.seconds_until(at).saturating_sub(START_MARGIN_SECONDS)
        })
    }
}
