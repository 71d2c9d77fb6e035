"""`MLClient`, with the objects of azure-ai-ml and without that SDK."""

import json
import subprocess
import sys

import pytest
from azure.ai.ml import Input, Output, automl, command, load_component, load_job
from azure.ai.ml.dsl import pipeline
from azure.ai.ml.entities import AmlCompute, AzureBlobDatastore, Data, Environment, Model
from azure.ai.ml.sweep import Choice
from azure.core.exceptions import ResourceNotFoundError
from yard import REPOSITORY

import runyard
from runyard import JobFailedError, MLClient, ValidationError
from runyard._sources import source_of


@pytest.fixture
def client(yard):
    yard.write("conda.yml", "dependencies: [python=3.11]")
    return MLClient.from_config(credential=None)


def test_a_command_gets_its_inputs_as_in_azure(yard, client, capsys):
    yard.write("data/é.txt", "local\n")
    data = client.data.create_or_update(Data(name="words", path="data/é.txt", type="uri_file"))
    literals = {"flag": True, "rate": 1e-5, "text": "a 'b' 🙂", "usual": Input(type="integer", default=3)}
    files = {"local": Input(type="uri_file", path="./data/é.txt"), "asset": Input(type="uri_file", path=data.path)}
    script = "echo " + " ".join(f'"${{{{inputs.{name}}}}}"' for name in literals)
    script += "; cat '${{inputs.local}}' '${{inputs.asset}}' | tee '${{outputs.copy}}/both'"
    job = command(command=script, environment="host", inputs=literals | files, outputs={"copy": Output()})
    run = client.jobs.create_or_update(job, experiment_name="echoes", tags={"a.b": "c"})
    client.jobs.stream(run.name)
    assert capsys.readouterr().out == "True 1e-05 a 'b' 🙂 3\nlocal\nlocal\n"
    assert (run.refresh().status, run.experiment_name, run.tags) == ("Completed", "echoes", {"a.b": "c"})
    assert run.studio_url == f"{yard.url}/#/default/runs/{run.name}"
    assert (run.services["Studio"].endpoint, run.creation_context.created_by) == (run.studio_url, run.owner)
    assert "named-outputs/copy/both" in run.get_file_names()

    model = client.create_or_update(Model(name="copy", path=run.outputs["copy"].path))
    client.models.download(model.name, model.version, "got")
    assert (yard.root / "got/copy/both").read_text() == "local\nlocal\n"


def test_a_sweep_finds_its_best_trial(yard, client):
    keys = yard.program("log score ${{inputs.x}}; echo ${{inputs.flag}}") | {"environment": "host"}
    sweep = command(**keys, inputs={"x": 0, "flag": False})(x=Choice([2, 7, 4]), flag=Choice([True])).sweep(
        sampling_algorithm="grid", primary_metric="score", goal="Maximize", max_total_trials=3
    )
    run = client.create_or_update(sweep).wait()
    best = client.jobs.get(run.properties["best_child_run_id"])
    assert (best.get_metrics(), best.get_log()) == ({"score": 7}, "True\n")
    assert len(client.jobs.list(parent_job_name=run.name)) == 3


def test_a_pipeline_of_registered_loaded_inline_and_nested_steps(yard, client):
    file = {"type": "uri_file"}
    ports = {"inputs": {"text": file, "word": {"type": "string", "default": "-"}}, "outputs": {"longer": file}}
    script = "(cat '${{inputs.text}}'; echo ${{inputs.word}}) >'${{outputs.longer}}'"
    append = {"name": "append", "type": "command", "command": script, **ports}
    client.components.create_or_update({**append, "environment": "host"})
    registered = client.components.get("append", label="latest")
    loaded = load_component(yard.write("parts/append.yml", json.dumps({**append, "environment": "azureml:host"})))
    inline = command(
        name="inline",
        command=script,
        environment="host",
        inputs={"text": Input(**file), "word": False},
        outputs={"longer": Output(**file)},
    )

    @pipeline
    def twice(text: Input(**file)):
        first = loaded(text=text, word="loaded")
        return {"longer": registered(text=first.outputs.longer).outputs.longer}

    @pipeline
    def whole(text, word, unset=None):
        first = registered(text=text, word=word)
        nested = twice(registered(text=first.outputs.longer, word=unset).outputs.longer)
        return {"result": inline(text=nested.outputs.longer, word=True).outputs.longer}

    yard.write("start.txt", "start\n")
    assert [client.components.create_or_update(it, "1").type for it in [twice, inline]] == ["pipeline", "command"]
    for alone in [registered, loaded]:
        assert "cannot be submitted alone" in client.jobs.validate(alone(word="a")).error_messages["*"]
    run = client.jobs.create_or_update(whole(Input(**file, path="start.txt"), "given")).wait()
    run.download("got", output_name="result")
    assert (yard.root / "got/named-outputs/result/result").read_text().split() == [
        "start",
        "given",
        "-",
        "loaded",
        "-",
        "True",
    ]


def test_automl_and_every_example_job_are_accepted_as_the_sdks_objects(yard, client):
    examples = REPOSITORY / "examples"
    for name in ["compute", "environment", "data"]:
        client.create_or_update(examples / f"diabetes/{name}.yml")
    yard.write("table/diabetes.csv", (examples / "diabetes/data/diabetes.csv").read_bytes())
    yard.write("table/MLTable", "paths: [{file: diabetes.csv}]\ntransformations: [read_delimited]")
    table = Input(type="mltable", path="table")
    search = automl.classification(training_data=table, target_column_name="sex", primary_metric="accuracy")
    search.set_limits(max_trials=2, timeout_minutes=20)

    @pipeline(default_compute="cpu-cluster")
    def learn(data):
        best = {"best_model": Output(type="mlflow_model")}
        step = automl.regression(training_data=data, target_column_name="y", primary_metric="r2_score", outputs=best)
        automl.regression(training_data=table, target_column_name="y", primary_metric="r2_score")
        return {"model": step.outputs.best_model}

    own = command(command="true", environment=Environment(conda_file="conda.yml"), instance_type="Standard_DS3_v2")
    names = ["diabetes", "sweep", "pipeline", "distributed", "spark"]
    loaded = [load_job(examples / name / "job.yml") for name in names]
    for job in [search, learn(table), own, *loaded]:
        assert client.jobs.validate(job).error_messages == {}


def test_outputs_that_say_nothing_about_themselves_survive_the_sdks_loader(yard, client):
    step = {"command": "ls ${{outputs.a}}", "environment": "azureml:host", "outputs": {"a": None}}
    bound = {**step, "outputs": {"a": "${{parent.outputs.b}}"}}
    for file in [step, {"type": "pipeline", "outputs": {"b": None}, "jobs": {"step": bound}}]:
        assert client.jobs.validate(load_job(yard.write("job.yml", json.dumps(file)))).error_messages == {}


def test_computes_assets_and_datastores(client, capsys):
    with pytest.raises(ResourceNotFoundError, match="runyard compute create"):
        client.compute.get("cluster")
    poller = client.begin_create_or_update(
        AmlCompute(name="cluster", size="STANDARD_DS3_V2", tier="LowPriority", tags={"a": "b"})
    )
    assert poller.result().tier == "low_priority" and "ignored" not in capsys.readouterr().err
    cluster = poller.result()
    cluster.max_instances, cluster.tags["c"] = 7, "d"
    client.compute.begin_create_or_update(cluster).wait()
    assert [(it.max_instances, it.tags) for it in client.compute.list() if it.name == "cluster"] == [
        (7, {"a": "b", "c": "d"})
    ]
    client.compute.begin_delete("cluster").result()
    assert "cluster" not in [it.name for it in client.compute.list()]

    for image in ["localhost/a:1", "localhost/a:1", "localhost/a:2"]:
        environment = client.create_or_update(Environment(name="tools", image=image, conda_file="conda.yml"))
    assert source_of(command(command="true", environment=environment))["environment"] == "azureml:tools:2"
    client.environments.archive("tools", "2")
    assert [it.version for it in client.environments.list("tools")] == ["1"]

    client.create_or_update(AzureBlobDatastore(name="lake", account_name="account", container_name="container"))
    assert client.datastores.get("lake").type == "azure_blob"
    assert client.datastores.get_default().name == "workspaceblobstore"


def test_failures_say_why(yard, client):
    with pytest.raises(ValidationError, match="(?s)^`comand` is not a key.*did you mean `command`"):
        client.jobs.create_or_update({"comand": "true", "environment": "host"})
    assert not client.jobs.validate(command(command="true", environment="host", compute="absent")).passed
    with pytest.raises(runyard.ResourceNotFoundError):
        client.jobs.get("--help")
    with pytest.raises(JobFailedError, match="Failed.*3"):
        client.jobs.create_or_update(yard.program("exit 3")).wait()
    endless = client.jobs.create_or_update(yard.program("while true; do echo step; sleep 0.01; done"))
    with pytest.raises(TimeoutError):
        endless.wait(timeout=2, show_output=True)
    with pytest.raises(TimeoutError):
        endless.wait(timeout=0.2)
    assert client.jobs.begin_cancel(endless.name).result().status == "Canceled"


def test_azures_config_names_the_workspace(yard, monkeypatch):
    yard("workspace create -n team")
    config = yard.write(".azureml/config.json", '\ufeff{"subscription_id": "0", "workspace_name": "team"}')
    monkeypatch.chdir(yard.write("notebooks/config.json", '{"of": "another program"}').parent)
    assert MLClient.from_config().workspaces.get().name == "team"
    config.write_text('{"workspace_name": "team",}')
    with pytest.raises(ValidationError, match="config.json"):
        MLClient.from_config()


def test_the_wheel_alone_is_the_whole_product(yard):
    [wheel] = (REPOSITORY / "target/wheel").glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", "bare/bin/python", "install", "--no-index", wheel], check=True
    )
    yard.write("job.yml", "command: echo from a file\nenvironment: host")
    script = """
import sys, runyard
client = runyard.MLClient()
for job in ["job.yml", {"command": "echo from a dict", "environment": "host"}]:
    print(client.create_or_update(job).wait().get_log(), end="")
print([name for name in sys.modules if name.startswith(("azure", "google"))], runyard._program.find_program())
"""
    printed = subprocess.check_output(["bare/bin/python", "-c", script], text=True)
    assert printed == f"from a file\nfrom a dict\n[] {yard.root}/bare/bin/runyard\n"
