//! Compute instances.

use std::collections::BTreeMap;

use prost::Message;
use runyard_proto::Instance;
use sqlx::{query, query_scalar};

use super::Store;
use crate::Result;

#[derive(Clone, PartialEq, Message)]
pub struct InstanceRecord {
    /// Includes its `workspace` and its last `run`.
    #[prost(message, required, tag = "1")]
    pub instance: Instance,
    /// The run that the instance should be in, or empty if it should be off. Each start names a new
    /// run.
    #[prost(string, tag = "2")]
    pub wanted_run: String,
    /// The run that may be live. Stored before the run is submitted, so that no run is lost.
    #[prost(string, tag = "3")]
    pub live_run: String,
    /// Why the instance is off.
    #[prost(string, tag = "4")]
    pub note: String,
    #[prost(bool, tag = "5")]
    pub has_failed: bool,
    /// The manifests of saved home folders, by user.
    #[prost(btree_map = "string, string", tag = "6")]
    pub saved_homes: BTreeMap<String, String>,
    /// Its schedules have been acted on up to this time.
    #[prost(int64, tag = "7")]
    pub scheduled_until: i64,
    /// A scheduled stop has come while it had jobs.
    #[prost(bool, tag = "8")]
    pub stops_after_jobs: bool,
    /// Stored, so that an open tab finds the instance again after the scheduler's restart.
    #[prost(uint32, tag = "9")]
    pub page_port: u32,
    /// The expiry of the token with which the user last started the instance. The instance's token
    /// lasts no longer.
    #[prost(int64, optional, tag = "10")]
    pub signed_in_until: Option<i64>,
    /// The id of that user token. The instance's token is revoked with it.
    #[prost(string, optional, tag = "11")]
    pub signed_in_with: Option<String>,
}

impl InstanceRecord {
    pub fn name(&self) -> &str {
        self.instance
            .compute
            .as_ref()
            .map_or("", |compute| &compute.name)
    }

    pub fn user(&self) -> &str {
        self.instance
            .compute
            .as_ref()
            .map_or("", |compute| &compute.assigned_user)
    }
}

impl Store {
    pub async fn instances(&self) -> Result<Vec<InstanceRecord>> {
        let rows: Vec<Vec<u8>> = query_scalar("SELECT record FROM instances")
            .fetch_all(&self.readers)
            .await?;
        rows.iter()
            .map(|record| Ok(InstanceRecord::decode(record.as_slice())?))
            .collect()
    }

    pub async fn put_instance(&self, record: &InstanceRecord) -> Result<()> {
        let sql = "INSERT INTO instances (name, workspace, record) VALUES ($1, $2, $3)
                   ON CONFLICT (name) DO UPDATE SET record = $3";
        let statement = query(sql)
            .bind(record.name())
            .bind(&record.instance.workspace)
            .bind(record.encode_to_vec());
        self.write(statement).await?;
        Ok(())
    }

    pub async fn delete_instance(&self, name: &str) -> Result<()> {
        self.write(query("DELETE FROM instances WHERE name = $1").bind(name))
            .await?;
        Ok(())
    }
}
