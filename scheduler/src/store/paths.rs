//! Files by path: a run's, a logged model's, or the built-in datastore's.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{AttemptId, File, blob};
use sqlx::{Any, AnyConnection, AssertSqlSafe, FromRow, any::AnyArguments, query, query::Query};

use super::{Store, rows};

#[derive(Clone, Copy)]
pub(crate) enum Tree<'a> {
    /// An empty `output` is the run's artifacts.
    Run {
        id: AttemptId,
        output: &'a str,
    },
    Datastore {
        workspace: &'a str,
    },
    LoggedModel {
        workspace: &'a str,
        id: &'a str,
    },
}

impl Tree<'_> {
    /// `verb` on the file at `path`, or those below it. `0` is the character after `/`.
    fn statement(self, verb: &str, path: &str, rest: &str) -> Query<'static, Any, AnyArguments> {
        let which = if path.is_empty() {
            "$1 = ''"
        } else {
            "path >= $1 AND path < $1 || '0' AND (path = $1 OR path > $1 || '/')"
        };
        let on = |table: &str| query(AssertSqlSafe(format!("{verb} FROM {table} AND {which} {rest}"))).bind(path);
        let in_paths =
            |workspace: &str, root: &str| on("paths WHERE workspace = $2 AND root = $3").bind(workspace).bind(root);
        match self {
            Self::Run { id, output } => on("files WHERE run = $2 AND attempt = $3 AND output = $4")
                .bind(id.run as i64)
                .bind(i64::from(id.number))
                .bind(output),
            Self::Datastore { workspace } => in_paths(workspace, ""),
            Self::LoggedModel { workspace, id } => in_paths(workspace, id),
        }
    }
}

pub(super) async fn files_at(connection: &mut AnyConnection, tree: Tree<'_>, path: &str) -> anyhow::Result<Vec<File>> {
    let rows =
        tree.statement("SELECT path, size, hash, executable", path, "ORDER BY path").fetch_all(connection).await?;
    let decode = |row| {
        let (path, size, hash, executable): (_, i64, _, i64) = FromRow::from_row(&row)?;
        Ok(File { path, size: size as u64, hash, executable: executable != 0 })
    };
    rows.into_iter().map(decode).collect()
}

/// The caller has checked the paths' lengths. Each goes below `folder`, and takes the place of a file where it needs a folder, and of a folder where it goes.
pub(super) async fn put(
    connection: &mut AnyConnection,
    workspace: &str,
    root: &str,
    folder: &str,
    files: &[File],
) -> anyhow::Result<()> {
    let tree = Tree::LoggedModel { workspace, id: root };
    let all: BTreeMap<_, _> = files.iter().map(|file| (blob::join(folder, &file.path), file)).collect();
    let folders_of = |path: &str| path.match_indices('/').map(|(end, _)| path[..end].to_owned()).collect::<Vec<_>>();
    let needed: BTreeSet<_> = all.keys().flat_map(|path| folders_of(path)).collect();
    let top = all.keys().next().filter(|_| all.len() == 1).map_or(folder, String::as_str);
    let existing = files_at(connection, tree, top).await?.into_iter().map(|file| file.path);
    let is_in_the_way =
        |path: &String| needed.contains(path) || folders_of(path).iter().any(|folder| all.contains_key(folder));
    for path in existing.filter(is_in_the_way).chain(folders_of(top)) {
        let sql = "DELETE FROM paths WHERE workspace = $1 AND root = $2 AND path = $3";
        query(sql).bind(workspace).bind(root).bind(path).execute(&mut *connection).await?;
    }
    let row = |(path, file): (&String, &&File)| {
        let texts = [workspace, root, path, &file.hash].map(rows::Cell::from);
        texts.into_iter().chain([file.size as i64, file.executable.into()].map(rows::Cell::from)).collect()
    };
    let sql = "INSERT INTO paths (workspace, root, path, hash, size, executable) VALUES ?
               ON CONFLICT (workspace, root, path) DO UPDATE
               SET hash = excluded.hash, size = excluded.size, executable = excluded.executable";
    Ok(rows::execute(connection, sql, &all.iter().map(row).collect::<Vec<_>>()).await?)
}

impl Store {
    /// The file at `path`, or those below it, by path. An empty `path` means all.
    pub async fn files_at(&self, tree: Tree<'_>, path: &str) -> anyhow::Result<Vec<File>> {
        files_at(&mut *self.readers.acquire().await?, tree, path).await
    }

    pub async fn remove_files(&self, tree: Tree<'_>, path: &str) -> anyhow::Result<()> {
        self.write(tree.statement("DELETE", path, "")).await.map(drop)
    }

    /// `root` is a logged model's id, or empty for the built-in datastore.
    pub async fn put_files(&self, workspace: &str, root: &str, folder: &str, files: &[File]) -> anyhow::Result<()> {
        let mut transaction = self.begin().await?;
        put(&mut transaction, workspace, root, folder, files).await?;
        Ok(transaction.commit().await?)
    }
}
