//! Files that would run with another value than their author meant.

use runyard_spec::macros;

use crate::{job, load, load_with};

const COMPONENT: &str = "command: echo ${{inputs.rate}}\nenvironment: host\ninputs: {rate: {type: number, default: 0.1}}";

/// Why the file is refused, or empty if it may be submitted.
fn refusal(yaml: &str, assignments: &[&str]) -> String {
    let job = b"command: echo ${{inputs.rate}}\nenvironment: host\ninputs: {rate: 1}";
    let files: [(_, &[u8]); 3] = [
        ("main.yml", yaml.as_bytes()),
        ("c.yml", COMPONENT.as_bytes()),
        ("job.yml", job),
    ];
    match load_with(&files, assignments) {
        Ok(document) => document
            .unsupported
            .first()
            .map(|refusal| refusal.summary())
            .unwrap_or_default(),
        Err(error) => error.summary(),
    }
}

fn command(command: &str, rest: &str) -> String {
    format!("command: {command}\nenvironment: host\ninputs: {{rate: 1}}\n{rest}")
}

fn step(keys: &str) -> String {
    format!("type: pipeline\ninputs: {{top: 1}}\njobs:\n  s: {{component: ./c.yml, {keys}}}")
}

#[test]
fn a_slip_is_refused_with_what_was_meant() {
    let schedule = "name: s\ntrigger: {type: cron, expression: '0 0 * * *'}\ncreate_job: {type: command, job: job.yml";
    let cases: [(String, &[&str], &str); 16] = [
        (
            command("echo ${{outputs.model}}", "outputs: {model: }"),
            &["outputs.modl.name=m"],
            "did you mean `model`?",
        ),
        (
            command("echo $[[${{inputs.rat}}]]", ""),
            &[],
            "did you mean `rate`?",
        ),
        (
            command("echo ${{inputs.rate}}", ""),
            &["inputs.rtae=2"],
            "did you mean `rate`?",
        ),
        (
            step("inputs: {rate: '${{parent.inputs.top}}'}"),
            &["inputs.tpo=2"],
            "no input `tpo`",
        ),
        (
            step("inputs: {rate: 1}"),
            &["jobs.s.speed=2"],
            "`speed` is not a key",
        ),
        (
            format!("{schedule}, inputs: {{rtae: 2}}}}"),
            &[],
            "did you mean `rate`?",
        ),
        (step("input: {rate: 0.5}"), &[], "did you mean `inputs`?"),
        (
            step("inputs: {}, input: {rate: 0.5}"),
            &[],
            "did you mean `inputs`?",
        ),
        (
            step("inputs: {rate: '1${{creation_context.day}}'}"),
            &[],
            "fill in `${{creation_context.day}}`",
        ),
        (step("rate: 0.5"), &[], "is not under `inputs`"),
        (
            step("env_variables: {A: 1}"),
            &[],
            "`env_variables` is not a key",
        ),
        (
            command("echo ${inputs.rate}", ""),
            &[],
            "write `${{inputs.rate}}`",
        ),
        (
            command("echo {{ inputs.rate }}", ""),
            &[],
            "write `${{inputs.rate}}`",
        ),
        (
            command(
                "env",
                "environment_variables: {A: 1}\nenvironment_variables: {B: 2}",
            ),
            &[],
            "also on line 4",
        ),
        (
            "command: env\nenvironment: host\ninputs: {day: '${{today}}'}".into(),
            &[],
            "fill in `${{today}}`",
        ),
        (
            "command: env\nenvironment: {conda_file: {dependencies: [python], pip: [a]}}".into(),
            &[],
            "write `- pip:`",
        ),
    ];
    for (yaml, assignments, expected) in cases {
        let summary = refusal(&yaml, assignments);
        assert!(summary.contains(expected), "{yaml}\n{summary}");
    }
}

#[test]
fn what_changes_no_result_is_no_slip() {
    let cases: [(String, &[&str]); 8] = [
        (command("echo ${{ inputs.rate }}", ""), &["inputs.rate=2"]),
        (command("echo ${{inputs.extra}}", ""), &["inputs.extra=2"]),
        (command("python -c \"print(f'{inputs.shape}')\"", ""), &[]),
        (
            command(
                "env",
                "resources: {cpu: 1, memory: 1GB}\nresources: {memory: '1GB', cpu: 1}",
            ),
            &[],
        ),
        (command("env", "description: one\ndescription: two"), &[]),
        (
            step("inputs: {rate: '${{parent.inputs.top}}'}, condition: x"),
            &["inputs.top=2"],
        ),
        (
            "command: env\nenvironment: host\ninputs: {template: {value: '${{today}}'}}".into(),
            &[],
        ),
        (step("desciption: x"), &[]),
    ];
    for (yaml, assignments) in cases {
        assert_eq!(refusal(&yaml, assignments), "", "{yaml}");
    }
}

#[test]
fn macros_are_filled_wherever_a_pipelines_input_has_taken_them() {
    let mut pipeline = job(load(
        "type: pipeline
inputs: {day: '${{ creation_context.trigger_time }}', run: 'of ${{name}}'}
outputs: {all: {path: 'azureml://datastores/d/paths/${{creation_context.trigger_time}}/${{name}}'}}
jobs:
  s:
    command: echo ${{parent.inputs.run}}
    environment: host
    environment_variables: {DAY: '${{parent.inputs.day}}'}
    inputs: {sales: {path: 'azureml://datastores/d/paths/${{parent.inputs.day}}'}}
    outputs: {all: '${{parent.outputs.all}}'}",
    ));
    let values = macros::Values {
        name: "r",
        trigger_time: "T",
    };
    assert!(macros::fill(&mut pipeline, &values));
    let step = pipeline.steps()[0].job.as_ref().unwrap().command().unwrap();
    assert_eq!(step.environment_variables["DAY"], "T");
    assert_eq!(
        step.inputs["parent_inputs_run"],
        runyard_proto::Input::literal("of r")
    );
    let sales = step.inputs["sales"].data().unwrap().content.clone();
    assert_eq!(
        sales,
        Some(runyard_proto::Content::at_uri(
            "azureml://datastores/d/paths/T"
        ))
    );
    assert_eq!(
        step.outputs["all"].path,
        "azureml://datastores/d/paths/T/${{name}}"
    );
    let later = macros::Values {
        name: "other",
        trigger_time: "later",
    };
    assert!(!macros::fill(&mut pipeline, &later));
}
