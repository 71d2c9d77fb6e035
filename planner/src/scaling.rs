//! How many nodes a compute should have.

use runyard_proto::text;

use crate::{ComputeName, NodeName, Planner, RunId, Timestamp, fit::Room, node::NodeEntry, timers::Timer};

/// Where queued runs would go if the compute grew as far as they need and it may.
pub(crate) struct Forecast {
    pub new_nodes: usize,
    /// `None` stands for a node that does not exist yet.
    pub places: Vec<(RunId, Option<NodeName>)>,
}

impl Planner {
    /// Releases nodes that the compute may no longer have. It comes before placement, so that they get no work.
    pub(crate) fn release_surplus(&mut self, compute: &ComputeName) {
        let record = &self.computes[compute].record;
        let (allowed, why) = match (self.halting, record.deleting) {
            (true, _) => (0, "the scheduler is stopping"),
            (_, true) => (0, "its compute is being deleted"),
            _ => (record.policy.max_nodes as usize, "its compute has more than max_instances"),
        };
        let surplus = self.kept_nodes(compute).count().saturating_sub(allowed);
        let unused = self.kept_nodes(compute).filter(|node| node.runs.is_empty()).take(surplus);
        for node in unused.map(|node| node.record.name.clone()).collect::<Vec<_>>() {
            self.release(&node, why);
        }
    }

    pub(crate) fn resize(&mut self, now: Timestamp, compute: &ComputeName) {
        let entry = &self.computes[compute];
        let mut deadline = None;
        if entry.record.deleting && entry.nodes.is_empty() {
            self.computes.remove(compute);
            self.touched.compute(compute);
        } else if !entry.record.deleting && !self.halting {
            deadline = [self.release_idle(now, compute), self.grow(now, compute)].into_iter().flatten().min();
        }
        self.timers.set(Timer::Compute(compute.clone()), deadline);
    }

    /// Returns when the next idle node is due.
    fn release_idle(&mut self, now: Timestamp, compute: &ComputeName) -> Option<Timestamp> {
        let why = format!("it was idle for {}", text::seconds(self.computes[compute].record.policy.idle_seconds));
        for (due, node) in self.planned_releases(compute) {
            if due > now {
                return Some(due);
            }
            self.release(&node, &why);
        }
        None
    }

    /// The idle nodes that will go if nothing happens, soonest first.
    pub(crate) fn planned_releases(&self, compute: &ComputeName) -> Vec<(Timestamp, NodeName)> {
        let entry = &self.computes[compute];
        let policy = &entry.record.policy;
        // Such a run waits for GPUs that another node holds. A fresh node would fare no better.
        let is_awaited = |node: &NodeEntry| {
            node.takes_work() && entry.queue.requests().any(|request| node.room.fit(request).is_ok())
        };
        let mut idle: Vec<_> = self
            .kept_nodes(compute)
            .filter_map(|node| Some((node.record.idle_since?, node)))
            .filter(|(_, node)| !is_awaited(node))
            .map(|(since, node)| (since.after(policy.idle_seconds), node.record.name.clone()))
            .collect();
        idle.sort();
        idle.truncate(self.kept_nodes(compute).count().saturating_sub(policy.min_nodes as usize));
        idle
    }

    /// Returns when to try again, if the provider has been failing.
    fn grow(&mut self, now: Timestamp, compute: &ComputeName) -> Option<Timestamp> {
        let entry = &self.computes[compute];
        let policy = &entry.record.policy;
        // A node that is being released still counts, since its machine may still exist.
        let headroom = (policy.max_nodes as usize).saturating_sub(entry.nodes.len());
        if headroom == 0 {
            return None;
        }
        let below_minimum = (policy.min_nodes as usize).saturating_sub(self.kept_nodes(compute).count());
        let wanted = self.forecast(compute).new_nodes.max(below_minimum).min(headroom);
        if let Some(failure) = entry.record.failure.as_ref().filter(|failure| failure.retry_at > now) {
            return (wanted > 0).then_some(failure.retry_at);
        }
        for _ in 0..wanted {
            self.create_node(now, compute);
        }
        None
    }

    /// Fits the queue onto the nodes that exist or are starting, and then onto imagined ones.
    pub(crate) fn forecast(&self, compute: &ComputeName) -> Forecast {
        let entry = &self.computes[compute];
        let policy = &entry.record.policy;
        let headroom = (policy.max_nodes as usize).saturating_sub(entry.nodes.len());
        let usable = self.nodes_of(compute).filter(|node| node.takes_work() || node.is_starting());
        let mut rooms: Vec<_> = usable.map(|node| (Some(node.record.name.clone()), node.room)).collect();
        let mut forecast = Forecast { new_nodes: 0, places: Vec::new() };
        entry.queue.offer(|run, request| {
            let fitting = rooms.iter().position(|(_, room)| room.fit(request).is_ok());
            if fitting.is_none() {
                if forecast.new_nodes == headroom {
                    return false;
                }
                forecast.new_nodes += 1;
                rooms.push((None, Room::empty(policy.node_capacity)));
            }
            let index = fitting.unwrap_or(rooms.len() - 1);
            rooms[index].1.take(request);
            forecast.places.push((run, rooms[index].0.clone()));
            true
        });
        forecast
    }

    fn kept_nodes(&self, compute: &ComputeName) -> impl Iterator<Item = &NodeEntry> {
        self.nodes_of(compute).filter(|node| !node.is_releasing())
    }
}
