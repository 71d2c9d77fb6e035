//! Moving a home's store to PostgreSQL, its blobs to another place, or both. The old copies are
//! left.

use std::{fs, io::Write, path::Path};

use anyhow::{Context, ensure};
use runyard_client::OnProgress;
use runyard_store::{
    Lease, Store, StoreLocation,
    blobs::{BlobLocation, owner},
};

use super::{Copied, copy_blobs, installation_of, open_empty};
use crate::{config::Config, server::election::RENEW_EVERY};

/// A setting in the new store: the old store's epoch at the copy. It shows whether an interrupted
/// move is still current.
const COPIED_AT: &str = "copied_at_epoch";

/// `store` and `blobs` are URLs, and are written to config.toml. What is not given is taken from
/// there. The caller keeps the home's scheduler from starting meanwhile.
pub async fn migrate(
    home: &Path,
    config: &Config,
    store: Option<&str>,
    blobs: Option<&str>,
    on_progress: OnProgress,
) -> anyhow::Result<Copied> {
    let old_store = find_store(home, config).await?;
    let new_store = match store {
        Some(url) => StoreLocation::parse(url)?,
        None => config.store_location(home)?,
    };
    let new_blobs = match blobs {
        Some(url) => BlobLocation::parse(url)?,
        None => config.blob_location(home)?,
    };
    ensure!(
        Store::exists(&old_store).await?,
        "{old_store} holds nothing to move; set `store` and `blobs` in config.toml"
    );
    let source = Store::open(&old_store).await?;
    let old_blobs = find_blobs(home, config, &source).await?;
    ensure!(
        old_store != new_store || old_blobs != new_blobs,
        "the store is at {old_store} and the blobs at {old_blobs} already; \
         give `--store URL`, `--blobs URL` or both"
    );
    let new_config = with_keys(home, [("store", store), ("blobs", blobs)])?;
    let moves_store = new_store != old_store;
    ensure!(
        !(moves_store && old_store.is_postgres()),
        "only SQLite can be moved; use `server backup` and `server restore`"
    );
    let lease = idle_lease(&source, &old_store).await?;

    let mut copied = Copied {
        runs: source.totals().await?.0,
        ..Copied::default()
    };
    let is_done = moves_store && is_copied(&source, &lease, &new_store).await?;
    if !is_done {
        let target = if moves_store {
            Some(open_empty(&new_store).await?)
        } else {
            None
        };
        let mut mark = source.setting(owner::SETTING).await?.unwrap_or_default();
        if new_blobs != old_blobs {
            copied = move_blobs(
                home,
                &source,
                &old_blobs,
                &new_blobs,
                &mut mark,
                &on_progress,
            )
            .await?;
        }
        commit_move(&source, target, &lease, mark).await?;
    }

    if let Some(new_config) = new_config {
        new_config.persist(home.join("config.toml"))?;
    }
    match &old_store {
        StoreLocation::Sqlite(path) if moves_store => {
            source.close_to_one_file().await?;
            let kept = path.with_added_extension("migrated");
            fs::rename(path, &kept)?;
            copied.notes.push(format!(
                "The store is {new_store}. {} can be deleted.",
                kept.display()
            ));
        }
        _ => source.close().await,
    }
    Ok(copied)
}

/// Copies the store to `target` with the blobs' `mark`. With no target, sets the mark in the old
/// store.
async fn commit_move(
    source: &Store,
    target: Option<Store>,
    lease: &Lease,
    mark: String,
) -> anyhow::Result<()> {
    if let Some(target) = target {
        let settings = [(owner::SETTING, mark), (COPIED_AT, lease.epoch.to_string())];
        source
            .copy_to(&target, &settings)
            .await
            .context("cannot copy the store")
    } else {
        let leased = source.take_lease(lease, "").await?.context(
            "a scheduler has used the store meanwhile; stop every one, and run this again",
        )?;
        Ok(leased.replace_setting(owner::SETTING, &mark).await?)
    }
}

/// The home's own store comes first, since config.toml may already name the new location.
async fn find_store(home: &Path, config: &Config) -> anyhow::Result<StoreLocation> {
    let in_home = StoreLocation::in_home(home);
    if Store::exists(&in_home).await? {
        Ok(in_home)
    } else {
        Ok(config.store_location(home)?)
    }
}

async fn idle_lease(store: &Store, location: &StoreLocation) -> anyhow::Result<Lease> {
    let lease = store.lease().await?;
    if location.is_postgres() && !lease.holder.is_empty() {
        tokio::time::sleep(RENEW_EVERY * 3).await;
        ensure!(
            store.lease().await? == lease,
            "the scheduler {} is using this store; stop it and every standby first",
            lease.holder
        );
    }
    Ok(lease)
}

async fn is_copied(
    source: &Store,
    lease: &Lease,
    location: &StoreLocation,
) -> anyhow::Result<bool> {
    let target = Store::open(location).await?;
    let is_current = target.setting(COPIED_AT).await? == Some(lease.epoch.to_string());
    Ok(is_current && installation_of(&target).await? == installation_of(source).await?)
}

/// Sets `mark` to the new location's mark.
async fn move_blobs(
    home: &Path,
    index: &Store,
    old: &BlobLocation,
    new: &BlobLocation,
    mark: &mut String,
    on_progress: &OnProgress,
) -> anyhow::Result<Copied> {
    let installation = installation_of(index).await?;
    let to = new.open(home)?;
    let found = owner::mark_at(&*to, new, &installation).await?;
    let mut copied = copy_blobs(index, &*old.open(home)?, &*to, on_progress)
        .await
        .context("cannot copy the blobs")?;
    // A location with the same mark is a copy that someone has made, or the same place by another
    // URL.
    if found.as_ref() != Some(mark) {
        *mark = owner::new_mark(&installation);
        to.set_marker(mark)
            .await
            .with_context(|| format!("cannot write to {new}"))?;
        copied.notes.push(format!(
            "The blobs are at {new}. Those at {old} can be deleted."
        ));
    }
    Ok(copied)
}

/// config.toml may already name the new place.
async fn find_blobs(home: &Path, config: &Config, store: &Store) -> anyhow::Result<BlobLocation> {
    let mark = store.setting(owner::SETTING).await?;
    let configured = config.blob_location(home)?;
    if BlobLocation::read_only(home).marker().await? == mark {
        return Ok(BlobLocation::in_home(home));
    }
    let found = configured
        .open(home)?
        .marker()
        .await
        .with_context(|| format!("cannot read {configured}"))?;
    ensure!(
        found == mark,
        "the blobs are not at {configured}; set `blobs` in config.toml to where they are now"
    );
    Ok(configured)
}

/// config.toml with these keys set and the rest as it is, ready to take its place. `None` if there
/// is no change.
fn with_keys(
    home: &Path,
    keys: [(&str, Option<&str>); 2],
) -> anyhow::Result<Option<tempfile::NamedTempFile>> {
    let keys: Vec<_> = keys
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
        .collect();
    if keys.is_empty() {
        return Ok(None);
    }
    let old = fs::read_to_string(home.join("config.toml")).unwrap_or_default();
    let mut document: toml_edit::DocumentMut = old.parse().context("cannot read config.toml")?;
    for (key, value) in keys {
        document[key] = toml_edit::value(value);
    }
    let text = document.to_string();
    Config::parse(&text)
        .context("cannot edit config.toml; set the URLs there yourself, and leave the flags out")?;
    let mut file = tempfile::NamedTempFile::new_in(home)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    Ok(Some(file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_set_above_the_tables_and_comments_are_kept() {
        let home = tempfile::tempdir().unwrap();
        let old = "\u{feff}# mine\nmax_attempts = 2\n\n[images]\npython = 'localhost/python'\n";
        fs::write(home.path().join("config.toml"), old).unwrap();

        let keys = [("store", Some("postgres://db/runyard")), ("blobs", None)];
        let new = with_keys(home.path(), keys).unwrap().unwrap();
        assert_eq!(
            fs::read_to_string(new.path()).unwrap(),
            "# mine\nmax_attempts = 2\nstore = \"postgres://db/runyard\"\n\n[images]\npython = 'localhost/python'\n"
        );
    }
}
