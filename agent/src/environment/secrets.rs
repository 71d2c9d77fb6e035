//! Handing secrets to a Dockerfile's `RUN` steps.
//!
//! A build argument would stay in the image's history, and a mounted file in the builder's cache. So a step fetches them
//! from the agent over loopback, with a ticket that is good for this build alone.

use std::{collections::BTreeMap, convert::Infallible, io, net::Ipv4Addr, time::Duration};

use runyard_proto::blob;
use runyard_text::shell_word;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    time::timeout,
};

pub(super) struct SecretServer {
    listener: TcpListener,
    password: String,
    /// The secrets as a shell's `export` lines.
    exports: String,
}

impl SecretServer {
    pub async fn open(secrets: &BTreeMap<String, String>) -> io::Result<Self> {
        Ok(Self {
            listener: TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
            password: blob::hash(&rand::random::<[u8; 32]>()),
            exports: secrets
                .iter()
                .map(|(name, value)| format!("export {name}={}\n", shell_word(value)))
                .collect(),
        })
    }

    /// The address and the password, in the form that `shim redeem` reads.
    pub fn ticket(&self) -> io::Result<String> {
        Ok(format!("{} {}", self.listener.local_addr()?, self.password))
    }

    pub async fn serve(&self) -> Infallible {
        loop {
            let Ok((mut stream, _)) = self.listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(200)).await;
                continue;
            };
            let mut presented = vec![0; self.password.len()];
            let _ = timeout(Duration::from_secs(5), stream.read_exact(&mut presented)).await;
            // Comparing these hashes takes constant time.
            if blake3::hash(&presented) == blake3::hash(self.password.as_bytes()) {
                let _ = stream.write_all(self.exports.as_bytes()).await;
            }
        }
    }
}
