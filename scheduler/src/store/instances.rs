//! Compute instances.

use std::collections::BTreeMap;

use prost::Message;
use runyard_proto::Instance;
use sqlx::{query, query_scalar};

use super::Store;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct InstanceRecord {
    /// With its `workspace`, and with its last `run`.
    #[prost(message, required, tag = "1")]
    pub instance: Instance,
    /// The run that it should be in, or empty if it should be off. Each start names a new one.
    #[prost(string, tag = "2")]
    pub wanted_run: String,
    /// The run that may be live. It is here before it is submitted, so none is lost.
    #[prost(string, tag = "3")]
    pub live_run: String,
    /// Why it is off.
    #[prost(string, tag = "4")]
    pub note: String,
    #[prost(bool, tag = "5")]
    pub has_failed: bool,
    /// Manifests, by user.
    #[prost(btree_map = "string, string", tag = "6")]
    pub saved_homes: BTreeMap<String, String>,
    /// Its schedules have been acted on up to this time.
    #[prost(int64, tag = "7")]
    pub scheduled_until: i64,
    /// A scheduled stop has come while it had jobs.
    #[prost(bool, tag = "8")]
    pub stops_after_jobs: bool,
    /// Kept, so that an open tab finds it again after the scheduler's restart.
    #[prost(uint32, tag = "9")]
    pub page_port: u32,
    /// When the token expires with which its user last started it. Its own lasts no longer.
    #[prost(int64, optional, tag = "10")]
    pub signed_in_until: Option<i64>,
    /// That token's id. Its own is revoked with it.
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
    pub async fn instances(&self) -> anyhow::Result<Vec<InstanceRecord>> {
        let rows: Vec<Vec<u8>> = query_scalar("SELECT record FROM instances")
            .fetch_all(&self.readers)
            .await?;
        rows.iter()
            .map(|record| Ok(InstanceRecord::decode(record.as_slice())?))
            .collect()
    }

    pub async fn put_instance(&self, record: &InstanceRecord) -> anyhow::Result<()> {
        let sql = "INSERT INTO instances (name, workspace, record) VALUES ($1, $2, $3)
                   ON CONFLICT (name) DO UPDATE SET record = $3";
        let statement = query(sql)
            .bind(record.name())
            .bind(&record.instance.workspace)
            .bind(record.encode_to_vec());
        self.write(statement).await.map(drop)
    }

    pub async fn delete_instance(&self, name: &str) -> anyhow::Result<()> {
        self.write(query("DELETE FROM instances WHERE name = $1").bind(name))
            .await
            .map(drop)
    }
}
