//! Schedules.

use prost::Message;
use runyard_proto::Schedule;
use sqlx::{query, query_as};

use super::Store;
use crate::Result;

/// Names the schedule that submitted a run.
pub const SCHEDULE_PROPERTY: &str = "runyard.schedule";

impl Store {
    /// The schedules, each with its workspace. An absent name or workspace means all.
    pub async fn schedules(
        &self,
        workspace: Option<&str>,
        name: Option<&str>,
    ) -> Result<Vec<(String, Schedule)>> {
        let sql = "SELECT workspace, spec FROM schedules WHERE ($1 IS NULL OR workspace = $1)
                   AND ($2 IS NULL OR name = $2) ORDER BY name";
        let rows: Vec<(String, Vec<u8>)> = query_as(sql)
            .bind(workspace)
            .bind(name)
            .fetch_all(&self.readers)
            .await?;
        rows.into_iter()
            .map(|(workspace, spec)| Ok((workspace, Schedule::decode(spec.as_slice())?)))
            .collect()
    }

    pub async fn put_schedule(&self, workspace: &str, schedule: &Schedule) -> Result<()> {
        let sql = "INSERT INTO schedules (workspace, name, spec) VALUES ($1, $2, $3)
                   ON CONFLICT (workspace, name) DO UPDATE SET spec = $3";
        let statement = query(sql)
            .bind(workspace)
            .bind(&schedule.name)
            .bind(schedule.encode_to_vec());
        self.write(statement).await?;
        Ok(())
    }

    pub async fn delete_schedule(&self, workspace: &str, name: &str) -> Result<()> {
        let statement = query("DELETE FROM schedules WHERE workspace = $1 AND name = $2")
            .bind(workspace)
            .bind(name);
        self.write(statement).await?;
        Ok(())
    }
}
