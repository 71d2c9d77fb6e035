//! MLflow calls that only the scheduler can answer. While it is away they wait, and do not fail.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use axum::{
    body::Body,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use runyard_client::{BlobSource, Connection, upload_blobs};
use runyard_mlflow::Error;
use runyard_proto::{MlflowCall, MlflowReply, blob::CHUNK_BYTES};
use tokio_util::io::ReaderStream;

use super::Spool;
use crate::{cache::Cache, retry::retry_forever};

pub(crate) struct Forwarder {
    pub cache: Cache,
    pub connection: Connection,
}

impl Forwarder {
    /// `upload` holds the content of the call's file, if it has one.
    pub(super) async fn forward(
        &self,
        spool: &Spool,
        mut call: MlflowCall,
        upload: Option<&Path>,
    ) -> Result<MlflowReply, Error> {
        // A script reads back what it has logged, and registers the files that it has just put.
        spool.drained().await;
        call.idempotency_key = format!("{:032x}", rand::random::<u128>());
        let mut blobs = BTreeMap::new();
        if let (Some(file), Some(path)) = (&call.file, upload) {
            let source = BlobSource::File {
                path: path.into(),
                size: file.size,
            };
            blobs.insert(file.hash.clone(), source);
        }
        let has_tried = AtomicBool::new(false);
        let send = || async {
            let call = MlflowCall {
                is_repeat: has_tried.swap(true, Ordering::Relaxed),
                ..call.clone()
            };
            upload_blobs(&self.connection, &blobs, Arc::new(|_, _| ())).await?;
            let reply = self.connection.agents().call_mlflow(call).await?;
            anyhow::Ok(reply.into_inner())
        };
        retry_forever(send).await.map_err(failed)
    }

    /// A file comes through the node's cache, so a model that many jobs load is fetched once.
    pub(super) async fn respond(&self, reply: MlflowReply) -> Result<Response, Error> {
        let Some(file) = reply.file else {
            let status =
                StatusCode::from_u16(reply.status as u16).unwrap_or(StatusCode::BAD_GATEWAY);
            return Ok((
                status,
                [(header::CONTENT_TYPE, "application/json")],
                reply.json,
            )
                .into_response());
        };
        self.cache
            .fetch(
                &self.connection,
                std::slice::from_ref(&file),
                Arc::new(|_, _| ()),
            )
            .await
            .map_err(failed)?;
        let content = ReaderStream::with_capacity(
            tokio::fs::File::open(self.cache.blob(&file)).await?,
            CHUNK_BYTES,
        );
        Ok((
            [(header::CONTENT_LENGTH, file.size)],
            Body::from_stream(content),
        )
            .into_response())
    }
}

fn failed(error: anyhow::Error) -> Error {
    Error::internal(format!("{error:#}"))
}
