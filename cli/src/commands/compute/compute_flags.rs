//! A compute as flags and a file describe it.

use std::path::PathBuf;

use clap::Args;
use runyard_proto::{Compute, ComputeSpec, ComputeType, Instance};
use runyard_spec::{Definition, Kind};
use serde_json::Value;

use crate::{
    documents::{Overrides, Tags},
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

/// The file that would describe it. Its hosts are left out, since the scheduler keeps those that it has.
fn as_file(spec: &ComputeSpec) -> Value {
    const SHARED: &[&str] = &[
        "name",
        "type",
        "description",
        "tags",
        "environment_variables",
        "run_as_submitter",
        "quotas",
        "network_interface",
    ];
    const OF_MACHINES: &[&str] =
        &["allow_host_environment", "allow_docker_args", "allow_host_mounts", "mounts", "caches"];
    const ELASTIC: &[&str] = &["max_instances", "tier"];
    const OF_CLUSTERS: &[&str] = &["size", "min_instances", "idle_time_before_scale_down", "provider"];
    // A virtual machine's file has none of the settings, and an attached compute's has them all.
    let like = if spec.is_attached() { ComputeType::Attached } else { spec.r#type() };
    let shown = shown(ComputeSpec { r#type: like.into(), ..spec.clone() });
    let (mut file, keys) = match &spec.kubernetes {
        Some(settings) => (kubernetes::settings(settings), [SHARED, ELASTIC].concat()),
        None if spec.is_attached() => (Value::Null, [SHARED, OF_MACHINES].concat()),
        None => (Value::Null, [SHARED, OF_MACHINES, ELASTIC, OF_CLUSTERS].concat()),
    };
    keys.into_iter().for_each(|key| file[key] = shown[key].clone());
    file
}

fn shown(spec: ComputeSpec) -> Value {
    json::compute(&Compute { spec: Some(spec), ..Compute::default() })
}

/// By their keys in a file.
fn settings(spec: ComputeSpec) -> [(&'static str, Option<String>); 11] {
    let shown = shown(spec);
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
    pub fn load(&self) -> anyhow::Result<Described> {
        self.load_over(&Value::Null)
    }

    fn load_over(&self, current: &Value) -> anyhow::Result<Described> {
        let compute_type = match (&self.file, current) {
            (Some(_), _) => self.compute_type.clone(),
            (None, Value::Null) => self.compute_type.clone().or(Some("amlcompute".into())),
            (None, _) => None,
        };
        let flags = [
            ("--name", "name", self.name.clone()),
            ("--type", "type", compute_type),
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
        match self.overrides.load_over(current, self.file.as_deref(), &flags, &self.tags, Kind::Compute)?.definition {
            Definition::Compute(spec) => Ok(Described::Compute(spec)),
            Definition::Instance(instance) => Ok(Described::Instance(instance)),
            _ => unreachable!("it was validated as a compute"),
        }
    }

    /// The settings that are kept would not suit another type.
    fn require_type_of(&self, current: &ComputeSpec) -> anyhow::Result<()> {
        let (name, its_type) = (&current.name, current.type_name());
        match &self.compute_type {
            Some(wanted) if self.file.is_none() && !wanted.eq_ignore_ascii_case(its_type) => Err(bad_input(
                format!("the type of {name} is {its_type}, which `--type` cannot change"),
                "delete it and create it again, or create another compute",
            )),
            _ => Ok(()),
        }
    }

    /// As [`Self::change`].
    pub fn change_instance(&self, current: Instance) -> anyhow::Result<Instance> {
        current.compute.iter().try_for_each(|compute| self.require_type_of(compute))?;
        let Described::Instance(mut changed) = self.load_over(&instance::settings(&current))? else {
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
        self.require_type_of(&current)?;
        let Described::Compute(mut changed) = self.load_over(&as_file(&current))? else { return Err(fixed_type()) };
        if changed.name != current.name {
            return Err(bad_input("a compute's name cannot change", "create another compute"));
        }
        if self.file.is_none() {
            changed.r#type = current.r#type;
        }
        Ok(*changed)
    }
}
