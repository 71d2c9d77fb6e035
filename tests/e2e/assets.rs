//! Workspaces, assets, and the ways in which a job names what another has made.

use runyard_needs::needs;
use serde_json::json;

use crate::support::{GATE, Yard, assert_contains, bed::ON_HOST, services::Postgres};

fn reading(path: &str) -> String {
    format!("{ON_HOST}\ninputs: {{data: {{path: '{path}'}}}}")
}

#[test]
fn workspaces_keep_equal_names_apart() {
    let yard = Yard::new();
    assert_contains(
        yard.refused("model list -w dev", 1),
        &["runyard workspace create --name dev"],
    );
    let job = yard.job("cat ${{inputs.data}}/*", &reading("azureml:m@latest"));
    for workspace in ["dev", "prod"] {
        yard.ok(&format!(
            "workspace create -n {workspace} --location westus -g ignored"
        ));
        yard.write("weights", workspace);
        yard.ok(&format!("model create -n m -p weights -w {workspace}"));
    }
    for workspace in ["dev", "prod"] {
        assert_eq!(
            yard.ok(&format!(
                "job create -f {job} -n same --stream --workspace {workspace}"
            )),
            workspace
        );
    }
    assert_contains(
        yard.refused(&format!("job create -f {job}"), 1),
        &["there is no data m@latest"],
    );
    assert_contains(yard.refused("job show -n same", 1), &["there is no run"]);
    assert_contains(yard.refused("job list -w prdo", 1), &["did you mean prod"]);
    assert_contains(yard.refused("workspace delete -n dev -y", 1), &["has runs"]);
    yard.ok("workspace create -n empty");
    yard.ok("workspace delete -n empty -y");
    assert_eq!(
        yard.json("workspace list --query [].name"),
        json!(["default", "dev", "prod"])
    );
}

#[test]
fn a_label_names_one_version_and_latest_passes_over_what_is_archived() {
    let yard = Yard::new();
    for content in ["one", "two", "two"] {
        yard.write("weights", content);
        yard.ok("model create -n m -p weights --tags team.name=vision");
    }
    let read = |reference: &str| yard.complete("cat ${{inputs.data}}/*", &reading(reference));
    yard.ok("model update -n m -v 2 --add-label prod");
    yard.ok("model update -n m -v 1 --add-label prod --set description=old tags.a=b --remove tags.team.name");
    let listed = yard.json("model list -n m --query [].[version,labels,tags]");
    assert_eq!(
        listed,
        json!([["2", [], {"team.name": "vision"}], ["1", ["prod"], {"a": "b"}]])
    );
    assert_eq!(
        [
            read("azureml:m@prod"),
            read("azureml:m@latest"),
            read("models:/m/1")
        ],
        ["one", "two", "one"]
    );
    yard.ok("model archive -n m -v 2");
    assert_eq!(
        [read("azureml:m@latest"), read("azureml:m:2")],
        ["one", "two"]
    );
    yard.ok("model restore -n m");
    assert_eq!(yard.json("model show -n m --label latest")["version"], "2");
    assert_contains(
        yard.refused("model show -n m --label none", 1),
        &["there is no model m@none"],
    );
    assert_contains(
        yard.refused("model update -n m --set path=other", 2),
        &["need a new version"],
    );
}

fn outputs_are_found_by_every_kind_of_reference(yard: &Yard) {
    let outputs = "outputs:
  model: {type: custom_model, name: trained}
  table: {type: uri_file, name: table, path: 'azureml://datastores/${{default_datastore}}/paths/${{name}}/t.csv'}
  plain:";
    let write = "mkdir ${{outputs.model}}/deep; echo $0 | tee ${{outputs.model}}/deep/w ${{outputs.table}} ${{outputs.plain}}/p outputs/o";
    let job = |word: &str, then: &str| {
        yard.job(
            &format!("{}; {then}", write.replace("$0", word)),
            &format!("{ON_HOST}\n{outputs}"),
        )
    };
    yard.ok(&format!("job create -n first -f {}", job("one", GATE)));
    yard.wait_for_log("first", "one");
    let early = yard.job("true", &reading("azureml://jobs/first/outputs/plain"));
    assert_contains(
        yard.refused(&format!("job create -f {early}"), 1),
        &["first has not ended"],
    );
    yard.open_gates();
    assert_eq!(yard.wait("first")["outputs"]["model"]["asset"], "trained:1");
    for path in [
        "azureml:trained:1",
        "azureml:table:1",
        "azureml://jobs/first/outputs/model/paths/deep/",
        "azureml://jobs/first/outputs/artifacts/paths/outputs/o",
        "runs:/first/outputs",
        "azureml://datastores/workspaceblobstore/paths/first/t.csv",
        "azureml://subscriptions/s/resourcegroups/g/workspaces/default/datastores/workspaceblobstore/paths/azureml/first/plain/",
    ] {
        assert_eq!(
            yard.complete(
                "find ${{inputs.data}} -type f -exec cat {} +",
                &reading(path)
            ),
            "one\n",
            "{path}"
        );
    }

    yard.output(&format!(
        "job create --stream -n failed -f {}",
        job("bad", "false")
    ));
    yard.ok(&format!(
        "job create --stream -n second -f {}",
        job("two", "true")
    ));
    assert_eq!(
        yard.json("job show -n second --query outputs.*.asset"),
        json!(["trained:2", "table:2"])
    );
    for missing in [
        "azureml://datastores/workspaceblobstore/paths/failed",
        "runs:/first/out",
    ] {
        assert_contains(
            yard.refused(&format!("data create -n none -p {missing}"), 1),
            &["there are no files at"],
        );
    }

    let empty = yard.submit("echo >${{outputs.table}}", &format!("{ON_HOST}\n{outputs}"));
    assert_contains(
        yard.expect(&empty, "Failed"),
        &["the output model holds no file"],
    );
    let unwritten = yard.submit(
        "echo >${{outputs.model}}/w",
        &format!("{ON_HOST}\n{outputs}"),
    );
    assert_contains(
        yard.expect(&unwritten, "Failed"),
        &["table is a uri_file, but the command wrote no file"],
    );
    assert_eq!(yard.json("model show -n trained")["version"], "2");

    yard.ok("job delete -n first");
    yard.ok("server gc");
    yard.ok("model download -n trained -v 1 -p got");
    assert_eq!(yard.read("got/trained/deep/w"), "one\n");
}

#[test]
fn outputs_become_assets_and_paths_only_when_their_run_completes() {
    outputs_are_found_by_every_kind_of_reference(&Yard::new());
}

#[needs(postgres)]
#[test]
fn outputs_become_assets_and_paths_on_postgresql_too() {
    let postgres = Postgres::start();
    outputs_are_found_by_every_kind_of_reference(&Yard::with_config(&format!(
        "store = '{}'",
        postgres.url()
    )));
}

#[test]
fn what_is_uploaded_to_the_built_in_datastore_takes_the_place_of_what_was_there_only_if_asked() {
    let yard = Yard::new();
    for (path, content) in [
        ("v1/a", "file"),
        ("v1/é b", "kept"),
        ("v2/a/inner", "folder"),
    ] {
        yard.write(path, content);
    }
    let list = || {
        yard.complete(
            "cd ${{inputs.data}}; grep -r . | sort",
            &reading("azureml://datastores/workspaceblobstore/paths/in/"),
        )
    };
    yard.ok("datastore upload -p v1 -t in");
    yard.ok("datastore upload -p v1 -t in");
    assert_contains(
        yard.refused("datastore upload -p v2 -t /in/", 1),
        &["in/a", "--overwrite"],
    );
    yard.ok("datastore upload -p v2 -t /in/ --overwrite");
    assert_eq!(list(), "a/inner:folder\né b:kept\n");
    yard.ok("datastore upload -p v1/a -t in --overwrite");
    yard.ok("server gc");
    assert_eq!(list(), "a:file\né b:kept\n");
    assert_contains(
        yard.refused("datastore upload -p v1 -t ../out", 2),
        &["`..`"],
    );
}

#[test]
fn a_component_is_stored_with_the_files_that_it_names() {
    let yard = Yard::new();
    yard.write("parts/src/train.py", "one");
    yard.write("parts/conda.yml", "dependencies: [python=3.10]");
    let step = "name: train\ncommand: python train.py ${{inputs.rate}}\ninputs: {rate: {type: number, default: 0.10}}";
    yard.write(
        "parts/train.yml",
        format!("{step}\ncode: src\nenvironment: {{image: base, conda_file: conda.yml}}"),
    );
    yard.write(
        "whole.yml",
        "name: whole\ntype: pipeline\njobs:\n  code: {component: ./parts/train.yml, inputs: {rate: 1}}",
    );
    let create = || yard.json("component create -f whole.yml");
    let first = create();
    let inner = &first["jobs"]["code"]["component"];
    assert_eq!(
        (&first["type"], &inner["inputs"]["rate"]["default"]),
        (&json!("pipeline"), &json!("0.10"))
    );
    assert_eq!(
        inner["environment"]["conda_file"]["dependencies"],
        json!(["python=3.10"])
    );
    assert_eq!(create()["version"], "1");
    yard.write("parts/src/train.py", "two");
    assert_eq!(create()["version"], "2");
    assert_eq!(
        yard.json("component create -f parts/train.yml -v 0.1 --query id"),
        "azureml:train:0.1"
    );
}
