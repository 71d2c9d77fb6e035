//! Staging a command's files for upload.

use std::{
    fs,
    io::{self, Read, Seek},
    sync::Arc,
    time::Duration,
};

use parking_lot::MutexGuard;
use runyard_proto::{File, FileRecord, blob, record::Record};
use runyard_text as text;
use rustix::fs::{AtFlags, CWD};
use tempfile::TempPath;
use tokio_util::sync::CancellationToken;

use super::{
    Spool,
    upload_index::{Saved, Stamp, UploadIndex},
    walk::{Entry, Walker, descriptor_path},
};
use crate::{attempt_folder::Folder, reporter::Reporter};

/// A smaller file that has grown is sent again whole.
const MIN_BASE_BYTES: u64 = 64 << 10;

pub(super) struct Collector {
    pub walker: Walker,
    pub spool: Arc<Spool>,
    reporter: Reporter,
    /// The command has ended, so files will not change, and need not be copied.
    is_final: bool,
    /// Until this is set, the final pass waits for room on a full disk.
    pub give_up: CancellationToken,
}

/// A copy of an entry that the scheduler has not been told of yet.
pub(super) struct Staged {
    pub file: File,
    pub content: Option<TempPath>,
    /// The entry's stamp, as it was after the copying.
    pub stamp: Stamp,
    grown_from: Option<File>,
}

/// How an entry stood when it was staged.
#[derive(Clone, Copy, Default)]
pub(super) struct Condition {
    pub is_open: bool,
    pub is_unfinished: bool,
}

impl Collector {
    pub fn new(
        folder: &Folder,
        spool: &Arc<Spool>,
        reporter: &Reporter,
        is_final: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            walker: Walker::new(folder)?,
            spool: spool.clone(),
            reporter: reporter.clone(),
            is_final,
            give_up: CancellationToken::new(),
        })
    }

    /// `None` if it is too late: a pass that began while the command ran must not put an older copy after the final one.
    pub fn begin_pass(&self) -> Option<MutexGuard<'_, bool>> {
        let mut is_collected = self.spool.is_collected.lock();
        if *is_collected && !self.is_final {
            return None;
        }
        *is_collected = self.is_final;
        Some(is_collected)
    }

    pub fn retry<T>(&self, mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let mut waiting = None;
        loop {
            match write() {
                Err(error)
                    if error.kind() == io::ErrorKind::StorageFull
                        && self.is_final
                        && !self.give_up.is_cancelled() =>
                {
                    if waiting.is_none() {
                        waiting = Some(
                            self.reporter
                                .activity("waiting for room on the node's disk")
                                .shown(),
                        );
                    }
                    std::thread::sleep(Duration::from_secs(1));
                }
                written => return written,
            }
        }
    }

    /// `earlier` is what the scheduler has at the entry's path.
    pub fn stage(&self, entry: &Entry, earlier: Option<&File>) -> io::Result<Staged> {
        let mut staged = Staged {
            file: entry.file.clone(),
            content: None,
            stamp: entry.stamp,
            grown_from: None,
        };
        if !entry.file.is_regular() {
            return Ok(staged);
        }
        let source = self.walker.open(&entry.source)?;
        if source.metadata()?.len() > blob::MAX_FILE_BYTES {
            return Err(io::Error::other(format!(
                "a file may be at most {}",
                text::bytes(blob::MAX_FILE_BYTES)
            )));
        }

        let content = self.copy(&source)?;
        staged.stamp = Stamp::of(&source.metadata()?);
        let mut hasher = blake3::Hasher::new();
        let mut reader = fs::File::open(&content)?;
        if let Some(earlier) =
            earlier.filter(|earlier| (MIN_BASE_BYTES..entry.file.size).contains(&earlier.size))
        {
            hasher.update_reader(reader.by_ref().take(earlier.size))?;
            if hasher.finalize().to_hex().as_str() == earlier.hash {
                staged.grown_from = Some(earlier.clone());
            }
        }
        hasher.update_reader(reader)?;
        staged.file.hash = hasher.finalize().to_hex().to_string();
        staged.file.size = hasher.count();
        staged.content = Some(content);
        self.reporter.note_headway();
        Ok(staged)
    }

    fn copy(&self, mut source: &fs::File) -> io::Result<TempPath> {
        let copy = self.spool.temporary_file()?.into_temp_path();
        fs::remove_file(&copy)?;
        let link = || {
            rustix::fs::linkat(
                CWD,
                descriptor_path(source),
                CWD,
                &*copy,
                AtFlags::SYMLINK_FOLLOW,
            )
        };
        if !self.is_final || link().is_err() {
            source.rewind()?;
            io::copy(&mut source, &mut fs::File::create(&copy)?)?;
        }
        Ok(copy)
    }

    /// Enters a staged file in the upload index. Returns the record that tells the scheduler, unless the scheduler has
    /// the file already.
    pub fn admit(
        &self,
        output: &str,
        staged: Staged,
        condition: Condition,
        upload_index: &mut UploadIndex,
        known: Option<&Saved>,
    ) -> io::Result<Option<Record>> {
        let Staged {
            file,
            content,
            stamp,
            grown_from,
        } = staged;
        let Condition {
            is_open,
            is_unfinished,
        } = condition;
        let is_new =
            known.is_none_or(|known| known.file != file || known.is_unfinished != is_unfinished);
        if is_new && let Some(content) = content {
            self.spool.keep_staged(&file.hash, content)?;
        }
        upload_index.note(
            output,
            Saved {
                file: file.clone(),
                stamp,
                was_open: is_open,
                is_unfinished,
            },
        );
        let record = FileRecord {
            output: output.into(),
            file: Some(file),
            is_unfinished,
            grown_from,
        };
        Ok(is_new.then_some(Record::File(record)))
    }

    /// Stages the entry, and tells the scheduler if it has changed.
    pub fn keep(
        &self,
        entry: &Entry,
        condition: Condition,
        upload_index: &mut UploadIndex,
    ) -> io::Result<()> {
        let known = upload_index.saved(entry).cloned();
        self.retry(|| {
            let mut staged = self.stage(entry, known.as_ref().map(|known| &known.file))?;
            // The file may have changed while it was being copied, and must then not pass for current.
            staged.stamp = entry.stamp;
            let record = self.admit(
                &entry.output,
                staged,
                condition,
                upload_index,
                known.as_ref(),
            )?;
            self.spool.append(record.into_iter().collect())
        })
    }
}
