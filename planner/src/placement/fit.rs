//! The one test of whether a run fits a node. Placement, scale-up and explanations all use it.

use std::collections::BTreeMap;

use runyard_text as text;
use serde::{Deserialize, Serialize};

use crate::GpuId;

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
        /// If above 0, `gpus` is 1, and other such runs on the node may have the rest of that GPU.
        gpu_thousandths: u32,
    },
    /// A job on an instance. It takes all the CPUs, and so waits for the one before it. It starts only beside the
    /// instance's own run, which takes none, and uses that run's GPUs.
    #[serde(rename = "Guest")]
    OnInstance,
    /// It fits on any node, however full.
    Nothing,
}

impl Capacity {
    /// The request for exactly this much.
    pub(crate) fn as_share(self) -> Request {
        Request::Share {
            cpu_millis: Some(self.cpu_millis),
            memory: self.memory,
            gpus: self.gpus,
            gpu_thousandths: 0,
        }
    }

    /// The largest part that it is of any of `whole`'s resources.
    pub(crate) fn part_of(self, whole: Self) -> f64 {
        let parts = [
            (self.cpu_millis, whole.cpu_millis),
            (self.memory, whole.memory),
            (self.gpus.into(), whole.gpus.into()),
        ];
        parts
            .into_iter()
            .map(|(part, whole)| part as f64 / whole.max(1) as f64)
            .fold(0.0, f64::max)
    }
}

impl Request {
    /// The request of an instance's own run.
    pub fn hosting(gpus: u32) -> Self {
        Self::Share {
            cpu_millis: Some(0),
            memory: 0,
            gpus,
            gpu_thousandths: 0,
        }
    }

    pub(crate) fn is_hosting(self) -> bool {
        matches!(
            self,
            Self::Share {
                cpu_millis: Some(0),
                ..
            }
        )
    }

    /// What it takes of a node of this capacity.
    pub(crate) fn need(self, node: Capacity) -> Capacity {
        match self {
            Self::WholeNode => node,
            Self::Nothing => Capacity::default(),
            Self::OnInstance => Capacity {
                cpu_millis: node.cpu_millis,
                ..Capacity::default()
            },
            Self::Share {
                cpu_millis,
                memory,
                gpus,
                ..
            } => Capacity {
                cpu_millis: cpu_millis.unwrap_or(node.cpu_millis.min(1000)),
                memory,
                gpus,
            },
        }
    }

    /// The request for what it takes of a node of this capacity, on any node.
    pub(crate) fn as_on(self, node: Capacity) -> Self {
        let Capacity {
            cpu_millis,
            memory,
            gpus,
        } = self.need(node);
        Self::Share {
            cpu_millis: Some(cpu_millis),
            memory,
            gpus,
            gpu_thousandths: self.fraction().unwrap_or(0),
        }
    }

    /// In thousandths of one GPU.
    pub fn fraction(self) -> Option<u32> {
        match self {
            Self::Share {
                gpu_thousandths: part @ 1..,
                ..
            } => Some(part),
            _ => None,
        }
    }

    /// How much of a node of this capacity it holds, from 0 to 1.
    pub(crate) fn part_of(self, node: Capacity) -> f64 {
        let of_gpus = self.gpu_thousandths(node) as f64 / 1000.0 / f64::from(node.gpus.max(1));
        match self {
            // An instance's user pays for its node once, whether it has jobs or not.
            Self::OnInstance => 0.0,
            _ if self.is_hosting() => 1.0,
            _ => {
                let without_gpus = Capacity {
                    gpus: 0,
                    ..self.need(node)
                };
                without_gpus.part_of(node).max(of_gpus)
            }
        }
    }

    pub(crate) fn gpu_thousandths(self, node: Capacity) -> u64 {
        self.fraction()
            .map_or(u64::from(self.need(node).gpus) * 1000, u64::from)
    }

    /// The resource limits of its processes.
    pub(crate) fn limits(self, node: Capacity) -> Capacity {
        match self {
            Self::WholeNode | Self::OnInstance | Self::Nothing => node,
            Self::Share {
                cpu_millis,
                memory,
                gpus,
                ..
            } => Capacity {
                cpu_millis: cpu_millis
                    .filter(|millis| *millis > 0)
                    .unwrap_or(node.cpu_millis),
                memory: if memory == 0 {
                    self.part_of_memory(node)
                } else {
                    memory
                },
                gpus,
            },
        }
    }

    /// A memory limit in proportion to its part of the CPUs or of the GPUs, so that it cannot starve its neighbours.
    fn part_of_memory(self, node: Capacity) -> u64 {
        const MIN_MEMORY: u64 = 512 << 20;
        // An instance's own run has no CPU, and the whole node.
        if self.is_hosting() {
            return node.memory;
        }
        let part =
            |own: u64, all: u64| u128::from(node.memory) * u128::from(own) / u128::from(all.max(1));
        let by_cpus = part(self.need(node).cpu_millis, node.cpu_millis);
        let by_gpus = part(self.gpu_thousandths(node), u64::from(node.gpus) * 1000);
        by_cpus
            .max(by_gpus)
            .max(MIN_MEMORY.into())
            .min(node.memory.into()) as u64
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
            Self::Gpus { wanted, free } => {
                (text::counted(wanted, "GPU"), text::counted(free, "GPU"))
            }
        }
    }
}

/// What is left of a node, real or imagined.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FreeCapacity {
    pub capacity: Capacity,
    pub free: Capacity,
    /// The thousandths that are taken of each GPU that holds fractions. None of these counts as free.
    pub shared: BTreeMap<GpuId, u32>,
}

impl FreeCapacity {
    pub fn empty(capacity: Capacity) -> Self {
        Self {
            capacity,
            free: capacity,
            shared: BTreeMap::new(),
        }
    }

    pub fn fit(&self, request: Request) -> Result<(), Shortfall> {
        let need = request.need(self.capacity);
        let free = self.free;
        if need.cpu_millis > free.cpu_millis {
            Err(Shortfall::CpuMillis {
                wanted: need.cpu_millis,
                free: free.cpu_millis,
            })
        } else if need.memory > free.memory {
            Err(Shortfall::Memory {
                wanted: need.memory,
                free: free.memory,
            })
        } else if need.gpus > free.gpus && self.joinable(request).next().is_none() {
            Err(Shortfall::Gpus {
                wanted: need.gpus,
                free: free.gpus,
            })
        } else {
            Ok(())
        }
    }

    /// The shared GPUs that have capacity for the request's fraction.
    pub fn joinable(&self, request: Request) -> impl Iterator<Item = &GpuId> {
        let has_capacity =
            move |taken: u32| request.fraction().is_some_and(|part| taken + part <= 1000);
        self.shared
            .iter()
            .filter(move |(_, taken)| has_capacity(**taken))
            .map(|(gpu, _)| gpu)
    }

    /// Books a request that has been given no particular GPUs.
    pub fn take(&mut self, request: Request) {
        if request.fraction().is_none() {
            self.book(request, &[]);
            return;
        }
        let joinable = self.joinable(request).next().cloned();
        let gpu = joinable.unwrap_or_else(|| self.shared.len().to_string().into());
        self.book(request, &[gpu]);
    }

    pub fn book(&mut self, request: Request, gpus: &[GpuId]) {
        let mut need = request.need(self.capacity);
        if let Some(part) = request.fraction()
            && let Some(gpu) = gpus.first()
        {
            let taken = self.shared.entry(gpu.clone()).or_default();
            need.gpus = (*taken == 0).into();
            *taken += part;
        }
        self.free.cpu_millis -= need.cpu_millis;
        self.free.memory -= need.memory;
        self.free.gpus -= need.gpus;
    }

    pub fn give_back(&mut self, request: Request, gpus: &[GpuId]) {
        let mut need = request.need(self.capacity);
        if let Some(part) = request.fraction()
            && let Some(gpu) = gpus.first()
        {
            let left = self.shared.remove(gpu).unwrap_or(part) - part;
            if left > 0 {
                self.shared.insert(gpu.clone(), left);
            }
            need.gpus = (left == 0).into();
        }
        self.free.cpu_millis += need.cpu_millis;
        self.free.memory += need.memory;
        self.free.gpus += need.gpus;
    }
}
