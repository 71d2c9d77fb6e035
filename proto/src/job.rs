//! Reaching the parts of a job, whatever its type.

use std::collections::BTreeMap;

use crate::{
    CommandJob, DataInput, EnvironmentSpec, IfExists, Input, JobSpec, Objective, Output, RunType,
    Step, input, job_spec::Type,
};

/// Something in a job that refers to code, data or an environment.
pub enum JobPart<'a> {
    /// `step` is its path of step names, or empty.
    Command {
        step: String,
        compute: &'a str,
        command: &'a mut CommandJob,
    },
    PipelineInputs(&'a mut BTreeMap<String, Input>),
}

static NO_INPUTS: BTreeMap<String, Input> = BTreeMap::new();
static NO_OUTPUTS: BTreeMap<String, Output> = BTreeMap::new();

impl Type {
    fn template_mut(&mut self) -> Option<&mut CommandJob> {
        match self {
            Self::Command(command) => Some(command),
            Self::Sweep(sweep) => sweep.trial.as_mut(),
            Self::Parallel(parallel) => parallel.task.as_mut(),
            Self::Automl(automl) => automl.task.as_mut(),
            Self::Pipeline(_) => None,
        }
    }
}

impl JobSpec {
    pub fn run_type(&self) -> RunType {
        match self.r#type {
            None | Some(Type::Command(_)) => RunType::Command,
            Some(Type::Sweep(_)) => RunType::Sweep,
            Some(Type::Pipeline(_)) => RunType::Pipeline,
            Some(Type::Parallel(_)) => RunType::Parallel,
            Some(Type::Automl(_)) => RunType::Automl,
        }
    }

    /// What keeps its run going, if that is a service.
    pub fn keeper(&self) -> Option<&crate::Keeper> {
        self.command()?.keeper.as_ref()
    }

    /// The type that lists show.
    pub fn listed_type(&self) -> RunType {
        match self.command() {
            Some(CommandJob {
                keeper: Some(_), ..
            }) => RunType::Service,
            Some(CommandJob {
                only_observes: true,
                ..
            }) => RunType::Check,
            Some(CommandJob { spark: Some(_), .. }) => RunType::Spark,
            Some(CommandJob {
                publishes: true, ..
            }) => RunType::Build,
            _ => self.run_type(),
        }
    }

    /// Whether it only makes its environment an image for pods.
    pub fn publishes(&self) -> bool {
        self.command().is_some_and(|command| command.publishes)
    }

    pub fn command(&self) -> Option<&CommandJob> {
        match &self.r#type {
            Some(Type::Command(command)) => Some(command),
            _ => None,
        }
    }

    pub fn command_mut(&mut self) -> Option<&mut CommandJob> {
        match &mut self.r#type {
            Some(Type::Command(command)) => Some(command),
            _ => None,
        }
    }

    /// The command itself, or the one that its children are made from. A pipeline has none.
    pub fn template(&self) -> Option<&CommandJob> {
        match self.r#type.as_ref()? {
            Type::Command(command) => Some(command),
            Type::Sweep(sweep) => sweep.trial.as_ref(),
            Type::Parallel(parallel) => parallel.task.as_ref(),
            Type::Automl(automl) => automl.task.as_ref(),
            Type::Pipeline(_) => None,
        }
    }

    pub fn template_mut(&mut self) -> Option<&mut CommandJob> {
        self.r#type.as_mut()?.template_mut()
    }

    pub fn objective(&self) -> Option<&Objective> {
        match self.r#type.as_ref()? {
            Type::Sweep(sweep) => sweep.objective.as_ref(),
            Type::Automl(automl) => automl.objective.as_ref(),
            _ => None,
        }
    }

    pub fn steps(&self) -> &[Step] {
        match &self.r#type {
            Some(Type::Pipeline(pipeline)) => &pipeline.steps,
            _ => &[],
        }
    }

    pub fn steps_mut(&mut self) -> &mut [Step] {
        match &mut self.r#type {
            Some(Type::Pipeline(pipeline)) => &mut pipeline.steps,
            _ => &mut [],
        }
    }

    pub fn inputs(&self) -> &BTreeMap<String, Input> {
        match &self.r#type {
            Some(Type::Pipeline(pipeline)) => &pipeline.inputs,
            _ => self
                .template()
                .map_or(&NO_INPUTS, |command| &command.inputs),
        }
    }

    pub fn outputs(&self) -> &BTreeMap<String, Output> {
        match &self.r#type {
            Some(Type::Pipeline(pipeline)) => &pipeline.outputs,
            _ => self
                .template()
                .map_or(&NO_OUTPUTS, |command| &command.outputs),
        }
    }

    pub fn data_inputs_mut(&mut self) -> impl Iterator<Item = &mut DataInput> {
        let inputs = self.r#type.as_mut().and_then(|job| match job {
            Type::Pipeline(pipeline) => Some(&mut pipeline.inputs),
            other => Some(&mut other.template_mut()?.inputs),
        });
        inputs
            .into_iter()
            .flat_map(BTreeMap::values_mut)
            .filter_map(Input::data_mut)
    }

    pub fn outputs_mut(&mut self) -> impl Iterator<Item = (&String, &mut Output)> {
        let outputs = self.r#type.as_mut().and_then(|job| match job {
            Type::Pipeline(pipeline) => Some(&mut pipeline.outputs),
            other => Some(&mut other.template_mut()?.outputs),
        });
        outputs.into_iter().flatten()
    }

    /// The job's parts, and those of its steps, at any depth.
    pub fn parts_mut(&mut self) -> Vec<JobPart<'_>> {
        let mut parts = Vec::new();
        let mut unvisited = vec![(String::new(), self)];
        while let Some((path, job)) = unvisited.pop() {
            match &mut job.r#type {
                Some(Type::Pipeline(pipeline)) => {
                    parts.push(JobPart::PipelineInputs(&mut pipeline.inputs));
                    for step in pipeline.steps.iter_mut().rev() {
                        if let Some(job) = &mut step.job {
                            unvisited.push((crate::blob::join(&path, &step.name), job));
                        }
                    }
                }
                Some(other) => {
                    if let Some(command) = other.template_mut() {
                        parts.push(JobPart::Command {
                            step: path,
                            compute: &job.compute,
                            command,
                        });
                    }
                }
                None => {}
            }
        }
        parts
    }

    /// The environment of every command in the job.
    pub fn environments_mut(&mut self) -> impl Iterator<Item = &mut EnvironmentSpec> {
        self.parts_mut().into_iter().filter_map(|part| match part {
            JobPart::Command { command, .. } => command.environment.as_mut()?.spec.as_mut(),
            JobPart::PipelineInputs(_) => None,
        })
    }

    /// `None` for `environment: host`, and for a registered environment that is not resolved yet.
    pub fn environment(&self) -> Option<&EnvironmentSpec> {
        self.command()?.environment.as_ref()?.spec.as_ref()
    }
}

impl Step {
    /// The steps whose outputs it reads. A step may come twice.
    pub fn needs(&self) -> impl Iterator<Item = &str> {
        let inputs = self.job.iter().flat_map(|job| job.inputs().values());
        inputs
            .filter_map(|input| Some(input.data()?.binding.as_ref()?.step.as_str()))
            .filter(|step| !step.is_empty())
    }
}

impl Input {
    pub fn literal(text: impl Into<String>) -> Self {
        Self {
            value: Some(input::Value::Literal(text.into())),
        }
    }

    pub fn data(&self) -> Option<&DataInput> {
        match &self.value {
            Some(input::Value::Data(data)) => Some(data),
            _ => None,
        }
    }

    pub fn data_mut(&mut self) -> Option<&mut DataInput> {
        match &mut self.value {
            Some(input::Value::Data(data)) => Some(data),
            _ => None,
        }
    }
}

impl From<DataInput> for Input {
    fn from(data: DataInput) -> Self {
        Self {
            value: Some(input::Value::Data(data)),
        }
    }
}

impl Output {
    /// Whether the files that are already at the output's destination stay there.
    pub fn merges(&self) -> bool {
        match self.if_exists() {
            IfExists::Merge => true,
            IfExists::Replace => false,
            IfExists::Unspecified => {
                self.is_mounted
                    && self
                        .external
                        .as_ref()
                        .is_some_and(|external| external.url.is_empty())
            }
        }
    }
}
