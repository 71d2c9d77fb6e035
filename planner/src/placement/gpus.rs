//! Which of a machine's GPUs a run can have.

use std::collections::BTreeMap;

use runyard_proto::WithheldGpu;
use runyard_text as text;
use serde::{Deserialize, Serialize};

use crate::{
    Constraints, GpuId, Machine, MachineId, NodeName, Planner, Request, model::node::NodeEntry,
    placement::fit::FreeCapacity,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuKind {
    pub model: String,
    pub memory: u64,
}

impl Constraints {
    pub(crate) fn names_a_gpu(&self) -> bool {
        !self.gpu_model.is_empty() || self.gpu_memory > 0
    }

    /// Whole words are compared, since an A10 is no A100. A card that is sold as 16 GB reports 15.
    fn accepts(&self, kind: &GpuKind) -> bool {
        let words = |name: &str| -> Vec<_> {
            name.split(|c: char| !c.is_alphanumeric())
                .map(str::to_lowercase)
                .collect()
        };
        let wanted = words(&self.gpu_model);
        let found = words(&kind.model);
        let is_same_model = wanted
            .iter()
            .all(|word| word.is_empty() || found.contains(word));
        is_same_model && kind.memory >= self.gpu_memory / 10 * 9
    }

    /// As in "A100 with 80 GiB".
    pub(crate) fn describe_gpu(&self) -> String {
        let model = if self.gpu_model.is_empty() {
            "any model"
        } else {
            &self.gpu_model
        };
        match self.gpu_memory {
            0 => model.into(),
            bytes => format!("{model} with {}", text::bytes(bytes)),
        }
    }
}

impl Machine {
    pub(crate) fn suits(&self, gpu: &GpuId, constraints: &Constraints) -> bool {
        !constraints.names_a_gpu()
            || self
                .gpu_kinds
                .get(gpu)
                .is_some_and(|kind| constraints.accepts(kind))
    }

    /// Whether it has that many GPUs of the right kind, in whatever state.
    pub(crate) fn has_gpus(&self, count: u32, constraints: &Constraints) -> bool {
        let suitable = self.gpus.iter().filter(|gpu| self.suits(gpu, constraints));
        suitable.count() >= count.max(constraints.names_a_gpu().into()) as usize
    }

    /// As in "2 × Tesla T4 with 15 GiB".
    pub(crate) fn describe_gpus(&self) -> String {
        let mut counts = BTreeMap::<_, u32>::new();
        for kind in self.gpu_kinds.values() {
            *counts.entry((&kind.model, kind.memory)).or_default() += 1;
        }
        let kinds = counts.iter().map(|((model, memory), count)| {
            format!("{count} × {model} with {}", text::bytes(*memory))
        });
        if counts.is_empty() {
            text::counted(self.gpus.len(), "GPU")
        } else {
            text::some_of(kinds)
        }
    }
}

impl Planner {
    pub(crate) fn set_withheld(&mut self, name: &NodeName, withheld: BTreeMap<GpuId, WithheldGpu>) {
        let Some(node) = self
            .nodes
            .get_mut(name)
            .filter(|node| node.withheld != withheld)
        else {
            return;
        };
        node.withheld = withheld;
        self.dirty.to_schedule.insert(node.record.compute.clone());
    }

    /// Why the node's agent does not let a GPU be given out.
    pub(crate) fn withheld<'a>(
        &'a self,
        node: &'a NodeEntry,
        gpu: &GpuId,
    ) -> Option<&'a WithheldGpu> {
        let agent = node
            .record
            .host
            .as_ref()
            .map_or(node, |host| &self.nodes[host]);
        // An agent takes the runs of other nodes on its machine for foreign processes too.
        let is_genuine =
            |withheld: &&WithheldGpu| withheld.is_broken || self.holder_of(node, gpu).is_none();
        let reported = agent.withheld.get(gpu).filter(is_genuine);
        agent.vanished.get(gpu).or(reported)
    }

    pub(crate) fn holder_of(&self, node: &NodeEntry, gpu: &GpuId) -> Option<&NodeName> {
        self.taken_gpus
            .get(&(node.machine_id()?.clone(), gpu.clone()))
    }

    /// The GPUs of the right kind that are not broken, whether they are taken or free.
    pub(crate) fn healthy_gpus<'a>(
        &'a self,
        node: &'a NodeEntry,
        constraints: &'a Constraints,
    ) -> impl Iterator<Item = &'a GpuId> {
        let is_healthy = move |gpu: &&GpuId| {
            self.withheld(node, gpu)
                .is_none_or(|withheld| !withheld.is_broken)
        };
        let suitable = move |machine: &'a Machine| {
            machine
                .gpus
                .iter()
                .filter(move |gpu| machine.suits(gpu, constraints))
        };
        node.record
            .machine
            .iter()
            .flat_map(suitable)
            .filter(is_healthy)
    }

    /// A node that has not connected yet gets the benefit of the doubt.
    pub(crate) fn has_healthy_gpus(
        &self,
        node: &NodeEntry,
        count: u32,
        constraints: &Constraints,
    ) -> bool {
        let count = count.max(constraints.names_a_gpu().into()) as usize;
        node.record.machine.is_none()
            || self.healthy_gpus(node, constraints).take(count).count() == count
    }

    pub(crate) fn free_gpus<'a>(
        &'a self,
        node: &'a NodeEntry,
        constraints: &'a Constraints,
    ) -> impl Iterator<Item = &'a GpuId> {
        let is_free = move |gpu: &&GpuId| {
            self.holder_of(node, gpu).is_none() && self.withheld(node, gpu).is_none()
        };
        self.healthy_gpus(node, constraints).filter(is_free)
    }

    /// The GPUs for a request that fits `free_capacity` on the node's machine. Other ranks already
    /// have the `chosen` ones.
    pub(crate) fn pick_gpus(
        &self,
        node: &NodeEntry,
        free_capacity: &FreeCapacity,
        request: Request,
        constraints: &Constraints,
        chosen: &[(MachineId, GpuId)],
    ) -> Option<Vec<GpuId>> {
        let joinable = free_capacity.joinable(request).filter(|gpu| {
            self.healthy_gpus(node, constraints)
                .any(|healthy| healthy == *gpu)
        });
        if let Some(fullest) = joinable.max_by_key(|gpu| free_capacity.shared[*gpu]) {
            return Some(vec![fullest.clone()]);
        }
        let count = request.need(free_capacity.capacity).gpus;
        let is_left = |gpu: &&GpuId| {
            !chosen
                .iter()
                .any(|(machine, other)| Some(machine) == node.machine_id() && other == *gpu)
        };
        let picked: Vec<_> = self
            .free_gpus(node, constraints)
            .filter(is_left)
            .take(count as usize)
            .cloned()
            .collect();
        (count <= free_capacity.free.gpus && picked.len() == count as usize).then_some(picked)
    }
}
