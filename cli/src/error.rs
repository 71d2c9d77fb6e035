//! Errors as the user sees them: what failed, why, what to do, and an exit status.

use std::{io, process::ExitCode};

use console::style;
use runyard_proto::{refusal, text};
use runyard_spec::Diagnostic;
use tonic::{Code, Status};

use crate::terminal;

const REFUSED: u8 = 1;
const BAD_INPUT: u8 = 2;
const BROKEN_PIPE: u8 = 141;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    message: String,
    hint: String,
    status: u8,
}

/// A bad file, or bad arguments.
pub fn bad_input(message: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    Problem {
        message: message.into(),
        hint: hint.into(),
        status: BAD_INPUT,
    }
    .into()
}

pub fn refused(message: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    Problem {
        message: message.into(),
        hint: hint.into(),
        status: REFUSED,
    }
    .into()
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return BROKEN_PIPE.into();
    }
    let (message, excerpt, hint, status) = parts(error);
    if crate::connect::variable("RUNYARD_ERRORS").is_some_and(|format| format == "json") {
        let code = match error.downcast_ref::<Status>() {
            Some(status) => status.code(),
            None if status == BAD_INPUT => Code::InvalidArgument,
            None => Code::FailedPrecondition,
        };
        let error = serde_json::json!({"code": format!("{code:?}"), "message": message, "excerpt": excerpt, "hint": hint});
        eprintln!("{}", serde_json::json!({"error": error}));
        return status.into();
    }
    terminal::say(format!(
        "{} {}",
        style("error:").red().bold().for_stderr(),
        text::printable(&message)
    ));
    if let Some(excerpt) = excerpt {
        terminal::say(text::printable(&excerpt));
    }
    if let Some(hint) = hint {
        terminal::say(format!(
            "{} {}",
            style("hint:").cyan().bold().for_stderr(),
            text::printable(&hint)
        ));
    }
    status.into()
}

pub fn message(error: &anyhow::Error) -> String {
    parts(error).0
}

/// The message, the line of a file, the hint and the exit status.
fn parts(error: &anyhow::Error) -> (String, Option<String>, Option<String>, u8) {
    if let Some(diagnostic) = error.downcast_ref::<Diagnostic>() {
        (
            diagnostic.to_string(),
            diagnostic.excerpt(),
            diagnostic.hint.clone(),
            BAD_INPUT,
        )
    } else if let Some(problem) = error.downcast_ref::<Problem>() {
        (
            problem.message.clone(),
            None,
            Some(problem.hint.clone()),
            problem.status,
        )
    } else if let Some(status) = error.downcast_ref::<Status>() {
        let (message, hint) = describe(status);
        (
            message,
            None,
            hint,
            if status.code() == Code::InvalidArgument {
                BAD_INPUT
            } else {
                REFUSED
            },
        )
    } else {
        (format!("{error:#}"), None, None, REFUSED)
    }
}

fn describe(status: &Status) -> (String, Option<String>) {
    // Only a failure of the connection itself has a source.
    match anyhow::Chain::new(status).skip(1).last() {
        Some(cause) => (
            format!("cannot reach the scheduler: {cause}"),
            Some("see `runyard server status`, or check RUNYARD_SERVER if it is set".into()),
        ),
        None => (status.message().into(), refusal::hint(status)),
    }
}
