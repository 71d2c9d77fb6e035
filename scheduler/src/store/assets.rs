//! Assets and their versions.

use prost::Message;
use runyard_proto::{Asset, AssetKind, AssetRef, unix_millis};
use sqlx::{Sqlite, query, query_as, query_scalar};

use super::Store;

pub(crate) enum AssetCreation {
    Created(Asset),
    Unchanged(Asset),
    /// That version exists, with other content.
    Conflict,
}

fn decode((spec, archived): (Vec<u8>, bool)) -> anyhow::Result<Asset> {
    Ok(Asset { archived, ..Asset::decode(spec.as_slice())? })
}

async fn find<'e>(
    executor: impl sqlx::Executor<'e, Database = Sqlite>,
    workspace: &str,
    kind: AssetKind,
    asset: &AssetRef,
) -> anyhow::Result<Option<Asset>> {
    let sql = "SELECT spec, archived FROM assets WHERE workspace = $1 AND kind = $2 AND name = $3
               AND (version = $4 OR ($4 = '' AND NOT archived)) ORDER BY id DESC LIMIT 1";
    let query = query_as(sql).bind(workspace).bind(kind.name()).bind(&asset.name).bind(&asset.version);
    query.fetch_optional(executor).await?.map(decode).transpose()
}

impl Store {
    pub async fn find_asset(
        &self,
        workspace: &str,
        kind: AssetKind,
        asset: &AssetRef,
    ) -> anyhow::Result<Option<Asset>> {
        find(&self.readers, workspace, kind, asset).await
    }

    pub async fn create_asset(&self, workspace: &str, owner: &str, mut asset: Asset) -> anyhow::Result<AssetCreation> {
        let mut transaction = self.writer.begin().await?;
        let (kind, reference) = (asset.kind(), AssetRef { name: asset.name.clone(), version: asset.version.clone() });
        match find(&mut *transaction, workspace, kind, &reference).await? {
            Some(existing) if existing.spec == asset.spec => return Ok(AssetCreation::Unchanged(existing)),
            Some(_) if !asset.version.is_empty() => return Ok(AssetCreation::Conflict),
            _ => {}
        }
        if asset.version.is_empty() {
            let sql = "SELECT version FROM assets WHERE workspace = $1 AND kind = $2 AND name = $3";
            let versions: Vec<String> = query_scalar(sql)
                .bind(workspace)
                .bind(kind.name())
                .bind(&asset.name)
                .fetch_all(&mut *transaction)
                .await?;
            let highest = versions.iter().filter_map(|version| version.parse::<u64>().ok()).max().unwrap_or(0);
            asset.version = (u128::from(highest) + 1).to_string();
        }
        let asset = Asset { created_at: unix_millis(), archived: false, ..asset };
        query("INSERT INTO assets (workspace, kind, name, version, owner, spec) VALUES ($1, $2, $3, $4, $5, $6)")
            .bind(workspace)
            .bind(kind.name())
            .bind(&asset.name)
            .bind(&asset.version)
            .bind(owner)
            .bind(asset.encode_to_vec())
            .execute(&mut *transaction)
            .await?;
        transaction.commit().await?;
        Ok(AssetCreation::Created(asset))
    }

    /// Every version of `name`, or with no name the latest of each.
    pub async fn list_assets(
        &self,
        workspace: &str,
        kind: AssetKind,
        name: &str,
        archived_too: bool,
    ) -> anyhow::Result<Vec<Asset>> {
        let sql = "WITH listed AS (SELECT * FROM assets WHERE workspace = $1 AND kind = $2 AND ($4 OR NOT archived))
                   SELECT spec, archived FROM listed
                   WHERE name = $3 OR ($3 = '' AND id IN (SELECT MAX(id) FROM listed GROUP BY name))
                   ORDER BY name, id DESC";
        let rows = query_as(sql)
            .bind(workspace)
            .bind(kind.name())
            .bind(name)
            .bind(archived_too)
            .fetch_all(&self.readers)
            .await?;
        rows.into_iter().map(decode).collect()
    }

    /// An empty version means all. Returns whether there was any.
    pub async fn set_archived(
        &self,
        workspace: &str,
        kind: AssetKind,
        asset: &AssetRef,
        archived: bool,
    ) -> anyhow::Result<bool> {
        let sql = "UPDATE assets SET archived = $1 WHERE workspace = $2 AND kind = $3 AND name = $4 AND ($5 = '' OR version = $5)";
        let query = query(sql).bind(archived).bind(workspace).bind(kind.name()).bind(&asset.name).bind(&asset.version);
        Ok(query.execute(&self.writer).await?.rows_affected() > 0)
    }
}
