//! The same JSON, laid out for a person.

use comfy_table::{Attribute, Cell, Color, ContentArrangement, Table, presets};
use runyard_text as text;
use serde_json::{Value, json};

const MAX_CELL_LENGTH: usize = 2000;
const MIN_WRAP_WIDTH: u16 = 40;

fn new_table() -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    // A terminal that was never given a size reports a width of 0.
    if table.width().is_some_and(|width| width >= MIN_WRAP_WIDTH) {
        table.set_content_arrangement(ContentArrangement::Dynamic);
    }
    table
}

fn finish(mut table: Table) -> String {
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_blank),
        _ => false,
    }
}

/// The key says what a number or a string means.
fn format_value(key: &str, value: &Value) -> String {
    let is_bytes = matches!(key, "size" | "memory" | "gpu_memory" | "disk" | "disk_free");
    match value {
        Value::Null => String::new(),
        Value::Number(number) if is_bytes && let Some(count) = number.as_u64() => {
            text::bytes(count)
        }
        Value::Number(number)
            if number.is_f64()
                && let Some(real) = number.as_f64() =>
        {
            format!("{real:.4e}")
                .parse::<f64>()
                .map_or(number.to_string(), |rounded| json!(rounded).to_string())
        }
        // A user's tag can end in `_at` too.
        Value::String(time)
            if key.ends_with("_at")
                && time.ends_with('Z')
                && time.parse::<jiff::Timestamp>().is_ok() =>
        {
            format!("{:.19} UTC", time.replace('T', " "))
        }
        Value::String(text) => text::printable(text),
        Value::Array(items) => {
            let separator = if items.iter().any(Value::is_object) {
                "\n"
            } else {
                ", "
            };
            let items: Vec<_> = items.iter().map(|item| format_value(key, item)).collect();
            items.join(separator)
        }
        Value::Object(fields) => {
            let pairs = fields.iter().filter(|(_, value)| !is_blank(value));
            pairs
                .map(|(key, value)| {
                    format!("{}: {}", text::printable(key), format_value(key, value))
                })
                .collect::<Vec<_>>()
                .join(", ")
        }
        other => other.to_string(),
    }
}

fn cell(key: &str, value: &Value) -> Cell {
    let cell = Cell::new(text::shorten(&format_value(key, value), MAX_CELL_LENGTH));
    match (key, value.as_str()) {
        ("status", Some("Completed")) => cell.fg(Color::Green),
        ("status", Some("Failed")) | ("state", Some("unreachable")) => cell.fg(Color::Red),
        ("status", Some("Running")) | ("state", Some("busy")) => cell.fg(Color::Cyan),
        ("status", _) => cell.fg(Color::Yellow),
        _ => cell,
    }
}

fn heading(key: &str) -> Cell {
    Cell::new(text::printable(&key.replace('_', " "))).add_attribute(Attribute::Bold)
}

/// One object, a field a line.
pub fn fields(value: &Value) -> String {
    let mut table = new_table();
    for (key, value) in value.as_object().into_iter().flatten() {
        if !is_blank(value) {
            table.add_row([heading(key), cell(key, value)]);
        }
    }
    finish(table)
}

/// A list of objects, by the given fields.
pub fn rows(list: &Value, columns: &[&str]) -> String {
    let mut table = new_table();
    table.set_header(columns.iter().map(|column| heading(&column.to_uppercase())));
    for row in list.as_array().into_iter().flatten() {
        table.add_row(columns.iter().map(|column| cell(column, &row[column])));
    }
    // Names are for copying, so other columns are wrapped first.
    if let Some(first) = table.column_mut(0) {
        first.set_constraint(comfy_table::ColumnConstraint::ContentWidth);
    }
    finish(table)
}

/// Whatever a query has selected.
pub fn any(value: &Value) -> String {
    match (value, value[0].as_object()) {
        (Value::Object(_), _) => fields(value),
        (_, Some(first)) => rows(value, &first.keys().map(String::as_str).collect::<Vec<_>>()),
        (Value::Array(items), _) => items
            .iter()
            .map(|item| format_value("", item))
            .collect::<Vec<_>>()
            .join("\n"),
        (other, _) => format_value("", other),
    }
}

/// Each metric's last point.
pub fn metrics(all: &Value) -> String {
    let summary = |(name, points): (&String, &Value)| {
        let points = points.as_array().map_or(&[][..], Vec::as_slice);
        let last = points.last().unwrap_or(&Value::Null);
        let last_value = match last["value"].as_f64() {
            Some(count) if name.ends_with("_bytes") => json!(text::bytes(count as u64)),
            _ => last["value"].clone(),
        };
        json!({
            "metric": name,
            "last_value": last_value,
            "step": last["step"],
            "points": points.len(),
        })
    };
    rows(
        &all.as_object().into_iter().flatten().map(summary).collect(),
        &["metric", "last_value", "step", "points"],
    )
}

pub fn files(list: &Value) -> String {
    rows(list, &["path", "size"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_time_is_shown_as_one() {
        let shown = ["2030-01-31T04:30:00.123Z", "Tuesday"]
            .map(|value| format_value("trained_at", &value.into()));
        assert_eq!(shown, ["2030-01-31 04:30:00 UTC", "Tuesday"]);
    }
}
