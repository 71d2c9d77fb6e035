//! A compute as flags and a file describe it.

use std::path::{Path, PathBuf};

use clap::Args;
use runyard_proto::{Compute, ComputeSpec, ComputeType, Instance};
use runyard_spec::{Definition, Draft, Kind};
use serde_json::Value;
use tonic::Code;

use crate::{
    Context,
    error::{bad_input, refused},
    load::{self, Flag, Overrides, Tags, draft_of},
    output::{instance, json, kubernetes},
};

const AZURE_ONLY: [&str; 6] = [
    "identity-type",
    "user-assigned-identities",
    "ssh-public-access-enabled",
    "ssh-key-value",
    "admin-username",
    "admin-password",
];

#[derive(Args)]
pub struct Description {
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[arg(short, long, required_unless_present = "file")]
    name: Option<String>,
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
    /// Of an instance [default: 60 on a cloud's machine, otherwise never]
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
    #[arg(long, hide = true)]
    vnet_name: Option<String>,
    #[arg(long, hide = true)]
    subnet: Option<String>,
    #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "true")]
    enable_node_public_ip: Option<String>,
}

fn type_change_error() -> anyhow::Error {
    bad_input(
        "a compute cannot become an instance, nor an instance anything else",
        "create another compute",
    )
}

/// The file that would describe the compute. Its hosts are left out, since the scheduler keeps them.
fn as_file(spec: &ComputeSpec) -> Value {
    const SHARED_KEYS: &[&str] = &[
        "name",
        "type",
        "description",
        "tags",
        "environment_variables",
        "run_as_submitter",
        "quotas",
        "network_interface",
    ];
    const MACHINE_KEYS: &[&str] = &[
        "allow_host_environment",
        "allow_metadata_service",
        "allow_node_network",
        "allow_root_on_datastores",
        "allow_docker_args",
        "allow_host_mounts",
        "mounts",
        "caches",
    ];
    const ELASTIC_KEYS: &[&str] = &["max_instances", "tier"];
    const CLUSTER_KEYS: &[&str] = &[
        "size",
        "min_instances",
        "idle_time_before_scale_down",
        "provider",
    ];
    // A virtual machine's file has none of the settings, and an attached compute's has them all.
    let shown_type = if spec.is_attached() {
        ComputeType::Attached
    } else {
        spec.r#type()
    };
    let spec_as_shown = ComputeSpec {
        r#type: shown_type.into(),
        ..spec.clone()
    };
    let shown = json::compute(&Compute {
        spec: Some(spec_as_shown),
        ..Compute::default()
    });
    let (mut file, keys) = match &spec.kubernetes {
        Some(settings) => (
            kubernetes::settings(settings),
            [SHARED_KEYS, ELASTIC_KEYS].concat(),
        ),
        None if spec.is_attached() => (Value::Null, [SHARED_KEYS, MACHINE_KEYS].concat()),
        None => (
            Value::Null,
            [SHARED_KEYS, MACHINE_KEYS, ELASTIC_KEYS, CLUSTER_KEYS].concat(),
        ),
    };
    for key in keys {
        file[key] = shown[key].clone();
    }
    file
}

pub enum Described {
    Compute(Box<ComputeSpec>),
    Instance(Box<Instance>),
}

/// What a command says of a compute. Whatever it does not name stays as it is.
pub struct Request<'a> {
    pub file: Option<&'a Path>,
    pub flags: &'a [Flag<'a>],
    pub tags: &'a Tags,
    pub overrides: &'a Overrides,
    /// For a new compute that no file describes.
    pub default_type: &'a str,
    pub must_exist: bool,
}

impl Request<'_> {
    pub async fn describe(&self, context: &Context) -> anyhow::Result<Described> {
        let mut draft = match self.file {
            Some(file) => Draft::from_file(file)?,
            None => Draft::empty(),
        };
        let named = self
            .overrides
            .edit(draft.clone(), self.flags, self.tags)?
            .to_json();
        let Some(current) = self.find(context, &named["name"]).await? else {
            if self.file.is_none() {
                draft.set_from_flag("--type", "type", self.default_type)?;
            }
            return self.validate(context, draft).await;
        };
        match current {
            Described::Instance(current) => {
                self.change_instance(context, draft, *current, &named).await
            }
            Described::Compute(current) => {
                self.change_compute(context, draft, *current, &named).await
            }
        }
    }

    /// `named` holds the keys that the file and the flags give.
    async fn change_instance(
        &self,
        context: &Context,
        mut draft: Draft,
        current: Instance,
        named: &Value,
    ) -> anyhow::Result<Described> {
        if let Some(compute) = &current.compute {
            require_type(compute, named_type(named).as_deref())?;
        }
        draft.fill_in(&draft_of(&instance::settings(&current))?)?;
        let Described::Instance(changed) = self.validate(context, draft).await? else {
            return Err(type_change_error());
        };
        let changed = with_unnamed_files(*changed, current, named);
        Ok(Described::Instance(Box::new(changed)))
    }

    async fn change_compute(
        &self,
        context: &Context,
        mut draft: Draft,
        current: ComputeSpec,
        named: &Value,
    ) -> anyhow::Result<Described> {
        let named_type = named_type(named);
        require_type(&current, named_type.as_deref())?;
        let is_virtual_machine = named_type.as_deref() == Some("virtualmachine");
        if !is_virtual_machine {
            draft.fill_in(&draft_of(&as_file(&current))?)?;
        }
        let Described::Compute(mut changed) = self.validate(context, draft).await? else {
            return Err(type_change_error());
        };

        if is_virtual_machine {
            // A virtual machine's file can set only these fields.
            let mut merged = ComputeSpec {
                r#type: changed.r#type,
                hosts: changed.hosts,
                ..current
            };
            if !named["description"].is_null() {
                merged.description = changed.description;
            }
            if !named["tags"].is_null() {
                merged.tags = changed.tags;
            }
            *changed = merged;
        } else if named_type.is_none() {
            changed.r#type = current.r#type;
        }
        Ok(Described::Compute(changed))
    }

    async fn find(&self, context: &Context, name: &Value) -> anyhow::Result<Option<Described>> {
        let name = name
            .as_str()
            .map_or_else(|| name.to_string(), |name| name.trim().into());
        if !self.must_exist && runyard_spec::names::compute(&name).is_err() {
            return Ok(None);
        }
        if let Some(found) = super::instance::find(context, &name).await? {
            return Ok(Some(Described::Instance(Box::new(found))));
        }
        match super::get_compute(&context.connect().await?, &name).await {
            Ok(found) => Ok(found.spec.map(|spec| Described::Compute(Box::new(spec)))),
            Err(status) if status.code() == Code::NotFound && !self.must_exist => Ok(None),
            Err(status) => Err(status.into()),
        }
    }

    async fn validate(&self, context: &Context, draft: Draft) -> anyhow::Result<Described> {
        let draft = self.overrides.edit(draft, self.flags, self.tags)?;
        let document = load::validate(&draft, self.file, Kind::Compute)?;
        load::accept(&document)?;
        load::require_waivers(context, &document).await?;
        match document.definition {
            Definition::Compute(spec) => Ok(Described::Compute(spec)),
            Definition::Instance(instance) => Ok(Described::Instance(instance)),
            _ => unreachable!("it was validated as a compute"),
        }
    }
}

fn named_type(named: &Value) -> Option<String> {
    named["type"]
        .as_str()
        .map(|name| name.trim().to_lowercase())
}

/// The settings that are kept would not suit another type.
fn require_type(current: &ComputeSpec, named: Option<&str>) -> anyhow::Result<()> {
    let name = &current.name;
    let current_type = current.type_name();
    match named {
        Some("attached" | "virtualmachine") if current.is_attached() => Ok(()),
        Some(other) if other != current_type => Err(refused(
            format!("{name} exists, and its type is {current_type}"),
            format!("give `--type {current_type}`, delete it first, or use another name"),
        )),
        _ => Ok(()),
    }
}

/// What was uploaded for an instance cannot be written in a file, so it is carried over here.
fn with_unnamed_files(mut changed: Instance, current: Instance, named: &Value) -> Instance {
    if named.get("environment").is_none() {
        changed.environment = current.environment;
    }
    if named
        .get("setup_scripts")
        .is_none_or(|scripts| !scripts.is_null())
    {
        changed.creation_script = changed.creation_script.or(current.creation_script);
        changed.startup_script = changed.startup_script.or(current.startup_script);
    }
    changed
}

impl Description {
    pub async fn describe(&self, context: &Context, must_exist: bool) -> anyhow::Result<Described> {
        let flags = [
            ("--name", "name", self.name.clone()),
            ("--type", "type", self.compute_type.clone()),
            ("--size", "size", self.size.clone()),
            (
                "--min-instances",
                "min_instances",
                self.min_instances.map(|count| count.to_string()),
            ),
            (
                "--max-instances",
                "max_instances",
                self.max_instances.map(|count| count.to_string()),
            ),
            (
                "--idle-time-before-scale-down",
                "idle_time_before_scale_down",
                self.idle_time_before_scale_down
                    .map(|seconds| seconds.to_string()),
            ),
            ("--provider", "provider", self.provider.clone()),
            (
                "--idle-time-before-shutdown-minutes",
                "idle_time_before_shutdown_minutes",
                self.idle_time_before_shutdown_minutes
                    .map(|minutes| minutes.to_string()),
            ),
            ("--user", "user", self.user.clone()),
            ("--tier", "tier", self.tier.clone()),
            ("--description", "description", self.description.clone()),
            (
                "--vnet-name",
                "network_settings.vnet_name",
                self.vnet_name.clone(),
            ),
            ("--subnet", "network_settings.subnet", self.subnet.clone()),
            (
                "--enable-node-public-ip",
                "enable_node_public_ip",
                self.enable_node_public_ip.clone(),
            ),
        ];
        let request = Request {
            file: self.file.as_deref(),
            flags: &flags,
            tags: &self.tags,
            overrides: &self.overrides,
            default_type: "amlcompute",
            must_exist,
        };
        request.describe(context).await
    }
}
