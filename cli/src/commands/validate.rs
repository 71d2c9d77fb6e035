//! `runyard validate`.

use std::path::PathBuf;

use clap::Args;
use runyard_spec::{Diagnostic, Draft, Kind, Paths};
use runyard_text as text;
use serde_json::json;

use super::{DONE, Exit};
use crate::{connect::Context, load::Overrides};

#[derive(Args)]
pub struct Arguments {
    #[arg(short, long)]
    file: PathBuf,
    /// Such as job, component, compute or online_deployment [default: from $schema, or else from the keys]
    #[arg(long)]
    kind: Option<Kind>,
    /// Do not check that code and data paths exist
    #[arg(long)]
    no_paths: bool,
    #[command(flatten)]
    overrides: Overrides,
}

pub fn run(context: &Context, arguments: &Arguments) -> Exit {
    let mut draft = Draft::from_file(&arguments.file)?;
    arguments.overrides.apply(&mut draft)?;
    let kind = match arguments.kind {
        Some(kind) => kind,
        None => draft.kind()?,
    };
    let paths = if arguments.no_paths {
        Paths::Unchecked
    } else {
        Paths::MustExist
    };
    let document = draft.validate(kind, paths)?;

    let warnings: Vec<_> = document.warnings.iter().map(Diagnostic::summary).collect();
    let mut unsupported: Vec<_> = document
        .unsupported
        .iter()
        .map(Diagnostic::summary)
        .collect();
    for restriction in &document.restrictions {
        let refusal = restriction.refusal.summary();
        unsupported.push(format!(
            "{refusal}, unless it is among the scheduler's `waived_keys`"
        ));
    }

    let verdict = json!({
        "kind": kind.name(),
        "type": document.definition.type_name(),
        "warnings": warnings,
        "unsupported": unsupported,
    });
    context.output.print(verdict, |_| {
        let mut notes = String::new();
        for note in &warnings {
            notes += &format!("warning: {note}\n");
        }
        for note in &unsupported {
            notes += &format!("unsupported: {note}\n");
        }
        let but = if unsupported.is_empty() {
            ""
        } else {
            ", but cannot run here"
        };
        text::printable(&format!(
            "{notes}{} is a valid {} file{but}.",
            arguments.file.display(),
            kind.name()
        ))
    })?;
    DONE
}
