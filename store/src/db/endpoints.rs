//! Endpoints, each with its deployments.

use std::collections::BTreeMap;

use prost::Message;
use runyard_proto::{Content, ContentRole, Deployment, Endpoint, JobSpec, OnlineSettings};
use sqlx::{query, query_as};

use super::Store;
use crate::Result;

#[derive(Clone, PartialEq, Message)]
pub struct EndpointRecord {
    #[prost(message, required, tag = "1")]
    pub endpoint: Endpoint,
    #[prost(btree_map = "string, message", tag = "2")]
    pub deployments: BTreeMap<String, DeploymentRecord>,
    /// These let a request be checked without decrypting the keys.
    #[prost(string, repeated, tag = "3")]
    pub key_hashes: Vec<String>,
    /// The primary and the secondary key, with a space between.
    #[prost(bytes = "vec", optional, tag = "4")]
    pub sealed: Option<Vec<u8>>,
    #[prost(message, repeated, tag = "5")]
    pub key_holders: Vec<KeyHolder>,
    /// Only the scheduler's operator has read the endpoint's own keys. In store format 7, every
    /// member got them.
    #[prost(bool, tag = "6")]
    pub has_private_keys: bool,
}

/// Each user gets keys of their own, which can be revoked without affecting anybody else's.
#[derive(Clone, PartialEq, Message)]
pub struct KeyHolder {
    #[prost(string, tag = "1")]
    pub user: String,
    /// The ids of the tokens with which the keys were read.
    #[prost(string, repeated, tag = "2")]
    pub tokens: Vec<String>,
    /// The primary and the secondary key are derived from these and the scheduler's key.
    #[prost(string, repeated, tag = "3")]
    pub seeds: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    pub hashes: Vec<String>,
    /// Set once the user's access has been revoked.
    #[prost(int64, optional, tag = "5")]
    pub ends_at: Option<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct DeploymentRecord {
    #[prost(message, required, tag = "1")]
    pub wanted: Revision,
    /// The last proven revision, kept until `wanted` is proven.
    #[prost(message, optional, tag = "2")]
    pub fallback: Option<Revision>,
    /// All the replicas of `wanted` have been ready at once.
    #[prost(bool, tag = "3")]
    pub is_proven: bool,
    /// Why `wanted` was given up.
    #[prost(string, tag = "4")]
    pub failure: String,
    /// The deployment gets all the traffic once it is proven.
    #[prost(bool, tag = "5")]
    pub takes_over: bool,
    #[prost(bool, tag = "6")]
    pub is_deleting: bool,
    /// Each run's name, with its revision's number. A name is here before its run is submitted, so
    /// none is lost.
    #[prost(btree_map = "string, uint64", tag = "7")]
    pub replicas: BTreeMap<String, u64>,
    #[prost(string, tag = "8")]
    pub last_replica: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Revision {
    /// Changes whenever the replicas must be replaced.
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(message, required, tag = "2")]
    pub deployment: Deployment,
    /// A replica's job, or a batch job without its data. Empty for a pipeline deployment.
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
        if self.is_deleting {
            None
        } else if self.failure.is_empty() {
            Some(&self.wanted)
        } else {
            self.fallback.as_ref()
        }
    }

    pub(super) fn revisions_mut(&mut self) -> impl Iterator<Item = &mut Revision> {
        self.fallback.iter_mut().chain([&mut self.wanted])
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
        let mut contents = Vec::new();
        for deployment in self.deployments.values_mut() {
            for revision in deployment.revisions_mut() {
                contents.extend(revision.deployment.contents_mut());
                contents.extend(revision.job.contents_mut());
            }
        }
        contents
    }
}

impl Store {
    /// Every endpoint, with its workspace.
    pub async fn endpoints(&self) -> Result<Vec<(String, EndpointRecord)>> {
        let rows: Vec<(String, Vec<u8>, Option<Vec<u8>>)> =
            query_as("SELECT workspace, record, sealed FROM endpoints")
                .fetch_all(&self.readers)
                .await?;
        let decode = |(workspace, record, sealed): (_, Vec<u8>, _)| {
            let record = EndpointRecord::decode(record.as_slice())?;
            Ok((workspace, EndpointRecord { sealed, ..record }))
        };
        rows.into_iter().map(decode).collect()
    }

    pub async fn put_endpoint(&self, workspace: &str, record: &EndpointRecord) -> Result<()> {
        let sql = "INSERT INTO endpoints (workspace, name, record, sealed) VALUES ($1, $2, $3, $4)
                   ON CONFLICT (workspace, name) DO UPDATE SET record = $3, sealed = $4";
        let without_keys = EndpointRecord {
            sealed: None,
            ..record.clone()
        };
        let statement = query(sql)
            .bind(workspace)
            .bind(&record.endpoint.name)
            .bind(without_keys.encode_to_vec())
            .bind(record.sealed.clone());
        self.write(statement).await?;
        Ok(())
    }

    pub async fn delete_endpoint(&self, workspace: &str, name: &str) -> Result<()> {
        let sql = "DELETE FROM endpoints WHERE workspace = $1 AND name = $2";
        self.write(query(sql).bind(workspace).bind(name)).await?;
        Ok(())
    }
}
