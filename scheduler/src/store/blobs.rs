//! The index of blobs, and what refers to them.

use std::collections::{BTreeSet, HashMap};

use futures::TryStreamExt;
use prost::Message;
use runyard_proto::{Asset, JobSpec};
use sqlx::{AnyConnection, FromRow, query_as, query_scalar};

use super::{Store, rows};

const PAGE_ROWS: i64 = 1000;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct IndexedBlob {
    pub hash: String,
    pub size: u64,
    pub kept_until: i64,
}

fn decode((hash, size, kept_until): (String, i64, i64)) -> IndexedBlob {
    IndexedBlob { hash, size: size as u64, kept_until }
}

/// Lets the next collection take them, if nothing refers to them by then.
pub(super) async fn expire(connection: &mut AnyConnection, hashes: &[String]) -> sqlx::Result<()> {
    // One that is locked is being uploaded, and waiting for it could deadlock.
    let sql = if rows::is_postgres(connection) {
        "UPDATE blobs SET kept_until = 0
         WHERE hash IN (SELECT hash FROM blobs WHERE hash IN (?) FOR NO KEY UPDATE SKIP LOCKED)"
    } else {
        "UPDATE blobs SET kept_until = 0 WHERE hash IN (?)"
    };
    rows::execute(connection, sql, &rows::list(hashes)).await
}

impl Store {
    pub async fn expire_blobs(&self, hashes: &[String]) -> anyhow::Result<()> {
        let mut transaction = self.begin().await?;
        expire(&mut transaction, hashes).await?;
        Ok(transaction.commit().await?)
    }

    /// Adds them, or changes how long they are kept.
    pub async fn index_blobs(&self, mut blobs: Vec<IndexedBlob>) -> anyhow::Result<()> {
        // In one order, two writers cannot deadlock.
        blobs.sort_by(|a, b| a.hash.cmp(&b.hash));
        blobs.dedup_by(|a, b| a.hash == b.hash);
        let row =
            |blob: &IndexedBlob| vec![blob.hash.as_str().into(), (blob.size as i64).into(), blob.kept_until.into()];
        let sql = "INSERT INTO blobs (hash, size, kept_until) VALUES ?
                   ON CONFLICT (hash) DO UPDATE SET kept_until = excluded.kept_until";
        let mut transaction = self.begin().await?;
        rows::execute(&mut transaction, sql, &blobs.iter().map(row).collect::<Vec<_>>()).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn unindex_blobs(&self, hashes: &[String]) -> anyhow::Result<()> {
        let mut transaction = self.begin().await?;
        rows::execute(&mut transaction, "DELETE FROM blobs WHERE hash IN (?)", &rows::list(hashes)).await?;
        Ok(transaction.commit().await?)
    }

    /// Those that it has, by hash.
    pub async fn find_blobs(&self, hashes: &[String]) -> anyhow::Result<HashMap<String, IndexedBlob>> {
        if hashes.is_empty() {
            return Ok(HashMap::new());
        }
        let (mut found, mut connection) = (HashMap::new(), self.readers.acquire().await?);
        for hashes in hashes.chunks(1024).map(rows::list) {
            for row in
                rows::fetch(&mut connection, "SELECT hash, size, kept_until FROM blobs WHERE hash IN (?)", &hashes)
                    .await?
            {
                let blob = decode(FromRow::from_row(&row)?);
                found.insert(blob.hash.clone(), blob);
            }
        }
        Ok(found)
    }

    /// In order of hash. Empty after the last page.
    pub async fn blobs_after(&self, hash: &str) -> anyhow::Result<Vec<IndexedBlob>> {
        let sql = "SELECT hash, size, kept_until FROM blobs WHERE hash > $1 ORDER BY hash LIMIT $2";
        Ok(query_as(sql).bind(hash).bind(PAGE_ROWS).fetch_all(&self.readers).await?.into_iter().map(decode).collect())
    }

    /// Passes on the hash of every file and log segment, and returns those of the manifests in jobs, assets and the like.
    pub async fn visit_references(&self, mut visit: impl FnMut(&str)) -> anyhow::Result<BTreeSet<String>> {
        for sql in [
            "SELECT hash FROM files",
            "SELECT hash FROM paths",
            "SELECT blob_hash FROM log_segments WHERE blob_hash IS NOT NULL",
        ] {
            let mut hashes = query_scalar::<_, String>(sql).fetch(&self.readers);
            while let Some(hash) = hashes.try_next().await? {
                visit(&hash);
            }
        }
        let mut manifests = BTreeSet::new();
        let mut jobs = query_scalar::<_, Vec<u8>>("SELECT spec FROM jobs").fetch(&self.readers);
        while let Some(spec) = jobs.try_next().await? {
            let mut job = JobSpec::decode(spec.as_slice())?;
            manifests.extend(job.contents_mut().iter().map(|(_, content)| content.manifest().to_owned()));
        }
        for (_, schedule) in self.schedules(None, None).await? {
            let mut job = schedule.job.unwrap_or_default();
            manifests.extend(job.contents_mut().iter().map(|(_, content)| content.manifest().to_owned()));
        }
        for (_, mut endpoint) in self.endpoints().await? {
            manifests.extend(endpoint.contents_mut().iter().map(|(_, content)| content.manifest().to_owned()));
        }
        for mut record in self.instances().await? {
            manifests.extend(record.instance.contents_mut().iter().map(|(_, content)| content.manifest().to_owned()));
            manifests.extend(record.saved_homes.into_values());
        }
        let mut assets = query_scalar::<_, Vec<u8>>(
            "SELECT asset FROM publications WHERE asset IS NOT NULL UNION ALL SELECT spec FROM assets",
        )
        .fetch(&self.readers);
        while let Some(spec) = assets.try_next().await? {
            let mut asset = Asset::decode(spec.as_slice())?;
            manifests.extend(asset.contents_mut().iter().map(|(_, content)| content.manifest().to_owned()));
        }
        Ok(manifests)
    }
}
