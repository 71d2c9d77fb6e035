//! `runyard server backup`, `restore` and `migrate`. They work on this machine's home, not through a scheduler.

use std::path::{PathBuf, absolute};

use clap::Subcommand;
use runyard_scheduler::backup;
use runyard_text as text;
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
    let config = home.config()?;
    let progress = terminal::transfer("copying blobs".into());
    let claim = async |command: &str, hint| {
        let claim = Claim::take(&home, hint).await?;
        claim.announce(ServerInfo {
            busy: Some(command.into()),
            ..ServerInfo::default()
        })?;
        anyhow::Ok(claim)
    };
    match command {
        Command::Backup { folder } => {
            let copied =
                backup::back_up(home.path(), &config, &absolute(folder)?, progress).await?;
            report(context, "Backed up", &copied)
        }
        Command::Restore {
            folder,
            reuse_blobs,
        } => {
            runyard_scheduler::check_home(home.path(), &config).await?;
            let hint = "a restore needs an empty home: set another RUNYARD_HOME";
            let claim = claim("runyard server restore", hint).await?;
            let folder = absolute(folder)?;
            let copied =
                backup::restore(home.path(), &config, &folder, reuse_blobs, progress).await?;
            drop(claim);
            report(context, "Restored", &copied)
        }
        Command::Migrate { store, blobs } => {
            let hint = "end it with `runyard server stop --keep-nodes`; runs go on meanwhile";
            let claim = claim("runyard server migrate", hint).await?;
            let copied = backup::migrate(
                home.path(),
                &config,
                store.as_deref(),
                blobs.as_deref(),
                progress,
            )
            .await?;
            drop(claim);
            report(context, "Migrated", &copied)
        }
    }
}

fn report(context: &Context, verb: &str, copied: &backup::Copied) -> Exit {
    let runs = text::counted(copied.runs, "run");
    let blobs = text::counted(copied.blobs, "blob");
    terminal::step(
        verb,
        format!("{runs}, copying {blobs} ({})", text::bytes(copied.bytes)),
    );
    for note in &copied.notes {
        terminal::say(note);
    }
    let shown = json!({
        "runs": copied.runs,
        "blobs": copied.blobs,
        "bytes": copied.bytes,
        "lost_blobs": copied.lost,
    });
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
