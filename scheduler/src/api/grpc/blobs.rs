//! The `Blobs` service.

use std::sync::Arc;

use runyard_proto::*;
use tonic::{Request, Response, Streaming};

use super::{Reply, Stream, caller, reply, streamed};
use crate::services::blob_transfers::BlobTransfers;

pub(crate) struct BlobsApi {
    pub transfers: Arc<BlobTransfers>,
}

#[tonic::async_trait]
impl blobs_server::Blobs for BlobsApi {
    type DownloadBlobsStream = Stream<BlobChunk>;

    async fn find_missing_blobs(
        &self,
        request: Request<FindMissingBlobsRequest>,
    ) -> Reply<FindMissingBlobsResponse> {
        let caller = caller::of(&request)?;
        let request = request.into_inner();
        reply(self.transfers.find_missing(&caller, request).await)
    }

    async fn find_manifest(
        &self,
        request: Request<FindManifestRequest>,
    ) -> Reply<FindManifestResponse> {
        let caller = caller::of(&request)?;
        let request = request.into_inner();
        reply(self.transfers.find_manifest(&caller, request).await)
    }

    async fn upload_blobs(
        &self,
        request: Request<Streaming<BlobChunk>>,
    ) -> Reply<UploadBlobsResponse> {
        let caller = caller::of(&request)?;
        Ok(Response::new(
            self.transfers.upload(&caller, request.into_inner()).await?,
        ))
    }

    async fn download_blobs(
        &self,
        request: Request<DownloadBlobsRequest>,
    ) -> Reply<Self::DownloadBlobsStream> {
        let caller = caller::of(&request)?;
        Ok(streamed(
            self.transfers
                .download(&caller, request.into_inner())
                .await?,
        ))
    }
}
