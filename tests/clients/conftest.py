import os
import shutil
import tempfile

import pytest
from playwright.sync_api import expect, sync_playwright
from yard import REPOSITORY, TIMEOUT, Yard


def require(program):
    found = shutil.which(program)
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} is missing")
    return found


@pytest.fixture
def yard(monkeypatch):
    """It is also the home and the folder of this process's own client."""
    require("curl")
    with tempfile.TemporaryDirectory(prefix="runyard test ") as root:
        yard = Yard(root)
        for name in [name for name in os.environ if name.startswith(("RUNYARD_", "AZURE_DEFAULTS_"))]:
            monkeypatch.delenv(name)
        for name, value in yard.variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(root)
        yield yard
        yard.close()


@pytest.fixture
def serving(yard, monkeypatch):
    """With `environment: host`, runs find Azure's inference server and JupyterLab."""
    python = require(str(REPOSITORY / ".tools/python-serving/bin/python"))
    monkeypatch.setenv("PATH", os.path.dirname(python), prepend=os.pathsep)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT * 1000)
    # It can resolve no name, so nothing of the browser's own leaves the machine either.
    arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require("chromium"), args=arguments)


@pytest.fixture
def open_tab(browser):
    """Each tab is in a profile of its own. An exception or a breach of the content policy fails the test."""
    contexts, faults = [], []

    def open_tab(url, **options):
        contexts.append(browser.new_context(**{"viewport": {"width": 1360, "height": 900}, **options}))
        contexts[-1].set_default_timeout(TIMEOUT * 1000)
        tab = contexts[-1].new_page()
        tab.on("pageerror", lambda error: faults.append(error.stack))
        tab.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        tab.goto(url)
        return tab

    yield open_tab
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(yard, open_tab):
    """Signed in. `page.visit` goes to a view with no reload."""
    page = open_tab(yard.text("ui --print-url").strip())
    expect(page.get_by_role("heading", name="Runs")).to_be_visible()
    page.visit = lambda view: page.evaluate("view => location.hash = `#/default/${view}`", view)
    return page
