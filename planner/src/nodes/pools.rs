//! Clusters whose nodes are slices of attached machines.
//!
//! A slice is a booking on its host, and has no agent of its own, so it is there at once and costs nothing to give up.

use crate::{
    Abandoned, Capacity, ComputeName, Constraints, GpuId, Node, NodeName, NodeState, Planner,
    Refusal, Request, RunId, Timestamp,
    model::node::NodeEntry,
    placement::{constraints::Demand, fit::FreeCapacity, targets::Target},
};

/// What a node of `size` gets of a machine, if it is carved for `request`. `None` if the machine has too few GPUs.
///
/// CPUs and memory are an upper limit. They are also held to the slice's part of the GPUs, since what is left must
/// serve the other GPUs. A size with no limit gives a request what it asks for, in the machine's proportions.
fn slice_of(machine: Capacity, size: Capacity, request: Request) -> Option<Capacity> {
    let ceiling = Capacity {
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
        request.need(ceiling)
    } else {
        Capacity::default()
    };
    let follows_request = size.memory == u64::MAX && is_share;
    let gpus = if follows_request {
        need.gpus.min(ceiling.gpus)
    } else {
        ceiling.gpus
    };
    let (part, whole) = if gpus > 0 {
        (gpus.into(), machine.gpus.max(1).into())
    } else if follows_request {
        (need.cpu_millis, machine.cpu_millis.max(1))
    } else {
        (1, 1)
    };
    let share =
        |of: u64| (u128::from(of) * u128::from(part) / u128::from(whole)).min(of.into()) as u64;
    (gpus <= machine.gpus).then(|| Capacity {
        cpu_millis: share(machine.cpu_millis)
            .max(need.cpu_millis)
            .clamp(1, ceiling.cpu_millis.max(1)),
        memory: share(machine.memory).max(need.memory).min(ceiling.memory),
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

    /// The attached computes whose machines the compute's runs can go to.
    pub(crate) fn attached_for<'a>(
        &'a self,
        compute: &'a ComputeName,
    ) -> impl Iterator<Item = &'a ComputeName> {
        let pool = self.computes[compute].record.policy.pool.as_ref();
        let is_drawn_on = move |name: &&ComputeName| match pool {
            Some(pool) => pool.of.is_empty() || pool.of.contains(name),
            None => *name == compute,
        };
        self.computes
            .values()
            .map(|entry| &entry.record)
            .filter(|record| record.policy.is_attached() && !record.deleting)
            .map(|record| &record.name)
            .filter(is_drawn_on)
    }

    /// The slice that a pool would carve out of the machine for the request.
    pub(crate) fn slice_for(
        &self,
        compute: &ComputeName,
        host: &NodeEntry,
        request: Request,
    ) -> Option<Capacity> {
        let size = self.computes[compute].record.policy.node_capacity;
        slice_of(host.record.capacity, size, request)
            .filter(|slice| FreeCapacity::empty(*slice).fit(request).is_ok())
    }

    /// Like [`Self::slice_for`], but only if the machine has working GPUs for the slice.
    pub(crate) fn booking(
        &self,
        compute: &ComputeName,
        host: &NodeEntry,
        demand: &Demand,
    ) -> Option<Capacity> {
        self.slice_for(compute, host, demand.request)
            .filter(|slice| {
                self.has_healthy_gpus(host, demand.request.need(*slice).gpus, &demand.constraints)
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
        let largest = slices.max_by_key(|slice| {
            let fits = FreeCapacity::empty(*slice).fit(request).is_ok();
            (fits, slice.gpus, slice.cpu_millis, slice.memory)
        });
        if largest.is_none()
            && let Some(offered) = machines().map(|machine| machine.gpus).max()
        {
            return Err(Refusal::NoMachineHolds {
                compute: compute.clone(),
                wanted: size.gpus,
                offered,
            });
        }
        Ok(largest)
    }

    /// Schedules the computes that compete for machines. Returns their names, unless nothing has
    /// changed for any of them.
    pub(crate) fn share_machines(&mut self, now: Timestamp) -> Vec<ComputeName> {
        let sharers: Vec<_> = self
            .computes
            .values()
            .map(|entry| &entry.record)
            .filter(|record| !record.deleting && record.policy.competes_for_machines())
            .map(|record| record.name.clone())
            .collect();
        let has_changed = sharers
            .iter()
            .any(|name| self.dirty.to_schedule.contains(name));
        if self.halting || !has_changed {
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
            constraints: Constraints::default(),
            nodes: 1,
        };
        while self.computes[compute].record.policy.min_nodes as usize > self.slice_count(compute) {
            let fullest = self
                .machines_for(compute)
                .filter(|host| host.takes_work())
                .filter_map(|host| Some((host, self.booking(compute, host, &demand)?)))
                .filter(|(host, slice)| host.free_capacity.fit(slice.as_share()).is_ok())
                .min_by_key(|(host, _)| {
                    (
                        host.free_capacity.free.gpus,
                        host.free_capacity.free.cpu_millis,
                    )
                });
            let Some((host, slice)) = fullest else {
                return;
            };
            self.carve(now, compute, host.record.name.clone(), slice);
        }
    }

    /// Releases the idle slices that are in the way, and carves the new ones. Returns each rank's node and GPUs.
    pub(crate) fn prepare_targets(
        &mut self,
        now: Timestamp,
        compute: &ComputeName,
        demand: &Demand,
        targets: Vec<Target>,
    ) -> Vec<(NodeName, Vec<GpuId>)> {
        // They are chosen now, since a slice that has just been carved looks idle too.
        let reclaimable = self.reclaimable_slices(compute, demand, &targets);
        let mut ranks = Vec::new();
        for Target { node, slice, gpus } in targets {
            let taken = slice.map_or(demand.request, Capacity::as_share);
            let is_short = |free_capacity: &FreeCapacity| {
                let unshared = gpus
                    .iter()
                    .filter(|gpu| !free_capacity.shared.contains_key(gpu))
                    .count() as u32;
                free_capacity.fit(taken).is_err() || unshared > free_capacity.free.gpus
            };
            while is_short(&self.nodes[&node].free_capacity) {
                let released =
                    self.reclaim_one(&reclaimable, |old| old.host.as_ref() == Some(&node));
                if !released {
                    break;
                }
            }

            let Some(slice) = slice else {
                ranks.push((node, gpus));
                continue;
            };
            while !self.may_carve(compute) {
                let released = self.reclaim_one(&reclaimable, |old| old.compute == *compute);
                if !released {
                    break;
                }
            }
            ranks.push((self.carve(now, compute, node, slice), gpus));
        }
        ranks
    }

    /// The idle slices on the targets' machines and, if a slice is to be carved, the compute's own.
    fn reclaimable_slices(
        &self,
        compute: &ComputeName,
        demand: &Demand,
        targets: &[Target],
    ) -> Vec<NodeName> {
        let name_if_reclaimable = |slice: &NodeEntry| {
            self.is_reclaimable(slice, compute, demand)
                .then(|| slice.record.name.clone())
        };
        let mut slices: Vec<_> = targets
            .iter()
            .flat_map(|target| &self.nodes[&target.node].slices)
            .map(|name| &self.nodes[name])
            .filter_map(name_if_reclaimable)
            .collect();
        if targets.iter().any(|target| target.slice.is_some()) {
            slices.extend(self.nodes_of(compute).filter_map(name_if_reclaimable));
        }
        slices
    }

    /// Releases the first of `slices` that still exists and that `picks` accepts. Returns whether there was one.
    fn reclaim_one(&mut self, slices: &[NodeName], picks: impl Fn(&Node) -> bool) -> bool {
        let Some(slice) = slices
            .iter()
            .find(|name| self.node(name).is_some_and(&picks))
        else {
            return false;
        };
        self.release(slice, "another run needs its room");
        true
    }

    /// Whether the node would do for a rank once it is empty. A slice that was cut for a share is no whole node.
    pub(crate) fn could_hold(
        &self,
        node: &NodeEntry,
        Demand {
            request,
            constraints,
            ..
        }: &Demand,
    ) -> bool {
        let needed = match &node.record.host {
            Some(host) if *request == Request::WholeNode => self
                .slice_for(&node.record.compute, &self.nodes[host], *request)
                .map(Capacity::as_share),
            _ => Some(*request),
        };
        let empty = FreeCapacity::empty(node.record.capacity);
        needed.is_some_and(|needed| empty.fit(needed).is_ok())
            && self.has_healthy_gpus(node, request.need(node.record.capacity).gpus, constraints)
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

    /// How many slices could be carved, if `gone` old ones were released.
    pub(crate) fn slices_allowed(&self, compute: &ComputeName, gone: usize) -> usize {
        (self.computes[compute].record.policy.max_nodes as usize + gone)
            .saturating_sub(self.slice_count(compute))
    }

    /// The first `min_instances` slices of a compute are never reclaimed for another compute's runs.
    pub(crate) fn is_within_minimum(&self, node: &NodeEntry) -> bool {
        let min_nodes = self.computes[&node.record.compute].record.policy.min_nodes as usize;
        let present = self
            .nodes_of(&node.record.compute)
            .filter(|slice| slice.record.state != NodeState::Lost);
        node.record.host.is_some()
            && present
                .take(min_nodes)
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
        let host_entry = &self.nodes[&host];
        let session = host_entry.session;
        let contents = host_entry.contents.clone();
        let node = Node {
            capacity,
            machine: host_entry.record.machine.clone(),
            idle_since: Some(now),
            host: Some(host),
            ..node
        };
        self.restore_node(now, node);

        let slice = self.node_mut(&name);
        slice.record.state = NodeState::Connected;
        slice.session = session;
        slice.contents = contents;
        name
    }

    /// The host's capacity if the slices that `goes` picks were gone.
    pub(crate) fn free_capacity_without(
        &self,
        host: &NodeEntry,
        is_released: impl Fn(&NodeEntry) -> bool,
    ) -> FreeCapacity {
        let mut free_capacity = host.free_capacity.clone();
        for name in &host.slices {
            let slice = &self.nodes[name];
            if is_released(slice) {
                free_capacity.give_back(slice.record.capacity.as_share(), &[]);
            }
        }
        free_capacity
    }

    /// Whether the node is a slice that would go at once for a run of the compute.
    pub(crate) fn is_reclaimable(
        &self,
        node: &NodeEntry,
        compute: &ComputeName,
        demand: &Demand,
    ) -> bool {
        !node.is_used()
            && node.record.state != NodeState::Lost
            && self.is_reclaimable_once_idle(node, compute, demand)
    }

    /// Whether the node is a slice that would go, once it is idle, for a run of the compute.
    pub(crate) fn is_reclaimable_once_idle(
        &self,
        node: &NodeEntry,
        compute: &ComputeName,
        demand: &Demand,
    ) -> bool {
        match &node.record.host {
            None => false,
            Some(_) if node.record.compute != *compute => !self.is_within_minimum(node),
            // The compute's own slice may be on a machine that lacks a mount, or have been cut for
            // a smaller run. A slice that was cut for a larger run may have capacity for several
            // ranks, and would hold only one.
            Some(_) => {
                !node.may_meet(&demand.constraints)
                    || !self.could_hold(node, demand)
                    || (demand.nodes > 1 && !self.is_within_minimum(node))
            }
        }
    }

    fn release_slices(&mut self, compute: &ComputeName, is_released: fn(&NodeEntry) -> bool) {
        let slices: Vec<_> = self
            .nodes_of(compute)
            .filter(|node| node.record.host.is_some() && node.runs.is_empty() && is_released(node))
            .map(|slice| slice.record.name.clone())
            .collect();
        for slice in slices {
            self.release(&slice, "its machine takes no work");
        }
    }

    /// Gives a slice's capacity back. Attempts that may still be running in it keep their shares, on the host.
    pub(crate) fn return_to_host(&mut self, name: &NodeName) {
        let slice = &mut self.node_mut(name).record;
        let Some(host) = slice.host.clone() else {
            return;
        };
        let capacity = slice.capacity;
        let abandoned = std::mem::take(&mut slice.abandoned);

        let entry = self.node_mut(&host);
        entry.slices.remove(name);
        entry.free_capacity.give_back(capacity.as_share(), &[]);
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
