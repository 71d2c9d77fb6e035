//! Ctrl-C ends the command, never a run.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
};

use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};

use crate::terminal;

const INTERRUPTED: i32 = 130;

static UNFINISHED_DOWNLOAD: OnceLock<PathBuf> = OnceLock::new();
static FOLLOWED: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The handler is a task of its own, so that it works while the command is blocked on a full pipe.
pub fn exit_on_ctrl_c() -> std::io::Result<()> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    tokio::spawn(async move {
        interrupts.recv().await;
        // Standard error may be that full pipe.
        let cleanup = tokio::task::spawn_blocking(clean_up_and_report);
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), cleanup).await;
        std::process::exit(INTERRUPTED);
    });
    Ok(())
}

/// From now on, Ctrl-C says how to return to this run.
pub fn note_run(name: &str) {
    let mut followed = FOLLOWED.lock();
    if !followed.iter().any(|other| other == name) {
        followed.push(name.into());
    }
}

/// From now on, Ctrl-C removes this folder of partial files.
pub fn note_download(staging: &Path) {
    let _ = UNFINISHED_DOWNLOAD.set(staging.into());
}

fn clean_up_and_report() {
    terminal::say("");
    if let Some(staging) = UNFINISHED_DOWNLOAD.get() {
        // The download goes on meanwhile, and may add a file.
        for _ in 0..10 {
            if std::fs::remove_dir_all(staging).is_ok() {
                break;
            }
        }
        terminal::say("The download is incomplete.");
    }
    for name in FOLLOWED.lock().iter() {
        terminal::say(format!(
            "{name} goes on.\n  Return to it:  runyard job stream -n {name}\n  Cancel it:     runyard job cancel -n {name}"
        ));
    }
}
