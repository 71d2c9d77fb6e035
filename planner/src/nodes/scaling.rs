//! How many nodes a compute should have.

use std::collections::BTreeMap;

use runyard_text as text;

use crate::{
    ComputeName, NodeName, NodeState, Planner, Run, RunId, Timestamp, UserName,
    model::node::NodeEntry,
    placement::{constraints::Demand, fit::FreeCapacity},
    queue::{groups::Group, order::QueueIter, quotas::Holding},
    timers::Timer,
};

/// Where queued runs would go if the compute grew as far as they need and it may.
pub(crate) struct Forecast {
    pub new_nodes: usize,
    /// Each run with the node that it will wait for longest. `None` stands for a node that does not exist yet.
    pub places: Vec<(RunId, Option<NodeName>)>,
}

/// A node that a forecast packs runs onto.
struct Bin<'a> {
    /// `None` if the node does not exist yet.
    node: Option<&'a NodeEntry>,
    free_capacity: FreeCapacity,
}

impl Bin<'_> {
    /// Orders nodes by how long a run would wait for them.
    fn delay(&self) -> u8 {
        match self.node {
            Some(node) if node.is_starting() => 1,
            Some(_) => 0,
            None => 2,
        }
    }
}

impl Planner {
    /// Releases nodes that the compute may no longer have. It comes before placement, so that they get no work.
    pub(crate) fn release_surplus(&mut self, compute: &ComputeName) {
        if !self.computes[compute].record.policy.is_attached() {
            let evicted: Vec<_> = self
                .nodes_of(compute)
                .filter(|node| node.is_evicted && node.runs.is_empty() && !node.is_releasing())
                .map(|node| node.record.name.clone())
                .collect();
            for node in evicted {
                self.release(&node, "its machine is being taken away");
            }
        }

        let record = &self.computes[compute].record;
        let (allowed, why) = if record.deleting {
            (0, "its compute is being deleted")
        } else if record.policy.is_attached() {
            return;
        } else if self.halting && record.policy.pool.is_none() {
            (0, "the scheduler is stopping")
        } else {
            (
                record.policy.max_nodes as usize,
                "its compute has more than max_instances",
            )
        };

        // A slice whose machine is away is only kept for its attempts to return.
        let counted = || {
            self.unreleased_nodes(compute)
                .filter(|node| allowed == 0 || node.record.state != NodeState::Lost)
        };
        let is_unused =
            |node: &&NodeEntry| self.runs_on_machine_of(&node.record.name).next().is_none();
        let surplus = counted().count().saturating_sub(allowed);
        let unused: Vec<_> = counted()
            .filter(is_unused)
            .take(surplus)
            .map(|node| node.record.name.clone())
            .collect();
        for node in unused {
            self.release(&node, why);
        }
    }

    /// Returns whether a slice was released.
    pub(crate) fn resize(&mut self, now: Timestamp, compute: &ComputeName) -> bool {
        let entry = &self.computes[compute];
        let nodes_before = self.nodes.len();
        let mut deadline = None;
        if entry.record.deleting && entry.nodes.is_empty() {
            self.computes.remove(compute);
            // The removed compute is not marked for scheduling, since another pass may follow.
            self.dirty.computes.insert(compute.clone());
        } else if !entry.record.deleting && !self.halting {
            deadline = match entry.record.policy.pods {
                Some(pods) => self.schedule_pods(now, compute, pods),
                None => {
                    let next_release = self.release_idle(now, compute);
                    let next_retry = self.grow(now, compute);
                    [next_release, next_retry].into_iter().flatten().min()
                }
            };
        }
        self.timers.set(Timer::Compute(compute.clone()), deadline);
        // A provider's node stays until the provider says that it is gone.
        self.nodes.len() < nodes_before
    }

    /// Returns when the next idle node is due.
    fn release_idle(&mut self, now: Timestamp, compute: &ComputeName) -> Option<Timestamp> {
        let idle_seconds = self.computes[compute].record.policy.idle_seconds;
        let why = format!("it was idle for {}", text::seconds(idle_seconds));
        for (due, name) in self.planned_releases(compute) {
            if due > now {
                return Some(due);
            }
            let node = &self.nodes[&name];
            if !node.has_been_ready
                && let Some(unready) = &node.unready
            {
                self.note_failure(now, compute, format!("{name} never took work: {unready}"));
            }
            self.release(&name, &why);
        }
        None
    }

    /// The idle nodes that will go if nothing happens, soonest first.
    pub(crate) fn planned_releases(&self, compute: &ComputeName) -> Vec<(Timestamp, NodeName)> {
        let entry = &self.computes[compute];
        let policy = &entry.record.policy;
        if policy.is_attached() || policy.pods.is_some() {
            return Vec::new();
        }

        let could_start = |group: &&Group| {
            if group.demand.nodes > policy.max_nodes {
                return false;
            }
            let remaining_quota = self.remaining_quota(compute, &group.owner);
            self.quota_violation(compute, &group.demand, remaining_quota)
                .is_none()
        };
        let demands: Vec<_> = entry
            .queue
            .groups()
            .map(|(group, _)| &**group)
            .filter(could_start)
            .map(|group| &group.demand)
            .collect();
        // A queued run that fits an idle node waits for more nodes, or for GPUs that another node holds.
        // A fresh node would fare no better.
        let is_awaited = |node: &NodeEntry| {
            let fits = |demand: &&Demand| {
                node.may_meet(&demand.constraints) && self.could_hold(node, demand)
            };
            node.takes_work() && demands.iter().any(fits)
        };
        let mut idle: Vec<_> = self
            .unreleased_nodes(compute)
            .filter_map(|node| Some((node.record.idle_since?, node)))
            .filter(|(_, node)| !is_awaited(node) && node.record.state != NodeState::Lost)
            .map(|(since, node)| (since.after(policy.idle_seconds), node.record.name.clone()))
            .collect();
        idle.sort();

        // One node stays to see a mount appear. Without it, the run that waits for that would start node after node.
        let awaits_mount = policy.pool.is_none()
            && demands.iter().any(|demand| {
                self.nodes_of(compute)
                    .any(|node| !node.may_meet(&demand.constraints))
            });
        let min_nodes = policy.min_nodes.max(awaits_mount.into());
        let present = self
            .unreleased_nodes(compute)
            .filter(|node| node.record.state != NodeState::Lost)
            .count();
        idle.truncate(present.saturating_sub(min_nodes as usize));
        idle
    }

    /// Returns when to try again, if the provider has been failing.
    fn grow(&mut self, now: Timestamp, compute: &ComputeName) -> Option<Timestamp> {
        let entry = &self.computes[compute];
        let policy = &entry.record.policy;
        let headroom = self.headroom(compute);
        if headroom == 0 || policy.pool.is_some() {
            return None;
        }
        let below_minimum =
            (policy.min_nodes as usize).saturating_sub(self.unreleased_nodes(compute).count());
        let wanted = self
            .forecast(now, compute)
            .new_nodes
            .max(below_minimum)
            .min(headroom);
        if let Some(failure) = &entry.record.failure
            && failure.retry_at > now
        {
            return (wanted > 0).then_some(failure.retry_at);
        }
        for _ in 0..wanted {
            self.create_node(now, compute);
        }
        None
    }

    /// A node that is being released still counts, since its machine may still exist.
    pub(crate) fn headroom(&self, compute: &ComputeName) -> usize {
        let entry = &self.computes[compute];
        (entry.record.policy.max_nodes as usize).saturating_sub(entry.nodes.len())
    }

    /// Fits the queue onto the nodes that exist or are starting, and then onto imagined ones.
    pub(crate) fn forecast(&self, now: Timestamp, compute: &ComputeName) -> Forecast {
        let size = self.computes[compute].record.policy.node_capacity;
        let headroom = self.headroom(compute);
        // What keeps a new node from working would keep the next from it too.
        let is_coming =
            |node: &NodeEntry| !(node.has_been_ready || node.is_releasing() || node.record.drained);
        let mut bins: Vec<_> = self
            .nodes_of(compute)
            .filter(|node| node.takes_work() || is_coming(node))
            .map(|node| Bin {
                node: Some(node),
                free_capacity: node.free_capacity.clone(),
            })
            .collect();

        let mut forecast = Forecast {
            new_nodes: 0,
            places: Vec::new(),
        };
        let mut promised = BTreeMap::new();
        let mut queue = QueueIter::new(self, now, [compute]);
        while let Some((run, group)) = queue.next(self, now) {
            let is_within_quota = self.promise_quota(compute, &group, &mut promised);
            if !is_within_quota {
                continue;
            }

            let demand @ Demand {
                request,
                constraints,
                nodes,
            } = &group.demand;
            // A cluster's nodes are alike. If a node lacks a mount and no node has it, a new node would lack it too.
            let is_hopeless = self
                .nodes_of(compute)
                .any(|node| !node.may_meet(constraints))
                && !self.nodes_of(compute).any(|node| node.meets(constraints));
            let suits =
                |node: &NodeEntry| node.may_meet(constraints) && self.could_hold(node, demand);
            let fits =
                |bin: &Bin| bin.free_capacity.fit(*request).is_ok() && bin.node.is_none_or(suits);
            let mut chosen: Vec<_> = (0..bins.len())
                .filter(|index| fits(&bins[*index]))
                .take(*nodes as usize)
                .collect();
            let missing = *nodes as usize - chosen.len();
            if is_hopeless || forecast.new_nodes + missing > headroom {
                continue;
            }

            forecast.new_nodes += missing;
            for _ in 0..missing {
                chosen.push(bins.len());
                bins.push(Bin {
                    node: None,
                    free_capacity: FreeCapacity::empty(size),
                });
            }
            for index in &chosen {
                bins[*index].free_capacity.take(*request);
            }
            let slowest = chosen
                .iter()
                .map(|index| &bins[*index])
                .max_by_key(|bin| bin.delay());
            let node = slowest
                .and_then(|bin| bin.node)
                .map(|node| node.record.name.clone());
            forecast.places.push((run, node));
            queue.continue_group(self, now, run, group);
        }
        forecast
    }

    /// Adds a run of the group to what is `promised` of its owner's quota, unless it could never fit the quota.
    /// Returns whether it fits beside the earlier promises.
    fn promise_quota(
        &self,
        compute: &ComputeName,
        group: &Group,
        promised: &mut BTreeMap<UserName, Holding>,
    ) -> bool {
        let remaining_quota = self.remaining_quota(compute, &group.owner);
        if remaining_quota.is_unlimited() {
            return true;
        }
        let wanted = self.least_holding(compute, &group.demand);
        let promised = promised.entry(group.owner.clone()).or_default();
        let is_allowed = remaining_quota.less(*promised).allows(wanted);
        if remaining_quota.unused().allows(wanted) {
            *promised = *promised + wanted;
        }
        is_allowed
    }

    /// Whether the run is queued, and no node that the compute has or can add will take it before another run ends.
    pub fn is_crowded_out(&self, now: Timestamp, run: &Run) -> bool {
        let policy = &self.computes[&run.compute].record.policy;
        if run.live_attempt().is_some() {
            false
        } else if policy.pool.is_some() {
            true
        } else if policy.pods.is_some() {
            self.lacks_capacity_for_pods(run)
        } else {
            let places = self.forecast(now, &run.compute).places;
            !places.iter().any(|(placed, _)| *placed == run.id)
        }
    }

    fn unreleased_nodes(&self, compute: &ComputeName) -> impl Iterator<Item = &NodeEntry> {
        self.nodes_of(compute).filter(|node| !node.is_releasing())
    }
}
