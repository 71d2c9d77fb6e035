//! A Unix socket that passes everything on to another, and records what was sent to it.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::{Arc, Mutex},
    thread,
};

pub struct SocketTap(Arc<Mutex<Vec<u8>>>);

impl SocketTap {
    pub fn between(own: &Path, target: String) -> Self {
        Self::hiding(own, target, None)
    }

    /// `route` is misspelt on its way, so that the target does not know it.
    pub fn hiding(own: &Path, target: String, route: Option<&'static str>) -> Self {
        let listener = UnixListener::bind(own).unwrap();
        let recorded = Arc::<Mutex<Vec<u8>>>::default();
        let tap = Self(recorded.clone());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let far = UnixStream::connect(&target).unwrap();
                let from_client = near.try_clone().unwrap();
                let to_target = far.try_clone().unwrap();
                let recorded = recorded.clone();
                thread::spawn(move || {
                    io::copy(&mut &far, &mut &near).and(near.shutdown(Shutdown::Both))
                });
                thread::spawn(move || forward_requests(from_client, to_target, route, &recorded));
            }
        });
        tap
    }

    pub fn requests(&self) -> String {
        super::text(&self.0.lock().unwrap())
    }
}

fn forward_requests(
    mut from: UnixStream,
    mut to: UnixStream,
    hidden_route: Option<&str>,
    recorded: &Mutex<Vec<u8>>,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        recorded.lock().unwrap().extend(&buffer[..length]);
        let find = |route: &str| {
            buffer[..length]
                .windows(route.len())
                .position(|window| window == route.as_bytes())
        };
        if let Some(at) = hidden_route.and_then(find) {
            buffer[at + 1] = b'_';
        }
        to.write_all(&buffer[..length])?;
    }
    to.shutdown(Shutdown::Both)
}
