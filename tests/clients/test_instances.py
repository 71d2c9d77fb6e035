"""An instance's JupyterLab, in a browser."""

from azure.ai.ml.entities import ComputeInstance
from playwright.sync_api import expect
from yard import wait_for

from runyard import MLClient

DESK = {"name": "desk", "type": "computeinstance", "environment": "host", "allow_host_environment": True}


def sign_in(yard, open_tab, name):
    tab = open_tab(f"{yard.url}/#/default/computes/desk")
    tab.get_by_label("Or paste a token").fill(yard(f"token create --user {name}")["token"])
    tab.keyboard.press("Enter")
    expect(tab.locator(".heading .status")).to_have_text("Running")
    return tab


def test_its_user_runs_a_cell_and_another_is_refused(yard, serving, open_tab):
    for name in ["ana", "ben"]:
        yard(f"user create -n {name} --role member")
    yard("compute create", {**DESK, "user": "ana"})
    ana = sign_in(yard, open_tab, "ana")
    with ana.context.expect_page() as opened:
        ana.get_by_role("button", name="Open JupyterLab").click()
    lab = opened.value
    lab.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
    expect(lab.get_by_role("button", name="Python 3 (ipykernel) | Idle")).to_be_visible()
    cell = "import subprocess; print(6 * 7, subprocess.getoutput('runyard whoami --query name -o tsv'))"
    editor = lab.locator(".jp-Notebook .cm-content").first

    # While a notebook loads, JupyterLab can drop what is typed, and runs no cell that it has no kernel for.
    def run_cell():
        editor.fill(cell)
        lab.keyboard.press("Control+Enter")
        return lab.locator(".jp-InputPrompt").first.inner_text() != "[ ]:" and "subprocess" in editor.inner_text()

    wait_for("the cell to be sent", run_cell)
    expect(lab.locator(".jp-OutputArea-output")).to_have_text("42 ana")

    ben = sign_in(yard, open_tab, "ben")
    expect(ben.locator(".heading button")).to_have_count(0)
    assert ben.goto(lab.url).status == 401
    bearer = {"authorization": f"Bearer {yard('token create --user ben')['token']}"}
    status, _, said = yard.http("/ui/call/Tunnels/OpenPage", b'{"place": {"instance": "desk"}}', **bearer)
    assert status == 403 and "belongs to ana" in said

    # Another page in her browser has her cookie sent too.
    other = ana.context.new_page()
    other.goto(f"{yard.url}/healthz")
    with other.expect_response(lambda response: "/api/contents" in response.url) as forged:
        form = "Object.assign(document.createElement('form'), {action, method: 'post'})"
        site = lab.url.split("/lab")[0]
        other.evaluate(f"action => document.body.appendChild({form}).submit()", f"{site}/api/contents")
    assert forged.value.status == 403

    ana.get_by_role("button", name="Stop").click()
    ana.get_by_role("dialog").get_by_role("button", name="Stop").click()
    expect(ana.locator(".heading .status")).to_have_text("Stopped")
    assert (yard.root / "home/instances/desk/ana/Untitled.ipynb").exists()
    ana.get_by_role("button", name="Start").click()
    expect(ana.get_by_role("button", name="Open JupyterLab")).to_be_visible()


def test_the_python_client_switches_it(yard, serving):
    client = MLClient()
    assert client.begin_create_or_update(DESK).result().state == "Running"
    assert client.compute.begin_stop("desk").result().state == "Stopped"
    changed = client.begin_create_or_update(ComputeInstance(name="desk", idle_time_before_shutdown_minutes=30)).result()
    assert (changed.state, changed.idle_time_before_shutdown) == ("Stopped", "PT1800S")
    client.compute.begin_delete("desk").wait()
    assert "desk" not in [compute.name for compute in client.compute.list()]
