//! Hashes and paths, which every party checks for itself.

/// How much of a blob or a log one message carries.
pub const CHUNK_BYTES: usize = 1 << 20;

pub const MAX_FILE_BYTES: u64 = 1 << 40;
/// In one folder of code or data.
pub const MAX_FILES: usize = 1_000_000;
/// For a folder with at least this many files, the scheduler remembers that it has all their blobs.
pub const MANY_FILES: usize = 100;
/// PostgreSQL cannot index a much longer path.
pub const MAX_PATH_BYTES: usize = 2048;

pub fn hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex().to_string()
}

pub fn is_hash(text: &str) -> bool {
    text.len() == 64
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Stands for a hash where millions are held at once, and a collision only keeps a blob from being deleted.
pub fn short(hash: &str) -> u64 {
    hash.get(..16)
        .and_then(|digits| u64::from_str_radix(digits, 16).ok())
        .unwrap_or(0)
}

/// Whether joining `path` to a folder stays inside that folder.
pub fn is_contained_path(path: &str) -> bool {
    path.len() <= MAX_PATH_BYTES
        && !path.contains('\0')
        && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// Joins two paths with one `/` between them, if neither is empty.
pub fn join(start: &str, rest: &str) -> String {
    if start.is_empty() || rest.is_empty() {
        [start, rest].concat()
    } else {
        format!("{}/{rest}", start.trim_end_matches('/'))
    }
}

/// What is left of `path` below `folder`: nothing if they are the same. An empty `folder` holds everything.
pub fn below<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(folder)?;
    if folder.is_empty() || rest.is_empty() {
        Some(rest)
    } else {
        rest.strip_prefix('/')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_could_leave_their_folder_are_not_contained() {
        for path in [
            "",
            "/etc/passwd",
            "../a",
            "a/../../b",
            "a//b",
            "a/",
            "./a",
            "a\0b",
        ] {
            assert!(!is_contained_path(path), "{path:?}");
        }
        for path in ["a", "a b/é..c", ".hidden/..."] {
            assert!(is_contained_path(path), "{path:?}");
        }
    }

    #[test]
    fn only_hex_of_the_right_length_is_a_hash() {
        assert!(is_hash(&hash(b"")));
        assert!(!is_hash(&"../".repeat(22)[..64]));
        assert!(!is_hash("abc"));
    }
}
