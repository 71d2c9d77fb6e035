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
const MIN_FILE_AGE: Duration = Duration::from_secs(3);
const MAX_CACHE_AGE: Duration = Duration::from_secs(60 * 24 * 3600);

type Stamp = [u8; 16];
const RECORD_BYTES: usize = size_of::<Stamp>() + blake3::OUT_LEN;

/// This cache only saves time, so nothing that goes wrong with its file is an error.
pub(crate) struct KnownHashes {
    file: Option<PathBuf>,
    earlier: HashMap<Stamp, blake3::Hash>,
}

pub(crate) struct Hashed {
    pub hash: blake3::Hash,
    pub size: u64,
    /// `None` if the file is so new that it could change and keep its stamp.
    stamp: Option<Stamp>,
}

/// The stamp includes ctime, which no program can set, as `touch` and `rsync` set mtime.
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
        let file = fs::File::open(path)?;
        let now = SystemTime::now();
        let found = file.metadata()?;
        let mut hasher = blake3::Hasher::new();
        hasher.update_reader(file)?;
        let changed_at = SystemTime::UNIX_EPOCH + Duration::from_secs(found.ctime().unsigned_abs());
        let is_stable = changed_at + MIN_FILE_AGE < now && hasher.count() == found.len();
        Ok(Self {
            hash: hasher.finalize(),
            size: hasher.count(),
            stamp: is_stable.then(|| stamp(&found)),
        })
    }
}

impl KnownHashes {
    /// `cache_folder` is a folder with one file for each root.
    pub fn of(root: &Path, cache_folder: Option<&Path>) -> Self {
        let name = root
            .canonicalize()
            .map(|root| blob::hash(root.as_os_str().as_encoded_bytes()));
        let file = cache_folder
            .zip(name.ok())
            .map(|(cache_folder, name)| cache_folder.join(name));
        let bytes = file
            .as_ref()
            .and_then(|file| fs::read(file).ok())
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

    pub fn get(&self, file: &fs::Metadata) -> Option<Hashed> {
        let stamp = stamp(file);
        Some(Hashed {
            hash: *self.earlier.get(&stamp)?,
            size: file.len(),
            stamp: Some(stamp),
        })
    }

    pub fn save(self, current: &[Hashed], has_new_hashes: bool) -> io::Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let Some(cache_folder) = file.parent() else {
            return Ok(());
        };
        if !has_new_hashes {
            return fs::File::open(file)?.set_modified(SystemTime::now());
        }
        fs::create_dir_all(cache_folder)?;
        let mut staged = BufWriter::new(tempfile::NamedTempFile::new_in(cache_folder)?);
        for hashed in current {
            if let Some(stamp) = hashed.stamp {
                staged.write_all(&stamp)?;
                staged.write_all(hashed.hash.as_bytes())?;
            }
        }
        staged.into_inner()?.persist(file)?;

        for other in fs::read_dir(cache_folder)?.flatten() {
            let modified = other.metadata()?.modified()?;
            if modified.elapsed().is_ok_and(|age| age > MAX_CACHE_AGE) {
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
        let path = folder.path().join("data");
        let cache_folder = folder.path().join("memory");
        fs::write(&path, "one").unwrap();
        let hash = || {
            let known = KnownHashes::of(&path, Some(&cache_folder));
            let cached = known.get(&fs::metadata(&path).unwrap());
            let was_known = cached.is_some();
            let hashed = cached.unwrap_or_else(|| Hashed::read(&path).unwrap());
            let _ = known.save(std::slice::from_ref(&hashed), !was_known);
            (hashed.hash.to_string(), was_known)
        };
        assert_eq!(hash(), (blob::hash(b"one"), false));
        let began = SystemTime::now();
        while !hash().1 {
            assert!(
                began.elapsed().unwrap() < MIN_FILE_AGE * 20,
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
