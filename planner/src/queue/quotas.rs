//! What one user's runs may hold of a compute at once. An attached compute's quota also counts what
//! pools carve from it.

use std::{
    collections::BTreeMap,
    ops::{Add, Sub},
};

use runyard_text as text;
use serde::{Deserialize, Serialize};

use crate::{
    Capacity, ComputeName, NodeName, Planner, Request, Run, RunId, UserName,
    model::node::NodeEntry, placement::constraints::Demand,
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
    /// How many are live, queued ones included.
    pub live: usize,
    /// How many ranks each placed run has on nodes.
    pub placed: BTreeMap<RunId, u32>,
    pub held: Holding,
}

/// What is left of a compute's quota and, for a pool, of the quota on its machines.
#[derive(Clone, Copy)]
pub(crate) struct RemainingQuota([Remainder; 2]);

#[derive(Clone, Copy, Default)]
struct Remainder {
    quota: Quota,
    held: Holding,
}

/// One of a quota's limits, and how much of it is used.
#[derive(Clone, Copy)]
struct Limit {
    max: Option<u64>,
    held: u64,
}

/// A limit that a run would exceed.
struct Overrun {
    limit: u64,
    held: u64,
    wanted: u64,
    unit: Unit,
}

#[derive(Clone, Copy)]
enum Unit {
    GpuThousandths,
    CpuMillis,
    Runs,
}

/// The first limit that a run would exceed, with each figure in words.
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
        self.exceeded_by(wanted).is_none()
    }

    pub fn quota_violation(self, wanted: Holding) -> Option<QuotaViolation> {
        let Overrun {
            limit,
            held,
            wanted,
            unit,
        } = self.exceeded_by(wanted)?;
        Some(QuotaViolation {
            limit: unit.describe(limit),
            held: unit.describe(held),
            wanted: unit.describe(wanted),
        })
    }

    fn exceeded_by(self, wanted: Holding) -> Option<Overrun> {
        self.0
            .into_iter()
            .find_map(|remainder| remainder.exceeded_by(wanted))
    }

    pub fn less(self, promised: Holding) -> Self {
        Self(self.0.map(|remainder| Remainder {
            held: remainder.held + promised,
            ..remainder
        }))
    }

    pub fn unused(self) -> Self {
        Self(self.0.map(|remainder| Remainder {
            held: Holding::default(),
            ..remainder
        }))
    }

    pub fn is_unlimited(self) -> bool {
        self.0
            .iter()
            .all(|remainder| remainder.quota == Quota::default())
    }
}

impl Remainder {
    fn gpus(self) -> Limit {
        Limit {
            max: self.quota.gpu_thousandths,
            held: self.held.gpu_thousandths,
        }
    }

    fn cpus(self) -> Limit {
        Limit {
            max: self.quota.cpu_millis,
            held: self.held.cpu_millis,
        }
    }

    fn runs(self) -> Limit {
        Limit {
            max: self.quota.runs,
            held: self.held.runs,
        }
    }

    fn exceeded_by(self, wanted: Holding) -> Option<Overrun> {
        self.gpus()
            .exceeded_by(wanted.gpu_thousandths, Unit::GpuThousandths)
            .or_else(|| self.cpus().exceeded_by(wanted.cpu_millis, Unit::CpuMillis))
            .or_else(|| self.runs().exceeded_by(wanted.runs, Unit::Runs))
    }

    /// Takes the looser of the two for each limit, so that the result allows whatever either does.
    fn looser(self, other: Self) -> Self {
        let gpus = self.gpus().looser(other.gpus());
        let cpus = self.cpus().looser(other.cpus());
        let runs = self.runs().looser(other.runs());
        Self {
            quota: Quota {
                gpu_thousandths: gpus.max,
                cpu_millis: cpus.max,
                runs: runs.max,
            },
            held: Holding {
                gpu_thousandths: gpus.held,
                cpu_millis: cpus.held,
                runs: runs.held,
            },
        }
    }
}

impl Limit {
    /// A limit does not apply to a run that wants none of what it limits.
    fn exceeded_by(self, wanted: u64, unit: Unit) -> Option<Overrun> {
        let limit = self.max?;
        let is_exceeded = wanted > 0 && self.held.saturating_add(wanted) > limit;
        is_exceeded.then_some(Overrun {
            limit,
            held: self.held,
            wanted,
            unit,
        })
    }

    fn left(self) -> u64 {
        self.max
            .map_or(u64::MAX, |max| max.saturating_sub(self.held))
    }

    fn looser(self, other: Self) -> Self {
        if (self.left(), self.max) >= (other.left(), other.max) {
            self
        } else {
            other
        }
    }
}

impl Unit {
    fn describe(self, amount: u64) -> String {
        let (scale, noun) = match self {
            Self::GpuThousandths => (1000.0, "GPU"),
            Self::CpuMillis => (1000.0, "CPU"),
            Self::Runs => (1.0, "run"),
        };
        text::counted(amount as f64 / scale, noun)
    }
}

impl Planner {
    pub(crate) fn remaining_quota(&self, compute: &ComputeName, user: &UserName) -> RemainingQuota {
        let mut machines = None;
        if self.computes[compute].record.policy.pool.is_some() {
            let drawn_on = self
                .attached_for(compute)
                .filter(|attached| !self.computes[*attached].nodes.is_empty());
            machines = drawn_on
                .map(|attached| self.remainder(attached, user))
                .reduce(Remainder::looser);
        }
        RemainingQuota([self.remainder(compute, user), machines.unwrap_or_default()])
    }

    /// A pool may draw on several attached computes, and one of them may have quota left where another has none.
    pub(crate) fn machine_allows(&self, node: &NodeEntry, run: &Run, wanted: Holding) -> bool {
        let compute = &self.nodes[node.agent()].record.compute;
        *compute == run.compute
            || self
                .remainder(compute, &run.terms.owner)
                .exceeded_by(wanted)
                .is_none()
    }

    fn remainder(&self, compute: &ComputeName, user: &UserName) -> Remainder {
        let entry = &self.computes[compute];
        let quotas = &entry.record.policy.quotas;
        let Some(&quota) = quotas.get(user).or_else(|| quotas.get(&"*".into())) else {
            return Remainder::default();
        };
        let own = entry.user_usages.get(user).map(|usage| Holding {
            runs: usage.placed.len() as u64,
            ..usage.held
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
        let placed_by_pools = self
            .computes
            .values()
            .filter(|entry| entry.record.policy.pool.is_some())
            .filter_map(|pool| pool.user_usages.get(user))
            .flat_map(|user_usage| user_usage.placed.keys());

        let mut held = Holding::default();
        for id in placed_by_pools {
            let Some(attempt) = self.runs[id].live_attempt() else {
                continue;
            };
            let holdings = attempt
                .present()
                .filter(|(_, rank)| is_carved_there(&rank.node))
                .filter_map(|(_, rank)| self.holding_on(*id, &rank.node));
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
                .filter_map(|host| self.slice_for(compute, host, demand.request))
                .collect(),
            None => self
                .nodes_of(compute)
                .filter(could_take)
                .map(|node| node.record.capacity)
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

    /// Why the demand cannot start within the remaining quota, wherever it goes.
    pub(crate) fn quota_violation(
        &self,
        compute: &ComputeName,
        demand: &Demand,
        remaining_quota: RemainingQuota,
    ) -> Option<QuotaViolation> {
        if remaining_quota.is_unlimited() {
            None
        } else {
            remaining_quota.quota_violation(self.least_holding(compute, demand))
        }
    }

    pub(crate) fn user_usage_mut(&mut self, id: RunId) -> &mut UserUsage {
        let run = &self.runs[&id];
        let compute = run.compute.clone();
        let user = run.terms.owner.clone();
        self.compute_mut(&compute)
            .user_usages
            .entry(user)
            .or_default()
    }
}
