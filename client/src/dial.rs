//! Opening a connection to whichever of an installation's schedulers leads.

use std::{
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, ensure};
use futures::{StreamExt, stream::FuturesUnordered};
use http::Uri;
use parking_lot::Mutex;
use runyard_text as text;
use rustls::{CertificateError, ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, timeout},
};
use tokio_rustls::TlsConnector;

use crate::{Target, tls, tunnel::AsyncStream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A paused scheduler still accepts connections, and must not hold up the search for its successor.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const PROBE_PAUSE: Duration = Duration::from_millis(250);
/// Longer than a standby needs to take over.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(12);

pub(crate) struct Dialer {
    addresses: Mutex<Vec<Uri>>,
    fingerprint: String,
    installation: String,
    /// Made on first use, since reading the system's roots takes longer than most commands.
    tls: OnceLock<ClientConfig>,
}

fn parse(address: &str) -> anyhow::Result<Uri> {
    let is_plain = |uri: &Uri| {
        uri.path() == "/"
            && uri
                .authority()
                .is_some_and(|authority| !authority.as_str().contains('@'))
    };
    let uri = address
        .parse::<Uri>()
        .ok()
        .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    uri.filter(is_plain).with_context(|| {
        format!(
            "`{}` is not an address such as https://host:7070",
            text::without_secrets(address)
        )
    })
}

impl Target {
    pub fn check_address(address: &str) -> anyhow::Result<()> {
        parse(address)?;
        Ok(())
    }
}

impl Dialer {
    pub fn new(target: &Target) -> anyhow::Result<Self> {
        let dialer = Self {
            addresses: Mutex::default(),
            fingerprint: target.fingerprint.clone(),
            installation: target.installation.clone(),
            tls: OnceLock::new(),
        };
        if !target.fingerprint.is_empty() {
            dialer.tls()?;
        }
        dialer.set_addresses(&target.addresses)?;
        Ok(dialer)
    }

    pub fn set_addresses(&self, addresses: &[String]) -> anyhow::Result<()> {
        ensure!(!addresses.is_empty(), "the scheduler has no address");
        *self.addresses.lock() = addresses
            .iter()
            .map(|address| parse(address))
            .collect::<Result<_, _>>()?;
        Ok(())
    }

    pub async fn connect(&self) -> io::Result<Box<dyn AsyncStream>> {
        let addresses = self.addresses.lock().clone();
        let address = if let [only] = &addresses[..] {
            only
        } else {
            self.find_leader(&addresses).await?
        };
        timeout(CONNECT_TIMEOUT, self.open(address, b"h2"))
            .await
            .map_err(|_| timeout_error(address))?
    }

    /// Probes all addresses at once. It waits only if one of them is a standby, and so may be about to take over.
    async fn find_leader<'a>(&self, addresses: &'a [Uri]) -> io::Result<&'a Uri> {
        let deadline = Instant::now() + TAKEOVER_TIMEOUT;
        let watch = async |address| loop {
            let probe = timeout(PROBE_TIMEOUT, self.is_ready(address)).await;
            let is_ready = probe.map_err(|_| timeout_error(address))??;
            // Past the deadline a standby will do: its answer to a call says why nobody leads.
            if is_ready || Instant::now() >= deadline {
                return io::Result::Ok(address);
            }
            tokio::time::sleep(PROBE_PAUSE).await;
            // Another scheduler may have come back meanwhile, and would keep this one a standby.
            for other in addresses.iter().filter(|other| *other != address) {
                if let Ok(Ok(true)) = timeout(PROBE_PAUSE, self.is_ready(other)).await {
                    return Ok(other);
                }
            }
        };
        let mut watches = FuturesUnordered::new();
        let mut failures = Vec::new();
        for address in addresses {
            watches.push(watch(address));
        }
        while let Some(found) = watches.next().await {
            match found {
                Ok(address) => return Ok(address),
                Err(error) => failures.push(error.to_string()),
            }
        }
        Err(io::Error::other(text::some_of(failures)))
    }

    async fn is_ready(&self, address: &Uri) -> io::Result<bool> {
        let mut stream = self.open(address, b"http/1.1").await?;
        let installation = &self.installation;
        let host = address
            .authority()
            .map_or("", |authority| authority.as_str());
        let request =
            format!("GET /readyz?installation={installation} HTTP/1.1\r\nhost: {host}\r\n\r\n");
        let mut status_line = [0; 12];
        let exchange = async {
            stream.write_all(request.as_bytes()).await?;
            stream.flush().await?;
            stream.read_exact(&mut status_line).await
        };
        exchange
            .await
            .map_err(|error| connect_error(address, &error))?;
        match &status_line[9..] {
            b"200" => Ok(true),
            b"503" => Ok(false),
            _ => Err(io::Error::other(format!(
                "{} is not this installation's scheduler",
                shown(address)
            ))),
        }
    }

    async fn open(&self, address: &Uri, protocol: &[u8]) -> io::Result<Box<dyn AsyncStream>> {
        let is_secure = address.scheme_str() == Some("https");
        let host = address.host().unwrap_or_default().trim_matches(['[', ']']);
        let open = async {
            let default_port = if is_secure { 443 } else { 80 };
            let port = address.port_u16().unwrap_or(default_port);
            let stream = TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            if !is_secure {
                return Ok(Box::new(stream) as Box<dyn AsyncStream>);
            }
            let mut config = self.tls().map_err(io::Error::other)?.clone();
            config.alpn_protocols = vec![protocol.into()];
            let name = if self.fingerprint.is_empty() {
                host
            } else {
                tls::PINNED_NAME
            };
            let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
            let connector = TlsConnector::from(Arc::new(config));
            Ok(Box::new(connector.connect(name, stream).await?))
        };
        open.await.map_err(|error| connect_error(address, &error))
    }

    fn tls(&self) -> anyhow::Result<&ClientConfig> {
        if let Some(config) = self.tls.get() {
            return Ok(config);
        }
        let config = tls::client_config(&self.fingerprint)?;
        Ok(self.tls.get_or_init(|| config))
    }
}

fn shown(address: &Uri) -> String {
    address.to_string().trim_end_matches('/').into()
}

fn timeout_error(address: &Uri) -> io::Error {
    io::Error::other(format!("{} does not answer", shown(address)))
}

fn connect_error(address: &Uri, error: &io::Error) -> io::Error {
    let why = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(
            CertificateError::ApplicationVerificationFailure,
        )) => "its certificate is not the pinned one, so it is not the scheduler that was meant"
            .into(),
        Some(rustls::Error::InvalidCertificate(why)) => format!(
            "its certificate is not trusted ({why}); set RUNYARD_FINGERPRINT to the `fingerprint` that \
             `runyard server status` prints on its machine"
        ),
        Some(rustls::Error::InvalidMessage(_)) => {
            "it does not speak TLS; try http:// if that is meant".into()
        }
        _ => error.to_string(),
    };
    io::Error::other(format!("{}: {why}", shown(address)))
}
