//! Which of a job's processes run on which of its nodes.

use crate::{Command, CommandJob, Distributed, Framework};

#[derive(Clone, Copy)]
pub struct Layout {
    pub nodes: u32,
    distribution: Distributed,
}

impl CommandJob {
    pub fn layout(&self) -> Layout {
        let nodes = self
            .resources
            .as_ref()
            .map_or(0, |resources| resources.instance_count);
        Layout::new(nodes, self.distributed())
    }

    /// The distribution that an agent is told, in which Spark is a framework.
    pub fn distributed(&self) -> Option<Distributed> {
        if self.spark.is_none() {
            return self.distribution;
        }
        Some(Distributed {
            framework: Framework::Spark.into(),
            ..Distributed::default()
        })
    }
}

impl Command {
    pub fn layout(&self) -> Layout {
        Layout::new(self.instance_count, self.distribution)
    }
}

impl Default for Layout {
    fn default() -> Self {
        Self::new(1, None)
    }
}

impl Layout {
    fn new(nodes: u32, distribution: Option<Distributed>) -> Self {
        Self {
            nodes: nodes.max(1),
            distribution: distribution.unwrap_or_default(),
        }
    }

    pub fn framework(self) -> Framework {
        self.distribution.framework()
    }

    pub fn is_spark(self) -> bool {
        self.framework() == Framework::Spark
    }

    pub fn is_distributed(self) -> bool {
        self.nodes > 1 || self.framework() != Framework::Unspecified
    }

    /// The processes that must succeed. They come first, and the rest are parameter servers, or Spark's workers.
    pub fn workers(self) -> u32 {
        match (self.framework(), self.distribution.worker_count) {
            (Framework::Spark, _) => 1,
            (Framework::Tensorflow, 0) => self.nodes,
            (Framework::Tensorflow, workers) => workers,
            _ => self
                .nodes
                .saturating_mul(self.distribution.process_count_per_instance.max(1)),
        }
    }

    pub fn processes(self) -> u32 {
        match self.framework() {
            Framework::Spark => self.nodes,
            Framework::Tensorflow => self
                .workers()
                .saturating_add(self.distribution.parameter_server_count),
            _ => self.workers(),
        }
    }

    /// A process's node, and its place among the processes there.
    pub fn place_of(self, process: u32) -> (u32, u32) {
        if matches!(self.framework(), Framework::Tensorflow | Framework::Spark) {
            return (process % self.nodes, process / self.nodes);
        }
        let per_node = self.workers() / self.nodes;
        (process / per_node, process % per_node)
    }

    pub fn processes_on(self, node: u32) -> impl Iterator<Item = u32> {
        (0..self.processes()).filter(move |process| self.place_of(*process).0 == node)
    }
}
