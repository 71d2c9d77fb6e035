//! Pipelines, with every component written out.

use std::collections::BTreeMap;

use runyard_proto::{
    CommandJob, DataType, IfExists, JobSpec, Output, PipelineJob, Step, job_spec::Type,
};

use super::{
    automl,
    binding::Scope,
    declared::{self, Ports, entries},
    flag, parallel, sweep,
};
use crate::{
    check,
    diagnostic::{Result, suggest},
    fields::Fields,
    job,
    reader::Reader,
    reference::{self, Reference},
    slips, spark,
    template::replace_expressions,
    uri::DEFAULT_DATASTORE,
    yaml::{Entry, Node},
};

const MAX_STEPS: usize = 1000;
const MAX_DEPTH: usize = 10;
/// Of a component's keys, those that say nothing about its step.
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
    reader: &'a mut Reader,
    steps: usize,
}

/// `compute` is the job's own, and becomes its default one.
pub(super) fn read_job(
    reader: &mut Reader,
    root: &Node,
    compute: &mut String,
) -> Result<PipelineJob> {
    let mut lowering = Lowering { reader, steps: 0 };
    let component = lowering.component(root.get("component"))?;
    let ports = declared::read_ports(lowering.reader, root, component.as_ref(), &[])?;
    let scope = Scope {
        inputs: ports
            .0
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
        *compute = job::read_compute(lowering.reader, default)?;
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
        let Some(node) = node.filter(|node| !node.is_mapping()) else {
            return Ok(node.cloned());
        };
        Ok(Some(
            match reference::read(
                self.reader,
                node,
                "write it out, or name a file that holds it",
            )? {
                Reference::Asset(asset) => self.reader.registered.read(asset, node)?,
                Reference::Local(_) => self.reader.referenced_file(node)?,
                Reference::Remote | Reference::Uri(_) => {
                    return Err(node.error("this component cannot be read"));
                }
            },
        ))
    }

    fn pipeline(
        &mut self,
        node: &Node,
        (inputs, mut outputs): Ports,
        defaults: &Defaults,
    ) -> Result<PipelineJob> {
        let jobs = Fields::checked(node, "a pipeline").require("jobs", "{train: …}")?;
        let names = entries(node, "inputs")?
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
        for entry in jobs.entries()?.iter().filter(|entry| {
            jobs.get(&entry.key)
                .is_some_and(|last| std::ptr::eq(last, &entry.node))
        }) {
            self.steps += 1;
            if self.steps > MAX_STEPS || defaults.depth > MAX_DEPTH {
                let error = entry.place.error(format!(
                    "a pipeline has at most {MAX_STEPS} steps, nested at most {MAX_DEPTH} deep"
                ));
                return Err(error.with_hint("split it, or use a parallel step"));
            }
            slips::check_expressions(self.reader, &entry.node, true);
            let is_automl = entry
                .node
                .get("type")
                .is_some_and(|name| name.choice(&["automl"]).is_ok());
            let bound = scope.bind_step(&if is_automl {
                automl::with_inputs(&entry.node)
            } else {
                entry.node.clone()
            })?;
            steps.push(self.step(&entry.key, &bound, &mut outputs, defaults)?);
        }
        let (force_rerun, stop_on_step_failure) =
            (defaults.force_rerun, defaults.stop_on_step_failure);
        let pipeline = PipelineJob {
            inputs,
            outputs,
            steps,
            force_rerun,
            stop_on_step_failure,
        };
        check::graph(&pipeline).map_err(|fault| {
            let step = jobs.get(&fault.step).unwrap_or(jobs);
            let port = step
                .get("inputs")
                .or(Some(step))
                .and_then(|inputs| inputs.get(&fault.input));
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
        let whole = component.as_ref().map_or(step.clone(), |component| {
            component.without(COMPONENT_ONLY).overlaid(step)
        });
        match &component {
            Some(component) => slips::check_misplaced_inputs(self.reader, step, component),
            None => slips::check_added_ports(self.reader, step, "input", Entry::is_from_flag),
        }
        let type_name = whole
            .get("type")
            .map_or(Ok("command"), Node::text)?
            .trim()
            .to_lowercase();
        let mut job = JobSpec {
            name: String::new(),
            ..job::describe(
                self.reader,
                &Fields::checked(&step.without(&["name"]), "a step"),
            )?
        };
        if step.get("compute").is_none() {
            job.compute.clone_from(&defaults.compute);
        }
        let searched: Vec<_> = entries(step, "search_space")?
            .iter()
            .map(|entry| entry.key.as_str())
            .collect();
        let (inputs, mut outputs) =
            declared::read_ports(self.reader, step, component.as_ref(), &searched)?;
        for (name, output) in &mut outputs {
            let at = step
                .get("outputs")
                .and_then(|outputs| outputs.get(name))
                .unwrap_or(step);
            place(
                output,
                at,
                pipeline_outputs,
                defaults,
                type_name == "pipeline",
            )?;
        }
        let (reader, is_serverless) = (&mut *self.reader, job.compute.is_empty());
        job.r#type = Some(match type_name.as_str() {
            "command" => {
                let fields = Fields::checked(&whole, "a command step");
                let command = CommandJob {
                    inputs,
                    outputs,
                    ..job::read_program(reader, &fields, is_serverless)?
                };
                job::check_command(reader, &fields, &command).map(|()| Type::Command(command))?
            }
            "sweep" => {
                let trial = searching(&whole, &searched)?;
                let fields = Fields::checked(&trial, "a trial");
                let command = CommandJob {
                    inputs,
                    outputs,
                    ..job::read_program(reader, &fields, is_serverless)?
                };
                Type::Sweep(sweep::read(reader, step, &fields, command)?)
            }
            "parallel" => Type::Parallel(parallel::read(
                reader,
                &whole,
                (inputs, outputs),
                is_serverless,
            )?),
            "spark" => {
                // As in Azure, a size makes it serverless, whatever its pipeline's default.
                if step.get("compute").is_none()
                    && whole
                        .get("resources")
                        .is_some_and(|it| it.get("instance_type").is_some())
                {
                    job.compute.clear();
                }
                Type::Command(spark::read(
                    reader,
                    &whole,
                    component.as_ref(),
                    (inputs, outputs),
                    job.compute.is_empty(),
                )?)
            }
            "automl" => {
                let mut automl = automl::read(reader, step, is_serverless)?;
                for (name, model) in automl.task.iter_mut().flat_map(|task| &mut task.outputs) {
                    *model = outputs.remove(name).map_or(model.clone(), |placed| Output {
                        r#type: model.r#type,
                        ..placed
                    });
                }
                Type::Automl(automl)
            }
            "pipeline" => {
                let defaults = Defaults {
                    compute: job.compute.clone(),
                    depth: defaults.depth + 1,
                    ..defaults.clone()
                };
                Type::Pipeline(self.pipeline(
                    component.as_ref().unwrap_or(step),
                    (inputs, outputs),
                    &defaults,
                )?)
            }
            other => {
                return Err(step
                    .error(format!("a step of `type: {other}` is not supported yet"))
                    .with_hint("use a command step"));
            }
        });
        // What a nested pipeline's output is shows only now.
        for output in job.outputs().values() {
            pipeline_outputs
                .get_mut(&output.pipeline_output)
                .into_iter()
                .for_each(|bound| bound.r#type = output.r#type);
        }
        Ok(Step {
            name: name.into(),
            job: Some(job),
            nondeterministic: flag(component.as_ref(), "is_deterministic")? == Some(false),
        })
    }
}

/// A step writes straight to where its pipeline's output is to go.
fn place(
    output: &mut Output,
    at: &Node,
    pipeline_outputs: &BTreeMap<String, Output>,
    defaults: &Defaults,
    is_pipeline: bool,
) -> Result<()> {
    if !output.pipeline_output.is_empty() {
        let name = &output.pipeline_output;
        let unknown = || {
            at.error(format!("the pipeline has no output `{name}`"))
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
fn searching(trial: &Node, searched: &[&str]) -> Result<Node> {
    let command = Fields::checked(trial, "a trial").require("command", "python train.py")?;
    let renamed = replace_expressions(command.text()?, |expression| {
        let name = expression
            .strip_prefix("inputs.")
            .filter(|name| searched.contains(name));
        Ok(name.map(|name| format!("${{{{search_space.{name}}}}}")))
    })?;
    Ok(trial
        .without(&["limits"])
        .with("command", Node::text_at(&command.place, &renamed)))
}
