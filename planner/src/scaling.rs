//! How many nodes a compute should have.

use std::collections::BTreeMap;

use runyard_proto::text;

use crate::{
    ComputeName, NodeName, NodeState, Planner, RunId, Timestamp, fit::FreeCapacity, needs::Demand,
    node::NodeEntry, order::QueueIter, queue::Group, quotas::Holding, timers::Timer,
};

/// Where queued runs would go if the compute grew as far as they need and it may.
pub(crate) struct Forecast {
    pub new_nodes: usize,
    /// Each with the node that it will wait for longest. `None` stands for one that does not exist yet.
    pub places: Vec<(RunId, Option<NodeName>)>,
}

impl Planner {
    /// Releases nodes that the compute may no longer have. It comes before placement, so that they get no work.
    pub(crate) fn release_surplus(&mut self, compute: &ComputeName) {
        let has_provider = !self.computes[compute].record.policy.is_attached();
        let evicted = self.nodes_of(compute).take_while(|_| has_provider);
        let evicted =
            evicted.filter(|node| node.is_evicted && node.runs.is_empty() && !node.is_releasing());
        for node in evicted
            .map(|node| node.record.name.clone())
            .collect::<Vec<_>>()
        {
            self.release(&node, "its machine is being taken away");
        }
        let record = &self.computes[compute].record;
        let (allowed, why) = match (self.halting, record.deleting) {
            (_, true) => (0, "its compute is being deleted"),
            _ if record.policy.is_attached() => return,
            (true, _) if record.policy.pool.is_none() => (0, "the scheduler is stopping"),
            _ => (
                record.policy.max_nodes as usize,
                "its compute has more than max_instances",
            ),
        };
        // A slice whose machine is away is only kept for its attempts to return.
        let counted = || {
            self.kept_nodes(compute)
                .filter(|node| allowed == 0 || node.record.state != NodeState::Lost)
        };
        let is_unused =
            |node: &&NodeEntry| self.runs_on_machine_of(&node.record.name).next().is_none();
        let unused = counted()
            .filter(is_unused)
            .take(counted().count().saturating_sub(allowed));
        for node in unused
            .map(|node| node.record.name.clone())
            .collect::<Vec<_>>()
        {
            self.release(&node, why);
        }
    }

    /// Returns whether a slice was released.
    pub(crate) fn resize(&mut self, now: Timestamp, compute: &ComputeName) -> bool {
        let (entry, before) = (&self.computes[compute], self.nodes.len());
        let mut deadline = None;
        if entry.record.deleting && entry.nodes.is_empty() {
            self.computes.remove(compute);
            // Not to be scheduled, since another pass may follow.
            self.dirty.computes.insert(compute.clone());
        } else if !entry.record.deleting && !self.halting {
            deadline = match entry.record.policy.pods {
                Some(pods) => self.serve_pods(now, compute, pods),
                None => [self.release_idle(now, compute), self.grow(now, compute)]
                    .into_iter()
                    .flatten()
                    .min(),
            };
        }
        self.timers.set(Timer::Compute(compute.clone()), deadline);
        // A provider's node stays until the provider says that it is gone.
        self.nodes.len() < before
    }

    /// Returns when the next idle node is due.
    fn release_idle(&mut self, now: Timestamp, compute: &ComputeName) -> Option<Timestamp> {
        let why = format!(
            "it was idle for {}",
            text::seconds(self.computes[compute].record.policy.idle_seconds)
        );
        for (due, name) in self.planned_releases(compute) {
            if due > now {
                return Some(due);
            }
            let node = &self.nodes[&name];
            if let Some(unready) = node.unready.as_ref().filter(|_| !node.has_been_ready) {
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
            group.demand.nodes <= policy.max_nodes
                && self
                    .excess(
                        compute,
                        &group.demand,
                        self.allowance(compute, &group.owner),
                    )
                    .is_none()
        };
        let demands: Vec<_> = entry
            .queue
            .groups()
            .map(|(it, _)| &**it)
            .filter(could_start)
            .map(|it| &it.demand)
            .collect();
        // Such a run waits for more nodes, or for GPUs that another node holds. A fresh node would fare no better.
        let is_awaited = |node: &NodeEntry| {
            let fits =
                |demand: &&Demand| node.may_meet(&demand.needs) && self.could_hold(node, demand);
            node.takes_work() && demands.iter().any(fits)
        };
        let mut idle: Vec<_> = self
            .kept_nodes(compute)
            .filter_map(|node| Some((node.record.idle_since?, node)))
            .filter(|(_, node)| !is_awaited(node) && node.record.state != NodeState::Lost)
            .map(|(since, node)| (since.after(policy.idle_seconds), node.record.name.clone()))
            .collect();
        idle.sort();
        // One stays to see a mount appear. Without it, the run that waits for that would start node after node.
        let awaits_mount = policy.pool.is_none()
            && demands.iter().any(|demand| {
                self.nodes_of(compute)
                    .any(|node| !node.may_meet(&demand.needs))
            });
        let least = policy.min_nodes.max(awaits_mount.into());
        let present = self
            .kept_nodes(compute)
            .filter(|node| node.record.state != NodeState::Lost)
            .count();
        idle.truncate(present.saturating_sub(least as usize));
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
            (policy.min_nodes as usize).saturating_sub(self.kept_nodes(compute).count());
        let wanted = self
            .forecast(now, compute)
            .new_nodes
            .max(below_minimum)
            .min(headroom);
        if let Some(failure) = entry
            .record
            .failure
            .as_ref()
            .filter(|failure| failure.retry_at > now)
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
        let (size, headroom) = (
            self.computes[compute].record.policy.node_capacity,
            self.headroom(compute),
        );
        // What keeps a new node from working would keep the next from it too.
        let is_coming =
            |node: &NodeEntry| !(node.has_been_ready || node.is_releasing() || node.record.drained);
        let usable = self
            .nodes_of(compute)
            .filter(|node| node.takes_work() || is_coming(node));
        let mut rooms: Vec<_> = usable.map(|node| (Some(node), node.room.clone())).collect();
        let mut forecast = Forecast {
            new_nodes: 0,
            places: Vec::new(),
        };
        let (mut turns, mut promised) = (
            QueueIter::new(self, now, [compute]),
            BTreeMap::<_, Holding>::new(),
        );
        while let Some((run, group)) = turns.next(self, now) {
            let demand @ Demand {
                request,
                needs,
                nodes,
            } = &group.demand;
            let allowance = self.allowance(compute, &group.owner);
            if !allowance.is_unlimited() {
                let (wanted, promised) = (
                    self.least_holding(compute, demand),
                    promised.entry(group.owner.clone()).or_default(),
                );
                let is_allowed = allowance.less(*promised).allows(wanted);
                *promised = *promised
                    + if allowance.untouched().allows(wanted) {
                        wanted
                    } else {
                        Holding::default()
                    };
                if !is_allowed {
                    continue;
                }
            }
            // A cluster's nodes are alike, so what one lacks and none has, a new one would lack.
            let is_hopeless = self.nodes_of(compute).any(|node| !node.may_meet(needs))
                && !self.nodes_of(compute).any(|node| node.meets(needs));
            let suits = |node: Option<&NodeEntry>| {
                node.is_none_or(|it| it.may_meet(needs) && self.could_hold(it, demand))
            };
            let fitting = (0..rooms.len())
                .filter(|at| rooms[*at].1.fit(*request).is_ok() && suits(rooms[*at].0));
            let mut chosen: Vec<_> = fitting.take(*nodes as usize).collect();
            let missing = *nodes as usize - chosen.len();
            if is_hopeless || forecast.new_nodes + missing > headroom {
                continue;
            }
            forecast.new_nodes += missing;
            chosen.extend(rooms.len()..rooms.len() + missing);
            rooms.resize(rooms.len() + missing, (None, FreeCapacity::empty(size)));
            chosen.iter().for_each(|at| rooms[*at].1.take(*request));
            let last = chosen
                .iter()
                .map(|at| rooms[*at].0)
                .max_by_key(|node| node.map_or(2, |it| u8::from(it.is_starting())));
            forecast
                .places
                .push((run, last.flatten().map(|node| node.record.name.clone())));
            turns.go_on(self, now, run, group);
        }
        forecast
    }

    /// Whether the run is queued, and no node that the compute has or can add will take it before another run ends.
    pub fn is_crowded_out(&self, now: Timestamp, run: &crate::Run) -> bool {
        let policy = &self.computes[&run.compute].record.policy;
        let is_placed = || match (&policy.pool, policy.pods) {
            (Some(_), _) => false,
            (_, Some(_)) => !self.lacks_room_for_pods(run),
            _ => self
                .forecast(now, &run.compute)
                .places
                .iter()
                .any(|(placed, _)| *placed == run.id),
        };
        run.live_attempt().is_none() && !is_placed()
    }

    fn kept_nodes(&self, compute: &ComputeName) -> impl Iterator<Item = &NodeEntry> {
        self.nodes_of(compute).filter(|node| !node.is_releasing())
    }
}
