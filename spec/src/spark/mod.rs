//! Spark jobs. Each is a command job, whose command is the launcher `python/programs/spark.py`.

mod runtime;
mod shape;

use std::{borrow::Cow, collections::BTreeSet};

use runyard_proto::{CommandJob, Framework, Input, Spark};
use serde_json::json;

pub use self::{runtime::add_runtime, shape::Shape};

/// The launcher knows it by this name too.
pub const UI_SERVICE: &str = "spark_ui";

/// `set -f` keeps the shell from expanding globs in `args`, since Spark expands them itself.
const LAUNCHER: &str =
    r#"set -f; exec "$(command -v python || echo python3)" "$RUNYARD_PROGRAMS/spark.py""#;
pub(crate) const CONF_VARIABLE: &str = "RUNYARD_SPARK_CONF_";

/// What is wrong, and the key of the file under which it stands.
pub(crate) struct Fault {
    pub key: &'static str,
    /// The keys at fault in the mapping under `key`. The first that the file has is blamed.
    pub inner_keys: Vec<String>,
    pub why: String,
}

impl Fault {
    pub fn at(key: &'static str, why: String) -> Self {
        Self::within(key, &[], why)
    }

    fn within(key: &'static str, inner_keys: &[&str], why: String) -> Self {
        Self {
            key,
            inner_keys: inner_keys.iter().map(ToString::to_string).collect(),
            why,
        }
    }

    fn in_conf(property: &str, why: String) -> Self {
        Self::within("conf", &[property], why)
    }
}

pub(crate) fn check(job: &CommandJob) -> Result<(), String> {
    let names_spark = job
        .distribution
        .is_some_and(|distribution| distribution.framework() == Framework::Spark);
    match &job.spark {
        None if names_spark => Err("a Spark job has `spark`, and no `distribution`".into()),
        None => Ok(()),
        Some(_) if !job.command.is_empty() || job.distribution.is_some() => {
            Err("a Spark job has no `command` and no `distribution`".into())
        }
        Some(spark) => check_application(spark).map_err(|fault| fault.why),
    }
}

pub(crate) fn check_application(spark: &Spark) -> Result<(), Fault> {
    if spark.entry_file.is_empty() == spark.entry_class.is_empty() {
        let why = "`entry` needs either `file` or `class_name`".into();
        return Err(Fault::within("entry", &["class_name", "file"], why));
    }
    if !spark.entry_class.is_empty() && spark.jars.is_empty() {
        let why = format!("list the jar that holds {} under `jars`", spark.entry_class);
        return Err(Fault::at("entry", why));
    }
    for (key, paths) in listed_files(spark) {
        check_paths(key, paths).map_err(|why| Fault::at(key, why))?;
    }
    runtime::recipe_for(&spark.runtime_version)
        .map_err(|why| Fault::within("resources", &["runtime_version"], why))?;
    Shape::from_conf(spark)?;
    Ok(())
}

fn check_paths(key: &str, paths: &[String]) -> Result<(), String> {
    let mut seen = BTreeSet::new();
    for path in paths {
        if !seen.insert(path) {
            return Err(format!("`{key}` has {path} twice; remove one"));
        }
    }
    match paths
        .iter()
        .find(|path| path.is_empty() || path.contains(','))
    {
        Some(path) => Err(format!(
            "`{path}` is not one path; give each its own item under `{key}`, with no comma"
        )),
        None => Ok(()),
    }
}

pub(crate) fn listed_files(spark: &Spark) -> [(&'static str, &Vec<String>); 4] {
    [
        ("py_files", &spark.py_files),
        ("jars", &spark.jars),
        ("files", &spark.files),
        ("archives", &spark.archives),
    ]
}

/// Turns a Spark job into the command that runs the launcher. Any other job is returned as it is.
pub(crate) fn as_command(job: &CommandJob) -> Result<Cow<'_, CommandJob>, String> {
    let Some(spark) = &job.spark else {
        return Ok(Cow::Borrowed(job));
    };
    let shape = Shape::of(spark)?;
    let mut lowered = job.clone();

    let variables = &mut lowered.environment_variables;
    variables.insert("RUNYARD_SPARK".into(), launcher_settings(spark, &shape));
    for (index, (key, value)) in spark.conf.iter().enumerate() {
        variables.insert(format!("{CONF_VARIABLE}{index}"), format!("{key}={value}"));
    }
    let args = spark.args.replace("\\\n", " ").replace('\n', " ");
    lowered.command = format!("{LAUNCHER} {args}");

    // Azure demands `mode: direct`, but Spark alone has neither the connectors for a bucket nor its credentials.
    for input in lowered.inputs.values_mut().filter_map(Input::data_mut) {
        input.direct = false;
    }
    for output in lowered.outputs.values_mut() {
        output.direct = false;
    }
    Ok(Cow::Owned(lowered))
}

/// The JSON that the launcher reads.
fn launcher_settings(spark: &Spark, shape: &Shape) -> String {
    let secret_keys = spark
        .conf
        .iter()
        .filter(|(_, value)| value.contains("secrets."))
        .map(|(key, _)| key);
    let settings = json!({
        "secret_keys": secret_keys.collect::<Vec<_>>(),
        "entry_file": spark.entry_file,
        "entry_class": spark.entry_class,
        "py_files": spark.py_files,
        "jars": spark.jars,
        "files": spark.files,
        "archives": spark.archives,
        "executors": shape.executors,
        "executor_cores": shape.executor_cores,
        "executor_memory": shape.executor_memory,
        "driver_memory": shape.driver_memory,
        "is_dynamic": shape.is_dynamic,
    });
    // A file's name must not pass for an expression.
    settings.to_string().replace('$', "\\u0024")
}
