//! What the shim's listeners share.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::fd::AsRawFd,
    thread,
    time::Duration,
};

pub const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Serves in the background, with a thread for each connection. A lack of files or threads may pass, so it never gives up.
pub fn serve<Stream: Send, Peer, Outcome>(
    accept: impl Fn() -> io::Result<(Stream, Peer)> + Send + 'static,
    handle: impl Fn(Stream) -> Outcome + Send + Sync + 'static,
) {
    thread::spawn(move || {
        let handle = &handle;
        thread::scope(|scope| {
            loop {
                let spawned = accept().and_then(|(stream, _)| {
                    thread::Builder::new().spawn_scoped(scope, move || {
                        handle(stream);
                    })
                });
                if spawned.is_err() {
                    thread::sleep(RETRY_PAUSE);
                }
            }
        })
    });
}

/// A socket's path may have only 107 bytes, so it is reached through the open folder.
pub fn socket_path(folder: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd())
}

pub fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length])?,
        }
    }
}
