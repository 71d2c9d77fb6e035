//! The content of artifacts that are sent and fetched over HTTP.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::Arc,
};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use runyard_mlflow::Error;
use runyard_proto::{File, blob};
use runyard_store::{
    blobs::{Blobs, Staged},
    disk_reserve::DiskReserve,
};
use runyard_text as text;

use super::{Result, Stored};

pub(crate) struct ArtifactFiles {
    pub reserve: Arc<DiskReserve>,
    pub blobs: Blobs,
}

impl ArtifactFiles {
    pub async fn receive(
        &self,
        workspace: &str,
        mut chunks: impl Stream<Item = std::result::Result<Bytes, impl Display>> + Unpin,
    ) -> Result<File> {
        let mut staged = tempfile::NamedTempFile::new_in(self.blobs.staging())?;
        let mut hasher = blake3::Hasher::new();

        while let Some(chunk) = chunks
            .try_next()
            .await
            .map_err(|error| Error::invalid(format!("the upload broke off: {error}")))?
        {
            self.reserve.require_room_for(chunk.len()).stored()?;
            hasher.update(&chunk);
            if hasher.count() > blob::MAX_FILE_BYTES {
                return Err(Error::invalid(format!(
                    "a file may be at most {}",
                    text::bytes(blob::MAX_FILE_BYTES)
                )));
            }
            let write = move || staged.write_all(&chunk).map(|()| staged);
            staged = tokio::task::spawn_blocking(write)
                .await
                .map_err(io::Error::from)??;
        }
        let file = File {
            hash: hasher.finalize().to_hex().to_string(),
            size: hasher.count(),
            ..File::default()
        };
        let staged = Staged::hashed(staged.into_temp_path(), file.hash.clone(), file.size);
        self.blobs.keep(vec![staged], workspace).await.stored()?;
        Ok(file)
    }

    pub fn read(
        self: &Arc<Self>,
        File { hash, size, .. }: File,
    ) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        let files = self.clone();
        let read = move |start: u64| {
            let files = files.clone();
            let hash = hash.clone();
            let end = size.min(start + blob::CHUNK_BYTES as u64);
            async move { files.blobs.read(&hash, start..end).await }
        };
        let starts = (0..size).step_by(blob::CHUNK_BYTES);
        stream::iter(starts).map(read).buffered(4)
    }
}
