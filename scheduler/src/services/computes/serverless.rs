//! The computes that exist without being asked for: `local`, and a hidden cluster for each size.

use runyard_proto::*;
use runyard_spec::sizes;

use super::Computes;
use crate::{config::providers::LOCAL, error::Error};

pub(crate) const LOCAL_COMPUTE: &str = "local";
pub(crate) const SERVERLESS: &str = "serverless";
/// Each is a cluster of its own, so their number bounds the bill too.
const SMALL_SIZES: [&str; 6] = [
    "Standard_DS1_v2",
    "Standard_DS2_v2",
    "Standard_DS3_v2",
    "Standard_DS11_v2",
    "Standard_F2s_v2",
    "Standard_F4s_v2",
];

impl Computes {
    /// The compute that a job is to run on.
    pub async fn compute_for(
        &self,
        user: &str,
        named: &str,
        job: &CommandJob,
    ) -> Result<ComputeSpec, Error> {
        let resources = job.resources.clone().unwrap_or_default();
        let name = match (named, resources.instance_type.to_lowercase().as_str()) {
            ("" | SERVERLESS, "") => self.serverless_for(&resources)?,
            ("" | SERVERLESS, size) => {
                self.capacity_of(&resources.instance_type)?;
                format!("{SERVERLESS}-{size}")
            }
            (name, _) => name.to_owned(),
        };
        if self.is_serverless(&name)
            && let Some((_, size)) = name.split_once('-')
            && !self.is_for_everyone(size, self.host.default_provider.as_str())
            && !(self.config.serverless_sizes.is_empty() && self.users.principal(user).admin)
        {
            return Err(self.size_refusal("serverless jobs", size));
        }
        self.spec(&name).await
    }

    /// Until an admin lists the sizes, a provider that rents machines gives members only small
    /// ones.
    pub fn is_for_everyone(&self, size: &str, provider: &str) -> bool {
        let listed = &self.config.serverless_sizes;
        if !listed.is_empty() {
            return listed
                .iter()
                .any(|listed| listed.eq_ignore_ascii_case(size));
        }
        !self.config.rents_machines(provider)
            || self
                .small_sizes()
                .any(|small| small.eq_ignore_ascii_case(size))
    }

    fn small_sizes(&self) -> impl Iterator<Item = &str> {
        let own = self.config.serverless_size.as_str();
        SMALL_SIZES
            .into_iter()
            .filter(move |size| !size.eq_ignore_ascii_case(own))
            .chain([own])
    }

    pub fn size_refusal(&self, what: &str, size: &str) -> Error {
        let listed = &self.config.serverless_sizes;
        let allowed = if listed.is_empty() {
            self.small_sizes().collect::<Vec<_>>().join(", ")
        } else {
            listed.join(", ")
        };
        let hint = format!(
            "choose one of {allowed}, or ask an admin to list it under `serverless_sizes` in config.toml"
        );
        Error::permission_denied(format!("{what} cannot have the size {size} here")).with_hint(hint)
    }

    /// For a job that names no size. As in Azure, it gets GPUs only by asking for them.
    fn serverless_for(&self, resources: &JobResources) -> Result<String, Error> {
        let provider = self.host.default_provider.as_str();
        let default = self.capacity_of(self.default_size())?;
        if resources.gpus <= default.gpus
            && resources.cpus <= default.cpus
            && resources.memory <= default.memory
        {
            return Ok(SERVERLESS.into());
        }
        if provider == LOCAL || self.config.is_pool(provider) {
            return Ok(format!("{SERVERLESS}-{}", sizes::MACHINE));
        }
        let message = format!(
            "the job asks for more than {} has, which is the size of a job that names none",
            self.default_size()
        );
        Err(Error::failed_precondition(message)
            .with_hint("choose one with `resources.instance_type`"))
    }

    fn default_size(&self) -> &str {
        if self.host.default_provider.as_str() == LOCAL {
            sizes::MACHINE_WITHOUT_GPUS
        } else {
            &self.config.serverless_size
        }
    }

    pub fn is_built_in(&self, name: &str) -> bool {
        name == LOCAL_COMPUTE || self.is_serverless(name)
    }

    pub fn is_serverless(&self, name: &str) -> bool {
        // In one letter case only, or each spelling would be a cluster with a limit of its own.
        let is_size =
            |size: &str| size == size.to_lowercase() && self.config.capacity_of(size).is_some();
        name.strip_prefix(SERVERLESS)
            .is_some_and(|rest| rest.is_empty() || rest.strip_prefix('-').is_some_and(is_size))
    }

    pub fn built_in(&self, name: &str) -> ComputeSpec {
        let is_local = name == LOCAL_COMPUTE;
        let size = if is_local {
            sizes::MACHINE
        } else {
            name.split_once('-')
                .map_or(self.default_size(), |(_, size)| size)
        };
        let provider = if is_local {
            LOCAL
        } else {
            self.host.default_provider.as_str()
        };
        let max_instances = if is_local {
            1
        } else {
            self.config.serverless_max_nodes
        };
        ComputeSpec {
            name: name.into(),
            size: size.into(),
            provider: provider.into(),
            max_instances,
            idle_seconds_before_scale_down: self.config.serverless_idle_seconds,
            ..ComputeSpec::default()
        }
    }
}
