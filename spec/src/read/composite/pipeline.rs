//! Pipelines, with every component written out.

use std::collections::BTreeMap;

use runyard_proto::{
    AutoMlJob, CommandJob, DataType, IfExists, Output, PipelineJob, Step, job_spec::Type,
};

use super::{automl, binding::Scope, declared, flag, parallel, sweep};
use crate::{
    check,
    diagnostic::{Result, suggest},
    grammar::{
        Context,
        reference::{self, Reference},
    },
    read::{
        fields::Fields,
        inputs_outputs::Ports,
        job,
        slips::{self, Direction},
        spark,
    },
    template::replace_expressions,
    uri::DEFAULT_DATASTORE,
    yaml::{Entry, Node},
};

const MAX_STEPS: usize = 1000;
const MAX_DEPTH: usize = 10;
/// The keys of a component that its step does not inherit.
const COMPONENT_ONLY: &[&str] = &[
    "name",
    "inputs",
    "outputs",
    "tags",
    "properties",
    "description",
    "display_name",
];

/// What steps take from the pipelines around them.
#[derive(Clone)]
struct Defaults {
    compute: String,
    datastore: String,
    force_rerun: bool,
    stop_on_step_failure: bool,
    depth: usize,
}

struct Lowering<'a> {
    context: &'a mut Context,
    steps: usize,
}

/// A step, with the component that it names.
struct StepSource<'a> {
    step: &'a Node,
    component: Option<&'a Node>,
    /// The step laid over its component.
    whole: &'a Node,
    /// The parameters of a sweep step's search space.
    searched: &'a [&'a str],
}

/// `compute` is the job's own. The pipeline's `default_compute` replaces it.
pub(super) fn read_job(
    context: &mut Context,
    root: &Node,
    compute: &mut String,
) -> Result<PipelineJob> {
    let mut lowering = Lowering { context, steps: 0 };
    let component = lowering.component(root.get("component"))?;
    let ports = declared::read_ports(lowering.context, root, component.as_ref(), &[])?;
    let scope = Scope {
        inputs: ports
            .inputs
            .iter()
            .map(|(name, input)| (name.clone(), Some(input.clone())))
            .collect(),
        steps: root,
    };
    let settings = root
        .get("settings")
        .unwrap_or(&root.only(&[]))
        .map_values(|_, node| scope.fill(node))?;
    if let Some(default) = settings.get("default_compute") {
        *compute = job::read_compute(lowering.context, default)?;
    }
    let datastore = settings
        .get("default_datastore")
        .map_or(Ok(DEFAULT_DATASTORE), Node::text)?;
    let defaults = Defaults {
        compute: compute.clone(),
        datastore: datastore
            .trim()
            .rsplit([':', '/'])
            .next()
            .unwrap_or_default()
            .into(),
        force_rerun: flag(Some(&settings), "force_rerun")?.unwrap_or(false),
        stop_on_step_failure: flag(Some(&settings), "continue_on_step_failure")? == Some(false),
        depth: 0,
    };
    lowering.pipeline(component.as_ref().unwrap_or(root), ports, &defaults)
}

impl Lowering<'_> {
    fn component(&mut self, node: Option<&Node>) -> Result<Option<Node>> {
        let Some(node) = node else {
            return Ok(None);
        };
        if node.is_mapping() {
            return Ok(Some(node.clone()));
        }
        let hint = "write it out, or name a file that holds it";
        match reference::read(self.context, node, hint)? {
            Reference::Asset(asset) => self.context.registered.read(asset, node).map(Some),
            Reference::Local(_) => self.context.referenced_file(node).map(Some),
            Reference::Remote | Reference::Uri(_) => {
                Err(node.error("this component cannot be read"))
            }
        }
    }

    fn pipeline(&mut self, node: &Node, ports: Ports, defaults: &Defaults) -> Result<PipelineJob> {
        let Ports {
            inputs,
            mut outputs,
        } = ports;
        let jobs = Fields::checked(node, "a pipeline").require("jobs", "{train: …}")?;
        let names = node
            .entries_of("inputs")?
            .iter()
            .map(|entry| &entry.key)
            .chain(inputs.keys());
        let scope = Scope {
            inputs: names
                .map(|name| (name.clone(), inputs.get(name).cloned()))
                .collect(),
            steps: jobs,
        };

        let mut steps = Vec::new();
        for entry in jobs
            .entries()?
            .iter()
            .filter(|entry| jobs.is_effective(entry))
        {
            self.steps += 1;
            if self.steps > MAX_STEPS || defaults.depth > MAX_DEPTH {
                let error = entry.span.error(format!(
                    "a pipeline has at most {MAX_STEPS} steps, nested at most {MAX_DEPTH} deep"
                ));
                return Err(error.with_hint("split it, or use a parallel step"));
            }
            slips::check_expressions(self.context, &entry.node, true);
            let is_automl = entry
                .node
                .get("type")
                .is_some_and(|name| name.choice(&["automl"]).is_ok());
            let bound = if is_automl {
                scope.bind_step(&automl::with_inputs(&entry.node))?
            } else {
                scope.bind_step(&entry.node)?
            };
            steps.push(self.step(&entry.key, &bound, &mut outputs, defaults)?);
        }

        let pipeline = PipelineJob {
            inputs,
            outputs,
            steps,
            force_rerun: defaults.force_rerun,
            stop_on_step_failure: defaults.stop_on_step_failure,
        };
        check::graph(&pipeline).map_err(|fault| {
            let step = jobs.get(&fault.step).unwrap_or(jobs);
            let port = step.get("inputs").unwrap_or(step).get(&fault.input);
            port.unwrap_or(step)
                .error(fault.message)
                .with_hint(fault.hint)
        })?;
        Ok(pipeline)
    }

    fn step(
        &mut self,
        name: &str,
        step: &Node,
        pipeline_outputs: &mut BTreeMap<String, Output>,
        defaults: &Defaults,
    ) -> Result<Step> {
        let component = self.component(step.get("component").or(step.get("trial")))?;
        let whole = match &component {
            Some(component) => {
                slips::check_misplaced_inputs(self.context, step, component);
                component.without(COMPONENT_ONLY).overlaid(step)
            }
            None => {
                slips::check_added_ports(self.context, step, Direction::Input, Entry::is_from_flag);
                step.clone()
            }
        };
        let type_name = whole
            .get("type")
            .map_or(Ok("command"), Node::text)?
            .trim()
            .to_lowercase();

        let unnamed = step.without(&["name"]);
        let mut job = job::describe(self.context, &Fields::checked(&unnamed, "a step"))?;
        // As in Azure, a size makes a Spark step serverless, whatever its pipeline's default.
        let is_sized_spark =
            type_name == "spark" && whole.get_nested("resources", "instance_type").is_some();
        if step.get("compute").is_none() && !is_sized_spark {
            job.compute.clone_from(&defaults.compute);
        }

        let searched: Vec<_> = step
            .entries_of("search_space")?
            .iter()
            .map(|entry| entry.key.as_str())
            .collect();
        let mut ports = declared::read_ports(self.context, step, component.as_ref(), &searched)?;
        let is_pipeline = type_name == "pipeline";
        for (name, output) in &mut ports.outputs {
            let blamed = step.get_nested("outputs", name).unwrap_or(step);
            place_output(output, blamed, pipeline_outputs, defaults, is_pipeline)?;
        }

        let source = StepSource {
            step,
            component: component.as_ref(),
            whole: &whole,
            searched: &searched,
        };
        job.r#type = Some(self.typed_job(&type_name, &source, ports, &job.compute, defaults)?);
        // The types of a nested pipeline's outputs are known only now.
        for output in job.outputs().values() {
            if let Some(bound) = pipeline_outputs.get_mut(&output.pipeline_output) {
                bound.r#type = output.r#type;
            }
        }
        Ok(Step {
            name: name.into(),
            job: Some(job),
            nondeterministic: flag(component.as_ref(), "is_deterministic")? == Some(false),
        })
    }

    /// Reads the part of a step that depends on its type.
    fn typed_job(
        &mut self,
        type_name: &str,
        source: &StepSource,
        ports: Ports,
        compute: &str,
        defaults: &Defaults,
    ) -> Result<Type> {
        let &StepSource {
            step,
            component,
            whole,
            searched,
        } = source;
        let context = &mut *self.context;
        let is_serverless = compute.is_empty();
        Ok(match type_name {
            "command" => {
                let fields = Fields::checked(whole, "a command step");
                let command = read_command(context, &fields, ports, is_serverless)?;
                job::check_command(context, &fields, &command)?;
                Type::Command(command)
            }
            "sweep" => {
                let trial = trial_of(whole, searched)?;
                let fields = Fields::checked(&trial, "a trial");
                let command = read_command(context, &fields, ports, is_serverless)?;
                Type::Sweep(sweep::read(context, step, &fields, command)?)
            }
            "parallel" => Type::Parallel(parallel::read(context, whole, ports, is_serverless)?),
            "spark" => Type::Command(spark::read(
                context,
                whole,
                component,
                ports,
                is_serverless,
            )?),
            "automl" => Type::Automl(read_automl(context, step, ports, is_serverless)?),
            "pipeline" => {
                let defaults = Defaults {
                    compute: compute.into(),
                    depth: defaults.depth + 1,
                    ..defaults.clone()
                };
                Type::Pipeline(self.pipeline(component.unwrap_or(step), ports, &defaults)?)
            }
            other => {
                return Err(step
                    .error(format!("a step of `type: {other}` is not supported yet"))
                    .with_hint("use a command step"));
            }
        })
    }
}

fn read_command(
    context: &mut Context,
    fields: &Fields,
    ports: Ports,
    is_serverless: bool,
) -> Result<CommandJob> {
    Ok(CommandJob {
        inputs: ports.inputs,
        outputs: ports.outputs,
        ..job::read_program(context, fields, is_serverless)?
    })
}

/// The model goes where `ports` has placed it.
fn read_automl(
    context: &mut Context,
    step: &Node,
    mut ports: Ports,
    is_serverless: bool,
) -> Result<AutoMlJob> {
    let mut automl = automl::read(context, step, is_serverless)?;
    for (name, model) in automl.task.iter_mut().flat_map(|task| &mut task.outputs) {
        if let Some(placed) = ports.outputs.remove(name) {
            *model = Output {
                r#type: model.r#type,
                ..placed
            };
        }
    }
    Ok(automl)
}

/// A step writes straight to where its pipeline's output is to go.
fn place_output(
    output: &mut Output,
    blamed: &Node,
    pipeline_outputs: &BTreeMap<String, Output>,
    defaults: &Defaults,
    is_pipeline: bool,
) -> Result<()> {
    if !output.pipeline_output.is_empty() {
        let name = &output.pipeline_output;
        let unknown = || {
            blamed
                .error(format!("the pipeline has no output `{name}`"))
                .with_hint(suggest(name, pipeline_outputs.keys().map(String::as_str)))
        };
        let bound = pipeline_outputs.get(name).ok_or_else(unknown)?;
        output.path.clone_from(&bound.path);
        output.direct |= bound.direct;
        output.is_mounted |= bound.is_mounted;
        if output.if_exists() == IfExists::Unspecified {
            output.if_exists = bound.if_exists;
        }
        if output.r#type() == DataType::Unspecified {
            output.r#type = bound.r#type;
        }
    }
    if output.path.is_empty() && defaults.datastore != DEFAULT_DATASTORE && !is_pipeline {
        output.path =
            "azureml://datastores/${{default_datastore}}/paths/azureml/${{name}}/${{output_name}}"
                .into();
    }
    output.path = replace_expressions(&output.path, |name| {
        Ok((name == "default_datastore").then(|| defaults.datastore.clone()))
    })?;
    Ok(())
}

/// A sweep step's search space fills inputs of its component.
fn trial_of(trial: &Node, searched: &[&str]) -> Result<Node> {
    let command = Fields::checked(trial, "a trial").require("command", "python train.py")?;
    let renamed = replace_expressions(command.text()?, |expression| {
        let name = expression
            .strip_prefix("inputs.")
            .filter(|name| searched.contains(name));
        Ok(name.map(|name| format!("${{{{search_space.{name}}}}}")))
    })?;
    Ok(trial
        .without(&["limits"])
        .with("command", Node::text_at(&command.span, &renamed)))
}
