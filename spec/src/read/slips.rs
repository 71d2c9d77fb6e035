//! Mistakes that Azure's loader lets through, and that would run with another value than their author meant.
//! These are the slips in inputs, outputs and expressions. `grammar::slips` finds those in keys.

use runyard_proto::CommandJob;
use runyard_text as text;

use crate::{
    command,
    diagnostic::{DiagnosticKind, suggest},
    grammar::{Context, keys::pipeline::is_step_key},
    macros,
    template::{expressions, whole_expression},
    yaml::{Entry, Node},
};

const BINDINGS: [&str; 4] = ["parent.", "inputs.", "outputs.", "jobs."];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Input,
    Output,
}

/// Refuses an input or an output that was laid over the job's own, if nothing in the job uses it.
pub(crate) fn check_added_ports(
    context: &mut Context,
    job: &Node,
    direction: Direction,
    is_added: impl Fn(&Entry) -> bool,
) {
    // A component says which it has, and AutoML has its own.
    let is_declared_elsewhere = job.get("component").is_some()
        || (direction == Direction::Output && job.get("training_data").is_some());
    if is_declared_elsewhere {
        return;
    }
    let kind = match direction {
        Direction::Input => "input",
        Direction::Output => "output",
    };
    let ports = job.entries_of(&format!("{kind}s")).unwrap_or_default();
    let (added, own): (Vec<_>, Vec<_>) = ports.iter().partition(|port| is_added(port));
    for Entry { key, span, .. } in added {
        let refers_to_port =
            |inside: &str| inside.trim_start_matches("parent.") == format!("{kind}s.{key}");
        if !job.has_text(&|text| expressions(text).any(refers_to_port)) {
            let error = span
                .error(format!(
                    "the job has no {kind} `{key}`, and does not use one"
                ))
                .with_kind(DiagnosticKind::UnknownPort);
            let hint = suggest(key, own.iter().map(|port| port.key.as_str()));
            context.refuse_at_submit(error.with_hint(hint));
        }
    }
}

/// Refuses a component's input that stands beside the step's `inputs`, so that its default would count.
pub(crate) fn check_misplaced_inputs(context: &mut Context, step: &Node, component: &Node) {
    let declared = component.entries_of("inputs").unwrap_or_default();
    let is_given = |name: &str| step.get_nested("inputs", name).is_some();
    for Entry { key, span, .. } in step.entries().unwrap_or_default() {
        if declared.iter().any(|input| input.key == *key) && !is_given(key) && !is_step_key(key) {
            let error = span.error(format!(
                "`{key}` is an input of the component, but is not under `inputs`"
            ));
            context.refuse_at_submit(error.with_hint("indent it"));
        }
    }
}

/// Refuses an expression that nothing would fill in, in the inputs of a job, a step or a component as they are written.
pub(crate) fn check_expressions(context: &mut Context, owner: &Node, is_step: bool) {
    for Entry { node, .. } in owner.entries_of("inputs").unwrap_or_default() {
        let written = node.get("path").or(node.get("default")).unwrap_or(node);
        // Older files leave `parent.` out of a whole binding.
        let starts = if whole_expression(written).is_some() {
            &BINDINGS[..]
        } else {
            &BINDINGS[..1]
        };
        let is_binding =
            |inside: &str| is_step && starts.iter().any(|start| inside.starts_with(start));
        let mut all = expressions(written.text().unwrap_or_default());
        if let Some(unknown) =
            all.find(|inside| !macros::KNOWN.contains(inside) && !is_binding(inside))
        {
            let error = written.error(format!(
                "nothing would fill in `${{{{{}}}}}` here",
                text::shorten(unknown, 100)
            ));
            context.refuse_at_submit(error.with_hint(
                "an input can hold `${{name}}` and `${{creation_context.trigger_time}}`; \
                 to pass other such text as it is, write `{value: TEXT}`",
            ));
        }
    }
}

/// Refuses `{{inputs.rate}}` and the like, which the script would get as text.
pub(crate) fn check_broken_expressions(context: &mut Context, script: &Node, job: &CommandJob) {
    let squeezed = job.command.replace("${{", "\0").replace(' ', "");
    let mut names = command::declared_names(job);
    if let Some(name) = names.find(|name| squeezed.contains(&format!("{{{name}}}"))) {
        let error = script.error(format!(
            "the command has `{name}` in braces, but not as an expression"
        ));
        context.refuse_at_submit(error.with_hint(format!("write `${{{{{name}}}}}`")));
    }
}

/// Refuses `$[[--rate ${{inputs.rtae}}]]`, which would be left out although `rate` is given.
pub(crate) fn check_optional_parts(context: &mut Context, script: &Node, job: &CommandJob) {
    let used: Vec<_> = expressions(&job.command)
        .filter_map(|inside| inside.strip_prefix("inputs."))
        .collect();
    let unused = || {
        job.inputs
            .keys()
            .filter(|name| !used.contains(&name.as_str()))
    };
    for name in used.iter().filter(|name| !job.inputs.contains_key(**name)) {
        if let Some(meant) = unused().find(|given| strsim::damerau_levenshtein(given, name) == 1) {
            let error = script
                .error(format!(
                    "the job has no input `{name}`, and the command does not use `{meant}`"
                ))
                .with_kind(DiagnosticKind::UnknownPort);
            context.refuse_at_submit(error.with_hint(format!("did you mean `{meant}`?")));
        }
    }
}
