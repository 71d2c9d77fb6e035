//! Which files a command is writing.

use std::collections::BTreeMap;

use super::records;

/// Files that are open for writing, each by its path within [`Launch::watched`](super::Launch::watched).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OpenFiles(pub BTreeMap<String, OpenFile>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpenFile {
    pub inode: u64,
    /// The file is open for reading too, as a database is.
    pub is_read_write: bool,
}

impl OpenFiles {
    pub fn encode(&self) -> String {
        let mut records = records::Writer::default();
        for (path, file) in &self.0 {
            let key = if file.is_read_write {
                "read_write"
            } else {
                "file"
            };
            records.push(key, format_args!("{} {path}", file.inode));
        }
        records.finish()
    }

    pub fn decode(text: &str) -> Self {
        let files = records::read(text).filter_map(|(key, value)| {
            let (inode, path) = value.split_once(' ')?;
            let file = OpenFile {
                inode: inode.parse().ok()?,
                is_read_write: key == "read_write",
            };
            Some((path.into(), file))
        });
        Self(files.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(path: &str, inode: u64, is_read_write: bool) -> (String, OpenFile) {
        (
            path.into(),
            OpenFile {
                inode,
                is_read_write,
            },
        )
    }

    #[test]
    fn a_list_of_release_0_1_0_is_understood() {
        let files = OpenFiles::decode("file=12 outputs/a b=c.pt\0file=7 work/x\0");
        let expected = [
            entry("outputs/a b=c.pt", 12, false),
            entry("work/x", 7, false),
        ];
        assert_eq!(files, OpenFiles(expected.into()));
    }

    #[test]
    fn a_list_survives_encoding() {
        let files = OpenFiles([entry("a.db", 1, true), entry("b\nc", 2, false)].into());
        assert_eq!(OpenFiles::decode(&files.encode()), files);
    }
}
