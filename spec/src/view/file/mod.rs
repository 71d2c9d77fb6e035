//! A run's job as a job file: as it ran, with its versions pinned and its components written out.
//!
//! The fields are in the order in which they are shown. Those that are `None` or empty are left out.

mod command;
mod composite;
mod inputs_outputs;
mod sweep;

use std::collections::BTreeMap;

use runyard_proto::{self as proto, content::Location, job_spec::Type};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::shared::non_empty;

type Mapping = Map<String, Value>;

/// The largest whole number that JavaScript reads exactly.
const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

/// The keys and values of the job's file. Credentials in URLs are not masked.
pub fn to_json(job: &proto::JobSpec) -> Value {
    let mut file = sparse(Header::new(job));
    file.extend(match &job.r#type {
        None => Mapping::new(),
        Some(Type::Command(command)) => match &command.spark {
            None => sparse(command::Command::new(command)),
            Some(spark) => sparse(command::Spark::new(command, spark)),
        },
        Some(Type::Sweep(sweep)) => sparse(sweep::Sweep::new(sweep)),
        Some(Type::Parallel(parallel)) => sparse(composite::Parallel::new(parallel)),
        Some(Type::Pipeline(pipeline)) => composite::pipeline(pipeline),
        Some(Type::Automl(automl)) => composite::automl(automl),
    });
    file.into()
}

/// The keys that every type of job has.
#[derive(Serialize)]
struct Header<'a> {
    r#type: Option<&'static str>,
    display_name: Option<&'a str>,
    experiment_name: Option<&'a str>,
    description: Option<&'a str>,
    compute: Option<String>,
    tags: &'a BTreeMap<String, String>,
}

impl<'a> Header<'a> {
    fn new(job: &'a proto::JobSpec) -> Self {
        let type_name = match &job.r#type {
            None => None,
            Some(Type::Command(command)) if command.spark.is_some() => Some("spark"),
            Some(_) => Some(job.run_type().name()),
        };
        Self {
            r#type: type_name,
            display_name: non_empty(&job.display_name),
            experiment_name: non_empty(&job.experiment_name),
            description: non_empty(&job.description),
            compute: non_empty(&job.compute).map(|name| format!("azureml:{name}")),
            tags: &job.tags,
        }
    }
}

/// Where code or data lies. An upload has no path any more, so the start of its hash stands for it.
fn location(content: Option<&proto::Content>) -> Option<String> {
    match content?.location.as_ref()? {
        Location::Manifest(hash) => Some(format!("uploaded {hash:.12}")),
        Location::Uri(uri) => Some(uri.clone()),
        Location::External(external) if external.url.is_empty() => {
            Some(format!("{}/{}", external.folder, external.path))
        }
        Location::External(external) => Some(external.url.clone()),
        Location::LocalPath(_) => None,
    }
}

/// Serializes a struct without its unset keys.
fn sparse(keys: impl Serialize) -> Mapping {
    let mut value = json!(keys);
    remove_unset(&mut value);
    match value {
        Value::Object(mapping) => mapping,
        _ => unreachable!("a struct is serialized as an object"),
    }
}

fn remove_unset(value: &mut Value) {
    match value {
        Value::Array(items) => {
            for item in items {
                remove_unset(item);
            }
        }
        Value::Object(mapping) => {
            for inner in mapping.values_mut() {
                remove_unset(inner);
            }
            mapping.retain(|_, inner| !is_unset(inner));
        }
        _ => {}
    }
}

fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(mapping) => mapping.is_empty(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Definition, Draft, Kind, Paths,
        grammar::keys::command::{JOB, JOB_RESOURCES},
        view::{missing_keys, shared::NO_COMMAND},
    };

    const LEFT_OUT: [&str; 3] = ["name", "services", "properties"];
    const LEFT_OUT_OF_RESOURCES: [&str; 1] = ["docker_args"];

    #[test]
    fn every_key_of_a_command_job_is_shown_or_listed_as_left_out() {
        let header = json!(Header::new(&proto::JobSpec::default()));
        let command = json!(command::Command::new(&NO_COMMAND));
        let mut missing = missing_keys(&JOB, &command);
        missing.retain(|key| header.get(key).is_none());
        assert_eq!(missing, LEFT_OUT, "add a new key to `RunSettings`");
        assert_eq!(
            missing_keys(&JOB_RESOURCES, &command["resources"]),
            LEFT_OUT_OF_RESOURCES,
            "add a new key to `NodeShare`"
        );
    }

    #[track_caller]
    fn assert_round_trip(file: Value) {
        let draft = Draft::from_reader("the file", file.to_string().as_bytes()).unwrap();
        let document = draft.validate(Kind::Job, Paths::Refused).unwrap();
        let Definition::Job(job) = document.definition else {
            panic!("{:?}", document.unsupported)
        };
        assert_eq!(to_json(&job), file);
    }

    #[test]
    fn a_command_job_keeps_zero_false_and_empty_text_where_they_mean_something() {
        assert_round_trip(json!({
            "type": "command",
            "compute": "azureml:pool",
            "command": "echo ${{inputs.prefix}}",
            "environment": {"conda_file": {"dependencies": ["python", {"pip": ["numpy"]}]}},
            "resources": {"cpu": 2, "gpu": 0.5},
            "inputs": {"prefix": ""},
            "retries": 2,
            "resume": false,
            "keep_workdir": 0,
        }));
    }

    #[test]
    fn a_sweep_keeps_its_search_space_and_every_digit_of_its_seed() {
        assert_round_trip(json!({
            "type": "sweep",
            "trial": {"command": "echo ${{search_space.rate}} ${{search_space.size}}", "environment": "host"},
            "search_space": {
                "rate": {"type": "qloguniform", "min_value": 0.0, "max_value": 3.0, "q": 2.0},
                "size": {"type": "choice", "values": ["small", "large"]},
            },
            "sampling_algorithm": {"type": "random", "rule": "sobol", "seed": "9007199254740993"},
            "objective": {"primary_metric": "loss", "goal": "minimize"},
            "early_termination": {"type": "truncation_selection", "truncation_percentage": 20},
            "limits": {"max_total_trials": 4, "max_concurrent_trials": 2},
        }));
    }

    #[test]
    fn a_pipeline_keeps_its_bindings() {
        assert_round_trip(json!({
            "type": "pipeline",
            "settings": {"continue_on_step_failure": false},
            "inputs": {"table": {"type": "uri_file", "path": "azureml:prices:1"}},
            "outputs": {"model": {"type": "uri_folder"}},
            "jobs": {
                "fit": {
                    "type": "command",
                    "command": "cp ${{inputs.table}} ${{outputs.model}}",
                    "environment": "host",
                    "inputs": {"table": "${{parent.inputs.table}}"},
                    "outputs": {"model": "${{parent.outputs.model}}"},
                },
            },
        }));
    }
}
