//! What a scheduler process has, whether it leads or not.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, ensure};
use runyard_proto::{Capacity, JoinToken};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{
    Config, LeaderStatus, Options,
    auth::{hash_token, new_secret},
    backup::BACKUP_MARKER,
    blobs::{Backend, BlobLocation, owner},
    disk_reserve::DiskReserve,
    metrics::Metrics,
    net::{self, Certificate},
    origin, provider,
    store::{Peer, Store, StoreLocation},
};

pub(crate) const INSTALLATION_SETTING: &str = "installation";

pub(crate) struct ProcessState {
    pub home: PathBuf,
    /// The executable's path as found at the start. After an upgrade, the new version is at that path.
    pub program: PathBuf,
    pub config: Config,
    pub personal: bool,
    pub machine: Capacity,
    /// Where this machine reaches this process.
    pub url: String,
    pub listening: SocketAddr,
    pub tls: TlsAcceptor,
    pub own: Peer,
    pub installation: String,
    pub fingerprint: String,
    /// The pin of the certificate that curl is shown.
    pub public_key_pin: String,
    /// Whether the `local` provider may be used.
    pub runs_jobs_here: bool,
    pub location: StoreLocation,
    pub backend: Arc<dyn Backend>,
    /// The store's blob marker, as it was when the backend was checked against it.
    pub blob_mark: Option<String>,
    pub reserve: DiskReserve,
    pub metrics: Metrics,
    /// Every scheduler of the installation, as last read.
    pub peers: watch::Sender<Vec<Peer>>,
    pub leader_status: watch::Sender<LeaderStatus>,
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

        crate::encryption::warn_of_missing_key(&home, &store).await?;
        crate::credentials::seal_stored_credentials(&home, &store)
            .await
            .with_context(|| format!("cannot encrypt the credentials in {location}"))?;
        store.close().await;

        Ok(Self {
            listening,
            tls,
            url: net::own_url(listening, &config),
            fingerprint: certificate.fingerprint(),
            public_key_pin,
            // A scheduler that other machines reach is a team's.
            runs_jobs_here: config
                .run_jobs_here
                .unwrap_or(listening.ip().is_loopback() && config.addresses.is_empty()),
            program: std::env::current_exe()?,
            metrics: Metrics::default(),
            peers: watch::Sender::new(peers),
            leader_status: watch::Sender::default(),
            exit: CancellationToken::new(),
            home,
            config,
            personal,
            machine,
            own,
            installation,
            location,
            backend,
            blob_mark,
            reserve,
        })
    }

    /// Where other machines find the installation's schedulers.
    pub fn addresses(&self) -> Vec<String> {
        self.with_other_schedulers(self.own.addresses.clone())
    }

    /// `node` is empty unless the secret is a node's own.
    pub fn token_for(&self, secret: String, node: String) -> JoinToken {
        JoinToken {
            addresses: self.addresses(),
            secret,
            installation: self.installation.clone(),
            node,
            fingerprint: self.fingerprint.clone(),
            is_exposed: false,
        }
    }

    /// The provider of a compute that names none.
    pub fn default_provider(&self) -> &str {
        match &self.config.default_provider {
            Some(name) => name,
            None if self.runs_jobs_here => provider::LOCAL,
            None => provider::POOL,
        }
    }

    /// The same as [`Self::addresses`], for this machine.
    pub fn local_addresses(&self) -> Vec<String> {
        self.with_other_schedulers(vec![self.url.clone()])
    }

    fn with_other_schedulers(&self, mut addresses: Vec<String>) -> Vec<String> {
        let peers = self.peers.borrow();
        let others = peers.iter().filter(|peer| peer.id != self.own.id);
        for address in others.flat_map(|peer| &peer.addresses) {
            if !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        addresses
    }

    pub fn publish_leader_status(&self, waits_for: Option<String>) {
        let status = LeaderStatus {
            waits_for,
            addresses: self.local_addresses(),
            fingerprint: self.fingerprint.clone(),
            installation: self.installation.clone(),
        };
        self.leader_status.send_if_modified(|current| {
            let changed = *current != status;
            *current = status;
            changed
        });
    }

    pub async fn read_peers(&self, store: &Store) -> anyhow::Result<()> {
        let peers = store.peers().await?;
        let previous = self.peers.send_replace(peers.clone());
        if previous != peers {
            let LeaderStatus {
                waits_for,
                addresses,
                ..
            } = self.leader_status.borrow().clone();
            if !addresses.is_empty() {
                self.publish_leader_status(waits_for);
            }
        }
        Ok(())
    }

    /// The cache of the nodes on the scheduler's own machine.
    pub fn cache_folder(&self) -> PathBuf {
        self.home.join(&self.config.cache_dir)
    }
}
