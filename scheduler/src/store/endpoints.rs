//! Endpoints, each with its deployments.

use std::collections::BTreeMap;

use prost::Message;
use runyard_proto::{Content, ContentRole, Deployment, Endpoint, JobSpec, OnlineSettings};
use sqlx::{query, query_as};

use super::Store;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct EndpointRecord {
    #[prost(message, required, tag = "1")]
    pub endpoint: Endpoint,
    #[prost(btree_map = "string, message", tag = "2")]
    pub deployments: BTreeMap<String, DeploymentRecord>,
    /// By these a request is checked without opening the keys.
    #[prost(string, repeated, tag = "3")]
    pub key_hashes: Vec<String>,
    /// The primary and the secondary key, with a space between.
    #[prost(bytes = "vec", optional, tag = "4")]
    pub sealed: Option<Vec<u8>>,
    #[prost(message, repeated, tag = "5")]
    pub key_holders: Vec<KeyHolder>,
    /// Only whoever runs the scheduler has read its own keys. In store format 7, every member got those.
    #[prost(bool, tag = "6")]
    pub has_private_keys: bool,
}

/// Each user gets keys of their own, which end without anybody else's.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct KeyHolder {
    #[prost(string, tag = "1")]
    pub user: String,
    /// The ids of the tokens with which they were read.
    #[prost(string, repeated, tag = "2")]
    pub tokens: Vec<String>,
    /// The scheduler's key makes the primary and the secondary key of these.
    #[prost(string, repeated, tag = "3")]
    pub seeds: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    pub hashes: Vec<String>,
    /// Set once their holder's access has been taken away.
    #[prost(int64, optional, tag = "5")]
    pub ends_at: Option<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct DeploymentRecord {
    #[prost(message, required, tag = "1")]
    pub wanted: Revision,
    /// The last that was proven, until `wanted` is.
    #[prost(message, optional, tag = "2")]
    pub fallback: Option<Revision>,
    /// All the replicas of `wanted` have been ready at once.
    #[prost(bool, tag = "3")]
    pub is_proven: bool,
    /// Why `wanted` was given up.
    #[prost(string, tag = "4")]
    pub failure: String,
    /// It gets all the traffic once it is proven.
    #[prost(bool, tag = "5")]
    pub takes_over: bool,
    #[prost(bool, tag = "6")]
    pub is_deleting: bool,
    /// Each run's name, with its revision's number. A name is here before its run is submitted, so none is lost.
    #[prost(btree_map = "string, uint64", tag = "7")]
    pub replicas: BTreeMap<String, u64>,
    #[prost(string, tag = "8")]
    pub last_replica: String,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Revision {
    /// It changes when the replicas must.
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(message, required, tag = "2")]
    pub deployment: Deployment,
    /// A replica's, or a batch job without its data. A pipeline deployment's is empty.
    #[prost(message, required, tag = "3")]
    pub job: JobSpec,
}

impl DeploymentRecord {
    /// Its newest revision has neither served nor failed yet.
    pub fn is_rolling_out(&self) -> bool {
        !self.is_proven && self.failure.is_empty()
    }

    /// What its replicas should run.
    pub fn in_force(&self) -> Option<&Revision> {
        let revision = if self.failure.is_empty() {
            Some(&self.wanted)
        } else {
            self.fallback.as_ref()
        };
        revision.filter(|_| !self.is_deleting)
    }

    pub fn settings(&self) -> OnlineSettings {
        self.in_force()
            .unwrap_or(&self.wanted)
            .deployment
            .online()
            .cloned()
            .unwrap_or_default()
    }
}

impl EndpointRecord {
    pub fn give_all_to(&mut self, deployment: &str) {
        if self.endpoint.is_batch {
            self.endpoint.default_deployment = deployment.into();
        } else {
            self.endpoint.traffic = [(deployment.into(), 100)].into();
            self.endpoint.mirror_traffic.remove(deployment);
        }
    }

    pub(super) fn contents_mut(&mut self) -> Vec<(ContentRole, &mut Content)> {
        let revisions = self
            .deployments
            .values_mut()
            .flat_map(|it| it.fallback.iter_mut().chain([&mut it.wanted]));
        revisions
            .flat_map(|it| {
                it.deployment
                    .contents_mut()
                    .into_iter()
                    .chain(it.job.contents_mut())
            })
            .collect()
    }
}

impl Store {
    /// Each with its workspace.
    pub async fn endpoints(&self) -> anyhow::Result<Vec<(String, EndpointRecord)>> {
        let rows: Vec<(String, Vec<u8>, Option<Vec<u8>>)> =
            query_as("SELECT workspace, record, sealed FROM endpoints")
                .fetch_all(&self.readers)
                .await?;
        let decode = |(workspace, record, sealed): (_, Vec<u8>, _)| {
            Ok((
                workspace,
                EndpointRecord {
                    sealed,
                    ..EndpointRecord::decode(record.as_slice())?
                },
            ))
        };
        rows.into_iter().map(decode).collect()
    }

    pub async fn put_endpoint(
        &self,
        workspace: &str,
        record: &EndpointRecord,
    ) -> anyhow::Result<()> {
        let sql = "INSERT INTO endpoints (workspace, name, record, sealed) VALUES ($1, $2, $3, $4)
                   ON CONFLICT (workspace, name) DO UPDATE SET record = $3, sealed = $4";
        let rest = EndpointRecord {
            sealed: None,
            ..record.clone()
        }
        .encode_to_vec();
        let statement = query(sql)
            .bind(workspace)
            .bind(&record.endpoint.name)
            .bind(rest)
            .bind(record.sealed.clone());
        self.write(statement).await.map(drop)
    }

    pub async fn delete_endpoint(&self, workspace: &str, name: &str) -> anyhow::Result<()> {
        let sql = "DELETE FROM endpoints WHERE workspace = $1 AND name = $2";
        self.write(query(sql).bind(workspace).bind(name))
            .await
            .map(drop)
    }
}
