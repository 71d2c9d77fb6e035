//! Parallel steps.

use runyard_proto::{CommandJob, ParallelJob, text};

use super::{count, declared::Ports};
use crate::{
    check,
    diagnostic::{Result, suggest},
    environment,
    fields::Fields,
    job,
    reader::Reader,
    template::whole_expression,
    yaml::Node,
};

const DEFAULT_RETRIES: u32 = 2;

/// `node` is the step on top of its component.
pub(super) fn read(
    reader: &mut Reader,
    node: &Node,
    (inputs, outputs): Ports,
    is_serverless: bool,
) -> Result<ParallelJob> {
    let fields = Fields::checked(node, "a parallel step");
    let task = Fields::checked(
        fields.require("task", "{type: run_function, entry_script: score.py, …}")?,
        "a parallel `task`",
    );
    if let Some(model) = task.get("model") {
        reader.unsupported(
            &model.place,
            "a parallel task with `model`",
            "pass the model as an input, and load it in init()",
        );
    }
    let split = fields.require("input_data", "${{inputs.data}}")?;
    let input = whole_expression(split).and_then(|expression| expression.strip_prefix("inputs."));
    let Some(input) = input.filter(|name| {
        inputs
            .get(*name)
            .is_some_and(|input| input.data().is_some())
    }) else {
        let known: Vec<_> = inputs
            .iter()
            .filter(|(_, it)| it.data().is_some())
            .map(|(name, _)| format!("${{{{inputs.{name}}}}}"))
            .collect();
        return Err(split
            .error("`input_data` must name a data input of this step")
            .with_hint(suggest(split.text()?, known.iter().map(String::as_str))));
    };
    let size = |node: &Node| {
        text::parse_bytes(node.text()?)
            .ok_or_else(|| node.mismatch("a number of files, or a size such as `10kb`"))
    };
    let keys = |node: &Node| {
        node.items()?
            .iter()
            .map(|key| Ok(key.text()?.to_owned()))
            .collect()
    };
    let threshold = |key| {
        Ok(fields
            .read(key, Node::whole_number::<i64>)?
            .map(super::threshold))
    };
    let (retries, arguments) = (
        fields.get("retry_settings"),
        task.text("program_arguments")?,
    );
    let chosen = fields.get("environment").map_or_else(
        || task.require("environment", "{conda_file: conda.yml}"),
        Ok,
    )?;
    let one_node = node.without_within("resources", "instance_count");
    let parallel = ParallelJob {
        task: Some(CommandJob {
            environment: Some(environment::read_for_job(reader, chosen)?),
            code: task
                .read("code", |node| job::read_code(reader, node))?
                .flatten(),
            inputs,
            outputs,
            ..job::read_settings(reader, &Fields::checked(&one_node, ""), is_serverless)?
        }),
        entry_script: task
            .require("entry_script", "score.py")?
            .text()?
            .trim()
            .replace('\\', "/"),
        append_row_to: task.text("append_row_to")?.trim().into(),
        input: input.into(),
        mini_batch_size: fields.read("mini_batch_size", size)?.unwrap_or(0),
        partition_keys: fields.read("partition_keys", keys)?.unwrap_or_default(),
        instance_count: count(fields.get("resources"), "instance_count")?,
        processes: count(Some(node), "max_concurrency_per_instance")?,
        max_retries: retries
            .and_then(|it| it.get("max_retries"))
            .map_or(Ok(DEFAULT_RETRIES), Node::whole_number)?,
        timeout_seconds: count(retries, "timeout")?,
        error_threshold: runner_flag(&arguments, "--error_threshold")
            .map_or(threshold("error_threshold")?, |most| {
                Some(super::threshold(most as i64))
            }),
        mini_batch_error_threshold: threshold("mini_batch_error_threshold")?,
        allowed_failed_percent: runner_flag(&arguments, "--allowed_failed_percent"),
        logging_level: fields.text("logging_level")?.trim().to_lowercase(),
        program_arguments: arguments,
        returns_any_number: false,
    };
    check::parallel(&parallel)
        .map_err(|why| task.get("program_arguments").unwrap_or(split).error(why))?;
    Ok(parallel)
}

/// Azure's runner takes some settings from among the script's arguments.
fn runner_flag(arguments: &str, flag: &str) -> Option<f64> {
    arguments
        .split([' ', '\n', '='])
        .filter(|word| !word.is_empty())
        .skip_while(|word| *word != flag)
        .nth(1)?
        .parse()
        .ok()
}
