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
        let (listener, recorded) = (
            UnixListener::bind(own).unwrap(),
            Arc::<Mutex<Vec<u8>>>::default(),
        );
        let tap = Self(recorded.clone());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let (far, recorded) = (UnixStream::connect(&target).unwrap(), recorded.clone());
                let (mut asking, mut asked) = (near.try_clone().unwrap(), far.try_clone().unwrap());
                thread::spawn(move || {
                    io::copy(&mut &far, &mut &near).and(near.shutdown(Shutdown::Both))
                });
                thread::spawn(move || {
                    let mut buffer = vec![0; 64 << 10];
                    while let Ok(length @ 1..) = asking.read(&mut buffer) {
                        recorded.lock().unwrap().extend(&buffer[..length]);
                        let find = |route: &str| {
                            buffer[..length]
                                .windows(route.len())
                                .position(|it| it == route.as_bytes())
                        };
                        if let Some(at) = route.and_then(find) {
                            buffer[at + 1] = b'_';
                        }
                        asked.write_all(&buffer[..length])?;
                    }
                    asked.shutdown(Shutdown::Both)
                });
            }
        });
        tap
    }

    pub fn requests(&self) -> String {
        super::text(&self.0.lock().unwrap())
    }
}
