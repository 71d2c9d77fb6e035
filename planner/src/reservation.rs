//! Keeping nodes for a blocked run, and what may pass it all the same.
//!
//! Without this, a steady stream of small runs would keep a large one waiting for ever. Reservations are worked out
//! afresh in every decision. They stay put, because a node that is kept only gets emptier.

use std::collections::BTreeMap;

use crate::{
    Capacity, ComputeName, MachineId, NodeName, Planner, Run, RunId, Timestamp,
    availability::{Availability, When},
    needs::Demand,
    node::NodeEntry,
    queue::Group,
    quotas::{Holding, RemainingQuota},
    targets::Target,
};

/// What a run is taken to need before its command starts, from which its time limit counts.
const START_ALLOWANCE_SECONDS: u64 = 60;
/// Small in tests, so that the simulation goes both ways.
const MAX_CONSIDERED: usize = if cfg!(test) { 2 } else { 128 };

pub(crate) struct Reservation {
    pub run: RunId,
    pub compute: ComputeName,
    /// What the run will take of each.
    pub nodes: BTreeMap<NodeName, Capacity>,
    /// The machines whose GPUs it waits for, whichever node has them.
    machines: Vec<MachineId>,
    /// How many slices will be carved for it.
    pub slices: usize,
    /// When the last of them is free, if every run in the way has a time limit.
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
        allowance: RemainingQuota,
        earlier: &[Reservation],
    ) -> Option<Reservation> {
        let (compute, demand) = (&self.runs[&id].compute, &group.demand);
        let entry = &self.computes[compute];
        let is_pooled = entry.record.policy.pool.is_some();
        let new_nodes = if is_pooled || entry.record.failure.is_some() {
            0
        } else {
            self.headroom(compute)
        };
        let wanted = (demand.nodes as usize)
            .checked_sub(new_nodes)
            .filter(|wanted| *wanted > 0)?;
        if demand.nodes == 1 && !self.may_preempt(group) && self.nodes.has_starting(compute) {
            return None;
        }
        let is_open = |node: &&NodeEntry| {
            let is_kept = |kept: &Reservation| {
                [&node.record.name, node.agent()]
                    .iter()
                    .any(|it| kept.nodes.contains_key(it))
            };
            (node.takes_work() || node.is_starting())
                && node.may_meet(&demand.needs)
                && !earlier.iter().any(is_kept)
        };
        let is_allowed = |size| allowance.allows(Holding::of(demand.request, size, demand.nodes));
        let (leaving, staying): (Vec<_>, Vec<_>) = self
            .worth_waiting_for(compute, group, is_open)
            .into_iter()
            .partition(|it| self.gives_way(it, compute, demand));
        let mut vacancies = Vec::new();
        for node in staying
            .into_iter()
            .filter(|it| self.could_hold(it, demand) && is_allowed(it.record.capacity))
        {
            vacancies.extend(self.vacancies(now, (compute, group), node, None));
        }
        for host in self
            .machines_for(compute)
            .take_while(|_| is_pooled)
            .filter(is_open)
        {
            let slice = self
                .booking(compute, host, demand)
                .filter(|slice| is_allowed(*slice));
            vacancies.extend(
                slice
                    .into_iter()
                    .flat_map(|it| self.vacancies(now, (compute, group), host, Some(it))),
            );
        }
        let allowed = if is_pooled {
            self.slices_allowed(compute, leaving.len())
        } else {
            0
        };
        let mut chosen = self.soonest(vacancies, wanted, allowed, demand)?;
        // At `max_instances`, an old slice must go for each new one.
        let slices = chosen.iter().filter(|vacancy| vacancy.is_slice).count();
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

    /// Of a large compute, the emptiest nodes that could hold the run, and those that were kept already.
    fn worth_waiting_for(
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
        let kept = entry
            .kept_before
            .intersection(&entry.nodes)
            .map(|name| &self.nodes[name])
            .filter(&is_open);
        let others = self
            .nodes
            .emptiest_first(compute)
            .filter(|node| !entry.kept_before.contains(&node.record.name));
        let others = others.filter(|node| is_open(node) && self.could_hold(node, &group.demand));
        kept.chain(others.take(MAX_CONSIDERED + group.demand.nodes as usize))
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
        let (mut chosen, mut gpus_left) = (Vec::new(), BTreeMap::new());
        for vacancy in all {
            let node = &self.nodes[&vacancy.node];
            // Nodes that share a machine would each count its GPUs.
            let gpus = || self.sound_gpus(node, &demand.needs).count() as u32;
            let mut unknown = u32::MAX;
            let left = node
                .machine_id()
                .map_or(&mut unknown, |id| gpus_left.entry(id).or_insert_with(gpus));
            if chosen.len() < wanted && vacancy.gpus <= *left && (slices > 0 || !vacancy.is_slice) {
                *left -= vacancy.gpus;
                slices -= usize::from(vacancy.is_slice);
                chosen.push(vacancy);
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
            .map(|vacancy| vacancy.when)
            .max()
            .unwrap_or(When::Unknown);
        let mut nodes = BTreeMap::<_, Capacity>::new();
        for Availability { node, taken, .. } in &chosen {
            let all = nodes.entry(node.clone()).or_default();
            (all.cpu_millis, all.memory) =
                (all.cpu_millis + taken.cpu_millis, all.memory + taken.memory);
            all.gpus += taken.gpus;
        }
        let with_gpus = chosen.iter().filter(|vacancy| vacancy.gpus > 0);
        Reservation {
            run,
            compute: self.runs[&run].compute.clone(),
            machines: with_gpus
                .filter_map(|vacancy| self.nodes[&vacancy.node].machine_id().cloned())
                .collect(),
            slices: chosen.iter().filter(|vacancy| vacancy.is_slice).count(),
            starts_by: match when {
                When::Now => Some(now),
                When::By(time) => Some(time),
                When::Unknown => None,
            },
            is_being_cleared: when == When::Now && self.may_preempt(group),
            victims: chosen
                .into_iter()
                .flat_map(|vacancy| vacancy.victims)
                .collect(),
            nodes,
        }
    }

    /// Whether a run that started there could make the other wait longer.
    pub(crate) fn is_hindered(
        &self,
        kept: &Reservation,
        run: &Run,
        demand: &Demand,
        targets: &[Target],
    ) -> bool {
        let slices = targets
            .iter()
            .filter(|target| target.slice.is_some())
            .count();
        let uses_up_slices = kept.compute == run.compute && kept.slices > 0 && slices > 0 && {
            let spare = self
                .nodes_of(&run.compute)
                .filter(|slice| self.is_spare(slice, &run.compute, demand));
            self.slices_allowed(&run.compute, spare.count()) < slices + kept.slices
        };
        uses_up_slices
            || targets
                .iter()
                .any(|target| self.takes_from(kept, demand, target))
    }

    pub(crate) fn takes_from(&self, kept: &Reservation, demand: &Demand, target: &Target) -> bool {
        let node = &self.nodes[&target.node];
        let Some(need) = kept.nodes.get(&target.node) else {
            return match &node.record.host {
                // It would keep the slice there, unless that stays in any case.
                Some(host) => kept.nodes.contains_key(host) && !self.is_reserved(node),
                None => {
                    !target.gpus.is_empty()
                        && node
                            .machine_id()
                            .is_some_and(|id| kept.machines.contains(id))
                }
            };
        };
        let (taken, free) = (
            target
                .slice
                .unwrap_or(demand.request.need(node.record.capacity)),
            node.room.free,
        );
        let leaves_enough =
            |taken: u64, free: u64, need: u64| taken == 0 || need == 0 || free >= taken + need;
        !(leaves_enough(taken.cpu_millis, free.cpu_millis, need.cpu_millis)
            && leaves_enough(taken.memory, free.memory, need.memory)
            && (taken.gpus == 0 || need.gpus == 0))
    }

    /// When a run that has been let onto the kept nodes must be told to stop.
    pub(crate) fn leaving_time(&self, kept: &Reservation) -> Option<Timestamp> {
        Some(kept.starts_by?.before(self.settings.grace_seconds))
    }

    pub(crate) fn ends_before(&self, now: Timestamp, group: &Group, kept: &Reservation) -> bool {
        group
            .timeout_seconds
            .is_some_and(|limit| limit <= self.longest_backfill(now, kept))
    }

    /// The longest time limit with which a run is let onto the kept nodes. 0 if there is none.
    pub(crate) fn longest_backfill(&self, now: Timestamp, kept: &Reservation) -> u64 {
        self.leaving_time(kept).map_or(0, |at| {
            now.seconds_until(at)
                .saturating_sub(START_ALLOWANCE_SECONDS)
        })
    }
}
