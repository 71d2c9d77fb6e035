//! Putting, listing and deleting webhooks. The dispatcher sends their events.

use std::sync::Arc;

use runyard_proto::*;
use runyard_spec::names;
use runyard_store::{Delivery, EVENTS, Store, encryption::Keyring};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::notifications::Notifications, error::Error, services::workspaces::Workspaces,
};

/// Stored encrypted.
#[derive(Serialize, Deserialize)]
pub(crate) struct WebhookTarget {
    pub url: String,
    pub signing_key: String,
}

pub(crate) fn associated_data(workspace: &str, name: &str) -> String {
    format!("webhook {name} of {workspace}")
}

pub(crate) struct Webhooks {
    pub store: Store,
    pub keyring: Keyring,
    pub notifications: Arc<Notifications>,
    pub workspaces: Arc<Workspaces>,
}

impl Webhooks {
    pub async fn put(&self, request: PutWebhookRequest) -> Result<Webhook, Error> {
        let PutWebhookRequest {
            workspace,
            name,
            url,
            events,
            signing_key,
        } = request;
        let workspace = self.workspaces.resolve(&workspace).await?;
        names::asset(&name).map_err(Error::invalid)?;
        let parsed = url::Url::parse(&url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let origin = parsed
            .ok_or_else(|| Error::invalid("a webhook's URL starts with https:// or http://"))?
            .origin()
            .ascii_serialization();
        if let Some(unknown) = events
            .iter()
            .find(|event| !EVENTS.contains(&event.as_str()))
        {
            return Err(Error::invalid(format!("`{unknown}` is no event"))
                .with_hint(runyard_spec::suggest(unknown, EVENTS)));
        }

        let events = EVENTS
            .map(String::from)
            .into_iter()
            .filter(|event| events.is_empty() || events.contains(event))
            .collect();
        let webhook = Webhook {
            name,
            origin,
            events,
            signed: !signing_key.is_empty(),
            ..Webhook::default()
        };
        let target = serde_json::to_vec(&WebhookTarget { url, signing_key })?;
        let associated_data = associated_data(&workspace, &webhook.name);
        let sealed = self.keyring.seal(&associated_data, &target).await?;
        self.store
            .put_webhook(&workspace, &webhook, &sealed)
            .await?;
        self.notifications.event_happened.notify_one();
        Ok(webhook)
    }

    pub async fn list(&self, request: ListWebhooksRequest) -> Result<ListWebhooksResponse, Error> {
        let workspace = self.workspaces.resolve(&request.workspace).await?;
        let mut webhooks = Vec::new();
        for (webhook, _) in self.store.webhooks(&workspace, None).await? {
            let (pending, last_error) = self.store.backlog(&workspace, &webhook.name).await?;
            webhooks.push(Webhook {
                pending: pending as u64,
                last_error,
                ..webhook
            });
        }
        Ok(ListWebhooksResponse { webhooks })
    }

    pub async fn test_delivery(&self, request: WebhookName) -> Result<Delivery, Error> {
        let (workspace, webhook) = self.known_webhook(request).await?;
        let event = Delivery::of(
            "test",
            format!("This is a test of the webhook {webhook}."),
            serde_json::Value::Null,
        );
        Ok(Delivery {
            workspace,
            webhook,
            ..event
        })
    }

    pub async fn delete(&self, request: WebhookName) -> Result<DeleteWebhookResponse, Error> {
        let (workspace, name) = self.known_webhook(request).await?;
        self.store.delete_webhook(&workspace, &name).await?;
        Ok(DeleteWebhookResponse {})
    }

    /// Checks that the webhook exists. Returns its workspace's name and its own.
    async fn known_webhook(
        &self,
        WebhookName { workspace, name }: WebhookName,
    ) -> Result<(String, String), Error> {
        let workspace = self.workspaces.resolve(&workspace).await?;
        names::asset(&name).map_err(Error::invalid)?;
        let found = self.store.webhooks(&workspace, Some(&name)).await?;
        if found.is_empty() {
            return Err(
                Error::not_found(format!("there is no webhook named {name}"))
                    .with_hint("see `runyard webhook list`"),
            );
        }
        Ok((workspace, name))
    }
}
