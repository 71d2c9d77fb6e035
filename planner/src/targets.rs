//! Where a run could start now: on all of its nodes, or on none.

use std::cmp::Reverse;

use crate::{
    Capacity, FailureKind, GpuId, MachineId, NodeName, Planner, Request, Run,
    fit::FreeCapacity,
    needs::Demand,
    node::NodeEntry,
    quotas::{Holding, RemainingQuota},
    reservation::Reservation,
};

const HANDFUL: usize = 16;
/// Worth a look at every node that has room, for one that has the data.
const LARGE_DOWNLOAD: u64 = 4 << 30;

/// The place of one rank.
pub(crate) struct Target {
    pub node: NodeName,
    /// It goes to a new slice of that node.
    pub slice: Option<Capacity>,
    pub gpus: Vec<GpuId>,
}

pub(crate) struct Search<'a> {
    pub run: &'a Run,
    pub demand: &'a Demand,
    pub allowance: RemainingQuota,
    /// None of these may be hindered.
    pub kept: &'a [&'a Reservation],
}

#[derive(Default)]
struct Found {
    targets: Vec<Target>,
    gpus: Vec<(MachineId, GpuId)>,
}

impl Planner {
    pub(crate) fn find_targets(&self, search: &Search) -> Option<Vec<Target>> {
        let (compute, wanted) = (&search.run.compute, search.demand.nodes as usize);
        let mut found = Found::default();
        let existing = self.nodes.with_room(compute, search.demand.request);
        let existing = existing.filter(|node| !self.is_spare(node, compute, search.demand));
        let is_guest = search.demand.request == Request::OnInstance;
        let existing = existing.filter(|node| !is_guest || self.host_on(node).is_some());
        for (node, room) in self.best_first(search, existing, |node| {
            self.could_hold(node, search.demand)
                .then_some(search.demand.request)
        }) {
            if self.try_target(search, node, &room, None, &mut found)
                && found.targets.len() == wanted
            {
                return Some(found.targets);
            }
        }
        self.computes[compute]
            .record
            .policy
            .pool
            .as_ref()
            .filter(|_| !is_guest)?;
        let promised: usize = search
            .kept
            .iter()
            .filter(|it| it.compute == *compute)
            .map(|it| it.slices)
            .sum();
        let spare = self
            .nodes_of(compute)
            .filter(|slice| self.is_spare(slice, compute, search.demand))
            .count();
        if self.slices_allowed(compute, spare) < wanted - found.targets.len() + promised {
            return None;
        }
        let booking = |host: &NodeEntry| self.booking(compute, host, search.demand);
        for (host, mut room) in self.best_first(search, self.machines_for(compute), |it| {
            booking(it).map(Capacity::as_share)
        }) {
            let slice = booking(host)?;
            while room.fit(slice.as_share()).is_ok()
                && self.try_target(
                    search,
                    host,
                    &FreeCapacity::empty(slice),
                    Some(slice),
                    &mut found,
                )
            {
                room.take(slice.as_share());
                if found.targets.len() == wanted {
                    return Some(found.targets);
                }
            }
        }
        None
    }

    /// The instance's own run, on whose GPUs a [guest](Request::OnInstance) works.
    pub(crate) fn host_on(&self, node: &NodeEntry) -> Option<&Run> {
        let is_host = |run: &&Run| run.request().is_some_and(Request::is_hosting);
        node.runs.iter().map(|run| &*self.runs[run]).find(is_host)
    }

    /// The nodes that have room for what would be taken of them, with that room.
    ///
    /// First come those that have not failed the run, and where no idle slice must go. Then the node that leaves most GPUs
    /// to others, the one that has most of its data and image, and the fullest: packing small runs lets whole nodes
    /// stay free or fall idle. Unless much depends on the choice, nodes are compared a handful at a time.
    fn best_first<'a>(
        &'a self,
        &Search { run, demand, .. }: &Search<'a>,
        nodes: impl Iterator<Item = &'a NodeEntry>,
        taken_of: impl Fn(&NodeEntry) -> Option<Request>,
    ) -> impl Iterator<Item = (&'a NodeEntry, FreeCapacity)> {
        let failed = run
            .attempts
            .iter()
            .filter(|attempt| attempt.blame == Some(FailureKind::Platform));
        let failed = failed
            .flat_map(|attempt| &attempt.ranks)
            .filter_map(|rank| self.nodes.get(&rank.node));
        let failed: Vec<_> = failed.map(NodeEntry::agent).collect();
        let bytes: u64 = run.uses.iter().map(|(_, bytes)| bytes).sum();
        let at_a_time = if failed.is_empty() && bytes <= LARGE_DOWNLOAD {
            HANDFUL
        } else {
            usize::MAX
        };
        let rate = move |node: &'a NodeEntry| {
            let room = self.room_without(node, |slice| self.is_spare(slice, &run.compute, demand));
            // The cheap test comes first, since in a busy cluster nearly every node fails it.
            let request = (room.free.cpu_millis > 0)
                .then(|| taken_of(node))?
                .filter(|it| room.fit(*it).is_ok())?;
            let (free, opens_a_gpu) = (node.room.free, room.joinable(request).next().is_none());
            let drawbacks = (
                failed.contains(&node.agent()),
                node.room.fit(request).is_err(),
                opens_a_gpu,
            );
            Some((
                (
                    drawbacks,
                    free.gpus,
                    Reverse(node.warmth(run)),
                    free.cpu_millis,
                    free.memory,
                ),
                node,
                room,
            ))
        };
        let mut rated = nodes
            .filter(|node| node.takes_work() && node.meets(&demand.needs))
            .filter_map(rate);
        let handfuls = std::iter::from_fn(move || {
            let mut handful: Vec<_> = rated.by_ref().take(at_a_time).collect();
            handful.sort_by_key(|&(rating, node, _)| (rating, &node.record.name));
            Some(handful).filter(|it| !it.is_empty())
        });
        handfuls.flatten().map(|(_, node, room)| (node, room))
    }

    /// `room` is the node's, or that of the new slice.
    fn try_target(
        &self,
        search: &Search,
        node: &NodeEntry,
        room: &FreeCapacity,
        slice: Option<Capacity>,
        found: &mut Found,
    ) -> bool {
        let Demand {
            request,
            needs,
            nodes,
        } = search.demand;
        let wanted = Holding::of(*request, room.capacity, *nodes);
        let is_allowed =
            search.allowance.allows(wanted) && self.machine_allows(node, search.run, wanted);
        let Some(gpus) = self
            .pick_gpus(node, room, (*request, needs), &found.gpus)
            .filter(|_| is_allowed)
        else {
            return false;
        };
        let target = Target {
            node: node.record.name.clone(),
            slice,
            gpus,
        };
        if search
            .kept
            .iter()
            .any(|kept| self.takes_from(kept, search.demand, &target))
        {
            return false;
        }
        found.gpus.extend(
            target
                .gpus
                .iter()
                .filter_map(|gpu| Some((node.machine_id()?.clone(), gpu.clone()))),
        );
        found.targets.push(target);
        true
    }
}
