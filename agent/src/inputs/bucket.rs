//! An input's files in a bucket.

use std::collections::{HashMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use object_store::{GetOptions, ObjectMeta, ObjectStore};
use runyard_proto::{File, tree};

use super::download::Transfer;
use crate::remote::Bucket;

const FILES_AT_ONCE: usize = 8;

/// Brings the files into the cache, and returns the entries of their tree.
pub(super) async fn download(
    bucket: &Bucket,
    transfer: &Transfer<'_>,
    is_file: bool,
) -> anyhow::Result<Vec<File>> {
    let mut objects = bucket.list(is_file).await?;
    let (regular, others): (Vec<_>, Vec<_>) = bucket
        .take_tree(&mut objects)
        .await?
        .into_iter()
        .partition(File::is_regular);
    let links: HashSet<_> = others
        .iter()
        .filter(|entry| entry.is_link())
        .map(|link| link.path.as_str())
        .collect();
    objects.retain(|object| {
        let path = bucket.path_of(object);
        !tree::parents(path)
            .chain([path])
            .any(|path| links.contains(path))
    });

    let modes: HashMap<_, _> = regular
        .iter()
        .map(|file| (file.path.as_str(), file.permissions()))
        .collect();
    let file = |object: &ObjectMeta| {
        let mut file = transfer.file(
            bucket.path_of(object).into(),
            object.size,
            &bucket.version_of(object),
        );
        if let Some(mode) = modes.get(file.path.as_str()) {
            file.set_permissions(*mode);
            transfer.access.adjust(&mut file);
        }
        file
    };
    let files: Vec<_> = objects.iter().map(file).collect();
    fetch_missing(bucket, transfer, &objects, &files).await?;
    Ok([files, others].concat())
}

/// Each of `files` stands for the object at the same index.
async fn fetch_missing(
    bucket: &Bucket,
    transfer: &Transfer<'_>,
    objects: &[ObjectMeta],
    files: &[File],
) -> anyhow::Result<()> {
    let missing: Vec<_> = (0..files.len())
        .filter(|index| !transfer.cache.has(&files[*index]))
        .collect();
    let missing_files: Vec<_> = missing.iter().map(|index| &files[*index]).collect();
    transfer.expect(&missing_files).await?;

    let fetch = |index: usize| async move {
        // What is kept under a version must be that version.
        let options = GetOptions {
            if_match: objects[index].e_tag.clone(),
            ..GetOptions::default()
        };
        let content = bucket
            .store
            .get_opts(&objects[index].location, options)
            .await?;
        transfer.keep(&files[index], content.into_stream()).await?;
        anyhow::Ok(())
    };
    stream::iter(missing)
        .map(fetch)
        .buffer_unordered(FILES_AT_ONCE)
        .try_collect()
        .await
}
