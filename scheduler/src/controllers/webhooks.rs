//! Sending events to webhooks. An event that is not answered with a 2xx is sent again, ever more
//! rarely, for a day.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use futures::{FutureExt, StreamExt, future::try_join_all, stream::FuturesUnordered};
use ring::hmac;
use runyard_proto::unix_millis;
use runyard_store::{Delivery, Store, encryption::Keyring};

use crate::{
    cluster::notifications::Notifications,
    error::report,
    services::webhooks::{WebhookTarget, associated_data},
    term::Term,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SLEEP: Duration = Duration::from_secs(60);
const STORE_PAUSE: Duration = Duration::from_secs(5);
const HOUR_MILLIS: i64 = 3600 * 1000;

/// Delivers events to webhooks.
pub(crate) struct Dispatcher {
    pub term: Term,
    pub store: Store,
    pub keyring: Keyring,
    pub notifications: Arc<Notifications>,
}

impl Dispatcher {
    /// Each webhook has a round of its own, so a webhook that does not answer delays no other.
    pub async fn run(self: Arc<Self>) {
        let mut rounds = FuturesUnordered::new();
        let mut busy = HashSet::new();
        loop {
            let mut sleep = Duration::MAX;
            match self.store.next_deliveries().await {
                Ok(waiting) => {
                    for (webhook, due_at) in waiting {
                        if busy.contains(&webhook) {
                            continue;
                        }
                        let millis_left = due_at - unix_millis();
                        if millis_left > 0 {
                            sleep = sleep
                                .min(Duration::from_millis(millis_left as u64))
                                .min(MAX_SLEEP);
                        } else {
                            busy.insert(webhook.clone());
                            let round =
                                self.term.spawn(self.clone().deliver_round(webhook.clone()));
                            rounds.push(round.map(|_| webhook));
                        }
                    }
                }
                Err(error) => {
                    report(error);
                    sleep = STORE_PAUSE;
                }
            }
            tokio::select! {
                Some(webhook) = rounds.next() => {
                    busy.remove(&webhook);
                }
                _ = tokio::time::timeout(sleep, self.notifications.event_happened.notified()) => {}
            }
        }
    }

    async fn deliver_round(self: Arc<Self>, (workspace, webhook): (String, String)) {
        if let Err(error) = self.deliver_due(&workspace, &webhook).await {
            report(error);
            tokio::time::sleep(STORE_PAUSE).await;
        }
    }

    async fn deliver_due(&self, workspace: &str, webhook: &str) -> anyhow::Result<()> {
        let due = self.store.due_deliveries(workspace, webhook).await?;
        try_join_all(due.into_iter().map(|delivery| self.deliver(delivery))).await?;
        Ok(())
    }

    /// Tries once, and records whether and when to try again. Only a failure of the store is an
    /// error.
    async fn deliver(&self, delivery: Delivery) -> anyhow::Result<()> {
        let mut retry = None;
        if let Err(error) = self.send(&delivery).await {
            let error = format!("{error:#}");
            let now = unix_millis();
            let age = now - delivery.created_at;
            let is_given_up = age > 24 * HOUR_MILLIS;
            tracing::warn!(
                webhook = &delivery.webhook,
                error,
                is_given_up,
                "an event could not be delivered"
            );
            if !is_given_up {
                retry = Some((now + age.clamp(1000, HOUR_MILLIS), error));
            }
        }
        Ok(self.store.settle_delivery(&delivery, retry).await?)
    }

    /// No error holds the URL.
    pub async fn send(&self, delivery: &Delivery) -> anyhow::Result<()> {
        let Delivery {
            workspace,
            webhook,
            body,
            ..
        } = delivery;
        let (_, sealed) = self
            .store
            .webhooks(workspace, Some(webhook))
            .await?
            .pop()
            .context("it has been deleted")?;
        let target = self
            .keyring
            .open(&associated_data(workspace, webhook), &sealed)?;
        let WebhookTarget { url, signing_key } = serde_json::from_slice(&target)?;

        runyard_client::tls::install_provider();
        let client = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .timeout(REQUEST_TIMEOUT)
            .build()?;
        let mut request = client
            .post(url)
            .header("content-type", "application/json")
            .header("user-agent", "runyard");
        if !signing_key.is_empty() {
            request = request.header("runyard-signature", signature(&signing_key, body));
        }

        let response = request.body(body.clone()).send().await.map_err(|error| {
            let error = anyhow::Error::new(error.without_url());
            anyhow::anyhow!("{}", error.root_cause())
        })?;
        let status = response.status();
        ensure!(status.is_success(), "it answered {status}");
        Ok(())
    }
}

fn signature(signing_key: &str, body: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, signing_key.as_bytes());
    let tag = hmac::sign(&key, body.as_bytes());
    format!("sha256={}", hex::encode(tag))
}
