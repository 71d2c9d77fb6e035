//! A blob on its way into a folder. What has arrived of a large one outlives the connection and the process.

use std::{
    fs,
    io::{self, Read, Seek, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use runyard_proto::blob;
use tempfile::{NamedTempFile, TempPath};

/// A smaller blob is sent again whole.
pub const RESUMABLE_BYTES: u64 = 8 << 20;

pub struct IncomingBlob {
    hash: String,
    file: fs::File,
    location: Location,
    hasher: blake3::Hasher,
}

enum Location {
    /// Named after the hash, and locked by whoever writes it.
    Resumable(PathBuf),
    Temporary(TempPath),
}

/// Where what has arrived of large blobs is kept.
#[derive(Clone, Copy)]
pub struct Staging<'a> {
    folder: &'a Path,
    sender: &'a str,
}

impl<'a> Staging<'a> {
    /// For a folder that several senders share. No sender can resume from another's part, and so obtain the whole blob.
    pub fn of_sender(folder: &'a Path, sender: &'a str) -> Self {
        Self { folder, sender }
    }

    fn partial_path(self, hash: &str) -> PathBuf {
        match self.sender {
            "" => self.folder.join(format!("{hash}.partial")),
            sender => self.folder.join(format!(
                "{hash}.{:.16}.partial",
                blob::hash(sender.as_bytes())
            )),
        }
    }
}

impl<'a, P: AsRef<Path> + ?Sized> From<&'a P> for Staging<'a> {
    fn from(folder: &'a P) -> Self {
        Self {
            folder: folder.as_ref(),
            sender: "",
        }
    }
}

impl IncomingBlob {
    /// How much an earlier transfer has left.
    pub fn arrived<'a>(staging: impl Into<Staging<'a>>, hash: &str) -> u64 {
        if !blob::is_hash(hash) {
            return 0;
        }
        let path = staging.into().partial_path(hash);
        fs::metadata(path).map_or(0, |metadata| metadata.len())
    }

    /// Resumes from up to `max_resumed` bytes of an earlier transfer, unless that transfer is still running. See [`Self::length`].
    pub fn begin<'a>(
        staging: impl Into<Staging<'a>>,
        hash: &str,
        size: u64,
        max_resumed: u64,
    ) -> io::Result<Self> {
        let staging = staging.into();
        let mut hasher = blake3::Hasher::new();
        if size >= RESUMABLE_BYTES && blob::is_hash(hash) {
            let path = staging.partial_path(hash);
            let mut file = fs::File::options()
                .create(true)
                .truncate(false)
                .read(true)
                .write(true)
                .open(&path)?;
            let is_locked = file.try_lock().is_ok();
            let inode = file.metadata()?.ino();
            // The last holder may have moved it into place since it was opened.
            if is_locked && fs::metadata(&path).is_ok_and(|named| named.ino() == inode) {
                hasher.update_reader(Read::by_ref(&mut file).take(max_resumed.min(size)))?;
                file.set_len(hasher.count())?;
                file.seek(io::SeekFrom::End(0))?;
                return Ok(Self {
                    hash: hash.into(),
                    file,
                    location: Location::Resumable(path),
                    hasher,
                });
            }
        }
        let (file, path) = NamedTempFile::new_in(staging.folder)?.into_parts();
        Ok(Self {
            hash: hash.into(),
            file,
            location: Location::Temporary(path),
            hasher,
        })
    }

    pub fn hash(&self) -> &str {
        &self.hash
    }

    pub fn file(&self) -> &fs::File {
        &self.file
    }

    pub fn length(&self) -> u64 {
        self.hasher.count()
    }

    pub fn write(&mut self, data: &[u8]) -> io::Result<()> {
        if let Err(error) = self.file.write_all(data) {
            if let Location::Resumable(path) = &self.location {
                // The partial file would keep a full disk full.
                let _ = fs::remove_file(path);
            }
            return Err(error);
        }
        self.hasher.update(data);
        Ok(())
    }

    /// `None` if the content does not match the hash. The file is then removed.
    pub fn finish(self) -> io::Result<Option<NamedTempFile>> {
        let path = match self.location {
            Location::Resumable(path) => TempPath::try_from_path(path)?,
            Location::Temporary(path) => path,
        };
        let matches = self.hasher.finalize().to_hex().as_str() == self.hash;
        let file = NamedTempFile::from_parts(self.file, path);
        Ok(matches.then_some(file))
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_large_blob_goes_on_where_it_broke_off_but_has_one_writer_at_a_time() {
        let folder = tempfile::tempdir().unwrap();
        let data = vec![7; RESUMABLE_BYTES as usize];
        let hash = blob::hash(&data);
        let begin =
            || IncomingBlob::begin(folder.path(), &hash, RESUMABLE_BYTES, u64::MAX).unwrap();
        let mut first = begin();
        first.write(&data[..1000]).unwrap();
        assert_eq!(begin().length(), 0);
        drop(first);

        // A process that another test is starting shares the lock until it executes its program.
        let deadline = Instant::now() + Duration::from_secs(60);
        let mut second = begin();
        while second.length() == 0 && Instant::now() < deadline {
            second = begin();
        }
        assert_eq!(second.length(), 1000);
        assert_eq!(IncomingBlob::arrived(folder.path(), &hash), 1000);
        second.write(&data[1000..]).unwrap();
        assert!(fs::read(second.finish().unwrap().unwrap()).unwrap() == data);

        let mut damaged = begin();
        damaged.write(b"other").unwrap();
        assert!(damaged.finish().unwrap().is_none());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
