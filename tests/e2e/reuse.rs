//! Steps that are not run again, and why the others are.

use std::collections::BTreeMap;

use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use runyard_needs::needs;
use serde_json::{Value, json};

use crate::support::{
    TestHome, assert_contains,
    components::{self, IMAGE},
    stdout, variable,
};

const CHAIN: &str = r#"type: pipeline
experiment_name: chain
jobs:
  count:
    environment: host
    code: src
    command: sh count.sh '${{inputs.text}}' > '${{outputs.count}}'; echo counted
    inputs: {text: {type: uri_file, path: text.txt}}
    outputs: {count: {type: uri_file}}
  report:
    environment: host
    command: cat '${{inputs.count}}'; exit ${{inputs.code}}
    inputs: {count: '${{parent.jobs.count.outputs.count}}', code: 0}"#;

/// Runs the chain from a folder of its own, and returns what each step says.
#[track_caller]
fn run_from_clone(
    home: &TestHome,
    name: &str,
    text: &str,
    status: &str,
    options: &str,
) -> [String; 2] {
    for (path, content) in [
        ("job.yml", CHAIN),
        ("src/count.sh", "wc -w < \"$1\""),
        ("text.txt", text),
    ] {
        home.write(&format!("{name}/{path}"), content);
    }
    home.ok(&format!("job create -n {name} -f {name}/job.yml {options}"));
    home.expect(name, status);
    ["count", "report"].map(|step| {
        home.show(&format!("{name}_{step}"))["reuse_reason"]
            .as_str()
            .unwrap()
            .into()
    })
}

#[test]
fn a_fresh_clone_is_reused_and_a_changed_byte_or_a_deleted_output_is_run_again() {
    let home = TestHome::new();
    let run = |name, text| run_from_clone(&home, name, text, "Completed", "");
    assert_eq!(
        run("first", "a b c"),
        ["Not reused: no step like it has run before."; 2]
    );

    let [count, report] = run("clone", "a b c");
    assert!(count.starts_with("Reused first_count"), "{count}");
    assert!(report.starts_with("Reused first_report"), "{report}");
    assert_eq!(
        home.json("job list -p clone --query [].[reused,length(attempts[?node])]"),
        json!([[true, 0], [true, 0]])
    );
    assert_eq!(home.logs("clone_count"), "counted\n");
    assert_eq!(home.logs("clone_report"), "3\n");

    // The count is the same, so the step that reads it need not run.
    let [count, report] = run("byte", "a b d");
    assert_eq!(
        count,
        "Not reused: the input text changed since clone_count."
    );
    assert_contains(report, &["Reused first_report"]);

    home.ok("job delete -n first");
    let [count, _] = run("deleted", "a b c");
    assert_eq!(
        count,
        "Not reused: first_count was the same, but it has been deleted with its outputs."
    );
    assert_eq!(home.output_file("clone_count", "count/count"), "3\n");
    assert_eq!(home.logs("clone_count"), "counted\n");
}

#[test]
fn a_failed_pipeline_goes_on_from_the_step_that_failed() {
    let home = TestHome::new();
    let failing = "--set jobs.report.inputs.code=1";
    run_from_clone(&home, "first", "a", "Failed", failing);
    let [count, report] = run_from_clone(&home, "same", "a", "Failed", failing);
    assert_contains(
        count + &report,
        &[
            "Reused first_count",
            "first_report was the same, but ended Failed",
        ],
    );

    let [count, report] = run_from_clone(&home, "mended", "a", "Completed", "");
    assert_contains(
        count + &report,
        &[
            "Reused first_count",
            "the input code changed since same_report",
        ],
    );
}

#[test]
fn a_step_that_may_have_seen_something_else_is_not_reused() {
    let home = TestHome::new();
    home.write("shared/table.csv", "1,2\n");
    home.write(
        "store.yml",
        format!(
            "name: shared\ntype: folder\npath: {}",
            home.path("shared").display()
        ),
    );
    home.ok("datastore create -f store.yml");
    home.ok("data create -n table -t uri_file -p azureml://datastores/shared/paths/table.csv");
    home.write(
        "dice.yml",
        "name: dice\nenvironment: host\ncommand: date\nis_deterministic: false",
    );

    let pipeline = r#"type: pipeline
jobs:
  registry:
    environment: host
    command: >-
      curl -sSf "$MLFLOW_TRACKING_URI/api/2.0/mlflow/registered-models/search" -H "authorization: Bearer $MLFLOW_TRACKING_TOKEN"
  remote: {environment: host, command: echo, inputs: {x: {type: uri_file, path: 'azureml://datastores/shared/paths/table.csv'}}}
  dice: {component: ./dice.yml}
  versioned: {environment: host, command: echo, inputs: {x: {type: uri_file, path: 'azureml:table@latest'}}}"#;

    for name in ["p", "q"] {
        home.create(name, pipeline);
        home.expect(name, "Completed");
    }
    assert_eq!(
        home.of_children("q", "reused"),
        json!([false, true, false, true])
    );
    let reasons = ["it used the model registry", "`is_deterministic: false`"];
    assert_contains(home.of_children("q", "detail").to_string(), &reasons);
}

/// What a step prints, in this order.
const MATTERS: [&str; 11] = [
    "command",
    "literal",
    "variable",
    "code",
    "code_mode",
    "data",
    "empty_folder",
    "secret",
    "compute_variable",
    "share",
    "image",
];
const CANNOT_MATTER: [&str; 13] = [
    "nothing",
    "clone",
    "display_name",
    "description",
    "tag",
    "experiment",
    "retries",
    "timeout",
    "ignored_file",
    "other_secret",
    "other_share_file",
    "compute_size_limit",
    "other_image",
];

/// A step and its surroundings, with how often each thing has been changed.
struct World {
    home: TestHome,
    counts: BTreeMap<&'static str, u32>,
    image: String,
}

impl World {
    fn change(&mut self, what: &'static str) {
        let count = self.counts.entry(what).or_default();
        *count += 1;
        let count = *count;

        let home = &self.home;
        let value = format!("secret number {count}");
        match what {
            "secret" => home.piped("secret set -n KEY", &value),
            "other_secret" => home.piped("secret set -n OTHER", &value),
            "compute_variable" => {
                home.ok(&format!(
                    "compute update -n c --set environment_variables.SITE={count}"
                ));
            }
            "compute_size_limit" => {
                home.ok(&format!("compute update -n c --max-instances {count}"));
            }
            "share" => home.write("share/in/table", format!("{count}\n")),
            "other_share_file" => home.write("share/other", format!("{count}\n")),
            "image" | "other_image" => {
                let container = components::docker(&["create", IMAGE, "true"]);
                let name = format!("{}:{what}", self.image);
                let _ = home.docker(&["rmi", &name]).output();
                components::docker(&[
                    "commit",
                    "--change",
                    &format!("ENV LAYER={count}"),
                    container.trim(),
                    &name,
                ]);
                components::docker(&["rm", container.trim()]);
            }
            _ => {}
        }
    }

    /// Writes the step's code and data.
    fn write_files(&self, folder: &str) {
        let count = |what: &str| self.counts[what];
        let write =
            |path: &str, content: String| self.home.write(&format!("{folder}/{path}"), content);
        write("src/code", format!("{}\n", count("code")));
        write("src/.amlignore", "*.log".into());
        write("src/debug.log", count("ignored_file").to_string());
        write("data/table", format!("{}\n", count("data")));

        // Each change makes one more tool executable, or adds one more empty folder.
        for number in 1..=9 {
            write(&format!("src/tools/{number}"), String::new());
        }
        let executables = (1..=count("code_mode")).map(|number| format!("src/tools/{number}"));
        let folders = (1..=count("empty_folder")).map(|number| format!("data/empty/{number}"));
        let run = |program| {
            let mut command = std::process::Command::new(program);
            command.current_dir(self.home.path(folder));
            command
        };
        stdout(run("chmod").arg("+x").args(executables));
        stdout(run("mkdir").arg("-p").args(folders));
    }

    fn pipeline(&self) -> Value {
        let count = |what: &str| self.counts[what];
        let lines = [
            &format!("echo {}", count("command")),
            "echo ${{inputs.literal}}",
            "echo $VARIABLE",
            "cat code",
            "find tools -type f -perm -100 | wc -l",
            "cat ${{inputs.data}}/table",
            "ls ${{inputs.data}}/empty | wc -l",
            "echo ${KEY##* }",
            "echo $SITE",
            "cat \"${{inputs.share}}/table\"",
            "echo $LAYER",
        ];
        let step = json!({
            "command": format!("{{ {}; }} >${{{{outputs.seen}}}}", lines.join("; ")),
            "code": "src",
            "compute": "c",
            "environment": {"image": format!("{}:image", self.image)},
            "environment_variables": {"VARIABLE": count("variable"), "KEY": "${{secrets.KEY}}"},
            "inputs": {
                "literal": count("literal"),
                "data": {"path": "data"},
                "share": {"path": "azureml://datastores/share/paths/in"},
            },
            "outputs": {"seen": {"type": "uri_file"}},
            "display_name": format!("step {}", count("display_name")),
            "description": format!("try {}", count("description")),
            "tags": {"try": count("tag").to_string()},
            "retries": count("retries"),
            "limits": {"timeout": 1000 * count("timeout")},
        });
        json!({"type": "pipeline", "experiment_name": format!("e{}", count("experiment")), "jobs": {"s": step}})
    }

    /// Returns whether the step was reused, having checked its result.
    fn run(&self, name: &str) -> bool {
        let home = &self.home;
        let count = |what: &str| self.counts[what];
        let folder = format!("clone-{}", count("clone"));
        self.write_files(&folder);
        home.write(&format!("{folder}/job.yml"), self.pipeline().to_string());

        home.ok(&format!("job create -n {name} -f {folder}/job.yml"));
        home.expect(name, "Completed");
        let expected: String = MATTERS
            .iter()
            .map(|what| format!("{}\n", count(what)))
            .collect();
        assert_eq!(
            home.output_file(&format!("{name}_s"), "seen/seen"),
            expected,
            "{name}"
        );
        home.show(&format!("{name}_s"))["reused"] == true
    }
}

/// `RUNYARD_SEED` chooses the order of the changes.
#[needs(docker)]
#[test]
fn a_step_is_reused_exactly_when_what_has_changed_cannot_change_its_result() {
    let home = TestHome::new();
    home.write("share/other", "");
    home.write(
        "share.yml",
        format!(
            "name: share\ntype: folder\npath: {}",
            home.path("share").display()
        ),
    );
    home.ok("datastore create -f share.yml");
    home.ok("compute create -n c");
    let image = format!("localhost/runyard-test/moving-{:x}", rand::random::<u32>());
    let mut world = World {
        home,
        counts: BTreeMap::new(),
        image,
    };
    let mut changes = [&MATTERS[..], &CANNOT_MATTER].concat();
    for what in &changes {
        world.change(what);
    }
    assert!(!world.run("first"));

    changes.shuffle(&mut StdRng::seed_from_u64(variable("RUNYARD_SEED", 0)));
    for what in changes {
        world.change(what);
        let is_reused = world.run(what);
        assert_eq!(
            is_reused,
            CANNOT_MATTER.contains(&what),
            "{}",
            world.home.show(&format!("{what}_s"))["reuse_reason"]
        );
    }
    world.home.assert_nothing_is_left();
    components::docker(&[
        "rmi",
        &format!("{}:image", world.image),
        &format!("{}:other_image", world.image),
    ]);
}
