//! One build: finding the environment, taking it from another machine, or making it here.

use runyard_proto::{BuiltEnvironment, Packages, SharedImage, Standing, Work};

use super::{
    CondaBuilder, DockerfileBuilder, Resolver, Sharing, conda::Install, history, packages,
    plan::Plan,
};
use crate::{cache::Cache, docker::Docker, failure::Failure, reporter::Reporter, run_log::RunLog};

/// Does the work of an attempt that is a build.
pub(crate) struct EnvironmentBuilder<'a> {
    pub docker: Option<&'a Docker>,
    pub cache: &'a Cache,
    pub work: &'a Work,
    pub reporter: &'a Reporter,
    pub log: &'a RunLog,
    pub resolver: Resolver<'a>,
    pub conda: CondaBuilder<'a>,
    pub dockerfiles: DockerfileBuilder<'a>,
    pub sharing: Sharing<'a>,
}

impl EnvironmentBuilder<'_> {
    /// Returns a sentence on how it went.
    pub async fn build(&self) -> Result<&'static str, Failure> {
        let spec = self
            .work
            .environment
            .as_ref()
            .ok_or_else(|| anyhow::anyhow!("the build has no environment"))?;
        let plan = self.resolver.plan_with_bases(spec).await?;
        let key = plan.key();
        let packages_key = plan.packages_key(self.cache);
        let _lock = self.cache.lock(&key).await?;
        if self.resolver.find_planned(&plan).await?.is_some() {
            // An earlier agent may have died just short of recording the packages.
            let built = BuiltEnvironment {
                packages: packages::kept(self.cache, &key),
                image: None,
            };
            self.sharing.record(&packages_key, built).await?;
            return Ok("The environment was already built.");
        }

        let image_key = if self.docker.is_some() { &key } else { "" };
        let claim = self.sharing.claim(&packages_key, image_key).await?;
        let BuiltEnvironment {
            mut packages,
            image,
        } = claim.built.unwrap_or_default();
        if let (Some(docker), Some(image)) = (self.docker, image)
            && let Err(error) = self.sharing.take(docker, &image).await
        {
            self.log
                .write_line(format!("That failed, so it is built here: {error:#}"));
        }

        // Finding the environment records its use in the cache.
        let was_taken = self.resolver.find_planned(&plan).await?.is_some();
        if !was_taken {
            packages = self.make(&plan, packages.as_ref()).await?;
            self.resolver.find_planned(&plan).await?;
        }
        if let Some(packages) = &packages {
            packages::keep(self.cache, &key, packages)?;
        }
        self.cache.request_eviction();
        history::record(self.cache, &self.work.workspace, &key, &plan.recipe)?;

        if !was_taken {
            self.record_and_share(&plan, &packages_key, packages, claim.share)
                .await?;
        }
        self.log.write_line("==> The environment is ready");
        Ok(if was_taken {
            "The environment was taken from an earlier build."
        } else {
            "The environment was built."
        })
    }

    /// `is_awaited` says that other machines want the image.
    async fn record_and_share(
        &self,
        plan: &Plan,
        packages_key: &str,
        packages: Option<Packages>,
        is_awaited: bool,
    ) -> anyhow::Result<()> {
        let mut built = BuiltEnvironment {
            packages,
            image: None,
        };
        self.sharing.record(packages_key, built.clone()).await?;
        if is_awaited
            && !self.work.publishes
            && let Some(docker) = self.docker
        {
            self.reporter.set_standing(Standing::Serving);
            match self.share_image(docker, plan).await {
                Ok(image) => built.image = Some(image),
                Err(error) => self
                    .log
                    .write_line(format!("That failed, so each builds its own: {error}")),
            }
            self.sharing.record(packages_key, built).await?;
        }
        Ok(())
    }

    /// Makes the environment an image if it is none yet, and stores the image for other machines.
    async fn share_image(&self, docker: &Docker, plan: &Plan) -> Result<SharedImage, Failure> {
        let key = plan.key();
        let name = docker.own_image("environment", &key);
        if docker.image_id(&name).await?.is_none() {
            let base = plan.base_of_packages(self.work, docker);
            self.conda.make_image(docker, &key, &base).await?;
        }
        Ok(self.sharing.hand_on(docker, &key).await?)
    }

    /// Builds the environment on this node. Returns what it has installed, where that is known.
    async fn make(
        &self,
        plan: &Plan,
        recorded: Option<&Packages>,
    ) -> Result<Option<Packages>, Failure> {
        let key = plan.key();
        self.log.write_line(history::explain(
            self.cache,
            &self.work.workspace,
            &plan.recipe,
        ));
        let install = match (self.docker, &plan.spec.build, &plan.spec.conda) {
            (Some(docker), Some(build), _) => {
                let dockerfile = self.resolver.read_dockerfile(docker, build).await?;
                self.dockerfiles
                    .build(docker, build, dockerfile, &key)
                    .await?;
                return Ok(None);
            }
            (_, None, Some(conda)) => Install {
                spec: &plan.spec,
                conda,
                key: &key,
                recorded,
            },
            _ => return Err(anyhow::anyhow!("the environment needs no build").into()),
        };
        if recorded.is_some() {
            self.log.write_line("==> Using the versions that its first build recorded. `--rebuild` would resolve them afresh");
        }
        match self.docker {
            Some(docker) => {
                self.conda
                    .build_for_containers(install, docker, plan.bases.last())
                    .await?
            }
            None => self.conda.build_folder(install).await?,
        }
        Ok(packages::kept(self.cache, &key))
    }
}
