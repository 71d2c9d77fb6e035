//! What makes two steps the same, so that one's results can stand for the other's.

use std::collections::BTreeMap;

use prost::Message;
use runyard_proto::{CommandJob, JobSpec, RunType, blob, input::Value, text};
use serde::{Deserialize, Serialize};

/// A hash of each thing that could change a step's results, by what a person would call it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint(BTreeMap<String, String>);

impl Fingerprint {
    /// `job` has its inputs bound and everything resolved. Its names, tags and time limit do not count.
    pub fn of(job: &JobSpec) -> Self {
        let mut rest = JobSpec { r#type: job.r#type.clone(), ..JobSpec::default() };
        let command: CommandJob = rest.template_mut().map(std::mem::take).unwrap_or_default();
        let mut parts = BTreeMap::new();
        let mut add = |name: &str, bytes: &[u8]| drop(parts.insert(name.into(), blob::hash(bytes)[..32].to_owned()));
        add("its command", command.command.as_bytes());
        add("its code", &command.code.unwrap_or_default().encode_to_vec());
        let environment = command.environment.and_then(|environment| environment.spec);
        add("its environment", environment.map(|spec| spec.recipe_key()).unwrap_or_default().as_bytes());
        add("its compute", job.compute.as_bytes());
        add("its resources", &command.resources.unwrap_or_default().encode_to_vec());
        add("its settings", &rest.encode_to_vec());
        command.distribution.iter().for_each(|it| add("its distribution", &it.encode_to_vec()));
        command.spark.iter().for_each(|it| add("its Spark settings", &it.encode_to_vec()));
        for (name, value) in command.environment_variables {
            add(&format!("the variable {name}"), value.as_bytes());
        }
        for (name, input) in command.inputs {
            let mut value = input.clone();
            if let Some(Value::Data(data)) = &mut value.value {
                // Stored data is known by its content, whatever it is called. Other data only by its version.
                data.source.clear();
                data.asset.take_if(|_| data.content.as_ref().is_some_and(|content| content.external().is_none()));
                data.asset.iter_mut().for_each(|asset| asset.label.clear());
            }
            add(&format!("the input {name}"), &value.encode_to_vec());
        }
        for (name, output) in command.outputs {
            add(&format!("the output {name}"), output.r#type().name().as_bytes());
        }
        Self(parts)
    }

    pub fn key(&self) -> String {
        blob::hash(self.0.iter().map(|(name, hash)| format!("{name}\0{hash}\0")).collect::<String>().as_bytes())
    }

    /// As in "its code, the input data". Empty if they are equal.
    pub fn differences(&self, other: &Self) -> String {
        let changed = self.0.keys().filter(|name| self.0.get(*name) != other.0.get(*name));
        text::some_of(changed.chain(other.0.keys().filter(|name| !self.0.contains_key(*name))))
    }
}

/// Why no earlier run can stand for this one, nor this one for a later. `job` has its outputs placed.
pub fn obstacle(job: &JobSpec) -> Option<String> {
    if job.run_type() == RunType::Pipeline {
        return Some("a pipeline's steps are reused one by one".into());
    }
    let unversioned = job.inputs().iter().find_map(|(name, input)| {
        let place = input.data().filter(|data| data.asset.is_none())?.content.as_ref()?.external()?;
        Some(format!(
            "the input {name} is at {}, which may have changed (a version of a data asset is trusted)",
            place.shown()
        ))
    });
    let outside = job.outputs().iter().find(|(_, output)| output.external.is_some());
    unversioned.or(outside
        .map(|(name, _)| format!("the output {name} goes to a datastore, where it may have been changed or deleted")))
}
