//! Files by path: a run's, a logged model's, or the built-in datastore's.

use std::collections::{BTreeMap, BTreeSet};

use runyard_proto::{
    AttemptId, File, blob,
    tree::{self, Links},
};
use sqlx::{Any, AnyConnection, AssertSqlSafe, any::AnyArguments, query, query::Query};

use super::{
    Store, blobs,
    files::{FILE_COLUMNS, decode_file, file_cells},
    rows,
};
use crate::Result;

#[derive(Clone, Copy)]
pub enum Tree<'a> {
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
    /// Applies `verb` to the file at `path`, or to the files below it. `0` is the character after
    /// `/`.
    fn statement(self, verb: &str, path: &str, rest: &str) -> Query<'static, Any, AnyArguments> {
        let which = if path.is_empty() {
            "$1 = ''"
        } else {
            "path >= $1 AND path < $1 || '0' AND (path = $1 OR path > $1 || '/')"
        };
        let on = |table: &str| {
            let sql = format!("{verb} FROM {table} AND {which} {rest}");
            query(AssertSqlSafe(sql)).bind(path)
        };
        let in_paths = |workspace: &str, root: &str| {
            on("paths WHERE workspace = $2 AND root = $3")
                .bind(workspace)
                .bind(root)
        };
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

/// What becomes of the files that are where new ones go.
#[derive(Clone, Copy, PartialEq)]
pub enum Existing {
    /// If any file would be lost, nothing is put.
    Spare,
    /// Files with the new files' names are lost.
    Overwrite,
    /// All files in the folder are lost.
    Clear,
}

/// Files on their way into `paths`. The caller has checked the lengths of their paths.
pub(super) struct Placement<'a> {
    pub workspace: &'a str,
    /// A logged model's id, or empty for the built-in datastore.
    pub root: &'a str,
    pub folder: &'a str,
    pub existing: Existing,
    /// The files are a run's output.
    pub is_published: bool,
}

async fn entries_at(
    connection: &mut AnyConnection,
    tree: Tree<'_>,
    path: &str,
    rest: &str,
) -> sqlx::Result<Vec<File>> {
    let verb = format!("SELECT {FILE_COLUMNS}");
    let rest = format!("{rest} ORDER BY path");
    let rows = tree
        .statement(&verb, path, &rest)
        .fetch_all(connection)
        .await?;
    rows.iter().map(decode_file).collect()
}

/// As [`tree::select`], whose refusal is the inner error.
pub(super) async fn select(
    connection: &mut AnyConnection,
    tree: Tree<'_>,
    path: &str,
    links: Links,
) -> sqlx::Result<Result<Vec<File>, String>> {
    let entries = entries_at(connection, tree, path, "").await?;
    let find_link = tree.statement("SELECT 1", "", "AND target <> '' LIMIT 1");
    let needs_no_links = !entries.is_empty() && !entries.iter().any(File::is_link);
    if needs_no_links || find_link.fetch_optional(&mut *connection).await?.is_none() {
        return Ok(Ok(entries));
    }
    let all = entries_at(connection, tree, "", "").await?;
    Ok(tree::select(&all, path, links))
}

/// The stored files that the `new` files would replace or remove.
async fn displaced(
    connection: &mut AnyConnection,
    to: &Placement<'_>,
    new: &BTreeMap<String, File>,
) -> sqlx::Result<Vec<File>> {
    let tree = Tree::LoggedModel {
        workspace: to.workspace,
        id: to.root,
    };
    let clears = to.existing == Existing::Clear;
    let top = match new.keys().next() {
        Some(only) if new.len() == 1 && !clears => only.as_str(),
        _ => to.folder,
    };
    let mut lost = entries_at(connection, tree, top, "").await?;
    for parent in tree::parents(top) {
        lost.extend(entries_at(connection, tree, parent, "AND path = $1").await?);
    }

    let folders: BTreeSet<_> = new.keys().flat_map(|path| tree::parents(path)).collect();
    let is_new_file = |path: &str| new.get(path).is_some_and(|entry| !entry.is_folder());
    lost.retain(|old| {
        let is_below_a_file = tree::parents(&old.path).any(is_new_file);
        let is_in_the_way = folders.contains(old.path.as_str()) && !old.is_folder();
        let is_cleared = clears && blob::below(to.folder, &old.path).is_some();
        match new.get(&old.path) {
            Some(same_name) => same_name.hash != old.hash || same_name.target != old.target,
            None => is_below_a_file || is_in_the_way || is_cleared,
        }
    });
    Ok(lost)
}

/// Returns the files that have been lost, or with [`Existing::Spare`] those that would be.
pub(super) async fn put(
    connection: &mut AnyConnection,
    to: Placement<'_>,
    entries: &[File],
) -> sqlx::Result<Vec<File>> {
    let Placement {
        workspace,
        root,
        folder,
        existing,
        is_published,
    } = to;
    let placed = entries.iter().map(|entry| File {
        path: blob::join(folder, &entry.path),
        ..entry.clone()
    });
    let new: BTreeMap<_, _> = placed.map(|entry| (entry.path.clone(), entry)).collect();
    let lost = displaced(connection, &to, &new).await?;
    if existing == Existing::Spare && !lost.is_empty() {
        return Ok(lost);
    }

    for old in lost.iter().filter(|old| !new.contains_key(&old.path)) {
        let sql = "DELETE FROM paths WHERE workspace = $1 AND root = $2 AND path = $3";
        query(sql)
            .bind(workspace)
            .bind(root)
            .bind(&old.path)
            .execute(&mut *connection)
            .await?;
    }

    let published = if is_published { folder.len() as i64 } else { 0 };
    let row = |entry: &File| {
        let mut cells = vec![workspace.into(), root.into(), published.into()];
        cells.extend(file_cells(entry));
        cells
    };
    let sql = format!(
        "INSERT INTO paths (workspace, root, published, {FILE_COLUMNS}) VALUES ?
         ON CONFLICT (workspace, root, path) DO UPDATE
         SET hash = excluded.hash, size = excluded.size, executable = excluded.executable,
         type = excluded.type,
             mode = excluded.mode, target = excluded.target, published = excluded.published"
    );
    let rows: Vec<_> = new.values().map(row).collect();
    rows::execute(connection, &sql, &rows).await?;

    let lost_hashes: Vec<_> = lost.iter().map(|old| old.hash.clone()).collect();
    blobs::expire(connection, &lost_hashes).await?;
    Ok(lost)
}

impl Store {
    /// The regular file at `path`, or those below it, by path. An empty `path` means all. Links are
    /// passed over.
    pub async fn files_at(&self, tree: Tree<'_>, path: &str) -> Result<Vec<File>> {
        let mut connection = self.readers.acquire().await?;
        Ok(entries_at(&mut connection, tree, path, "AND type = 0").await?)
    }

    /// Like [`Self::files_at`], with links and folders. The inner error says why the links cannot
    /// be followed.
    pub async fn select_entries(
        &self,
        tree: Tree<'_>,
        path: &str,
        links: Links,
    ) -> Result<Result<Vec<File>, String>> {
        Ok(select(&mut *self.readers.acquire().await?, tree, path, links).await?)
    }

    /// The files in the built-in datastore that an output at `path` would replace, and that were
    /// uploaded or belong to an output below `path`.
    pub async fn foreign_files(&self, workspace: &str, path: &str) -> Result<Vec<File>> {
        let tree = Tree::Datastore { workspace };
        let mut connection = self.readers.acquire().await?;
        let is_foreign = format!(
            "AND (published = 0 OR published > {}) AND type = 0",
            path.len()
        );
        let mut files = entries_at(&mut connection, tree, path, &is_foreign).await?;
        for parent in tree::parents(path) {
            let is_uploaded = "AND path = $1 AND published = 0 AND type = 0";
            files.extend(entries_at(&mut connection, tree, parent, is_uploaded).await?);
        }
        Ok(files)
    }

    pub async fn remove_files(&self, tree: Tree<'_>, path: &str) -> Result<()> {
        self.write(tree.statement("DELETE", path, "")).await?;
        Ok(())
    }

    /// `root` is a logged model's id, or empty for the built-in datastore. Returns as [`put`] does.
    pub async fn put_files(
        &self,
        (workspace, root): (&str, &str),
        folder: &str,
        entries: &[File],
        existing: Existing,
    ) -> Result<Vec<File>> {
        let mut transaction = self.begin().await?;
        let placement = Placement {
            workspace,
            root,
            folder,
            existing,
            is_published: false,
        };
        let lost = put(&mut transaction, placement, entries).await?;
        transaction.commit().await?;
        Ok(lost)
    }
}
