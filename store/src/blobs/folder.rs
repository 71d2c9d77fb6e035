//! Blobs in a folder.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Read, Seek, Write},
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use tempfile::{NamedTempFile, TempPath};

use super::backend::{Backend, MARKER, Staged, hash_at, path_of};

/// Above this many files, one sync of the file system is cheaper than one for each.
const SYNC_EACH_UP_TO: usize = 16;

#[derive(Clone)]
pub(super) struct Folder {
    root: PathBuf,
    staging: PathBuf,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            staging: root.join("staging"),
        }
    }

    fn sync(&self, paths: &[&Path]) -> io::Result<()> {
        if paths.len() > SYNC_EACH_UP_TO {
            rustix::fs::syncfs(fs::File::open(&self.root)?)?;
        } else {
            for path in paths {
                fs::File::open(path)?.sync_all()?;
            }
        }
        Ok(())
    }

    /// Moves each file to its path relative to the root, durably.
    fn move_in(&self, files: Vec<(TempPath, String)>) -> io::Result<()> {
        let staged_paths: Vec<&Path> = files.iter().map(|(staged, _)| &**staged).collect();
        self.sync(&staged_paths)?;

        let mut folders = BTreeSet::new();
        for (staged, relative) in files {
            let target = self.root.join(relative);
            let folder = target.parent().unwrap_or(&self.root).to_owned();
            if !folder.exists() {
                fs::create_dir_all(&folder)?;
                folders.insert(self.root.clone());
            }
            staged.persist(target)?;
            folders.insert(folder);
        }
        let folders: Vec<_> = folders.iter().map(PathBuf::as_path).collect();
        self.sync(&folders)
    }

    async fn write(&self, relative: String, data: Bytes) -> io::Result<()> {
        self.blocking(move |folder| {
            let mut file = NamedTempFile::new_in(&folder.staging)?;
            file.write_all(&data)?;
            folder.move_in(vec![(file.into_temp_path(), relative)])
        })
        .await
    }

    fn list_prefix(&self, prefix: &str) -> io::Result<Vec<io::Result<(String, i64)>>> {
        let Some(entries) = if_found(fs::read_dir(self.root.join(prefix)))? else {
            return Ok(Vec::new());
        };
        let describe = |entry: fs::DirEntry| {
            let hash = hash_at(&format!("{prefix}/{}", entry.file_name().to_str()?))?;
            Some((hash, entry.metadata().ok()?.mtime() * 1000))
        };
        Ok(entries
            .filter_map(|entry| entry.map(describe).transpose())
            .collect())
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let folder = self.clone();
        tokio::task::spawn_blocking(move || work(folder)).await?
    }
}

pub(super) fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

#[async_trait]
impl Backend for Folder {
    fn staging(&self) -> &Path {
        &self.staging
    }

    async fn keep(&self, mut blobs: Vec<Staged>) -> io::Result<()> {
        self.blocking(move |folder| {
            let mut files = Vec::new();
            // Held until the files have been moved.
            let mut locks = Vec::new();
            for Staged {
                hash, path, lock, ..
            } in blobs.drain(..)
            {
                files.push((path, path_of(&hash)?));
                locks.push(lock);
            }
            folder.move_in(files)
        })
        .await
    }

    async fn put(&self, hash: &str, data: Bytes) -> io::Result<()> {
        self.write(path_of(hash)?, data).await
    }

    async fn read(&self, hash: &str, range: Range<u64>) -> io::Result<Bytes> {
        let path = self.root.join(path_of(hash)?);
        self.blocking(move |_| {
            let mut file = fs::File::open(path)?;
            let length = range
                .end
                .min(file.metadata()?.len())
                .saturating_sub(range.start);
            let mut data = Vec::with_capacity(length as usize);
            file.seek(io::SeekFrom::Start(range.start))?;
            file.take(length).read_to_end(&mut data)?;
            Ok(data.into())
        })
        .await
    }

    async fn has(&self, hash: &str) -> io::Result<bool> {
        tokio::fs::try_exists(self.root.join(path_of(hash)?)).await
    }

    async fn delete(&self, hashes: Vec<String>) -> io::Result<()> {
        self.blocking(move |folder| {
            for hash in &hashes {
                let path = folder.root.join(path_of(hash)?);
                if_found(fs::remove_file(path))?;
            }
            Ok(())
        })
        .await
    }

    fn list(&self) -> BoxStream<'static, io::Result<(String, i64)>> {
        let folder = self.clone();
        let list = move |prefix: u8| {
            let folder = folder.clone();
            async move {
                folder
                    .blocking(move |folder| folder.list_prefix(&format!("{prefix:02x}")))
                    .await
            }
        };
        stream::iter(0..=u8::MAX)
            .then(list)
            .map_ok(stream::iter)
            .try_flatten()
            .boxed()
    }

    async fn marker(&self) -> io::Result<Option<String>> {
        if_found(tokio::fs::read_to_string(self.root.join(MARKER)).await)
    }

    async fn set_marker(&self, text: &str) -> io::Result<()> {
        self.write(MARKER.into(), Bytes::from(text.to_owned()))
            .await
    }
}
