//! Which of a machine's GPUs a run can have.

use std::collections::BTreeMap;

use runyard_proto::{WithheldGpu, text};
use serde::{Deserialize, Serialize};

use crate::{
    Constraints, GpuId, Machine, MachineId, NodeName, Planner, Request, fit::FreeCapacity,
    node::NodeEntry,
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
        let words = |name: &'_ str| {
            name.split(|c: char| !c.is_alphanumeric())
                .map(str::to_lowercase)
                .collect()
        };
        let (wanted, found): (Vec<_>, Vec<_>) = (words(&self.gpu_model), words(&kind.model));
        wanted
            .iter()
            .all(|word| word.is_empty() || found.contains(word))
            && kind.memory >= self.gpu_memory / 10 * 9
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
    pub(crate) fn suits(&self, gpu: &GpuId, needs: &Constraints) -> bool {
        !needs.names_a_gpu()
            || self
                .gpu_kinds
                .get(gpu)
                .is_some_and(|kind| needs.accepts(kind))
    }

    /// Whether it has that many GPUs of the right kind, in whatever state.
    pub(crate) fn has_gpus(&self, count: u32, needs: &Constraints) -> bool {
        self.gpus
            .iter()
            .filter(|gpu| self.suits(gpu, needs))
            .count()
            >= count.max(needs.names_a_gpu().into()) as usize
    }

    /// As in "2 × Tesla T4 with 15 GiB".
    pub(crate) fn describe_gpus(&self) -> String {
        let mut counts = BTreeMap::<_, u32>::new();
        self.gpu_kinds
            .values()
            .for_each(|kind| *counts.entry((&kind.model, kind.memory)).or_default() += 1);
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
        // To an agent, the runs of other nodes on its machine are strangers too.
        let is_true = |it: &&WithheldGpu| it.is_broken || self.holder_of(node, gpu).is_none();
        agent
            .vanished
            .get(gpu)
            .or(agent.withheld.get(gpu).filter(is_true))
    }

    pub(crate) fn holder_of(&self, node: &NodeEntry, gpu: &GpuId) -> Option<&NodeName> {
        self.taken_gpus
            .get(&(node.machine_id()?.clone(), gpu.clone()))
    }

    /// Those of the right kind that work, whoever has them.
    pub(crate) fn sound_gpus<'a>(
        &'a self,
        node: &'a NodeEntry,
        needs: &'a Constraints,
    ) -> impl Iterator<Item = &'a GpuId> {
        let is_sound = move |gpu: &&GpuId| self.withheld(node, gpu).is_none_or(|it| !it.is_broken);
        let suitable = move |machine: &'a Machine| {
            machine
                .gpus
                .iter()
                .filter(move |gpu| machine.suits(gpu, needs))
        };
        node.record
            .machine
            .iter()
            .flat_map(suitable)
            .filter(is_sound)
    }

    /// A node that has not connected yet gets the benefit of the doubt.
    pub(crate) fn has_sound_gpus(&self, node: &NodeEntry, count: u32, needs: &Constraints) -> bool {
        let count = count.max(needs.names_a_gpu().into()) as usize;
        node.record.machine.is_none() || self.sound_gpus(node, needs).take(count).count() == count
    }

    pub(crate) fn free_gpus<'a>(
        &'a self,
        node: &'a NodeEntry,
        needs: &'a Constraints,
    ) -> impl Iterator<Item = &'a GpuId> {
        let is_free = move |gpu: &&GpuId| {
            self.holder_of(node, gpu).is_none() && self.withheld(node, gpu).is_none()
        };
        self.sound_gpus(node, needs).filter(is_free)
    }

    /// The GPUs for a request that fits `room`, which is on the node's machine. Other ranks have `chosen` some.
    pub(crate) fn pick_gpus(
        &self,
        node: &NodeEntry,
        room: &FreeCapacity,
        (request, needs): (Request, &Constraints),
        chosen: &[(MachineId, GpuId)],
    ) -> Option<Vec<GpuId>> {
        let joinable = room
            .joinable(request)
            .filter(|gpu| self.sound_gpus(node, needs).any(|sound| sound == *gpu));
        if let Some(fullest) = joinable.max_by_key(|gpu| room.shared[*gpu]) {
            return Some(vec![fullest.clone()]);
        }
        let count = request.need(room.capacity).gpus;
        let is_left = |gpu: &&GpuId| {
            !chosen
                .iter()
                .any(|(on, other)| Some(on) == node.machine_id() && other == *gpu)
        };
        let picked: Vec<_> = self
            .free_gpus(node, needs)
            .filter(is_left)
            .take(count as usize)
            .cloned()
            .collect();
        (count <= room.free.gpus && picked.len() == count as usize).then_some(picked)
    }
}
