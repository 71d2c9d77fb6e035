//! Assets, their versions and their labels.

use prost::Message;
use runyard_proto::{Asset, AssetKind, AssetRef, unix_millis};
use sqlx::{AnyConnection, query, query_as, query_scalar};

use super::Store;
use crate::Result;

pub enum AssetCreation {
    Created(Asset),
    Unchanged(Asset),
    /// That version exists, with other content.
    Conflict,
}

/// What to do if no version is given, and the latest has the same content.
#[derive(Clone, Copy, PartialEq)]
pub enum OnRepeat {
    Keep,
    /// For a run's output, where each version stands for its run.
    AddVersion,
}

/// Binds an asset's workspace, kind and name as `$1` to `$3`.
macro_rules! bind_asset {
    ($query:expr, $workspace:expr, $kind:expr, $name:expr) => {
        $query.bind($workspace).bind($kind.name()).bind($name)
    };
}

async fn with_labels(
    connection: &mut AnyConnection,
    workspace: &str,
    kind: AssetKind,
    name: &str,
    rows: Vec<(Vec<u8>, i64)>,
) -> Result<Vec<Asset>> {
    let sql = "SELECT name, version, label FROM asset_labels
               WHERE workspace = $1 AND kind = $2 AND ($3 = '' OR name = $3) ORDER BY label";
    let labels: Vec<(String, String, String)> = bind_asset!(query_as(sql), workspace, kind, name)
        .fetch_all(connection)
        .await?;
    let decode = |(spec, archived): (Vec<u8>, i64)| {
        let asset = Asset::decode(spec.as_slice())?;
        let own = labels
            .iter()
            .filter(|(name, version, _)| (name, version) == (&asset.name, &asset.version));
        Ok(Asset {
            archived: archived != 0,
            labels: own.map(|(.., label)| label.clone()).collect(),
            ..asset
        })
    };
    rows.into_iter().map(decode).collect()
}

async fn find(
    connection: &mut AnyConnection,
    workspace: &str,
    kind: AssetKind,
    asset: &AssetRef,
) -> Result<Option<Asset>> {
    let sql = "SELECT spec, archived FROM assets
               WHERE workspace = $1 AND kind = $2 AND name = $3 AND CASE
                   WHEN $4 <> '' THEN version = $4
                   WHEN $5 = '' THEN archived = 0
                   ELSE version IN (
                       SELECT version FROM asset_labels
                       WHERE workspace = $1 AND kind = $2 AND name = $3 AND label = $5)
               END ORDER BY id DESC LIMIT 1";
    let query = bind_asset!(query_as(sql), workspace, kind, &asset.name)
        .bind(&asset.version)
        .bind(&asset.label);
    let rows = query.fetch_all(&mut *connection).await?;
    let mut found = with_labels(connection, workspace, kind, &asset.name, rows).await?;
    Ok(found.pop())
}

/// Assets are read before they are written, so writers hold this lock until the transaction ends.
async fn lock_assets(connection: &mut AnyConnection) -> sqlx::Result<()> {
    super::put_setting(connection, "asset_turn", "").await
}

/// The first free number above the highest numeric version.
async fn next_version(
    connection: &mut AnyConnection,
    workspace: &str,
    kind: AssetKind,
    name: &str,
) -> sqlx::Result<String> {
    let sql = "SELECT version FROM assets WHERE workspace = $1 AND kind = $2 AND name = $3";
    let versions: Vec<String> = bind_asset!(query_scalar(sql), workspace, kind, name)
        .fetch_all(connection)
        .await?;
    let highest = versions
        .iter()
        .filter_map(|version| version.parse::<u64>().ok())
        .max()
        .unwrap_or(0);
    let next = (u128::from(highest) + 1..)
        .map(|number| number.to_string())
        .find(|number| !versions.contains(number));
    Ok(next.unwrap_or_default())
}

pub(super) async fn create(
    connection: &mut AnyConnection,
    workspace: &str,
    owner: &str,
    mut asset: Asset,
    on_repeat: OnRepeat,
) -> Result<AssetCreation> {
    lock_assets(connection).await?;
    let kind = asset.kind();
    let has_version = !asset.version.is_empty();
    let is_repeat = |existing: &Asset| {
        existing.spec == asset.spec && (has_version || on_repeat == OnRepeat::Keep)
    };
    let reference = AssetRef::new(&asset.name, &asset.version);
    match find(connection, workspace, kind, &reference).await? {
        Some(existing) if is_repeat(&existing) => return Ok(AssetCreation::Unchanged(existing)),
        Some(_) if has_version => return Ok(AssetCreation::Conflict),
        _ => {}
    }

    if !has_version {
        asset.version = next_version(connection, workspace, kind, &asset.name).await?;
    }
    let now = unix_millis();
    let asset = Asset {
        created_at: now,
        updated_at: now,
        archived: false,
        labels: Vec::new(),
        ..asset
    };
    let sql = "INSERT INTO assets (id, workspace, kind, name, version, owner, archived, spec)
               SELECT COALESCE(MAX(id), 0) + 1, $1, $2, $3, $4, $5, 0, $6 FROM assets";
    bind_asset!(query(sql), workspace, kind, &asset.name)
        .bind(&asset.version)
        .bind(owner)
        .bind(asset.encode_to_vec())
        .execute(connection)
        .await?;
    Ok(AssetCreation::Created(asset))
}

impl Store {
    pub async fn find_asset(
        &self,
        workspace: &str,
        kind: AssetKind,
        asset: &AssetRef,
    ) -> Result<Option<Asset>> {
        find(&mut *self.readers.acquire().await?, workspace, kind, asset).await
    }

    /// The owners of one version, or of all versions if `version` is empty.
    pub async fn asset_owners(
        &self,
        workspace: &str,
        kind: AssetKind,
        name: &str,
        version: &str,
    ) -> Result<Vec<String>> {
        let sql = "SELECT DISTINCT owner FROM assets
                   WHERE workspace = $1 AND kind = $2 AND name = $3 AND ($4 = '' OR version = $4)";
        Ok(bind_asset!(query_scalar(sql), workspace, kind, name)
            .bind(version)
            .fetch_all(&self.readers)
            .await?)
    }

    pub async fn create_asset(
        &self,
        workspace: &str,
        owner: &str,
        asset: Asset,
        on_repeat: OnRepeat,
    ) -> Result<AssetCreation> {
        let mut transaction = self.begin().await?;
        let creation = create(&mut transaction, workspace, owner, asset, on_repeat).await?;
        transaction.commit().await?;
        Ok(creation)
    }

    /// Applies `change` to the version, including its labels and archiving. `None` if there is no
    /// such version.
    pub async fn change_asset(
        &self,
        workspace: &str,
        kind: AssetKind,
        reference: &AssetRef,
        change: impl FnOnce(&mut Asset),
    ) -> Result<Option<Asset>> {
        let mut transaction = self.begin().await?;
        lock_assets(&mut transaction).await?;
        let Some(mut asset) = find(&mut transaction, workspace, kind, reference).await? else {
            return Ok(None);
        };
        change(&mut asset);
        asset.labels.sort();
        asset.labels.dedup();
        let statement = |sql| {
            bind_asset!(query(sql), workspace, kind, asset.name.clone()).bind(asset.version.clone())
        };

        let sql = "UPDATE assets SET spec = $5, archived = $6
                   WHERE workspace = $1 AND kind = $2 AND name = $3 AND version = $4";
        statement(sql)
            .bind(asset.encode_to_vec())
            .bind(i64::from(asset.archived))
            .execute(&mut *transaction)
            .await?;
        let sql = "DELETE FROM asset_labels
                   WHERE workspace = $1 AND kind = $2 AND name = $3 AND version = $4";
        statement(sql).execute(&mut *transaction).await?;
        for label in &asset.labels {
            let sql = "INSERT INTO asset_labels (workspace, kind, name, version, label)
                       VALUES ($1, $2, $3, $4, $5)
                       ON CONFLICT (workspace, kind, name, label) DO UPDATE SET version = $4";
            statement(sql)
                .bind(label)
                .execute(&mut *transaction)
                .await?;
        }
        transaction.commit().await?;
        Ok(Some(asset))
    }

    /// Every version of `name`, or with no name the latest of each.
    pub async fn list_assets(
        &self,
        workspace: &str,
        kind: AssetKind,
        name: &str,
        archived_too: bool,
    ) -> Result<Vec<Asset>> {
        let sql = "WITH listed AS (SELECT * FROM assets
                                   WHERE workspace = $1 AND kind = $2 AND archived <= $4)
                   SELECT spec, archived FROM listed
                   WHERE name = $3 OR ($3 = '' AND id IN (SELECT MAX(id) FROM listed GROUP BY name))
                   ORDER BY name, id DESC";
        self.select_assets(sql, workspace, kind, name, archived_too)
            .await
    }

    /// The versions of `name`, or of all models if it is empty. By name, and then newest first.
    pub async fn model_versions(&self, workspace: &str, name: &str) -> Result<Vec<Asset>> {
        let sql = "SELECT spec, archived FROM assets
                   WHERE workspace = $1 AND kind = $2 AND ($3 = '' OR name = $3) AND archived <= $4
                   ORDER BY name, id DESC";
        self.select_assets(sql, workspace, AssetKind::Model, name, false)
            .await
    }

    async fn select_assets(
        &self,
        sql: &'static str,
        workspace: &str,
        kind: AssetKind,
        name: &str,
        archived_too: bool,
    ) -> Result<Vec<Asset>> {
        let mut connection = self.readers.acquire().await?;
        let rows = bind_asset!(query_as(sql), workspace, kind, name)
            .bind(i64::from(archived_too))
            .fetch_all(&mut *connection)
            .await?;
        with_labels(&mut connection, workspace, kind, name, rows).await
    }

    /// An empty version means all. Returns whether there was any.
    pub async fn set_archived(
        &self,
        workspace: &str,
        kind: AssetKind,
        asset: &AssetRef,
        archived: bool,
    ) -> Result<bool> {
        let sql = "UPDATE assets SET archived = $5
                   WHERE workspace = $1 AND kind = $2 AND name = $3 AND ($4 = '' OR version = $4)";
        let update = bind_asset!(query(sql), workspace, kind, &asset.name)
            .bind(&asset.version)
            .bind(i64::from(archived));
        Ok(self.write(update).await? > 0)
    }

    /// Archives every version, and takes their labels away. The numbers are not used again.
    pub async fn retire_model(&self, workspace: &str, name: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        for sql in [
            "UPDATE assets SET archived = 1 WHERE workspace = $1 AND kind = $2 AND name = $3",
            "DELETE FROM asset_labels WHERE workspace = $1 AND kind = $2 AND name = $3",
        ] {
            bind_asset!(query(sql), workspace, AssetKind::Model, name)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }
}
