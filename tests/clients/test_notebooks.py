"""The examples for notebooks and for gRPC, and a run's live view, in a real kernel."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient
from yard import REPOSITORY, TIMEOUT


def assert_trained(metrics, files):
    assert len(metrics["fold_r2"]) == 5 and metrics["r2"] in (
        pytest.approx(0.491, abs=0.005),
        [pytest.approx(0.491, abs=0.005)],
    )
    assert {"predictions.png", "user_logs/std_log.txt"} <= set(files) and any("model.joblib" in it for it in files)


def test_both_notebooks_and_the_grpc_example_share_one_build(yard):
    for name in ["sdk-v2", "sdk-v1"]:
        notebook = nbformat.read(REPOSITORY / f"examples/notebook/{name}.ipynb", as_version=4)
        NotebookClient(notebook, timeout=900).execute(cwd=str(REPOSITORY / "examples/notebook"))
        view, metrics, files = (cell.outputs[-1].data for cell in notebook.cells[-3:])
        assert_trained(ast.literal_eval(metrics["text/plain"]), ast.literal_eval(files["text/plain"]))
        for part in ["● Completed", "cpu-cluster", "Held out: R2", "fold_r2", "<svg"]:
            assert part in view["text/html"]
        yard("compute delete -n cpu-cluster")

    for folder in ["examples/grpc", "examples/diabetes", "proto"]:
        shutil.copytree(REPOSITORY / folder, yard.root / folder)
    [commands] = re.findall(
        r"```sh\npip install .*?\n(.*?)```", (REPOSITORY / "examples/grpc/README.md").read_text(), re.S
    )
    path = f"{Path(sys.executable).parent}:{yard.environment['PATH']}"
    printed = subprocess.check_output(
        ["bash", "-ec", commands], cwd="examples/grpc", env=yard.environment | {"PATH": path}
    )
    assert_trained(**json.loads(printed[printed.rindex(b'{\n  "metrics"') :]))
    assert len(yard("job list --type build")) == 1


@pytest.mark.parametrize(("script", "status"), [("echo last words", "Completed"), ("echo last words; false", "Failed")])
def test_a_notebook_that_ends_by_waiting_is_saved_with_the_end_of_its_run(yard, script, status):
    yard.submit("saved", f"gate go; {script}")
    cells = [
        "import runyard; client = runyard.MLClient(); client.jobs.get('saved')",
        "open('go', 'w').close(); client.jobs.stream('saved')",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=TIMEOUT, allow_errors=True).execute(cwd=str(yard.root))
    view = notebook.cells[0].outputs[-1].data["text/html"]
    assert f"● {status}" in view
    assert "last words" in view


def test_waiting_draws_a_view_again_whose_last_update_came_between_two_cells(yard):
    yard.submit("missed", "gate go")
    cells = ["import runyard; run = runyard.MLClient().jobs.get('missed'); run", "run.wait();"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])

    async def end_the_run_after_the_first_cell(cell_index, **_):
        if cell_index > 0:
            return
        yard.open("go")
        shown = ""
        while "● Completed" not in shown:
            message = await client.kc.get_iopub_msg(timeout=TIMEOUT)
            shown = message["content"].get("data", {}).get("text/html", "")

    client = NotebookClient(notebook, timeout=TIMEOUT, on_cell_executed=end_the_run_after_the_first_cell)
    client.execute(cwd=str(yard.root))
    assert "● Completed" in notebook.cells[0].outputs[-1].data["text/html"]


def test_waiting_shows_the_end_of_a_run_in_a_view_that_has_stopped_following(yard):
    yard.submit("deaf", "gate go")
    cells = [
        "import runyard, runyard._live_view as views; views._View.follow = lambda view: None",
        "run = runyard.MLClient().jobs.get('deaf'); run",
        "open('go', 'w').close(); run.wait();",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=TIMEOUT).execute(cwd=str(yard.root))
    assert "● Completed" in notebook.cells[1].outputs[-1].data["text/html"]


def test_a_view_goes_on_after_its_cell_and_across_a_restart_of_the_scheduler(yard):
    yard.submit("live", "printf '<b>1%%\\r<b>50%%\\n'; log loss 2 1; gate go; log loss 1 2; echo finished")
    manager, kernel = start_new_kernel(startup_timeout=TIMEOUT)

    def next_view_with(*parts):
        while True:
            html = kernel.get_iopub_msg(timeout=TIMEOUT)["content"].get("data", {}).get("text/html", "")
            if all(part in html for part in parts):
                return html

    try:
        kernel.execute("import runyard; runyard.MLClient().jobs.get('live')", reply=True, timeout=TIMEOUT)
        assert "1%" not in next_view_with("● Running", "&lt;b&gt;50%", "<b>2</b>")
        manager.interrupt_kernel()
        yard.kill_scheduler()
        next_view_with("out of date")
        yard.open("go")
        yard.start_scheduler()
        assert "out of date" not in next_view_with("● Completed", "finished", "<b>1</b>", "<svg")
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
