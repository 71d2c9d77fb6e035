//! The `Webhooks` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::{Request, Response};

use super::{Reply, reply};
use crate::{controllers::webhooks::Dispatcher, error::Error, services::webhooks::Webhooks};

pub(crate) struct WebhooksApi {
    pub webhooks: Arc<Webhooks>,
    pub dispatcher: Arc<Dispatcher>,
}

#[tonic::async_trait]
impl webhooks_server::Webhooks for WebhooksApi {
    async fn put_webhook(&self, request: Request<PutWebhookRequest>) -> Reply<Webhook> {
        reply(self.webhooks.put(request.into_inner()).await)
    }

    async fn list_webhooks(
        &self,
        request: Request<ListWebhooksRequest>,
    ) -> Reply<ListWebhooksResponse> {
        reply(self.webhooks.list(request.into_inner()).await)
    }

    async fn test_webhook(&self, request: Request<WebhookName>) -> Reply<TestWebhookResponse> {
        let delivery = self.webhooks.test_delivery(request.into_inner()).await?;
        let failed = |error| {
            Error::failed_precondition(format!("the event was not delivered: {error:#}"))
                .with_hint("check the URL")
        };
        self.dispatcher.send(&delivery).await.map_err(failed)?;
        Ok(Response::new(TestWebhookResponse {}))
    }

    async fn delete_webhook(&self, request: Request<WebhookName>) -> Reply<DeleteWebhookResponse> {
        reply(self.webhooks.delete(request.into_inner()).await)
    }
}
