//! A backup is a folder laid out as a home with SQLite, whatever the installation runs on.

use std::{
    fs,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use runyard_client::{OnProgress, tree::remove_tree};
use runyard_store::{
    Store, StoreLocation,
    blobs::{Backend, BlobLocation, owner},
};

use super::{Copied, copy_blobs, homes, installation_of, open_empty};
use crate::{clock::now, config::Config, origin};

/// Holds the installation's id, so that neither a home nor another's backup is ever written over.
pub(crate) const MARKER: &str = "runyard-backup";
const SAVED_CONFIG: &str = "saved-config.toml";
/// Users have the token, agents know the address, and secrets need the key.
const HOME_FILES: [&str; 3] = ["token", "listen", runyard_store::encryption::KEY_FILE];
const TRIES: usize = 5;

/// Backs up the installation as it is at one moment. An earlier backup in `folder` stays whole
/// until the new one is.
pub async fn back_up(
    home: &Path,
    config: &Config,
    folder: &Path,
    on_progress: OnProgress,
) -> anyhow::Result<Copied> {
    let source = Store::open_as_it_is(&config.store_location(home)?).await?;
    let installation = installation_of(&source).await?;
    let blob_location = config.blob_location(home)?;
    let from = blob_location.open(home)?;
    owner::claim(&*from, &blob_location, &source, &installation).await?;

    let _folder_lock = claim_folder(folder, &installation)?;
    // This lock holds off garbage collection. Where the file system has no such locks, the tries
    // below must do.
    let home_lock = fs::File::open(home);
    if let Ok(file) = &home_lock {
        let _ = file.lock_shared();
    }

    let to = BlobLocation::in_home(folder).open(folder)?;
    let unfinished = folder.join("unfinished");
    let mark = to
        .marker()
        .await?
        .unwrap_or_else(|| owner::new_mark(&installation));
    to.set_marker(&mark).await?;

    let mut blobs = 0;
    let mut bytes = 0;
    for _ in 0..TRIES {
        remove_tree(&unfinished)?;
        fs::create_dir(&unfinished)?;
        let copy = open_empty(&StoreLocation::in_home(&unfinished)).await?;
        source
            .copy_to(&copy, &[(owner::SETTING, mark.clone())])
            .await
            .context("cannot copy the store")?;
        let copied = copy_blobs(&copy, &*from, &*to, &on_progress)
            .await
            .context("cannot copy the blobs")?;
        blobs += copied.blobs;
        bytes += copied.bytes;
        let was_collected_meanwhile =
            source.find_blobs(&copied.lost).await?.len() < copied.lost.len();
        copy.close_to_one_file().await?;
        if was_collected_meanwhile {
            continue;
        }
        finish_backup(home, folder, &unfinished, &*to).await?;
        return Ok(Copied {
            blobs,
            bytes,
            ..copied
        });
    }
    anyhow::bail!(
        "blobs were deleted during each of {TRIES} tries; \
         try again when fewer runs are being deleted"
    )
}

/// Adds the home's own files, and replaces the earlier backup with the one in `unfinished`.
async fn finish_backup(
    home: &Path,
    folder: &Path,
    unfinished: &Path,
    blobs: &dyn Backend,
) -> anyhow::Result<()> {
    for name in HOME_FILES {
        copy_if_there(&home.join(name), &folder.join(name))?;
    }
    copy_if_there(&home.join("config.toml"), &folder.join(SAVED_CONFIG))?;
    let earlier_homes = folder.join(homes::FOLDER);
    let copied_homes = homes::copy(
        &home.join(homes::FOLDER),
        &unfinished.join(homes::FOLDER),
        Some(&earlier_homes),
    );
    put_in_place(unfinished, folder, copied_homes.is_ok())?;

    let finished = Store::open_as_it_is(&StoreLocation::in_home(folder)).await?;
    drop_unindexed(&finished, blobs).await?;
    finished.close().await;
    copied_homes
        .context("all is backed up but the instances' homes, which are as in the last backup")
}

/// Restores into the locations that `config` names, whose store must be empty.
pub async fn restore(
    home: &Path,
    config: &Config,
    folder: &Path,
    may_reuse_blobs: bool,
    on_progress: OnProgress,
) -> anyhow::Result<Copied> {
    let saved = StoreLocation::in_home(folder);
    ensure!(
        folder.join(MARKER).exists() && Store::exists(&saved).await?,
        "{} holds no finished backup; give the folder that `runyard server backup` wrote",
        folder.display()
    );
    let target = open_empty(&config.store_location(home)?).await?;
    // Opening upgrades the format, and the backup is to stay as it is.
    let scratch = tempfile::tempdir_in(home)?;
    fs::copy(folder.join("runyard.db"), scratch.path().join("runyard.db"))
        .context("cannot copy the backup's store")?;
    let source = Store::open(&StoreLocation::in_home(scratch.path()))
        .await?
        .take_lease_at_once()
        .await?;

    let installation = installation_of(&source).await?;
    let blob_location = config.blob_location(home)?;
    let from = BlobLocation::read_only(folder);
    let to = blob_location.open(home)?;
    let existing_mark = owner::mark_at(&*to, &blob_location, &installation).await?;
    let is_in_use = existing_mark.is_some() && config.blobs.is_some();
    ensure!(
        may_reuse_blobs || !is_in_use,
        "{blob_location} holds the blobs of the installation that was backed up, \
         and the restored one would delete those that are newer. \
         Set another `blobs`, or give `--reuse-blobs` if the original is gone for good"
    );
    let mut copied = copy_blobs(&source, &*from, &*to, &on_progress)
        .await
        .context("cannot copy the blobs")?;
    let mark = owner::new_mark(&installation);
    to.set_marker(&mark).await?;

    for name in HOME_FILES {
        copy_if_there(&folder.join(name), &home.join(name))?;
    }
    homes::copy(&folder.join(homes::FOLDER), &home.join(homes::FOLDER), None)?;

    let counters = source.load_snapshot().await?.counters.skipping_to(now());
    let settings = [
        (owner::SETTING, mark),
        ("counters", serde_json::to_string(&counters)?),
        (origin::RESTORED_SETTING, "true".into()),
    ];
    source
        .copy_to(&target, &settings)
        .await
        .context("cannot copy the store")?;
    target.close().await;
    source.close().await;
    add_restore_notes(&mut copied.notes, folder);
    Ok(copied)
}

fn add_restore_notes(notes: &mut Vec<String>, folder: &Path) {
    notes.push(
        "It is inert: it can be read, and acts on nothing. \
         Its users, tokens and schedules are as they were at the backup. \
         Once those are right, and the original is gone for good, use `runyard server resume`."
            .into(),
    );
    let saved_config = folder.join(SAVED_CONFIG);
    if saved_config.exists() {
        notes.push(format!(
            "The old settings are in {}; copy what you still want to config.toml.",
            saved_config.display()
        ));
    }
}

/// Locks the folder for as long as the returned file stays open.
fn claim_folder(folder: &Path, installation: &str) -> anyhow::Result<fs::File> {
    let shown = folder.display();
    let marker = folder.join(MARKER);
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .with_context(|| format!("cannot create {shown}"))?;
    let is_empty = fs::read_dir(folder)?
        .flatten()
        .all(|entry| entry.file_name() == "lost+found");
    if is_empty {
        // The folder holds the token and the keys of the installation. Not every file system has
        // modes.
        let _ = fs::set_permissions(folder, fs::Permissions::from_mode(0o700));
        fs::write(&marker, installation).with_context(|| format!("cannot write in {shown}"))?;
    }
    ensure!(
        fs::read_to_string(&marker).is_ok_and(|found| found == installation),
        "{shown} is neither empty nor a backup of this installation; choose another folder"
    );
    let file = fs::File::open(marker)?;
    ensure!(
        file.try_lock().is_ok(),
        "another backup into {shown} is under way; wait for it"
    );
    Ok(file)
}

fn put_in_place(unfinished: &Path, folder: &Path, with_homes: bool) -> anyhow::Result<()> {
    rustix::fs::syncfs(fs::File::open(unfinished)?)?;
    // SQLite would take the old side files for the new database's.
    for side_file in ["runyard.db-wal", "runyard.db-shm"] {
        let _ = fs::remove_file(folder.join(side_file));
    }
    fs::rename(unfinished.join("runyard.db"), folder.join("runyard.db"))?;
    let new_homes = unfinished.join(homes::FOLDER);
    let homes = folder.join(homes::FOLDER);
    if with_homes && homes.exists() {
        fs::rename(&homes, unfinished.join("earlier"))?;
    }
    if with_homes && new_homes.exists() {
        fs::rename(new_homes, homes)?;
    }
    fs::File::open(folder)?.sync_all()?;
    Ok(remove_tree(unfinished)?)
}

fn copy_if_there(from: &Path, to: &Path) -> anyhow::Result<()> {
    if from.exists() {
        fs::copy(from, to)
            .with_context(|| format!("cannot copy {} to {}", from.display(), to.display()))?;
    }
    Ok(())
}

/// Deletes the blobs that only an earlier backup needed.
async fn drop_unindexed(index: &Store, backend: &dyn Backend) -> anyhow::Result<()> {
    let mut pages = backend.list().map_ok(|(hash, _)| hash).try_chunks(1000);
    while let Some(mut hashes) = pages.try_next().await.map_err(|error| error.1)? {
        let indexed = index.find_blobs(&hashes).await?;
        hashes.retain(|hash| !indexed.contains_key(hash));
        backend.delete(hashes).await?;
    }
    Ok(())
}
