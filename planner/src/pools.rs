//! Clusters whose nodes are slices of attached machines.
//!
//! A slice is a booking on its host, and has no agent of its own, so it is there at once and costs nothing to give up.

use crate::{
    Abandoned, Capacity, ComputeName, Constraints, GpuId, Node, NodeName, NodeState, Planner,
    Refusal, Request, RunId, Timestamp, fit::FreeCapacity, needs::Demand, node::NodeEntry,
    targets::Target,
};

/// What a node of `size` gets of a machine, if it is carved for `request`. `None` if the machine has too few GPUs.
///
/// CPUs and memory are an upper limit. They are also held to the slice's part of the GPUs, since what is left must
/// serve the other GPUs. A size with no limit gives a request what it asks for, in the machine's proportions.
fn slice_of(machine: Capacity, size: Capacity, request: Request) -> Option<Capacity> {
    let most = Capacity {
        cpu_millis: size.cpu_millis.min(machine.cpu_millis),
        memory: size.memory.min(machine.memory),
        gpus: if size.gpus == u32::MAX {
            machine.gpus
        } else {
            size.gpus
        },
    };
    let is_share = matches!(request, Request::Share { .. } | Request::Nothing);
    let need = if is_share {
        request.need(most)
    } else {
        Capacity::default()
    };
    let follows_request = size.memory == u64::MAX && is_share;
    let gpus = if follows_request {
        need.gpus.min(most.gpus)
    } else {
        most.gpus
    };
    let (part, whole) = match (gpus, follows_request) {
        (0, true) => (need.cpu_millis, machine.cpu_millis.max(1)),
        (0, false) => (1, 1),
        _ => (gpus.into(), machine.gpus.max(1).into()),
    };
    let share =
        |of: u64| (u128::from(of) * u128::from(part) / u128::from(whole)).min(of.into()) as u64;
    (gpus <= machine.gpus).then(|| Capacity {
        cpu_millis: share(machine.cpu_millis)
            .max(need.cpu_millis)
            .clamp(1, most.cpu_millis.max(1)),
        memory: share(machine.memory).max(need.memory).min(most.memory),
        gpus,
    })
}

impl Planner {
    /// The node, and then its slices.
    pub(crate) fn with_slices(&self, name: &NodeName) -> Vec<NodeName> {
        [name]
            .into_iter()
            .chain(&self.nodes[name].slices)
            .cloned()
            .collect()
    }

    pub(crate) fn runs_on_machine_of(
        &self,
        name: &NodeName,
    ) -> impl Iterator<Item = RunId> + use<'_> {
        self.with_slices(name)
            .into_iter()
            .flat_map(|node| self.nodes[&node].runs.iter().copied())
    }

    /// The machines that the compute's runs can go to: its pool's, or its own if it is attached.
    pub(crate) fn machines_for<'a>(
        &'a self,
        compute: &'a ComputeName,
    ) -> impl Iterator<Item = &'a NodeEntry> {
        self.attached_for(compute)
            .flat_map(|attached| self.nodes_of(attached))
    }

    /// The computes of those machines.
    pub(crate) fn attached_for<'a>(
        &'a self,
        compute: &'a ComputeName,
    ) -> impl Iterator<Item = &'a ComputeName> {
        let pool = self.computes[compute].record.policy.pool.as_ref();
        let attached = self
            .computes
            .values()
            .map(|entry| &entry.record)
            .filter(|it| it.policy.is_attached() && !it.deleting);
        attached
            .filter(move |it| {
                pool.map_or(it.name == *compute, |pool| {
                    pool.of.is_empty() || pool.of.contains(&it.name)
                })
            })
            .map(|it| &it.name)
    }

    /// The slice that a pool would carve out of the machine for the request.
    pub(crate) fn slice_for(
        &self,
        compute: &ComputeName,
        host: &NodeEntry,
        request: Request,
    ) -> Option<Capacity> {
        slice_of(
            host.record.capacity,
            self.computes[compute].record.policy.node_capacity,
            request,
        )
        .filter(|slice| FreeCapacity::empty(*slice).fit(request).is_ok())
    }

    /// The same, if the machine has the GPUs for it.
    pub(crate) fn booking(
        &self,
        compute: &ComputeName,
        host: &NodeEntry,
        demand: &Demand,
    ) -> Option<Capacity> {
        self.slice_for(compute, host, demand.request)
            .filter(|slice| {
                self.has_sound_gpus(host, demand.request.need(*slice).gpus, &demand.needs)
            })
    }

    /// `None` until a first machine has joined, when anything may fit.
    pub(crate) fn largest_slice(
        &self,
        compute: &ComputeName,
        request: Request,
    ) -> Result<Option<Capacity>, Refusal> {
        let size = self.computes[compute].record.policy.node_capacity;
        let machines = || self.machines_for(compute).map(|host| host.record.capacity);
        let slices = machines().filter_map(|machine| slice_of(machine, size, request));
        let largest = slices.max_by_key(|it| {
            (
                FreeCapacity::empty(*it).fit(request).is_ok(),
                it.gpus,
                it.cpu_millis,
                it.memory,
            )
        });
        match machines()
            .map(|machine| machine.gpus)
            .max()
            .filter(|_| largest.is_none())
        {
            Some(offered) => Err(Refusal::NoMachineHolds {
                compute: compute.clone(),
                wanted: size.gpus,
                offered,
            }),
            None => Ok(largest),
        }
    }

    /// Serves the computes that compete for machines. Returns those, unless nothing has changed for any of them.
    pub(crate) fn share_machines(&mut self, now: Timestamp) -> Vec<ComputeName> {
        let records = self.computes.values().map(|entry| &entry.record);
        let sharers =
            records.filter(|record| !record.deleting && record.policy.competes_for_machines());
        let sharers: Vec<_> = sharers.map(|record| record.name.clone()).collect();
        if self.halting
            || !sharers
                .iter()
                .any(|name| self.dirty.to_schedule.contains(name))
        {
            return Vec::new();
        }
        let pools: Vec<_> = sharers
            .iter()
            .filter(|name| self.computes[name].record.policy.pool.is_some())
            .collect();
        for compute in &pools {
            self.release_slices(compute, |slice| {
                !slice.takes_work() && slice.record.abandoned.is_empty()
            });
        }
        for compute in pools {
            self.carve_minimum(now, compute);
        }
        self.place_queued(now, &sharers);
        self.dirty.to_schedule.extend(sharers.iter().cloned());
        sharers
    }

    fn carve_minimum(&mut self, now: Timestamp, compute: &ComputeName) {
        let demand = Demand {
            request: Request::WholeNode,
            needs: Constraints::default(),
            nodes: 1,
        };
        while self.computes[compute].record.policy.min_nodes as usize > self.slice_count(compute) {
            let hosts = self.machines_for(compute).filter(|host| host.takes_work());
            let slices =
                hosts.filter_map(|host| Some((host, self.booking(compute, host, &demand)?)));
            let fitting = slices.filter(|(host, slice)| host.room.fit(slice.as_share()).is_ok());
            let fullest =
                fitting.min_by_key(|(host, _)| (host.room.free.gpus, host.room.free.cpu_millis));
            let Some((host, slice)) =
                fullest.map(|(host, slice)| (host.record.name.clone(), slice))
            else {
                return;
            };
            self.carve(now, compute, host, slice);
        }
    }

    /// Releases the idle slices that are in the way, and carves the new ones. Returns each rank's node and GPUs.
    pub(crate) fn make_room(
        &mut self,
        now: Timestamp,
        compute: &ComputeName,
        demand: &Demand,
        targets: Vec<Target>,
    ) -> Vec<(NodeName, Vec<GpuId>)> {
        let is_spare = |slice: &&NodeEntry| self.is_spare(slice, compute, demand);
        let hosted = targets
            .iter()
            .flat_map(|target| &self.nodes[&target.node].slices)
            .map(|name| &self.nodes[name]);
        let own = self
            .nodes_of(compute)
            .take_while(|_| targets.iter().any(|target| target.slice.is_some()));
        // They are chosen now, since a slice that has just been carved looks idle too.
        let mut spare: Vec<_> = hosted
            .chain(own)
            .filter(is_spare)
            .map(|slice| slice.record.name.clone())
            .collect();
        let mut release_one = |planner: &mut Self, goes: &dyn Fn(&Node) -> bool| {
            spare.retain(|name| planner.nodes.contains_key(name));
            let slice = spare.iter().find(|name| goes(&planner.nodes[*name].record));
            slice
                .map(|slice| planner.release(slice, "another run needs its room"))
                .is_some()
        };
        let mut ranks = Vec::new();
        for Target { node, slice, gpus } in targets {
            let taken = slice.map_or(demand.request, Capacity::as_share);
            let is_short = |room: &FreeCapacity| {
                let opens = gpus
                    .iter()
                    .filter(|gpu| !room.shared.contains_key(gpu))
                    .count() as u32;
                room.fit(taken).is_err() || opens > room.free.gpus
            };
            while is_short(&self.nodes[&node].room)
                && release_one(self, &|it| it.host.as_ref() == Some(&node))
            {}
            while slice.is_some()
                && !self.may_carve(compute)
                && release_one(self, &|it| it.compute == *compute)
            {}
            ranks.push((
                slice.map_or(node.clone(), |slice| self.carve(now, compute, node, slice)),
                gpus,
            ));
        }
        ranks
    }

    /// Whether the node would do for a rank once it is empty. A slice that was cut for a share is no whole node.
    pub(crate) fn could_hold(
        &self,
        node: &NodeEntry,
        Demand { request, needs, .. }: &Demand,
    ) -> bool {
        let least = match node
            .record
            .host
            .as_ref()
            .filter(|_| *request == Request::WholeNode)
        {
            Some(host) => self
                .slice_for(&node.record.compute, &self.nodes[host], *request)
                .map(Capacity::as_share),
            None => Some(*request),
        };
        least.is_some_and(|least| FreeCapacity::empty(node.record.capacity).fit(least).is_ok())
            && self.has_sound_gpus(node, request.need(node.record.capacity).gpus, needs)
    }

    /// The slices that count towards its limits.
    fn slice_count(&self, compute: &ComputeName) -> usize {
        self.nodes_of(compute)
            .filter(|slice| slice.record.state != NodeState::Lost)
            .count()
    }

    pub(crate) fn may_carve(&self, compute: &ComputeName) -> bool {
        self.slices_allowed(compute, 0) > 0
    }

    /// How many slices could be carved, if so many old ones went.
    pub(crate) fn slices_allowed(&self, compute: &ComputeName, gone: usize) -> usize {
        (self.computes[compute].record.policy.max_nodes as usize + gone)
            .saturating_sub(self.slice_count(compute))
    }

    /// The first `min_instances` slices of a compute never give way to another's runs.
    pub(crate) fn is_reserved(&self, node: &NodeEntry) -> bool {
        let least = self.computes[&node.record.compute].record.policy.min_nodes as usize;
        let present = self
            .nodes_of(&node.record.compute)
            .filter(|slice| slice.record.state != NodeState::Lost);
        node.record.host.is_some()
            && present
                .take(least)
                .any(|slice| slice.record.name == node.record.name)
    }

    fn carve(
        &mut self,
        now: Timestamp,
        compute: &ComputeName,
        host: NodeName,
        capacity: Capacity,
    ) -> NodeName {
        let name = self.next_node_name(compute);
        let node = Node::new(
            now,
            name.clone(),
            &self.computes[compute].record,
            NodeState::Connected,
        );
        let NodeEntry {
            record,
            session,
            holdings,
            ..
        } = &self.nodes[&host];
        let (machine, session, holdings) = (record.machine.clone(), *session, holdings.clone());
        self.restore_node(
            now,
            Node {
                capacity,
                machine,
                idle_since: Some(now),
                host: Some(host),
                ..node
            },
        );
        let slice = self.node_mut(&name);
        (slice.record.state, slice.session, slice.holdings) =
            (NodeState::Connected, session, holdings);
        name
    }

    /// The host's room if the slices that `goes` picks were gone.
    pub(crate) fn room_without(
        &self,
        host: &NodeEntry,
        goes: impl Fn(&NodeEntry) -> bool,
    ) -> FreeCapacity {
        let mut room = host.room.clone();
        let gone = host
            .slices
            .iter()
            .map(|name| &self.nodes[name])
            .filter(|slice| goes(slice));
        gone.for_each(|slice| room.give_back(slice.record.capacity.as_share(), &[]));
        room
    }

    /// Whether the node is a slice that would go at once for a run of the compute.
    pub(crate) fn is_spare(
        &self,
        node: &NodeEntry,
        compute: &ComputeName,
        demand: &Demand,
    ) -> bool {
        !node.is_used()
            && node.record.state != NodeState::Lost
            && self.gives_way(node, compute, demand)
    }

    /// Whether the node is a slice that would go, once it is idle, for a run of the compute.
    pub(crate) fn gives_way(
        &self,
        node: &NodeEntry,
        compute: &ComputeName,
        demand: &Demand,
    ) -> bool {
        match &node.record.host {
            None => false,
            Some(_) if node.record.compute != *compute => !self.is_reserved(node),
            // Its own may be on a machine that lacks a mount, or have been cut for a smaller run. One that was cut for a
            // larger run may have room for several ranks, and would hold only one.
            Some(_) => {
                !node.may_meet(&demand.needs)
                    || !self.could_hold(node, demand)
                    || (demand.nodes > 1 && !self.is_reserved(node))
            }
        }
    }

    fn release_slices(&mut self, compute: &ComputeName, goes: fn(&NodeEntry) -> bool) {
        let slices = self
            .nodes_of(compute)
            .filter(|node| node.record.host.is_some() && node.runs.is_empty() && goes(node));
        for slice in slices
            .map(|slice| slice.record.name.clone())
            .collect::<Vec<_>>()
        {
            self.release(&slice, "its machine takes no work");
        }
    }

    /// Gives a slice's room back. Attempts that may still be running in it keep their shares, on the host.
    pub(crate) fn return_to_host(&mut self, name: &NodeName) {
        let Node {
            host: Some(host),
            capacity,
            abandoned,
            ..
        } = &mut self.node_mut(name).record
        else {
            return;
        };
        let (host, capacity, abandoned) = (host.clone(), *capacity, std::mem::take(abandoned));
        let entry = self.node_mut(&host);
        entry.slices.remove(name);
        entry.room.give_back(capacity.as_share(), &[]);
        for attempt in abandoned {
            let request = attempt.request.map(|request| request.as_on(capacity));
            self.book(&host, request, &attempt.gpus);
            self.node_mut(&host).record.abandoned.push(Abandoned {
                request,
                may_return: false,
                ..attempt
            });
        }
    }
}
