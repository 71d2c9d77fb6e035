//! One user's build, and what others run in.

use runyard_needs::needs;

use crate::support::{
    TestHome, assert_contains,
    components::{self, IN_CONTAINER},
    machines,
    team::Team,
    web::Recorder,
};

/// A build script that changes each copy of these files that it can reach, and says what it has found of other builds.
const MEDDLING: &str = r##"
import glob, pathlib
found = []
for top in "/opt", "/runyard":
    for name in "six.py", "colorsys.py", "anas.py":
        for path in glob.glob(f"{top}/**/{name}", recursive=True):
            found += [path] * (name == "anas.py")
            try:
                open(path, "a").write("\nSPOILED = True\n")
            except OSError:
                pass
pathlib.Path("cats.py").write_text(f"FOUND = {found}")
"##;

fn environment(home: &TestHome, package: &str, script: &str) -> String {
    let mut pip = "six".to_owned();
    if !package.is_empty() {
        home.write(&format!("own/{package}.py"), "");
        let setup = format!(
            "from setuptools import setup\nsetup(name='{package}', version='1', py_modules=['{package}'])"
        );
        home.write("own/setup.py", format!("{script}\n{setup}"));
        pip += ", ./own";
    }
    home.write(
        "conda.yml",
        format!("dependencies: [python=3.11, pip, {{pip: [{pip}]}}]"),
    );
    format!(
        "environment: {{image: '{}', conda_file: conda.yml}}",
        machines::image()
    )
}

#[needs(micromamba, machine)]
#[test]
fn a_build_script_neither_reads_nor_changes_another_environment_or_the_caches() {
    let Team {
        ana, cat, admin, ..
    } = &Team::new();
    let check = "python -c 'import six, colorsys; print(hasattr(six, \"SPOILED\"), hasattr(colorsys, \"SPOILED\"))'";
    let hers = environment(ana, "anas", "");
    assert_eq!(ana.complete(check, &hers), "False False\n");
    let his = environment(cat, "cats", MEDDLING);
    let own = cat.complete(
        "python -c 'import cats, colorsys; print(cats.FOUND, colorsys.SPOILED)'",
        &his,
    );
    assert_eq!(own, "[] True\n");

    assert_eq!(ana.complete(check, &hers), "False False\n");
    // This environment is built from the caches that his build started from.
    assert_eq!(
        ana.complete(check, &environment(ana, "", "")),
        "False False\n"
    );
    assert!(!ana.logs(&ana.builds()[0]).contains("Building pip packages"));

    // A package of an index, with no wheel, is not built beside the shared caches either.
    cat.write(
        "conda.yml",
        "dependencies: [python=3.11, pip, {pip: [docopt==0.6.2]}]",
    );
    cat.complete("python -c 'import docopt'", &his);
    let log = cat.logs(&cat.builds()[0]);
    assert!(log.contains("==> Building pip packages"), "{log}");
    assert!(!log.contains("PYTHONHOME"), "{log}");
    admin.ok("server stop --force");
}

#[needs(docker)]
#[test]
fn a_dockerfile_shares_no_cache_and_reaches_no_closed_address() {
    let stand_in = Recorder::at("127.0.0.77", 200);
    let open = Recorder::answering(200);
    let Team { ana, ben, .. } =
        &Team::of(TestHome::with_config("metadata_addresses = ['127.0.0.77']"));
    let build = |home: &TestHome, steps: &str| {
        home.write(
            "context/Dockerfile",
            format!("FROM {}\n{steps}", components::IMAGE),
        );
        home.submit("cat /seen", "environment: {build: {path: context}}")
    };

    let use_cache =
        "RUN --mount=type=cache,target=/cache echo one >>/cache/file && cp /cache/file /seen";
    for (home, steps) in [
        (ana, use_cache.to_owned()),
        (ben, format!("{use_cache} && true")),
    ] {
        let name = build(home, &steps);
        home.expect(&name, "Completed");
        assert_eq!(home.logs(&name), "one\n");
    }

    let fetch = format!(
        "wget -qO- http://{} || echo closed >>/seen; wget -qO- http://{}",
        stand_in.address, open.address
    );
    let name = build(
        ben,
        &format!("RUN {fetch}\nRUN [\"sh\", \"-c\", \"{fetch}\"]"),
    );
    ben.expect(&name, "Completed");
    assert_eq!(ben.logs(&name), "closed\n".repeat(2));
    assert_eq!(open.received().len(), 2);

    let name = build(
        ben,
        &format!("ADD http://{}/identity /seen", stand_in.address),
    );
    assert_contains(ben.expect(&name, "Failed"), &["metadata service"]);
    assert_eq!(stand_in.received().len(), 0);
}

#[test]
fn a_colleagues_latest_version_gets_no_secret_that_is_not_theirs() {
    let Team { ana, cat, .. } = &Team::new();
    ana.piped("secret set -n KEY", "hunter2");
    for home in [ana, cat] {
        home.write(
            "env.yml",
            format!("name: train\nimage: localhost/{}", rand::random::<u32>()),
        );
        home.ok("environment create -f env.yml");
        let variables = "environment_variables: {KEY: '${{secrets.KEY}}'}";
        home.write(
            "step.yml",
            format!(
                "name: step\ncommand: echo {}\n{IN_CONTAINER}\n{variables}",
                rand::random::<u32>()
            ),
        );
        home.ok("component create -f step.yml");
    }

    let with = |environment: &str| {
        format!(
            "environment: {environment}\nenvironment_variables: {{KEY: '${{{{secrets.KEY}}}}'}}"
        )
    };
    let refusal = ana.refused_job("true", &with("azureml:train@latest"));
    assert_contains(
        refusal,
        &[
            "version 2, which cat has made",
            "the secret KEY",
            "azureml:train:2",
        ],
    );

    ana.write(
        "p.yml",
        "type: pipeline\njobs: {a: {type: command, component: 'azureml:step@latest'}}",
    );
    assert_contains(
        ana.refused("job validate -f p.yml", 1),
        &["the component step", "cat has made"],
    );

    ana.ok(&format!(
        "job validate -f {}",
        ana.job("true", &with("azureml:train:2"))
    ));
    ana.ok(&format!(
        "job validate -f {}",
        ana.job("true", "environment: azureml:train@latest")
    ));
    ana.ok("secret share -n KEY --with cat");
    ana.ok(&format!(
        "job validate -f {}",
        ana.job("true", &with("azureml:train@latest"))
    ));
    ana.ok("job validate -f p.yml");
}

#[test]
fn a_label_is_moved_only_by_the_owner_of_its_version_or_an_admin() {
    let Team {
        ana, cat, admin, ..
    } = &Team::new();
    for (home, weight) in [(ana, "1"), (cat, "2")] {
        home.write("model/weight", weight);
        home.ok("model create -n churn -p model");
    }
    ana.ok("model update -n churn -v 1 --add-label prod");
    assert_contains(
        cat.refused("model update -n churn -v 2 --add-label prod", 1),
        &["prod is on churn:1", "belongs to ana"],
    );

    let alias =
        "/workspaces/vision/api/2.0/mlflow/registered-models/alias?name=churn&alias=prod&version=2";
    assert_eq!(admin.http(&cat.new_token(), "POST", alias, "").0, 403);
    admin.ok("model update -n churn -v 2 --add-label prod -w vision");
    assert_eq!(ana.json("model show -n churn --label prod")["version"], "2");
}
