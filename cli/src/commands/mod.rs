//! A module for each noun, holding its arguments beside its code.

#[cfg(target_os = "linux")]
mod agent;
mod app_proxy;
mod asset;
mod asset_flags;
mod audit;
mod compute;
mod configure;
#[cfg(target_os = "linux")]
mod daemon;
mod datastore;
#[cfg(target_os = "linux")]
mod doctor;
mod endpoint;
mod init;
mod job;
mod login;
mod reference;
mod run;
mod schedule;
mod secret;
mod server;
mod token;
mod top;
mod ui;
mod usage;
mod user;
mod validate;
mod webhook;
mod workspace;

use std::{path::PathBuf, process::ExitCode};

use clap::Subcommand;

pub use self::configure::default_workspace;
use crate::{az_alias, connect::Context, interrupt};

type Exit = anyhow::Result<ExitCode>;

const DONE: Exit = Ok(ExitCode::SUCCESS);

// Describing the options of every command would take a third of the time that a short one runs.
#[derive(Subcommand)]
#[command(defer = true)]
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
    /// Jobs that are submitted at set times
    #[command(subcommand)]
    Schedule(schedule::Command),
    /// Clusters, instances, attached machines and their nodes
    #[command(subcommand)]
    Compute(compute::Command),
    /// URLs at which models answer requests
    #[command(subcommand)]
    OnlineEndpoint(endpoint::online_endpoint::Command),
    /// The models behind an online endpoint
    #[command(subcommand)]
    OnlineDeployment(endpoint::deployment::Online),
    /// Names under which models and pipelines score files, in runs
    #[command(subcommand)]
    BatchEndpoint(endpoint::Batch),
    /// The models and pipelines behind a batch endpoint
    #[command(subcommand)]
    BatchDeployment(endpoint::deployment::Batch),
    /// Named, versioned environments
    #[command(subcommand)]
    Environment(asset::Command<asset_flags::Environment>),
    /// Named, versioned data sets
    #[command(subcommand)]
    Data(asset::WithFiles<asset_flags::Data>),
    /// Named, versioned models, which are also MLflow's registry
    #[command(subcommand)]
    Model(asset::WithFiles<asset_flags::Model>),
    /// Named, versioned components
    #[command(subcommand)]
    Component(asset::Command<asset_flags::Component>),
    /// Buckets and mounted folders that jobs read and write by name
    #[command(subcommand)]
    Datastore(datastore::Command),
    /// Separate sets of runs, assets and datastores
    #[command(subcommand)]
    Workspace(workspace::Command),
    /// Values that jobs and builds get, and nobody is shown
    #[command(subcommand)]
    Secret(secret::Command),
    /// Open the web page, signed in
    Ui(ui::Arguments),
    /// Watch nodes, GPUs and queues. In a pipe it prints them once
    Top(top::Arguments),
    /// Print node time, GPU time and cost, with idle time apart
    Usage(usage::Arguments),
    /// Use a team's scheduler from now on
    Login(login::Arguments),
    /// Go back to this machine's own scheduler
    Logout,
    /// Print who you are to the scheduler, with your roles
    Whoami,
    /// Users, service accounts and their roles
    #[command(subcommand)]
    User(user::Command),
    /// The tokens that users sign in with
    #[command(subcommand)]
    Token(token::Command),
    /// List who did what
    Audit(audit::Arguments),
    /// URLs that hear of ended runs, lost nodes and failed schedules
    #[command(subcommand)]
    Webhook(webhook::Command),
    /// Check this machine: Docker, GPUs, disk, clock, and the way to the scheduler
    #[cfg(target_os = "linux")]
    Doctor(doctor::Arguments),
    /// Set the workspace that commands use when they name none
    Configure(configure::Arguments),
    /// Print a script of completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a folder
    ManPages {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Put an `az` into a folder that passes `az ml …` to Runyard
    StandIn {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Run the scheduler in the foreground, or look after it: status, stop, backup and more
    Server(server::Arguments),
    /// Run a node's agent in the foreground, or install it as a service
    #[cfg(target_os = "linux")]
    Agent(agent::Arguments),
}

impl Command {
    fn is_daemon(&self) -> bool {
        match self {
            Self::Server(arguments) => arguments.command.is_none(),
            #[cfg(target_os = "linux")]
            Self::Agent(arguments) => arguments.is_daemon(),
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
            Self::Schedule(command) => schedule::run(context, command).await,
            Self::Compute(command) => compute::run(context, command).await,
            Self::OnlineEndpoint(command) => endpoint::online_endpoint::run(context, command).await,
            Self::OnlineDeployment(command) => {
                endpoint::deployment::run_online(context, command).await
            }
            Self::BatchEndpoint(command) => endpoint::run_batch(context, command).await,
            Self::BatchDeployment(command) => {
                endpoint::deployment::run_batch(context, command).await
            }
            Self::Environment(command) => asset::run(context, command).await,
            Self::Data(command) => asset::run_with_files(context, command).await,
            Self::Model(command) => asset::run_with_files(context, command).await,
            Self::Component(command) => asset::run(context, command).await,
            Self::Datastore(command) => datastore::run(context, command).await,
            Self::Workspace(command) => workspace::run(context, command).await,
            Self::Secret(command) => secret::run(context, command).await,
            Self::Ui(arguments) => ui::run(context, &arguments).await,
            Self::Top(arguments) => top::run(context, arguments).await,
            Self::Usage(arguments) => usage::run(context, arguments).await,
            Self::Login(arguments) => login::log_in(context, arguments).await,
            Self::Logout => login::log_out(),
            Self::Whoami => user::who_am_i(context).await,
            Self::User(command) => user::run(context, command).await,
            Self::Token(command) => token::run(context, command).await,
            Self::Audit(arguments) => audit::run(context, arguments).await,
            Self::Webhook(command) => webhook::run(context, command).await,
            #[cfg(target_os = "linux")]
            Self::Doctor(arguments) => doctor::run(context, arguments).await,
            Self::Configure(arguments) => configure::run(&arguments),
            Self::Completions { shell } => reference::completions(shell),
            Self::ManPages { folder } => reference::man_pages(&folder),
            Self::StandIn { folder } => az_alias::install(&folder).and(DONE),
            Self::Server(arguments) => server::run(context, arguments).await,
            #[cfg(target_os = "linux")]
            Self::Agent(arguments) => agent::run(arguments).await,
        }
    }
}
