//! The command's output, from a pipe to the log file.
//!
//! A plain redirect would not do: `echo x >/dev/stderr` opens the file afresh, and truncates it.

use std::{
    fs::File,
    io::{self, PipeWriter, Read, Write},
    path::Path,
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

const FULL_DISK_PAUSE: Duration = Duration::from_millis(500);
/// Only a full disk, or a pipe passed to a stranger, keeps the copy going once every descendant has ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Copier {
    done: Receiver<()>,
}

impl Copier {
    pub fn start(log: &Path) -> io::Result<(Self, PipeWriter)> {
        let mut file = File::options().append(true).open(log)?;
        let (mut reader, writer) = io::pipe()?;
        let (finished, done) = mpsc::channel();
        thread::spawn(move || {
            let _finished = finished;
            let mut buffer = vec![0; 64 << 10];
            loop {
                match reader.read(&mut buffer) {
                    Ok(length @ 1..) => write_patiently(&mut file, &buffer[..length]),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Ok(0) | Err(_) => return,
                }
            }
        });
        Ok((Self { done }, writer))
    }

    pub fn finish(self) {
        let _ = self.done.recv_timeout(DRAIN_TIMEOUT);
    }
}

/// On a full disk the command is held up, and no byte is dropped.
fn write_patiently(file: &mut File, mut data: &[u8]) {
    while !data.is_empty() {
        match file.write(data) {
            Ok(written @ 1..) => data = &data[written..],
            Ok(0) | Err(_) => thread::sleep(FULL_DISK_PAUSE),
        }
    }
}
