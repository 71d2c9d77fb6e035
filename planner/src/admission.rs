//! Refusing a run that could never start.

use runyard_proto::{RunStatus, text};

use crate::{
    ComputeName, Constraints, End, NodeName, Planner, Refusal, Request, SchedulingOptions,
    Timestamp, fit::FreeCapacity, needs::Demand, node::NodeEntry,
};

impl Planner {
    /// Whether such a run would be accepted.
    pub fn check_submit(
        &self,
        compute: ComputeName,
        request: Request,
        needs: &Constraints,
        terms: &SchedulingOptions,
    ) -> Result<(), Refusal> {
        let Some(entry) = self.computes.get(&compute) else {
            return Err(Refusal::UnknownCompute(compute));
        };
        if entry.record.deleting {
            return Err(Refusal::ComputeBeingDeleted(compute));
        }
        let demand = Demand {
            request,
            needs: needs.clone(),
            nodes: terms.nodes,
        };
        self.check_size(&compute, &demand)?;
        self.check_gpus(&compute, &demand)?;
        self.check_node_count(&compute, &demand)?;
        match self.excess(
            &compute,
            &demand,
            self.allowance(&compute, &terms.owner).untouched(),
        ) {
            Some(it) => Err(Refusal::OverQuota {
                compute,
                user: terms.owner.clone(),
                wanted: it.wanted,
                limit: it.limit,
            }),
            None => Ok(()),
        }
    }

    fn check_size(
        &self,
        compute: &ComputeName,
        Demand { request, needs, .. }: &Demand,
    ) -> Result<(), Refusal> {
        let policy = &self.computes[compute].record.policy;
        let nodes = || self.nodes_of(compute).chain(self.machines_for(compute));
        if policy.pods.is_none()
            && !nodes().any(|node| node.holds_on_disk(needs))
            && let Some(offered) = nodes().filter_map(NodeEntry::disk).max()
        {
            return Err(Refusal::NoDiskHolds {
                compute: compute.clone(),
                wanted: needs.disk,
                offered,
            });
        }
        let sizes = || self.nodes_of(compute).map(|node| node.record.capacity);
        let largest = match policy.is_attached() {
            // Until a first machine has joined, anything may fit.
            true => sizes()
                .find(|size| FreeCapacity::empty(*size).fit(*request).is_ok())
                .or_else(|| sizes().max_by_key(|size| (size.gpus, size.cpu_millis, size.memory))),
            false if policy.max_nodes == 0 => return Err(Refusal::NoNodesAllowed(compute.clone())),
            false if policy.pods.is_some() => None,
            false if policy.pool.is_some() => self.largest_slice(compute, *request)?,
            // What a machine really has is known once one has connected.
            false => self
                .nodes_of(compute)
                .find(|node| node.record.machine.is_some())
                .map(|node| node.record.capacity),
        };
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

    fn check_gpus(&self, compute: &ComputeName, demand: &Demand) -> Result<(), Refusal> {
        let policy = &self.computes[compute].record.policy;
        let known = || {
            self.nodes_of(compute)
                .chain(self.machines_for(compute))
                .filter(|it| it.record.machine.is_some())
        };
        let offered = match demand.needs.names_a_gpu() {
            true if policy.node_capacity.gpus == 0 => "no GPU in its size".into(),
            true if !known().any(|node| self.ranks_on(compute, node, demand) > 0) => {
                let mut kinds: Vec<_> = known()
                    .flat_map(|it| &it.record.machine)
                    .map(|it| it.describe_gpus())
                    .collect();
                kinds.sort();
                kinds.dedup();
                text::some_of(kinds)
            }
            _ => String::new(),
        };
        if offered.is_empty() {
            return Ok(());
        }
        Err(Refusal::NoSuchGpus {
            compute: compute.clone(),
            wanted: demand.describe(),
            offered,
        })
    }

    fn check_node_count(&self, compute: &ComputeName, demand: &Demand) -> Result<(), Refusal> {
        if demand.nodes == 1 {
            return Ok(());
        }
        let policy = &self.computes[compute].record.policy;
        let (mut on_machines, most) = (
            None,
            if policy.is_attached() {
                u32::MAX
            } else {
                policy.max_nodes
            },
        );
        for host in self.machines_for(compute) {
            let ranks =
                on_machines.insert(on_machines.unwrap_or(0) + self.ranks_on(compute, host, demand));
            if *ranks >= demand.nodes {
                break;
            }
        }
        match on_machines.unwrap_or(u32::MAX).min(most) {
            offered if offered < demand.nodes => Err(Refusal::TooFewNodes {
                compute: compute.clone(),
                wanted: demand.nodes,
                offered,
            }),
            _ => Ok(()),
        }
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
        let gpus = demand
            .request
            .need(slice.unwrap_or(node.record.capacity))
            .gpus;
        let (mut room, mut count) = (FreeCapacity::empty(node.record.capacity), 0);
        let has_gpus = |count| {
            node.record
                .machine
                .as_ref()
                .is_some_and(|it| it.has_gpus(count * gpus, &demand.needs))
        };
        while count < (if is_host { demand.nodes } else { 1 })
            && room.fit(taken).is_ok()
            && has_gpus(count + 1)
        {
            room.take(taken);
            count += 1;
        }
        count
    }

    /// A machine has less than its size says, since its kernel takes some, and a size does not tell every GPU's model.
    /// A run that needs the difference would have node after node started for it.
    pub(crate) fn fail_oversized(&mut self, now: Timestamp, name: &NodeName) {
        let node = &self.nodes[name];
        let mut oversized = Vec::new();
        for (group, runs) in self.computes[&node.record.compute].queue.groups() {
            let demand @ Demand { request, needs, .. } = &group.demand;
            let reason = match (
                FreeCapacity::empty(node.record.capacity).fit(*request),
                node.disk(),
                &node.record.machine,
            ) {
                (Err(shortfall), ..) => {
                    let (wanted, offered) = shortfall.describe();
                    format!(
                        "It asks for {wanted}, but {name} has turned out to have {offered}. Ask for less in `resources`."
                    )
                }
                (_, Some(disk), _) if disk < needs.disk => {
                    let (wanted, offered) = (text::bytes(needs.disk), text::bytes(disk));
                    format!(
                        "Its code and inputs are {wanted}, but the disk of {name} holds {offered}. Give the provider's machines larger disks."
                    )
                }
                (.., Some(machine)) if self.ranks_on(&node.record.compute, node, demand) == 0 => {
                    let (wanted, offered) = (demand.describe(), machine.describe_gpus());
                    format!(
                        "It asks for {wanted}, but {name} has turned out to have {offered}. Use a compute of another size."
                    )
                }
                _ => continue,
            };
            oversized.extend(runs.iter().map(|run| (*run, reason.clone())));
        }
        for (run, reason) in oversized {
            self.end_run(now, run, End::new(now, RunStatus::Failed, reason));
        }
    }
}
