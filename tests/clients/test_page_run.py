"""One run's page."""

import base64
import os
import re
import signal

import yaml
from playwright.sync_api import expect

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def status(page):
    return page.locator(".heading .status")


def test_a_run_is_followed_from_queued_to_completed_across_a_restart_with_no_reload(yard, page):
    yard("compute create -n one --max-instances 1")
    yard.submit("first", "gate first", compute="one")
    script = 'echo before; log loss 4 1; log loss 2 2; gate away; echo meanwhile; log loss 1 3; touch "$GATES/logged"'
    yard.submit("second", f"{script}; gate back; echo after; log loss 0.5 4", compute="one")
    page.evaluate("window.isSameDocument = true")
    page.get_by_role("link", name="second").click()
    log, loss, stale = page.get_by_role("log"), page.get_by_role("figure", name="loss"), page.locator("#stale")
    expect(status(page)).to_have_text("Queued")
    expect(page.get_by_role("region", name="Why it waits")).to_contain_text("first")

    yard.open("first")
    expect(status(page)).to_have_text("Running")
    expect(log).to_have_text("before")
    expect(loss.locator(".last")).to_have_text("2")

    yard.kill_scheduler()
    expect(stale).to_contain_text("Out of date")
    yard.open("away")
    yard.start_scheduler()
    expect(log).to_have_text("beforemeanwhile")
    expect(loss.locator(".last")).to_have_text("1")
    expect(stale).to_be_empty()

    yard.open("back")
    expect(status(page)).to_have_text("Completed")
    expect(log).to_have_text("beforemeanwhileafter")
    expect(loss.locator(".last")).to_have_text("0.5")
    expect(page.get_by_label("Where its time went")).to_contain_text(re.compile("Queue.*Script"))
    page.get_by_label("Which log").select_option(label="Runyard's messages")
    expect(log).not_to_contain_text("meanwhile")
    assert page.evaluate("window.isSameDocument")


def test_a_connection_that_falls_silent_is_noticed_and_made_anew(yard, page):
    """As after a laptop's sleep: nothing says that it has broken."""
    yard.submit("quiet", "echo one; gate go; echo two")
    page.visit("runs/quiet")
    expect(page.get_by_role("log")).to_have_text("one")
    scheduler = yard("server status")["pid"]
    os.kill(scheduler, signal.SIGSTOP)
    try:
        expect(page.locator("#stale")).to_contain_text("Out of date")
        yard.open("go")
    finally:
        os.kill(scheduler, signal.SIGCONT)
    expect(page.get_by_role("log")).to_have_text("onetwo")
    expect(page.locator("#stale")).to_be_empty()


def test_it_is_cancelled_and_run_again_by_keyboard(yard, page):
    yard.submit("endless", "echo up; gate never")
    page.visit("runs/endless/resources")
    expect(page.get_by_role("figure", name="Memory")).to_contain_text(re.compile("[KM]iB"))
    for button, confirmation in [("Cancel", "Cancel the run"), ("Rerun", "Submit")]:
        page.get_by_role("button", name=button).press("Enter")
        page.keyboard.press("Tab")
        expect(page.get_by_role("button", name=confirmation)).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_have_count(0)
        expect(status(page)).to_have_text("Canceled" if button == "Cancel" else "Running")
    page.get_by_role("link", name="YAML and lineage").click()
    expect(page.get_by_role("region", name="Made from").get_by_role("link")).to_have_text("endless")
    assert [entry["action"] for entry in yard("audit")[:2]] == ["RerunRun", "CancelRun"]


def test_its_yaml_lineage_and_timeline(yard, page):
    yard.write("table.csv", "a\n1\n")
    yard("data create -n table -t uri_file -p table.csv")
    inputs = {"table": {"type": "uri_file", "path": "azureml:table@latest"}, "odd": "no: #x\n'", "rate": "1.10"}
    outputs = {"model": {"type": "custom_model", "name": "ridge"}}
    run = yard.complete("made", "touch '${{outputs.model}}/weights'", inputs=inputs, outputs=outputs, resume=False)
    stages = run["timeline"]
    assert {"node", "script"} <= {stage["stage"] for stage in stages}
    assert [stage["began_at"] for stage in stages] + [run["ended_at"]] == [run["created_at"]] + [
        stage["ended_at"] for stage in stages
    ]

    page.visit("runs/made/job")
    shown = yaml.safe_load(page.get_by_role("region", name="YAML").locator("pre").inner_text())
    assert list(shown["inputs"]) == sorted(inputs)
    assert shown["inputs"] == {**inputs, "table": {"type": "uri_file", "path": "azureml:table:1"}}
    assert (shown["command"], shown["environment"], shown["resume"]) == (run["command"], "host", False)
    page.get_by_role("link", name="ridge:1").click()
    page.get_by_role("link", name="made").click()
    expect(page.get_by_role("heading", name="made")).to_be_visible()


def test_files_are_previewed_and_downloaded_and_what_a_job_wrote_stays_text(yard, page):
    markup = "<img src=x onerror=window.ran=1><script>window.ran=1</script>"
    yard.write("code/outputs/report.html", markup)
    yard.write("code/outputs/<b>plot.png", base64.b64decode(PIXEL))
    yard.write("code/outputs/shape.svg", '<svg xmlns="http://www.w3.org/2000/svg" onload="top.ran=1"/>')
    yard.write("code/outputs/weights", bytes(range(256)) * 9000)
    script = "mv outputs old; cp -r old outputs; rm -r old; touch outputs/*; cat outputs/report.html"
    yard.complete("odd", script, code="code", display_name=markup, tags={markup: markup})
    page.get_by_role("link", name=markup).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(markup)
    expect(page.get_by_role("log")).to_have_text(markup)

    page.get_by_role("link", name="Files").click()
    preview = page.locator(".preview")
    page.get_by_role("button", name="report.html").click()
    expect(preview.locator("pre")).to_have_text(markup)
    page.get_by_role("button", name="<b>plot.png").click()
    expect(preview.get_by_role("img")).to_have_js_property("naturalWidth", 1)
    page.get_by_role("button", name="shape.svg").click()
    expect(preview.get_by_role("img", name="shape.svg")).to_have_js_property("complete", True)
    page.get_by_role("button", name="weights").click()
    expect(preview).to_contain_text("This is not text")
    with page.expect_download() as saved:
        preview.get_by_role("button", name="Download").click()
    assert (saved.value.suggested_filename, saved.value.path().read_bytes()) == ("weights", bytes(range(256)) * 9000)
    assert page.evaluate("window.ran") is None


def test_a_long_metric_keeps_its_spike_and_can_be_zoomed_by_keyboard(yard, page):
    values = [1.0] * 20_000
    values[12_345], values[-1] = 99.0, 0.25
    run = yard.track("long", {"loss": values})
    [chart] = yard.call("Views/ReadCharts", name=run, charts=[{"metric": "loss"}], buckets=50)["charts"]
    assert chart["count"] == 20_000 and len(chart["points"]) <= 102
    assert {"step": 12_345, "value": 99.0, "timestamp": 12_345} in chart["points"]
    yard.post("/api/2.0/mlflow/runs/log-metric", {"run_id": run, "key": "loss", "value": 7, "step": 20_000})
    [rest] = yard.call("Views/ReadCharts", name=run, charts=[{"metric": "loss", "marks": chart["marks"]}])["charts"]
    assert [point["value"] for point in rest["points"]] == [7]

    page.visit(f"runs/{run}")
    figure = page.get_by_role("figure", name="loss")
    expect(figure.locator(".last")).to_have_text("7")
    figure.get_by_role("img").press("ArrowLeft")
    expect(figure.locator(".tip")).to_contain_text(re.compile(r"step 19\d\d\d"))
    page.keyboard.press("+")
    figure.get_by_role("button", name="Show all").click()
    expect(figure.get_by_role("button", name="Show all")).to_have_count(0)
