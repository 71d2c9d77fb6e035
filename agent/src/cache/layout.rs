//! Putting a manifest's tree in a folder, from the cache.

use std::{
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use runyard_client::{Connection, OnProgress, tree};
use runyard_proto::{File, Manifest, tree::local_path};
use tokio_util::sync::CancellationToken;

use super::Cache;
use crate::files;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// Copies, which share their blocks where the file system can do that.
    Private,
    /// Hard links into the cache, which cost nothing. The command must get them through a read-only mount.
    Linked,
    /// The same for a command that is neither root nor the agent's user, so that no mode may keep others out.
    LinkedForOthers,
}

impl Access {
    /// Comes before the files are fetched, since the cache holds each in the mode that is wanted.
    pub fn adjust(self, entry: &mut File) {
        if self == Self::LinkedForOthers && !entry.is_link() {
            let owners = entry.permissions() >> 6 & 0o5;
            entry.set_permissions(entry.permissions() | owners << 3 | owners);
        }
    }
}

/// Where and how a tree is laid out.
#[derive(Clone)]
pub(crate) struct Destination {
    pub folder: PathBuf,
    pub access: Access,
    /// Every file gets this time.
    pub modified: SystemTime,
}

impl Destination {
    /// The files are newer than any that an earlier job got, so `cp -u` and `make` see them as changed.
    pub fn new(folder: PathBuf, access: Access) -> Self {
        Self {
            folder,
            access,
            modified: SystemTime::now(),
        }
    }
}

impl Cache {
    /// Fetches the manifest, and then does as [`Self::fetch_and_place`].
    pub async fn lay_out(
        &self,
        connection: &Connection,
        hash: &str,
        to: Destination,
        on_progress: OnProgress,
    ) -> anyhow::Result<Arc<Manifest>> {
        let manifest = Arc::new(self.manifest(connection, hash).await?);
        self.fetch_and_place(connection, manifest.clone(), to, on_progress)
            .await?;
        Ok(manifest)
    }

    pub async fn fetch_and_place(
        &self,
        connection: &Connection,
        mut manifest: Arc<Manifest>,
        to: Destination,
        on_progress: OnProgress,
    ) -> anyhow::Result<()> {
        if to.access == Access::LinkedForOthers {
            let Manifest { files, others, .. } = Arc::make_mut(&mut manifest);
            for entry in files.iter_mut().chain(others) {
                to.access.adjust(entry);
            }
        }
        let mut may_retry = true;
        loop {
            self.fetch(connection, &manifest.files, on_progress.clone())
                .await?;
            if to.access == Access::Private {
                // Copies that share their blocks need no room, so a lack of it is left for the copying to find.
                let size = manifest.files.iter().map(|file| file.size).sum();
                let _ = self.make_room(&[(String::new(), size)]).await;
            }
            match self.place(manifest.clone(), to.clone()).await {
                // A blob was evicted just as it was found.
                Err(error) if error.kind() == io::ErrorKind::NotFound && may_retry => {
                    may_retry = false
                }
                placed => return Ok(placed?),
            }
        }
    }

    /// The manifest's files must be in the cache.
    async fn place(&self, manifest: Arc<Manifest>, to: Destination) -> io::Result<()> {
        // The thread outlives a cancelled attempt, and would bring its folder back.
        let abandoned = CancellationToken::new();
        let _abandon = abandoned.clone().drop_guard();
        let cache = self.clone();
        files::blocking(move || {
            tree::create_folders(&to.folder, &manifest)?;
            for file in &manifest.files {
                if abandoned.is_cancelled() {
                    return Ok(());
                }
                cache.place_file(file, &to.folder.join(local_path(&file.path)), &to)?;
            }
            tree::add_links_and_modes(&to.folder, &manifest)
        })
        .await
    }

    fn place_file(&self, file: &File, target: &Path, to: &Destination) -> io::Result<()> {
        let source = self.blob(file);
        // Copying onto an earlier try's link would empty the cached blob.
        let _ = fs::remove_file(target);
        if to.access == Access::Private || fs::hard_link(&source, target).is_err() {
            let mut copy = fs::File::create_new(target)?;
            io::copy(&mut fs::File::open(source)?, &mut copy)?;
            copy.set_permissions(fs::Permissions::from_mode(file.permissions()))?;
            return copy.set_modified(to.modified);
        }
        fs::File::open(target)?.set_modified(to.modified)
    }
}
