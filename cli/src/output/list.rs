//! A list that is printed as it arrives, so that its length costs no memory.

use std::io::{self, BufWriter, Stdout, Write};

use serde_json::Value;

use super::{Format, Output, table, tsv};

/// A table's columns are measured over this many rows, and a longer list is several tables.
const TABLE_ROWS: usize = 1000;

pub struct List<'a> {
    output: &'a Output,
    columns: &'a [&'a str],
    stdout: BufWriter<Stdout>,
    /// Rows held back for a table, or for a query, which needs the whole list.
    held: Vec<Value>,
    count: usize,
}

impl Output {
    /// `columns` are those of the table.
    pub fn list<'a>(&'a self, columns: &'a [&'a str]) -> List<'a> {
        List {
            output: self,
            columns,
            stdout: BufWriter::new(io::stdout()),
            held: Vec::new(),
            count: 0,
        }
    }
}

impl List<'_> {
    pub fn push(&mut self, item: Value) -> anyhow::Result<()> {
        self.count += 1;
        match self.output.format {
            _ if self.output.query.is_some() => self.held.push(item),
            _ if self.output.is_for_a_person() => {
                if self.held.len() == TABLE_ROWS {
                    let rows = std::mem::take(&mut self.held).into();
                    writeln!(self.stdout, "{}", table::rows(&rows, self.columns))?;
                }
                self.held.push(item);
            }
            None | Some(Format::Json) => {
                let start = if self.count == 1 { "[" } else { "," };
                let indented = serde_json::to_string_pretty(&item)?.replace('\n', "\n  ");
                write!(self.stdout, "{start}\n  {indented}")?;
            }
            Some(Format::Yaml) => {
                let yaml = serde_saphyr::to_string(&[item])?;
                writeln!(self.stdout, "{}", yaml.trim_end_matches('\n'))?;
            }
            Some(Format::Tsv) => writeln!(self.stdout, "{}", tsv(&Value::Array(vec![item])))?,
            Some(Format::Table | Format::None) => {}
        }
        Ok(())
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        let is_printed = self.count > 0 && self.held.is_empty();
        if is_printed && matches!(self.output.format, None | Some(Format::Json)) {
            writeln!(self.stdout, "\n]")?;
        }
        self.stdout.flush()?;
        if is_printed {
            Ok(())
        } else {
            self.output.print_rows(self.held.into(), self.columns)
        }
    }
}
