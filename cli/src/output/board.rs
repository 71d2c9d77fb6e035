//! A parent's children: a leaderboard of trials, or a list of steps.

use runyard_proto::{BoardRow, Run, RunStatus, text};
use serde_json::{Value, json};

use super::json::optional;

pub fn json(row: &BoardRow) -> Value {
    json!({
        "key": row.key,
        "name": optional(&row.name),
        "status": row.status().name(),
        "score": row.score.map(|score| text::non_finite(score).map_or(json!(score), Value::from)),
        "reused": row.reused,
        "detail": row.detail,
    })
}

/// A summary, and at most `most` rows under their heads. Empty for a run that has no children.
pub fn lines(run: &Run, most: usize) -> Vec<String> {
    let Some(board) = run.board.as_ref().filter(|board| !board.rows.is_empty()) else {
        return Vec::new();
    };
    let metric = run
        .job
        .as_ref()
        .and_then(|job| job.objective())
        .map(|objective| objective.primary_metric.as_str());
    // In a long pipeline, the steps that have completed give way.
    let spare = board.rows.len().saturating_sub(most);
    let done = board
        .rows
        .iter()
        .take(spare)
        .take_while(|row| metric.is_none() && row.status() == RunStatus::Completed)
        .count();
    let cells = |row: &BoardRow| {
        let name = if row.name.is_empty() {
            &row.key
        } else {
            &row.name
        };
        [
            name.clone(),
            row.status().name().into(),
            row.score.map(text::number).unwrap_or_default(),
            text::printable(&row.detail),
        ]
    };
    let heads = [
        "NAME".into(),
        "STATUS".into(),
        text::printable(metric.unwrap_or_default()),
        String::new(),
    ];
    let rows: Vec<[String; 4]> = [heads]
        .into_iter()
        .chain(board.rows.iter().skip(done).take(most).map(cells))
        .collect();
    let [a, b, c] = [0, 1, 2].map(|column| {
        rows.iter()
            .map(|row| row[column].chars().count() + 2)
            .max()
            .filter(|width| *width > 2)
            .unwrap_or(0)
    });
    let rows = rows.iter().map(|[name, status, score, detail]| {
        format!("{name:a$}{status:b$}{score:c$}{detail}")
            .trim_end()
            .into()
    });
    let more = (spare > 0).then(|| format!("… and {spare} more: runyard job list -p {}", run.name));
    [board.summary.clone()]
        .into_iter()
        .chain(rows)
        .chain(more)
        .collect()
}
