//! Ties a store to the one place that holds its blobs.
//!
//! The store and the place hold the same mark: the installation's id, and a part that changes when
//! the blobs move.

use super::{Backend, BlobLocation};
use crate::{Result, Store, StoreError, error::Context, new_secret};

pub const SETTING: &str = "blobs";

pub fn new_mark(installation: &str) -> String {
    format!("{installation} {:.12}\n", new_secret())
}

/// The location's mark, if it has one. Fails if the mark is another installation's.
pub async fn mark_at(
    backend: &dyn Backend,
    location: &BlobLocation,
    installation: &str,
) -> Result<Option<String>> {
    let mark = backend
        .marker()
        .await
        .with_context(|| format!("cannot read {location}"))?;
    if mark
        .as_ref()
        .is_some_and(|mark| mark.split(' ').next() != Some(installation))
    {
        return Err(StoreError::refused(format!(
            "{location} holds the blobs of another installation; give this one a place of its own"
        )));
    }
    Ok(mark)
}

/// Marks the place, for a new store, and otherwise checks that it is the store's.
pub async fn claim(
    backend: &dyn Backend,
    location: &BlobLocation,
    store: &Store,
    installation: &str,
) -> Result<()> {
    let expected = store.setting(SETTING).await?;
    let found = mark_at(backend, location, installation).await?;
    match expected {
        Some(expected) if found.as_ref() == Some(&expected) => Ok(()),
        Some(_) => Err(StoreError::refused(format!(
            "{location} is not where this store's blobs are. Set `blobs` in config.toml \
             as it is for the other schedulers or was before, \
             and move blobs only with `runyard server migrate`"
        ))),
        None => {
            // The same for two schedulers that start at once.
            let mark = format!("{installation} first\n");
            backend
                .set_marker(&mark)
                .await
                .with_context(|| format!("cannot write to {location}"))?;
            store.setting_or(SETTING, &mark).await?;
            Ok(())
        }
    }
}
