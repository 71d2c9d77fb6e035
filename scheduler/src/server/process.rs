//! What a scheduler process has, whether it leads or not.

use std::{net::SocketAddr, path::Path, sync::Arc};

use anyhow::{Context, ensure};
use runyard_store::{
    Peer, Store, StoreLocation,
    blobs::{Backend, BlobLocation, owner},
    disk_reserve::DiskReserve,
    encryption::Keyring,
    new_secret,
};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{Options, backup::BACKUP_MARKER};
use crate::{
    auth::hash_token,
    config::Config,
    host::Host,
    installation::{INSTALLATION_SETTING, Installation},
    metrics::Metrics,
    net::{self, Certificate},
    origin,
};

/// What lasts from term to term.
pub(crate) struct ProcessState {
    pub config: Arc<Config>,
    pub host: Arc<Host>,
    pub installation: Arc<Installation>,
    pub metrics: Arc<Metrics>,
    pub reserve: Arc<DiskReserve>,
    pub tls: TlsAcceptor,
    pub location: StoreLocation,
    pub backend: Arc<dyn Backend>,
    pub exit: CancellationToken,
}

/// Refuses a home that this version must not use, and writes nothing.
pub async fn check_home(home: &Path, config: &Config) -> anyhow::Result<()> {
    ensure!(
        !home.join(BACKUP_MARKER).exists(),
        "{} is a backup, which the next backup would write over. Use `runyard server restore` in another home",
        home.display()
    );
    let in_home = StoreLocation::in_home(home);
    let location = config.store_location(home)?;
    ensure!(
        !(Store::exists(&in_home).await? && location.is_postgres()),
        "config.toml names {location} as the store, but this home's runs are in {in_home}. \
         Move them with `runyard server migrate`, or move that file away to do without them"
    );
    if let Some(original) = origin::original_of(home)
        && location.is_postgres()
    {
        anyhow::bail!(
            "{} is a copy of {original}, and would act on the same store. Give a standby a home of its own, \
             or use `runyard server resume` if the original is gone for good",
            home.display()
        );
    }
    Ok(())
}

/// Ties the blobs to the store's installation, and returns the installation's id.
async fn claim_blobs(
    backend: &dyn Backend,
    blob_location: &BlobLocation,
    store: &Store,
    location: &StoreLocation,
) -> anyhow::Result<String> {
    let is_marked = backend
        .marker()
        .await
        .with_context(|| format!("cannot read {blob_location}"))?
        .is_some();
    ensure!(
        !is_marked || store.setting(INSTALLATION_SETTING).await?.is_some(),
        "{blob_location} holds an installation's blobs, but {location} is empty. Name that installation's store, \
             fill this one with `runyard server restore`, or choose another place for blobs"
    );
    let installation = store
        .setting_or(INSTALLATION_SETTING, &new_secret()[..12])
        .await?;
    owner::claim(backend, blob_location, store, &installation).await?;
    Ok(installation)
}

impl ProcessState {
    pub async fn open(options: Options, listening: SocketAddr) -> anyhow::Result<Self> {
        let Options {
            home,
            config,
            user,
            token,
            personal,
            machine,
        } = options;
        let location = config.store_location(&home)?;
        let blob_location = config.blob_location(&home)?;
        let reserve = DiskReserve::new(&home, !location.is_postgres());
        let store = Store::open(&location).await?;
        if origin::original_of(&home).is_none() {
            origin::claim_home(&home)?;
        }
        let backend = blob_location.open(&home)?;
        let installation = claim_blobs(&*backend, &blob_location, &store, &location).await?;
        let blob_mark = store.setting(owner::SETTING).await?;

        let addresses = net::advertised(listening, &config);
        let certificate = Certificate::load_or_make(&store, &addresses).await?;
        certificate.write_public_part(&home);
        let (tls, public_key_pin) = certificate.acceptor(config.site_certificate(&home))?;
        let id = format!("{}:{}", net::host_name(), home.display());
        let own = Peer {
            id,
            addresses,
            user,
            token_hash: hash_token(&token),
        };
        store
            .announce(&own)
            .await
            .with_context(|| format!("cannot write to {location}"))?;
        let peers = store.peers().await?;

        let keyring = Keyring::new(&home, store.clone());
        keyring.warn_of_missing_key().await?;
        crate::credentials::seal_stored_credentials(&keyring, &store)
            .await
            .with_context(|| format!("cannot encrypt the credentials in {location}"))?;
        store.close().await;

        let installation = Installation {
            id: installation,
            fingerprint: certificate.fingerprint(),
            public_key_pin,
            blob_mark,
            url: net::own_url(listening, &config),
            own,
            peers: watch::Sender::new(peers),
            leader_status: watch::Sender::default(),
        };
        let host = Host::new(home, &config, personal, machine, listening)?;
        Ok(Self {
            config: config.into(),
            host: host.into(),
            installation: installation.into(),
            metrics: Arc::default(),
            tls,
            location,
            backend,
            exit: CancellationToken::new(),
            reserve: reserve.into(),
        })
    }
}
