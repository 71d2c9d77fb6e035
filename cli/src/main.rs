//! The one binary: client commands, the scheduler and the agent.

mod commands;
mod connect;
mod documents;
mod error;
mod follow;
mod home;
mod interrupt;
mod output;
mod project;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use crate::{commands::Command, connect::Context, output::Output};

/// Azure Machine Learning's compute layer, on your own machines.
#[derive(Parser)]
#[command(name = "runyard", version, infer_long_args = true, max_term_width = 120)]
#[command(after_help = "To start: runyard init diabetes && runyard run diabetes")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Global options")]
    output: Output,
    /// The workspace [default: default]
    #[arg(short, long = "workspace-name", alias = "workspace", global = true, value_name = "NAME")]
    workspace: Option<String>,
    /// Accepted as in `az ml`, and ignored
    #[arg(short = 'g', long, global = true, hide = true)]
    resource_group: Option<String>,
    /// Accepted as in `az ml`, and ignored
    #[arg(long, global = true, hide = true)]
    subscription: Option<String>,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let run = || {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(arguments.command.worker_threads()).enable_all();
        let runtime = runtime.build()?;
        let context = Context::new(arguments.workspace.unwrap_or_default(), arguments.output);
        let result = runtime.block_on(arguments.command.run(&context));
        // A file that is still being hashed must not hold up the exit.
        runtime.shutdown_background();
        result
    };
    run().unwrap_or_else(|error| error::report(&error))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_arguments_are_consistent() {
        <super::Arguments as clap::CommandFactory>::command().debug_assert();
    }
}
