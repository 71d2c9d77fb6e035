//! The agent's way in to a running command: to a port on its own network, or to a shell beside it.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpStream},
    os::unix::{
        fs::{MetadataExt, PermissionsExt, chown},
        net::{UnixListener, UnixStream},
    },
    path::Path,
    sync::mpsc::{self, Receiver, Sender},
    thread,
};

use runyard_shim_protocol::protocol::CONTROL_SOCKET;
use rustix::process::Signal;

use crate::{
    signals,
    sockets::{pump, serve, socket_path},
};

/// Returns the connections that ask for a shell. Each comes with a SIGCHLD to wake the shim.
pub fn open(control: &Path) -> io::Result<Receiver<UnixStream>> {
    let folder = File::open(control)?;
    let path = socket_path(&folder, CONTROL_SOCKET);
    let owner = folder.metadata()?;
    let listener = UnixListener::bind(&path)?;
    // For the agent alone, which may not be root.
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    chown(&path, Some(owner.uid()), None)?;

    let (shell_requests, receiver) = mpsc::channel();
    serve(
        move || listener.accept(),
        move |caller| handle(caller, &shell_requests),
    );
    Ok(receiver)
}

fn handle(mut caller: UnixStream, shell_requests: &Sender<UnixStream>) -> io::Result<()> {
    let mut port = [0; 2];
    caller.read_exact(&mut port)?;
    let port = u16::from_be_bytes(port);
    if port != 0 {
        return forward_to_port(caller, port);
    }

    caller.write_all(&[0])?;
    let _ = shell_requests.send(caller);
    signals::send_to_self(Signal::CHILD);
    Ok(())
}

fn forward_to_port(mut caller: UnixStream, port: u16) -> io::Result<()> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port));
    let status = u8::from(server.is_err());
    caller.write_all(&[status])?;
    let server = server?;
    server.set_nodelay(true)?;

    thread::scope(|scope| {
        scope.spawn(|| {
            let _ = pump(&caller, &server);
            let _ = server.shutdown(Shutdown::Write);
        });
        let _ = pump(&server, &caller);
        caller.shutdown(Shutdown::Both)
    })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    /// The one byte with which the shim answers `request`, and whether it was taken for a request for a shell.
    fn answer_to(request: [u8; 2]) -> (u8, bool) {
        let (mut agent, caller) = UnixStream::pair().unwrap();
        let (sender, shell_requests) = mpsc::channel();
        agent.write_all(&request).unwrap();
        thread::spawn(move || handle(caller, &sender));

        let mut answer = [0xff];
        agent.read_exact(&mut answer).unwrap();
        drop(agent);
        (answer[0], shell_requests.recv().is_ok())
    }

    #[test]
    fn the_handshake_is_that_of_release_0_1_0() {
        assert_eq!(answer_to([0, 0]), (0, true));

        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = server.local_addr().unwrap().port();
        let accepting = thread::spawn(move || server.accept().is_ok());
        assert_eq!(answer_to(port.to_be_bytes()), (0, false));
        assert!(accepting.join().unwrap());
    }
}
