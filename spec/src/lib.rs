//! Azure ML's YAML files to validated `runyard.v1` messages. Nothing here uses the network.
//!
//! A file passes through three layers, each of which imports only from those before it:
//!
//! 1. `yaml` parses text into a tree that remembers its lines.
//! 2. `grammar` checks the tree against the tables of keys in `grammar/keys/`.
//! 3. `read` turns the checked tree into a message.
//!
//! So a new YAML key goes into its table in `grammar/keys/`, and into its reader in `read/`. A job's key also goes into
//! [`view`], which shows a message under the same key names.
//!
//! The public modules work on messages and plain text, and the scheduler uses them too: [`check`] validates a message,
//! and [`command`] turns a job into the script that an agent runs.

pub mod check;
pub mod command;
mod diagnostic;
pub mod docker_args;
mod grammar;
mod kind;
pub mod kubernetes;
pub mod macros;
pub mod names;
mod read;
pub mod sizes;
pub mod spark;
mod template;
pub mod uri;
pub mod view;
mod yaml;

pub mod deployment {
    /// The name of the input that gives a replica or a worker its model.
    pub const MODEL: &str = "model";
}

use std::path::{Path, PathBuf};

use runyard_proto::{
    Asset, AssetRef, ComponentSpec, ComputeSpec, CondaSpec, Datastore, Deployment, Endpoint,
    Instance, JobSpec, Schedule, Workspace, asset, deployment::Kind as DeploymentKind,
};

use crate::{diagnostic::Result, grammar::Registered, yaml::Node};
pub use crate::{
    diagnostic::{Diagnostic, DiagnosticKind, nearest, suggest},
    grammar::{Paths, RESTRICTING_KEYS, Restriction, key_reference},
    kind::{Kind, looks_like_azure_ml},
    read::curated::for_notebooks as notebook_environment,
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
        self.0.to_json()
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
        read::conda::read(&mut read::new_context(Paths::Refused), &self.0)
    }

    fn read(&self, kind: Kind, paths: Paths, registered: Registered) -> Result<Document> {
        let mut context = read::new_context(paths);
        context.registered = registered;
        let definition = read::definition(&mut context, &self.0, kind)?;

        let mut registered = std::mem::take(&mut context.registered);
        let incomplete = registered.wanted.take().map(|(component, span)| {
            Box::new(Incomplete {
                component,
                span,
                draft: self.clone(),
                kind,
                paths,
                registered,
            })
        });
        let findings = context.finish();
        Ok(Document {
            definition,
            warnings: findings.warnings,
            unsupported: findings.unsupported,
            restrictions: findings.restrictions,
            referenced_files: findings.referenced_files,
            incomplete,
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
