//! The `Webhooks` service.

use std::sync::Arc;

use runyard_proto::{webhooks_server::Webhooks, *};
use runyard_spec::names;
use runyard_store::{Delivery, EVENTS, Store, encryption::Keyring};
use tonic::{Request, Response};

use super::Reply;
use crate::{
    cluster::notifications::Notifications,
    controllers::webhooks::{self, Dispatcher, WebhookTarget},
    error::{Error, OrUnavailable},
    services::workspaces::Workspaces,
};

#[derive(Clone)]
pub(crate) struct WebhooksApi {
    pub store: Store,
    pub keyring: Keyring,
    pub notifications: Arc<Notifications>,
    pub workspaces: Arc<Workspaces>,
    pub dispatcher: Arc<Dispatcher>,
}

#[tonic::async_trait]
impl Webhooks for WebhooksApi {
    async fn put_webhook(&self, request: Request<PutWebhookRequest>) -> Reply<Webhook> {
        let PutWebhookRequest {
            workspace,
            name,
            url,
            events,
            signing_key,
        } = request.into_inner();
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
                .with_hint(runyard_spec::suggest(unknown, EVENTS))
                .into());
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
        let target = serde_json::to_vec(&WebhookTarget { url, signing_key }).or_unavailable()?;
        let associated_data = webhooks::associated_data(&workspace, &webhook.name);
        let sealed = self
            .keyring
            .seal(&associated_data, &target)
            .await
            .or_unavailable()?;
        self.store
            .put_webhook(&workspace, &webhook, &sealed)
            .await
            .or_unavailable()?;
        self.notifications.event_happened.notify_one();
        Ok(Response::new(webhook))
    }

    async fn list_webhooks(
        &self,
        request: Request<ListWebhooksRequest>,
    ) -> Reply<ListWebhooksResponse> {
        let workspace = self
            .workspaces
            .resolve(&request.get_ref().workspace)
            .await?;
        let mut webhooks = Vec::new();
        for (webhook, _) in self
            .store
            .webhooks(&workspace, None)
            .await
            .or_unavailable()?
        {
            let (pending, last_error) = self
                .store
                .backlog(&workspace, &webhook.name)
                .await
                .or_unavailable()?;
            webhooks.push(Webhook {
                pending: pending as u64,
                last_error,
                ..webhook
            });
        }
        Ok(Response::new(ListWebhooksResponse { webhooks }))
    }

    async fn test_webhook(&self, request: Request<WebhookName>) -> Reply<TestWebhookResponse> {
        let (workspace, webhook) = self.known_webhook(request.into_inner()).await?;
        let event = Delivery::of(
            "test",
            format!("This is a test of the webhook {webhook}."),
            serde_json::Value::Null,
        );
        let failed = |error| {
            Error::failed_precondition(format!("the event was not delivered: {error:#}"))
                .with_hint("check the URL")
        };
        let delivery = Delivery {
            workspace,
            webhook,
            ..event
        };
        self.dispatcher.send(&delivery).await.map_err(failed)?;
        Ok(Response::new(TestWebhookResponse {}))
    }

    async fn delete_webhook(&self, request: Request<WebhookName>) -> Reply<DeleteWebhookResponse> {
        let (workspace, name) = self.known_webhook(request.into_inner()).await?;
        self.store
            .delete_webhook(&workspace, &name)
            .await
            .or_unavailable()?;
        Ok(Response::new(DeleteWebhookResponse {}))
    }
}

impl WebhooksApi {
    /// Checks that the webhook exists. Returns its workspace's name and its own.
    async fn known_webhook(
        &self,
        WebhookName { workspace, name }: WebhookName,
    ) -> Result<(String, String), Error> {
        let workspace = self.workspaces.resolve(&workspace).await?;
        names::asset(&name).map_err(Error::invalid)?;
        let found = self
            .store
            .webhooks(&workspace, Some(&name))
            .await
            .or_unavailable()?;
        if found.is_empty() {
            return Err(
                Error::not_found(format!("there is no webhook named {name}"))
                    .with_hint("see `runyard webhook list`"),
            );
        }
        Ok((workspace, name))
    }
}
