//! Immutable content in a folder, named by hash. A blob that is visible is whole and durable.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use runyard_proto::blob;
use tempfile::{NamedTempFile, TempPath};

/// Above this many files, one sync of the file system is cheaper than one for each.
const SYNC_EACH_UP_TO: usize = 16;

#[derive(Clone)]
pub(crate) struct Blobs {
    root: Arc<Path>,
}

pub(crate) struct BlobWriter {
    file: NamedTempFile,
    hasher: blake3::Hasher,
}

/// Written, but neither durable nor visible yet.
pub(crate) struct StagedBlob {
    pub hash: String,
    path: TempPath,
}

impl BlobWriter {
    pub fn write(&mut self, data: &[u8]) -> io::Result<()> {
        self.hasher.update(data);
        self.file.write_all(data)
    }

    pub fn finish(self) -> StagedBlob {
        StagedBlob { hash: self.hasher.finalize().to_hex().to_string(), path: self.file.into_temp_path() }
    }
}

impl Blobs {
    pub fn open(root: PathBuf) -> io::Result<Self> {
        let blobs = Self { root: root.into() };
        if blobs.staging().exists() {
            fs::remove_dir_all(blobs.staging())?;
        }
        fs::create_dir_all(blobs.staging())?;
        Ok(blobs)
    }

    fn staging(&self) -> PathBuf {
        self.root.join("staging")
    }

    fn path(&self, hash: &str) -> io::Result<PathBuf> {
        if !blob::is_hash(hash) {
            return Err(io::Error::new(io::ErrorKind::NotFound, "that is not a hash"));
        }
        Ok(self.root.join(&hash[..2]).join(hash))
    }

    /// Blocks.
    pub fn writer(&self) -> io::Result<BlobWriter> {
        Ok(BlobWriter { file: NamedTempFile::new_in(self.staging())?, hasher: blake3::Hasher::new() })
    }

    /// Blocks.
    pub fn commit(&self, staged: Vec<StagedBlob>) -> io::Result<()> {
        let sync = |paths: &[&Path]| match paths.len() {
            0..=SYNC_EACH_UP_TO => paths.iter().try_for_each(|path| fs::File::open(path)?.sync_all()),
            _ => Ok(rustix::fs::syncfs(fs::File::open(&self.root)?)?),
        };
        sync(&staged.iter().map(|blob| &*blob.path).collect::<Vec<_>>())?;
        let mut folders = BTreeSet::new();
        for StagedBlob { hash, path } in staged {
            let folder = self.root.join(&hash[..2]);
            if !folder.exists() {
                fs::create_dir_all(&folder)?;
                folders.insert(self.root.to_path_buf());
            }
            path.persist(folder.join(hash))?;
            folders.insert(folder);
        }
        sync(&folders.iter().map(PathBuf::as_path).collect::<Vec<_>>())
    }

    /// Returns the hash.
    pub async fn put(&self, data: Bytes) -> io::Result<String> {
        self.blocking(move |blobs| {
            let mut writer = blobs.writer()?;
            writer.write(&data)?;
            let staged = writer.finish();
            let hash = staged.hash.clone();
            blobs.commit(vec![staged]).map(|()| hash)
        })
        .await
    }

    pub async fn missing(&self, mut hashes: Vec<String>) -> io::Result<Vec<String>> {
        self.blocking(move |blobs| {
            hashes.retain(|hash| !blobs.path(hash).is_ok_and(|path| path.exists()));
            Ok(hashes)
        })
        .await
    }

    /// Up to `length` bytes. Fewer means that the blob ends there.
    pub async fn read(&self, hash: &str, offset: u64, length: usize) -> io::Result<Bytes> {
        let path = self.path(hash)?;
        self.blocking(move |_| {
            let mut file = fs::File::open(path)?;
            let mut data = Vec::with_capacity(length.min(file.metadata()?.len() as usize));
            file.seek(io::SeekFrom::Start(offset))?;
            file.take(length as u64).read_to_end(&mut data)?;
            Ok(data.into())
        })
        .await
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let blobs = self.clone();
        tokio::task::spawn_blocking(move || work(blobs)).await?
    }
}
