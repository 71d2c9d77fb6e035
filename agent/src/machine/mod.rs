//! What the machine has, and how much of it is in use.

mod cgroup;
mod gpus;

use std::{
    fs,
    path::Path,
    sync::{Mutex, PoisonError},
};

use anyhow::Context;
use runyard_proto::{Capacity, GpuUsage, Machine, MachineUsage, blob};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use self::gpus::Gpus;

pub(crate) struct Monitor {
    system: Mutex<System>,
    gpus: Gpus,
    limits: cgroup::Limits,
    /// The whole host's, whatever the agent is confined to.
    pub host_cpus: f64,
    pub host_memory: u64,
}

fn what_to_refresh() -> RefreshKind {
    RefreshKind::nothing()
        .with_cpu(CpuRefreshKind::nothing().with_usage())
        .with_memory(MemoryRefreshKind::nothing().with_ram())
}

/// The free and the total bytes of the volume that holds `folder`.
pub(crate) fn disk_space(folder: &Path) -> (u64, u64) {
    rustix::fs::statvfs(folder).map_or((0, 0), |disk| (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize))
}

impl Monitor {
    pub fn discover() -> anyhow::Result<Self> {
        let system =
            System::new_with_specifics(what_to_refresh()).context("cannot read the machine's CPUs and memory")?;
        Ok(Self {
            host_cpus: system.cpus().len() as f64,
            host_memory: system.total_memory(),
            system: system.into(),
            gpus: Gpus::discover(),
            limits: cgroup::Limits::read(Path::new("/")),
        })
    }

    pub fn capacity(&self) -> Capacity {
        let allowed = rustix::thread::sched_getaffinity(None).map_or(self.host_cpus, |cpus| cpus.count().into());
        Capacity {
            cpus: self.limits.cpus.unwrap_or(f64::MAX).min(allowed).min(self.host_cpus),
            memory: self.limits.memory.unwrap_or(u64::MAX).min(self.host_memory),
            gpus: self.gpus.found.len() as u32,
        }
    }

    pub fn describe(&self, folder: &Path) -> Machine {
        let capacity = self.capacity();
        Machine {
            id: machine_id(),
            cpus: capacity.cpus,
            memory: capacity.memory,
            disk: disk_space(folder).1,
            gpus: self.gpus.found.clone(),
            runtime: String::new(),
            warnings: self.gpus.warnings.clone(),
        }
    }

    /// CPU use is the mean since the last call.
    pub fn usage(&self, folder: &Path) -> MachineUsage {
        let mut system = self.system.lock().unwrap_or_else(PoisonError::into_inner);
        system.refresh_specifics(what_to_refresh());
        MachineUsage {
            cpus: f64::from(system.global_cpu_usage()) / 100.0 * self.host_cpus,
            memory: system.used_memory(),
            disk_free: disk_space(folder).0,
            gpus: self.gpus.found.iter().filter_map(|gpu| self.gpu_usage(&gpu.uuid)).collect(),
        }
    }

    pub fn has_gpus(&self) -> bool {
        !self.gpus.found.is_empty()
    }

    pub fn gpu_usage(&self, uuid: &str) -> Option<GpuUsage> {
        self.gpus.usage(uuid)
    }
}

/// Machines cloned from one image share a machine-id, but not a host name. The id itself is not to be shown.
fn machine_id() -> String {
    let id = fs::read_to_string("/etc/machine-id").unwrap_or_default();
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    blob::hash(format!("runyard {id} {host}").as_bytes())[..16].into()
}
