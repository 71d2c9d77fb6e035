//! Finding and building environments: an image to pull, a Dockerfile, or conda packages on a base.

mod base;
mod conda;
mod context;
mod dockerfile;
mod history;
mod micromamba;
mod mirrors;
mod step;

use std::{fs, io};

use runyard_proto::{EnvironmentSpec, blob};

use crate::{attempt::Attempt, cache::Cache, docker::Engine, failure::Failure, files};

pub(crate) const CA_MOUNT: &str = "/runyard/ca-bundle.crt";
/// Where containers see the cache's `conda` folder, and so where an image has its packages.
const CONDA_MOUNT: &str = "/opt/runyard";
/// In a built folder that plain processes use. Without it, the folder is unfinished.
const READY_MARKER: &str = ".runyard-ready";

/// What a command runs in. Either part may be empty.
#[derive(Default)]
pub(crate) struct Ready {
    pub image: String,
    pub prefix: String,
}

/// An environment as it applies on this node: mirrors applied, and tied to the base images that are here.
struct Plan {
    spec: EnvironmentSpec,
    /// What goes into the key, one fact a line.
    recipe: Vec<String>,
    /// Images that the build starts from, and that the engine lacks. With any, the key is not yet known.
    missing_bases: Vec<String>,
}

impl Plan {
    async fn new(attempt: &Attempt, spec: &EnvironmentSpec) -> Result<Self, Failure> {
        let spec = mirrors::apply(spec, &attempt.work);
        let mut plan = Self { recipe: Vec::new(), missing_bases: Vec::new(), spec };
        match (&attempt.node.docker, &plan.spec.build) {
            (Some(engine), build) => {
                let bases = match build {
                    Some(build) => context::read_dockerfile(attempt, build).await?.base_images(),
                    None if plan.spec.image.is_empty() => Vec::new(),
                    None => vec![plan.spec.image.clone()],
                };
                plan.recipe
                    .extend((build.is_none() && bases.is_empty()).then(|| format!("base {:.16}", base::key(attempt))));
                for base in bases {
                    match engine.image_id(&base).await? {
                        Some(id) => plan.recipe.push(format!("base {id}")),
                        None => plan.missing_bases.push(base),
                    }
                }
            }
            (None, None) if plan.spec.conda.is_some() => {
                plan.spec.image.clear();
                let installer = if micromamba::find(&attempt.node.cache).is_some() { "micromamba" } else { "venv" };
                plan.recipe.push(format!("installer {installer}"));
            }
            (None, build) => {
                let what =
                    if build.is_some() { "A Dockerfile".into() } else { format!("The image {}", plan.spec.image) };
                return Err(Failure::User(format!(
                    "{what} needs Docker, and node {} has none. Start Docker and let the node be released, or use `conda_file` or `environment: host`.",
                    attempt.node.identity.token.node
                )));
            }
        }
        plan.recipe.extend(plan.spec.recipe());
        Ok(plan)
    }

    fn key(&self) -> String {
        blob::hash(self.recipe.join("\n").as_bytes())[..16].into()
    }

    async fn find(&self, attempt: &Attempt) -> Result<Option<Ready>, Failure> {
        let key = self.key();
        let Some(engine) = &attempt.node.docker else {
            let prefix = attempt.node.cache.path("conda/envs").join(key);
            return Ok(prefix
                .join(READY_MARKER)
                .exists()
                .then(|| Ready { prefix: prefix.display().to_string(), ..Ready::default() }));
        };
        let (image, prefix) = (
            engine.own_image("environment", &key),
            self.spec.conda.as_ref().map(|_| format!("{CONDA_MOUNT}/envs/{key}")),
        );
        let is_built = self.missing_bases.is_empty() && engine.image_id(&image).await?.is_some();
        Ok(is_built.then(|| Ready { image, prefix: prefix.unwrap_or_default() }))
    }
}

/// `None` if it has to be built first. A bare image is pulled here.
pub(crate) async fn find(attempt: &Attempt) -> Result<Option<Ready>, Failure> {
    match (&attempt.work.environment, &attempt.node.docker) {
        (None, _) => Ok(Some(Ready::default())),
        (Some(spec), Some(engine)) if !spec.needs_build() => {
            let image = ensure_image(attempt, engine, &mirrors::image(&spec.image, &attempt.work)).await?;
            Ok(Some(Ready { image, ..Ready::default() }))
        }
        (Some(spec), _) => Plan::new(attempt, spec).await?.find(attempt).await,
    }
}

/// Returns a sentence on how it went.
pub(crate) async fn build(attempt: &Attempt) -> Result<&'static str, Failure> {
    let spec = attempt.work.environment.as_ref().ok_or_else(|| anyhow::anyhow!("the build has no environment"))?;
    let (node, mut plan) = (&attempt.node, Plan::new(attempt, spec).await?);
    if let Some(engine) = node.docker.as_ref().filter(|_| !plan.missing_bases.is_empty()) {
        for base in &plan.missing_bases {
            ensure_image(attempt, engine, base).await?;
        }
        plan = Plan::new(attempt, spec).await?;
    }
    let _lock = node.cache.lock(&plan.key()).await?;
    if plan.find(attempt).await?.is_some() {
        return Ok("The environment was already built.");
    }
    attempt.say(history::explain(&node.cache, &plan.recipe));
    match (&node.docker, &plan.spec.build, &plan.spec.conda) {
        (Some(engine), Some(build), _) => context::build(attempt, engine, build, &plan.key()).await?,
        (Some(engine), None, Some(conda)) => {
            conda::build_image(attempt, engine, conda, &plan.spec.image, &plan.key()).await?
        }
        (None, None, Some(conda)) => {
            if !spec.image.is_empty() {
                attempt.say(format!(
                    "With no Docker, the image {} is not used. The packages go on the node's own system.",
                    spec.image
                ));
            }
            conda::build_folder(attempt, conda, &plan.key()).await?;
        }
        _ => return Err(anyhow::anyhow!("the environment needs no build").into()),
    }
    history::record(&node.cache, &plan.key(), &plan.recipe)?;
    attempt.say("==> The environment is ready");
    Ok("The environment was built.")
}

/// Returns its id. An image that the engine has is used with no call to a registry.
async fn ensure_image(attempt: &Attempt, engine: &Engine, name: &str) -> Result<String, Failure> {
    if let Some(id) = engine.image_id(name).await? {
        return Ok(id);
    }
    let activity = attempt.reporter.activity(format!("pulling {name}")).shown();
    let id = engine.pull(name, activity.on_progress()).await?;
    attempt.say(format!("Pulled {name} ({id:.19})."));
    Ok(id)
}

/// Removes the folders that finished, failed and killed builds have left.
pub(crate) async fn sweep(cache: &Cache) -> io::Result<()> {
    let cache = cache.clone();
    files::blocking(move || {
        for entry in ["conda/envs", "conda/builds"].iter().flat_map(|folder| fs::read_dir(cache.path(folder))).flatten()
        {
            let entry = entry?;
            // A build that is under way holds its key's lock.
            let lock = fs::File::create(cache.path("locks").join(entry.file_name()))?;
            if lock.try_lock().is_ok() && !entry.path().join(READY_MARKER).exists() {
                files::remove_tree(&entry.path())?;
            }
        }
        Ok(())
    })
    .await
}
