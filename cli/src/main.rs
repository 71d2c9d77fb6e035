//! The one binary: client commands, the scheduler and the agent.

mod az_alias;
mod commands;
mod connect;
mod error;
mod follow;
mod git;
mod home;
mod input;
mod interrupt;
mod load;
#[cfg(test)]
mod manual;
mod output;
mod project;
mod shell;
mod ssh;
mod terminal;

use std::{process::ExitCode, time::Duration};

use clap::Parser;

use crate::{commands::Command, connect::Context, output::Output};

/// Azure Machine Learning's compute layer, on your own machines.
#[derive(Parser)]
#[command(
    name = "runyard",
    version,
    infer_long_args = true,
    max_term_width = 120
)]
#[command(after_help = "To start: runyard init diabetes && runyard run diabetes")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Global options")]
    output: Output,
    /// The workspace [default: RUNYARD_WORKSPACE, or what `configure` has set, or default]
    #[arg(
        short,
        long = "workspace-name",
        alias = "workspace",
        global = true,
        value_name = "NAME"
    )]
    workspace: Option<String>,
    /// Accepted as in `az ml`, and ignored
    #[arg(short = 'g', long, global = true, hide = true)]
    resource_group: Option<String>,
    /// Accepted as in `az ml`, and ignored
    #[arg(long, global = true, hide = true)]
    subscription: Option<String>,
    /// Do not wait for a deployment or an instance to be ready
    #[arg(
        long,
        global = true,
        num_args = 0..=1,
        default_missing_value = "true",
        value_name = "BOOLEAN"
    )]
    no_wait: Option<String>,
    /// Accepted as in `az ml`, and ignored
    #[arg(
        long,
        aliases = ["debug", "verbose"],
        global = true,
        hide = true,
        action = clap::ArgAction::Count
    )]
    only_show_errors: u8,
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| error::report(&error))
}

fn run() -> anyhow::Result<ExitCode> {
    let Some(arguments) = az_alias::arguments()?.map(Arguments::parse_from) else {
        return Ok(ExitCode::SUCCESS);
    };
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(arguments.command.worker_threads())
        .enable_all()
        .build()?;
    let mut context = Context::new(arguments.workspace, arguments.output);
    context.waits = arguments
        .no_wait
        .is_none_or(|given| given.eq_ignore_ascii_case("false"));

    let result = runtime.block_on(arguments.command.run(&context));
    // Threads are joined, since glibc can crash in detaching one that is exiting. A thread that still hashes a file
    // must not hold up the exit, though.
    runtime.shutdown_timeout(Duration::from_millis(250));
    result
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_arguments_are_consistent() {
        <super::Arguments as clap::CommandFactory>::command().debug_assert();
    }
}
