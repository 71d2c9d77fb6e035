//! What people bring from Azure ML: their command lines, their sizes, and their files as they saved them.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use runyard_needs::needs;
use serde_json::json;

use crate::support::{TestHome, assert_contains, components::ON_HOST, stdout, text};

#[test]
fn a_template_that_calls_az_runs_unchanged_on_the_stand_in() {
    let home = TestHome::new();
    home.ok("stand-in bin");
    let job = home.job(
        "echo ${{inputs.a}}${{inputs.b}} $AZUREML_ARM_WORKSPACE_NAME",
        &format!("{ON_HOST}\ninputs: {{a: 1, b: 2}}"),
    );
    let template = format!(
        "set -e; PATH=$PWD/bin
        az login --identity; az extension add -n ml -y; az account set -s sub
        az ml workspace create --name dev -g group --location westeurope --only-show-errors -o none
        az configure --scope local --defaults group=group workspace=other; az config set defaults.workspace=dev
        az ml compute create --name cpu --type AmlCompute --size STANDARD_DS11_V2 --max-instances 1 --tags a=b \\
            --identity-type SystemAssigned --no-wait --query provisioning_state --out tsv
        run=$(az ml job create --file {job} --set inputs.a=3 inputs.b=4 compute=azureml:cpu --web --query name -o tsv)
        az ml job stream -n $run --resource-group group
        az storage blob list"
    );
    let mut shell = Command::new("sh");
    let output = shell
        .args(["-c", &template])
        .env("RUNYARD_HOME", home.path("home"))
        .current_dir(home.path(""))
        .output()
        .unwrap();
    assert_eq!(
        text(&output.stdout),
        "Succeeded\n34 dev\n",
        "{}",
        text(&output.stderr)
    );
    assert_eq!(output.status.code(), Some(2), "{}", text(&output.stderr));
    assert_contains(text(&output.stderr), &["stand-in, and has no `storage`"]);

    home.write("real/az", "#!/bin/sh\necho real $1");
    fs::set_permissions(home.path("real/az"), fs::Permissions::from_mode(0o755)).unwrap();
    let path = std::env::join_paths([home.path("bin"), home.path("real")]).unwrap();
    assert_eq!(
        stdout(
            Command::new(home.path("bin/az"))
                .arg("storage")
                .env("PATH", path)
        ),
        "real storage\n"
    );
    assert_contains(home.refused("stand-in real", 1), &["exists"]);
}

#[test]
fn bash_completes_nouns_and_flags() {
    let home = TestHome::new();
    let complete = "COMP_WORDS=(runyard job rerun --reb); COMP_CWORD=3; _runyard runyard --reb rerun; echo $COMPREPLY";
    home.write("completions", home.ok("completions bash") + complete);
    assert_eq!(
        stdout(Command::new("bash").arg(home.path("completions"))),
        "--rebuild\n"
    );
}

#[test]
fn configuration_adds_sizes_to_azures() {
    let home = TestHome::with_config("[sizes]\ntiny = {cpus = 0.5, memory = '256MB'}");
    let sizes =
        home.json("compute list-sizes --query [?name=='tiny'||name=='Standard_NC24ads_A100_v4'].[cpus,memory,gpus]");
    assert_eq!(sizes, json!([[0.5, 256 << 20, 0], [24, 220u64 << 30, 1]]));
    assert_eq!(
        home.json("compute create -n small --size TINY --query node_size.memory"),
        256 << 20
    );

    let run = home.submit(
        "true",
        &format!("{ON_HOST}\nresources: {{instance_type: tiny}}"),
    );
    assert_eq!(home.show(&run)["compute"], "serverless-tiny");
    assert_contains(
        home.refused("compute create -n odd --size Standard_Z9", 2),
        &["Standard_Z9", "list-sizes", "[sizes]"],
    );
}

#[test]
fn a_code_folder_loses_its_git_keeps_modes_and_dotfiles_and_its_large_file_is_named() {
    let home = TestHome::new();
    for (path, content) in [
        ("src/.git/HEAD", "x"),
        ("src/run.sh", "#!/bin/sh\necho ran"),
        ("src/empty/.keep", ""),
    ] {
        home.write(path, content);
    }

    fs::set_permissions(home.path("src/run.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::File::create(home.path("src/weights.bin"))
        .unwrap()
        .set_len(500_000_000)
        .unwrap();
    let name = home.submit(
        "./run.sh; ls -A . empty; wc -c <weights.bin",
        &format!("{ON_HOST}\ncode: src"),
    );
    home.expect(&name, "Completed");
    assert_eq!(
        home.logs(&name),
        "ran\n.:\nempty\nlogs\noutputs\nrun.sh\nweights.bin\n\nempty:\n.keep\n500000000\n"
    );
    assert_contains(
        home.show(&name)["warnings"].to_string(),
        &["weights.bin (476.8 MiB)", ".amlignore"],
    );
}

#[needs(micromamba)]
#[test]
fn a_conda_file_with_siblings_builds_from_elsewhere_and_again_when_only_its_requirements_change() {
    let home = TestHome::new().without_docker();
    home.write(
        "a project/env/conda.yml",
        "dependencies:\n- python=3.11\n- pip: [-r requirements.txt, -e ./pkg]",
    );
    home.write(
        "a project/env/pkg/pyproject.toml",
        "[project]\nname = 'ours'\nversion = '1'\n",
    );
    home.write("a project/env/pkg/ours.py", "ANSWER = 42\n");
    let command = "command: python -c 'import ours, six; print(ours.ANSWER, six.__version__)'";
    home.write(
        "a project/jobs/job.yml",
        format!("{command}\nenvironment: {{conda_file: ..\\env\\conda.yml}}"),
    );
    for (version, builds) in [("1.16.0", 1), ("1.17.0", 2)] {
        // As PowerShell's `pip freeze >requirements.txt` writes it.
        let utf16: Vec<_> = format!("\u{feff}six=={version}\r\n")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        home.write("a project/env/requirements.txt", utf16);
        let printed = stdout(
            home.command("job create --stream -f")
                .arg("a project/jobs/job.yml"),
        );
        assert_eq!(printed, format!("42 {version}\n"));
        assert_eq!(home.builds().len(), builds);
    }
}

#[needs(micromamba)]
#[test]
fn a_conda_file_that_was_exported_on_another_system_builds_or_names_what_linux_lacks() {
    let home = TestHome::new().without_docker();
    let exported = |packages: &str| {
        let file = format!(
            "\u{feff}name: base\nchannels:\n  - defaults\ndependencies:\n{packages}prefix: C:\\Users\\me\\conda\n"
        );
        home.write("conda.yml", file.replace('\n', "\r\n"));
        home.submit(
            "python -c 'import six; print(six.__version__)'",
            "environment: {conda_file: conda.yml}",
        )
    };

    let portable = exported("  - python=3.11\n  - pip:\n      - six==1.16.0\n");
    home.expect(&portable, "Completed");
    assert_eq!(home.logs(&portable), "1.16.0\n");
    for package in [
        "vs2015_runtime=14.27.29016=h5e58377_2",
        "python=3.11.5=hb885b13_0",
    ] {
        let reason = home.expect(&exported(&format!("  - {package}\n")), "Failed");
        assert_contains(
            reason,
            &[
                package.split('=').next().unwrap(),
                "does not exist",
                "--from-history",
            ],
        );
    }
}

#[needs(micromamba)]
#[test]
fn a_curated_environment_is_built_from_its_recipe_and_an_unknown_one_is_refused() {
    let home = TestHome::new().without_docker();
    let imports =
        "import mlflow, pandas, sklearn; from azureml.core import Run; pandas.DataFrame.append";
    let script = &format!("python -c '{imports}; print(sklearn.__version__[:3])'");
    for name in [
        "azureml:AzureML-sklearn-1.5@latest",
        "azureml://registries/azureml/environments/sklearn-1.5/versions/9",
    ] {
        assert_eq!(
            home.complete(script, &format!("environment: {name}")),
            "1.5\n"
        );
    }
    assert_eq!(home.builds().len(), 1);

    let unknown = home.job("true", "environment: azureml:AzureML-sklearn-1.55@latest");
    assert_contains(
        home.refused(&format!("job create -f {unknown}"), 2),
        &["AzureML-sklearn-1.55", "sklearn-1.5,"],
    );
}
