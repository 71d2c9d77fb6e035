//! A loopback port for MLflow clients, relayed to the agent's socket. The port stays while the agent restarts.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::Path,
    sync::Arc,
    thread,
    time::Duration,
};

use crate::handoff::TRACKING_SOCKET;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Returns the port.
pub fn start(control: &Path) -> io::Result<u16> {
    let control = Arc::new(File::open(control)?);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    thread::spawn(move || {
        for client in listener.incoming() {
            let control = control.clone();
            if client.and_then(|client| thread::Builder::new().spawn(move || relay(client, &control))).is_err() {
                thread::sleep(RETRY_PAUSE);
            }
        }
    });
    Ok(port)
}

/// A socket's path may have only 107 bytes, so it is reached through the open folder.
pub fn socket_path(folder: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd())
}

fn relay(client: TcpStream, control: &File) -> io::Result<()> {
    client.set_nodelay(true)?;
    let socket = socket_path(control, TRACKING_SOCKET);
    let agent = loop {
        match UnixStream::connect(&socket) {
            Ok(agent) => break agent,
            Err(_) => thread::sleep(RETRY_PAUSE),
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = pump(&client, &agent);
            let _ = agent.shutdown(Shutdown::Write);
        });
        let _ = pump(&agent, &client);
        client.shutdown(Shutdown::Both)
    })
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
