//! Refusing a run that could never start.

use runyard_proto::RunStatus;
use runyard_text as text;

use crate::{
    Capacity, ComputeName, Constraints, End, NodeName, Planner, Refusal, Request,
    SchedulingOptions, Timestamp,
    model::node::NodeEntry,
    placement::{constraints::Demand, fit::FreeCapacity},
};

impl Planner {
    /// Whether a run with these requirements would be accepted.
    pub fn check_submit(
        &self,
        compute: ComputeName,
        request: Request,
        constraints: &Constraints,
        options: &SchedulingOptions,
    ) -> Result<(), Refusal> {
        let Some(entry) = self.computes.get(&compute) else {
            return Err(Refusal::UnknownCompute(compute));
        };
        if entry.record.deleting {
            return Err(Refusal::ComputeBeingDeleted(compute));
        }
        let demand = Demand {
            request,
            constraints: constraints.clone(),
            nodes: options.nodes,
        };
        self.check_size(&compute, &demand)?;
        self.check_gpus(&compute, &demand)?;
        self.check_node_count(&compute, &demand)?;

        let full_quota = self.remaining_quota(&compute, &options.owner).unused();
        match self.quota_violation(&compute, &demand, full_quota) {
            Some(violation) => Err(Refusal::OverQuota {
                compute,
                user: options.owner.clone(),
                wanted: violation.wanted,
                limit: violation.limit,
            }),
            None => Ok(()),
        }
    }

    fn check_size(
        &self,
        compute: &ComputeName,
        Demand {
            request,
            constraints,
            ..
        }: &Demand,
    ) -> Result<(), Refusal> {
        let policy = &self.computes[compute].record.policy;
        let nodes = || self.nodes_of(compute).chain(self.machines_for(compute));
        if policy.pods.is_none()
            && !nodes().any(|node| node.holds_on_disk(constraints))
            && let Some(offered) = nodes().filter_map(NodeEntry::disk).max()
        {
            return Err(Refusal::NoDiskHolds {
                compute: compute.clone(),
                wanted: constraints.disk,
                offered,
            });
        }

        let largest = self.largest_node(compute, *request)?;
        FreeCapacity::empty(largest.unwrap_or(policy.node_capacity))
            .fit(*request)
            .map_err(|shortfall| {
                let (wanted, offered) = shortfall.describe();
                Refusal::NeverFits {
                    compute: compute.clone(),
                    wanted,
                    offered,
                }
            })
    }

    /// The compute's best node for the request. `None` if only the compute's size is known.
    fn largest_node(
        &self,
        compute: &ComputeName,
        request: Request,
    ) -> Result<Option<Capacity>, Refusal> {
        let policy = &self.computes[compute].record.policy;
        if policy.is_attached() {
            // Until a first machine has joined, anything may fit.
            let sizes = || self.nodes_of(compute).map(|node| node.record.capacity);
            let fitting = sizes().find(|size| FreeCapacity::empty(*size).fit(request).is_ok());
            Ok(fitting
                .or_else(|| sizes().max_by_key(|size| (size.gpus, size.cpu_millis, size.memory))))
        } else if policy.max_nodes == 0 {
            Err(Refusal::NoNodesAllowed(compute.clone()))
        } else if policy.pods.is_some() {
            Ok(None)
        } else if policy.pool.is_some() {
            self.largest_slice(compute, request)
        } else {
            // What a machine really has is known once one has connected.
            let connected = self
                .nodes_of(compute)
                .find(|node| node.record.machine.is_some());
            Ok(connected.map(|node| node.record.capacity))
        }
    }

    fn check_gpus(&self, compute: &ComputeName, demand: &Demand) -> Result<(), Refusal> {
        if !demand.constraints.names_a_gpu() {
            return Ok(());
        }
        let refusal = |offered| Refusal::NoSuchGpus {
            compute: compute.clone(),
            wanted: demand.describe(),
            offered,
        };
        if self.computes[compute].record.policy.node_capacity.gpus == 0 {
            return Err(refusal("no GPU in its size".into()));
        }

        let known = || {
            self.nodes_of(compute)
                .chain(self.machines_for(compute))
                .filter(|node| node.record.machine.is_some())
        };
        if known().any(|node| self.ranks_on(compute, node, demand) > 0) {
            return Ok(());
        }
        let mut kinds: Vec<_> = known()
            .flat_map(|node| &node.record.machine)
            .map(|machine| machine.describe_gpus())
            .collect();
        // Until a first machine is known, any model may be there.
        if kinds.is_empty() {
            return Ok(());
        }
        kinds.sort();
        kinds.dedup();
        Err(refusal(text::some_of(kinds)))
    }

    fn check_node_count(&self, compute: &ComputeName, demand: &Demand) -> Result<(), Refusal> {
        if demand.nodes == 1 {
            return Ok(());
        }
        let policy = &self.computes[compute].record.policy;
        let max_nodes = if policy.is_attached() {
            u32::MAX
        } else {
            policy.max_nodes
        };
        let mut on_machines = None;
        for host in self.machines_for(compute) {
            let ranks = on_machines.unwrap_or(0) + self.ranks_on(compute, host, demand);
            on_machines = Some(ranks);
            if ranks >= demand.nodes {
                break;
            }
        }

        let offered = on_machines.unwrap_or(u32::MAX).min(max_nodes);
        if offered < demand.nodes {
            return Err(Refusal::TooFewNodes {
                compute: compute.clone(),
                wanted: demand.nodes,
                offered,
            });
        }
        Ok(())
    }

    /// How many ranks the node's machine could take if it were empty, and all its GPUs worked.
    pub(crate) fn ranks_on(&self, compute: &ComputeName, node: &NodeEntry, demand: &Demand) -> u32 {
        let is_host = node.record.compute != *compute;
        let slice = if is_host {
            self.slice_for(compute, node, demand.request)
        } else {
            None
        };
        if is_host && slice.is_none() {
            return 0;
        }
        let taken = slice.map_or(demand.request, |slice| slice.as_share());
        let size = slice.unwrap_or(node.record.capacity);
        let gpus = demand.request.need(size).gpus;
        let has_gpus = |count| {
            node.record
                .machine
                .as_ref()
                .is_some_and(|machine| machine.has_gpus(count * gpus, &demand.constraints))
        };

        let max_ranks = if is_host { demand.nodes } else { 1 };
        let mut free_capacity = FreeCapacity::empty(node.record.capacity);
        let mut count = 0;
        while count < max_ranks && free_capacity.fit(taken).is_ok() && has_gpus(count + 1) {
            free_capacity.take(taken);
            count += 1;
        }
        count
    }

    /// Fails the queued runs that a new node has turned out to be too small for.
    ///
    /// A machine has less than its size says, since its kernel takes some, and a size does not tell every GPU's model.
    /// A run that needs the difference would have node after node started for it.
    pub(crate) fn fail_oversized(&mut self, now: Timestamp, name: &NodeName) {
        let node = &self.nodes[name];
        let mut oversized = Vec::new();
        for (group, runs) in self.computes[&node.record.compute].queue.groups() {
            if let Some(reason) = self.why_oversized(node, &group.demand) {
                oversized.extend(runs.iter().map(|run| (*run, reason.clone())));
            }
        }
        for (run, reason) in oversized {
            self.end_run(now, run, End::new(now, RunStatus::Failed, reason));
        }
    }

    fn why_oversized(&self, node: &NodeEntry, demand: &Demand) -> Option<String> {
        let name = &node.record.name;
        if let Err(shortfall) = FreeCapacity::empty(node.record.capacity).fit(demand.request) {
            let (wanted, offered) = shortfall.describe();
            return Some(format!(
                "It asks for {wanted}, but {name} has turned out to have {offered}. Ask for less in `resources`."
            ));
        }
        if let Some(disk) = node.disk()
            && disk < demand.constraints.disk
        {
            let wanted = text::bytes(demand.constraints.disk);
            let offered = text::bytes(disk);
            return Some(format!(
                "Its code and inputs are {wanted}, but the disk of {name} holds {offered}. Give the provider's machines larger disks."
            ));
        }
        if let Some(machine) = &node.record.machine
            && self.ranks_on(&node.record.compute, node, demand) == 0
        {
            let wanted = demand.describe();
            let offered = machine.describe_gpus();
            return Some(format!(
                "It asks for {wanted}, but {name} has turned out to have {offered}. Use a compute of another size."
            ));
        }
        None
    }
}
