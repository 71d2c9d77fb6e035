//! Putting together the files of an attempt's nodes, each of which has folders of its own.
//!
//! At each path the lowest node's file stands. Another node's with other content is kept as
//! `NAME.node-N.EXTENSION`.

use std::collections::BTreeMap;

use runyard_proto::{AttemptId, File, WORKDIR_OUTPUT, blob, tree};
use sqlx::{AnyConnection, Row, any::AnyRow, query};

use super::{
    AttemptMetadata,
    files::{self, COLUMNS, Change, with_keys},
    labels::put_notes,
    results::BAND,
    rows::{self, SqlValue},
};

/// What the nodes have at one path.
pub(super) type Versions = BTreeMap<u32, Change>;

pub(super) fn by_path(rows: &[AnyRow]) -> sqlx::Result<BTreeMap<(String, String), Versions>> {
    let mut all = BTreeMap::<_, Versions>::new();
    for row in rows {
        let version = Change::decode(row)?;
        let node = row.try_get::<i64, _>("node")? as u32;
        all.entry((version.output.clone(), version.file.path.clone()))
            .or_default()
            .insert(node, version);
    }
    Ok(all)
}

fn has_same_content(a: &File, b: &File) -> bool {
    a.is_folder() == b.is_folder() && a.hash == b.hash && a.target == b.target
}

/// The rows of `files` that represent these versions: one for each distinct content.
pub(super) fn merged(versions: &Versions) -> Vec<Change> {
    let mut distinct = Vec::<Change>::new();
    for (node, version) in versions {
        if distinct
            .iter()
            .any(|other| has_same_content(&other.file, &version.file))
        {
            continue;
        }
        let mut version = version.clone();
        if !distinct.is_empty() {
            version.file.path = tree::with_word(&version.file.path, &format!("node-{node}"));
        }
        distinct.push(version);
    }
    distinct
}

/// Returns the hashes that the paths had.
pub(super) async fn apply(
    connection: &mut AnyConnection,
    id: AttemptId,
    node: u32,
    changes: Vec<Change>,
) -> sqlx::Result<Vec<String>> {
    // SQLite has one writer at a time anyway.
    if rows::is_postgres(connection) {
        query("SELECT 1 FROM pg_advisory_xact_lock($1)")
            .bind(id.run as i64)
            .execute(&mut *connection)
            .await?;
    }

    let keys: Vec<_> = changes.iter().map(|change| change.key(id)).collect();
    let sql = format!("SELECT node, {COLUMNS} {}", with_keys("node_files"));
    let mut known = by_path(&rows::fetch(connection, &sql, &keys).await?)?;

    let mut old_rows = keys.clone();
    let mut old_hashes = Vec::new();
    let mut node_rows = Vec::new();
    let mut new_rows = Vec::new();
    let mut collisions = Vec::new();
    let mut resolved = Vec::new();
    for change in changes {
        let mut versions = known
            .remove(&(change.output.clone(), change.file.path.clone()))
            .unwrap_or_default();
        let before = merged(&versions);
        let name = collision_name(&change);
        record_change(&mut versions, node, change);
        let after = merged(&versions);
        old_rows.extend(before.iter().skip(1).map(|row| row.key(id)));
        old_hashes.extend(before.iter().map(|row| row.file.hash.clone()));
        match name {
            Some(name) if after.len() > 1 => {
                collisions.push((AttemptMetadata::Collision, name, Vec::new()))
            }
            Some(name) if before.len() > 1 => resolved.push(name),
            _ => {}
        }
        for (node, version) in &versions {
            let mut row = version.row(id);
            row.push(i64::from(*node).into());
            node_rows.push(row);
        }
        new_rows.extend(after);
    }

    delete_rows(connection, "node_files", &keys).await?;
    delete_rows(connection, "files", &old_rows).await?;
    let sql = format!("INSERT INTO node_files (run, attempt, {COLUMNS}, node) VALUES ?");
    rows::execute(connection, &sql, &node_rows).await?;
    files::put(connection, id, &new_rows).await?;
    put_notes(connection, id, collisions).await?;
    for name in resolved {
        remove_collision(connection, id, &name).await?;
    }
    Ok(old_hashes)
}

async fn delete_rows(
    connection: &mut AnyConnection,
    table: &str,
    keys: &[Vec<SqlValue>],
) -> sqlx::Result<()> {
    let key = "run, attempt, output, path";
    let wanted = with_keys(table);
    let sql = format!("DELETE FROM {table} WHERE ({key}) IN (SELECT {key} {wanted})");
    rows::execute(connection, &sql, keys).await
}

async fn remove_collision(
    connection: &mut AnyConnection,
    id: AttemptId,
    name: &str,
) -> sqlx::Result<()> {
    let sql = "DELETE FROM labels WHERE run = $1 AND attempt = $2 AND kind = $3 AND name = $4";
    query(sql)
        .bind(id.run as i64)
        .bind(i64::from(id.number))
        .bind(AttemptMetadata::Collision.name())
        .bind(name.as_bytes())
        .execute(connection)
        .await?;
    Ok(())
}

fn record_change(versions: &mut Versions, node: u32, change: Change) {
    match versions.get(&node) {
        Some(own) if own.sequence >= change.sequence => return,
        Some(_) => {}
        // This node had inherited another node's file from the last attempt, and has now replaced
        // it.
        None => versions.retain(|_, version| version.sequence >= BAND),
    }
    if change.is_removal {
        versions.remove(&node);
    } else {
        versions.insert(node, change);
    }
}

/// The path as `job files` shows it. `None` for logs and the working folder, where each node is
/// expected to have its own files.
fn collision_name(Change { output, file, .. }: &Change) -> Option<String> {
    match output.as_str() {
        WORKDIR_OUTPUT => None,
        "" => blob::below("logs", &file.path)
            .is_none()
            .then(|| file.path.clone()),
        name => Some(format!("named-outputs/{name}/{}", file.path)),
    }
}
