//! A loopback port for MLflow clients, relayed to the agent's socket. The port stays while the agent restarts.

use std::{
    fs::File,
    io,
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    os::unix::net::UnixStream,
    path::Path,
    thread,
};

use runyard_shim_protocol::protocol::TRACKING_SOCKET;

use crate::sockets::{RETRY_PAUSE, pump, serve, socket_path};

/// Returns the port.
pub fn start(control: &Path) -> io::Result<u16> {
    let control = File::open(control)?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    serve(
        move || listener.accept(),
        move |client| relay(client, &control),
    );
    Ok(port)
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
