//! The files and folders that specifications refer to.

use crate::{
    Asset, ComponentSpec, Content, Deployment, EnvironmentSpec, External, Instance, JobEnvironment,
    JobPart, JobSpec, asset, content::Location, deployment, text,
};

/// What a specification uses a file or folder for, which decides what is left out of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ContentRole {
    Code,
    /// Without `__pycache__`, so that having run a script does not keep its step from being reused.
    ComponentCode,
    Data,
    BuildContext {
        dockerfile: String,
    },
}

impl Content {
    pub fn uploaded(manifest: String) -> Self {
        Self {
            location: Some(Location::Manifest(manifest)),
        }
    }

    pub fn at_uri(uri: impl Into<String>) -> Self {
        Self {
            location: Some(Location::Uri(uri.into())),
        }
    }

    /// Empty unless it has been uploaded.
    pub fn manifest(&self) -> &str {
        match &self.location {
            Some(Location::Manifest(hash)) => hash,
            _ => "",
        }
    }

    pub fn external(&self) -> Option<&External> {
        match &self.location {
            Some(Location::External(external)) => Some(external),
            _ => None,
        }
    }
}

impl From<External> for Content {
    fn from(external: External) -> Self {
        Self {
            location: Some(Location::External(external)),
        }
    }
}

impl External {
    /// `path` is relative, and may be empty.
    pub fn join(&self, path: &str) -> Self {
        match self.url.is_empty() {
            true => Self {
                path: crate::blob::join(&self.path, path),
                ..self.clone()
            },
            false => Self {
                url: crate::blob::join(&self.url, path),
                ..self.clone()
            },
        }
    }

    /// Its URL without secrets, or its path on the nodes.
    pub fn shown(&self) -> String {
        if self.url.is_empty() {
            crate::blob::join(&self.folder, &self.path)
        } else {
            text::without_secrets(&self.url)
        }
    }
}

impl Asset {
    pub fn contents_mut(&mut self) -> Vec<(ContentRole, &mut Content)> {
        match &mut self.spec {
            Some(asset::Spec::Environment(environment)) => environment.contents_mut(),
            Some(asset::Spec::Data(data) | asset::Spec::Model(data)) => data
                .content
                .iter_mut()
                .map(|data| (ContentRole::Data, data))
                .collect(),
            Some(asset::Spec::Component(component)) => component.contents_mut(),
            None => Vec::new(),
        }
    }
}

impl ComponentSpec {
    pub fn contents_mut(&mut self) -> Vec<(ContentRole, &mut Content)> {
        let code = self
            .code
            .values_mut()
            .map(|code| (ContentRole::ComponentCode, code));
        code.chain(
            self.environments
                .values_mut()
                .flat_map(EnvironmentSpec::contents_mut),
        )
        .collect()
    }
}

fn of_environment(
    environment: &mut Option<JobEnvironment>,
) -> impl Iterator<Item = (ContentRole, &mut Content)> {
    environment
        .iter_mut()
        .flat_map(|environment| &mut environment.spec)
        .flat_map(EnvironmentSpec::contents_mut)
}

impl Deployment {
    pub fn contents_mut(&mut self) -> Vec<(ContentRole, &mut Content)> {
        let mut contents: Vec<_> = of_environment(&mut self.environment).collect();
        contents.extend(
            self.code
                .as_mut()
                .map(|code| (ContentRole::ComponentCode, code)),
        );
        contents.extend(
            self.model
                .iter_mut()
                .flat_map(|model| &mut model.content)
                .map(|it| (ContentRole::Data, it)),
        );
        if let Some(deployment::Kind::Pipeline(pipeline)) = &mut self.kind {
            contents.extend(
                pipeline
                    .component
                    .iter_mut()
                    .flat_map(ComponentSpec::contents_mut),
            );
        }
        contents
    }
}

impl Instance {
    pub fn contents_mut(&mut self) -> Vec<(ContentRole, &mut Content)> {
        let scripts = self
            .creation_script
            .iter_mut()
            .chain(&mut self.startup_script)
            .flat_map(|it| &mut it.file);
        scripts
            .map(|file| (ContentRole::Data, file))
            .chain(of_environment(&mut self.environment))
            .collect()
    }
}

impl JobSpec {
    pub fn contents_mut(&mut self) -> Vec<(ContentRole, &mut Content)> {
        let mut contents = Vec::new();
        for part in self.parts_mut() {
            let inputs = match part {
                JobPart::PipelineInputs(inputs) => inputs,
                JobPart::Command { command, step, .. } => {
                    let role = if step.is_empty() {
                        ContentRole::Code
                    } else {
                        ContentRole::ComponentCode
                    };
                    contents.extend(command.code.as_mut().map(|code| (role, code)));
                    contents.extend(of_environment(&mut command.environment));
                    &mut command.inputs
                }
            };
            let data = inputs
                .values_mut()
                .filter_map(|input| input.data_mut()?.content.as_mut());
            contents.extend(data.map(|data| (ContentRole::Data, data)));
        }
        contents
    }
}

impl EnvironmentSpec {
    pub fn contents_mut(&mut self) -> Vec<(ContentRole, &mut Content)> {
        let packages = self
            .conda
            .iter_mut()
            .flat_map(|conda| conda.local_files.values_mut());
        let context = self.build.iter_mut().filter_map(|build| {
            let dockerfile = build.dockerfile().to_owned();
            Some((
                ContentRole::BuildContext { dockerfile },
                build.context.as_mut()?,
            ))
        });
        packages
            .map(|package| (ContentRole::Code, package))
            .chain(context)
            .collect()
    }
}
