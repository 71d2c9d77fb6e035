//! Outputs that become assets, or paths of the built-in datastore. That happens in the commit which completes their
//! run, so it happens once, for the attempt that counts, and before anyone sees the run as completed.

use prost::Message;
use runyard_proto::{Asset, AssetRef, AttemptId, File, RunStatus, tree::Links};
use sqlx::{AnyConnection, query, query_as};

use super::{
    AssetCreation, AttemptMetadata, OnRepeat, Store, StoredRun, Tree, assets, labels,
    paths::{self, Existing, Placement},
};

pub(crate) struct Publication {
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
    pub async fn plan_publication(
        &self,
        id: AttemptId,
        publication: Publication,
    ) -> anyhow::Result<()> {
        let sql =
            "INSERT INTO publications (run, attempt, output, asset, path, is_file, merges) VALUES ($1, $2, $3, $4, $5, $6, $7)
                   ON CONFLICT (run, attempt, output) DO UPDATE SET asset = $4";
        let Publication {
            output,
            asset,
            path,
            is_file,
            merges,
        } = publication;
        let insert = query(sql)
            .bind(id.run as i64)
            .bind(i64::from(id.number))
            .bind(output);
        let insert = insert
            .bind(asset.map(|asset| asset.encode_to_vec()))
            .bind(path);
        self.write(insert.bind(i64::from(is_file)).bind(i64::from(merges)))
            .await
            .map(drop)
    }

    /// Whether another run of the workspace is about to register this version.
    pub async fn is_version_planned(
        &self,
        workspace: &str,
        run: u64,
        wanted: &Asset,
    ) -> anyhow::Result<bool> {
        let sql = "SELECT asset FROM publications JOIN runs ON id = run WHERE workspace = $1 AND run <> $2 AND asset IS NOT NULL";
        let planned: Vec<Vec<u8>> = sqlx::query_scalar(sql)
            .bind(workspace)
            .bind(run as i64)
            .fetch_all(&self.readers)
            .await?;
        let identity = |asset: &Asset| (asset.kind(), asset.name.clone(), asset.version.clone());
        Ok(planned
            .iter()
            .filter_map(|it| Asset::decode(it.as_slice()).ok())
            .any(|it| identity(&it) == identity(wanted)))
    }
}

/// For runs that have just ended.
pub(super) async fn settle(
    connection: &mut AnyConnection,
    ended: &[&StoredRun],
) -> anyhow::Result<()> {
    let with_outputs = ended.iter().filter(|run| !run.job.outputs().is_empty());
    for run in with_outputs.collect::<Vec<_>>() {
        settle_one(connection, run).await?;
    }
    Ok(())
}

async fn settle_one(connection: &mut AnyConnection, run: &StoredRun) -> anyhow::Result<()> {
    let (
        id,
        StoredRun {
            workspace,
            owner,
            state: run,
            ..
        },
    ) = (run.last_attempt(), run);
    let sql = "DELETE FROM publications WHERE run = $1 RETURNING attempt, output, asset, path, is_file, merges";
    let mut planned: Vec<Row> = query_as(sql)
        .bind(run.id.0 as i64)
        .fetch_all(&mut *connection)
        .await?;
    planned.retain(|(attempt, ..)| {
        *attempt == i64::from(id.number) && run.status() == RunStatus::Completed
    });
    planned.sort();
    for (_, output, asset, path, is_file, merges) in planned {
        if !path.is_empty() {
            let within = if is_file == 0 { "" } else { &output };
            let tree = Tree::Run {
                id,
                output: &output,
            };
            let mut entries = paths::select(connection, tree, within, Links::Keep)
                .await?
                .map_err(anyhow::Error::msg)?;
            if is_file != 0 {
                entries = entries
                    .pop()
                    .map(|file| File {
                        path: String::new(),
                        ..file
                    })
                    .into_iter()
                    .collect();
            }
            let existing = if merges == 0 {
                Existing::Clear
            } else {
                Existing::Overwrite
            };
            let placement = Placement {
                workspace,
                root: "",
                folder: &path,
                existing,
                is_published: true,
            };
            paths::put(connection, placement, &entries).await?;
        }
        let Some(mut asset) = asset
            .map(|asset| Asset::decode(asset.as_slice()))
            .transpose()?
        else {
            continue;
        };
        let made = loop {
            match assets::create(
                connection,
                (workspace, owner),
                asset.clone(),
                OnRepeat::AddVersion,
            )
            .await?
            {
                AssetCreation::Created(made) | AssetCreation::Unchanged(made) => break made,
                // Somebody has created it in the moment since the run was found free to. It is too late to fail now.
                AssetCreation::Conflict => {
                    let taken = AssetRef::new(&asset.name, std::mem::take(&mut asset.version));
                    let warning = format!(
                        "{taken} was created while the run ended, so the output {output} has the next version."
                    );
                    labels::put_notes(
                        connection,
                        id,
                        vec![(
                            AttemptMetadata::Warning,
                            format!("version of {output}"),
                            warning.into(),
                        )],
                    )
                    .await?;
                }
            }
        };
        let made = AssetRef::new(made.name, made.version).encode_to_vec();
        labels::put_notes(
            connection,
            id,
            vec![(AttemptMetadata::Registered, output, made)],
        )
        .await?;
    }
    Ok(())
}
