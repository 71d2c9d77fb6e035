//! Sending events to webhooks. One that is not answered with a 2xx is sent again, ever more rarely, for a day.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use futures::{FutureExt, StreamExt, future::try_join_all, stream::FuturesUnordered};
use ring::hmac;
use runyard_proto::unix_millis;
use serde::{Deserialize, Serialize};

use crate::{Shared, encryption, error::unavailable, store::Delivery};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SLEEP: Duration = Duration::from_secs(60);
const STORE_PAUSE: Duration = Duration::from_secs(5);
const HOUR_MILLIS: i64 = 3600 * 1000;

/// Kept sealed.
#[derive(Serialize, Deserialize)]
pub(crate) struct WebhookTarget {
    pub url: String,
    pub signing_key: String,
}

pub(crate) fn associated_data(workspace: &str, name: &str) -> String {
    format!("webhook {name} of {workspace}")
}

/// Each webhook has a round of its own, so one that is silent delays no other.
pub(crate) async fn keep_delivering(shared: Arc<Shared>) {
    let (mut rounds, mut busy) = (FuturesUnordered::new(), HashSet::new());
    loop {
        let mut sleep = Duration::MAX;
        match shared.store.next_deliveries().await {
            Ok(waiting) => {
                for (webhook, due_at) in waiting
                    .into_iter()
                    .filter(|(it, _)| !busy.contains(it))
                    .collect::<Vec<_>>()
                {
                    match due_at - unix_millis() {
                        left @ 1.. => {
                            sleep = sleep.min(Duration::from_millis(left as u64)).min(MAX_SLEEP)
                        }
                        _ => {
                            busy.insert(webhook.clone());
                            rounds.push(
                                shared
                                    .spawn(deliver_round(shared.clone(), webhook.clone()))
                                    .map(|_| webhook),
                            );
                        }
                    }
                }
            }
            Err(error) => {
                unavailable(&error);
                sleep = STORE_PAUSE;
            }
        }
        tokio::select! {
            Some(webhook) = rounds.next() => drop(busy.remove(&webhook)),
            _ = tokio::time::timeout(sleep, shared.event_happened.notified()) => {}
        }
    }
}

async fn deliver_round(shared: Arc<Shared>, (workspace, webhook): (String, String)) {
    if let Err(error) = deliver_due(&shared, &workspace, &webhook).await {
        unavailable(&error);
        tokio::time::sleep(STORE_PAUSE).await;
    }
}

async fn deliver_due(shared: &Shared, workspace: &str, webhook: &str) -> anyhow::Result<()> {
    let deliver = async |delivery: Delivery| {
        let error = send(shared, &delivery)
            .await
            .err()
            .map(|error| format!("{error:#}"));
        let (now, webhook) = (unix_millis(), &delivery.webhook);
        let age = now - delivery.created_at;
        let is_given_up = age > 24 * HOUR_MILLIS;
        error.iter().for_each(|error| {
            tracing::warn!(
                webhook,
                error,
                is_given_up,
                "an event could not be delivered"
            )
        });
        let again = error
            .filter(|_| !is_given_up)
            .map(|error| (now + age.clamp(1000, HOUR_MILLIS), error));
        shared.store.settle_delivery(&delivery, again).await
    };
    try_join_all(
        shared
            .store
            .due_deliveries(workspace, webhook)
            .await?
            .into_iter()
            .map(deliver),
    )
    .await
    .map(drop)
}

/// No error holds the URL.
pub(crate) async fn send(shared: &Shared, delivery: &Delivery) -> anyhow::Result<()> {
    let Delivery {
        workspace,
        webhook,
        body,
        ..
    } = delivery;
    let (_, sealed) = shared
        .store
        .webhooks(workspace, Some(webhook))
        .await?
        .pop()
        .context("it has been deleted")?;
    let WebhookTarget { url, signing_key } = serde_json::from_slice(&encryption::open(
        &shared.home,
        &associated_data(workspace, webhook),
        &sealed,
    )?)?;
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
        let tag = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, signing_key.as_bytes()),
            body.as_bytes(),
        );
        let digits: String = tag
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        request = request.header("runyard-signature", format!("sha256={digits}"));
    }
    let sent = request.body(body.clone()).send().await;
    let status = sent
        .map_err(|error| {
            anyhow::anyhow!("{}", anyhow::Error::new(error.without_url()).root_cause())
        })?
        .status();
    ensure!(status.is_success(), "it answered {status}");
    Ok(())
}
