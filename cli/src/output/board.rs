//! A parent's children: a leaderboard of trials, or a list of steps.

use runyard_proto::{BoardRow, Run, RunStatus};
use runyard_text as text;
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

/// A summary, and at most `max_rows` rows under their headings. Empty for a run that has no children.
pub fn lines(run: &Run, max_rows: usize) -> Vec<String> {
    let Some(board) = run.board.as_ref().filter(|board| !board.rows.is_empty()) else {
        return Vec::new();
    };
    let metric = run
        .job
        .as_ref()
        .and_then(|job| job.objective())
        .map(|objective| objective.primary_metric.as_str());
    // In a long pipeline, the steps that have completed are left out first.
    let hidden = board.rows.len().saturating_sub(max_rows);
    let skipped = board
        .rows
        .iter()
        .take(hidden)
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
    let headings = [
        "NAME".into(),
        "STATUS".into(),
        text::printable(metric.unwrap_or_default()),
        String::new(),
    ];
    let mut rows = vec![headings];
    rows.extend(board.rows.iter().skip(skipped).take(max_rows).map(cells));

    let width = |column: usize| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max();
        match widest {
            None | Some(0) => 0,
            Some(widest) => widest + 2,
        }
    };
    let name_width = width(0);
    let status_width = width(1);
    let score_width = width(2);

    let mut lines = vec![board.summary.clone()];
    for [name, status, score, detail] in &rows {
        let line = format!("{name:name_width$}{status:status_width$}{score:score_width$}{detail}");
        lines.push(line.trim_end().into());
    }
    if hidden > 0 {
        lines.push(format!(
            "… and {hidden} more: runyard job list -p {}",
            run.name
        ));
    }
    lines
}
