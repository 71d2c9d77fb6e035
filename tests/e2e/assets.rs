//! Workspaces, assets, and the ways in which a job names what another has made.

use runyard_needs::needs;
use serde_json::json;

use crate::support::{GATE, TestHome, assert_contains, components::ON_HOST, services::Postgres};

fn reading(path: &str) -> String {
    format!("{ON_HOST}\ninputs: {{data: {{path: '{path}'}}}}")
}

#[test]
fn workspaces_keep_equal_names_apart() {
    let home = TestHome::new();
    assert_contains(
        home.refused("model list -w dev", 1),
        &["runyard workspace create --name dev"],
    );

    let job = home.job("cat ${{inputs.data}}/*", &reading("azureml:m@latest"));
    for workspace in ["dev", "prod"] {
        home.ok(&format!(
            "workspace create -n {workspace} --location westus -g ignored"
        ));
        home.write("weights", workspace);
        home.ok(&format!("model create -n m -p weights -w {workspace}"));
    }

    for workspace in ["dev", "prod"] {
        assert_eq!(
            home.ok(&format!(
                "job create -f {job} -n same --stream --workspace {workspace}"
            )),
            workspace
        );
    }
    assert_contains(
        home.refused(&format!("job create -f {job}"), 1),
        &["there is no data m@latest"],
    );
    assert_contains(home.refused("job show -n same", 1), &["there is no run"]);
    assert_contains(home.refused("job list -w prdo", 1), &["did you mean prod"]);
    assert_contains(home.refused("workspace delete -n dev -y", 1), &["has runs"]);

    home.ok("workspace create -n empty");
    home.ok("workspace delete -n empty -y");
    assert_eq!(
        home.json("workspace list --query [].name"),
        json!(["default", "dev", "prod"])
    );
}

#[test]
fn a_label_names_one_version_and_latest_passes_over_what_is_archived() {
    let home = TestHome::new();
    for content in ["one", "two", "two"] {
        home.write("weights", content);
        home.ok("model create -n m -p weights --tags team.name=vision");
    }
    let read = |reference: &str| home.complete("cat ${{inputs.data}}/*", &reading(reference));
    home.ok("model update -n m -v 2 --add-label prod");
    home.ok("model update -n m -v 1 --add-label prod --set description=old tags.a=b --remove tags.team.name");
    let listed = home.json("model list -n m --query [].[version,labels,tags]");
    assert_eq!(
        listed,
        json!([["2", [], {"team.name": "vision"}], ["1", ["prod"], {"a": "b"}]])
    );
    assert_eq!(read("azureml:m@prod"), "one");
    assert_eq!(read("azureml:m@latest"), "two");
    assert_eq!(read("models:/m/1"), "one");

    home.ok("model archive -n m -v 2");
    assert_eq!(read("azureml:m@latest"), "one");
    assert_eq!(read("azureml:m:2"), "two");
    home.ok("model restore -n m");
    assert_eq!(home.json("model show -n m --label latest")["version"], "2");
    assert_contains(
        home.refused("model show -n m --label none", 1),
        &["there is no model m@none"],
    );
    assert_contains(
        home.refused("model update -n m --set path=other", 2),
        &["need a new version"],
    );
}

fn outputs_are_found_by_every_kind_of_reference(home: &TestHome) {
    let outputs = "outputs:
  model: {type: custom_model, name: trained}
  table: {type: uri_file, name: table, path: 'azureml://datastores/${{default_datastore}}/paths/${{name}}/t.csv'}
  plain:";
    let write = "mkdir ${{outputs.model}}/deep; echo $0 | tee ${{outputs.model}}/deep/w ${{outputs.table}} ${{outputs.plain}}/p outputs/o";
    let job = |word: &str, then: &str| {
        home.job(
            &format!("{}; {then}", write.replace("$0", word)),
            &format!("{ON_HOST}\n{outputs}"),
        )
    };

    home.ok(&format!("job create -n first -f {}", job("one", GATE)));
    home.wait_for_log("first", "one");
    let early = home.job("true", &reading("azureml://jobs/first/outputs/plain"));
    assert_contains(
        home.refused(&format!("job create -f {early}"), 1),
        &["first has not ended"],
    );

    home.open_gates();
    assert_eq!(home.wait("first")["outputs"]["model"]["asset"], "trained:1");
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
            home.complete(
                "find ${{inputs.data}} -type f -exec cat {} +",
                &reading(path)
            ),
            "one\n",
            "{path}"
        );
    }

    home.output(&format!(
        "job create --stream -n failed -f {}",
        job("bad", "false")
    ));
    home.ok(&format!(
        "job create --stream -n second -f {}",
        job("two", "true")
    ));
    assert_eq!(
        home.json("job show -n second --query outputs.*.asset"),
        json!(["trained:2", "table:2"])
    );
    for missing in [
        "azureml://datastores/workspaceblobstore/paths/failed",
        "runs:/first/out",
    ] {
        assert_contains(
            home.refused(&format!("data create -n none -p {missing}"), 1),
            &["there are no files at"],
        );
    }

    let empty = home.submit("echo >${{outputs.table}}", &format!("{ON_HOST}\n{outputs}"));
    assert_contains(
        home.expect(&empty, "Failed"),
        &["the output model holds no file"],
    );

    let unwritten = home.submit(
        "echo >${{outputs.model}}/w",
        &format!("{ON_HOST}\n{outputs}"),
    );
    assert_contains(
        home.expect(&unwritten, "Failed"),
        &["table is a uri_file, but the command wrote no file"],
    );
    assert_eq!(home.json("model show -n trained")["version"], "2");

    home.ok("job delete -n first");
    home.ok("server gc");
    home.ok("model download -n trained -v 1 -p got");
    assert_eq!(home.read("got/trained/deep/w"), "one\n");
}

#[test]
fn outputs_become_assets_and_paths_only_when_their_run_completes() {
    outputs_are_found_by_every_kind_of_reference(&TestHome::new());
}

#[needs(postgres)]
#[test]
fn outputs_become_assets_and_paths_on_postgresql_too() {
    let postgres = Postgres::start();
    outputs_are_found_by_every_kind_of_reference(&TestHome::on(&postgres));
}

#[test]
fn what_is_uploaded_to_the_built_in_datastore_takes_the_place_of_what_was_there_only_if_asked() {
    let home = TestHome::new();
    for (path, content) in [
        ("v1/a", "file"),
        ("v1/é b", "kept"),
        ("v2/a/inner", "folder"),
    ] {
        home.write(path, content);
    }

    let list = || {
        home.complete(
            "cd ${{inputs.data}}; grep -r . | sort",
            &reading("azureml://datastores/workspaceblobstore/paths/in/"),
        )
    };
    home.ok("datastore upload -p v1 -t in");
    home.ok("datastore upload -p v1 -t in");
    assert_contains(
        home.refused("datastore upload -p v2 -t /in/", 1),
        &["in/a", "--overwrite"],
    );

    home.ok("datastore upload -p v2 -t /in/ --overwrite");
    assert_eq!(list(), "a/inner:folder\né b:kept\n");
    home.ok("datastore upload -p v1/a -t in --overwrite");
    home.ok("server gc");
    assert_eq!(list(), "a:file\né b:kept\n");
    assert_contains(
        home.refused("datastore upload -p v1 -t ../out", 2),
        &["`..`"],
    );
}

#[test]
fn a_component_is_stored_with_the_files_that_it_names() {
    let home = TestHome::new();
    home.write("parts/src/train.py", "one");
    home.write("parts/conda.yml", "dependencies: [python=3.10]");
    let step = "name: train\ncommand: python train.py ${{inputs.rate}}\ninputs: {rate: {type: number, default: 0.10}}";
    home.write(
        "parts/train.yml",
        format!("{step}\ncode: src\nenvironment: {{image: base, conda_file: conda.yml}}"),
    );
    home.write(
        "whole.yml",
        "name: whole\ntype: pipeline\njobs:\n  code: {component: ./parts/train.yml, inputs: {rate: 1}}",
    );
    let create = || home.json("component create -f whole.yml");
    let first = create();
    let inner = &first["jobs"]["code"]["component"];
    assert_eq!(first["type"], "pipeline");
    assert_eq!(inner["inputs"]["rate"]["default"], "0.10");
    assert_eq!(
        inner["environment"]["conda_file"]["dependencies"],
        json!(["python=3.10"])
    );
    assert_eq!(create()["version"], "1");

    home.write("parts/src/train.py", "two");
    assert_eq!(create()["version"], "2");
    assert_eq!(
        home.json("component create -f parts/train.yml -v 0.1 --query id"),
        "azureml:train:0.1"
    );
}
