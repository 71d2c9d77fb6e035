//! Azure ML's YAML files to validated `runyard.v1` messages. Nothing here uses the network.

pub mod check;
pub mod command;
mod compute;
mod conda;
mod data;
mod diagnostic;
mod environment;
mod fields;
mod job;
mod kind;
pub mod names;
mod ports;
mod reader;
mod reference;
mod requirements;
mod resources;
pub mod sizes;
mod yaml;

use std::path::{Path, PathBuf};

use runyard_proto::{Asset, ComputeSpec, JobSpec};

use crate::{diagnostic::Result, reader::Reader, yaml::Node};
pub use crate::{
    diagnostic::{Diagnostic, nearest, suggest},
    kind::{Kind, looks_like_azure_ml},
};

/// A parsed file that may still be edited, and has not been validated.
pub struct Draft(Node);

pub struct Document {
    pub definition: Definition,
    pub warnings: Vec<Diagnostic>,
    /// What is valid in Azure ML but cannot run here. Such a document must not be submitted.
    pub unsupported: Vec<Diagnostic>,
    /// Other YAML files that were read for it.
    pub referenced_files: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Definition {
    Job(Box<JobSpec>),
    Compute(ComputeSpec),
    Asset(Box<Asset>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Paths {
    MustExist,
    Unchecked,
}

impl Draft {
    pub fn from_file(path: &Path) -> Result<Self> {
        yaml::parse_file(path).map(Self)
    }

    /// To be filled in from flags. Its paths are relative to the current folder.
    pub fn empty() -> Self {
        Self(Node::empty_mapping())
    }

    /// Applies one `--set a.b=value`.
    pub fn set(&mut self, assignment: &str) -> Result<()> {
        yaml::set(&mut self.0, assignment)
    }

    /// Sets a key to a flag's value, which stays text whatever it looks like.
    pub fn set_from_flag(&mut self, flag: &str, key: &str, value: &str) -> Result<()> {
        yaml::set_text(&mut self.0, flag, key, value)
    }

    /// From the file name in `$schema`, else from the keys.
    pub fn kind(&self) -> Result<Kind> {
        kind::detect(&self.0)
    }

    pub fn validate(&self, kind: Kind, paths: Paths) -> Result<Document> {
        let mut reader = Reader::new(paths);
        let root = &self.0;
        reader.note_duplicate_keys(root);
        let definition = match kind {
            Kind::Job => Definition::Job(Box::new(job::read(&mut reader, root)?)),
            Kind::Compute => Definition::Compute(compute::read(&mut reader, root)?),
            Kind::Environment => Definition::Asset(Box::new(environment::read_asset(&mut reader, root)?)),
            Kind::Data => Definition::Asset(Box::new(data::read_asset(&mut reader, root)?)),
            other => {
                let error = root.error(format!("Runyard cannot read {} files yet", other.name()));
                return Err(error.with_hint("it reads command jobs, amlcompute clusters, environments and data"));
            }
        };
        Ok(reader.finish(definition))
    }
}

impl Definition {
    pub fn type_name(&self) -> Option<&'static str> {
        match self {
            Self::Job(_) => Some("command"),
            Self::Compute(_) => Some("amlcompute"),
            Self::Asset(asset) => match &asset.spec {
                Some(runyard_proto::asset::Spec::Data(data)) => Some(data.r#type().name()),
                _ => None,
            },
        }
    }
}
