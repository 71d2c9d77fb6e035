//! A module for each noun, holding its arguments beside its code.

#[cfg(target_os = "linux")]
mod agent;
mod asset;
mod compute;
#[cfg(target_os = "linux")]
mod daemon;
mod download;
mod init;
mod job;
mod results;
mod run;
#[cfg(target_os = "linux")]
mod serve;
mod server;
mod validate;

use std::process::ExitCode;

use clap::Subcommand;

use crate::{connect::Context, interrupt};

type Exit = anyhow::Result<ExitCode>;

const DONE: Exit = Ok(ExitCode::SUCCESS);

#[derive(Subcommand)]
pub enum Command {
    /// Write the diabetes example into a folder
    Init(init::Arguments),
    /// Set up what the files describe, run their jobs, and show the results
    Run(run::Arguments),
    /// Check a file, with no scheduler
    Validate(validate::Arguments),
    /// Submit, follow and read runs
    #[command(subcommand)]
    Job(job::Command),
    /// Clusters and their nodes
    #[command(subcommand)]
    Compute(compute::Command),
    /// Named, versioned environments
    #[command(subcommand)]
    Environment(asset::Command<asset::EnvironmentFlags>),
    /// Named, versioned data sets
    #[command(subcommand)]
    Data(asset::Command<asset::DataFlags>),
    /// Run the scheduler in the foreground, or ask about the one that runs
    Server(server::Arguments),
    /// Run a node's agent in the foreground
    #[cfg(target_os = "linux")]
    Agent(agent::Arguments),
}

impl Command {
    fn is_daemon(&self) -> bool {
        match self {
            Self::Server(arguments) => arguments.command.is_none(),
            #[cfg(target_os = "linux")]
            Self::Agent(_) => true,
            _ => false,
        }
    }

    /// The machine's cores are for training.
    pub fn worker_threads(&self) -> usize {
        if self.is_daemon() {
            std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4))
        } else {
            1
        }
    }

    pub async fn run(self, context: &Context) -> Exit {
        if !self.is_daemon() {
            interrupt::exit_on_ctrl_c()?;
        }
        match self {
            Self::Init(arguments) => init::run(&arguments),
            Self::Run(arguments) => run::run(context, arguments).await,
            Self::Validate(arguments) => validate::run(context, &arguments),
            Self::Job(command) => job::run(context, command).await,
            Self::Compute(command) => compute::run(context, command).await,
            Self::Environment(command) => asset::run(context, command).await,
            Self::Data(command) => asset::run(context, command).await,
            Self::Server(arguments) => server::run(context, arguments).await,
            #[cfg(target_os = "linux")]
            Self::Agent(arguments) => agent::run(arguments).await,
        }
    }
}
