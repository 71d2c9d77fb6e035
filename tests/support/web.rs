//! A web server on loopback that keeps what it is sent.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

#[derive(Clone)]
pub struct Received {
    pub head: String,
    pub body: String,
    pub status: u16,
}

pub struct Recorder {
    pub address: String,
    status: Arc<AtomicU16>,
    received: Arc<Mutex<Vec<Received>>>,
}

impl Recorder {
    pub fn answering(status: u16) -> Self {
        Self::at("127.0.0.1", status)
    }

    /// `host` is an address of loopback.
    pub fn at(host: &str, status: u16) -> Self {
        let listener = TcpListener::bind((host, 0)).unwrap();
        let recorder = Self {
            address: listener.local_addr().unwrap().to_string(),
            status: Arc::new(status.into()),
            received: Arc::default(),
        };
        let status = recorder.status.clone();
        let received = recorder.received.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let mut reader = BufReader::new(&stream);
                let mut head = String::new();
                while reader.read_line(&mut head).unwrap_or(0) > 2 {}
                let length = head
                    .lines()
                    .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                let mut body = String::new();
                let _ = reader.take(length.unwrap_or(0)).read_to_string(&mut body);

                let status = status.load(Relaxed);
                received
                    .lock()
                    .unwrap()
                    .push(Received { head, body, status });
                let _ = write!(
                    &stream,
                    "HTTP/1.1 {status} X\r\ncontent-type: text/html\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
                );
            }
        });
        recorder
    }

    pub fn answer(&self, status: u16) {
        self.status.store(status, Relaxed);
    }

    pub fn received(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }

    /// The first event of that kind that the server has accepted.
    pub fn wait_for_event(&self, kind: &str) -> serde_json::Value {
        super::wait_for(kind, || {
            let accepted = self
                .received()
                .into_iter()
                .filter(|request| request.status == 200);
            accepted
                .map(|request| serde_json::from_str::<serde_json::Value>(&request.body).unwrap())
                .find(|event| event["event"] == kind)
        })
    }
}
