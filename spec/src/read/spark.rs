//! From a Spark job or step that the grammar has accepted to a message.

use std::{collections::BTreeMap, path::Path};

use runyard_proto::{CommandJob, JobResources, JobSpec, Spark, content::Location, job_spec::Type};

use super::{
    environment,
    fields::Fields,
    inputs_outputs::{self, Ports},
    job, resources,
};
use crate::{
    Paths,
    command::{self, Origin},
    diagnostic::{Diagnostic, Result},
    grammar::Context,
    spark::{CONF_VARIABLE, Fault, check_application, listed_files},
    yaml::Node,
};

/// A component may be read leniently, with keys that mean nothing to Spark.
const COMMON_SETTINGS: [&str; 5] = [
    "environment_variables",
    "queue_settings",
    "retries",
    "limits",
    "services",
];

pub(crate) fn read_job(context: &mut Context, root: &Node) -> Result<JobSpec> {
    let described = job::describe(context, &Fields::checked(root, "a Spark job"))?;
    let ports = Ports {
        inputs: inputs_outputs::read_inputs(context, root.get("inputs"))?,
        outputs: inputs_outputs::read_outputs(context, root.get("outputs"))?,
    };
    let command = read(context, root, None, ports, described.compute.is_empty())?;
    Ok(JobSpec {
        r#type: Some(Type::Command(command)),
        ..described
    })
}

/// `node` is a job, or a step on top of its `component`, to whose `conf` it adds.
pub(crate) fn read(
    context: &mut Context,
    node: &Node,
    component: Option<&Node>,
    ports: Ports,
    is_serverless: bool,
) -> Result<CommandJob> {
    let fields = Fields::checked(node, "a Spark job");
    let size = node
        .get_nested("resources", "instance_type")
        .map(|node| resources::read_type(context, node, is_serverless))
        .transpose()?;
    let spark = read_application(node, component)?;
    let code = fields
        .read("code", |node| job::read_code(context, node))?
        .flatten();

    check_application(&spark).map_err(|fault| locate_fault(node, fault))?;
    if let Some(Location::LocalPath(folder)) = code.as_ref().and_then(|code| code.location.as_ref())
        && context.paths == Paths::MustExist
        && let Some(fault) = find_missing(&spark, Path::new(folder))
    {
        return Err(locate_fault(node, fault)
            .with_hint("a path is relative to the folder that `code` names"));
    }

    let common = node.only(&COMMON_SETTINGS);
    let job = CommandJob {
        spark: Some(spark),
        code,
        inputs: ports.inputs,
        outputs: ports.outputs,
        environment: fields.read("environment", |node| {
            environment::read_for_job(context, node)
        })?,
        resources: size.map(|instance_type| JobResources {
            instance_type,
            ..JobResources::default()
        }),
        ..job::read_settings(context, &Fields::checked(&common, ""), is_serverless)?
    };
    command::render(&job).map_err(|error| locate_command_error(node, error))?;
    Ok(job)
}

fn locate_fault(job: &Node, fault: Fault) -> Diagnostic {
    let outer = job.get(fault.key).unwrap_or(job);
    let entries = outer.entries().unwrap_or_default();
    let inner = fault
        .inner_keys
        .iter()
        .find_map(|key| entries.iter().rfind(|entry| entry.key == *key));
    inner.map_or(outer, |entry| &entry.node).error(fault.why)
}

fn locate_command_error(job: &Node, error: command::Error) -> Diagnostic {
    let key = match &error.origin {
        Origin::Command => "args",
        Origin::Variable(name) if name.starts_with(CONF_VARIABLE) => "conf",
        Origin::Variable(_) => "environment_variables",
        Origin::Input(_) => "inputs",
    };
    job.get(key)
        .unwrap_or(job)
        .error(error.message)
        .with_hint(error.hint)
}

fn read_application(node: &Node, component: Option<&Node>) -> Result<Spark> {
    let fields = Fields::checked(node, "a Spark job");
    let entry = Fields::checked(fields.require("entry", "{file: main.py}")?, "`entry`");
    let paths = |key| fields.list(key, |path| Ok(path.text()?.trim().to_owned()));
    let mut conf = BTreeMap::new();
    for layer in component.into_iter().chain([node]) {
        let properties = Fields::checked(layer, "").text_map("conf")?;
        conf.extend(
            properties
                .into_iter()
                .filter(|(_, value)| !value.is_empty()),
        );
    }
    let version = node.get_nested("resources", "runtime_version");
    Ok(Spark {
        entry_file: entry.text("file")?.trim().replace('\\', "/"),
        entry_class: entry.text("class_name")?.trim().into(),
        args: fields.text("args")?.trim().into(),
        py_files: paths("py_files")?,
        jars: paths("jars")?,
        files: paths("files")?,
        archives: paths("archives")?,
        conf,
        runtime_version: version.map_or(Ok(""), Node::text)?.trim().into(),
    })
}

/// URLs, patterns and the node's own paths are left to Spark.
fn find_missing(spark: &Spark, code: &Path) -> Option<Fault> {
    let listed = listed_files(spark)
        .into_iter()
        .flat_map(|(key, paths)| paths.iter().map(move |path| (key, path)));
    let is_missing = |path: &str| {
        let path = path.split('#').next().unwrap_or_default();
        !path.starts_with('/')
            && !path.contains([':', '*', '?', '[', '{'])
            && !code.join(path).exists()
    };
    let (key, path) = [("entry", &spark.entry_file)]
        .into_iter()
        .chain(listed)
        .find(|(_, path)| is_missing(path))?;
    code.is_dir()
        .then(|| Fault::at(key, format!("{} has no {path}", code.display())))
}
