//! Job files.

use runyard_proto::{CommandJob, Content, JobSpec, job_spec};

use crate::{
    command::{self, Origin},
    diagnostic::{Diagnostic, Result, suggest},
    environment,
    fields::{Fields, Keys},
    names, ports,
    reader::Reader,
    reference::{self, Reference},
    resources,
    yaml::Node,
};

const KEYS: Keys = Keys {
    of: "a command job",
    used: &[
        "type",
        "name",
        "display_name",
        "experiment_name",
        "description",
        "tags",
        "properties",
        "compute",
        "command",
        "environment",
        "code",
        "inputs",
        "outputs",
        "environment_variables",
        "resources",
        "limits",
        "queue_settings",
    ],
    azure_only: &["identity"],
    unsupported: &["distribution", "services", "parent_job_name"],
};
const LIMIT_KEYS: Keys = Keys::new("`limits`", &["timeout"]);
const QUEUE_KEYS: Keys = Keys::new("`queue_settings`", &["job_tier", "priority"]);

pub(crate) fn read(reader: &mut Reader, root: &Node) -> Result<JobSpec> {
    if let Some(node) = root.get("type")
        && let other = node.choice(&["command", "sweep", "pipeline", "automl", "spark"])?
        && other != "command"
    {
        return Err(node.error(format!("Runyard cannot read {other} jobs yet")).with_hint("it runs command jobs"));
    }
    let fields = Fields::open(reader, root, &KEYS)?;
    let compute = fields.read("compute", read_compute)?.unwrap_or_default();
    if let Some(node) = fields.get("queue_settings") {
        Fields::open(reader, node, &QUEUE_KEYS)?;
        reader.warn(node.error("`queue_settings` has no effect: runs start in the order submitted"));
    }
    let script = fields.require("command", "python train.py")?;
    let limits = fields.read("limits", |node| Fields::open(reader, node, &LIMIT_KEYS))?;
    let command = CommandJob {
        command: script.text()?.into(),
        environment: Some(environment::read_for_job(
            reader,
            fields.require("environment", "{conda_file: conda.yml}")?,
        )?),
        code: fields.read("code", |node| read_code(reader, node))?.flatten(),
        inputs: ports::read_inputs(reader, fields.get("inputs"))?,
        outputs: ports::read_outputs(reader, fields.get("outputs"))?,
        environment_variables: ports::read_variables(fields.get("environment_variables"))?,
        resources: fields.read("resources", |node| resources::read(reader, node, compute.is_empty()))?,
        timeout_seconds: limits.and_then(|limits| limits.get("timeout")).map_or(Ok(0), Node::whole_number)?,
    };
    command::render(&command).map_err(|error| locate(&fields, script, error))?;
    warn_of_likely_typos(reader, &fields, script, &command)?;
    Ok(JobSpec {
        name: fields.read("name", |node| reference::name(node, names::run))?.unwrap_or_default(),
        display_name: fields.text("display_name")?,
        experiment_name: fields.text("experiment_name")?,
        description: fields.text("description")?,
        tags: fields.text_map("tags")?,
        properties: fields.text_map("properties")?,
        compute,
        r#type: Some(job_spec::Type::Command(command)),
    })
}

/// Mistakes that are valid, and would run with a wrong value in silence.
fn warn_of_likely_typos(reader: &mut Reader, fields: &Fields, script: &Node, job: &CommandJob) -> Result<()> {
    let texts = || [&job.command].into_iter().chain(job.environment_variables.values());
    let inputs = fields.read("inputs", Node::entries)?.unwrap_or_default();
    let (added, declared): (Vec<_>, Vec<_>) = inputs.iter().partition(|input| input.place.line == 0);
    for input in added {
        let is_used =
            |text: &String| text.split("}}").any(|part| part.trim_end().ends_with(&format!("inputs.{}", input.key)));
        if !texts().any(is_used) {
            let warning =
                input.place.error(format!("the file has no input `{}`, and the command does not use one", input.key));
            reader.warn(warning.with_hint(suggest(&input.key, declared.iter().map(|input| input.key.as_str()))));
        }
    }
    let outside_expressions = job.command.replace("${{", "").replace(' ', "");
    if ["{inputs.", "{outputs."].iter().any(|start| outside_expressions.contains(start)) {
        reader.warn(
            script
                .error("the command has something like an expression that is not one")
                .with_hint("write `${{inputs.NAME}}`"),
        );
    }
    Ok(())
}

/// Empty for serverless.
fn read_compute(node: &Node) -> Result<String> {
    let text = node.text()?.trim();
    let bare = text.strip_prefix("azureml:").unwrap_or(text);
    // A full Azure resource id ends in the name.
    let name = bare.rsplit_once("/computes/").map_or(bare, |(_, name)| name);
    names::compute(name).map_err(|rule| node.error(rule))?;
    Ok(if name == "serverless" { String::new() } else { name.into() })
}

fn read_code(reader: &mut Reader, node: &Node) -> Result<Option<Content>> {
    const HINT: &str = "use a local folder";
    match reference::read(reader, node, HINT)? {
        Reference::Local(written) => return Ok(Some(reader.local_content(&node.place, written)?.0)),
        Reference::Asset(_) => reader.unsupported(&node.place, "a code asset", HINT),
        Reference::Remote => {}
    }
    Ok(None)
}

/// Points at the line that holds the faulty expression, which in a long command is not the first.
fn locate(fields: &Fields, script: &Node, error: command::Error) -> Diagnostic {
    let node = match &error.origin {
        Origin::Command => None,
        Origin::Variable(name) => fields.get("environment_variables").and_then(|variables| variables.get(name)),
        Origin::Input(name) => fields.get("inputs").and_then(|inputs| inputs.get(name)),
    };
    let place = &node.unwrap_or(script).place;
    let mut lines = place.source.text.lines().skip(place.line.saturating_sub(1));
    let offset = lines.position(|line| line.contains(&error.excerpt)).unwrap_or(0);
    place.at_line(place.line + offset).error(error.message).with_hint(error.hint)
}
