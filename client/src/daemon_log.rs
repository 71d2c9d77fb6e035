//! The log file of a process that is started in the background.

use std::{fs, io, path::Path};

const ROTATE_AT_BYTES: u64 = 64 << 20;

/// Opens the log for appending and reading. A long log is first rotated to `NAME.1`, replacing any file of that name.
pub fn open_daemon_log(path: &Path) -> io::Result<fs::File> {
    if fs::metadata(path).is_ok_and(|log| log.len() > ROTATE_AT_BYTES) {
        let _ = fs::rename(path, path.with_added_extension("1"));
    }
    fs::File::options()
        .create(true)
        .read(true)
        .append(true)
        .open(path)
}
