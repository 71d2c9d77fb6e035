//! What an attempt has by name: parameters, tags, and the scheduler's own notes.

use std::collections::{BTreeMap, HashMap};

use prost::Message;
use runyard_proto::{AttemptId, Board, tree};
use runyard_text::some_of;
use sqlx::{AnyConnection, FromRow};

use super::{
    Store,
    results::{attempt_id, text},
    rows::{self, SqlValue},
};
use crate::Result;

/// The value of a tag that has been removed. It is not UTF-8, so no tag has it.
pub(super) const REMOVED: &[u8] = &[0xff];

/// What else is kept of an attempt by name, beside its parameters and tags.
#[derive(Clone, Copy)]
pub enum AttemptMetadata {
    /// The hash of the attempt's UsedEnvironment.
    Used,
    /// By output, an AssetRef.
    Registered,
    /// By output, the External where the child that produced the output wrote it.
    Place,
    /// A parent's last Board.
    Board,
    /// Into how many mini-batches the input splits, and the workers' digest of them.
    Split,
    /// The run, or a descendant, has called the model registry or has searched for runs.
    UsedRegistry,
    /// The attempt has inherited what the last attempt stored.
    Resumed,
    /// By rank: every file of its named outputs is stored.
    Collected,
    /// The key by which the attempt's nodes recognise each other.
    LaunchKey,
    /// The image that the attempt's pods start from.
    PodImage,
    /// A text for the run's warnings.
    Warning,
    /// By path: its nodes have written different files there.
    Collision,
    /// By what it is about: the digest of something outside the job that could have changed its
    /// result.
    Observation,
    /// Why the run's results cannot be reused, although it has completed.
    Flaw,
    /// By output in a mounted folder, and of the first attempt: up to when the files there are an
    /// earlier run's.
    StaleUntil,
    /// The rank that publishes its outputs.
    Publisher,
    /// The agent's Preparation.
    Preparation,
    /// These three are MLflow's JSON.
    DatasetInput,
    ModelInput,
    ModelOutput,
}

impl AttemptMetadata {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Used => "used",
            Self::Registered => "registered",
            Self::Place => "place",
            Self::Board => "board",
            Self::Split => "split",
            Self::UsedRegistry => "used_registry",
            Self::Resumed => "resumed",
            Self::Collected => "collected",
            Self::LaunchKey => "launch_key",
            Self::PodImage => "pod_image",
            Self::Warning => "warning",
            Self::Collision => "collision",
            Self::Observation => "observation",
            Self::Flaw => "flaw",
            Self::StaleUntil => "stale_until",
            Self::Publisher => "publisher",
            Self::Preparation => "preparation",
            Self::DatasetInput => "dataset_input",
            Self::ModelInput => "model_input",
            Self::ModelOutput => "model_output",
        }
    }
}

#[derive(Default)]
pub struct Labels {
    pub parameters: BTreeMap<String, String>,
    pub tags: BTreeMap<String, String>,
    removed_tags: Vec<String>,
    /// All other metadata, in the order stored.
    notes: Vec<Note>,
}

struct Note {
    kind: String,
    name: String,
    value: Vec<u8>,
}

impl Labels {
    pub fn notes(&self, kind: AttemptMetadata) -> impl Iterator<Item = (&str, &[u8])> {
        self.notes
            .iter()
            .filter(move |note| note.kind == kind.name())
            .map(|note| (note.name.as_str(), note.value.as_slice()))
    }

    pub fn last_board(&self) -> Option<Board> {
        self.notes(AttemptMetadata::Board)
            .find_map(|(_, board)| Board::decode(board).ok())
    }

    /// The warnings that the attempt's agents and the scheduler have noted.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings: Vec<_> = self
            .notes(AttemptMetadata::Warning)
            .map(|(_, warning)| text(warning.into()))
            .collect();
        let paths = some_of(
            self.notes(AttemptMetadata::Collision)
                .map(|(path, _)| tree::shown(path)),
        );
        if !paths.is_empty() {
            warnings.push(format!(
                "Its nodes wrote different files at {paths}. The first node's has that name, \
                 and each other has `.node-N` before its extension."
            ));
        }
        warnings
    }

    pub fn is_removed(&self, tag: &String) -> bool {
        self.removed_tags.contains(tag)
    }
}

pub(super) async fn put_notes(
    connection: &mut AnyConnection,
    id: AttemptId,
    notes: Vec<(AttemptMetadata, String, Vec<u8>)>,
) -> sqlx::Result<()> {
    let first = super::outside_sequence(notes.len());
    let mut rows = BTreeMap::new();
    for ((kind, name, value), sequence) in notes.into_iter().zip(first..) {
        let row: Vec<SqlValue> = vec![
            (id.run as i64).into(),
            i64::from(id.number).into(),
            (sequence as i64).into(),
            kind.name().into(),
            name.as_bytes().into(),
            value.as_slice().into(),
        ];
        rows.insert((kind.name(), name), row);
    }
    let sql = "INSERT INTO labels (run, attempt, sequence, kind, name, value) VALUES ?
               ON CONFLICT DO NOTHING";
    let rows: Vec<_> = rows.into_values().collect();
    rows::execute(connection, sql, &rows).await
}

impl Store {
    pub async fn put_notes(
        &self,
        id: AttemptId,
        notes: Vec<(AttemptMetadata, String, Vec<u8>)>,
    ) -> Result<()> {
        let mut transaction = self.begin().await?;
        put_notes(&mut transaction, id, notes).await?;
        Ok(transaction.commit().await?)
    }

    /// If several values were put under the name, the first is kept.
    pub async fn note(
        &self,
        id: AttemptId,
        kind: AttemptMetadata,
        name: &str,
    ) -> Result<Option<Vec<u8>>> {
        let sql =
            "SELECT value FROM labels WHERE run = $1 AND attempt = $2 AND kind = $3 AND name = $4";
        let query = sqlx::query_scalar(sql)
            .bind(id.run as i64)
            .bind(i64::from(id.number))
            .bind(kind.name())
            .bind(name.as_bytes());
        Ok(query.fetch_optional(&self.readers).await?)
    }

    pub async fn labels(&self, id: AttemptId) -> Result<Labels> {
        Ok(self.labels_of(&[id]).await?.remove(&id).unwrap_or_default())
    }

    pub async fn labels_of(&self, ids: &[AttemptId]) -> Result<HashMap<AttemptId, Labels>> {
        let sql =
            "SELECT run, attempt, kind, name, value FROM labels WHERE run IN (?) ORDER BY sequence";
        let mut all = HashMap::<_, Labels>::new();
        for row in self.rows_of_runs(sql, ids).await? {
            let (run, attempt, kind, name, value): (_, _, String, _, Vec<u8>) =
                FromRow::from_row(&row)?;
            let labels = all.entry(attempt_id(run, attempt)).or_default();
            match kind.as_str() {
                "tag" if value == REMOVED => labels.removed_tags.push(text(name)),
                "tag" => {
                    labels.tags.insert(text(name), text(value));
                }
                "parameter" => {
                    labels.parameters.insert(text(name), text(value));
                }
                _ => labels.notes.push(Note {
                    kind,
                    name: text(name),
                    value,
                }),
            }
        }
        Ok(all)
    }
}
