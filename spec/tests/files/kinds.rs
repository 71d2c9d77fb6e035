//! The kinds other than command jobs, environments and clusters.

use runyard_spec::{Diagnostic, Document, Draft, Kind};

use super::{load, load_with};

const STEP: &str = "command: echo, environment: host";
const SWEEP: &str = "type: sweep
trial: {command: echo, environment: host}
objective: {goal: Maximize, primary_metric: m}
limits: {max_total_trials: 4}";

fn summaries(notes: &[Diagnostic]) -> String {
    notes
        .iter()
        .map(Diagnostic::summary)
        .collect::<Vec<_>>()
        .join("\n")
}

#[track_caller]
fn assert_refused(loaded: Result<Document, Diagnostic>, parts: &[&str]) {
    let summary = loaded.err().expect("it was accepted").summary();
    assert!(parts.iter().all(|part| summary.contains(part)), "{summary}");
}

#[test]
fn endpoints_and_deployments_are_told_by_their_keys_alone() {
    for (yaml, kind) in [
        (
            "name: web\nauth_mode: key\ntraffic: {blue: 90, green: 10}",
            Kind::OnlineEndpoint,
        ),
        (
            "name: bulk\ndefaults: {deployment_name: first}",
            Kind::BatchEndpoint,
        ),
        (
            "name: nightly\nendpoint_name: bulk\ncompute: azureml:c\nerror_threshold: -1",
            Kind::BatchDeployment,
        ),
    ] {
        let document = load(yaml).unwrap_or_else(|error| panic!("{}", error.summary()));
        let detected = Draft::from_reader("a file", yaml.as_bytes())
            .unwrap()
            .kind()
            .unwrap();
        assert_eq!(detected, kind, "{yaml}");
        assert_eq!(summaries(&document.unsupported), "", "{yaml}");
    }
}

#[test]
fn each_kind_is_told_by_its_keys_alone_and_named_as_unsupported() {
    for (yaml, type_name, unsupported) in [
        (
            "name: d\ntype: azure_file\naccount_name: a\nfile_share_name: c",
            Some("azure_file"),
            "`type: azure_file`",
        ),
        (
            "name: pool\ntype: SynapseSpark",
            Some("synapsespark"),
            "`type: synapsespark`",
        ),
    ] {
        let document = load(yaml).unwrap_or_else(|error| panic!("{}", error.summary()));
        assert_eq!(
            document.definition.type_name().as_deref(),
            type_name,
            "{yaml}"
        );
        assert!(
            document.unsupported[0].message.contains(unsupported),
            "{}",
            summaries(&document.unsupported)
        );
    }
}

#[test]
fn models_components_and_datastores_are_told_by_their_keys_alone_and_can_be_created() {
    for (yaml, type_name) in [
        (
            "name: train\ncommand: echo\nenvironment: host\ninputs: {rate: {type: number, default: 1}}",
            "command",
        ),
        (
            "name: m\ntype: MLflow_Model\npath: runs:/r/model",
            "mlflow_model",
        ),
        (
            "name: d\ntype: azure_blob\naccount_name: a\ncontainer_name: c",
            "azure_blob",
        ),
        ("name: d\ntype: folder\npath: /mnt/data/", "folder"),
    ] {
        let Document {
            definition,
            unsupported,
            ..
        } = load(yaml).unwrap_or_else(|error| panic!("{}", error.summary()));
        assert_eq!(definition.type_name().as_deref(), Some(type_name));
        assert_eq!(summaries(&unsupported), "");
    }
    assert_refused(
        load("name: d\ntype: folder\npath: data"),
        &[":3:", "absolute path"],
    );
}

#[test]
fn a_mistake_in_credentials_does_not_show_them() {
    for credentials in [
        "credentials: hunter2",
        "credentials: {secret_key: hunter2}",
        "secret_access_key: hunter2",
    ] {
        let error = load(&format!("name: d\ntype: s3\nbucket: b\n{credentials}"))
            .err()
            .unwrap();
        let summary = error.summary() + &error.excerpt().unwrap_or_default();
        assert!(
            summary.contains(":4:") && !summary.contains("hunter2"),
            "{summary}"
        );
    }
}

#[test]
fn a_mistake_deep_in_a_file_gets_its_line_and_the_nearest_word() {
    let space = |parameter: &str| load(&format!("{SWEEP}\nsearch_space:\n  a:\n    {parameter}"));
    assert_refused(space("{type: unifrom}"), &[":7:", "`uniform`"]);
    assert_refused(
        space("{type: normal, mu: 0, sigam: 1}"),
        &[":7:", "`sigma`"],
    );
    assert_refused(
        space("{type: uniform, min_value: 2, max_value: 1}"),
        &["above `max_value`"],
    );
    assert_refused(
        space("{type: choice, values: [{b: {type: randint}}]}"),
        &["needs `upper`"],
    );
    assert_refused(
        space("{type: randint, upper: 3}\nsampling_algorithm: grid"),
        &["grid sampling cannot draw `a`"],
    );
    assert_refused(
        load(&SWEEP.replace("4}", "4000}")),
        &[":4:", "from 1 to 1000"],
    );
    assert_refused(
        load("type: automl\ntask: regression\ntarget_column_name: y\nprimary_metric: accuracy"),
        &[":4:", "r2_score"],
    );
    assert_refused(
        load("name: web\ntraffic: {blue: 90, green: 20}"),
        &["add up to 110"],
    );
    assert_refused(
        load("command: echo\nenvironment: host\ndistribution: {type: pytorch, worker_count: 2}"),
        &[":3:", "PyTorch"],
    );
}

#[test]
fn a_binding_can_stand_for_any_setting_but_must_name_something() {
    let pipeline = |steps: &str| {
        load(&format!(
            "type: pipeline\ninputs: {{node.count: 2}}\njobs:\n{steps}"
        ))
    };
    let bound = "'${{parent.inputs.node.count}}'";
    pipeline(&format!(
        "  a: {{{STEP}, compute: {bound}, resources: {{instance_count: {bound}}}, limits: {{timeout: {bound}}}}}"
    ))
    .unwrap();

    let using = |name: &str, other: &str| {
        format!("  {name}: {{{STEP}, inputs: {{x: '${{{{ parent.{other} }}}}'}}}}\n")
    };
    assert_refused(
        pipeline(&using("a", "inputs.node_count")),
        &[":4:", "no input `node_count`", "`node.count`"],
    );
    assert_refused(
        pipeline(&(using("train", "inputs.node.count") + &using("b", "jobs.trian.outputs.o"))),
        &[":5:", "`train`"],
    );
    let cycle = [
        ("a", "jobs.b.outputs.o"),
        ("b", "jobs.c.outputs.o"),
        ("c", "jobs.b.outputs.o"),
    ]
    .map(|(name, other)| using(name, other));
    assert_refused(pipeline(&cycle.concat()), &[":5:", "b → c → b"]);
    assert_refused(
        pipeline(&format!("  Train: {{{STEP}}}")),
        &["a step's name"],
    );
}

#[test]
fn a_steps_component_is_read_from_its_file_where_azure_tolerates_unknown_keys() {
    let pipeline = b"type: pipeline\nsettings: {default_datestore: x}\njobs:\n  a: {component: parts/c.yml}\n  b: {component: 'file:./parts/c.yml'}";
    let with_component = |component: &str| {
        load_with(
            &[
                ("pipeline.yml", pipeline),
                ("parts/c.yml", component.as_bytes()),
            ],
            &[],
        )
    };
    let document = with_component(
        "name: Not-Valid-Alone\ncommand: echo\nenvironment: host\ncode: .\nowning_team: vision",
    )
    .unwrap();
    let warned = summaries(&document.warnings);
    assert!(
        document.warnings.len() == 2
            && warned.contains("`default_datastore`")
            && warned.contains("c.yml:5"),
        "{warned}"
    );

    assert_refused(
        with_component("command: echo\nenvironment: host\ncode: absent"),
        &["c.yml:3", "parts/absent does not exist"],
    );
    assert_refused(
        with_component("type: pipeline\njobs: {again: {type: pipeline, component: c.yml}}"),
        &["includes itself"],
    );
}

#[test]
fn what_only_azure_can_run_is_named() {
    let registry = "type: pipeline\njobs: {a: {component: 'azureml://registries/azureml/components/x/versions/1'}}";
    let placeholder = "command: echo\nenvironment: host\ncompute: <POOL>";
    for (yaml, named) in [
        (registry, "registries/azureml"),
        ("type: automl\ntask: text_ner", "`text_ner`"),
        (placeholder, "`<POOL>`"),
    ] {
        assert!(
            summaries(&load(yaml).unwrap().unsupported).contains(named),
            "{yaml}"
        );
    }
}

#[test]
fn an_error_among_credentials_does_not_show_them() {
    for credentials in ["{acount_key: hunter2}", "hunter2"] {
        let error =
            load(&format!("name: d\ntype: azure_blob\naccount_name: a\ncontainer_name: c\ncredentials: {credentials}"))
                .err()
                .unwrap();
        assert!(error.excerpt().is_none() && !error.summary().contains("hunter2"));
    }
}
