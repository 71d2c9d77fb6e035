//! Recipes that stand in for Azure's curated environments.

use std::sync::LazyLock;

use runyard_proto::{EnvironmentSpec, JobEnvironment};

use super::{conda, new_context};
use crate::{
    diagnostic::Result,
    grammar::Context,
    yaml::{self, Node},
};

static RECIPES: LazyLock<Result<Node>> = LazyLock::new(|| {
    yaml::parse_built_in(
        "the curated recipes",
        include_str!("../../data/curated.yml"),
    )
});

/// `None` if the node names no curated environment.
pub(crate) fn read(context: &mut Context, node: &Node) -> Result<Option<JobEnvironment>> {
    curated_name(node.text()?.trim())
        .map(|name| look_up(context, node, name))
        .transpose()
}

/// An environment that Runyard's own programs run in.
pub(crate) fn built_in(context: &mut Context, name: &str) -> Result<JobEnvironment> {
    look_up(context, &Node::empty_mapping(), name)
}

/// A compute instance's default environment.
pub fn for_notebooks() -> Result<JobEnvironment> {
    built_in(&mut new_context(crate::Paths::Refused), "notebook")
}

fn look_up(context: &mut Context, node: &Node, name: &str) -> Result<JobEnvironment> {
    let recipes = RECIPES.as_ref().map_err(Clone::clone)?.entries()?;
    let lower = name.to_lowercase();
    let bare = lower
        .trim_start_matches("azureml-")
        .trim_start_matches("acpt-");
    let is_for = |recipe: &str| {
        bare.strip_prefix(recipe)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    };
    let Some(recipe) = recipes
        .iter()
        .filter(|recipe| is_for(&recipe.key))
        .max_by_key(|recipe| recipe.key.len())
    else {
        let known = recipes
            .iter()
            .map(|recipe| recipe.key.as_str())
            .collect::<Vec<_>>()
            .join(", ");
        let hint = format!(
            "write it out with `image` or `conda_file`, or use one that has a recipe: {known}"
        );
        context.unsupported(
            &node.span,
            &format!("the curated environment `{name}`"),
            &hint,
        );
        return Ok(JobEnvironment::default());
    };
    let spec = EnvironmentSpec {
        conda: Some(conda::read(context, &recipe.node)?),
        ..EnvironmentSpec::default()
    };
    Ok(JobEnvironment {
        spec: Some(spec),
        curated: name.into(),
        ..JobEnvironment::default()
    })
}

/// Drops the version, since there is one recipe for all.
fn curated_name(reference: &str) -> Option<&str> {
    let rest = reference
        .strip_prefix("azureml:")?
        .trim_start_matches("azureml:");
    match rest.strip_prefix("//registries/azureml/environments/") {
        Some(path) => path.split('/').next(),
        None => rest
            .split([':', '@'])
            .next()
            .filter(|name| name.to_lowercase().starts_with("azureml-")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_recipe_is_a_valid_conda_file_with_a_python() {
        for recipe in RECIPES.as_ref().unwrap().entries().unwrap() {
            let conda =
                conda::read(&mut new_context(crate::Paths::MustExist), &recipe.node).unwrap();
            assert!(
                conda
                    .dependencies
                    .iter()
                    .any(|package| package.starts_with("python=")),
                "{}",
                recipe.key
            );
        }
    }
}
