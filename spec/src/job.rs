//! Job files.

use runyard_proto::{CommandJob, Content, JobSpec, job_spec};

use crate::{
    Definition, Kind, check,
    command::{self, Origin},
    diagnostic::{Diagnostic, Result},
    environment,
    fields::Fields,
    grammar, inputs_outputs, names,
    reader::Reader,
    reference::{self, Reference},
    resources, scheduling, services,
    slips::{self, Direction},
    yaml::{Entry, Node},
};

pub(crate) fn read_any(reader: &mut Reader, root: &Node) -> Result<Definition> {
    slips::check_added_ports(reader, root, Direction::Input, Entry::is_from_flag);
    slips::check_added_ports(reader, root, Direction::Output, Entry::is_from_flag);
    slips::check_expressions(reader, root, false);
    let types = ["command", "sweep", "pipeline", "automl", "spark"];
    let type_name = root
        .get("type")
        .map(|node| node.choice(&types))
        .transpose()?;
    match type_name {
        None | Some("command") => Ok(Definition::Job(Box::new(read(reader, root)?))),
        Some(_) => grammar::read(reader, root, Kind::Job),
    }
}

fn read(reader: &mut Reader, root: &Node) -> Result<JobSpec> {
    let fields = Fields::open(reader, root, &grammar::command::JOB)?;
    let described = describe(reader, &fields)?;
    let command = read_command(reader, &fields, described.compute.is_empty())?;
    check_command(reader, &fields, &command)?;
    Ok(JobSpec {
        r#type: Some(job_spec::Type::Command(command)),
        ..described
    })
}

/// Reads the keys that every type of job has.
pub(crate) fn describe(reader: &mut Reader, fields: &Fields) -> Result<JobSpec> {
    Ok(JobSpec {
        unpinned_components: Vec::new(),
        name: fields
            .read("name", |node| reference::name(node, names::run))?
            .unwrap_or_default(),
        display_name: fields.text("display_name")?,
        experiment_name: fields.text("experiment_name")?,
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        properties: fields.text_map("properties")?,
        compute: fields
            .read("compute", |node| read_compute(reader, node))?
            .unwrap_or_default(),
        r#type: None,
    })
}

pub(crate) fn read_command(
    reader: &mut Reader,
    fields: &Fields,
    is_serverless: bool,
) -> Result<CommandJob> {
    let program = read_program(reader, fields, is_serverless)?;
    let inputs = inputs_outputs::read_inputs(reader, fields.get("inputs"))?;
    Ok(CommandJob {
        inputs,
        outputs: inputs_outputs::read_outputs(reader, fields.get("outputs"))?,
        ..program
    })
}

/// Reads all of a command job but its inputs and outputs.
pub(crate) fn read_program(
    reader: &mut Reader,
    fields: &Fields,
    is_serverless: bool,
) -> Result<CommandJob> {
    let command = fields.require("command", "python train.py")?.text()?;
    let environment = fields.require("environment", "{conda_file: conda.yml}")?;
    Ok(CommandJob {
        command: command.into(),
        environment: Some(environment::read_for_job(reader, environment)?),
        code: fields
            .read("code", |node| read_code(reader, node))?
            .flatten(),
        ..read_settings(reader, fields, is_serverless)?
    })
}

/// Reads the keys that say how a command is run: variables, resources, limits and the like.
pub(crate) fn read_settings(
    reader: &mut Reader,
    fields: &Fields,
    is_serverless: bool,
) -> Result<CommandJob> {
    let limit = |key| {
        fields
            .get("limits")
            .and_then(|limits| limits.get(key))
            .map_or(Ok(0), Node::whole_number)
    };
    let settings = CommandJob {
        environment_variables: inputs_outputs::read_variables(fields.get("environment_variables"))?,
        resources: fields.read("resources", |node| {
            resources::read(reader, node, is_serverless)
        })?,
        timeout_seconds: limit("timeout")?,
        no_progress_seconds: limit("no_progress_timeout")?,
        distribution: fields.read("distribution", |node| {
            scheduling::read_distribution(reader, node)
        })?,
        queue_settings: fields.read("queue_settings", scheduling::read_queue_settings)?,
        retries: fields.read("retries", Node::whole_number)?.unwrap_or(0),
        services: fields
            .read("services", |node| services::read(reader, node))?
            .unwrap_or_default(),
        resume: fields.read("resume", Node::boolean)?,
        keep_workdir: fields.read("keep_workdir", read_keep_workdir)?.flatten(),
        allow_oom_kills: fields
            .read("allow_oom_kills", Node::boolean)?
            .unwrap_or(false),
        ..CommandJob::default()
    };
    if let Err(why) = check::layout(&settings)
        && let Some(node) = fields.get("distribution").or(fields.get("resources"))
    {
        reader.refuse_at_submit(node.error(why));
    }
    Ok(settings)
}

/// `true` leaves the size to the scheduler.
pub(crate) fn read_keep_workdir(node: &Node) -> Result<Option<u64>> {
    if let Ok(is_kept) = node.boolean() {
        return Ok((!is_kept).then_some(0));
    }
    let bytes = runyard_proto::text::parse_bytes(node.text()?);
    bytes
        .map(Some)
        .ok_or_else(|| node.mismatch("a size such as `50GB`, or `false`"))
}

/// `command` was read from `fields`.
pub(crate) fn check_command(
    reader: &mut Reader,
    fields: &Fields,
    command: &CommandJob,
) -> Result<()> {
    let script = fields.require("command", "python train.py")?;
    command::render(command).map_err(|error| locate(fields, script, error))?;
    slips::check_broken_expressions(reader, script, command);
    slips::check_optional_parts(reader, script, command);
    Ok(())
}

/// Empty for serverless.
pub(crate) fn read_compute(reader: &mut Reader, node: &Node) -> Result<String> {
    let text = node.text()?.trim();
    let bare = text.strip_prefix("azureml:").unwrap_or(text);
    // A full Azure resource id ends in the name.
    let name = bare
        .rsplit_once("/computes/")
        .map_or(bare, |(_, name)| name);
    Ok(if name == "serverless" {
        String::new()
    } else {
        reader.name_for_submit(node, name, names::compute)
    })
}

pub(crate) fn read_code(reader: &mut Reader, node: &Node) -> Result<Option<Content>> {
    const HINT: &str = "use a local folder";
    if let Some(code) = reader.registered.code(node) {
        return Ok(Some(code));
    }
    match reference::read(reader, node, HINT)? {
        Reference::Local(written) => {
            let (content, _) = reader.local_content(&node.span, written)?;
            return Ok(Some(content));
        }
        Reference::Asset(_) => reader.unsupported(&node.span, "a code asset", HINT),
        Reference::Remote | Reference::Uri(_) => {}
    }
    Ok(None)
}

/// Points at the line that holds the faulty expression, which in a long command is not the first.
fn locate(fields: &Fields, script: &Node, error: command::Error) -> Diagnostic {
    let node = match &error.origin {
        Origin::Command => None,
        Origin::Variable(name) => fields
            .get("environment_variables")
            .and_then(|variables| variables.get(name)),
        Origin::Input(name) => fields.get("inputs").and_then(|inputs| inputs.get(name)),
    };
    let span = &node.unwrap_or(script).span;
    let mut lines = span.source.text.lines().skip(span.line.saturating_sub(1));
    let offset = lines
        .position(|line| line.contains(&error.excerpt))
        .unwrap_or(0);
    span.at_line(span.line + offset)
        .error(error.message)
        .with_hint(error.hint)
}
