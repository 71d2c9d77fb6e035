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
    BuiltEnvironment, EnvironmentSpec, Image, Packages, PodImage, SharedImage, Standing,
    UsedEnvironment, blob, images::is_waived, record::Record,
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
    /// A built environment's key, and the image that its packages were put on.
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
    /// Without Docker: where the environment is built. Its scripts hold that path, so a cache that has moved builds it
    /// again.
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
        match &attempt.node.docker {
            Some(docker) => plan.add_bases(attempt, docker, spec).await?,
            None => plan.adapt_to_host(attempt, &spec.image)?,
        }
        plan.recipe.extend(plan.spec.recipe());
        Ok(plan)
    }

    /// `written` is the spec before the mirrors were applied.
    async fn add_bases(
        &mut self,
        attempt: &Attempt,
        docker: &Docker,
        written: &EnvironmentSpec,
    ) -> Result<(), Failure> {
        if let Some(build) = &self.spec.build {
            let dockerfile = context::read_dockerfile(attempt, docker, build).await?;
            self.bases = dockerfile.base_images();
        } else if self.spec.image.is_empty() {
            self.recipe.push(format!("base {:.16}", base::key(attempt)));
        } else {
            self.bases = vec![images::choose(attempt, docker, written).await?];
        }
        for base in &self.bases {
            match attempt.node.cache.use_image(docker, base).await? {
                Some(id) => self.recipe.push(format!("base {id}")),
                None => self.lacks_base = true,
            }
        }
        Ok(())
    }

    /// Without Docker, only a conda file can be built, on the node's own system.
    fn adapt_to_host(&mut self, attempt: &Attempt, written_image: &str) -> Result<(), Failure> {
        let node_name = &attempt.node.identity.token.node;
        if self.spec.build.is_some() || self.spec.conda.is_none() {
            let what = if self.spec.build.is_some() {
                "A Dockerfile".into()
            } else {
                format!("The image {}", self.spec.image)
            };
            return Err(Failure::User(format!(
                "{what} needs Docker, and node {node_name} has none. Start Docker and then a new node or agent, or use `conda_file` or `environment: host`."
            )));
        }

        if !self.spec.image.is_empty() && !is_waived(written_image, &attempt.work.image_mirrors) {
            return Err(Failure::User(format!(
                "The image {written_image} needs Docker, and node {node_name} has none. Start Docker and then a new node or agent. \
                To put the packages on the node's own system, remove `image`, or map it to \"\" under \
                `[images]` in config.toml."
            )));
        }

        self.spec.image.clear();
        self.folder = Some(attempt.node.cache.path("conda"));
        let installer = if micromamba::find(&attempt.node.cache).is_some() {
            "micromamba"
        } else {
            "venv"
        };
        self.recipe.push(format!("installer {installer}"));
        Ok(())
    }

    /// Pulls the images that the plan starts from, so that its key is known.
    async fn with_bases(attempt: &Attempt, spec: &EnvironmentSpec) -> Result<Self, Failure> {
        let plan = Self::new(attempt, spec).await?;
        let Some(docker) = &attempt.node.docker else {
            return Ok(plan);
        };
        for base in &plan.bases {
            images::refresh(attempt, docker, spec, base).await?;
        }
        for base in &Self::new(attempt, spec).await?.bases {
            images::ensure(attempt, docker, base).await?;
            images::require_usable(attempt, docker, spec, base).await?;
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
        let ready = self.find_built(attempt).await?;
        Ok(ready.map(|ready| Ready {
            foundation: self.foundation(),
            ..ready
        }))
    }

    async fn find_built(&self, attempt: &Attempt) -> Result<Option<Ready>, Failure> {
        let key = self.key();
        let Some(docker) = &attempt.node.docker else {
            let prefix = attempt.node.cache.environment(&key);
            if !attempt
                .node
                .cache
                .use_file(prefix.join(READY_MARKER))
                .await?
            {
                return Ok(None);
            }
            return Ok(Some(Ready {
                prefix: prefix.display().to_string(),
                key,
                ..Ready::default()
            }));
        };

        if self.lacks_base {
            return Ok(None);
        }
        let cache = &attempt.node.cache;
        let image = docker.own_image("environment", &key);
        let prefix = if self.spec.conda.is_some() {
            mounted_prefix(&key)
        } else {
            String::new()
        };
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
                .use_image(docker, &self.base_of_packages(attempt, docker))
                .await?
            && overlay::is_possible(attempt, docker, &base).await?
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
            .use_image(docker, &image)
            .await?
            .map(|_| Ready { image, ..ready }))
    }

    fn base_of_packages(&self, attempt: &Attempt, docker: &Docker) -> String {
        self.bases
            .last()
            .cloned()
            .unwrap_or_else(|| base::name(attempt, docker))
    }
}

/// `None` if it has to be built first. A bare image is pulled here.
pub(crate) async fn find(attempt: &Attempt) -> Result<Option<Ready>, Failure> {
    if let Some(image) = &attempt.work.pod_image {
        return Ok(Some(Ready {
            prefix: image.prefix.clone(),
            ..Ready::default()
        }));
    }
    let Some(spec) = &attempt.work.environment else {
        return Ok(Some(Ready::default()));
    };
    if let Some(docker) = &attempt.node.docker {
        if !spec.needs_build() {
            return Ok(Some(pull_image(attempt, docker, spec).await?));
        }
        if let (Some(_), Some(first)) = (&spec.build, &spec.pinned_image) {
            return find_for_rerun(attempt, docker, spec, first).await;
        }
    }
    Plan::new(attempt, spec).await?.find(attempt).await
}

async fn pull_image(
    attempt: &Attempt,
    docker: &Docker,
    spec: &EnvironmentSpec,
) -> Result<Ready, Failure> {
    let mirrored = mirrors::image(&spec.image, &attempt.work);
    images::refresh(attempt, docker, spec, &mirrored).await?;
    let name = images::choose(attempt, docker, spec).await?;
    let image = images::ensure(attempt, docker, &name).await?;
    images::require_usable(attempt, docker, spec, &name).await?;
    Ok(Ready {
        foundation: image.clone(),
        image,
        ..Ready::default()
    })
}

/// A rerun must get the image that its Dockerfile gave the first run.
async fn find_for_rerun(
    attempt: &Attempt,
    docker: &Docker,
    spec: &EnvironmentSpec,
    first: &Image,
) -> Result<Option<Ready>, Failure> {
    let plan = Plan::new(attempt, spec).await?;
    let found = plan.find(attempt).await?;
    if docker.image_id(&first.id).await?.is_some() {
        return Ok(Some(Ready {
            image: first.id.clone(),
            foundation: plan.foundation(),
            ..found.unwrap_or_default()
        }));
    }
    match found {
        Some(_) => Err(not_the_first_image(first)),
        // A build may yet bring the image back, from another machine or from Docker's own cache.
        None => Ok(None),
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
        used.image = image;
        used.packages = packages;
    } else if let Some(docker) = &attempt.node.docker {
        let named = (!spec.image.is_empty()).then(|| mirrors::image(&spec.image, &attempt.work));
        let name = match &named {
            Some(named) if !spec.needs_build() => named,
            _ => &ready.image,
        };
        match ready.overlay {
            Some(_) => bytecode::start(&attempt.node, &ready.key, &ready.image),
            None => used.image = docker.describe_image(name, &ready.image).await,
        }
        if !ready.base.is_empty() {
            used.base = docker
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
    let node = &attempt.node;
    let plan = Plan::with_bases(attempt, spec).await?;
    let key = plan.key();
    let packages_key = plan.packages_key(attempt);
    let _lock = node.cache.lock(&key).await?;
    if plan.find(attempt).await?.is_some() {
        // An earlier agent may have died just short of recording the packages.
        let built = BuiltEnvironment {
            packages: packages::kept(&node.cache, &key),
            image: None,
        };
        sharing::record(attempt, &packages_key, built).await?;
        return Ok("The environment was already built.");
    }

    let image_key = if node.docker.is_some() { &key } else { "" };
    let claim = sharing::claim(attempt, &packages_key, image_key).await?;
    let BuiltEnvironment {
        mut packages,
        image,
    } = claim.built.unwrap_or_default();
    if let (Some(docker), Some(image)) = (&node.docker, image)
        && let Err(error) = sharing::take(attempt, docker, &image).await
    {
        attempt.log_system(format!("That failed, so it is built here: {error:#}"));
    }

    // Finding the environment records its use in the cache.
    let was_taken = plan.find(attempt).await?.is_some();
    if !was_taken {
        packages = make(attempt, &plan, packages.as_ref()).await?;
        plan.find(attempt).await?;
    }
    if let Some(packages) = &packages {
        packages::keep(&node.cache, &key, packages)?;
    }
    node.cache.request_eviction();
    history::record(attempt, &key, &plan.recipe)?;

    if !was_taken {
        let mut built = BuiltEnvironment {
            packages,
            image: None,
        };
        sharing::record(attempt, &packages_key, built.clone()).await?;
        if claim.share
            && !attempt.work.publishes
            && let Some(docker) = &node.docker
        {
            attempt.reporter.set_standing(Standing::Serving);
            match share_image(attempt, docker, &plan).await {
                Ok(image) => built.image = Some(image),
                Err(error) => {
                    attempt.log_system(format!("That failed, so each builds its own: {error}"))
                }
            }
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

/// Makes the environment an image if it is none yet, and stores the image for other machines.
async fn share_image(
    attempt: &Attempt,
    docker: &Docker,
    plan: &Plan,
) -> Result<SharedImage, Failure> {
    let key = plan.key();
    let name = docker.own_image("environment", &key);
    if docker.image_id(&name).await?.is_none() {
        let base = plan.base_of_packages(attempt, docker);
        conda::make_image(attempt, docker, &key, &base).await?;
    }
    Ok(sharing::hand_on(attempt, docker, &key).await?)
}

/// Builds the environment on this node. Returns what it has installed, where that is known.
async fn make(
    attempt: &Attempt,
    plan: &Plan,
    recorded: Option<&Packages>,
) -> Result<Option<Packages>, Failure> {
    let node = &attempt.node;
    let key = plan.key();
    attempt.log_system(history::explain(attempt, &plan.recipe));
    let conda = match (&node.docker, &plan.spec.build, &plan.spec.conda) {
        (Some(docker), Some(build), _) => {
            context::build(attempt, docker, build, &key).await?;
            return Ok(None);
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
        Some(docker) => {
            conda
                .build_for_containers(attempt, docker, plan.bases.last())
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
