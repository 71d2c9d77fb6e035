//! Starting queued runs.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Attempt, ComputeName, Planner, Rank, RunId, Timestamp, UserName,
    node::NodeEntry,
    order::{Class, QueueIter},
    queue::Group,
    quotas::{Holding, RemainingQuota},
    reservation::Reservation,
    targets::{Search, Target},
};

/// What a run is held to by those that were offered room before it.
#[derive(Default)]
struct Round {
    reservations: Vec<Reservation>,
    /// The computes whose first blocked run has its reservation.
    has_head: BTreeSet<ComputeName>,
    /// Quota that a user's earlier runs wait for. Small runs would otherwise keep it from a large one for ever.
    promised: BTreeMap<(ComputeName, UserName), Holding>,
}

impl Planner {
    /// Goes through the queues of computes that draw on the same machines, or of one compute.
    pub(crate) fn place_queued(&mut self, now: Timestamp, computes: &[ComputeName]) {
        for compute in computes {
            let entry = self.compute_mut(compute);
            entry.queue.refresh_fronts(now);
            entry.kept_before = entry
                .reservations
                .drain(..)
                .flat_map(|it| it.nodes.into_keys())
                .collect();
        }
        if self.halting {
            return;
        }
        let (mut round, mut turns) = (Round::default(), QueueIter::new(self, now, computes));
        while let Some((id, group)) = turns.next(self, now) {
            if self.serve(now, id, &group, &mut round) {
                turns.go_on(self, now, id, group);
            }
        }
        for compute in computes {
            self.compute_mut(compute).queue.refresh_fronts(now);
        }
        for reservation in round.reservations {
            let compute = reservation.compute.clone();
            self.compute_mut(&compute).reservations.push(reservation);
        }
    }

    /// Returns whether the run has started, or will as soon as room that is being cleared for it is free.
    fn serve(&mut self, now: Timestamp, id: RunId, group: &Group, round: &mut Round) -> bool {
        self.nodes.refresh();
        let compute = self.runs[&id].compute.clone();
        let tenant = (compute.clone(), group.owner.clone());
        let whole = self.allowance(&compute, &group.owner);
        let allowance = whole.less(round.promised.get(&tenant).copied().unwrap_or_default());
        let is_within_quota = self.excess(&compute, &group.demand, allowance).is_none();
        if is_within_quota && self.try_to_start(now, id, group, allowance, &round.reservations) {
            return true;
        }
        let may_reserve =
            is_within_quota && (!round.has_head.contains(&compute) || self.may_preempt(group));
        let reservation = may_reserve
            .then(|| self.reserve(now, id, group, allowance, &round.reservations))
            .flatten()
            .filter(|reservation| {
                reservation.is_being_cleared || round.has_head.insert(compute.clone())
            });
        // One that a lowered quota will never let start holds nothing up.
        let waits_for_quota = !is_within_quota
            && self
                .excess(&compute, &group.demand, whole.untouched())
                .is_none();
        if waits_for_quota || (reservation.is_some() && !whole.is_unlimited()) {
            let promised = round.promised.entry(tenant).or_default();
            *promised = *promised + self.least_holding(&compute, &group.demand);
        }
        let Some(reservation) = reservation else {
            return false;
        };
        let is_being_cleared = reservation.is_being_cleared;
        for victim in reservation.victims.iter().filter(|_| is_being_cleared) {
            self.preempt(
                *victim,
                format!(
                    "for {}",
                    self.runs[&id].name_in_reason_of(&self.runs[victim])
                ),
            );
        }
        round.reservations.push(reservation);
        is_being_cleared
    }

    /// Room that is kept for another run is the last resort, and only for a run that will be gone in time.
    fn try_to_start(
        &mut self,
        now: Timestamp,
        id: RunId,
        group: &Group,
        left: RemainingQuota,
        kept: &[Reservation],
    ) -> bool {
        let find = |kept: &[&Reservation]| {
            self.find_targets(&Search {
                run: &self.runs[&id],
                demand: &group.demand,
                allowance: left,
                kept,
            })
        };
        let Some(anywhere) = find(&[]) else {
            return false;
        };
        let hindered = |targets: &[Target]| -> Vec<_> {
            kept.iter()
                .filter(|it| self.is_hindered(it, &self.runs[&id], &group.demand, targets))
                .collect()
        };
        let in_the_way = hindered(&anywhere);
        let outlasted: Vec<_> = kept
            .iter()
            .filter(|it| !self.ends_before(now, group, it))
            .collect();
        let targets = match in_the_way.is_empty() {
            true => Some(anywhere),
            false => find(&kept.iter().collect::<Vec<_>>()).or_else(|| find(&outlasted)),
        };
        let Some(targets) = targets else {
            for reservation in in_the_way {
                self.compute_mut(&reservation.compute).queue.head = Some(reservation.run);
            }
            return false;
        };
        let promise = hindered(&targets)
            .into_iter()
            .filter_map(|it| Some((it.run, self.leaving_time(it)?)));
        let backfill_deadline = promise.min_by_key(|(_, at)| *at);
        self.start(now, id, group, targets, backfill_deadline);
        true
    }

    pub(crate) fn start(
        &mut self,
        now: Timestamp,
        id: RunId,
        group: &Group,
        targets: Vec<Target>,
        backfill_deadline: Option<(RunId, Timestamp)>,
    ) {
        let compute = self.runs[&id].compute.clone();
        let is_overdue = self.turn(now, &compute, group, id).class == Class::Overdue;
        let safe_until =
            (group.is_spot && is_overdue).then(|| now.after(self.settings.queue_patience_seconds));
        let ranks = self
            .make_room(now, &compute, &group.demand, targets)
            .into_iter()
            .map(|(name, gpus)| {
                let node = &self.nodes[&name].record;
                let node_boot = node.created_at.zip(self.nodes[&name].first_connected_at);
                Rank {
                    part: group.demand.request.part_of(node.capacity),
                    price: node.price,
                    node_boot,
                    ..Rank::new(name, gpus)
                }
            });
        let attempt = Attempt {
            backfill_deadline,
            safe_until,
            ..Attempt::new(now, ranks.collect())
        };
        self.compute_mut(&compute).queue.remove(group, id);
        self.run_mut(id).attempts.push(attempt);
        self.bring_account_to(now, id);
        self.occupy(id);
    }

    pub(crate) fn nodes_of(&self, compute: &ComputeName) -> impl Iterator<Item = &NodeEntry> {
        self.computes[compute]
            .nodes
            .iter()
            .map(|node| &self.nodes[node])
    }
}
