//! A conda file becomes a folder, and under Docker the folder becomes an image.

use std::{fs, path::PathBuf, sync::Arc};

use runyard_proto::{CondaSpec, blob};
use walkdir::WalkDir;

use super::{CONDA_MOUNT, READY_MARKER, base, micromamba, mirrors, step::Step};
use crate::{
    attempt::Attempt,
    cache::Access,
    docker::{Builder, Engine},
    failure::Failure,
    files,
};

/// What `python -m venv` can stand in for.
const VENV_PACKAGES: [&str; 4] = ["python", "pip", "setuptools", "wheel"];

pub(super) async fn build_image(
    attempt: &Attempt,
    engine: &Engine,
    conda: &CondaSpec,
    image: &str,
    key: &str,
) -> Result<(), Failure> {
    let micromamba = micromamba::obtain(attempt, engine).await?;
    let base = if image.is_empty() { base::ensure(attempt, engine, &micromamba).await? } else { image.into() };
    let step = Step {
        micromamba: Some(micromamba),
        container: Some((engine, base.clone())),
        ..install_step(attempt, conda, key).await?
    };
    step.run(attempt).await?;
    attempt.say("==> Building the image");
    let prefix = format!("{CONDA_MOUNT}/envs/{key}");
    // The shim activates it for a job. The variable is for someone who runs the image by hand.
    let dockerfile = engine.own_dockerfile(&base, &format!("PATH={prefix}/bin:${{PATH}}"), &prefix);
    let folder = attempt.node.cache.path("conda/envs").join(key);
    image_from_folder(attempt, engine, &engine.own_image("environment", key), dockerfile, folder).await
}

pub(super) async fn build_folder(attempt: &Attempt, conda: &CondaSpec, key: &str) -> Result<(), Failure> {
    let mut step =
        Step { micromamba: micromamba::find(&attempt.node.cache), ..install_step(attempt, conda, key).await? };
    if step.micromamba.is_none() {
        if let Some(package) =
            conda.dependencies.iter().find(|package| !VENV_PACKAGES.contains(&split_package(package).0))
        {
            return Err(Failure::User(format!(
                "The conda package {package} needs micromamba or Docker, and this node has neither. Install micromamba on its PATH, or list the package under `pip:`."
            )));
        }
        let wanted =
            conda.dependencies.iter().map(|package| split_package(package)).find(|(name, _)| *name == "python");
        step.script = include_str!("scripts/venv.sh");
        step.variables
            .push(("PYTHON_VERSION", wanted.map(|(_, constraint)| minor_version(constraint)).unwrap_or_default()));
    }
    step.run(attempt).await?;
    Ok(fs::write(attempt.node.cache.path("conda/envs").join(key).join(READY_MARKER), "")?)
}

/// Writes what the script reads into the working folder.
async fn install_step<'a>(attempt: &Attempt, conda: &CondaSpec, key: &str) -> Result<Step<'a>, Failure> {
    let (node, folder) = (&attempt.node, attempt.folder.working_folder());
    let stale = folder.clone();
    files::blocking(move || files::remove_tree(&stale)).await?;
    fs::create_dir_all(folder.join("outputs"))?;
    for (path, content) in &conda.local_files {
        if !blob::is_contained_path(path) {
            return Err(Failure::User(format!("The path {path:?} leaves the build's folder.")));
        }
        let activity = attempt.reporter.activity("downloading its local packages");
        node.cache
            .lay_out(&node.connection, content.manifest(), folder.join(path), Access::Writable, activity.on_progress())
            .await?;
    }
    let mut arguments: Vec<_> =
        conda.channels.iter().flat_map(|channel| ["--channel".into(), channel.clone()]).collect();
    arguments.extend(conda.dependencies.iter().cloned());
    if !conda.pip.is_empty() {
        fs::write(folder.join("requirements.txt"), conda.pip.join("\n") + "\n")?;
        // Conda also adds it, for files that list pip packages and forget pip.
        arguments.extend(
            (!conda.dependencies.iter().any(|package| split_package(package).0 == "pip")).then(|| "pip".into()),
        );
    }
    let variables =
        vec![("KEY", key.into()), ("TOOLS_CHANNEL", mirrors::channel(mirrors::DEFAULT_CHANNEL, &attempt.work))];
    Ok(Step { script: include_str!("scripts/conda.sh"), arguments, variables, ..Step::default() })
}

/// `dockerfile` finds the folder as `content`.
pub(super) async fn image_from_folder(
    attempt: &Attempt,
    engine: &Engine,
    name: &str,
    dockerfile: String,
    folder: PathBuf,
) -> Result<(), Failure> {
    let measured = folder.clone();
    let sizes = move || WalkDir::new(measured).into_iter().map(|entry| Ok(entry?.metadata()?.len())).sum();
    let total: u64 = files::blocking(sizes).await?;
    let activity = attempt.reporter.activity("making the image").shown();
    let report = activity.on_progress();
    let on_progress = Arc::new(move |sent: u64, _| report(sent.min(total), total));
    let fill = move |context: &mut _| {
        super::context::append_text(context, "Dockerfile", dockerfile.as_bytes())?;
        context.append_dir_all("content", folder)
    };
    let built = engine.build_image(name, Builder::Classic, "Dockerfile", fill, on_progress, |_| ());
    built.await.map_err(|failure| match failure {
        Failure::User(answer) => Failure::User(format!("Docker could not make an image of its packages: {answer}.")),
        other => other,
    })
}

/// The package's name, and what follows it.
fn split_package(dependency: &str) -> (&str, &str) {
    let package = dependency.rsplit("::").next().unwrap_or(dependency);
    package.split_at(package.find(['=', '<', '>', '!', '~', ' ', '[']).unwrap_or(package.len()))
}

/// `3.11` from `=3.11.4` or `==3.11.*`. Empty for a range.
fn minor_version(constraint: &str) -> String {
    let parts: Vec<_> = constraint.trim_start_matches(['=', ' ']).split(['.', '=', ' ', '*']).take(2).collect();
    let is_exact = parts.len() == 2 && parts.iter().all(|part| part.parse::<u32>().is_ok());
    if is_exact { parts.join(".") } else { String::new() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_an_exact_python_version_is_sought() {
        let version = |dependency| super::minor_version(super::split_package(dependency).1);
        assert_eq!(
            ["python=3.10", "conda-forge::python ==3.11.*", "python>=3.9", "python"].map(version),
            ["3.10", "3.11", "", ""]
        );
    }
}
