"""Both kinds of endpoint, from the objects of azure-ai-ml and on the page."""

import json

import pytest
from azure.ai.ml import Input, entities
from playwright.sync_api import expect
from yard import wait_for

from runyard import MLClient, RunyardError

SCRIPT = """import json, os
def init():
    global weight
    weight = int(open(os.environ['AZUREML_MODEL_DIR'] + '/model/weight').read())
def run(given):
    if isinstance(given, list):
        return [weight * int(open(path).read()) for path in given]
    return {'y': weight * json.loads(given)['x']}
"""


@pytest.fixture
def scoring(yard, serving):
    yard.write("src/score.py", SCRIPT)
    yard.write("model/weight", "2")
    return {"environment": "host", "code_configuration": entities.CodeConfiguration("src", "score.py")}


def test_an_online_endpoint_as_azures_tutorial_makes_it(yard, scoring, page):
    client = MLClient()
    endpoint = entities.ManagedOnlineEndpoint(name="web", description="<b>Doubles</b>", auth_mode="key")
    client.online_endpoints.begin_create_or_update(endpoint).result()
    model = entities.Model(path="model")
    blue = entities.ManagedOnlineDeployment(name="blue", endpoint_name="web", model=model, instance_count=1, **scoring)
    assert client.begin_create_or_update(blue).result().provisioning_state == "Succeeded"
    endpoint.traffic = {"blue": 100}
    client.begin_create_or_update(endpoint).result()
    request = yard.write("request.json", '{"x": 21}')
    assert json.loads(client.online_endpoints.invoke("web", request_file=request)) == {"y": 42}
    with pytest.raises(RunyardError, match="424"):
        client.online_endpoints.invoke("web", deployment_name="blue")
    wait_for("the traceback", lambda: "JSONDecodeError" in client.online_deployments.get_logs("blue", "web", lines=100))

    page.visit("endpoints")
    page.get_by_role("link", name="web", exact=True).click()
    expect(page.locator(".heading")).to_contain_text("<b>Doubles</b>")
    cells = page.get_by_role("region", name="blue").get_by_role("row", name="Last hour").get_by_role("cell")
    expect(cells).to_contain_text(["Last hour", "2", "1", "0", " ms", " ms", " ms"])

    before = client.online_endpoints.get_keys("web")
    client.online_endpoints.begin_regenerate_keys("web", key_type="secondary").wait()
    after = client.online_endpoints.get_keys("web")
    assert before.primary_key == after.primary_key and before.secondary_key != after.secondary_key
    changed = client.online_deployments.get("blue", "web")
    changed.instance_count = 2
    assert len(client.begin_create_or_update(changed).result().replicas) >= 1
    expect(page.get_by_role("cell", name="Ready", exact=True)).to_have_count(2)
    yard.write("model/weight", "heavy")
    update = client.begin_create_or_update(blue)
    with pytest.raises(RunyardError, match="invalid literal"):
        update.result()
    assert update.status() == "Failed"
    expect(page.locator(".reason.failed")).to_contain_text("Traceback")

    live = client.online_endpoints.get("web")
    live.traffic = {}
    assert client.begin_create_or_update(live).result().traffic == {"blue": 0}
    client.online_deployments.begin_delete("blue", "web").wait()
    client.online_endpoints.begin_delete("web").wait()
    assert client.online_endpoints.list() == []


def test_a_batch_endpoint_as_azures_tutorial_makes_it(yard, scoring):
    client = MLClient()
    client.begin_create_or_update(entities.AmlCompute(name="cpus", max_instances=1)).result()
    client.batch_endpoints.begin_create_or_update(entities.BatchEndpoint(name="bulk")).result()
    model = client.models.create_or_update(entities.Model(name="doubler", path="model"))
    settings = entities.ModelBatchDeploymentSettings(mini_batch_size=1, output_file_name="twice.txt")
    deployment = entities.ModelBatchDeployment(
        name="first", endpoint_name="bulk", model=model, compute="cpus", settings=settings, **scoring
    )
    client.batch_deployments.begin_create_or_update(deployment).result()
    endpoint = client.batch_endpoints.get("bulk")
    endpoint.defaults.deployment_name = "first"
    client.batch_endpoints.begin_create_or_update(endpoint).result()

    for name, number in [("a", "1"), ("b", "5")]:
        yard.write(f"data/{name}", number)
    run = client.batch_endpoints.invoke("bulk", input=Input(type="uri_folder", path="data")).wait()
    client.jobs.download(run.name, download_path="got", output_name="score")
    assert (yard.root / "got/named-outputs/score/twice.txt").read_text() == "2\n10\n"
    assert [job.name for job in client.batch_deployments.list_jobs("bulk", name="first")] == [run.name]
