//! Starting queued runs.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Attempt, ComputeName, Planner, Rank, RunId, Timestamp, UserName,
    model::node::NodeEntry,
    placement::{
        reservation::Reservation,
        targets::{Search, Target},
    },
    queue::{
        groups::Group,
        order::{Class, QueueIter},
        quotas::{Holding, RemainingQuota},
    },
};

/// What the runs earlier in one pass through the queues have claimed.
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
            entry.previously_reserved = entry
                .reservations
                .drain(..)
                .flat_map(|reservation| reservation.nodes.into_keys())
                .collect();
        }
        if self.halting {
            return;
        }

        let mut round = Round::default();
        let mut queue = QueueIter::new(self, now, computes);
        while let Some((id, group)) = queue.next(self, now) {
            if self.schedule_run(now, id, &group, &mut round) {
                queue.continue_group(self, now, id, group);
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

    /// Returns whether the run has started, or will as soon as the runs that are preempted for it have ended.
    fn schedule_run(
        &mut self,
        now: Timestamp,
        id: RunId,
        group: &Group,
        round: &mut Round,
    ) -> bool {
        self.nodes.refresh();
        let compute = self.runs[&id].compute.clone();
        let quota_key = (compute.clone(), group.owner.clone());
        let whole = self.remaining_quota(&compute, &group.owner);
        let remaining_quota =
            whole.less(round.promised.get(&quota_key).copied().unwrap_or_default());
        let is_within_quota = self
            .quota_violation(&compute, &group.demand, remaining_quota)
            .is_none();
        if is_within_quota
            && self.try_to_start(now, id, group, remaining_quota, &round.reservations)
        {
            return true;
        }

        let may_reserve =
            is_within_quota && (!round.has_head.contains(&compute) || self.may_preempt(group));
        let mut reservation = None;
        if may_reserve
            && let Some(candidate) =
                self.reserve(now, id, group, remaining_quota, &round.reservations)
        {
            if candidate.is_being_cleared {
                reservation = Some(candidate);
            } else if !round.has_head.contains(&compute) {
                round.has_head.insert(compute.clone());
                reservation = Some(candidate);
            }
        }

        // A run that a lowered quota will never let start blocks no other run.
        let waits_for_quota = !is_within_quota
            && self
                .quota_violation(&compute, &group.demand, whole.unused())
                .is_none();
        if waits_for_quota || (reservation.is_some() && !whole.is_unlimited()) {
            let promised = round.promised.entry(quota_key).or_default();
            *promised = *promised + self.least_holding(&compute, &group.demand);
        }

        let Some(reservation) = reservation else {
            return false;
        };
        let is_being_cleared = reservation.is_being_cleared;
        if is_being_cleared {
            for victim in &reservation.victims {
                let name = self.runs[&id].name_in_reason_of(&self.runs[victim]);
                self.preempt(*victim, format!("for {name}"));
            }
        }
        round.reservations.push(reservation);
        is_being_cleared
    }

    /// Capacity that is reserved for another run is the last resort, and only for a run that will
    /// end in time (backfill).
    fn try_to_start(
        &mut self,
        now: Timestamp,
        id: RunId,
        group: &Group,
        remaining_quota: RemainingQuota,
        reservations: &[Reservation],
    ) -> bool {
        let run = &self.runs[&id];
        let demand = &group.demand;
        let find_avoiding = |reservations: &[&Reservation]| {
            self.find_targets(&Search {
                run,
                demand,
                remaining_quota,
                reservations,
            })
        };
        let delayed_by = |targets: &[Target]| -> Vec<_> {
            reservations
                .iter()
                .filter(|reservation| self.is_delayed_by(reservation, run, demand, targets))
                .collect()
        };

        let Some(anywhere) = find_avoiding(&[]) else {
            return false;
        };
        let in_the_way = delayed_by(&anywhere);
        let targets = if in_the_way.is_empty() {
            Some(anywhere)
        } else {
            let all: Vec<_> = reservations.iter().collect();
            let outlasted: Vec<_> = reservations
                .iter()
                .filter(|reservation| !self.ends_before(now, group, reservation))
                .collect();
            find_avoiding(&all).or_else(|| find_avoiding(&outlasted))
        };
        let Some(targets) = targets else {
            for reservation in in_the_way {
                self.compute_mut(&reservation.compute).queue.head = Some(reservation.run);
            }
            return false;
        };

        let backfill_deadline = delayed_by(&targets)
            .into_iter()
            .filter_map(|reservation| Some((reservation.run, self.backfill_deadline(reservation)?)))
            .min_by_key(|(_, at)| *at);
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
        let is_overdue = self.queue_key(now, &compute, group, id).class == Class::Overdue;
        let safe_until =
            (group.is_spot && is_overdue).then(|| now.after(self.settings.queue_patience_seconds));

        let places = self.prepare_targets(now, &compute, &group.demand, targets);
        let ranks = places.into_iter().map(|(name, gpus)| {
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
        self.advance_account(now, id);
        self.occupy(id);
    }

    pub(crate) fn nodes_of(&self, compute: &ComputeName) -> impl Iterator<Item = &NodeEntry> {
        self.computes[compute]
            .nodes
            .iter()
            .map(|node| &self.nodes[node])
    }
}
