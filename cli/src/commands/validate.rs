//! `runyard validate`.

use std::path::PathBuf;

use clap::Args;
use runyard_proto::text;
use runyard_spec::{Diagnostic, Draft, Kind, Paths};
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
    let kind = arguments.kind.map_or_else(|| draft.kind(), Ok)?;
    let document = draft.validate(
        kind,
        if arguments.no_paths {
            Paths::Unchecked
        } else {
            Paths::MustExist
        },
    )?;
    let [warnings, mut unsupported] = [&document.warnings, &document.unsupported]
        .map(|all| all.iter().map(Diagnostic::summary).collect::<Vec<_>>());
    let refusals = document
        .restrictions
        .iter()
        .map(|restriction| restriction.refusal.summary());
    unsupported.extend(
        refusals
            .map(|refusal| format!("{refusal}, unless it is among the scheduler's `waived_keys`")),
    );
    let verdict = json!({"kind": kind.name(), "type": document.definition.type_name(), "warnings": warnings, "unsupported": unsupported});
    context.output.print(verdict, |_| {
        let notes = warnings
            .iter()
            .map(|note| format!("warning: {note}\n"))
            .chain(
                unsupported
                    .iter()
                    .map(|note| format!("unsupported: {note}\n")),
            );
        let but = if unsupported.is_empty() {
            ""
        } else {
            ", but cannot run here"
        };
        text::printable(&format!(
            "{}{} is a valid {} file{but}.",
            notes.collect::<String>(),
            arguments.file.display(),
            kind.name()
        ))
    })?;
    DONE
}
