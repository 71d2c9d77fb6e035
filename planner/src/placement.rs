//! Which queued run goes to which node.

use crate::{Attempt, ComputeName, GpuId, NodeName, Planner, Request, RunId, Timestamp, fit::Room, node::NodeEntry};

impl Planner {
    /// Places runs oldest first. A later run may pass one that does not fit, but not onto the node kept for it.
    pub(crate) fn place_queued(&mut self, now: Timestamp, compute: &ComputeName) {
        if self.halting {
            return;
        }
        let queue = std::mem::take(&mut self.compute_mut(compute).queue);
        let mut placed = Vec::new();
        let mut kept = None;
        queue.offer(|run, request| {
            let Some(node) = self.tightest_fit(compute, request, kept.as_ref()) else {
                kept = kept.take().or_else(|| self.node_to_keep(compute, request));
                return false;
            };
            self.assign(now, run, request, node);
            placed.push((request, run));
            true
        });
        let entry = self.compute_mut(compute);
        entry.queue = queue;
        for (request, run) in placed {
            entry.queue.remove(request, run);
        }
    }

    /// Packing small runs lets whole nodes stay free or fall idle.
    fn tightest_fit(&self, compute: &ComputeName, request: Request, kept: Option<&NodeName>) -> Option<NodeName> {
        self.nodes_of(compute)
            .filter(|node| node.takes_work() && Some(&node.record.name) != kept)
            .filter(|node| node.room.fit(request).is_ok() && self.real_room(node).fit(request).is_ok())
            .min_by_key(|node| (node.room.free.gpus, node.room.free.cpu_millis, node.room.free.memory))
            .map(|node| node.record.name.clone())
    }

    /// The node nearest to fitting a blocked run, if no new node will come for it. Without this, a steady
    /// stream of small runs would keep a large one waiting for ever.
    pub(crate) fn node_to_keep(&self, compute: &ComputeName, request: Request) -> Option<NodeName> {
        let entry = &self.computes[compute];
        let may_grow = entry.nodes.len() < entry.record.policy.max_nodes as usize && entry.record.failure.is_none();
        if may_grow || self.nodes_of(compute).any(NodeEntry::is_starting) {
            return None;
        }
        self.nodes_of(compute)
            .filter(|node| node.takes_work() && Room::empty(node.record.capacity).fit(request).is_ok())
            .max_by_key(|node| (node.room.free.gpus, node.room.free.cpu_millis, node.room.free.memory))
            .map(|node| node.record.name.clone())
    }

    fn assign(&mut self, now: Timestamp, run: RunId, request: Request, name: NodeName) {
        let node = &self.nodes[&name];
        let gpus = self.free_gpus(node).take(request.need(node.record.capacity).gpus as usize).cloned().collect();
        self.run_mut(run).attempts.push(Attempt::new(now, name, gpus));
        self.occupy(run);
    }

    /// The node's room, less the GPUs that other nodes on its machine have taken.
    pub(crate) fn real_room(&self, node: &NodeEntry) -> Room {
        let mut room = node.room;
        room.free.gpus = self.free_gpus(node).take(room.free.gpus as usize).count() as u32;
        room
    }

    fn free_gpus<'a>(&'a self, node: &'a NodeEntry) -> impl Iterator<Item = &'a GpuId> {
        node.record.machine.iter().flat_map(move |machine| {
            machine.gpus.iter().filter(move |gpu| !self.taken_gpus.contains(&(machine.id.clone(), (*gpu).clone())))
        })
    }

    pub(crate) fn nodes_of(&self, compute: &ComputeName) -> impl Iterator<Item = &NodeEntry> {
        self.computes[compute].nodes.iter().map(|node| &self.nodes[node])
    }
}
