//! A compute as flags and a file describe it.

use std::path::{Path, PathBuf};

use clap::Args;
use runyard_proto::{Compute, ComputeSpec, ComputeType, GetComputeRequest, Instance};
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
    #[arg(long, hide = true)]
    vnet_name: Option<String>,
    #[arg(long, hide = true)]
    subnet: Option<String>,
    #[arg(long, hide = true, num_args = 0..=1, default_missing_value = "true")]
    enable_node_public_ip: Option<String>,
}

fn fixed_type() -> anyhow::Error {
    bad_input(
        "a compute cannot become an instance, nor an instance anything else",
        "create another compute",
    )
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
    const OF_MACHINES: &[&str] = &[
        "allow_host_environment",
        "allow_metadata_service",
        "allow_node_network",
        "allow_root_on_datastores",
        "allow_docker_args",
        "allow_host_mounts",
        "mounts",
        "caches",
    ];
    const ELASTIC: &[&str] = &["max_instances", "tier"];
    const OF_CLUSTERS: &[&str] = &[
        "size",
        "min_instances",
        "idle_time_before_scale_down",
        "provider",
    ];
    // A virtual machine's file has none of the settings, and an attached compute's has them all.
    let like = if spec.is_attached() {
        ComputeType::Attached
    } else {
        spec.r#type()
    };
    let shown = shown(ComputeSpec {
        r#type: like.into(),
        ..spec.clone()
    });
    let (mut file, keys) = match &spec.kubernetes {
        Some(settings) => (kubernetes::settings(settings), [SHARED, ELASTIC].concat()),
        None if spec.is_attached() => (Value::Null, [SHARED, OF_MACHINES].concat()),
        None => (
            Value::Null,
            [SHARED, OF_MACHINES, ELASTIC, OF_CLUSTERS].concat(),
        ),
    };
    keys.into_iter()
        .for_each(|key| file[key] = shown[key].clone());
    file
}

fn shown(spec: ComputeSpec) -> Value {
    json::compute(&Compute {
        spec: Some(spec),
        ..Compute::default()
    })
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
    pub usual_type: &'a str,
    pub must_exist: bool,
}

impl Request<'_> {
    pub async fn describe(&self, context: &Context) -> anyhow::Result<Described> {
        let mut draft = self.file.map_or(Ok(Draft::empty()), Draft::from_file)?;
        let named = self
            .overrides
            .edit(draft.clone(), self.flags, self.tags)?
            .to_json();
        let Some(current) = self.find(context, &named["name"]).await? else {
            if self.file.is_none() {
                draft.set_from_flag("--type", "type", self.usual_type)?;
            }
            return self.validate(context, draft).await;
        };
        let named_type = named["type"]
            .as_str()
            .map(|name| name.trim().to_lowercase());
        match current {
            Described::Instance(current) => {
                current
                    .compute
                    .iter()
                    .try_for_each(|compute| require_type(compute, named_type.as_deref()))?;
                draft.fill_in(&draft_of(&instance::settings(&current))?)?;
                let Described::Instance(changed) = self.validate(context, draft).await? else {
                    return Err(fixed_type());
                };
                Ok(Described::Instance(Box::new(with_unnamed_files(
                    *changed, *current, &named,
                ))))
            }
            Described::Compute(current) => {
                require_type(&current, named_type.as_deref())?;
                let is_virtual_machine = named_type.as_deref() == Some("virtualmachine");
                if !is_virtual_machine {
                    draft.fill_in(&draft_of(&as_file(&current))?)?;
                }
                let Described::Compute(mut changed) = self.validate(context, draft).await? else {
                    return Err(fixed_type());
                };
                if is_virtual_machine {
                    // Its file can say no more than this.
                    let description =
                        Some(changed.description).filter(|_| !named["description"].is_null());
                    let description = description.unwrap_or(current.description.clone());
                    let tags = if named["tags"].is_null() {
                        current.tags.clone()
                    } else {
                        changed.tags
                    };
                    *changed = ComputeSpec {
                        r#type: changed.r#type,
                        hosts: changed.hosts,
                        description,
                        tags,
                        ..*current
                    };
                } else if named_type.is_none() {
                    changed.r#type = current.r#type;
                }
                Ok(Described::Compute(changed))
            }
        }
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
        match context
            .connect()
            .await?
            .computes()
            .get_compute(GetComputeRequest { name })
            .await
        {
            Ok(found) => Ok(found
                .into_inner()
                .spec
                .map(|spec| Described::Compute(Box::new(spec)))),
            Err(status) if status.code() == Code::NotFound && !self.must_exist => Ok(None),
            Err(status) => Err(status.into()),
        }
    }

    async fn validate(&self, context: &Context, draft: Draft) -> anyhow::Result<Described> {
        let document = load::validate(
            &self.overrides.edit(draft, self.flags, self.tags)?,
            self.file,
            Kind::Compute,
        )?;
        load::accept(&document)?;
        load::require_waivers(context, &document).await?;
        match document.definition {
            Definition::Compute(spec) => Ok(Described::Compute(spec)),
            Definition::Instance(instance) => Ok(Described::Instance(instance)),
            _ => unreachable!("it was validated as a compute"),
        }
    }
}

/// The settings that are kept would not suit another type.
fn require_type(current: &ComputeSpec, named: Option<&str>) -> anyhow::Result<()> {
    let (name, its_type) = (&current.name, current.type_name());
    match named {
        Some("attached" | "virtualmachine") if current.is_attached() => Ok(()),
        Some(other) if other != its_type => Err(refused(
            format!("{name} exists, and its type is {its_type}"),
            format!("give `--type {its_type}`, delete it first, or use another name"),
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
        let (file, tags, overrides) = (self.file.as_deref(), &self.tags, &self.overrides);
        Request {
            file,
            flags: &flags,
            tags,
            overrides,
            usual_type: "amlcompute",
            must_exist,
        }
        .describe(context)
        .await
    }
}
