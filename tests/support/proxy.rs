//! A TCP proxy on loopback that can stop forwarding without closing, as a network does.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex},
    thread,
};

use super::{services::free_port, wait_until};

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Bytes, in both directions together.
    forwarded: u64,
    stall_at: Option<u64>,
    streams: Vec<TcpStream>,
    /// Rises when every connection is broken, so that what they held is never delivered.
    generation: u64,
    holds_answers: bool,
    is_closed: bool,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let port = free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let shared = Arc::<Shared>::default();
        let proxy = Self {
            port,
            shared: shared.clone(),
        };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                if shared.state.lock().unwrap().is_closed {
                    break;
                }
                let Ok(far) = TcpStream::connect(("127.0.0.1", target)) else {
                    continue;
                };
                let copy = |stream: &TcpStream| stream.try_clone().unwrap();
                let mut state = shared.state.lock().unwrap();
                state.streams.retain(|stream| stream.peer_addr().is_ok());
                state.streams.extend([copy(&near), copy(&far)]);
                for (from, to, is_answer) in [(copy(&near), copy(&far), false), (far, near, true)] {
                    let shared = shared.clone();
                    let generation = state.generation;
                    thread::spawn(move || forward(from, to, is_answer, &shared, generation));
                }
            }
        });
        proxy
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.state.lock().unwrap());
        self.shared.changed.notify_all();
    }

    pub fn forwarded(&self) -> u64 {
        self.shared.state.lock().unwrap().forwarded
    }

    pub fn stall(&self) {
        self.stall_after(0);
    }

    pub fn stall_after(&self, bytes: u64) {
        self.change(|state| state.stall_at = Some(state.forwarded + bytes));
    }

    pub fn wait_for_stall(&self) {
        wait_until("the proxy to stall", || {
            self.shared.state.lock().unwrap().is_stalled()
        });
    }

    /// What was held up arrives late.
    pub fn resume(&self) {
        self.change(|state| state.stall_at = None);
    }

    /// Requests still arrive.
    pub fn hold_answers(&self, holds: bool) {
        self.change(|state| state.holds_answers = holds);
    }

    pub fn break_connections(&self) {
        self.change(|state| {
            state.generation += 1;
            for stream in state.streams.drain(..) {
                let _ = stream.shutdown(Shutdown::Both);
            }
        });
    }
}

impl State {
    fn is_stalled(&self) -> bool {
        self.stall_at.is_some_and(|limit| self.forwarded >= limit)
    }
}

fn forward(
    mut from: TcpStream,
    mut to: TcpStream,
    is_answer: bool,
    shared: &Shared,
    generation: u64,
) {
    let mut buffer = vec![0; 64 << 10];
    let _ = to.set_nodelay(true);
    loop {
        let length = from.read(&mut buffer).unwrap_or(0);
        let is_held = |state: &mut State| {
            (state.is_stalled() || (is_answer && state.holds_answers))
                && state.generation == generation
        };
        let state = shared.state.lock().unwrap();
        let mut state = shared.changed.wait_while(state, is_held).unwrap();
        state.forwarded += length as u64;
        drop(state);

        if length == 0 || to.write_all(&buffer[..length]).is_err() {
            let _ = to.shutdown(Shutdown::Both);
            return;
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.change(|state| state.is_closed = true);
        self.break_connections();
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
