//! Finding and building environments: an image to pull, a Dockerfile, or conda packages on a base.

mod base;
mod bytecode;
mod conda;
mod context;
mod dockerfile;
mod history;
mod images;
mod micromamba;
mod mirrors;
mod overlay;
mod package_cache;
mod packages;
mod publishing;
mod secrets;
mod sharing;
mod site_image;
mod step;

use std::{fs, io, path::PathBuf};

use runyard_proto::{
    BuiltEnvironment, EnvironmentSpec, Image, Packages, PodImage, Standing, UsedEnvironment, blob,
    images::is_waived, record::Record,
};

pub(crate) use self::publishing::publish;
use crate::{
    attempt::Attempt,
    cache::{Cache, READY_MARKER},
    docker::{Docker, Overlay},
    failure::Failure,
    files,
};

pub(crate) const CA_MOUNT: &str = "/runyard/ca-bundle.crt";
/// Where a build's container has its package cache, and so where an image has its packages.
const CONDA_MOUNT: &str = "/opt/runyard";

/// Where a container has a built environment.
fn mounted_prefix(key: &str) -> String {
    format!("{CONDA_MOUNT}/envs/{key}")
}

/// What a command runs in. Either part may be empty.
#[derive(Default)]
pub(crate) struct Ready {
    pub image: String,
    pub prefix: String,
    /// What is at the prefix, unless the image has it.
    pub overlay: Option<Overlay>,
    /// What the names of its images stand for on this node. See [`foundation`].
    pub foundation: String,
    /// Of a built environment: its key, and the image that its packages were put on.
    key: String,
    base: String,
}

/// An environment as it applies on this node: mirrors applied, and tied to the base images that are here.
struct Plan {
    spec: EnvironmentSpec,
    /// What goes into the key, one fact a line.
    recipe: Vec<String>,
    /// The images that the build starts from. While the engine lacks one, the key is not yet known.
    bases: Vec<String>,
    lacks_base: bool,
    /// Without Docker: where it is built. Its scripts hold that path, so a cache that has moved builds it again.
    folder: Option<PathBuf>,
    workspace: String,
}

impl Plan {
    async fn new(attempt: &Attempt, spec: &EnvironmentSpec) -> Result<Self, Failure> {
        let mut plan = Self {
            recipe: Vec::new(),
            bases: Vec::new(),
            lacks_base: false,
            folder: None,
            workspace: attempt.work.workspace.clone(),
            spec: mirrors::apply(spec, &attempt.work),
        };
        match (&attempt.node.docker, &plan.spec.build) {
            (Some(engine), build) => {
                let bases = match build {
                    Some(build) => context::read_dockerfile(attempt, engine, build)
                        .await?
                        .base_images(),
                    None if plan.spec.image.is_empty() => Vec::new(),
                    None => vec![images::choose(attempt, engine, spec).await?],
                };
                plan.recipe.extend(
                    (build.is_none() && bases.is_empty())
                        .then(|| format!("base {:.16}", base::key(attempt))),
                );
                for base in &bases {
                    match attempt.node.cache.use_image(engine, base).await? {
                        Some(id) => plan.recipe.push(format!("base {id}")),
                        None => plan.lacks_base = true,
                    }
                }
                plan.bases = bases;
            }
            (None, None) if plan.spec.conda.is_some() => {
                if !plan.spec.image.is_empty()
                    && !is_waived(&spec.image, &attempt.work.image_mirrors)
                {
                    return Err(Failure::User(format!(
                        "The image {} needs Docker, and node {} has none. Start Docker and then a new node or agent. \
                         To put the packages on the node's own system, remove `image`, or map it to \"\" under \
                         `[images]` in config.toml.",
                        spec.image, attempt.node.identity.token.node
                    )));
                }
                plan.spec.image.clear();
                plan.folder = Some(attempt.node.cache.path("conda"));
                let installer = if micromamba::find(&attempt.node.cache).is_some() {
                    "micromamba"
                } else {
                    "venv"
                };
                plan.recipe.push(format!("installer {installer}"));
            }
            (None, build) => {
                let what = if build.is_some() {
                    "A Dockerfile".into()
                } else {
                    format!("The image {}", plan.spec.image)
                };
                return Err(Failure::User(format!(
                    "{what} needs Docker, and node {} has none. Start Docker and then a new node or agent, or use `conda_file` or `environment: host`.",
                    attempt.node.identity.token.node
                )));
            }
        }
        plan.recipe.extend(plan.spec.recipe());
        Ok(plan)
    }

    /// Pulls the images that it starts from, so that its key is known.
    async fn with_bases(attempt: &Attempt, spec: &EnvironmentSpec) -> Result<Self, Failure> {
        let plan = Self::new(attempt, spec).await?;
        let Some(engine) = &attempt.node.docker else {
            return Ok(plan);
        };
        for base in &plan.bases {
            images::refresh(attempt, engine, spec, base).await?;
        }
        for base in &Self::new(attempt, spec).await?.bases {
            images::ensure(attempt, engine, base).await?;
            images::require_usable(attempt, engine, spec, base).await?;
        }
        Self::new(attempt, spec).await
    }

    /// Equal on all nodes that would build the same.
    fn foundation(&self) -> String {
        blob::hash(self.recipe.join("\n").as_bytes())[..16].into()
    }

    fn key(&self) -> String {
        let folder = self
            .folder
            .as_ref()
            .map(|folder| folder.display().to_string())
            .unwrap_or_default();
        blob::hash(format!("{} {} {folder}", self.workspace, self.foundation()).as_bytes())[..16]
            .into()
    }

    /// Equal where the same packages can be installed, whatever they are put on.
    fn packages_key(&self, attempt: &Attempt) -> String {
        let is_venv =
            attempt.node.docker.is_none() && micromamba::find(&attempt.node.cache).is_none();
        // A virtual environment has whatever Python its machine has.
        let machine = if is_venv {
            attempt.node.machine.describe(&attempt.node.folder).id
        } else {
            std::env::consts::ARCH.into()
        };
        blob::hash(format!("{machine} {}", self.spec.recipe_key()).as_bytes())
    }

    async fn find(&self, attempt: &Attempt) -> Result<Option<Ready>, Failure> {
        Ok(self.find_built(attempt).await?.map(|ready| Ready {
            foundation: self.foundation(),
            ..ready
        }))
    }

    async fn find_built(&self, attempt: &Attempt) -> Result<Option<Ready>, Failure> {
        let key = self.key();
        let Some(engine) = &attempt.node.docker else {
            let prefix = attempt.node.cache.environment(&key);
            return Ok(attempt
                .node
                .cache
                .use_file(prefix.join(READY_MARKER))
                .await?
                .then(|| Ready {
                    prefix: prefix.display().to_string(),
                    key,
                    ..Ready::default()
                }));
        };
        if self.lacks_base {
            return Ok(None);
        }
        let (cache, image) = (&attempt.node.cache, engine.own_image("environment", &key));
        let prefix = self
            .spec
            .conda
            .as_ref()
            .map(|_| mounted_prefix(&key))
            .unwrap_or_default();
        let mut ready = Ready {
            prefix,
            base: self.bases.last().cloned().unwrap_or_default(),
            key,
            ..Ready::default()
        };
        if cache
            .use_file(cache.environment(&ready.key).join(READY_MARKER))
            .await?
            && let Some(base) = cache
                .use_image(engine, &self.base_of_packages(attempt, engine))
                .await?
            && overlay::is_possible(attempt, engine, &base).await?
        {
            ready.overlay = Some(overlay::of_environment(
                &attempt.node,
                &attempt.folder,
                &ready.key,
            )?);
            return Ok(Some(Ready {
                image: base,
                ..ready
            }));
        }
        Ok(cache
            .use_image(engine, &image)
            .await?
            .map(|_| Ready { image, ..ready }))
    }

    fn base_of_packages(&self, attempt: &Attempt, engine: &Docker) -> String {
        self.bases
            .last()
            .cloned()
            .unwrap_or_else(|| base::name(attempt, engine))
    }
}

/// `None` if it has to be built first. A bare image is pulled here.
pub(crate) async fn find(attempt: &Attempt) -> Result<Option<Ready>, Failure> {
    match (&attempt.work.environment, &attempt.node.docker) {
        _ if let Some(image) = &attempt.work.pod_image => Ok(Some(Ready {
            prefix: image.prefix.clone(),
            ..Ready::default()
        })),
        (None, _) => Ok(Some(Ready::default())),
        (Some(spec), Some(engine)) if !spec.needs_build() => {
            images::refresh(
                attempt,
                engine,
                spec,
                &mirrors::image(&spec.image, &attempt.work),
            )
            .await?;
            let name = images::choose(attempt, engine, spec).await?;
            let image = images::ensure(attempt, engine, &name).await?;
            images::require_usable(attempt, engine, spec, &name).await?;
            Ok(Some(Ready {
                foundation: image.clone(),
                image,
                ..Ready::default()
            }))
        }
        (
            Some(
                spec @ EnvironmentSpec {
                    build: Some(_),
                    pinned_image: Some(first),
                    ..
                },
            ),
            Some(engine),
        ) => {
            let plan = Plan::new(attempt, spec).await?;
            let found = plan.find(attempt).await?;
            if engine.image_id(&first.id).await?.is_some() {
                let ready = Ready {
                    foundation: plan.foundation(),
                    ..found.unwrap_or_default()
                };
                return Ok(Some(Ready {
                    image: first.id.clone(),
                    ..ready
                }));
            }
            // A build may yet bring it back, from another machine or from Docker's own cache.
            found.map_or(Ok(None), |_| Err(not_the_first_image(first)))
        }
        (Some(spec), _) => Plan::new(attempt, spec).await?.find(attempt).await,
    }
}

fn not_the_first_image(first: &Image) -> Failure {
    Failure::User(format!(
        "The first run's image ({:.19}) is gone, and its Dockerfile now gives another, whose packages may differ. \
         Use `runyard job rerun --rebuild` to run in a new one.",
        first.id
    ))
}

/// A container's changes to its packages are its own. A plain process needs a copy for that.
pub(crate) async fn make_private(attempt: &Attempt, ready: Ready) -> io::Result<Ready> {
    if attempt.node.docker.is_some() || ready.key.is_empty() {
        return Ok(ready);
    }
    let copy = attempt
        .node
        .cache
        .lend_copy(&ready.key, attempt.folder.receipt())
        .await?;
    Ok(Ready {
        prefix: copy.display().to_string(),
        ..ready
    })
}

/// A text that differs wherever the environment's images, or the mirrors for them, do. Nothing is built for it.
pub(crate) async fn foundation(attempt: &Attempt) -> Result<String, Failure> {
    match &attempt.work.environment {
        Some(spec) if spec.needs_build() => Ok(Plan::with_bases(attempt, spec).await?.foundation()),
        _ => Ok(find(attempt).await?.unwrap_or_default().foundation),
    }
}

/// Records with the run what its command is about to run in.
pub(crate) async fn note_use(attempt: &Attempt, ready: &Ready) -> io::Result<()> {
    let Some(spec) = &attempt.work.environment else {
        return Ok(());
    };
    let mut used = UsedEnvironment {
        packages: packages::kept(&attempt.node.cache, &ready.key),
        ..UsedEnvironment::default()
    };
    if let Some(PodImage {
        image, packages, ..
    }) = attempt.work.pod_image.clone()
    {
        (used.image, used.packages) = (image, packages);
    } else if let Some(engine) = &attempt.node.docker {
        let named =
            Some(mirrors::image(&spec.image, &attempt.work)).filter(|_| !spec.image.is_empty());
        let name = named
            .as_ref()
            .filter(|_| !spec.needs_build())
            .unwrap_or(&ready.image);
        match ready.overlay {
            Some(_) => bytecode::start(&attempt.node, &ready.key, &ready.image),
            None => used.image = engine.describe_image(name, &ready.image).await,
        }
        if !ready.base.is_empty() {
            used.base = engine
                .describe_image(named.as_ref().unwrap_or(&ready.base), &ready.base)
                .await;
        }
    }
    attempt.spool.append(vec![Record::Used(used)])
}

/// Returns a sentence on how it went.
pub(crate) async fn build(attempt: &Attempt) -> Result<&'static str, Failure> {
    let spec = attempt
        .work
        .environment
        .as_ref()
        .ok_or_else(|| anyhow::anyhow!("the build has no environment"))?;
    let (node, plan) = (&attempt.node, Plan::with_bases(attempt, spec).await?);
    let (key, packages_key) = (plan.key(), plan.packages_key(attempt));
    let _lock = node.cache.lock(&key).await?;
    if plan.find(attempt).await?.is_some() {
        // An earlier agent may have died just short of recording them.
        sharing::record(
            attempt,
            &packages_key,
            BuiltEnvironment {
                packages: packages::kept(&node.cache, &key),
                image: None,
            },
        )
        .await?;
        return Ok("The environment was already built.");
    }
    let claim = sharing::claim(
        attempt,
        &packages_key,
        if node.docker.is_some() { &key } else { "" },
    )
    .await?;
    let BuiltEnvironment {
        mut packages,
        image,
    } = claim.built.unwrap_or_default();
    if let (Some(engine), Some(image)) = (&node.docker, image)
        && let Err(error) = sharing::take(attempt, engine, &image).await
    {
        attempt.log_system(format!("That failed, so it is built here: {error:#}"));
    }
    // Finding it enters it in the cache's accounts.
    let was_taken = plan.find(attempt).await?.is_some();
    if !was_taken {
        packages = make(attempt, &plan, packages.as_ref()).await?;
        plan.find(attempt).await?;
    }
    packages
        .iter()
        .try_for_each(|packages| packages::keep(&node.cache, &key, packages))?;
    node.cache.look_at_budget();
    history::record(attempt, &key, &plan.recipe)?;
    if !was_taken {
        let mut built = BuiltEnvironment {
            packages,
            image: None,
        };
        sharing::record(attempt, &packages_key, built.clone()).await?;
        if let Some(engine) = node
            .docker
            .as_ref()
            .filter(|_| claim.share && !attempt.work.publishes)
        {
            attempt.reporter.stand(Standing::Serving);
            let hand_on = async {
                if engine
                    .image_id(&engine.own_image("environment", &key))
                    .await?
                    .is_none()
                {
                    conda::make_image(
                        attempt,
                        engine,
                        &key,
                        &plan.base_of_packages(attempt, engine),
                    )
                    .await?;
                }
                Ok::<_, Failure>(sharing::hand_on(attempt, engine, &key).await?)
            };
            let handed = hand_on.await;
            built.image = handed
                .inspect_err(|error| {
                    attempt.log_system(format!("That failed, so each builds its own: {error}"))
                })
                .ok();
            sharing::record(attempt, &packages_key, built).await?;
        }
    }
    attempt.log_system("==> The environment is ready");
    Ok(if was_taken {
        "The environment was taken from an earlier build."
    } else {
        "The environment was built."
    })
}

/// Returns what it has installed, where that is known.
async fn make(
    attempt: &Attempt,
    plan: &Plan,
    recorded: Option<&Packages>,
) -> Result<Option<Packages>, Failure> {
    let (node, key) = (&attempt.node, plan.key());
    attempt.log_system(history::explain(attempt, &plan.recipe));
    let conda = match (&node.docker, &plan.spec.build, &plan.spec.conda) {
        (Some(engine), Some(build), _) => {
            return context::build(attempt, engine, build, &key)
                .await
                .map(|()| None);
        }
        (_, None, Some(conda)) => conda::Install {
            spec: &plan.spec,
            conda,
            key: &key,
            recorded,
        },
        _ => return Err(anyhow::anyhow!("the environment needs no build").into()),
    };
    if recorded.is_some() {
        attempt.log_system("==> Using the versions that its first build recorded. `--rebuild` would resolve them afresh");
    }
    match &node.docker {
        Some(engine) => {
            conda
                .build_for_containers(attempt, engine, plan.bases.last())
                .await?
        }
        None => conda.build_folder(attempt).await?,
    }
    Ok(packages::kept(&node.cache, &key))
}

/// Removes the folders that finished, failed and killed builds have left.
pub(crate) async fn sweep(cache: &Cache) -> io::Result<()> {
    let cache = cache.clone();
    files::blocking(move || {
        let kept = ["conda/envs", "conda/bytecode"].map(|folder| cache.path(folder));
        let in_caches = cache
            .package_caches()
            .flat_map(|folder| [folder.join("envs"), folder.join("builds")]);
        let folders = kept
            .iter()
            .cloned()
            .chain([cache.path("conda/builds")])
            .chain(in_caches);
        for entry in folders.flat_map(fs::read_dir).flatten() {
            let entry = entry?;
            // A build that is under way holds its key's lock.
            let Some(_lock) = cache.try_lock(entry.file_name()) else {
                continue;
            };
            let is_ready = cache
                .environment(entry.file_name())
                .join(READY_MARKER)
                .exists();
            if !is_ready || !kept.iter().any(|folder| entry.path().starts_with(folder)) {
                files::remove_tree(&entry.path())?;
            }
        }
        Ok(())
    })
    .await
}
