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
        let on = |table: &str| {
            query(AssertSqlSafe(format!(
                "{verb} FROM {table} AND {which} {rest}"
            )))
            .bind(path)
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
pub(crate) enum Existing {
    /// If any would be lost, nothing is put.
    Spare,
    /// Those with the new ones' names are lost.
    Overwrite,
    /// All in the folder are lost.
    Clear,
}

/// Files on their way into `paths`. The caller has checked the lengths of their paths.
pub(super) struct Placement<'a> {
    pub workspace: &'a str,
    /// A logged model's id, or empty for the built-in datastore.
    pub root: &'a str,
    pub folder: &'a str,
    pub existing: Existing,
    /// They are a run's output.
    pub is_published: bool,
}

async fn entries_at(
    connection: &mut AnyConnection,
    tree: Tree<'_>,
    path: &str,
    rest: &str,
) -> sqlx::Result<Vec<File>> {
    let statement = tree.statement(
        &format!("SELECT {FILE_COLUMNS}"),
        path,
        &format!("{rest} ORDER BY path"),
    );
    statement
        .fetch_all(connection)
        .await?
        .iter()
        .map(decode_file)
        .collect()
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
    Ok(tree::select(
        &entries_at(connection, tree, "", "").await?,
        path,
        links,
    ))
}

/// Returns what has been lost, or with [`Existing::Spare`] what would be.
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
    let tree = Tree::LoggedModel {
        workspace,
        id: root,
    };
    let placed = entries.iter().map(|entry| File {
        path: blob::join(folder, &entry.path),
        ..entry.clone()
    });
    let new: BTreeMap<_, _> = placed.map(|entry| (entry.path.clone(), entry)).collect();
    let only_one = new
        .keys()
        .next()
        .filter(|_| new.len() == 1 && existing != Existing::Clear);
    let top = only_one.map_or(folder, String::as_str);
    let mut lost = entries_at(connection, tree, top, "").await?;
    for parent in tree::parents(top) {
        lost.extend(entries_at(connection, tree, parent, "AND path = $1").await?);
    }
    let folders: BTreeSet<_> = new.keys().flat_map(|path| tree::parents(path)).collect();
    lost.retain(|old| {
        let is_below_a_file =
            tree::parents(&old.path).any(|it| new.get(it).is_some_and(|it| !it.is_folder()));
        let is_in_the_way = folders.contains(old.path.as_str()) && !old.is_folder();
        let is_cleared = existing == Existing::Clear && blob::below(folder, &old.path).is_some();
        match new.get(&old.path) {
            Some(same_name) => (&same_name.hash, &same_name.target) != (&old.hash, &old.target),
            None => is_below_a_file || is_in_the_way || is_cleared,
        }
    });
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
    let row = |entry: &File| {
        let mut cells = vec![
            workspace.into(),
            root.into(),
            (if is_published { folder.len() as i64 } else { 0 }).into(),
        ];
        cells.extend(file_cells(entry));
        cells
    };
    let sql = format!(
        "INSERT INTO paths (workspace, root, published, {FILE_COLUMNS}) VALUES ?
         ON CONFLICT (workspace, root, path) DO UPDATE
         SET hash = excluded.hash, size = excluded.size, executable = excluded.executable, type = excluded.type,
             mode = excluded.mode, target = excluded.target, published = excluded.published"
    );
    rows::execute(connection, &sql, &new.values().map(row).collect::<Vec<_>>()).await?;
    blobs::expire(
        connection,
        &lost.iter().map(|old| old.hash.clone()).collect::<Vec<_>>(),
    )
    .await?;
    Ok(lost)
}

impl Store {
    /// The regular file at `path`, or those below it, by path. An empty `path` means all. Links are passed over.
    pub async fn files_at(&self, tree: Tree<'_>, path: &str) -> anyhow::Result<Vec<File>> {
        Ok(entries_at(
            &mut *self.readers.acquire().await?,
            tree,
            path,
            "AND type = 0",
        )
        .await?)
    }

    /// With links and folders. The inner error says why the links cannot be followed.
    pub async fn select_entries(
        &self,
        tree: Tree<'_>,
        path: &str,
        links: Links,
    ) -> anyhow::Result<Result<Vec<File>, String>> {
        Ok(select(&mut *self.readers.acquire().await?, tree, path, links).await?)
    }

    /// Those in the built-in datastore that an output at `path` would replace, and that were uploaded or are an output's below it.
    pub async fn foreign_files(&self, workspace: &str, path: &str) -> anyhow::Result<Vec<File>> {
        let tree = Tree::Datastore { workspace };
        let mut connection = self.readers.acquire().await?;
        let is_foreign = format!(
            "AND (published = 0 OR published > {}) AND type = 0",
            path.len()
        );
        let mut files = entries_at(&mut connection, tree, path, &is_foreign).await?;
        for parent in tree::parents(path) {
            files.extend(
                entries_at(
                    &mut connection,
                    tree,
                    parent,
                    "AND path = $1 AND published = 0 AND type = 0",
                )
                .await?,
            );
        }
        Ok(files)
    }

    pub async fn remove_files(&self, tree: Tree<'_>, path: &str) -> anyhow::Result<()> {
        self.write(tree.statement("DELETE", path, ""))
            .await
            .map(drop)
    }

    /// `root` is a logged model's id, or empty for the built-in datastore. Returns as [`put`] does.
    pub async fn put_files(
        &self,
        (workspace, root): (&str, &str),
        folder: &str,
        entries: &[File],
        existing: Existing,
    ) -> anyhow::Result<Vec<File>> {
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
