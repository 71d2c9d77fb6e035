//! Winning the lease, and keeping it.
//!
//! No clocks are compared. A standby takes a lease that it has seen go unrenewed, and every write
//! checks the epoch, so a wrong guess costs a reconnection and nothing else.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use runyard_store::{Lease, Store, StoreError, blobs::owner};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{leadership::Leadership, process::ProcessState, wiring};
use crate::{
    api,
    error::{Error, storage_failure},
    net::Listener,
    origin,
    providers::local::LocalProvider,
};

pub(crate) const RENEW_EVERY: Duration = Duration::from_secs(1);
const LEASE: Duration = Duration::from_secs(7);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Far shorter than the time after which the store forgets a silent scheduler.
const ANNOUNCE_EVERY: Duration = Duration::from_secs(3600);

/// Why this process must never lead, and so exits.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct FatalConfigError(&'static str);

pub(crate) struct Candidate {
    process: Arc<ProcessState>,
    /// The answer to every call while this process does not lead. `None` until the lease has first
    /// been read.
    refusal: watch::Sender<Option<Error>>,
    last_epoch: Option<i64>,
    /// The lease as last seen, and since when it has been unchanged.
    watched: Option<(Lease, Instant)>,
    announced: Instant,
}

impl Candidate {
    pub fn new(process: Arc<ProcessState>) -> Self {
        Self {
            process,
            refusal: watch::Sender::new(None),
            last_epoch: None,
            watched: None,
            announced: Instant::now(),
        }
    }

    /// `None` if the process is to exit. A transient failure is an error only at the very first
    /// try.
    pub async fn win(&mut self, listener: &mut Listener) -> anyhow::Result<Option<Leadership>> {
        let process = self.process.clone();
        let refusal = self.refusal.subscribe();
        if process.exit.is_cancelled() {
            return Ok(None);
        }
        let is_first_try = refusal.borrow().is_none();
        if is_first_try {
            let store = Store::connect(&process.location)?;
            if let Some(term) = self.try_to_lead(&store).await? {
                return Ok(Some(term));
            }
        }

        let standby_over = process.exit.child_token();
        if origin::original_of(&process.host.home).is_none()
            && let Err(error) = LocalProvider::keep_agents_running(
                &process.host,
                &process.installation,
                &process.config,
                standby_over.clone(),
            )
        {
            tracing::warn!(%error, "cannot look after this machine's nodes");
        }
        let campaign = async {
            let _ends_standing_by = standby_over.clone().drop_guard();
            process.exit.run_until_cancelled(self.campaign()).await
        };
        let (won, served) = tokio::join!(
            campaign,
            api::stand_by(
                wiring::health(&process, None),
                refusal,
                listener,
                standby_over.clone()
            )
        );
        served.and(won.transpose())
    }

    pub fn note_end(&mut self, failure: Option<Error>) {
        if let Some(failure) = failure {
            self.refuse_with(failure);
        }
    }

    async fn campaign(&mut self) -> anyhow::Result<Leadership> {
        loop {
            sleep(PAUSE_AFTER_FAILURE).await;
            match self.poll_lease().await {
                Ok(term) => return Ok(term),
                Err(error) if error.is::<FatalConfigError>() => return Err(error),
                Err(error) => {
                    // The leader could not renew either, and gets its full time once the store is
                    // back.
                    self.watched = None;
                    self.refuse_with(storage_failure(&error).into_outage());
                }
            }
        }
    }

    async fn poll_lease(&mut self) -> anyhow::Result<Leadership> {
        // New connections each time, since those of the last try may hang.
        let store = Store::connect(&self.process.location)?;
        loop {
            if let Some(term) = self.try_to_lead(&store).await? {
                return Ok(term);
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn try_to_lead(&mut self, store: &Store) -> anyhow::Result<Option<Leadership>> {
        self.process.reserve.tend();
        let taken = timeout(LEASE, self.try_to_take(store))
            .await
            .context("the store does not answer")??;
        let Some(store) = taken else {
            return Ok(None);
        };
        self.last_epoch = Some(store.epoch());
        Leadership::begin(self.process.clone(), store)
            .await
            .map(Some)
    }

    async fn try_to_take(&mut self, store: &Store) -> anyhow::Result<Option<Store>> {
        let process = self.process.clone();
        store.check_reachable(&process.location).await?;
        // Whoever changes the format or the blobs' location changes the lease afterwards, so the
        // lease is read first.
        let lease = store.lease().await?;
        self.check_may_lead(store, &lease).await?;

        // Otherwise two copies of one home, with one id, would depose each other for ever.
        let may_be_own = self.refusal.borrow().is_none() || self.last_epoch == Some(lease.epoch);
        let since = match self.watched.take() {
            Some((seen, since)) if seen == lease => since,
            _ => Instant::now(),
        };
        let is_free = lease.holder.is_empty()
            || (lease.holder == process.installation.own.id && may_be_own)
            || since.elapsed() > LEASE;
        if (is_free || !process.location.is_postgres())
            && let Some(store) = store
                .take_lease(&lease, &process.installation.own.id)
                .await?
        {
            return Ok(Some(store));
        }

        process.installation.read_peers(store).await?;
        announce_if_due(&process, store, &mut self.announced).await?;
        let message = format!("this scheduler stands by for {}", lease.holder);
        let hint = "name every scheduler in RUNYARD_SERVER, with commas between";
        self.refuse_with(Error::unavailable(message).with_hint(hint));
        self.watched = Some((lease, since));
        Ok(None)
    }

    /// Fails with a [`FatalConfigError`] if this process must never lead.
    async fn check_may_lead(&self, store: &Store, lease: &Lease) -> anyhow::Result<()> {
        ensure!(
            store.has_this_format().await?,
            FatalConfigError("a newer Runyard has upgraded the store; upgrade this one too")
        );
        let has_blobs = store.setting(owner::SETTING).await? == self.process.installation.blob_mark;
        ensure!(
            has_blobs,
            FatalConfigError(
                "the blobs have been moved; set `blobs` in config.toml to their new place"
            )
        );
        let has_live_leader = self
            .watched
            .as_ref()
            .is_some_and(|(seen, _)| seen != lease && !lease.holder.is_empty());
        ensure!(
            !(has_live_leader && self.process.config.blobs.is_none()),
            FatalConfigError(
                "a standby must share the leader's blobs; move them with `runyard server migrate --blobs URL`"
            )
        );
        Ok(())
    }

    fn refuse_with(&self, refusal: Error) {
        let why = refusal.message().to_owned();
        let previous = self.refusal.send_replace(Some(refusal));
        if previous.is_none_or(|previous| previous.message() != why) {
            tracing::warn!(why, "not leading");
        }
        self.process.installation.publish_leader_status(Some(why));
    }
}

/// Returns why this process no longer leads.
pub(crate) async fn keep_lease(process: &ProcessState, store: &Store) -> anyhow::Error {
    if !process.location.is_postgres() {
        return std::future::pending().await;
    }
    let renew = async {
        loop {
            sleep(RENEW_EVERY).await;
            let mut failure = anyhow::anyhow!("the store does not answer");
            let deadline = Instant::now() + LEASE;
            loop {
                match tokio::time::timeout_at(deadline, store.renew_lease()).await {
                    Ok(Ok(())) => break,
                    Ok(Err(lost @ StoreError::LeaseLost)) => return lost.into(),
                    Ok(Err(error)) => failure = error.into(),
                    Err(_) => return failure,
                }
                sleep(POLL_INTERVAL).await;
            }
        }
    };
    let watch_peers = async {
        let mut announced = Instant::now();
        loop {
            // A store that fails here fails the renewal too.
            let _ = process.installation.read_peers(store).await;
            let _ = announce_if_due(process, store, &mut announced).await;
            sleep(RENEW_EVERY).await;
        }
    };
    tokio::select! {
        error = renew => error,
        error = watch_peers => error,
    }
}

async fn announce_if_due(
    process: &ProcessState,
    store: &Store,
    last: &mut Instant,
) -> anyhow::Result<()> {
    let is_listed = process
        .installation
        .peers
        .borrow()
        .iter()
        .any(|peer| peer.id == process.installation.own.id);
    if last.elapsed() > ANNOUNCE_EVERY || !is_listed {
        store.announce(&process.installation.own).await?;
        *last = Instant::now();
    }
    Ok(())
}
