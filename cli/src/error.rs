//! Errors as the user sees them: what failed, why, what to do, and an exit status.

use std::{io, process::ExitCode};

use console::style;
use runyard_proto::refusal;
use runyard_spec::Diagnostic;
use runyard_text as text;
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

pub fn is_not_found(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<Status>()
        .is_some_and(|status| status.code() == Code::NotFound)
}

pub fn report(error: &anyhow::Error) -> ExitCode {
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return BROKEN_PIPE.into();
    }
    let Report {
        message,
        excerpt,
        hint,
        status,
    } = report_of(error);
    if crate::connect::variable("RUNYARD_ERRORS").is_some_and(|format| format == "json") {
        let code = match error.downcast_ref::<Status>() {
            Some(status) => status.code(),
            None if status == BAD_INPUT => Code::InvalidArgument,
            None => Code::FailedPrecondition,
        };
        let error = serde_json::json!({
            "code": format!("{code:?}"),
            "message": message,
            "excerpt": excerpt,
            "hint": hint,
        });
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
    report_of(error).message
}

struct Report {
    message: String,
    /// The line of a file that is at fault.
    excerpt: Option<String>,
    hint: Option<String>,
    /// The exit status.
    status: u8,
}

fn report_of(error: &anyhow::Error) -> Report {
    if let Some(diagnostic) = error.downcast_ref::<Diagnostic>() {
        Report {
            message: diagnostic.to_string(),
            excerpt: diagnostic.excerpt(),
            hint: diagnostic.hint.clone(),
            status: BAD_INPUT,
        }
    } else if let Some(problem) = error.downcast_ref::<Problem>() {
        Report {
            message: problem.message.clone(),
            excerpt: None,
            hint: Some(problem.hint.clone()),
            status: problem.status,
        }
    } else if let Some(status) = error.downcast_ref::<Status>() {
        let (message, hint) = describe(status);
        let is_bad_input = status.code() == Code::InvalidArgument;
        Report {
            message,
            excerpt: None,
            hint,
            status: if is_bad_input { BAD_INPUT } else { REFUSED },
        }
    } else {
        Report {
            message: format!("{error:#}"),
            excerpt: None,
            hint: None,
            status: REFUSED,
        }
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
