//! What the shim leaves in the control folder, under every runtime.

use std::io::Read;

use runyard_shim_protocol::protocol::{EXIT_FILE, Exit, PID_FILE};
use rustix::process::Pid;

use super::Ending;
use crate::{attempt_folder::Folder, files, watcher::Changes};

/// As the shim itself sees it, which in a container is not the node's.
pub(super) fn pid(folder: &Folder) -> Option<Pid> {
    let mut text = String::new();
    files::open_without_following(&folder.control().join(PID_FILE))
        .ok()?
        .take(32)
        .read_to_string(&mut text)
        .ok()?;
    let pid: i32 = text.strip_suffix('\n')?.parse().ok()?;
    if pid > 0 { Pid::from_raw(pid) } else { None }
}

pub(super) fn recorded_exit(folder: &Folder) -> Option<Exit> {
    Exit::decode(&folder.read_from_shim(EXIT_FILE)?)
}

/// Returns once the shim has recorded the command's exit, or has died.
pub(super) async fn wait(
    folder: &Folder,
    mut changes: Changes,
    is_alive: fn(&Folder) -> bool,
) -> Ending {
    while recorded_exit(folder).is_none() && is_alive(folder) {
        changes.next().await;
    }
    match recorded_exit(folder) {
        Some(exit) => Ending::Exited(exit),
        None => Ending::Killed {
            code: None,
            out_of_memory: false,
        },
    }
}
