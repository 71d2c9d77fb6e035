"""`runyard.v1`."""

import pytest

from runyard import RunyardError
from runyard.v1 import (
    AbstractComputeTarget,
    AmlCompute,
    ComputeTarget,
    ComputeTargetException,
    CondaDependencies,
    Dataset,
    Environment,
    Estimator,
    Experiment,
    LocalTarget,
    RunConfiguration,
    ScriptRunConfig,
    Workspace,
    attach_legacy_compute_target,
    is_compute_target_prepared,
    prepare_compute_target,
    remove_legacy_compute_target,
)

SCRIPT = """
import json, os, pathlib, sys
from azureml.core import Run
run = Run.get_context()
print(json.dumps([sys.argv[1:], os.environ.get("MODE"), sorted(os.listdir(run.input_datasets["parts"]))]))
run.log("accuracy", 0.5)
run.log_list("losses", [3, 2])
pathlib.Path("outputs/model.pkl").write_text("weights")
"""


@pytest.fixture
def experiment(yard):
    return Experiment(Workspace.from_config(), "old")


def test_a_script_of_the_first_sdk_runs_on_a_cluster_and_registers_its_model(yard, experiment):
    ws = experiment.workspace
    with pytest.raises(ComputeTargetException):
        ComputeTarget(ws, "cluster")
    wanted = AmlCompute.provisioning_configuration(vm_size="STANDARD_D2_V2", vm_priority="lowpriority", min_nodes=1)
    cluster = ComputeTarget.create(ws, "cluster", wanted)
    cluster.wait_for_completion()
    assert type(cluster) is AmlCompute
    status = cluster.get_status().serialize()
    assert (status["nodeStateCounts"]["idleNodeCount"], status["vmPriority"]) == (1, "LowPriority")

    store = ws.get_default_datastore()
    store.upload_files(
        [yard.write(f"data/{name}.csv", "x\n1\n") for name in "ab"], target_path="tables/", overwrite=True
    )
    store.upload_files([yard.write("data/notes.txt", "no table")], target_path="tables/")
    Dataset.Tabular.from_delimited_files(path=(store, "tables/*.csv")).register(ws, "tables")
    with pytest.raises(RunyardError, match="tables"):
        Dataset.File.from_files((store, "tables/a.csv")).register(ws, "tables")
    yard.write("src/my train.py", SCRIPT)
    estimator = Estimator(
        "src",
        entry_script="my train.py",
        script_params={"--rate": 0, "--flag": "", "--text": "a; $(b) ${{inputs.c}}"},
        inputs=[Dataset.get_by_name(ws, "tables").as_named_input("parts")],
        compute_target=ws.compute_targets["cluster"],
        user_managed=True,
        environment_variables={"MODE": "quick"},
    )
    run = experiment.submit(estimator)
    assert run.wait_for_completion()["target"] == "cluster"
    assert (
        run.get_log() == '[["--rate", "0", "--flag", "--text", "a; $(b) ${{inputs.c}}"], "quick", ["a.csv", "b.csv"]]\n'
    )
    assert run.get_metrics() == {"accuracy": 0.5, "losses": [3, 2]}
    run.download_file("outputs/model.pkl", "saved/model.bin")
    assert (yard.root / "saved/model.bin").read_text() == "weights"
    assert run.register_model("model", "outputs/model.pkl", properties={"accuracy": 0.5}).version == "1"
    assert [it.id for it in experiment.get_runs()] == [run.name]


def test_an_upload_is_an_argument_and_a_shared_configuration_is_left_alone(yard, experiment):
    yard.write("data/a.csv", "x")
    uploaded = experiment.workspace.get_default_datastore().upload("data", "tables.v1")
    shared = RunConfiguration()
    shared.environment.python.user_managed_dependencies = True
    code = yard.write("src/show.py", "import os, sys; print(os.listdir(sys.argv[1]))").parent
    config = ScriptRunConfig(code, "show.py", [uploaded.as_mount()], shared)
    assert ScriptRunConfig(code, "show.py", "-a 'b c'", shared, compute_target="other").arguments == ["-a", "b c"]
    assert experiment.submit(config).wait().get_log() == "['a.csv']\n"
    with pytest.raises(RunyardError, match="nothing to run"):
        experiment.submit(ScriptRunConfig(code))


def test_a_python_that_is_named_replaces_the_usual_one():
    packages = CondaDependencies.create(conda_packages=["python-dateutil", "python=3.8"])
    assert packages.conda_packages == ["python-dateutil", "python=3.8"]


def test_a_registered_environment_is_used_by_name_until_it_is_changed(experiment):
    ws, made = experiment.workspace, Environment("tools")
    made.python.conda_dependencies = CondaDependencies.create(conda_packages=["numpy"], pip_packages=["six"])
    made.register(ws)
    got = Environment.get(ws, "tools")
    assert ScriptRunConfig(".", "x.py", environment=got)._as_job()["environment"] == "azureml:tools:1"
    got.python.conda_dependencies.add_pip_package("toml")
    assert got.register(ws).version == "2"
    assert ws.environments["tools"].python.conda_dependencies.pip_packages == ["six", "toml"]


def test_a_target_is_prepared_by_a_run(yard, experiment):
    config = RunConfiguration()
    config.target = LocalTarget()
    attach_legacy_compute_target(experiment, ".", config.target)
    assert not is_compute_target_prepared(experiment, ".", config)
    assert prepare_compute_target(experiment, ".", config).wait_for_completion()["status"] == "Completed"
    assert is_compute_target_prepared(experiment, ".", config)

    with pytest.raises(ComputeTargetException, match="batchai"):
        attach_legacy_compute_target(experiment, ".", AbstractComputeTarget("batchai", "old"))
    yard("compute create -n boxes --type attached")
    remove_legacy_compute_target(experiment, ".", "boxes")
    assert "boxes" not in experiment.workspace.compute_targets
