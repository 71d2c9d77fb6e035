//! The installation's own certificate, which agents pin, and the site's, if it has one.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use base64::{Engine, prelude::BASE64_STANDARD};
use runyard_client::tls;
use runyard_store::Store;
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;

/// The certificate and then its key, in PEM. In the store, so that every standby shows the same one.
const SETTING: &str = "certificate";

pub(crate) struct Certificate {
    public_pem: String,
    key: Arc<CertifiedKey>,
}

#[derive(Debug)]
struct Resolver {
    own: Arc<CertifiedKey>,
    site: Option<Arc<CertifiedKey>>,
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        match &self.site {
            Some(site) if hello.server_name() != Some(tls::PINNED_NAME) => Some(site.clone()),
            _ => Some(self.own.clone()),
        }
    }
}

impl Certificate {
    pub async fn load_or_make(store: &Store, addresses: &[String]) -> anyhow::Result<Self> {
        let made = rcgen::generate_simple_self_signed(subject_names(addresses))?;
        let made_pem = made.cert.pem() + &made.signing_key.serialize_pem();
        let pem = store.setting_or(SETTING, &made_pem).await?;
        let key = parse_pem(pem.as_bytes(), pem.as_bytes())
            .context("the stored certificate is damaged")?;
        let public_pem = pem.split("-----BEGIN PRIVATE").next().unwrap_or_default();
        Ok(Self {
            public_pem: public_pem.into(),
            key,
        })
    }

    pub fn fingerprint(&self) -> String {
        tls::fingerprint(&self.key.cert[0])
    }

    /// For curl and Prometheus. The scheduler itself does without it.
    pub fn write_public_part(&self, home: &Path) {
        let _ = std::fs::write(home.join("certificate.pem"), &self.public_pem);
    }

    /// Also returns the pin, in curl's format, of the public key that is shown to a client that names no host.
    pub fn acceptor(
        &self,
        site: Option<(PathBuf, PathBuf)>,
    ) -> anyhow::Result<(TlsAcceptor, String)> {
        let resolver = Resolver {
            own: self.key.clone(),
            site: site
                .map(|(chain, key)| load_files(&chain, &key))
                .transpose()?,
        };

        let shown = resolver.site.as_ref().unwrap_or(&resolver.own);
        let public_key = shown
            .key
            .public_key()
            .context("the key has no public part")?;
        let digest = ring::digest::digest(&ring::digest::SHA256, &public_key);
        let pin = format!("sha256//{}", BASE64_STANDARD.encode(digest));

        let mut config = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(resolver));
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok((Arc::new(config).into(), pin))
    }
}

fn subject_names(addresses: &[String]) -> Vec<String> {
    let hosts = addresses
        .iter()
        .filter_map(|address| Some(url::Url::parse(address).ok()?.host_str()?.to_owned()));
    let fixed = [
        tls::PINNED_NAME.into(),
        "localhost".into(),
        "127.0.0.1".into(),
        super::host_name(),
    ];
    fixed
        .into_iter()
        .chain(hosts)
        .map(|name| name.trim_matches(['[', ']']).to_owned())
        .filter(|name| name.is_ascii())
        .collect()
}

fn load_files(chain: &Path, key: &Path) -> anyhow::Result<Arc<CertifiedKey>> {
    let read = |path: &Path| {
        std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
    };
    parse_pem(&read(chain)?, &read(key)?).with_context(|| {
        format!(
            "{} and {} are not a certificate and its key, in PEM",
            chain.display(),
            key.display()
        )
    })
}

fn parse_pem(chain: &[u8], key: &[u8]) -> anyhow::Result<Arc<CertifiedKey>> {
    // The parser's own error may quote a line of the key.
    let chain = CertificateDer::pem_slice_iter(chain)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|chain| !chain.is_empty())
        .context("there is no certificate")?;
    let key = PrivateKeyDer::from_pem_slice(key)
        .ok()
        .context("there is no key without a passphrase")?;
    Ok(Arc::new(CertifiedKey::from_der(
        chain,
        key,
        &tls::provider(),
    )?))
}
