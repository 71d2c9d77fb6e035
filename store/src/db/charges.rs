//! What was used, by whom and when: a charge for each rank of an attempt and for each node.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use runyard_planner::{Attempt, NodeSpan, Request};
use runyard_proto::{NodeLife, unix_millis};
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, query_scalar};

use super::{
    Store, StoredRun,
    rows::{self, SqlValue},
};
use crate::Result;

#[derive(Serialize, Deserialize)]
pub struct Charge {
    pub id: String,
    pub compute: String,
    pub since: i64,
    pub until: i64,
    /// How much was held throughout.
    pub nodes: f64,
    pub gpus: f64,
    /// The price of a whole node for an hour.
    pub price: Option<f64>,
    pub charged: Charged,
    /// Only in a node's charge.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub why_released: String,
}

#[derive(Serialize, Deserialize)]
pub enum Charged {
    Run {
        workspace: String,
        user: String,
        experiment: String,
        run: String,
    },
    /// A slice is a part of a machine of another compute.
    Node { part_of: Option<(String, f64)> },
}

impl Charge {
    /// A charge for each rank that has held a share. A rank that still holds its share counts until
    /// now.
    pub fn of_attempt(
        run: &StoredRun,
        index: usize,
        attempt: &Attempt,
    ) -> impl Iterator<Item = Self> {
        let fraction = run
            .state
            .request()
            .and_then(Request::fraction)
            .map(|part| f64::from(part) / 1000.0);
        // Kubernetes picks a pod's GPUs, so only the request says how many it has.
        let asked = if let Some(Request::Share { gpus, .. }) = run.state.request() {
            gpus
        } else {
            0
        };
        let attempt_end = attempt.end.as_ref().map(|end| end.at);
        let run_id = run.state.id.0;

        let ranks = attempt.ranks.iter().enumerate();
        ranks
            .filter(|(_, rank)| rank.part > 0.0)
            .map(move |(number, rank)| {
                let id = if number > 0 {
                    format!("attempt {run_id} {index} {number}")
                } else {
                    format!("attempt {run_id} {index}")
                };
                let left_at = rank.left_at.or(attempt_end);
                Self {
                    id,
                    compute: run.state.compute.to_string(),
                    since: attempt.assigned_at.0,
                    until: left_at.map_or_else(unix_millis, |at| at.0),
                    nodes: rank.part,
                    gpus: fraction.unwrap_or(f64::from(asked).max(rank.gpus.len() as f64)),
                    price: rank.price,
                    why_released: String::new(),
                    charged: Charged::Run {
                        workspace: run.workspace.clone(),
                        user: run.owner.clone(),
                        experiment: run.job.experiment_name.clone(),
                        run: run.root().into(),
                    },
                }
            })
    }

    pub fn of_node(span: &NodeSpan) -> Self {
        Self {
            id: format!("node {} {}", span.node, span.since.0),
            compute: span.compute.to_string(),
            since: span.since.0,
            until: unix_millis(),
            nodes: 1.0,
            gpus: span.gpus.into(),
            price: span.price,
            why_released: span.why_released.clone(),
            charged: Charged::Node {
                part_of: span
                    .part_of
                    .as_ref()
                    .map(|(compute, part)| (compute.to_string(), *part)),
            },
        }
    }
}

/// An attempt that was given up can return, and end again later.
async fn put(connection: &mut AnyConnection, charges: Vec<Charge>) -> Result<()> {
    // One statement may not change a row twice.
    let mut rows = BTreeMap::new();
    for charge in &charges {
        let record = SqlValue::Text(Some(serde_json::to_string(charge)?));
        rows.insert(
            &charge.id,
            vec![charge.id.as_str().into(), charge.until.into(), record],
        );
    }
    let sql = "INSERT INTO charges (id, ended_at, record) VALUES ?
               ON CONFLICT (id)
               DO UPDATE SET ended_at = excluded.ended_at, record = excluded.record";
    let rows: Vec<_> = rows.into_values().collect();
    Ok(rows::execute(connection, sql, &rows).await?)
}

pub(super) async fn add_attempts(connection: &mut AnyConnection, runs: &[StoredRun]) -> Result<()> {
    let mut charges = Vec::new();
    for run in runs {
        for (index, attempt) in run.state.attempts.iter().enumerate() {
            if attempt.end.is_some() {
                charges.extend(Charge::of_attempt(run, index, attempt));
            }
        }
    }
    put(connection, charges).await
}

pub(super) async fn add_nodes(connection: &mut AnyConnection, spans: &[NodeSpan]) -> Result<()> {
    put(connection, spans.iter().map(Charge::of_node).collect()).await
}

impl Store {
    /// The compute's nodes that were released at `time` or later.
    pub async fn gone_nodes(&self, compute: &str, time: i64) -> Result<Vec<NodeLife>> {
        // The sum keeps the query on the ids' index, where nodes are few among the attempts.
        let sql = "SELECT record FROM charges
                   WHERE id >= 'node ' AND id < 'node!' AND ended_at + 0 >= $1";
        let mut rows = query_scalar::<_, String>(sql)
            .bind(time)
            .fetch(&self.readers);
        let mut nodes = Vec::new();
        while let Some(record) = rows.try_next().await? {
            let charge: Charge = serde_json::from_str(&record)?;
            if charge.compute == compute
                && let Some(name) = charge.id.split(' ').nth(1)
            {
                nodes.push(NodeLife {
                    name: name.into(),
                    created_at: charge.since,
                    gone_at: charge.until,
                    reason: charge.why_released,
                });
            }
        }
        Ok(nodes)
    }

    pub async fn charges_since(&self, time: i64, mut each: impl FnMut(Charge)) -> Result<()> {
        let mut rows = query_scalar::<_, String>("SELECT record FROM charges WHERE ended_at >= $1")
            .bind(time)
            .fetch(&self.readers);
        while let Some(record) = rows.try_next().await? {
            each(serde_json::from_str(&record)?);
        }
        Ok(())
    }
}
