//! A conda file becomes a folder. Containers mount that, or else it becomes an image.

use std::{fs, path::PathBuf, sync::Arc};

use runyard_proto::{CondaSpec, Packages, blob, unix_millis};
use walkdir::WalkDir;

use super::{base, bytecode, micromamba, mirrors, mounted_prefix, overlay, packages, step::Step};
use crate::{
    attempt::Attempt,
    cache::{Access, READY_MARKER},
    docker::{Builder, Engine},
    failure::Failure,
    files,
};

/// What `python -m venv` can stand in for.
const VENV_PACKAGES: [&str; 4] = ["python", "pip", "setuptools", "wheel"];
/// After this, the machine fetches the newest uv.
const TOOLS_LIFE_MILLIS: i64 = 30 * 24 * 3600 * 1000;

#[derive(Clone, Copy)]
pub(super) struct Install<'a> {
    pub conda: &'a CondaSpec,
    pub key: &'a str,
    /// The versions to keep to.
    pub recorded: Option<&'a Packages>,
    pub is_rebuild: bool,
}

impl Install<'_> {
    pub async fn build_for_containers(
        self,
        attempt: &Attempt,
        engine: &Engine,
        image: Option<&String>,
    ) -> Result<(), Failure> {
        let micromamba = micromamba::obtain(attempt, engine).await?;
        let base = match image {
            Some(image) => image.clone(),
            None => base::ensure(attempt, engine, &micromamba).await?,
        };
        let marker = self.marker(attempt);
        // It may be there, and in use, although its base has gone, or although this node cannot mount it.
        if !marker.exists() {
            let container = Some((engine, base.clone()));
            self.install(attempt, Step { micromamba: Some(micromamba), container, ..self.step(attempt).await? })
                .await?;
        }
        if !overlay::is_possible(attempt, engine, &base).await? {
            return make_image(attempt, engine, self.key, &base).await;
        }
        Ok(fs::write(marker, "")?)
    }

    pub async fn build_folder(self, attempt: &Attempt) -> Result<(), Failure> {
        let conda = self.conda;
        let mut step = Step { micromamba: micromamba::find(&attempt.node.cache), ..self.step(attempt).await? };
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
        self.install(attempt, step).await?;
        Ok(fs::write(self.marker(attempt), "")?)
    }

    fn marker(self, attempt: &Attempt) -> PathBuf {
        attempt.node.cache.environment(self.key).join(READY_MARKER)
    }

    async fn install(self, attempt: &Attempt, step: Step<'_>) -> Result<(), Failure> {
        step.run(attempt).await?;
        Ok(packages::keep(&attempt.node.cache, self.key, &packages::read_installed(&attempt.folder.working_folder()))?)
    }

    /// Writes what the script reads into the working folder.
    async fn step<'a>(self, attempt: &Attempt) -> Result<Step<'a>, Failure> {
        let Self { conda, key, recorded, is_rebuild } = self;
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
                .lay_out(
                    &node.connection,
                    content.manifest(),
                    folder.join(path),
                    Access::Writable,
                    activity.on_progress(),
                )
                .await?;
        }
        let mut arguments: Vec<_> =
            conda.channels.iter().flat_map(|channel| ["--channel".into(), channel.clone()]).collect();
        if !conda.pip.is_empty() {
            fs::write(folder.join("requirements.txt"), conda.pip.join("\n") + "\n")?;
        }
        fs::write(folder.join("constraints.txt"), "")?;
        let mut variables = vec![
            ("BUILD_KEY", key.into()),
            ("TOOLS_EDITION", (unix_millis() / TOOLS_LIFE_MILLIS).to_string()),
            ("TOOLS_CHANNEL", mirrors::channel(mirrors::DEFAULT_CHANNEL, &attempt.work)),
        ];
        match recorded {
            Some(recorded) => arguments.extend(packages::pin(&folder, conda, recorded)?),
            None => {
                arguments.extend(conda.dependencies.iter().cloned());
                // Conda also adds it, for files that list pip packages and forget pip.
                let lacks_pip = !conda.pip.is_empty()
                    && !conda.dependencies.iter().any(|package| split_package(package).0 == "pip");
                arguments.extend(lacks_pip.then(|| "pip".into()));
                // What the caches know of the indexes may be minutes old.
                if is_rebuild {
                    arguments.push("--repodata-ttl=0".into());
                    variables.push(("REFRESH", "--refresh".into()));
                }
            }
        }
        Ok(Step { script: include_str!("scripts/conda.sh"), arguments, variables, ..Step::default() })
    }
}

/// Of the built folder, with its bytecode.
pub(super) async fn make_image(attempt: &Attempt, engine: &Engine, key: &str, base: &str) -> Result<(), Failure> {
    attempt.say("==> Building the image");
    let (node, name, prefix) = (&attempt.node, engine.own_image("environment", key), mounted_prefix(key));
    let folders = vec![node.cache.environment(key), bytecode::ensure(node, engine, key, base).await?];
    // The shim activates it for a job. The variable is for someone who runs the image by hand.
    let dockerfile = engine.own_dockerfile(base, &format!("PATH={prefix}/bin:${{PATH}}"), &prefix);
    image_from_folder(attempt, engine, &name, dockerfile, folders).await?;
    node.cache.own_image(engine, &name).await
}

/// `dockerfile` finds the folders, one on top of the other, as `content`.
pub(super) async fn image_from_folder(
    attempt: &Attempt,
    engine: &Engine,
    name: &str,
    dockerfile: String,
    folders: Vec<PathBuf>,
) -> Result<(), Failure> {
    let measured = folders.clone();
    let sizes = move || measured.into_iter().flat_map(WalkDir::new).map(|entry| Ok(entry?.metadata()?.len())).sum();
    let total: u64 = files::blocking(sizes).await?;
    let activity = attempt.reporter.activity("making the image").shown();
    let report = activity.on_progress();
    let on_progress = Arc::new(move |sent: u64, _| report(sent.min(total), total));
    let fill = move |context: &mut _| {
        super::context::append_text(context, "Dockerfile", dockerfile.as_bytes())?;
        folders.iter().try_for_each(|folder| context.append_dir_all("content", folder))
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
