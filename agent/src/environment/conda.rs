//! A conda file becomes a folder. Containers mount that, or else it becomes an image.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use runyard_client::Connection;
use runyard_proto::{CondaSpec, EnvironmentSpec, Packages, Work, blob, unix_millis};
use walkdir::WalkDir;

use super::{
    CONDA_MOUNT, Images, StepRunner, bytecode, context::append_text, micromamba, mirrors,
    mounted_prefix, overlay, package_cache, packages, step::Step,
};
use crate::{
    attempt_folder::Folder,
    cache::{Access, Cache, Destination, READY_MARKER},
    docker::{BuildContext, Builder, Docker, Mount},
    failure::Failure,
    files,
    reporter::Reporter,
    run_log::RunLog,
};

const SOURCE_CACHE_MOUNT: &str = "/runyard/source-cache";
/// What `python -m venv` can stand in for.
const VENV_PACKAGES: [&str; 4] = ["python", "pip", "setuptools", "wheel"];
const NEWEST_MINOR: u32 = 30;
/// After this, the machine fetches the newest uv.
const TOOLS_LIFETIME_MILLIS: i64 = 30 * 24 * 3600 * 1000;

#[derive(Clone, Copy)]
pub(super) struct Install<'a> {
    pub spec: &'a EnvironmentSpec,
    pub conda: &'a CondaSpec,
    pub key: &'a str,
    /// The versions to keep to.
    pub recorded: Option<&'a Packages>,
}

/// Installs a conda file's packages, and makes images of folders.
pub(crate) struct CondaBuilder<'a> {
    pub cache: &'a Cache,
    pub connection: &'a Connection,
    pub folder: &'a Folder,
    pub work: &'a Work,
    pub reporter: &'a Reporter,
    pub log: &'a RunLog,
    pub images: Images<'a>,
    pub steps: StepRunner<'a>,
}

impl CondaBuilder<'_> {
    pub(super) async fn build_for_containers(
        &self,
        install: Install<'_>,
        docker: &Docker,
        image: Option<&String>,
    ) -> Result<(), Failure> {
        let micromamba = self.obtain_micromamba(docker).await?;
        let base = match image {
            Some(image) => image.clone(),
            None => self.ensure_base(docker, &micromamba).await?,
        };
        let marker = self.marker(install);
        // The folder may be there, and in use, although its base has gone, or although this node cannot mount it.
        if !marker.exists() {
            let step = Step {
                micromamba: Some(micromamba),
                image: Some(base.clone()),
                ..self.step(install).await?
            };
            self.install(install, step).await?;
        }
        if !overlay::is_possible(docker, self.cache, self.folder, &base).await? {
            return self.make_image(docker, install.key, &base).await;
        }
        Ok(fs::write(marker, "")?)
    }

    pub(super) async fn build_folder(&self, install: Install<'_>) -> Result<(), Failure> {
        let conda = install.conda;
        let mut step = Step {
            micromamba: micromamba::find(self.cache),
            ..self.step(install).await?
        };
        if step.micromamba.is_none() {
            if let Some(package) = conda
                .dependencies
                .iter()
                .find(|package| !VENV_PACKAGES.contains(&split_package(package).0))
            {
                return Err(Failure::User(format!(
                    "The conda package {package} needs micromamba or Docker, and this node has neither. Install micromamba on its PATH, or list the package under `pip:`."
                )));
            }
            let python = conda
                .dependencies
                .iter()
                .map(|package| split_package(package))
                .find(|(name, _)| *name == "python");
            let wanted = python.map_or("", |(_, constraint)| constraint);
            step.script = include_str!("scripts/venv.sh");
            step.variables.push(("PYTHON_WANTED", wanted.into()));
            step.variables
                .push(("PYTHON_VERSIONS", python_versions(wanted).join(" ")));
        }

        // A job can write through the links of its copy, and must not reach the package caches so.
        step.variables.extend([
            ("MAMBA_ALWAYS_COPY", "true".into()),
            ("UV_LINK_MODE", "copy".into()),
        ]);
        self.install(install, step).await?;
        Ok(self.cache.seal_environment(install.key).await?)
    }

    fn marker(&self, install: Install<'_>) -> PathBuf {
        self.cache.environment(install.key).join(READY_MARKER)
    }

    async fn install(&self, install: Install<'_>, step: Step) -> Result<(), Failure> {
        let cache = self.cache;
        let work = self.folder.working_folder();
        let finished = cache.environment(install.key);
        let mut prefix = if step.image.is_some() {
            step.root.join("envs").join(install.key)
        } else {
            finished.clone()
        };
        let stale = [
            finished.clone(),
            prefix.clone(),
            bytecode::layer(cache, install.key),
        ];
        files::remove_trees(stale).await?;
        fs::create_dir_all(cache.path("conda/envs"))?;

        self.steps.run(step.clone()).await?;
        if step.micromamba.is_some()
            && !install.conda.pip.is_empty()
            && !work.join("pip-is-done").exists()
        {
            prefix = self.build_sources(install, step, prefix).await?;
        }
        fs::rename(prefix, finished)?;
        Ok(packages::keep(
            cache,
            install.key,
            &packages::read_installed(&work),
        )?)
    }

    /// Installs the packages that have build scripts. Returns the folder that then holds the environment.
    async fn build_sources(
        &self,
        install: Install<'_>,
        first: Step,
        prefix: PathBuf,
    ) -> Result<PathBuf, Failure> {
        let cache = self.cache;
        let source_cache = cache
            .use_packages(&package_cache::of_sources(self.work))
            .await?;
        let mut step = Step {
            script: include_str!("scripts/source.sh"),
            arguments: Vec::new(),
            ..first
        };
        if step.image.is_none() {
            step.variables
                .push(("SOURCE_CACHE", source_cache.display().to_string()));
            self.steps.run(step).await?;
            return Ok(prefix);
        }
        let root = cache.path("conda/builds").join(install.key);
        let own_prefix = root.join("envs").join(install.key);
        let fresh = root.clone();
        let moved = own_prefix.clone();
        files::blocking(move || {
            files::remove_tree(&fresh)?;
            fs::create_dir_all(fresh.join("envs"))?;
            // Docker would make it root's.
            fs::create_dir(fresh.join("tools"))?;
            fs::rename(prefix, &moved)?;
            package_cache::break_links(&moved)
        })
        .await?;

        step.mounts = vec![
            Mount::read_only(step.root.join("tools"), format!("{CONDA_MOUNT}/tools")),
            Mount::writable(source_cache, SOURCE_CACHE_MOUNT),
        ];
        step.variables
            .push(("SOURCE_CACHE", SOURCE_CACHE_MOUNT.into()));
        self.steps.run(Step { root, ..step }).await?;
        // The script could have put a link in its place, to a folder of the node's.
        let actual = own_prefix.canonicalize()?;
        let builds = cache.path("conda/builds").canonicalize()?;
        if actual != builds.join(install.key).join("envs").join(install.key) {
            return Err(Failure::User(
                "A package's build script has replaced the environment's folder.".into(),
            ));
        }
        Ok(own_prefix)
    }

    async fn download_local_files(
        &self,
        install: Install<'_>,
        folder: &Path,
    ) -> Result<(), Failure> {
        for (path, content) in &install.conda.local_files {
            if !blob::is_contained_path(path) {
                return Err(Failure::User(format!(
                    "The path {path:?} leaves the build's folder."
                )));
            }
            let activity = self.reporter.activity("downloading its local packages");
            let to = Destination::new(folder.join(path), Access::Private);
            self.cache
                .lay_out(
                    self.connection,
                    content.manifest(),
                    to,
                    activity.on_progress(),
                )
                .await?;
        }
        Ok(())
    }

    /// Writes what the script reads into the working folder.
    async fn step(&self, install: Install<'_>) -> Result<Step, Failure> {
        let Install {
            spec,
            conda,
            key,
            recorded,
        } = install;
        let folder = self.folder.working_folder();
        files::remove_trees([folder.clone()]).await?;
        fs::create_dir_all(folder.join("outputs"))?;
        self.download_local_files(install, &folder).await?;

        let mut arguments: Vec<_> = conda
            .channels
            .iter()
            .flat_map(|channel| ["--channel".into(), channel.clone()])
            .collect();
        if !conda.pip.is_empty() {
            fs::write(folder.join("requirements.txt"), conda.pip.join("\n") + "\n")?;
        }
        fs::write(folder.join("constraints.txt"), "")?;

        let mut variables = vec![
            (
                "TOOLS_EDITION",
                (unix_millis() / TOOLS_LIFETIME_MILLIS).to_string(),
            ),
            (
                "TOOLS_CHANNEL",
                mirrors::channel(mirrors::DEFAULT_CHANNEL, self.work),
            ),
        ];
        if !conda.local_files.is_empty()
            || conda.pip.iter().any(|line| package_cache::is_source(line))
        {
            variables.push(("HAS_SOURCES", "true".into()));
        }
        match recorded {
            Some(recorded) => arguments.extend(packages::pin(&folder, conda, recorded)?),
            None => {
                arguments.extend(conda.dependencies.iter().cloned());
                // Conda also adds pip, for files that list pip packages and forget pip itself.
                let lacks_pip = !conda.pip.is_empty()
                    && !conda
                        .dependencies
                        .iter()
                        .any(|package| split_package(package).0 == "pip");
                if lacks_pip {
                    arguments.push("pip".into());
                }
                // What the caches know of the indexes may be minutes old.
                if spec.generation > 0 {
                    arguments.push("--repodata-ttl=0".into());
                    variables.push(("REFRESH", "--refresh".into()));
                }
            }
        }

        let root = self
            .cache
            .use_packages(&package_cache::of_published(self.work, spec))
            .await?;
        Ok(Step {
            script: include_str!("scripts/conda.sh"),
            arguments,
            variables,
            root,
            key: key.into(),
            ..Step::default()
        })
    }

    /// Makes an image of the built folder, with its bytecode.
    pub(super) async fn make_image(
        &self,
        docker: &Docker,
        key: &str,
        base: &str,
    ) -> Result<(), Failure> {
        self.log.write_line("==> Building the image");
        let name = docker.own_image("environment", key);
        let prefix = mounted_prefix(key);
        let folders = vec![
            self.cache.environment(key),
            bytecode::ensure(docker, self.cache, key, base).await?,
        ];
        // The shim activates it for a job. The variable is for someone who runs the image by hand.
        let dockerfile = docker.own_dockerfile(
            base,
            &format!("PATH={prefix}/bin:${{PATH}}"),
            &prefix,
            &self.work.workspace,
        );
        self.image_from_folder(docker, &name, dockerfile, folders)
            .await?;
        self.cache.own_image(docker, &name).await
    }

    /// `dockerfile` finds the folders, one on top of the other, as `content`.
    pub(super) async fn image_from_folder(
        &self,
        docker: &Docker,
        name: &str,
        dockerfile: String,
        folders: Vec<PathBuf>,
    ) -> Result<(), Failure> {
        let measured = folders.clone();
        let sizes = move || {
            measured
                .into_iter()
                .flat_map(WalkDir::new)
                .map(|entry| Ok(entry?.metadata()?.len()))
                .sum()
        };
        let total: u64 = files::blocking(sizes).await?;
        let activity = self.reporter.activity("making the image").shown();
        let report = activity.on_progress();
        let on_progress = Arc::new(move |sent: u64, _| report(sent.min(total), total));

        let fill = move |context: &mut BuildContext| {
            append_text(context, "Dockerfile", dockerfile.as_bytes())?;
            for folder in &folders {
                context.append_dir_all("content", folder)?;
            }
            Ok(())
        };
        let built = docker.build_image(
            name,
            Builder::Classic,
            "Dockerfile",
            fill,
            on_progress,
            |_| (),
        );
        let explain = |answer| format!("Docker could not make an image of its packages: {answer}.");
        built.await.map_err(|failure| failure.reword(explain))
    }
}

/// The package's name, and what follows it.
fn split_package(dependency: &str) -> (&str, &str) {
    let package = dependency.rsplit("::").next().unwrap_or(dependency);
    package.split_at(
        package
            .find(['=', '<', '>', '!', '~', ' ', '['])
            .unwrap_or(package.len()),
    )
}

/// The versions such as `3.11` that a conda constraint allows, the newest first. Patch releases are not told apart.
fn python_versions(constraint: &str) -> Vec<String> {
    let allows = |minor: u32| {
        constraint
            .split('|')
            .any(|all| all.split(',').all(|clause| meets((3, minor), clause)))
    };
    (0..=NEWEST_MINOR)
        .rev()
        .filter(|minor| allows(*minor))
        .map(|minor| format!("3.{minor}"))
        .collect()
}

fn meets(version: (u32, u32), clause: &str) -> bool {
    let clause = clause.trim();
    let (operator, bound) = clause.split_at(
        clause
            .find(|c: char| c.is_ascii_digit())
            .unwrap_or(clause.len()),
    );
    // A build string may follow.
    let bound = bound.split(['=', ' ']).next().unwrap_or_default();
    let numbers: Vec<u32> = bound
        .split(['.', '*'])
        .map_while(|part| part.parse().ok())
        .collect();
    let Some(&major) = numbers.first() else {
        return true;
    };
    let bound = (major, numbers.get(1).copied().unwrap_or(0));
    let has_patch = numbers.len() > 2;
    match operator.trim() {
        ">=" | ">" => version >= bound,
        "<=" => version <= bound,
        "<" => {
            version < bound || (version == bound && numbers.get(2).is_some_and(|patch| *patch > 0))
        }
        "!=" => version != bound || has_patch,
        "~=" if !has_patch => version >= bound,
        _ if numbers.len() == 1 => version.0 == major,
        _ => version == bound,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_virtual_environment_takes_only_a_python_that_the_file_allows() {
        let cases = [
            ("python=3.10", "3.10"),
            ("conda-forge::python ==3.11.*", "3.11"),
            ("python=3.8.5=h7579374_1", "3.8"),
            ("python>=3.9, <3.12", "3.11 3.10 3.9"),
            ("python>=3.9,<=3.11,!=3.10", "3.11 3.9"),
            ("python 3.7|3.9", "3.9 3.7"),
            ("python=2.7", ""),
        ];
        let versions =
            |dependency| super::python_versions(super::split_package(dependency).1).join(" ");
        for (dependency, expected) in cases {
            assert_eq!(versions(dependency), expected, "{dependency}");
        }
        assert!(versions("python").contains("3.11") && versions("python=3").contains("3.11"));
    }
}
