//! A command job to the script and variables that an agent runs.

mod expression;
mod shell;

use std::collections::BTreeMap;

use runyard_proto::{Command, CommandJob, DataType, Piece, Port, Template, input, piece, text};

use self::expression::{Part, Value};

/// Linux takes no argument or variable above 128 KiB.
const MAX_TEXT_BYTES: usize = 120 << 10;
const DEFAULT_SHM_BYTES: u64 = 2 << 30;

#[derive(Debug, thiserror::Error)]
#[error("{message} ({hint})")]
pub struct Error {
    pub(crate) origin: Origin,
    /// Text to look for, to find the line.
    pub(crate) excerpt: String,
    pub(crate) message: String,
    pub(crate) hint: String,
}

#[derive(Debug)]
pub(crate) enum Origin {
    Command,
    Variable(String),
    Input(String),
}

impl Error {
    fn new(excerpt: &str, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self {
            origin: Origin::Command,
            excerpt: excerpt.into(),
            message: message.into(),
            hint: hint.into(),
        }
    }

    fn from(self, origin: Origin) -> Self {
        Self { origin, ..self }
    }
}

pub fn render(job: &CommandJob) -> Result<Command, Error> {
    let job =
        &*crate::spark::as_command(job).map_err(|why| Error::new("", why, "see its `conf`"))?;
    if job.command.trim().is_empty() {
        return Err(Error::new(
            "",
            "the command is empty",
            "write one, such as `python train.py`",
        ));
    }
    let keeper = job.keeper.clone().unwrap_or_default();
    let mut command = Command {
        code: job
            .code
            .as_ref()
            .map(|code| code.manifest().into())
            .unwrap_or_default(),
        shm_size: job
            .resources
            .as_ref()
            .map(|resources| resources.shm_size)
            .filter(|size| *size > 0)
            .unwrap_or(DEFAULT_SHM_BYTES),
        docker: job
            .resources
            .as_ref()
            .and_then(|resources| resources.docker.clone()),
        instance_count: job.layout().nodes,
        distribution: job.distributed(),
        no_progress_seconds: job.no_progress_seconds,
        listeners: crate::services::listeners(job),
        runs_image: keeper.runs_image,
        // A notebook's kernel or a server's worker is started again, and Spark repeats a lost executor's tasks.
        allow_oom_kills: job.allow_oom_kills || job.keeper.is_some() || job.layout().is_spark(),
        only_observes: job.only_observes,
        stops_on_error: job.keeper.is_none(),
        ..Command::default()
    };
    let mut variables = BTreeMap::new();
    // Public scripts use the name both as written and in upper case.
    let mut path_variables = |prefix: &str, name: &str, path: piece::Piece| {
        for spelling in [name.to_uppercase(), name.into()] {
            variables.insert(format!("{prefix}{spelling}"), template([path.clone()]));
        }
    };
    let mut parameters = Vec::new();
    for (name, input) in &job.inputs {
        match &input.value {
            Some(input::Value::Data(data)) => {
                let manifest = data
                    .content
                    .as_ref()
                    .map(|content| content.manifest().into())
                    .unwrap_or_default();
                command.inputs.push(Port {
                    name: name.clone(),
                    is_file: data.r#type() == DataType::UriFile,
                    manifest,
                    external: data
                        .content
                        .as_ref()
                        .and_then(|content| content.external())
                        .cloned(),
                    direct: data.direct,
                    mount_at: if name == crate::deployment::MODEL {
                        keeper.model_path.clone()
                    } else {
                        String::new()
                    },
                    ..Port::default()
                });
                path_variables(
                    "AZURE_ML_INPUT_",
                    name,
                    piece::Piece::InputPath(name.clone()),
                );
            }
            Some(input::Value::Literal(value)) => {
                let value = checked(template([piece::Piece::Text(value.clone())]));
                parameters.push((
                    format!("AZUREML_PARAMETER_{name}"),
                    value.map_err(|error| error.from(Origin::Input(name.clone())))?,
                ));
            }
            None => {}
        }
    }
    for (name, output) in &job.outputs {
        command.outputs.push(Port {
            name: name.clone(),
            is_file: output.r#type() == DataType::UriFile,
            external: output.external.clone(),
            direct: output.direct,
            merges: output.merges(),
            ..Port::default()
        });
        path_variables(
            "AZURE_ML_OUTPUT_",
            name,
            piece::Piece::OutputPath(name.clone()),
        );
    }
    variables.extend(parameters);
    for (name, value) in &job.search_space {
        variables.insert(
            format!("AZUREML_SWEEP_{name}"),
            checked(template([piece::Piece::Text(value.clone())]))?,
        );
    }
    for (name, value) in &job.environment_variables {
        let rendered = expression::parse(value, job)
            .and_then(|parts| checked(template(parts.into_iter().map(Part::pasted))));
        variables.insert(
            name.clone(),
            rendered.map_err(|error| error.from(Origin::Variable(name.clone())))?,
        );
    }
    let parts = expression::parse(&job.command, job)?;
    for part in &parts {
        if let Part::Value(Value::Path(piece::Piece::Secret(name)), expression) = part {
            let hint = format!(
                "put `{name}: ${{{{secrets.{name}}}}}` under `environment_variables`, and use \"${name}\""
            );
            return Err(Error::new(
                expression,
                "a secret cannot stand in the command, which process lists show",
                hint,
            ));
        }
    }
    let script = shell::substitute(&parts)?;
    variables.extend(
        script
            .variables
            .into_iter()
            .map(|(name, value)| (name, template([Part::Value(value, String::new()).pasted()]))),
    );
    Ok(Command {
        script: Some(checked(template(script.pieces))?),
        variables,
        ..command
    })
}

/// The names of those that the job's variables refer to.
pub fn secrets_of(job: &CommandJob) -> Vec<String> {
    let conf = job.spark.iter().flat_map(|spark| spark.conf.values());
    let parts = job
        .environment_variables
        .values()
        .chain(conf)
        .flat_map(|value| expression::parse(value, job))
        .flatten();
    let name = |part| {
        if let Part::Value(Value::Path(piece::Piece::Secret(name)), _) = part {
            Some(name)
        } else {
            None
        }
    };
    parts.filter_map(name).collect()
}

impl Part {
    /// With no regard for the shell.
    fn pasted(self) -> piece::Piece {
        match self {
            Self::Text(text) | Self::Value(Value::Literal(text), _) => piece::Piece::Text(text),
            Self::Value(Value::Path(path), _) => path,
        }
    }
}

fn template(pieces: impl IntoIterator<Item = piece::Piece>) -> Template {
    Template {
        pieces: pieces
            .into_iter()
            .map(|piece| Piece { piece: Some(piece) })
            .collect(),
    }
}

fn checked(template: Template) -> Result<Template, Error> {
    let texts = || {
        template
            .pieces
            .iter()
            .filter_map(|piece| match &piece.piece {
                Some(piece::Piece::Text(text)) => Some(text),
                _ => None,
            })
    };
    if texts().map(String::len).sum::<usize>() > MAX_TEXT_BYTES {
        let message = format!(
            "a command or value may have at most {}",
            text::bytes(MAX_TEXT_BYTES as u64)
        );
        return Err(Error::new(
            "",
            message,
            "put it in a file, and pass that as code or data",
        ));
    }
    if texts().any(|text| text.contains('\0')) {
        return Err(Error::new(
            "",
            "a command or value cannot hold a NUL character",
            "remove it",
        ));
    }
    Ok(template)
}
