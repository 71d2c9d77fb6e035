//! A compute as flags and a file describe it.

use std::path::PathBuf;

use clap::Args;
use runyard_proto::{Compute, ComputeSpec, ComputeType, Instance, Quota};
use runyard_spec::{Definition, Kind};
use serde_json::Value;

use crate::{
    documents::{Flag, Overrides, Tags},
    error::bad_input,
    output::{instance, json, kubernetes},
    terminal,
};

const AZURE_ONLY: [&str; 9] = [
    "identity-type",
    "user-assigned-identities",
    "vnet-name",
    "subnet",
    "ssh-public-access-enabled",
    "ssh-key-value",
    "admin-username",
    "admin-password",
    "enable-node-public-ip",
];

#[derive(Args)]
pub struct Description {
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[arg(short, long, required_unless_present = "file")]
    pub name: Option<String>,
    /// amlcompute, computeinstance, attached or kubernetes [default: amlcompute]
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    compute_type: Option<String>,
    /// An Azure VM size, or `machine` [default: Standard_DS3_v2]
    #[arg(long)]
    size: Option<String>,
    /// [default: 0]
    #[arg(long, value_name = "COUNT")]
    min_instances: Option<u32>,
    /// [default: 4]
    #[arg(long, value_name = "COUNT")]
    max_instances: Option<u32>,
    /// [default: 120]
    #[arg(long, value_name = "SECONDS")]
    idle_time_before_scale_down: Option<u64>,
    /// dedicated or low_priority
    #[arg(long)]
    tier: Option<String>,
    /// local, pool, or one from config.toml [default: the scheduler's]
    #[arg(long)]
    provider: Option<String>,
    /// Of an instance [default: never]
    #[arg(long, value_name = "MINUTES")]
    idle_time_before_shutdown_minutes: Option<u32>,
    /// Whom an instance is for [default: you]
    #[arg(long)]
    user: Option<String>,
    #[arg(long)]
    description: Option<String>,
    #[command(flatten)]
    tags: Tags,
    #[command(flatten)]
    overrides: Overrides,
    /// Accepted as in `az ml`, and ignored
    #[arg(short, long, hide = true, num_args = 0..=1, aliases = AZURE_ONLY)]
    location: Vec<String>,
}

fn fixed_type() -> anyhow::Error {
    bad_input("a compute cannot become an instance, nor an instance anything else", "create another compute")
}

fn fixed_name() -> anyhow::Error {
    bad_input("a compute's name cannot change", "create another compute")
}

/// By their keys in a file.
fn settings(spec: ComputeSpec) -> [(&'static str, Option<String>); 11] {
    let shown = json::compute(&Compute { spec: Some(spec), ..Compute::default() });
    let text = |value: &Value| value.as_str().map(Into::into).or((!value.is_null()).then(|| value.to_string()));
    [
        "type",
        "size",
        "min_instances",
        "max_instances",
        "idle_time_before_scale_down",
        "tier",
        "allow_host_environment",
        "allow_docker_args",
        "run_as_submitter",
        "network_interface",
        "description",
    ]
    .map(|key| (key, text(&shown[key])))
}

/// As in Azure, creating a compute that exists resets what is not given, which should not pass unseen.
pub fn warn_of_changes(old: ComputeSpec, new: ComputeSpec) {
    let name = new.name.clone();
    for (key, is_changed) in [
        ("mounts", old.mounts != new.mounts),
        ("quotas", old.quotas != new.quotas),
        ("caches", old.caches != new.caches),
        ("environment_variables", old.environment_variables != new.environment_variables),
        ("allow_host_mounts", old.allow_host_mounts != new.allow_host_mounts),
    ] {
        is_changed.then(|| terminal::warn(format!("{name} exists, and its {key} change")));
    }
    for ((key, old), (_, new)) in settings(old).into_iter().zip(settings(new)).filter(|(old, new)| old != new) {
        let [old, new] = [old, new].map(|value| value.unwrap_or("nothing".into()));
        terminal::warn(format!("{name} exists, and its {key} changes from {old} to {new}"));
    }
}

pub enum Described {
    Compute(Box<ComputeSpec>),
    Instance(Box<Instance>),
}

impl Described {
    pub fn name(self) -> String {
        match self {
            Self::Compute(spec) => spec.name,
            Self::Instance(instance) => instance.compute.unwrap_or_default().name,
        }
    }
}

impl Description {
    /// `beneath` holds values that the flags override.
    pub fn load(&self, beneath: &[Flag]) -> anyhow::Result<Described> {
        self.load_over(&Value::Null, beneath)
    }

    fn load_over(&self, current: &Value, beneath: &[Flag]) -> anyhow::Result<Described> {
        let is_bare = self.file.is_none() && beneath.is_empty() && current.is_null();
        let flags = [
            ("--name", "name", self.name.clone()),
            ("--type", "type", self.compute_type.clone().or(is_bare.then(|| "amlcompute".into()))),
            ("--size", "size", self.size.clone()),
            ("--min-instances", "min_instances", self.min_instances.map(|count| count.to_string())),
            ("--max-instances", "max_instances", self.max_instances.map(|count| count.to_string())),
            (
                "--idle-time-before-scale-down",
                "idle_time_before_scale_down",
                self.idle_time_before_scale_down.map(|seconds| seconds.to_string()),
            ),
            ("--provider", "provider", self.provider.clone()),
            (
                "--idle-time-before-shutdown-minutes",
                "idle_time_before_shutdown_minutes",
                self.idle_time_before_shutdown_minutes.map(|minutes| minutes.to_string()),
            ),
            ("--user", "user", self.user.clone()),
            ("--tier", "tier", self.tier.clone()),
            ("--description", "description", self.description.clone()),
        ];
        match self
            .overrides
            .load_over(current, self.file.as_deref(), &[beneath, &flags].concat(), &self.tags, Kind::Compute)?
            .definition
        {
            Definition::Compute(spec) => Ok(Described::Compute(spec)),
            Definition::Instance(instance) => Ok(Described::Instance(instance)),
            _ => unreachable!("it was validated as a compute"),
        }
    }

    /// As [`Self::change`].
    pub fn change_instance(&self, current: Instance) -> anyhow::Result<Instance> {
        let Described::Instance(mut changed) = self.load_over(&instance::settings(&current), &[])? else {
            return Err(fixed_type());
        };
        if self.file.is_none() {
            changed.environment = changed.environment.or(current.environment);
            changed.creation_script = changed.creation_script.or(current.creation_script);
            changed.startup_script = changed.startup_script.or(current.startup_script);
        }
        Ok(*changed)
    }

    /// A file describes the whole compute. Flags change only what they name.
    pub fn change(&self, current: ComputeSpec) -> anyhow::Result<ComputeSpec> {
        if current.kubernetes.is_some() {
            return match self.load_over(&kubernetes::as_file(&current), &[])? {
                Described::Compute(changed) if changed.name == current.name => Ok(*changed),
                Described::Compute(_) => Err(fixed_name()),
                Described::Instance(_) => Err(fixed_type()),
            };
        }
        // A virtual machine's file has none of the settings, and an attached compute's has them all.
        let like = if current.is_attached() { ComputeType::Attached } else { current.r#type() };
        let kept = settings(ComputeSpec { r#type: like.into(), ..current.clone() })
            .map(|(key, value)| ("the compute as it is", key, value.filter(|_| self.file.is_none())));
        let Described::Compute(changed) = self.load(&kept)? else { return Err(fixed_type()) };
        let mut changed = *changed;
        if changed.name != current.name {
            return Err(fixed_name());
        }
        if self.file.is_none() {
            changed.provider =
                Some(changed.provider).filter(|provider| !provider.is_empty()).unwrap_or(current.provider);
            changed.tags = current.tags.into_iter().chain(changed.tags).collect();
            changed.r#type = if self.compute_type.is_none() { current.r#type } else { changed.r#type };
            let is_set =
                |key: &str| self.overrides.set.iter().any(|assignment| assignment.starts_with(&format!("{key}=")));
            changed.mounts = if is_set("mounts") { changed.mounts } else { current.mounts };
            changed.caches = if is_set("caches") { changed.caches } else { current.caches };
            changed.allow_host_mounts =
                if is_set("allow_host_mounts") { changed.allow_host_mounts } else { current.allow_host_mounts };
            for (user, quota) in current.quotas.into_iter().filter(|_| !is_set("quotas")) {
                if !is_set(&format!("quotas.{user}")) {
                    let new = changed.quotas.entry(user).or_default();
                    *new = Quota {
                        gpus: new.gpus.or(quota.gpus),
                        cpus: new.cpus.or(quota.cpus),
                        runs: new.runs.or(quota.runs),
                    };
                }
            }
            if !is_set("environment_variables") {
                changed.environment_variables =
                    current.environment_variables.into_iter().chain(changed.environment_variables).collect();
            }
        }
        Ok(changed)
    }
}
