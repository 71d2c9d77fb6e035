//! `runyard webhook`.

use clap::{Args, Subcommand};
use runyard_proto::{ListWebhooksRequest, PutWebhookRequest, Webhook, WebhookName};
use serde_json::{Value, json};

use super::{DONE, Exit};
use crate::{
    connect::Context,
    input,
    output::{json::optional, table},
    terminal,
};

#[derive(Subcommand)]
pub enum Command {
    /// Have events posted to a URL. A webhook that exists is replaced
    Create {
        #[arg(short, long)]
        name: String,
        #[arg(long)]
        url: String,
        /// run.ended, node.lost or schedule.failed [default: all]
        #[arg(long, value_name = "EVENT", num_args = 1.., value_delimiter = ',')]
        events: Vec<String>,
        /// Sign each request, with a key that you type or pipe in
        #[arg(long)]
        signed: bool,
    },
    /// List webhooks, with the events that wait for each
    List,
    /// Send a test event now
    Test(Named),
    /// Delete a webhook
    Delete(Named),
}

#[derive(Args)]
pub struct Named {
    #[arg(short, long)]
    name: String,
}

pub async fn run(context: &Context, command: Command) -> Exit {
    let mut webhooks = context.connect().await?.webhooks();
    let workspace = context.workspace.clone();
    match command {
        Command::Create {
            name,
            url,
            events,
            signed,
        } => {
            let signing_key = if signed {
                input::read_secret("The signing key")?
            } else {
                String::new()
            };
            let request = PutWebhookRequest {
                workspace,
                name,
                url,
                events,
                signing_key,
            };
            let webhook = webhooks.put_webhook(request).await?;
            context
                .output
                .print(show(webhook.get_ref()), table::fields)?;
        }
        Command::List => {
            let all = webhooks
                .list_webhooks(ListWebhooksRequest { workspace })
                .await?
                .into_inner()
                .webhooks;
            let shown = all.iter().map(show).collect();
            let columns = ["name", "origin", "events", "pending", "last_error"];
            context.output.print_rows(shown, &columns)?;
        }
        Command::Test(Named { name }) => {
            webhooks
                .test_webhook(WebhookName {
                    workspace,
                    name: name.clone(),
                })
                .await?;
            terminal::step("Delivered", format!("a test event to {name}"));
        }
        Command::Delete(Named { name }) => {
            webhooks
                .delete_webhook(WebhookName {
                    workspace,
                    name: name.clone(),
                })
                .await?;
            terminal::step("Deleted", format!("webhook {name}"));
        }
    }
    DONE
}

fn show(webhook: &Webhook) -> Value {
    json!({
        "name": webhook.name,
        "origin": webhook.origin,
        "events": webhook.events,
        "signed": webhook.signed,
        "pending": webhook.pending,
        "last_error": optional(&webhook.last_error),
    })
}
