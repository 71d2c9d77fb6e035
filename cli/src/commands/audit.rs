//! `runyard audit`.

use clap::Args;
use runyard_proto::ListAuditRequest;
use serde_json::json;

use super::{DONE, Exit};
use crate::{connect::Context, input, output::json};

#[derive(Args)]
pub struct Arguments {
    /// Only what this user did. An admin of the server gets every workspace's entries, unless -w names one
    #[arg(long)]
    user: Option<String>,
    /// Everything since then, as in 2026-03-01 or 7d [default: the newest 100 entries]
    #[arg(long, value_name = "TIME", value_parser = input::moment)]
    since: Option<i64>,
}

pub async fn run(context: &Context, Arguments { user, since }: Arguments) -> Exit {
    let mut people = context.connect().await?.people();
    let mut list = context.output.list(&[
        "happened_at",
        "user",
        "workspace",
        "action",
        "target",
        "outcome",
    ]);
    let mut request = ListAuditRequest {
        workspace: context.workspace.clone(),
        all_workspaces: user.is_some() && !context.names_workspace,
        user: user.unwrap_or_default(),
        ..ListAuditRequest::default()
    };
    loop {
        let mut entries = people
            .list_audit(request.clone())
            .await?
            .into_inner()
            .entries;
        entries.retain(|entry| entry.at >= since.unwrap_or(0));
        for entry in &entries {
            list.push(json!({
                "happened_at": json::time(entry.at),
                "user": entry.user,
                "action": entry.action,
                "target": entry.target,
                "outcome": entry.outcome,
                "workspace": json::optional(&entry.workspace),
            }))?;
        }
        match entries.last() {
            Some(last) if since.is_some() => request.before = last.id,
            _ => return list.finish().and(DONE),
        }
    }
}
