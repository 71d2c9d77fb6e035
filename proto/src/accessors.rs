//! Shorthands for reading and naming the generated types.

use std::fmt;

use crate::{
    Asset, AssetKind, AssetRef, AttemptId, CommandJob, Content, DataType, EnvironmentSpec, JobSpec, NodeState, Outcome,
    OutcomeKind, RunStatus, RunType, asset, content::Location, input, job_spec,
};

impl RunStatus {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Canceled)
    }

    /// As Azure ML spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "NotStarted",
            Self::Queued => "Queued",
            Self::Preparing => "Preparing",
            Self::Running => "Running",
            Self::Finalizing => "Finalizing",
            Self::CancelRequested => "CancelRequested",
            Self::Completed => "Completed",
            Self::Failed => "Failed",
            Self::Canceled => "Canceled",
        }
    }
}

impl RunType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified | Self::Command => "command",
            Self::Build => "build",
        }
    }
}

impl NodeState {
    pub const ALL: [Self; 6] =
        [Self::Starting, Self::Idle, Self::Busy, Self::Unreachable, Self::Draining, Self::Releasing];

    pub fn name(self) -> String {
        self.as_str_name().trim_start_matches("NODE_STATE_").to_lowercase()
    }
}

impl DataType {
    pub const ALL: [Self; 6] =
        [Self::UriFolder, Self::UriFile, Self::Mltable, Self::MlflowModel, Self::CustomModel, Self::TritonModel];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified | Self::UriFolder => "uri_folder",
            Self::UriFile => "uri_file",
            Self::Mltable => "mltable",
            Self::MlflowModel => "mlflow_model",
            Self::CustomModel => "custom_model",
            Self::TritonModel => "triton_model",
        }
    }
}

impl AssetKind {
    /// The command-line noun.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified => "asset",
            Self::Environment => "environment",
            Self::Data => "data",
        }
    }
}

impl Asset {
    pub fn kind(&self) -> AssetKind {
        match self.spec {
            Some(asset::Spec::Environment(_)) => AssetKind::Environment,
            Some(asset::Spec::Data(_)) => AssetKind::Data,
            None => AssetKind::Unspecified,
        }
    }

    pub fn contents_mut(&mut self) -> Vec<(ContentRole, &mut Content)> {
        match &mut self.spec {
            Some(asset::Spec::Environment(environment)) => environment.contents_mut(),
            Some(asset::Spec::Data(data)) => data.content.iter_mut().map(|data| (ContentRole::Data, data)).collect(),
            None => Vec::new(),
        }
    }
}

impl fmt::Display for AssetRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.version.as_str() {
            "" => write!(f, "{}@latest", self.name),
            version => write!(f, "{}:{version}", self.name),
        }
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.run, self.number)
    }
}

/// What a specification uses a file or folder for, which decides what is left out of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ContentRole {
    Code,
    Data,
    BuildContext { dockerfile: String },
}

impl Content {
    pub fn uploaded(manifest: String) -> Self {
        Self { location: Some(Location::Manifest(manifest)) }
    }

    /// Empty unless it has been uploaded.
    pub fn manifest(&self) -> &str {
        match &self.location {
            Some(Location::Manifest(hash)) => hash,
            _ => "",
        }
    }
}

impl JobSpec {
    pub fn command(&self) -> Option<&CommandJob> {
        self.r#type.as_ref().map(|job_spec::Type::Command(command)| command)
    }

    pub fn command_mut(&mut self) -> Option<&mut CommandJob> {
        self.r#type.as_mut().map(|job_spec::Type::Command(command)| command)
    }

    /// `None` for `environment: host`, and for a registered environment that is not resolved yet.
    pub fn environment(&self) -> Option<&EnvironmentSpec> {
        self.command()?.environment.as_ref()?.spec.as_ref()
    }

    /// Every file and folder that the job refers to.
    pub fn contents_mut(&mut self) -> Vec<(ContentRole, &mut Content)> {
        let Some(command) = self.command_mut() else { return Vec::new() };
        let code = command.code.iter_mut().map(|code| (ContentRole::Code, code));
        let data = command.inputs.values_mut().filter_map(|input| match &mut input.value {
            Some(input::Value::Data(data)) => Some((ContentRole::Data, data.content.as_mut()?)),
            _ => None,
        });
        let environment = command.environment.iter_mut().flat_map(|environment| &mut environment.spec);
        code.chain(data).chain(environment.flat_map(EnvironmentSpec::contents_mut)).collect()
    }
}

impl EnvironmentSpec {
    pub fn contents_mut(&mut self) -> Vec<(ContentRole, &mut Content)> {
        let packages = self.conda.iter_mut().flat_map(|conda| conda.local_files.values_mut());
        let context = self.build.iter_mut().filter_map(|build| {
            let dockerfile = build.dockerfile().to_owned();
            Some((ContentRole::BuildContext { dockerfile }, build.context.as_mut()?))
        });
        packages.map(|package| (ContentRole::Code, package)).chain(context).collect()
    }
}

impl crate::DockerBuild {
    pub fn dockerfile(&self) -> &str {
        if self.dockerfile_path.is_empty() { "Dockerfile" } else { &self.dockerfile_path }
    }
}

impl Outcome {
    pub fn new(kind: OutcomeKind, reason: impl Into<String>) -> Self {
        Self { kind: kind.into(), exit_code: None, reason: reason.into() }
    }
}
