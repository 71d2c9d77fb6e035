//! The log file of a process that is started in the background.

use std::{fs, io, path::Path};

const ROTATE_AT_BYTES: u64 = 64 << 20;

/// For appending and reading. A long one is first moved to `NAME.1`, in place of the one before.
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
