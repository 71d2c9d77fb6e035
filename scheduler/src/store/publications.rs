//! Outputs that become assets, or paths of the built-in datastore. That happens in the commit which completes their
//! run, so it happens once, for the attempt that counts, and before anyone sees the run as completed.

use prost::Message;
use runyard_proto::{Asset, AssetRef, AttemptId, File, RunStatus};
use sqlx::{AnyConnection, query, query_as};

use super::{AssetCreation, Note, OnRepeat, Store, StoredRun, Tree, assets, labels, paths};

pub(crate) struct Publication {
    pub output: String,
    pub asset: Option<Asset>,
    /// In the built-in datastore. May be empty.
    pub path: String,
    pub is_file: bool,
}

/// The attempt, and then the fields of a [`Publication`].
type Row = (i64, String, Option<Vec<u8>>, String, i64);

impl Store {
    pub async fn plan_publication(&self, id: AttemptId, publication: Publication) -> anyhow::Result<()> {
        let sql =
            "INSERT INTO publications (run, attempt, output, asset, path, is_file) VALUES ($1, $2, $3, $4, $5, $6)
                   ON CONFLICT (run, attempt, output) DO UPDATE SET asset = $4";
        let Publication { output, asset, path, is_file } = publication;
        let insert = query(sql).bind(id.run as i64).bind(i64::from(id.number)).bind(output);
        self.write(insert.bind(asset.map(|asset| asset.encode_to_vec())).bind(path).bind(i64::from(is_file)))
            .await
            .map(drop)
    }
}

/// For runs that have just ended.
pub(super) async fn settle(connection: &mut AnyConnection, ended: &[&StoredRun]) -> anyhow::Result<()> {
    let with_outputs = ended.iter().filter(|run| !run.job.outputs().is_empty());
    for run in with_outputs.collect::<Vec<_>>() {
        settle_one(connection, run).await?;
    }
    Ok(())
}

async fn settle_one(connection: &mut AnyConnection, run: &StoredRun) -> anyhow::Result<()> {
    let (id, StoredRun { workspace, owner, state: run, .. }) = (run.last_attempt(), run);
    let sql = "DELETE FROM publications WHERE run = $1 RETURNING attempt, output, asset, path, is_file";
    let mut planned: Vec<Row> = query_as(sql).bind(run.id.0 as i64).fetch_all(&mut *connection).await?;
    planned.retain(|(attempt, ..)| *attempt == i64::from(id.number) && run.status() == RunStatus::Completed);
    planned.sort();
    for (_, output, asset, path, is_file) in planned {
        if !path.is_empty() {
            let mut files =
                paths::files_at(connection, Tree::Run { id, output: &output }, if is_file == 0 { "" } else { &output })
                    .await?;
            if is_file != 0 {
                files = files.pop().map(|file| File { path: String::new(), ..file }).into_iter().collect();
            }
            paths::put(connection, workspace, "", &path, &files).await?;
        }
        let Some(mut asset) = asset.map(|asset| Asset::decode(asset.as_slice())).transpose()? else { continue };
        let made = loop {
            match assets::create(connection, (workspace, owner), asset.clone(), OnRepeat::AddVersion).await? {
                AssetCreation::Created(made) | AssetCreation::Unchanged(made) => break made,
                // What a week of training has made is not thrown away for its number.
                AssetCreation::Conflict => asset.version.clear(),
            }
        };
        let made = AssetRef::new(made.name, made.version).encode_to_vec();
        labels::put_notes(connection, id, vec![(Note::Registered, output, made)]).await?;
    }
    Ok(())
}
