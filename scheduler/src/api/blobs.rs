//! The `Blobs` service, and checks on content that a specification refers to.

use std::io;

use prost::Message;
use runyard_proto::{blob::CHUNK_BYTES, blobs_server::Blobs, refusal::refuse, *};
use tokio::sync::mpsc;
use tonic::{Code, Request, Response, Status, Streaming};

use super::{Api, Reply, Stream};
use crate::error::{OrUnavailable, invalid};

/// An upload that breaks keeps what it committed, so the next one need not send it again.
const COMMIT_EVERY_BLOBS: usize = 2000;
const COMMIT_EVERY_BYTES: usize = 256 << 20;
/// About two million files.
const MAX_MANIFEST_BYTES: usize = 256 << 20;

#[tonic::async_trait]
impl Blobs for Api {
    type DownloadBlobsStream = Stream<BlobChunk>;

    async fn find_missing_blobs(&self, request: Request<FindMissingBlobsRequest>) -> Reply<FindMissingBlobsResponse> {
        let hashes = self.blobs.missing(request.into_inner().hashes).await.or_unavailable()?;
        Ok(Response::new(FindMissingBlobsResponse { hashes }))
    }

    async fn upload_blobs(&self, request: Request<Streaming<BlobChunk>>) -> Reply<UploadBlobsResponse> {
        let (sender, receiver) = mpsc::channel(4);
        let blobs = self.blobs.clone();
        let writing = tokio::task::spawn_blocking(move || write_chunks(&blobs, receiver));
        let mut chunks = request.into_inner();
        while let Some(chunk) = chunks.message().await?
            && sender.send(chunk).await.is_ok()
        {}
        drop(sender);
        writing.await.or_unavailable()??;
        Ok(Response::new(UploadBlobsResponse {}))
    }

    async fn download_blobs(&self, request: Request<DownloadBlobsRequest>) -> Reply<Self::DownloadBlobsStream> {
        let api = self.clone();
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            for hash in request.into_inner().hashes {
                let (mut offset, mut last) = (0, false);
                while !last {
                    let data = api.read_blob(&hash, offset, CHUNK_BYTES).await?;
                    offset += data.len() as u64;
                    last = data.len() < CHUNK_BYTES;
                    yield BlobChunk { hash: hash.clone(), data, last };
                }
            }
        })))
    }
}

fn write_chunks(blobs: &crate::blobs::Blobs, mut chunks: mpsc::Receiver<BlobChunk>) -> Result<(), Status> {
    let (mut staged, mut staged_bytes, mut current) = (Vec::new(), 0, None);
    while let Some(chunk) = chunks.blocking_recv() {
        let mut writer = current.take().map_or_else(|| blobs.writer(), Ok).or_unavailable()?;
        writer.write(&chunk.data).or_unavailable()?;
        staged_bytes += chunk.data.len();
        if !chunk.last {
            current = Some(writer);
            continue;
        }
        let blob = writer.finish();
        if blob.hash != chunk.hash {
            let hint = "a file may have changed while it was being uploaded; try again";
            return Err(refuse(Code::DataLoss, "uploaded content does not match its hash", hint));
        }
        staged.push(blob);
        if staged.len() >= COMMIT_EVERY_BLOBS || staged_bytes >= COMMIT_EVERY_BYTES {
            blobs.commit(std::mem::take(&mut staged)).or_unavailable()?;
            staged_bytes = 0;
        }
    }
    blobs.commit(staged).or_unavailable()?;
    current.map_or(Ok(()), |_| Err(invalid("the upload ended inside a blob")))
}

impl Api {
    async fn read_blob(&self, hash: &str, offset: u64, length: usize) -> Result<bytes::Bytes, Status> {
        match self.blobs.read(hash, offset, length).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(not_uploaded(hash)),
            read => read.or_unavailable(),
        }
    }

    pub(super) async fn require_blobs(&self, hashes: Vec<String>) -> Result<(), Status> {
        if hashes.is_empty() {
            return Ok(());
        }
        self.blobs.missing(hashes).await.or_unavailable()?.first().map_or(Ok(()), |hash| Err(not_uploaded(hash)))
    }

    /// Checks that the content has been uploaded whole. Returns how many files it has.
    pub(super) async fn check_content(&self, content: &Content) -> Result<usize, Status> {
        if content.manifest().is_empty() {
            let hint = "upload the files and a Manifest with Blobs.UploadBlobs, and give the manifest's hash";
            return Err(refuse(Code::InvalidArgument, "the scheduler cannot read the client's paths", hint));
        }
        let bytes = self.read_blob(content.manifest(), 0, MAX_MANIFEST_BYTES + 1).await?;
        if bytes.len() > MAX_MANIFEST_BYTES {
            return Err(invalid("a folder has more than about two million files; pack them into archives"));
        }
        let manifest = Manifest::decode(bytes)
            .map_err(|_| invalid(format!("the blob {} is not a manifest", content.manifest())))?;
        manifest.check().map_err(invalid)?;
        let count = manifest.files.len();
        self.require_blobs(manifest.files.into_iter().map(|file| file.hash).collect()).await?;
        Ok(count)
    }

    pub(super) async fn check_data(&self, data_type: DataType, content: &Content) -> Result<(), Status> {
        match self.check_content(content).await? {
            count if count != 1 && data_type == DataType::UriFile => Err(refuse(
                Code::InvalidArgument,
                format!("a uri_file is one file, but this has {count}"),
                "use `type: uri_folder`",
            )),
            _ => Ok(()),
        }
    }

    pub(super) async fn check_environment(&self, environment: &EnvironmentSpec) -> Result<(), Status> {
        for (_, content) in environment.clone().contents_mut() {
            self.check_content(content).await?;
        }
        Ok(())
    }
}

fn not_uploaded(hash: &str) -> Status {
    refuse(Code::NotFound, format!("there is no blob {hash}"), "upload it first")
}
