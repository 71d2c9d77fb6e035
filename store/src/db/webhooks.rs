//! Webhooks, and the events that wait for them.

use prost::Message;
use runyard_planner::{LostNode, RunKind};
use runyard_proto::{RunStatus, Webhook, unix_millis};
use serde_json::{Value, json};
use sqlx::{AnyConnection, query, query_as};

use super::{Store, StoredRun};
use crate::Result;

const RUN_ENDED: &str = "run.ended";
const NODE_LOST: &str = "node.lost";
const SCHEDULE_FAILED: &str = "schedule.failed";
pub const EVENTS: [&str; 3] = [RUN_ENDED, NODE_LOST, SCHEDULE_FAILED];

pub struct Delivery {
    pub workspace: String,
    pub webhook: String,
    pub id: String,
    pub body: String,
    pub created_at: i64,
}

impl Delivery {
    /// `text` is what chat programs show, so it holds nothing but names and Runyard's own words.
    pub fn of(event: &str, text: String, details: Value) -> Self {
        let id = format!("{:032x}", rand::random::<u128>());
        let created_at = unix_millis();
        let at = jiff::Timestamp::from_millisecond(created_at).unwrap_or_default();
        let mut body = json!({"id": id, "event": event, "at": format!("{at:.3}"), "text": text});
        if let Some(details) = details.as_object() {
            for (key, value) in details {
                body[key] = value.clone();
            }
        }
        Self {
            workspace: String::new(),
            webhook: String::new(),
            id,
            body: body.to_string(),
            created_at,
        }
    }
}

/// Queues the event for the webhooks of one workspace, or of all.
async fn announce(
    connection: &mut AnyConnection,
    workspace: Option<&str>,
    event: &str,
    text: String,
    details: Value,
) -> sqlx::Result<()> {
    let Delivery {
        id,
        body,
        created_at,
        ..
    } = Delivery::of(event, text, details);
    let sql = "INSERT INTO deliveries (workspace, webhook, id, body, created_at, due_at, error)
               SELECT workspace, name, $1, $2, $3, $3, '' FROM webhooks
               WHERE ($4 IS NULL OR workspace = $4) AND events LIKE $5";
    query(sql)
        .bind(id)
        .bind(body)
        .bind(created_at)
        .bind(workspace)
        .bind(format!("%{event}%"))
        .execute(connection)
        .await?;
    Ok(())
}

pub(super) async fn announce_ends(
    connection: &mut AnyConnection,
    ended: &[&StoredRun],
) -> sqlx::Result<()> {
    if ended.is_empty() {
        return Ok(());
    }
    let any_webhook = query("SELECT 1 FROM webhooks LIMIT 1")
        .fetch_optional(&mut *connection)
        .await?;
    if any_webhook.is_some() {
        for run in ended {
            announce_end(connection, run).await?;
        }
    }
    Ok(())
}

/// Skips children and builds, which their parents' events cover, and services that have not failed.
async fn announce_end(connection: &mut AnyConnection, run: &StoredRun) -> sqlx::Result<()> {
    let is_submitted = run.state.child_of.is_none()
        && !matches!(run.state.kind, RunKind::Build { .. })
        && !run.job.publishes();
    let Some(end) = &run.state.end else {
        return Ok(());
    };
    let has_failed = end.status == RunStatus::Failed;
    let is_service = run.job.keeper().is_some();
    if !is_submitted || (is_service && !has_failed) {
        return Ok(());
    }

    let name = &run.state.name;
    let status = end.status.name();
    let schedule = run.job.properties.get(super::SCHEDULE_PROPERTY);
    let details = json!({
        "workspace": run.workspace,
        "schedule": schedule,
        "run": {
            "name": name,
            "display_name": run.job.display_name,
            "experiment_name": run.job.experiment_name,
            "owner": run.owner,
            "compute": run.state.compute,
            "status": status,
            "exit_code": end.exit_code,
            "reason": end.reason,
        },
    });

    let workspace = Some(run.workspace.as_str());
    if has_failed
        && let Some(schedule) = schedule
        && runyard_spec::names::asset(schedule).is_ok()
    {
        let text = format!("The schedule {schedule} has failed, in the run {name}.");
        announce(
            connection,
            workspace,
            SCHEDULE_FAILED,
            text,
            details.clone(),
        )
        .await?;
    }
    let text = format!("The run {name} has ended: {status}.");
    announce(connection, workspace, RUN_ENDED, text, details).await
}

pub(super) async fn announce_lost(
    connection: &mut AnyConnection,
    LostNode { node, compute, why }: &LostNode,
) -> sqlx::Result<()> {
    let details = json!({"node": {"name": node, "compute": compute, "reason": why}});
    let text = format!("Node {node} of {compute} was lost: {why}.");
    announce(connection, None, NODE_LOST, text, details).await
}

impl Store {
    /// All of the workspace's webhooks, or the named one, each with its sealed address.
    pub async fn webhooks(
        &self,
        workspace: &str,
        name: Option<&str>,
    ) -> Result<Vec<(Webhook, Vec<u8>)>> {
        let sql = "SELECT spec, sealed FROM webhooks
                   WHERE workspace = $1 AND ($2 IS NULL OR name = $2) ORDER BY name";
        let rows: Vec<(Vec<u8>, Vec<u8>)> = query_as(sql)
            .bind(workspace)
            .bind(name)
            .fetch_all(&self.readers)
            .await?;
        rows.into_iter()
            .map(|(spec, sealed)| Ok((Webhook::decode(&spec[..])?, sealed)))
            .collect()
    }

    /// How many events wait for the webhook, and one of their errors.
    pub async fn backlog(&self, workspace: &str, webhook: &str) -> Result<(i64, String)> {
        let sql = "SELECT COUNT(*), COALESCE(MAX(error), '') FROM deliveries
                   WHERE workspace = $1 AND webhook = $2";
        Ok(query_as(sql)
            .bind(workspace)
            .bind(webhook)
            .fetch_one(&self.readers)
            .await?)
    }

    /// Events that wait are tried at once, since the address may have been mended.
    pub async fn put_webhook(
        &self,
        workspace: &str,
        webhook: &Webhook,
        sealed: &[u8],
    ) -> Result<()> {
        let sql = "INSERT INTO webhooks (workspace, name, events, spec, sealed)
                   VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT (workspace, name) DO UPDATE SET events = $3, spec = $4, sealed = $5";
        let insert = query(sql)
            .bind(workspace)
            .bind(&webhook.name)
            .bind(webhook.events.join(" "))
            .bind(webhook.encode_to_vec())
            .bind(sealed);
        self.write(insert).await?;
        let sql = "UPDATE deliveries SET due_at = 0 WHERE workspace = $1 AND webhook = $2";
        self.write(query(sql).bind(workspace).bind(&webhook.name))
            .await?;
        Ok(())
    }

    pub async fn delete_webhook(&self, workspace: &str, name: &str) -> Result<()> {
        let statement = query("DELETE FROM webhooks WHERE workspace = $1 AND name = $2")
            .bind(workspace)
            .bind(name);
        self.write(statement).await?;
        Ok(())
    }

    /// Each webhook that has events waiting, as its workspace and its name, with when the first is
    /// due.
    pub async fn next_deliveries(&self) -> Result<Vec<((String, String), i64)>> {
        let sql =
            "SELECT workspace, webhook, MIN(due_at) FROM deliveries GROUP BY workspace, webhook";
        let rows: Vec<(String, String, i64)> = query_as(sql).fetch_all(&self.readers).await?;
        Ok(rows
            .into_iter()
            .map(|(workspace, webhook, due_at)| ((workspace, webhook), due_at))
            .collect())
    }

    pub async fn due_deliveries(&self, workspace: &str, webhook: &str) -> Result<Vec<Delivery>> {
        let sql = "SELECT workspace, webhook, id, body, created_at FROM deliveries
                   WHERE workspace = $1 AND webhook = $2 AND due_at <= $3 ORDER BY due_at LIMIT 32";
        let rows = query_as(sql)
            .bind(workspace)
            .bind(webhook)
            .bind(unix_millis())
            .fetch_all(&self.readers)
            .await?;
        Ok(rows
            .into_iter()
            .map(|(workspace, webhook, id, body, created_at)| Delivery {
                workspace,
                webhook,
                id,
                body,
                created_at,
            })
            .collect())
    }

    /// `again` is the time of the next try and the last error. Without it, the delivery is removed.
    pub async fn settle_delivery(
        &self,
        delivery: &Delivery,
        again: Option<(i64, String)>,
    ) -> Result<()> {
        let for_delivery = |sql| {
            query(sql)
                .bind(&delivery.workspace)
                .bind(&delivery.webhook)
                .bind(&delivery.id)
        };
        let statement = match again {
            None => {
                let sql = "DELETE FROM deliveries
                           WHERE workspace = $1 AND webhook = $2 AND id = $3";
                for_delivery(sql)
            }
            Some((at, error)) => {
                let sql = "UPDATE deliveries SET due_at = $4, error = $5
                           WHERE workspace = $1 AND webhook = $2 AND id = $3";
                for_delivery(sql).bind(at).bind(error)
            }
        };
        self.write(statement).await?;
        Ok(())
    }
}
