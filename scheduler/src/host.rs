//! The machine that this scheduler process runs on.

use std::{io, net::SocketAddr, path::PathBuf};

use runyard_proto::Capacity;

use crate::config::{
    Config,
    providers::{LOCAL, POOL},
};

pub(crate) struct Host {
    pub home: PathBuf,
    /// The executable's path as found at the start. After an upgrade, the new version is at that path.
    pub program: PathBuf,
    /// Started by a command, for one person.
    pub personal: bool,
    pub machine: Capacity,
    pub listening: SocketAddr,
    /// Whether the `local` provider may be used.
    pub runs_jobs_here: bool,
    /// The cache of the nodes on this machine.
    pub cache_folder: PathBuf,
    /// The provider of a compute that names none.
    pub default_provider: String,
}

impl Host {
    pub fn new(
        home: PathBuf,
        config: &Config,
        personal: bool,
        machine: Capacity,
        listening: SocketAddr,
    ) -> io::Result<Self> {
        // A scheduler that other machines reach is a team's.
        let is_private = listening.ip().is_loopback() && config.addresses.is_empty();
        let runs_jobs_here = config.run_jobs_here.unwrap_or(is_private);
        let default_provider = match &config.default_provider {
            Some(name) => name,
            None if runs_jobs_here => LOCAL,
            None => POOL,
        };
        Ok(Self {
            program: std::env::current_exe()?,
            cache_folder: home.join(&config.cache_dir),
            default_provider: default_provider.into(),
            home,
            personal,
            machine,
            listening,
            runs_jobs_here,
        })
    }

    /// What a node of this size is expected to have. On this machine, a size is an upper limit.
    pub fn node_capacity(&self, provider: &str, size: Capacity) -> Capacity {
        if provider != LOCAL {
            return size;
        }
        Capacity {
            cpus: size.cpus.min(self.machine.cpus),
            memory: size.memory.min(self.machine.memory),
            gpus: size.gpus.min(self.machine.gpus),
        }
    }
}
