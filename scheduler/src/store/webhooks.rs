//! Webhooks, and the events that wait for them.

use prost::Message;
use runyard_planner::{LostNode, RunKind};
use runyard_proto::{RunStatus, Webhook, unix_millis};
use serde_json::{Value, json};
use sqlx::{AnyConnection, query, query_as};

use super::{Store, StoredRun};

const RUN_ENDED: &str = "run.ended";
const NODE_LOST: &str = "node.lost";
const SCHEDULE_FAILED: &str = "schedule.failed";
pub(crate) const EVENTS: [&str; 3] = [RUN_ENDED, NODE_LOST, SCHEDULE_FAILED];

pub(crate) struct Delivery {
    pub workspace: String,
    pub webhook: String,
    pub id: String,
    pub body: String,
    pub created_at: i64,
}

impl Delivery {
    /// `text` is what chat programs show, so it holds nothing but names and Runyard's own words.
    pub fn of(event: &str, text: String, details: Value) -> Self {
        let (id, created_at) = (format!("{:032x}", rand::random::<u128>()), unix_millis());
        let at = jiff::Timestamp::from_millisecond(created_at).unwrap_or_default();
        let mut body = json!({"id": id, "event": event, "at": format!("{at:.3}"), "text": text});
        details
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| body[key] = value.clone());
        Self {
            workspace: String::new(),
            webhook: String::new(),
            id,
            body: body.to_string(),
            created_at,
        }
    }
}

/// To the webhooks of one workspace, or of all.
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
               SELECT workspace, name, $1, $2, $3, $3, '' FROM webhooks WHERE ($4 IS NULL OR workspace = $4) AND events LIKE $5";
    query(sql)
        .bind(id)
        .bind(body)
        .bind(created_at)
        .bind(workspace)
        .bind(format!("%{event}%"))
        .execute(connection)
        .await
        .map(drop)
}

pub(super) async fn announce_ends(
    connection: &mut AnyConnection,
    ended: &[&StoredRun],
) -> sqlx::Result<()> {
    if !ended.is_empty()
        && query("SELECT 1 FROM webhooks LIMIT 1")
            .fetch_optional(&mut *connection)
            .await?
            .is_some()
    {
        for run in ended {
            announce_end(connection, run).await?;
        }
    }
    Ok(())
}

/// Children and builds are left out: their parents' ends tell of them. So is a service, unless it has failed.
async fn announce_end(connection: &mut AnyConnection, run: &StoredRun) -> sqlx::Result<()> {
    let is_submitted = run.state.child_of.is_none()
        && !matches!(run.state.kind, RunKind::Build { .. })
        && !run.job.publishes();
    let is_news = |status| run.job.keeper().is_none() || status == RunStatus::Failed;
    let Some(end) = run
        .state
        .end
        .as_ref()
        .filter(|end| is_submitted && is_news(end.status))
    else {
        return Ok(());
    };
    let (name, status, schedule) = (
        &run.state.name,
        end.status.name(),
        run.job.properties.get(super::SCHEDULE_PROPERTY),
    );
    let details = json!({"workspace": run.workspace, "schedule": schedule, "run": {
        "name": name, "display_name": run.job.display_name, "experiment_name": run.job.experiment_name, "owner": run.owner,
        "compute": run.state.compute, "status": status, "exit_code": end.exit_code, "reason": end.reason,
    }});
    let schedule = schedule.filter(|schedule| runyard_spec::names::asset(schedule).is_ok());
    if let Some(schedule) = schedule.filter(|_| end.status == RunStatus::Failed) {
        let text = format!("The schedule {schedule} has failed, in the run {name}.");
        announce(
            connection,
            Some(&run.workspace),
            SCHEDULE_FAILED,
            text,
            details.clone(),
        )
        .await?;
    }
    announce(
        connection,
        Some(&run.workspace),
        RUN_ENDED,
        format!("The run {name} has ended: {status}."),
        details,
    )
    .await
}

pub(super) async fn announce_lost(
    connection: &mut AnyConnection,
    LostNode { node, compute, why }: &LostNode,
) -> sqlx::Result<()> {
    let details = json!({"node": {"name": node, "compute": compute, "reason": why}});
    announce(
        connection,
        None,
        NODE_LOST,
        format!("Node {node} of {compute} was lost: {why}."),
        details,
    )
    .await
}

impl Store {
    /// Every one, or the named one, each with its sealed address.
    pub async fn webhooks(
        &self,
        workspace: &str,
        name: Option<&str>,
    ) -> anyhow::Result<Vec<(Webhook, Vec<u8>)>> {
        let sql = "SELECT spec, sealed FROM webhooks WHERE workspace = $1 AND ($2 IS NULL OR name = $2) ORDER BY name";
        let rows: Vec<(Vec<u8>, Vec<u8>)> = query_as(sql)
            .bind(workspace)
            .bind(name)
            .fetch_all(&self.readers)
            .await?;
        rows.into_iter()
            .map(|(spec, sealed)| Ok((Webhook::decode(&spec[..])?, sealed)))
            .collect()
    }

    /// How many events wait for it, and one of their errors.
    pub async fn backlog(&self, workspace: &str, webhook: &str) -> anyhow::Result<(i64, String)> {
        let sql = "SELECT COUNT(*), COALESCE(MAX(error), '') FROM deliveries WHERE workspace = $1 AND webhook = $2";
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
    ) -> anyhow::Result<()> {
        let sql = "INSERT INTO webhooks (workspace, name, events, spec, sealed) VALUES ($1, $2, $3, $4, $5)
                   ON CONFLICT (workspace, name) DO UPDATE SET events = $3, spec = $4, sealed = $5";
        let insert = query(sql)
            .bind(workspace)
            .bind(&webhook.name)
            .bind(webhook.events.join(" "));
        self.write(insert.bind(webhook.encode_to_vec()).bind(sealed))
            .await?;
        let sql = "UPDATE deliveries SET due_at = 0 WHERE workspace = $1 AND webhook = $2";
        self.write(query(sql).bind(workspace).bind(&webhook.name))
            .await
            .map(drop)
    }

    pub async fn delete_webhook(&self, workspace: &str, name: &str) -> anyhow::Result<()> {
        self.write(
            query("DELETE FROM webhooks WHERE workspace = $1 AND name = $2")
                .bind(workspace)
                .bind(name),
        )
        .await
        .map(drop)
    }

    /// Each webhook that has events waiting, as its workspace and its name, with when the first is due.
    pub async fn next_deliveries(&self) -> anyhow::Result<Vec<((String, String), i64)>> {
        let sql =
            "SELECT workspace, webhook, MIN(due_at) FROM deliveries GROUP BY workspace, webhook";
        let rows: Vec<(String, String, i64)> = query_as(sql).fetch_all(&self.readers).await?;
        Ok(rows
            .into_iter()
            .map(|(workspace, webhook, due_at)| ((workspace, webhook), due_at))
            .collect())
    }

    pub async fn due_deliveries(
        &self,
        workspace: &str,
        webhook: &str,
    ) -> anyhow::Result<Vec<Delivery>> {
        let sql = "SELECT workspace, webhook, id, body, created_at FROM deliveries
                   WHERE workspace = $1 AND webhook = $2 AND due_at <= $3 ORDER BY due_at LIMIT 32";
        let rows = query_as(sql)
            .bind(workspace)
            .bind(webhook)
            .bind(unix_millis())
            .fetch_all(&self.readers)
            .await?
            .into_iter();
        Ok(rows
            .map(|(workspace, webhook, id, body, created_at)| Delivery {
                workspace,
                webhook,
                id,
                body,
                created_at,
            })
            .collect())
    }

    /// With no next time and error, it is removed.
    pub async fn settle_delivery(
        &self,
        delivery: &Delivery,
        again: Option<(i64, String)>,
    ) -> anyhow::Result<()> {
        let about = |sql| {
            query(sql)
                .bind(&delivery.workspace)
                .bind(&delivery.webhook)
                .bind(&delivery.id)
        };
        let statement = match again {
            None => about("DELETE FROM deliveries WHERE workspace = $1 AND webhook = $2 AND id = $3"),
            Some((at, error)) => {
                about("UPDATE deliveries SET due_at = $4, error = $5 WHERE workspace = $1 AND webhook = $2 AND id = $3")
                    .bind(at)
                    .bind(error)
            }
        };
        self.write(statement).await.map(drop)
    }
}
