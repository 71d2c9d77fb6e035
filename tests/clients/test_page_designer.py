"""The designer, and a pipeline's graph."""

import pytest
import yaml
from playwright.sync_api import expect


@pytest.fixture
def designer(yard, page):
    yard.write("words.txt", "one\ntwo\nthree\n")
    yard("data create -n words -t uri_file -p words.txt")
    file, folder = {"type": "uri_file"}, {"type": "uri_folder"}
    take = yard.program("head -n ${{inputs.count}} '${{inputs.text}}' >'${{outputs.start}}'")
    count = {"type": "integer", "min": 1}
    yard(
        "component create",
        {"name": "take", **take, "inputs": {"text": file, "count": count}, "outputs": {"start": file}},
    )
    shout = yard.program("gate shout; tr a-z A-Z <'${{inputs.text}}' >'${{outputs.loud}}/text'")
    yard("component create", {"name": "shout", **shout, "inputs": {"text": file}, "outputs": {"loud": folder}})
    page.get_by_role("link", name="Designer").click()
    return page


def press(page, *buttons):
    for name in buttons:
        page.get_by_role("button", name=name, exact=True).click()


def saved(page):
    with page.expect_download() as download:
        press(page, "Save YAML")
    return download.value.path().read_text()


def open_file(page, path):
    with page.expect_file_chooser() as chooser:
        press(page, "Open YAML")
    chooser.value.set_files(path)


def test_a_pipeline_is_built_saved_run_opened_again_and_reused(yard, designer):
    page, note = designer, designer.locator("main [role=status]")
    press(page, "Add words", "Add take")
    expect(page.get_by_role("alert")).to_contain_text("In take, the component needs the input")
    page.get_by_role("button", name="Add shout").drag_to(
        page.get_by_role("group", name="Canvas"), target_position={"x": 520, "y": 260}
    )
    page.get_by_role("button", name="Data words").focus()
    for key in ["Tab", "Enter", "Tab", "Tab", "Enter"]:
        page.keyboard.press(key)
    expect(note).to_have_text("Connected data to text.")
    page.get_by_label("count", exact=True).fill("0")
    expect(page.get_by_role("alert")).to_contain_text("at least 1")
    page.get_by_label("count", exact=True).fill("2")

    press(page, "Output loud of shout", "Input text of take")
    expect(note).to_have_text("text takes a uri_file, but loud is a uri_folder.")
    press(page, "Output start of take", "Input text of take")
    expect(note).to_have_text("That would make a step wait for itself.")
    page.get_by_role("button", name="Output start of take").drag_to(
        page.get_by_role("button", name="Input text of shout")
    )
    page.get_by_label("loud is an output of the pipeline").check()
    page.get_by_label("Register loud as").fill("shouted")
    press(page, "Step take")
    page.get_by_label("Name", exact=True).fill("first_lines")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Step first_lines")).to_be_visible()
    expect(page.get_by_text("The pipeline is valid.")).to_be_visible()

    text = saved(page)
    assert yaml.safe_load(text)["jobs"]["shout"]["inputs"] == {"text": "${{parent.jobs.first_lines.outputs.start}}"}
    path = yard.write("pipeline.yml", text)
    assert yard("job validate -f pipeline.yml") == {"result": "Succeeded"}
    press(page, "Submit")
    steps = page.get_by_role("region", name="Steps").locator(".step")
    expect(steps).to_contain_text(["Completed", "Running"])
    yard.open("shout")
    expect(page.locator(".heading .status")).to_have_text("Completed")
    yard("data download -n shouted")
    assert (yard.root / "shouted/text").read_text() == "ONE\nTWO\n"

    page.get_by_role("link", name="Designer", exact=True).click()
    press(page, "New", "Discard")
    open_file(page, path)
    expect(page.get_by_role("button", name="Input text of shout")).to_be_visible()
    assert saved(page) == text
    press(page, "Submit")
    expect(steps).to_contain_text(["Reused", "Reused"])


def test_a_file_written_by_hand_keeps_what_the_designer_does_not_know(yard, designer):
    text = """
type: pipeline
tags: {version: 1.10, flag: "yes", note: "a: b\\n\\u2028é"}
jobs:
  inline: &step
    command: |
      echo ${{inputs.rate}} >${{outputs.note}}
    environment: host
    inputs: {rate: 007, part: 1.0, seed: 12345678901234567890}
    outputs: {note: {type: uri_file}}
    limits: {timeout: 60}
  shout:
    component: azureml:shout@latest
    inputs: {text: "${{parent.jobs.inline.outputs.note}}"}
"""
    open_file(designer, yard.write("hand.yml", text.replace("\n", "\r\n").encode("utf-16")))
    expect(designer.get_by_role("button", name="Output loud of shout")).to_be_visible()
    expect(designer.get_by_text("The pipeline is valid.")).to_be_visible()
    assert yaml.load(saved(designer), yaml.BaseLoader) == yaml.load(text, yaml.BaseLoader)

    for content, message in [("jobs: [", "bad.yml, line 1: this is not valid YAML"), ("command: x", "not a pipeline")]:
        open_file(designer, yard.write("bad.yml", content))
        expect(designer.get_by_role("alert")).to_contain_text(message, ignore_case=True)
    designer.reload()
    expect(designer.get_by_role("button", name="Step inline")).to_be_visible()
