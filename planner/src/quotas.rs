//! What one user's runs may hold of a compute at once. An attached compute's quota also counts what pools carve from it.

use std::{
    collections::BTreeMap,
    ops::{Add, Sub},
};

use runyard_proto::text;
use serde::{Deserialize, Serialize};

use crate::{
    Capacity, ComputeName, NodeName, Planner, Request, Run, RunId, UserName, needs::Demand,
    node::NodeEntry,
};

/// `None` means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub gpu_thousandths: Option<u64>,
    pub cpu_millis: Option<u64>,
    pub runs: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Holding {
    pub gpu_thousandths: u64,
    pub cpu_millis: u64,
    pub runs: u64,
}

/// One user's commands on one compute.
#[derive(Default)]
pub(crate) struct UserUsage {
    /// Queued ones too.
    pub live: usize,
    /// How many ranks each has on nodes, and what those hold.
    pub placed: BTreeMap<RunId, u32>,
    pub held: Holding,
}

/// What is left of a compute's quota, and for a pool of that of its machines.
#[derive(Clone, Copy)]
pub(crate) struct RemainingQuota([Remainder; 2]);

#[derive(Clone, Copy, Default)]
struct Remainder {
    quota: Quota,
    held: Holding,
}

/// The first limit that a run would pass, with each figure in words.
pub(crate) struct QuotaViolation {
    pub limit: String,
    pub held: String,
    pub wanted: String,
}

impl Holding {
    pub fn of(request: Request, node: Capacity, nodes: u32) -> Self {
        let all = |each: u64| each.saturating_mul(nodes.into());
        Self {
            gpu_thousandths: all(request.gpu_thousandths(node)),
            cpu_millis: all(request.need(node).cpu_millis),
            runs: (request != Request::Nothing).into(),
        }
    }

    fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            gpu_thousandths: by(self.gpu_thousandths, other.gpu_thousandths),
            cpu_millis: by(self.cpu_millis, other.cpu_millis),
            runs: by(self.runs, other.runs),
        }
    }
}

impl Add for Holding {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Holding {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

impl RemainingQuota {
    pub fn allows(self, wanted: Holding) -> bool {
        self.passed_by(wanted).is_none()
    }

    pub fn excess(self, wanted: Holding) -> Option<QuotaViolation> {
        let (figures, (scale, noun)) = self.passed_by(wanted)?;
        let [limit, held, wanted] =
            figures.map(|amount| text::counted(amount as f64 / scale, noun));
        Some(QuotaViolation {
            limit,
            held,
            wanted,
        })
    }

    fn passed_by(self, wanted: Holding) -> Option<([u64; 3], (f64, &'static str))> {
        self.0
            .into_iter()
            .find_map(|remainder| remainder.passed_by(wanted))
    }

    pub fn less(self, promised: Holding) -> Self {
        Self(self.0.map(|it| Remainder {
            held: it.held + promised,
            ..it
        }))
    }

    pub fn untouched(self) -> Self {
        Self(self.0.map(|it| Remainder {
            held: Holding::default(),
            ..it
        }))
    }

    pub fn is_unlimited(self) -> bool {
        self.0.iter().all(|it| it.quota == Quota::default())
    }
}

impl Remainder {
    /// A limit does not bear on a run that wants none of what it limits.
    fn passed_by(self, wanted: Holding) -> Option<([u64; 3], (f64, &'static str))> {
        let (quota, held) = (self.quota, self.held);
        let limits = [
            (
                quota.gpu_thousandths,
                held.gpu_thousandths,
                wanted.gpu_thousandths,
                (1000.0, "GPU"),
            ),
            (
                quota.cpu_millis,
                held.cpu_millis,
                wanted.cpu_millis,
                (1000.0, "CPU"),
            ),
            (quota.runs, held.runs, wanted.runs, (1.0, "run")),
        ];
        limits.into_iter().find_map(|(limit, held, wanted, unit)| {
            Some((
                [
                    limit.filter(|limit| wanted > 0 && held.saturating_add(wanted) > *limit)?,
                    held,
                    wanted,
                ],
                unit,
            ))
        })
    }

    /// The looser of the two in each figure, which allows whatever either does.
    fn or(self, other: Self) -> Self {
        let looser = |own: (Option<u64>, u64), other: (Option<u64>, u64)| {
            let left = |(limit, held): (Option<u64>, u64)| {
                limit.map_or(u64::MAX, |limit| limit.saturating_sub(held))
            };
            if (left(own), own.0) >= (left(other), other.0) {
                own
            } else {
                other
            }
        };
        let figures = |it: Self| {
            let (quota, held) = (it.quota, it.held);
            [
                (quota.gpu_thousandths, held.gpu_thousandths),
                (quota.cpu_millis, held.cpu_millis),
                (quota.runs, held.runs),
            ]
        };
        let [gpus, cpus, runs] =
            [0, 1, 2].map(|index| looser(figures(self)[index], figures(other)[index]));
        Self {
            quota: Quota {
                gpu_thousandths: gpus.0,
                cpu_millis: cpus.0,
                runs: runs.0,
            },
            held: Holding {
                gpu_thousandths: gpus.1,
                cpu_millis: cpus.1,
                runs: runs.1,
            },
        }
    }
}

impl Planner {
    pub(crate) fn allowance(&self, compute: &ComputeName, user: &UserName) -> RemainingQuota {
        let mut machines = None;
        if self.computes[compute].record.policy.pool.is_some() {
            let drawn_on = self
                .attached_for(compute)
                .filter(|it| !self.computes[*it].nodes.is_empty());
            machines = drawn_on
                .map(|attached| self.remainder(attached, user))
                .reduce(Remainder::or);
        }
        RemainingQuota([self.remainder(compute, user), machines.unwrap_or_default()])
    }

    /// A pool may draw on several attached computes, and one of them may have room in its quota where another has none.
    pub(crate) fn machine_allows(&self, node: &NodeEntry, run: &Run, wanted: Holding) -> bool {
        let compute = &self.nodes[node.agent()].record.compute;
        *compute == run.compute
            || self
                .remainder(compute, &run.terms.owner)
                .passed_by(wanted)
                .is_none()
    }

    fn remainder(&self, compute: &ComputeName, user: &UserName) -> Remainder {
        let entry = &self.computes[compute];
        let quotas = &entry.record.policy.quotas;
        let Some(&quota) = quotas.get(user).or_else(|| quotas.get(&"*".into())) else {
            return Remainder::default();
        };
        let own = entry.user_usages.get(user).map(|it| Holding {
            runs: it.placed.len() as u64,
            ..it.held
        });
        let carved = if entry.record.policy.is_attached() {
            self.carved_from(compute, user)
        } else {
            Holding::default()
        };
        Remainder {
            quota,
            held: own.unwrap_or_default() + carved,
        }
    }

    fn carved_from(&self, attached: &ComputeName, user: &UserName) -> Holding {
        let is_carved_there = |node: &NodeName| {
            let host = self
                .nodes
                .get(node)
                .and_then(|slice| self.nodes.get(slice.record.host.as_ref()?));
            host.is_some_and(|host| host.record.compute == *attached)
        };
        let pools = self
            .computes
            .values()
            .filter(|entry| entry.record.policy.pool.is_some());
        let mut held = Holding::default();
        for id in pools
            .filter_map(|pool| pool.user_usages.get(user))
            .flat_map(|user_usage| user_usage.placed.keys())
        {
            let ranks = self.runs[id]
                .live_attempt()
                .into_iter()
                .flat_map(|attempt| attempt.present());
            let there = ranks.filter(|(_, rank)| is_carved_there(&rank.node));
            let holdings = there.filter_map(|(_, rank)| self.holding_on(*id, &rank.node));
            if let Some(of_run) = holdings.reduce(Holding::add) {
                held = held + Holding { runs: 1, ..of_run };
            }
        }
        held
    }

    /// What the demand would hold on the smallest nodes that could take it.
    pub(crate) fn least_holding(&self, compute: &ComputeName, demand: &Demand) -> Holding {
        if let Request::Share {
            cpu_millis: Some(_),
            ..
        } = demand.request
        {
            return Holding::of(demand.request, Capacity::default(), demand.nodes);
        }
        let policy = &self.computes[compute].record.policy;
        let could_take = |node: &&NodeEntry| self.ranks_on(compute, node, demand) > 0;
        let sizes: Vec<_> = match policy.pool {
            Some(_) => self
                .machines_for(compute)
                .filter(could_take)
                .filter_map(|it| self.slice_for(compute, it, demand.request))
                .collect(),
            None => self
                .nodes_of(compute)
                .filter(could_take)
                .map(|it| it.record.capacity)
                .collect(),
        };
        // Until a machine is known, a size with no limit says nothing.
        let unknown = Capacity {
            cpu_millis: 1,
            ..Capacity::default()
        };
        let size = if policy.node_capacity.memory == u64::MAX {
            unknown
        } else {
            policy.node_capacity
        };
        let holding = |size| Holding::of(demand.request, size, demand.nodes);
        sizes
            .into_iter()
            .map(holding)
            .min()
            .unwrap_or(holding(size))
    }

    /// Why the demand cannot start within the allowance, wherever it goes.
    pub(crate) fn excess(
        &self,
        compute: &ComputeName,
        demand: &Demand,
        allowance: RemainingQuota,
    ) -> Option<QuotaViolation> {
        if allowance.is_unlimited() {
            None
        } else {
            allowance.excess(self.least_holding(compute, demand))
        }
    }

    pub(crate) fn tenancy_mut(&mut self, id: RunId) -> &mut UserUsage {
        let (compute, user) = (
            self.runs[&id].compute.clone(),
            self.runs[&id].terms.owner.clone(),
        );
        self.compute_mut(&compute)
            .user_usages
            .entry(user)
            .or_default()
    }
}
