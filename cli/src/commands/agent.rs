//! `runyard agent`.

use std::path::{PathBuf, absolute};

use clap::Args;
use runyard_agent::Options;

use super::{DONE, Exit, daemon};

#[derive(Args)]
pub struct Arguments {
    /// The token that makes the folder a node. Needed the first time only
    #[arg(long, env = "RUNYARD_JOIN", hide_env_values = true, value_name = "TOKEN")]
    join: Option<String>,
    /// The node's folder. Started again with the same one, it is the same node
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    /// For packages, environments and data [default: DIR/cache]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// End everything that the node runs, remove its files but for the cache, and exit
    #[arg(long)]
    purge: bool,
}

pub async fn run(arguments: Arguments) -> Exit {
    daemon::start_logging();
    let folder = absolute(arguments.dir)?;
    let cache = absolute(arguments.cache_dir.unwrap_or(folder.join("cache")))?;
    let options = Options { folder, cache, join_token: arguments.join };
    if arguments.purge {
        runyard_agent::purge(options).await?;
        return DONE;
    }
    let stop = daemon::stop_signal()?;
    tokio::select! {
        ended = runyard_agent::run(options) => ended?,
        () = stop => tracing::info!("the agent is exiting; its runs go on"),
    }
    DONE
}
