//! Hashes and paths, which every party checks for itself.

/// How much of a blob or a log one message carries.
pub const CHUNK_BYTES: usize = 1 << 20;

pub fn hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex().to_string()
}

pub fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether joining `path` to a folder stays inside that folder.
pub fn is_contained_path(path: &str) -> bool {
    path.len() <= 4096 && !path.contains('\0') && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

impl crate::Manifest {
    pub fn check(&self) -> Result<(), String> {
        let paths = self.files.iter().map(|file| &file.path).chain(&self.empty_folders);
        let bad_path = paths.into_iter().find(|path| !is_contained_path(path));
        match bad_path.or(self.files.iter().find(|file| !is_hash(&file.hash)).map(|file| &file.path)) {
            Some(path) => Err(format!("the manifest's entry for {path:?} is not a relative path with a hash")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_could_leave_their_folder_are_not_contained() {
        for path in ["", "/etc/passwd", "../a", "a/../../b", "a//b", "a/", "./a", "a\0b"] {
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
