//! Data on standard output: for a person at a terminal, and JSON for a pipe.

pub mod asset;
pub mod board;
pub mod endpoint;
pub mod instance;
pub mod json;
pub mod kubernetes;
mod list;
pub mod schedule;
pub mod table;

use std::io::{self, IsTerminal, Write};

use clap::{Args, ValueEnum};
use runyard_text as text;
use serde_json::Value;

#[derive(Args)]
pub struct Output {
    /// [default: table on a terminal, json in a pipe]
    #[arg(
        short = 'o',
        long = "output",
        global = true,
        value_name = "FORMAT",
        ignore_case = true
    )]
    format: Option<Format>,
    /// A JMESPath expression that selects from the JSON
    #[arg(long, global = true, value_name = "JMESPATH", value_parser = check_query)]
    query: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    #[value(alias = "jsonc")]
    Json,
    #[value(alias = "yamlc")]
    Yaml,
    Tsv,
    Table,
    None,
}

/// Checked before anything is done, since a query is applied only afterwards.
fn check_query(query: &str) -> Result<String, String> {
    jmespath::compile(query)
        .map(|_| query.into())
        .map_err(|error| error.to_string())
}

impl Output {
    pub fn is_for_a_person(&self) -> bool {
        if self.query.is_some() {
            return false;
        }
        match self.format {
            Some(format) => format == Format::Table,
            None => io::stdout().is_terminal(),
        }
    }

    /// Prints a list, which a person sees as a table of `columns`.
    pub fn print_rows(&self, rows: Value, columns: &[&str]) -> anyhow::Result<()> {
        self.print(rows, |rows| table::rows(rows, columns))
    }

    pub fn print(
        &self,
        mut value: Value,
        for_a_person: impl FnOnce(&Value) -> String,
    ) -> anyhow::Result<()> {
        if let Some(query) = &self.query {
            let selected = jmespath::compile(query)?.search(&value).map_err(|error| {
                crate::error::bad_input(
                    format!("the query failed: {error}"),
                    "see the data with `-o json`",
                )
            })?;
            value = serde_json::to_value(&*selected)?;
        }
        let text = match self.format {
            _ if self.is_for_a_person() => for_a_person(&value),
            None | Some(Format::Json) => serde_json::to_string_pretty(&value)?,
            Some(Format::Yaml) => serde_saphyr::to_string(&value)?.trim_end().into(),
            Some(Format::Tsv) => tsv(&value),
            Some(Format::Table) => table::any(&value),
            Some(Format::None) => String::new(),
        };
        if !text.is_empty() {
            writeln!(io::stdout(), "{text}")?;
        }
        Ok(())
    }
}

/// A row for each item of a list. A value cannot start a row or a column of its own, nor act in a terminal.
fn tsv(value: &Value) -> String {
    let cell = |value: &Value| match value {
        Value::Null => String::new(),
        Value::String(text) => text::printable(&text.replace(['\t', '\n', '\r'], " ")),
        other => text::printable(&other.to_string()),
    };
    let row = |value: &Value| match value {
        Value::Object(fields) => fields.values().map(cell).collect::<Vec<_>>().join("\t"),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join("\t"),
        other => cell(other),
    };
    match value {
        Value::Array(rows) => rows.iter().map(row).collect::<Vec<_>>().join("\n"),
        other => row(other),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_cannot_break_out_of_its_tsv_cell() {
        assert_eq!(
            super::tsv(&serde_json::json!([{"a": "x\ty\nz", "b": null, "c": 1}, "bare"])),
            "x y z\t\t1\nbare"
        );
        assert_eq!(
            super::tsv(&serde_json::json!([["a\x1b]0;b\x07", ["\u{9b}c"]]])),
            "a]0;b\t[\"c\"]"
        );
    }
}
