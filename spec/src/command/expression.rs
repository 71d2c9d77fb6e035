//! Finding `${{…}}` and `$[[…]]` in text.

use runyard_proto::{CommandJob, input, piece::Piece};

use super::Error;
use crate::{diagnostic::suggest, macros, template::expressions};

/// Far above real use, and it bounds what a long value named over and over expands to.
const MAX_EXPRESSIONS: usize = 2000;

pub(super) enum Part {
    Text(String),
    /// With the expression as it was written.
    Value(Value, String),
}

#[derive(Clone)]
pub(super) enum Value {
    Literal(String),
    /// A path or a secret, which only the node knows.
    Path(Piece),
}

pub(super) fn parse(text: &str, job: &CommandJob) -> Result<Vec<Part>, Error> {
    if text.matches("${{").count() > MAX_EXPRESSIONS {
        return Err(Error::new(
            "",
            format!("there are more than {MAX_EXPRESSIONS} expressions"),
            "use a script",
        ));
    }
    let mut parts = Vec::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("$[[") {
        let unclosed = || Error::new("$[[", "`$[[` is never closed", "end it with `]]`");
        let (optional, after) = after.split_once("]]").ok_or_else(unclosed)?;
        parts.extend(parse_expressions(before, job)?);
        // An optional part is left out if it names an input that the job does not give.
        let mut names = expressions(optional).filter_map(|inside| inside.strip_prefix("inputs."));
        if names.all(|name| job.inputs.contains_key(name)) {
            parts.extend(parse_expressions(optional, job)?);
        }
        rest = after;
    }
    parts.extend(parse_expressions(rest, job)?);
    Ok(parts)
}

fn parse_expressions(text: &str, job: &CommandJob) -> Result<Vec<Part>, Error> {
    let mut parts = Vec::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${{") {
        let word = after.split_whitespace().next().unwrap_or_default();
        let unclosed = || {
            Error::new(
                word,
                format!("`${{{{{word}` is never closed"),
                "end it with `}}`",
            )
        };
        let (inside, after) = after
            .split_once("}}")
            .filter(|(inside, _)| !inside.contains("${{"))
            .ok_or_else(unclosed)?;
        parts.push(Part::Text(before.into()));
        parts.push(Part::Value(
            look_up(inside.trim(), job)?,
            inside.trim().into(),
        ));
        rest = after;
    }
    parts.push(Part::Text(rest.into()));
    Ok(parts)
}

/// The inputs, parameters and outputs that an expression can name, as in `inputs.rate`.
pub(crate) fn declared_names(job: &CommandJob) -> impl Iterator<Item = String> {
    let inputs = job.inputs.keys().map(|name| format!("inputs.{name}"));
    let searched = job
        .search_space
        .keys()
        .map(|name| format!("search_space.{name}"));
    let outputs = job.outputs.keys().map(|name| format!("outputs.{name}"));
    inputs.chain(searched).chain(outputs)
}

fn look_up(expression: &str, job: &CommandJob) -> Result<Value, Error> {
    let input = |name| job.inputs.get(name).and_then(|input| input.value.as_ref());
    match expression.split_once('.') {
        Some(("inputs", name)) if let Some(value) = input(name) => Ok(match value {
            input::Value::Literal(text) => Value::Literal(text.clone()),
            input::Value::Data(_) => Value::Path(Piece::InputPath(name.into())),
        }),
        Some(("outputs", name)) if job.outputs.contains_key(name) => {
            Ok(Value::Path(Piece::OutputPath(name.into())))
        }
        Some(("secrets", name)) => match crate::names::secret(name) {
            Ok(()) => Ok(Value::Path(Piece::Secret(name.into()))),
            Err(rule) => Err(Error::new(expression, rule, "see `runyard secret list`")),
        },
        Some(("search_space", name)) if let Some(value) = job.search_space.get(name) => {
            Ok(Value::Literal(value.clone()))
        }
        // The scheduler has filled these in by the time that the command runs.
        _ if macros::KNOWN.contains(&expression) => Ok(Value::Literal(expression.into())),
        _ => {
            let declared: Vec<_> = declared_names(job).collect();
            let hint = if declared.is_empty() {
                "declare it under `inputs` or `outputs`".into()
            } else {
                suggest(expression, declared.iter().map(String::as_str))
            };
            Err(Error::new(
                expression,
                format!("`${{{{{expression}}}}}` names no input or output of this job"),
                hint,
            ))
        }
    }
}
