//! `runyard server backup`, `restore` and `migrate`. They work on this machine's home, not through a scheduler.

use std::path::{PathBuf, absolute};

use clap::Subcommand;
use runyard_proto::text;
use runyard_scheduler::backup;
use serde_json::json;

use crate::{
    commands::{DONE, Exit, server::claim::Claim},
    connect::{self, Context},
    error::refused,
    home::{Home, ServerInfo},
    terminal,
};

#[derive(Subcommand)]
pub enum Command {
    /// Copy the store and the blobs into a folder, while the scheduler runs or not
    Backup {
        /// Empty, or an earlier backup, to which only what is new is copied
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Fill an empty home, or the empty store and bucket that its config.toml names, from a backup
    Restore {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// Take over the bucket of the original, which must never run again
        #[arg(long)]
        reuse_blobs: bool,
    },
    /// Move the store to PostgreSQL, the blobs to a bucket, or both. Running jobs go on meanwhile
    Migrate {
        /// postgres://… [default: `store` in config.toml]
        #[arg(long, value_name = "URL")]
        store: Option<String>,
        /// s3://…, az://…, gs://… or file://… [default: `blobs` in config.toml]
        #[arg(long, value_name = "URL")]
        blobs: Option<String>,
    },
}

pub async fn run(context: &Context, command: Command) -> Exit {
    if connect::configured_server().is_some() {
        return Err(refused(
            "this works on a home, and RUNYARD_SERVER or a login names another scheduler",
            "run it on the scheduler's machine, without RUNYARD_SERVER and after `runyard logout`",
        ));
    }
    let home = Home::locate()?;
    let (config, progress) = (home.config()?, terminal::transfer("copying blobs".into()));
    let claim = async |command: &str, hint| {
        let claim = Claim::take(&home, hint).await?;
        claim.announce(ServerInfo {
            busy: Some(command.into()),
            ..ServerInfo::default()
        })?;
        anyhow::Ok(claim)
    };
    let (word, copied) = match command {
        Command::Backup { folder } => (
            "Backed up",
            backup::back_up(home.path(), &config, &absolute(folder)?, progress).await?,
        ),
        Command::Restore {
            folder,
            reuse_blobs,
        } => {
            runyard_scheduler::check_home(home.path(), &config).await?;
            let _claim = claim(
                "runyard server restore",
                "a restore needs an empty home: set another RUNYARD_HOME",
            )
            .await?;
            (
                "Restored",
                backup::restore(
                    home.path(),
                    &config,
                    &absolute(folder)?,
                    reuse_blobs,
                    progress,
                )
                .await?,
            )
        }
        Command::Migrate { store, blobs } => {
            let _claim = claim(
                "runyard server migrate",
                "end it with `runyard server stop --keep-nodes`; runs go on meanwhile",
            )
            .await?;
            (
                "Migrated",
                backup::migrate(
                    home.path(),
                    &config,
                    store.as_deref(),
                    blobs.as_deref(),
                    progress,
                )
                .await?,
            )
        }
    };
    let (runs, blobs) = (
        text::counted(copied.runs, "run"),
        text::counted(copied.blobs, "blob"),
    );
    terminal::step(
        word,
        format!("{runs}, copying {blobs} ({})", text::bytes(copied.bytes)),
    );
    copied.notes.iter().for_each(terminal::say);
    let shown = json!({"runs": copied.runs, "blobs": copied.blobs, "bytes": copied.bytes, "lost_blobs": copied.lost});
    context.output.print(shown, |_| String::new())?;
    if copied.lost.is_empty() {
        return DONE;
    }
    let message = format!(
        "the source lacks {}, or holds them damaged: {}",
        text::counted(copied.lost.len(), "blob"),
        text::some_of(&copied.lost)
    );
    Err(refused(
        message,
        "everything else was copied; check the source's disk or bucket",
    ))
}
