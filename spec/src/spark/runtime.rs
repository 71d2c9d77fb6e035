//! The environment that has Spark and Java.

use runyard_proto::{CondaSpec, JobEnvironment};

use crate::{
    Paths,
    read::{curated, new_context},
};

/// Each has a curated recipe.
const VERSIONS: [&str; 3] = ["3.4", "3.5", "4.0"];
const DEFAULT_VERSION: &str = "3.5";

/// Azure writes both `3.4` and `3.4.0`, and means the same.
pub(super) fn recipe_for(runtime_version: &str) -> Result<String, String> {
    let wanted = if runtime_version.is_empty() {
        DEFAULT_VERSION
    } else {
        runtime_version
    };
    let found = VERSIONS
        .iter()
        .find(|version| wanted.split('.').take(2).eq(version.split('.')));
    let unknown = || {
        format!(
            "there is no Spark {wanted} here; give `runtime_version` one of {}",
            VERSIONS.join(", ")
        )
    };
    found
        .map(|version| format!("spark-{version}"))
        .ok_or_else(unknown)
}

/// A conda file gets what it lacks of the recipe. The node itself, an image alone and a Dockerfile bring their own Spark.
pub fn add_runtime(environment: &mut JobEnvironment, runtime_version: &str) -> Result<(), String> {
    let name = recipe_for(runtime_version)?;
    let recipe = curated::built_in(&mut new_context(Paths::Refused), &name)
        .map_err(|error| error.summary())?;
    match &mut environment.spec {
        None if environment.host => {}
        None => *environment = recipe,
        Some(own) => {
            if let Some(own) = &mut own.conda
                && let Some(runtime) = recipe.spec.and_then(|spec| spec.conda)
            {
                add_missing(own, runtime);
            }
        }
    }
    Ok(())
}

fn add_missing(own: &mut CondaSpec, runtime: CondaSpec) {
    let named: Vec<_> = own
        .dependencies
        .iter()
        .chain(&own.pip)
        .map(|line| package_of(line))
        .collect();
    let is_missing = |line: &String| !named.contains(&package_of(line));
    own.dependencies
        .extend(runtime.dependencies.into_iter().filter(is_missing));
    own.pip.extend(runtime.pip.into_iter().filter(is_missing));
}

/// The package's name, without its channel, extras and version. MLflow's two packages hold the same files.
fn package_of(line: &str) -> String {
    let line = line.trim().rsplit("::").next().unwrap_or_default();
    let name = line
        .split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c))
        .next()
        .unwrap_or_default();
    name.to_lowercase()
        .replace('_', "-")
        .trim_end_matches("-skinny")
        .into()
}
