//! What keeps a waiting run off each node, and what would change that.

use runyard_proto::NodeVerdict;
use runyard_text as text;

use crate::{
    Capacity, Node, NodeName, NodeState, Planner, Run, Timestamp,
    model::node::NodeEntry,
    placement::{
        availability::When, constraints::Demand, fit::FreeCapacity, reservation::Reservation,
        targets::Target,
    },
    queue::{groups::Group, quotas::Holding},
};

/// A node, or the slice that would be carved out of it.
struct Place<'a> {
    node: &'a NodeEntry,
    slice: Option<Capacity>,
}

/// Why a run is not on a node.
struct Reason {
    /// Follows the node's name, as in "is drained".
    problem: String,
    /// Empty if there is none.
    remedy: String,
}

impl Reason {
    fn new(problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            problem: problem.into(),
            remedy: remedy.into(),
        }
    }
}

impl Planner {
    /// The reasons for the first `limit` nodes, and how many more nodes there are. For a pool that
    /// may grow, the nodes are the pool's machines.
    pub(crate) fn unschedulable_reasons(
        &self,
        now: Timestamp,
        run: &Run,
        group: &Group,
        limit: usize,
    ) -> (Vec<NodeVerdict>, usize) {
        let compute = &run.compute;
        let may_carve =
            self.computes[compute].record.policy.pool.is_some() && self.may_carve(compute);
        let (nodes, count): (Vec<_>, _) = if may_carve {
            let machines = || self.machines_for(compute);
            (machines().take(limit).collect(), machines().count())
        } else {
            let nodes = self.nodes_of(compute).take(limit).collect();
            (nodes, self.computes[compute].nodes.len())
        };

        let reason_for = |node: &NodeEntry| {
            let slice = if may_carve {
                self.slice_for(compute, node, group.demand.request)
            } else {
                None
            };
            if may_carve && slice.is_none() {
                return Reason::new("is too small", "");
            }
            let place = Place { node, slice };
            self.why_unsuitable(now, &place, &group.demand)
                .unwrap_or_else(|| self.why_unavailable(now, &place, run, group))
        };
        let reasons = nodes.into_iter().map(|node| {
            let Reason { problem, remedy } = reason_for(node);
            NodeVerdict {
                node: node.record.name.to_string(),
                obstacle: problem,
                remedy,
            }
        });
        (reasons.collect(), count.saturating_sub(limit))
    }

    /// What would keep the run off the node even if that were empty.
    fn why_unsuitable(
        &self,
        now: Timestamp,
        &Place { node, slice }: &Place,
        demand: &Demand,
    ) -> Option<Reason> {
        if let Some(reason) = self.why_no_work(now, node) {
            return Some(reason);
        }
        let constraints = &demand.constraints;
        if let Some(lack) = node.lack(constraints) {
            return Some(Reason::new(lack, ""));
        }

        let size = slice.unwrap_or(node.record.capacity);
        if let Err(shortfall) = FreeCapacity::empty(size).fit(demand.request) {
            let (_, offered) = shortfall.describe();
            let problem = format!("has only {offered}");
            return Some(Reason::new(problem, "ask for less in `resources`"));
        }

        let gpus = demand.request.need(size).gpus;
        if let Some(machine) = &node.record.machine
            && !machine.has_gpus(gpus, constraints)
        {
            let problem = format!("has {}", machine.describe_gpus());
            return Some(Reason::new(
                problem,
                "ask for another `gpu_model` or `gpu_memory`",
            ));
        }
        if !self.has_healthy_gpus(node, gpus, constraints) {
            let problem = self.explain_withheld(node, true)?;
            return Some(Reason::new(problem, "reset that GPU, or ask for fewer"));
        }
        if slice.is_none() && !self.could_hold(node, demand) {
            return Some(Reason::new("was carved for a smaller run", ""));
        }
        None
    }

    /// What keeps every run off the node.
    fn why_no_work(&self, now: Timestamp, node: &NodeEntry) -> Option<Reason> {
        let Node { name, compute, .. } = &node.record;
        let resume = || format!("runyard compute resume -n {compute} --node {name}");
        let reason = match node.record.state {
            NodeState::Starting { .. } => Reason::new("is starting", ""),
            NodeState::Unreachable { .. } | NodeState::Lost => {
                Reason::new("is unreachable", "start its agent")
            }
            NodeState::Releasing { .. } => Reason::new("is being released", ""),
            NodeState::Connected if node.record.drained => Reason::new("is drained", resume()),
            NodeState::Connected => match &node.unready {
                Some(why) => Reason::new(
                    format!("takes no work ({why})"),
                    "see `runyard doctor` on its machine",
                ),
                None => Reason::new(self.explain_quarantine(now, node)?, resume()),
            },
        };
        Some(reason)
    }

    /// What keeps the run off a suitable node at present.
    fn why_unavailable(
        &self,
        now: Timestamp,
        &Place { node, slice }: &Place,
        run: &Run,
        group: &Group,
    ) -> Reason {
        let demand = &group.demand;
        // An idle slice of the run's own compute would do in place of a new one.
        let is_free = |slice: &NodeEntry| {
            self.is_reclaimable(slice, &run.compute, demand)
                || (slice.record.compute == run.compute && !slice.is_used())
        };
        let free_capacity = self.free_capacity_without(node, is_free);
        let request = slice.map_or(demand.request, Capacity::as_share);
        if free_capacity.fit(request).is_err() {
            return self.explain_holders(now, node, group, run, slice);
        }

        let free_capacity = slice.map_or(free_capacity, FreeCapacity::empty);
        let Some(gpus) = self.pick_gpus(
            node,
            &free_capacity,
            demand.request,
            &demand.constraints,
            &[],
        ) else {
            return match self.explain_withheld(node, false) {
                Some(foreign) => Reason::new(foreign, "end that process"),
                None => Reason::new("shares its machine's GPUs, which other runs hold", ""),
            };
        };

        let targets = [Target {
            node: node.record.name.clone(),
            slice,
            gpus,
        }];
        let delayed = self
            .computes
            .values()
            .flat_map(|entry| &entry.reservations)
            .find(|reservation| {
                reservation.run != run.id && self.is_delayed_by(reservation, run, demand, &targets)
            });
        let holding = Holding::of(demand.request, free_capacity.capacity, demand.nodes);
        if let Some(reservation) = delayed {
            let remedy = self.backfill_remedy(now, reservation, run);
            Reason::new("is kept for a larger run ahead of it", remedy)
        } else if !self
            .remaining_quota(&run.compute, &group.owner)
            .allows(holding)
        {
            let owner = &group.owner;
            let problem = format!("is larger than what is left of the quota of {owner}");
            Reason::new(problem, "")
        } else if demand.nodes > 1 {
            Reason::new("is free", "")
        } else {
            Reason::new("is free, but its quota is kept for a run ahead of it", "")
        }
    }

    fn backfill_remedy(&self, now: Timestamp, reservation: &Reservation, run: &Run) -> String {
        let Some(head) = self.run(reservation.run) else {
            return String::new();
        };
        let head = head.name_in_reason_of(run);
        match self.max_backfill_seconds(now, reservation) {
            0 => format!("wait for {head} to start"),
            seconds => format!("a `limits.timeout` of at most {seconds} would let it pass {head}"),
        }
    }

    fn explain_holders(
        &self,
        now: Timestamp,
        node: &NodeEntry,
        group: &Group,
        run: &Run,
        slice: Option<Capacity>,
    ) -> Reason {
        let holders = self
            .runs_on_machine_of(&node.record.name)
            .map(|run| &*self.runs[&run])
            .filter(|holder| holder.request().is_some())
            .map(|holder| holder.name_in_reason_of(run));
        let idle_slices = node
            .slices
            .iter()
            .filter(|slice| self.nodes[*slice].runs.is_empty())
            .map(NodeName::as_str);
        let problem = if node.record.abandoned.is_empty() {
            format!("is held by {}", text::some_of(holders.chain(idle_slices)))
        } else {
            "is ending an attempt that was given up".into()
        };

        let availabilities = self.availabilities(now, &run.compute, group, node, slice);
        let remedy = match availabilities.first().map(|availability| availability.when) {
            Some(When::Now) => "it has room once spot runs there have been preempted".into(),
            Some(When::By(at)) if at > now => format!(
                "it has room within {}",
                text::seconds(now.seconds_until(at))
            ),
            Some(When::By(_)) => "it has room once what is ending there has ended".into(),
            Some(When::Unknown) => "wait for runs there that have no time limit".into(),
            None => String::new(),
        };
        Reason { problem, remedy }
    }

    fn explain_withheld(&self, node: &NodeEntry, is_broken: bool) -> Option<String> {
        let machine = node.record.machine.as_ref()?;
        let (index, withheld) = machine
            .gpus
            .iter()
            .enumerate()
            .filter_map(|(index, gpu)| Some((index, self.withheld(node, gpu)?)))
            .find(|(_, withheld)| withheld.is_broken == is_broken)?;
        Some(format!("withholds GPU {index}, which {}", withheld.reason))
    }

    pub(crate) fn explain_quarantine(&self, now: Timestamp, node: &NodeEntry) -> Option<String> {
        let left = now.seconds_until(node.quarantined_until?);
        let failures = self.nodes[node.agent()].health.failures;
        Some(format!(
            "has failed {failures} runs in a row, and gets no more for {}",
            text::seconds(left)
        ))
    }
}
