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
    place: Place,
    hasher: blake3::Hasher,
}

enum Place {
    /// Named after the hash, and locked by whoever writes it.
    Kept(PathBuf),
    Temporary(TempPath),
}

/// Where what has arrived of large blobs is kept.
#[derive(Clone, Copy)]
pub struct Staging<'a> {
    folder: &'a Path,
    sender: &'a str,
}

impl<'a> Staging<'a> {
    /// For a folder that several send to. None of them can go on from another's part, and so come by the whole.
    pub fn of_sender(folder: &'a Path, sender: &'a str) -> Self {
        Self { folder, sender }
    }

    fn kept_path(self, hash: &str) -> PathBuf {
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
        let found = blob::is_hash(hash).then(|| fs::metadata(staging.into().kept_path(hash)));
        found
            .and_then(Result::ok)
            .map_or(0, |metadata| metadata.len())
    }

    /// Goes on from up to `most` bytes of an earlier transfer, unless that one is still going. See [`Self::length`].
    pub fn begin<'a>(
        staging: impl Into<Staging<'a>>,
        hash: &str,
        size: u64,
        most: u64,
    ) -> io::Result<Self> {
        let staging = staging.into();
        let mut hasher = blake3::Hasher::new();
        if size >= RESUMABLE_BYTES && blob::is_hash(hash) {
            let path = staging.kept_path(hash);
            let mut file = fs::File::options()
                .create(true)
                .truncate(false)
                .read(true)
                .write(true)
                .open(&path)?;
            let (is_locked, inode) = (file.try_lock().is_ok(), file.metadata()?.ino());
            // The last holder may have moved it into place since it was opened.
            if is_locked && fs::metadata(&path).is_ok_and(|named| named.ino() == inode) {
                hasher.update_reader(Read::by_ref(&mut file).take(most.min(size)))?;
                file.set_len(hasher.count())?;
                file.seek(io::SeekFrom::End(0))?;
                return Ok(Self {
                    hash: hash.into(),
                    file,
                    place: Place::Kept(path),
                    hasher,
                });
            }
        }
        let (file, path) = NamedTempFile::new_in(staging.folder)?.into_parts();
        Ok(Self {
            hash: hash.into(),
            file,
            place: Place::Temporary(path),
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
        let written = self.file.write_all(data);
        match (&written, &self.place) {
            (Ok(()), _) => drop(self.hasher.update(data)),
            // It would keep a full disk full.
            (Err(_), Place::Kept(path)) => drop(fs::remove_file(path)),
            (Err(_), Place::Temporary(_)) => {}
        }
        written
    }

    /// `None` if the content does not match the hash. It is then removed.
    pub fn finish(self) -> io::Result<Option<NamedTempFile>> {
        let path = match self.place {
            Place::Kept(path) => TempPath::try_from_path(path)?,
            Place::Temporary(path) => path,
        };
        let matches = self.hasher.finalize().to_hex().as_str() == self.hash;
        Ok(Some(NamedTempFile::from_parts(self.file, path)).filter(|_| matches))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_blob_goes_on_where_it_broke_off_but_has_one_writer_at_a_time() {
        let (folder, data) = (
            tempfile::tempdir().unwrap(),
            vec![7; RESUMABLE_BYTES as usize],
        );
        let hash = blob::hash(&data);
        let begin =
            || IncomingBlob::begin(folder.path(), &hash, RESUMABLE_BYTES, u64::MAX).unwrap();
        let mut first = begin();
        first.write(&data[..1000]).unwrap();
        assert_eq!(begin().length(), 0);
        drop(first);

        let mut second = begin();
        assert_eq!(
            (second.length(), IncomingBlob::arrived(folder.path(), &hash)),
            (1000, 1000)
        );
        second.write(&data[1000..]).unwrap();
        assert!(fs::read(second.finish().unwrap().unwrap()).unwrap() == data);

        let mut damaged = begin();
        damaged.write(b"other").unwrap();
        assert!(damaged.finish().unwrap().is_none());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
