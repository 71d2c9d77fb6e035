"""Lists, comparisons, sweeps, computes and assets."""

import re

from playwright.sync_api import expect


def names(page):
    return page.locator("td.name a")


def test_runs_appear_by_themselves_and_are_filtered_sorted_and_compared(yard, page):
    expect(page.get_by_text("There are no runs yet")).to_be_visible()
    yard.track("Ärger", {"loss": [9, -2]}, {"rate": "1e-3", "same": "x"})
    yard.track("beta_1", {"loss": [9, 10]}, {"rate": "0.02", "same": "x"})
    yard.track("beta-2", {"loss": [9, -0.5]}, {"rate": "10", "same": "x"})
    yard.submit("broken", "exit 3", experiment_name="other", tags={"team": "vision"})
    expect(names(page)).to_have_text(["broken", "beta-2", "beta_1", "Ärger"])
    expect(page.get_by_role("row", name="broken")).to_contain_text("Failed")
    assert len({cell.bounding_box()["y"] for cell in page.get_by_role("columnheader").all()}) == 1

    for column, order in [
        ("loss", "beta_1 beta-2 Ärger"),
        ("loss", "Ärger beta-2 beta_1"),
        ("rate", "beta-2 beta_1 Ärger"),
    ]:
        page.get_by_role("button", name=column).click()
        expect(names(page)).to_have_text([*order.split(), "broken"])
    search = page.get_by_label("Search runs")
    for text, found in [
        ("äRGER", "Ärger"),
        ("a_1", "beta_1"),
        ("beta metrics.loss < 0", "beta-2"),
        ("team=vision", "broken"),
    ]:
        search.fill(text)
        expect(names(page)).to_have_text([found])
    search.fill("metrics.loss > high")
    expect(page.get_by_role("alert")).to_contain_text("not high")
    search.fill("' OR 1=1 --")
    expect(page.get_by_text("No run matches")).to_be_visible()
    search.fill("")
    page.get_by_label("Status", exact=True).select_option("live")
    expect(names(page)).to_have_count(3)
    page.reload()
    expect(names(page)).to_have_text(["beta-2", "beta_1", "Ärger"])

    page.get_by_label("Compare Ärger").check()
    page.get_by_label("Compare beta_1").check()
    page.get_by_role("button", name="Compare 2").click()
    differences = page.get_by_role("region", name="Parameters that differ")
    expect(differences.locator("td")).to_have_text(["rate", "1e-3", "0.02"])
    expect(page.get_by_role("figure", name="loss").get_by_role("img")).to_have_accessible_name(re.compile("-2, 10"))

    page.get_by_role("link", name="Experiments").click()
    page.get_by_role("link", name="other").click()
    expect(names(page)).to_have_text(["broken"])


def test_a_sweep_has_a_live_leaderboard_and_parallel_coordinates(yard, page):
    trial = yard.program("[ ${{search_space.x}} != 9 ] || gate best; log score ${{search_space.x}}")
    space = {"x": {"type": "choice", "values": [1, 9, 5]}, "kind": {"type": "choice", "values": ["<i>"]}}
    sweep = {"type": "sweep", "name": "search", "trial": trial, "search_space": space, "sampling_algorithm": "grid"}
    objective = {"goal": "maximize", "primary_metric": "score"}
    yard("job create", {**sweep, "objective": objective, "limits": {"max_total_trials": 3}})
    page.visit("runs/search")
    scores, lines = (
        page.get_by_role("region", name="Leaderboard").locator("td:nth-child(3)"),
        page.locator("path.trial"),
    )
    expect(scores).to_have_text(["5", "1", ""])
    expect(lines).to_have_count(2)
    yard.open("best")
    expect(scores).to_have_text(["9", "5", "1"])
    expect(lines).to_have_count(3)
    expect(page.locator(".coordinates .name")).to_have_text(["kind", "x", "score"])
    page.get_by_role("link", name="YAML and lineage").click()
    expect(page.get_by_role("region", name="YAML")).to_contain_text("max_total_trials: 3")


def test_a_compute_is_created_watched_and_edited(yard, page):
    page.get_by_role("link", name="Computes").click()
    page.get_by_role("button", name="Create a compute").click()
    page.get_by_label("Name", exact=True).fill("small")
    page.get_by_label("Most nodes").fill("1")
    page.get_by_label("Fewest nodes").fill("2")
    page.get_by_role("button", name="Create", exact=True).click()
    expect(page.get_by_role("alert")).to_contain_text("max_instances is 1")
    page.get_by_label("Fewest nodes").fill("0")
    page.get_by_role("button", name="Create", exact=True).click()
    expect(page.get_by_text("It has no nodes now")).to_be_visible()

    yard("compute update -n small --tags team=vision")
    for name in ["holder", "waiter"]:
        yard.submit(name, "gate go", compute="small")
    expect(page.get_by_role("region", name="Nodes")).to_contain_text(re.compile("Busy.*holder"))
    expect(page.get_by_role("region", name="Queue")).to_contain_text("waiter")
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Release an idle node").fill("1")
    page.get_by_role("button", name="Save").click()
    yard.open("go")
    expect(page.get_by_role("region", name="Scaling events")).to_contain_text(re.compile("Released after.*idle.*Added"))
    expect(page.get_by_role("region", name="Usage and cost").get_by_role("row", name="small")).to_be_visible()
    assert yard("compute show -n small --query [idle_time_before_scale_down,tags]") == [1, {"team": "vision"}]


def test_assets_are_listed_and_archived(yard, page):
    page.visit("assets/environments")
    for package in ["numpy", "scipy"]:
        pip = ["--extra-index-url https://ana:hunter2@index.invalid/simple", package]
        channels = ["https://conda.invalid/t/hunter2/team", "https://ana:p@hunter2@conda.invalid/team"]
        conda_file = {"channels": channels, "dependencies": [{"pip": pip}]}
        yard("environment create", {"name": "tools", "conda_file": conda_file})
    expect(page.get_by_role("cell", name="2", exact=True)).to_be_visible()
    page.get_by_role("link", name="tools").click()
    expect(page.get_by_role("region", name="Definition")).to_contain_text("scipy")
    assert "hunter2" not in page.content()
    page.get_by_role("link", name="2", exact=True).click()
    page.get_by_role("button", name="Archive").click()
    page.get_by_role("dialog").get_by_role("button", name="Archive").click()
    expect(page.get_by_role("button", name="Restore")).to_be_visible()
    assert yard("environment show -n tools")["version"] == "1"


def test_no_view_is_wider_than_a_phone(yard, page):
    yard.complete("a-run-with-a-rather-long-name-that-has-no-spaces-in-it", "log a 1 1; log a 2 2; seq -s - 200")
    run = "runs/a-run-with-a-rather-long-name-that-has-no-spaces-in-it"
    page.set_viewport_size({"width": 360, "height": 700})
    views = {"runs": "Completed", run: "Exit code", f"{run}/files": "std_log", f"{run}/job": "Environment"}
    for view, text in {**views, "computes": "Node time", "assets": "none yet", "designer": "Components"}.items():
        page.visit(view)
        expect(page.locator("main").get_by_text(text).last).to_be_attached()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, view
