//! The command's output, from a pipe to the log file.
//!
//! A plain redirect would not do: `echo x >/dev/stderr` opens the file afresh, and truncates it.

use std::{
    fs::File,
    io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write},
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use runyard_shim_protocol::mask::Mask;

const FULL_DISK_PAUSE: Duration = Duration::from_millis(500);
/// Only a full disk, or a pipe passed to an unrelated process, keeps the copy going once every descendant has ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

static DISK_IS_FULL: AtomicBool = AtomicBool::new(false);
static WRITE_ERROR: OnceLock<String> = OnceLock::new();

/// Why a log could not be written, if waiting would not have helped.
pub fn write_error() -> Option<&'static str> {
    WRITE_ERROR.get().map(String::as_str)
}

pub struct Copier {
    done: Receiver<()>,
}

impl Copier {
    pub fn start(log: &Path, mask: Mask) -> io::Result<(Self, PipeWriter)> {
        let file = File::options().append(true).open(log)?;
        let (reader, writer) = io::pipe()?;
        let (finished, done) = mpsc::channel();
        thread::spawn(move || {
            copy(reader, file, mask);
            drop(finished);
        });
        Ok((Self { done }, writer))
    }

    /// The last output waits for room on the disk for as long as it takes, unless the command is to stop.
    /// Returns whether some of it is lost.
    pub fn finish(self, mut is_stopped: impl FnMut() -> bool) -> bool {
        let mut since = Instant::now();
        while self.done.recv_timeout(FULL_DISK_PAUSE) == Err(RecvTimeoutError::Timeout)
            && since.elapsed() < DRAIN_TIMEOUT
        {
            if DISK_IS_FULL.load(Ordering::Relaxed) && !is_stopped() {
                since = Instant::now();
            }
        }
        DISK_IS_FULL.load(Ordering::Relaxed)
    }
}

fn copy(mut pipe: PipeReader, mut log: File, mut mask: Mask) {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let piece = match pipe.read(&mut buffer) {
            Ok(length @ 1..) => &buffer[..length],
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => break,
        };
        if mask.is_empty() {
            write_with_retries(&mut log, piece);
        } else {
            write_with_retries(&mut log, &mask.pass(piece, false));
        }
    }
    write_with_retries(&mut log, &mask.pass(&[], true));
}

/// On a full disk the command is held up, and no byte is dropped.
fn write_with_retries(file: &mut File, mut data: &[u8]) {
    while !data.is_empty() && WRITE_ERROR.get().is_none() {
        let written = file.write(data);
        DISK_IS_FULL.store(written.as_ref().is_err_and(is_disk_full), Ordering::Relaxed);
        match written {
            Ok(written @ 1..) => data = &data[written..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if !is_disk_full(&error) => {
                let _ = WRITE_ERROR.set(error.to_string());
            }
            Ok(0) | Err(_) => thread::sleep(FULL_DISK_PAUSE),
        }
    }
}

fn is_disk_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
}
