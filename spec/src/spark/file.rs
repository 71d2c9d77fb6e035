//! From a Spark job or step that the grammar has accepted to a message.

use std::{collections::BTreeMap, path::Path};

use runyard_proto::{
    CommandJob, Input, JobResources, JobSpec, Output, Spark, content::Location, job_spec::Type,
};

use super::{CONF_VARIABLE, Fault, check_application, listed_files};
use crate::{
    Paths,
    command::{self, Origin},
    diagnostic::Result,
    environment,
    fields::Fields,
    inputs_outputs, job,
    reader::Reader,
    resources,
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

pub(crate) fn read_job(reader: &mut Reader, root: &Node) -> Result<JobSpec> {
    let described = job::describe(reader, &Fields::checked(root, "a Spark job"))?;
    let ports = (
        inputs_outputs::read_inputs(reader, root.get("inputs"))?,
        inputs_outputs::read_outputs(reader, root.get("outputs"))?,
    );
    let command = read(reader, root, None, ports, described.compute.is_empty())?;
    Ok(JobSpec {
        r#type: Some(Type::Command(command)),
        ..described
    })
}

/// `node` is a job, or a step on top of its `component`, to whose `conf` it adds.
pub(crate) fn read(
    reader: &mut Reader,
    node: &Node,
    component: Option<&Node>,
    (inputs, outputs): (BTreeMap<String, Input>, BTreeMap<String, Output>),
    is_serverless: bool,
) -> Result<CommandJob> {
    let fields = Fields::checked(node, "a Spark job");
    let size = node
        .get("resources")
        .and_then(|resources| resources.get("instance_type"));
    let size = size
        .map(|node| resources::read_type(reader, node, is_serverless))
        .transpose()?;
    let spark = read_application(node, component)?;
    let code = fields
        .read("code", |node| job::read_code(reader, node))?
        .flatten();
    let blame = |Fault { key, why }| {
        let blamed = node.get(key).unwrap_or(node);
        let named = blamed
            .entries()
            .unwrap_or_default()
            .iter()
            .filter(|entry| why.contains(&entry.key));
        named
            .max_by_key(|entry| entry.key.len())
            .map_or(blamed, |entry| &entry.node)
            .error(why)
    };
    check_application(&spark).map_err(blame)?;
    if let Some(Location::LocalPath(folder)) = code.as_ref().and_then(|code| code.location.as_ref())
        && reader.paths == Paths::MustExist
        && let Some(fault) = find_missing(&spark, Path::new(folder))
    {
        return Err(blame(fault).with_hint("a path is relative to the folder that `code` names"));
    }
    let job = CommandJob {
        spark: Some(spark),
        code,
        inputs,
        outputs,
        environment: fields.read("environment", |node| {
            environment::read_for_job(reader, node)
        })?,
        resources: size.map(|instance_type| JobResources {
            instance_type,
            ..JobResources::default()
        }),
        ..job::read_settings(
            reader,
            &Fields::checked(&node.only(&COMMON_SETTINGS), ""),
            is_serverless,
        )?
    };
    command::render(&job).map_err(|error| {
        let key = match &error.origin {
            Origin::Command => "args",
            Origin::Variable(name) if name.starts_with(CONF_VARIABLE) => "conf",
            Origin::Variable(_) => "environment_variables",
            Origin::Input(_) => "inputs",
        };
        node.get(key)
            .unwrap_or(node)
            .error(error.message)
            .with_hint(error.hint)
    })?;
    Ok(job)
}

fn read_application(node: &Node, component: Option<&Node>) -> Result<Spark> {
    let fields = Fields::checked(node, "a Spark job");
    let entry = Fields::checked(fields.require("entry", "{file: main.py}")?, "`entry`");
    let paths = |key| fields.list(key, |path| Ok(path.text()?.trim().to_owned()));
    let mut conf = BTreeMap::new();
    for layer in component.into_iter().chain([node]) {
        conf.extend(
            Fields::checked(layer, "")
                .text_map("conf")?
                .into_iter()
                .filter(|(_, value)| !value.is_empty()),
        );
    }
    let version = node
        .get("resources")
        .and_then(|resources| resources.get("runtime_version"));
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
    code.is_dir().then(|| Fault {
        key,
        why: format!("{} has no {path}", code.display()),
    })
}
