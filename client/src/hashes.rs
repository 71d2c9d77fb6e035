//! The hashes of a folder's files as last read, so that an unchanged file is not read again.

use std::{
    collections::HashMap,
    fs,
    io::{self, BufWriter, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use runyard_proto::blob;

/// Some file systems keep times in steps of two seconds, so a file that is younger could change and look the same.
const SETTLING: Duration = Duration::from_secs(3);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60 * 24 * 3600);

type Stamp = [u8; 16];
const RECORD_BYTES: usize = size_of::<Stamp>() + blake3::OUT_LEN;

/// It only saves time, so nothing that goes wrong with its file is an error.
pub(crate) struct KnownHashes {
    file: Option<PathBuf>,
    earlier: HashMap<Stamp, blake3::Hash>,
}

pub(crate) struct Hashed {
    pub hash: blake3::Hash,
    pub size: u64,
    /// `None` if the file could yet change and keep it.
    stamp: Option<Stamp>,
}

/// No program can set the time of the last change, as `touch` and `rsync` set the other.
fn stamp(file: &fs::Metadata) -> Stamp {
    let times = [
        file.mtime(),
        file.mtime_nsec(),
        file.ctime(),
        file.ctime_nsec(),
    ]
    .map(i64::cast_unsigned);
    let facts = [
        file.dev(),
        file.ino(),
        file.len(),
        times[0],
        times[1],
        times[2],
        times[3],
    ];
    let hash = blake3::hash(facts.map(u64::to_le_bytes).as_flattened());
    std::array::from_fn(|at| hash.as_bytes()[at])
}

impl Hashed {
    pub fn read(path: &Path) -> io::Result<Self> {
        let (file, now) = (fs::File::open(path)?, SystemTime::now());
        let (found, mut hasher) = (file.metadata()?, blake3::Hasher::new());
        hasher.update_reader(file)?;
        let changed_at = SystemTime::UNIX_EPOCH + Duration::from_secs(found.ctime().unsigned_abs());
        let has_settled = changed_at + SETTLING < now && hasher.count() == found.len();
        Ok(Self {
            hash: hasher.finalize(),
            size: hasher.count(),
            stamp: has_settled.then(|| stamp(&found)),
        })
    }
}

impl KnownHashes {
    /// `memory` is a folder with one file for each root.
    pub fn of(root: &Path, memory: Option<&Path>) -> Self {
        let name = root
            .canonicalize()
            .map(|root| blob::hash(root.as_os_str().as_encoded_bytes()));
        let file = memory
            .zip(name.ok())
            .map(|(memory, name)| memory.join(name));
        let bytes = file
            .iter()
            .find_map(|file| fs::read(file).ok())
            .unwrap_or_default();
        let read = |record: &[u8]| {
            let (stamp, hash) = record.split_first_chunk()?;
            Some((*stamp, blake3::Hash::from_slice(hash).ok()?))
        };
        Self {
            file,
            earlier: bytes.chunks_exact(RECORD_BYTES).filter_map(read).collect(),
        }
    }

    pub fn recall(&self, file: &fs::Metadata) -> Option<Hashed> {
        let stamp = stamp(file);
        Some(Hashed {
            hash: *self.earlier.get(&stamp)?,
            size: file.len(),
            stamp: Some(stamp),
        })
    }

    pub fn save(self, current: &[Hashed], has_news: bool) -> io::Result<()> {
        let Some((file, memory)) = self
            .file
            .as_ref()
            .and_then(|file| Some((file, file.parent()?)))
        else {
            return Ok(());
        };
        if !has_news {
            return fs::File::open(file)?.set_modified(SystemTime::now());
        }
        fs::create_dir_all(memory)?;
        let mut staged = BufWriter::new(tempfile::NamedTempFile::new_in(memory)?);
        for (stamp, hash) in current
            .iter()
            .filter_map(|file| Some((file.stamp?, file.hash)))
        {
            staged
                .write_all(&stamp)
                .and(staged.write_all(hash.as_bytes()))?;
        }
        staged.into_inner()?.persist(file)?;
        for other in fs::read_dir(memory)?.flatten() {
            if other
                .metadata()?
                .modified()?
                .elapsed()
                .is_ok_and(|age| age > FORGOTTEN_AFTER)
            {
                fs::remove_file(other.path())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_settled_file_is_read_once_and_a_change_that_keeps_its_size_and_time_is_seen() {
        let folder = tempfile::tempdir().unwrap();
        let (path, memory) = (folder.path().join("data"), folder.path().join("memory"));
        fs::write(&path, "one").unwrap();
        let hash = || {
            let known = KnownHashes::of(&path, Some(&memory));
            let recalled = known.recall(&fs::metadata(&path).unwrap());
            let (was_known, hashed) = (
                recalled.is_some(),
                recalled.unwrap_or_else(|| Hashed::read(&path).unwrap()),
            );
            let _ = known.save(std::slice::from_ref(&hashed), !was_known);
            (hashed.hash.to_string(), was_known)
        };
        assert_eq!(hash(), (blob::hash(b"one"), false));
        let began = SystemTime::now();
        while !hash().1 {
            assert!(
                began.elapsed().unwrap() < SETTLING * 20,
                "it is read every time"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
        let modified = fs::metadata(&path).unwrap().modified().unwrap();
        fs::write(&path, "two").unwrap();
        fs::File::open(&path)
            .unwrap()
            .set_modified(modified)
            .unwrap();
        assert_eq!(hash(), (blob::hash(b"two"), false));
    }
}
