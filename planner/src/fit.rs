//! The one test of whether a run fits a node. Placement, scale-up and explanations all use it.

use runyard_proto::text;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capacity {
    pub cpu_millis: u64,
    pub memory: u64,
    pub gpus: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Request {
    WholeNode,
    /// With no `cpu_millis` it is counted as one CPU, but not held to that.
    Share {
        cpu_millis: Option<u64>,
        memory: u64,
        gpus: u32,
    },
}

impl Request {
    /// What it takes of a node of this capacity.
    pub(crate) fn need(self, node: Capacity) -> Capacity {
        match self {
            Self::WholeNode => node,
            Self::Share { cpu_millis, memory, gpus } => {
                Capacity { cpu_millis: cpu_millis.unwrap_or(node.cpu_millis.min(1000)), memory, gpus }
            }
        }
    }

    /// What its processes are held to.
    pub(crate) fn limits(self, node: Capacity) -> Capacity {
        match self {
            Self::WholeNode => node,
            Self::Share { cpu_millis, memory, gpus } => Capacity {
                cpu_millis: cpu_millis.unwrap_or(node.cpu_millis),
                memory: if memory == 0 { node.memory } else { memory },
                gpus,
            },
        }
    }
}

/// The first resource of which there is too little.
#[derive(Debug, PartialEq)]
pub(crate) enum Shortfall {
    CpuMillis { wanted: u64, free: u64 },
    Memory { wanted: u64, free: u64 },
    Gpus { wanted: u32, free: u32 },
}

impl Shortfall {
    /// What is wanted and what is free, in words.
    pub fn describe(&self) -> (String, String) {
        let cpus = |millis: u64| text::counted(millis as f64 / 1000.0, "CPU");
        let memory = |bytes: u64| format!("{} of memory", text::bytes(bytes));
        match *self {
            Self::CpuMillis { wanted, free } => (cpus(wanted), cpus(free)),
            Self::Memory { wanted, free } => (memory(wanted), memory(free)),
            Self::Gpus { wanted, free } => (text::counted(wanted, "GPU"), text::counted(free, "GPU")),
        }
    }
}

/// What is left of a node, real or imagined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Room {
    pub capacity: Capacity,
    pub free: Capacity,
}

impl Room {
    pub fn empty(capacity: Capacity) -> Self {
        Self { capacity, free: capacity }
    }

    pub fn fit(&self, request: Request) -> Result<(), Shortfall> {
        let (need, free) = (request.need(self.capacity), self.free);
        if need.cpu_millis > free.cpu_millis {
            Err(Shortfall::CpuMillis { wanted: need.cpu_millis, free: free.cpu_millis })
        } else if need.memory > free.memory {
            Err(Shortfall::Memory { wanted: need.memory, free: free.memory })
        } else if need.gpus > free.gpus {
            Err(Shortfall::Gpus { wanted: need.gpus, free: free.gpus })
        } else {
            Ok(())
        }
    }

    pub fn take(&mut self, request: Request) {
        let need = request.need(self.capacity);
        self.free.cpu_millis -= need.cpu_millis;
        self.free.memory -= need.memory;
        self.free.gpus -= need.gpus;
    }

    pub fn give_back(&mut self, request: Request) {
        let need = request.need(self.capacity);
        self.free.cpu_millis += need.cpu_millis;
        self.free.memory += need.memory;
        self.free.gpus += need.gpus;
    }
}
