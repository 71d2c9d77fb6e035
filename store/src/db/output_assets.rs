//! Outputs that become assets, or paths of the built-in datastore. That happens in the commit which
//! completes their run, so it happens once, for the attempt that counts, and before anyone sees the
//! run as completed.

use prost::Message;
use runyard_proto::{Asset, AssetRef, AttemptId, File, RunStatus, tree::Links};
use sqlx::{AnyConnection, query, query_as};

use super::{
    AssetCreation, AttemptMetadata, OnRepeat, Store, StoredRun, Tree, assets, labels,
    paths::{self, Existing, Placement},
};
use crate::{Result, StoreError};

pub struct Publication {
    pub output: String,
    pub asset: Option<Asset>,
    /// In the built-in datastore. May be empty.
    pub path: String,
    pub is_file: bool,
    pub merges: bool,
}

/// The attempt, and then the fields of a [`Publication`].
type Row = (i64, String, Option<Vec<u8>>, String, i64, i64);

impl Store {
    pub async fn plan_publication(&self, id: AttemptId, publication: Publication) -> Result<()> {
        let sql = "INSERT INTO publications (run, attempt, output, asset, path, is_file, merges)
             VALUES ($1, $2, $3, $4, $5, $6, $7)
                   ON CONFLICT (run, attempt, output) DO UPDATE SET asset = $4";
        let insert = query(sql)
            .bind(id.run as i64)
            .bind(i64::from(id.number))
            .bind(publication.output)
            .bind(publication.asset.map(|asset| asset.encode_to_vec()))
            .bind(publication.path)
            .bind(i64::from(publication.is_file))
            .bind(i64::from(publication.merges));
        self.write(insert).await?;
        Ok(())
    }

    /// Whether another run of the workspace is about to register this version.
    pub async fn is_version_planned(
        &self,
        workspace: &str,
        run: u64,
        wanted: &Asset,
    ) -> Result<bool> {
        let sql = "SELECT asset FROM publications JOIN runs ON id = run
                   WHERE workspace = $1 AND run <> $2 AND asset IS NOT NULL";
        let planned: Vec<Vec<u8>> = sqlx::query_scalar(sql)
            .bind(workspace)
            .bind(run as i64)
            .fetch_all(&self.readers)
            .await?;
        let identity = |asset: &Asset| (asset.kind(), asset.name.clone(), asset.version.clone());
        Ok(planned
            .iter()
            .filter_map(|bytes| Asset::decode(bytes.as_slice()).ok())
            .any(|asset| identity(&asset) == identity(wanted)))
    }
}

/// Carries out the planned publications of runs that have just ended.
pub(super) async fn publish(connection: &mut AnyConnection, ended: &[&StoredRun]) -> Result<()> {
    for run in ended {
        if !run.job.outputs().is_empty() {
            publish_outputs(connection, run).await?;
        }
    }
    Ok(())
}

async fn publish_outputs(connection: &mut AnyConnection, run: &StoredRun) -> Result<()> {
    let id = run.last_attempt();
    let sql = "DELETE FROM publications WHERE run = $1
               RETURNING attempt, output, asset, path, is_file, merges";
    let mut planned: Vec<Row> = query_as(sql)
        .bind(run.state.id.0 as i64)
        .fetch_all(&mut *connection)
        .await?;
    planned.retain(|(attempt, ..)| {
        *attempt == i64::from(id.number) && run.state.status() == RunStatus::Completed
    });
    planned.sort();

    for (_, output, asset, path, is_file, merges) in planned {
        if !path.is_empty() {
            let existing = if merges == 0 {
                Existing::Clear
            } else {
                Existing::Overwrite
            };
            let placement = Placement {
                workspace: &run.workspace,
                root: "",
                folder: &path,
                existing,
                is_published: true,
            };
            let entries = output_entries(connection, id, &output, is_file != 0).await?;
            paths::put(connection, placement, &entries).await?;
        }
        if let Some(asset) = asset {
            register(connection, run, output, Asset::decode(asset.as_slice())?).await?;
        }
    }
    Ok(())
}

/// The paths are relative to the output's destination, so a single file's path is empty.
async fn output_entries(
    connection: &mut AnyConnection,
    id: AttemptId,
    output: &str,
    is_file: bool,
) -> Result<Vec<File>> {
    let within = if is_file { output } else { "" };
    let tree = Tree::Run { id, output };
    let mut entries = paths::select(connection, tree, within, Links::Keep)
        .await?
        .map_err(StoreError::unavailable)?;
    if is_file && let Some(mut file) = entries.pop() {
        file.path.clear();
        return Ok(vec![file]);
    }
    Ok(entries)
}

/// Creates the asset, and notes which version the output became.
async fn register(
    connection: &mut AnyConnection,
    run: &StoredRun,
    output: String,
    mut asset: Asset,
) -> Result<()> {
    let id = run.last_attempt();
    let created = loop {
        let creation = assets::create(
            connection,
            &run.workspace,
            &run.owner,
            asset.clone(),
            OnRepeat::AddVersion,
        )
        .await?;
        match creation {
            AssetCreation::Created(created) | AssetCreation::Unchanged(created) => break created,
            // Somebody has created this version since it was found to be free. It is too late to
            // fail the run.
            AssetCreation::Conflict => {
                let taken = AssetRef::new(&asset.name, std::mem::take(&mut asset.version));
                let warning = format!(
                    "{taken} was created while the run ended, \
                     so the output {output} has the next version."
                );
                let note = (
                    AttemptMetadata::Warning,
                    format!("version of {output}"),
                    warning.into(),
                );
                labels::put_notes(connection, id, vec![note]).await?;
            }
        }
    };

    let reference = AssetRef::new(created.name, created.version).encode_to_vec();
    let note = (AttemptMetadata::Registered, output, reference);
    labels::put_notes(connection, id, vec![note]).await?;
    Ok(())
}
