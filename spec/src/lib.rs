//! Azure ML's YAML files to validated `runyard.v1` messages. Nothing here uses the network.

pub mod check;
pub mod command;
mod component;
mod composite;
mod compute;
mod conda;
mod curated;
mod data;
mod datastore;
pub mod deployment;
mod diagnostic;
pub mod docker_args;
mod endpoint;
mod environment;
mod fields;
mod grammar;
mod hosts;
mod inputs_outputs;
mod instance;
mod job;
mod kind;
pub mod kubernetes;
pub mod macros;
pub mod names;
mod reader;
mod reference;
mod requirements;
mod resources;
mod restrictions;
mod template;

mod schedule;
mod scheduling;
mod services;
pub mod sizes;
mod slips;
pub mod spark;
pub mod uri;
mod workspace;
mod yaml;

use std::path::{Path, PathBuf};

use runyard_proto::{
    Asset, AssetRef, ComponentSpec, ComputeSpec, CondaSpec, Datastore, Deployment, Endpoint,
    Instance, JobSpec, Schedule, Workspace, asset, deployment::Kind as DeploymentKind,
};

pub use self::restrictions::{RESTRICTING_KEYS, Restriction};
use crate::{composite::Registered, diagnostic::Result, reader::Reader, yaml::Node};
pub use crate::{
    curated::for_notebooks as notebook_environment,
    diagnostic::{Diagnostic, nearest, suggest},
    grammar::key_reference,
    kind::{Kind, looks_like_azure_ml},
};

/// A parsed file that may still be edited, and has not been validated.
#[derive(Clone)]
pub struct Draft(Node);

pub struct Document {
    pub definition: Definition,
    pub warnings: Vec<Diagnostic>,
    /// What is valid in Azure ML but cannot run here. Such a document must not be submitted.
    pub unsupported: Vec<Diagnostic>,
    pub restrictions: Vec<Restriction>,
    /// Other YAML files that were read for it.
    pub referenced_files: Vec<PathBuf>,
    /// Set if the file names a registered component, which the caller must fetch before reading can finish.
    pub incomplete: Option<Box<Incomplete>>,
}

pub struct Incomplete {
    pub component: AssetRef,
    span: diagnostic::Span,
    draft: Draft,
    kind: Kind,
    paths: Paths,
    registered: Registered,
}

impl Incomplete {
    /// Reads the file again with the fetched component. The result may be incomplete for lack of another.
    pub fn supply(mut self, component: ComponentSpec) -> Result<Document> {
        self.registered.add(self.component, component);
        self.draft.read(self.kind, self.paths, self.registered)
    }

    /// Blames the line that names the component.
    pub fn error(&self, message: &str, hint: &str) -> Diagnostic {
        self.span.error(message).with_hint(hint)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Definition {
    Job(Box<JobSpec>),
    Compute(Box<ComputeSpec>),
    Asset(Box<Asset>),
    Datastore(Datastore),
    Workspace(Workspace),
    Schedule(Box<Schedule>),
    Instance(Box<Instance>),
    Endpoint(Box<Endpoint>),
    Deployment(Box<Deployment>),
    /// Valid, but of a kind or type that cannot be created here, as [`Document::unsupported`] says, or
    /// still [incomplete](Document::incomplete).
    CheckedOnly {
        type_name: Option<&'static str>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Paths {
    MustExist,
    Unchecked,
    /// For a file from another machine, which must learn nothing of this one's disk.
    Refused,
}

impl Draft {
    /// `-` is standard input, whose paths are relative to the current folder.
    pub fn from_file(path: &Path) -> Result<Self> {
        if path == Path::new("-") {
            return Self::from_reader("standard input", std::io::stdin());
        }
        yaml::parse_file(path).map(Self)
    }

    pub fn from_reader(name: &str, from: impl std::io::Read) -> Result<Self> {
        let file = yaml::read_text(name, Path::new("."), Ok(from))?;
        yaml::parse(&file).map(Self)
    }

    pub fn to_json(&self) -> serde_json::Value {
        component::json(&self.0)
    }

    /// To be filled in from flags. Its paths are relative to the current folder.
    pub fn empty() -> Self {
        Self(Node::empty_mapping())
    }

    /// Adds the top-level keys of `other` that this draft lacks. A key that is set to `null` counts as present.
    pub fn fill_in(&mut self, other: &Self) -> Result<()> {
        for entry in other.0.entries()? {
            if self.0.entries()?.iter().all(|own| own.key != entry.key) {
                self.0 = self.0.with(&entry.key, entry.node.clone());
            }
        }
        Ok(())
    }

    /// Applies one `--set a.b=value`.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        yaml::set(&mut self.0, assignment)
    }

    /// Sets a key to a flag's value, which stays text whatever it looks like.
    pub fn set_from_flag(&mut self, flag: &str, key: &str, value: &str) -> Result<()> {
        yaml::set_text(&mut self.0, flag, key, value)
    }

    /// Sets one of the top-level `tags`. Unlike a key's path, its name may hold a dot.
    pub fn set_tag(&mut self, name: &str, value: &str) -> Result<()> {
        yaml::set_tag(&mut self.0, name, value)
    }

    /// From the file name in `$schema`, else from the keys.
    pub fn kind(&self) -> Result<Kind> {
        kind::detect(&self.0)
    }

    pub fn validate(&self, kind: Kind, paths: Paths) -> Result<Document> {
        self.read(kind, paths, Registered::default())
    }

    /// Reads the draft as a conda file that came from another machine.
    pub fn as_conda_file(&self) -> Result<CondaSpec> {
        self.0.entries()?;
        conda::read(&mut Reader::new(Paths::Refused), &self.0)
    }

    fn read(&self, kind: Kind, paths: Paths, registered: Registered) -> Result<Document> {
        let mut reader = Reader::new(paths);
        reader.registered = registered;
        let root = &self.0;
        slips::check_repeated_keys(&mut reader, root)?;
        let definition = match kind {
            Kind::Job => job::read_any(&mut reader, root)?,
            Kind::Compute => compute::read(&mut reader, root)?,
            Kind::Environment => {
                Definition::Asset(Box::new(environment::read_asset(&mut reader, root)?))
            }
            Kind::Data => Definition::Asset(Box::new(data::read_data(&mut reader, root)?)),
            Kind::Model => Definition::Asset(Box::new(data::read_model(&mut reader, root)?)),
            Kind::Component => Definition::Asset(Box::new(component::read(&mut reader, root)?)),
            Kind::Datastore => datastore::read(&mut reader, root)?,
            Kind::Workspace => Definition::Workspace(workspace::read(&mut reader, root)?),
            other => grammar::read(&mut reader, root, other)?,
        };
        let mut registered = std::mem::take(&mut reader.registered);
        let wanted = registered.wanted.take();
        let incomplete = wanted.map(|(component, span)| {
            Incomplete {
                component,
                span,
                draft: Self(root.clone()),
                kind,
                paths,
                registered,
            }
            .into()
        });
        Ok(Document {
            incomplete,
            ..reader.finish(definition)
        })
    }
}

impl Definition {
    pub fn type_name(&self) -> Option<String> {
        let name = match self {
            Self::CheckedOnly { type_name } => (*type_name)?,
            Self::Job(job) => job.listed_type().name(),
            Self::Schedule(_) => "job",
            Self::Compute(compute) => compute.type_name(),
            Self::Asset(asset) => match &asset.spec {
                Some(asset::Spec::Component(component)) => &component.r#type,
                _ => asset.data()?.r#type().name(),
            },
            Self::Datastore(datastore) => return Some(datastore.r#type().name()),
            Self::Instance(_) => "computeinstance",
            Self::Deployment(deployment) => match deployment.kind.as_ref()? {
                DeploymentKind::Online(settings) if settings.is_written_for_kubernetes => {
                    "Kubernetes"
                }
                DeploymentKind::Online(_) => "Managed",
                DeploymentKind::Batch(_) => "model",
                DeploymentKind::Pipeline(_) => "pipeline",
            },
            Self::Workspace(_) | Self::Endpoint(_) => return None,
        };
        Some(name.into())
    }
}
