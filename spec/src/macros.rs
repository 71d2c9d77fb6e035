//! Azure's two macros, which get their values when a job is submitted or its schedule fires.

use runyard_proto::{Input, JobPart, JobSpec, content::Location, input, job_spec::Type};

use crate::template::replace_expressions;

const NAME: &str = "name";
const TRIGGER_TIME: &str = "creation_context.trigger_time";
pub(crate) const KNOWN: [&str; 2] = [NAME, TRIGGER_TIME];

pub struct Values<'a> {
    /// The name of the top-level run.
    pub name: &'a str,
    pub trigger_time: &'a str,
}

/// Fills the macros in throughout the job, and returns whether there were any.
pub fn fill(job: &mut JobSpec, values: &Values) -> bool {
    let mut filler = Filler {
        values,
        has_filled: false,
    };
    filler.fill_job(job);
    for part in job.parts_mut() {
        let inputs = match part {
            JobPart::PipelineInputs(inputs) => inputs,
            JobPart::Command { command, .. } => {
                filler.fill(&mut command.command, &KNOWN);
                for value in command.environment_variables.values_mut() {
                    filler.fill(value, &KNOWN);
                }
                if let Some(spark) = &mut command.spark {
                    for value in spark.conf.values_mut() {
                        filler.fill(value, &KNOWN);
                    }
                }
                &mut command.inputs
            }
        };
        for text in inputs.values_mut().filter_map(text_of) {
            filler.fill(text, &KNOWN);
        }
    }
    filler.has_filled
}

/// For checking an output's path before there is a time.
pub(crate) fn with_any_time(path: &str) -> String {
    let values = Values {
        name: "",
        trigger_time: "time",
    };
    let mut filler = Filler {
        values: &values,
        has_filled: false,
    };
    let mut path = path.to_owned();
    filler.fill(&mut path, &[TRIGGER_TIME]);
    path
}

fn text_of(input: &mut Input) -> Option<&mut String> {
    match input.value.as_mut()? {
        input::Value::Literal(text) => Some(text),
        input::Value::Data(data) => match data.content.as_mut()?.location.as_mut()? {
            Location::Uri(uri) => Some(uri),
            _ => None,
        },
    }
}

struct Filler<'a> {
    values: &'a Values<'a>,
    has_filled: bool,
}

impl Filler<'_> {
    fn fill(&mut self, text: &mut String, macros: &[&str]) {
        let Ok(filled) = replace_expressions::<std::convert::Infallible>(text, |expression| {
            let value = if expression == NAME {
                self.values.name
            } else {
                self.values.trigger_time
            };
            Ok(macros.contains(&expression).then(|| value.into()))
        });
        self.has_filled |= filled != *text;
        *text = filled;
    }

    /// Fills in everything but the job's command and inputs.
    fn fill_job(&mut self, job: &mut JobSpec) {
        if let Some(Type::Parallel(parallel)) = &mut job.r#type {
            self.fill(&mut parallel.program_arguments, &KNOWN);
            self.fill(&mut parallel.append_row_to, &KNOWN);
        }
        // In an output's path, `${{name}}` is left for the step or trial that writes there.
        for (_, output) in job.outputs_mut() {
            self.fill(&mut output.path, &[TRIGGER_TIME]);
        }
        for step in job
            .steps_mut()
            .iter_mut()
            .filter_map(|step| step.job.as_mut())
        {
            self.fill_job(step);
        }
    }
}
