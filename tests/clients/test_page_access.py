"""Signing in, roles, and keeping other sites out."""

import base64
import json
import urllib.parse

from playwright.sync_api import expect
from yard import wait_for


def token_of(yard, name, role):
    yard(f"user create -n {name} --role {role}")
    return yard(f"token create --user {name}")


def test_a_link_signs_in_once_and_signing_out_revokes_its_token(yard, open_tab):
    link = yard.text("ui --print-url").strip()
    assert yard.token not in link
    page = open_tab(link)
    expect(page.get_by_role("heading", name="Runs")).to_be_visible()
    assert "ticket" not in page.url and page.context.cookies() == []
    expect(open_tab(link).get_by_role("alert")).to_contain_text("has been used")

    page.goto(yard.text("ui --print-url").strip())
    page.wait_for_url(lambda url: "ticket" not in url)
    assert [token["description"] for token in yard("token list")] == ["the web page"]
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert yard("token list") == []


def test_web_opens_the_new_runs_page(yard, open_tab):
    browser = yard.write("browser", '#!/bin/sh\necho "$1" >"$GATES/link.new" && mv "$GATES/link.new" "$GATES/link"')
    browser.chmod(0o755)
    yard.variables["BROWSER"] = str(browser)
    yard("job create -n shown --web", yard.program("true"))
    wait_for("the browser to be started", (yard.root / "link").exists)
    expect(open_tab((yard.root / "link").read_text().strip()).get_by_role("heading", name="shown")).to_be_visible()


def test_a_viewer_sees_but_cannot_change_and_is_signed_out_when_their_token_is_revoked(yard, open_tab):
    yard.submit("theirs", "echo up; gate never")
    made = token_of(yard, "ana", "viewer")
    page = open_tab(f"{yard.url}/#/default/runs/theirs")
    for given in ["wrong", made["login"]]:
        page.get_by_label("Or paste a token").fill(given)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("not valid" if given == "wrong" else "Running")
    expect(page.get_by_role("button", name="Cancel").or_(page.get_by_role("button", name="Rerun"))).to_have_count(0)

    bearer = {"authorization": f"Bearer {made['token']}"}
    assert yard.http("/ui/call/Runs/CancelRun", b'{"name": "theirs"}', **bearer)[0] == 403
    assert yard("audit --query [0].[user,action,outcome]") == ["ana", "CancelRun", "denied"]
    yard("workspace create -n other")
    assert yard.http("/ui/call/Views/SearchRuns", b'{"workspace": "other"}', **bearer)[0] == 403
    form = {"token": made["token"], "call": "Runs/ReadLog", "request": '{"workspace": "other", "name": "x"}'}
    assert yard.http("/ui/download", urllib.parse.urlencode(form).encode())[0] == 403

    yard(f"token revoke --id {made['id']}")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_other_sites_and_other_names_are_refused(yard):
    yard.start_scheduler()
    call, bearer = "/ui/call/People/WhoAmI", {"authorization": f"Bearer {yard.token}"}
    port = yard.url.rpartition(":")[2]
    assert yard.http(call, b"{}", origin=yard.url, **bearer)[0] == 200
    assert [yard.http(path, b"{}")[0] for path in [call, "/ui/download", "/ui/sign-in"]] == [401] * 3
    for origin in ["http://other.invalid", "http://127.0.0.1:1", "null"]:
        status, headers, _ = yard.http(call, b"{}", origin=origin, **bearer)
        assert (status, headers["access-control-allow-origin"]) == (403, None)
    assert [yard.http("/", host=f"{name}:{port}")[0] for name in ["localhost", "rebound.invalid"]] == [200, 421]
    assert (
        yard.http(call, b"{}", host=f"rebound.invalid:{port}", origin=f"http://rebound.invalid:{port}", **bearer)[0]
        == 421
    )
    policy = yard.http("/")[1]["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_a_file_that_the_scheduler_reads_cannot_name_the_schedulers_own_files(yard):
    yard.start_scheduler()
    there, absent = yard.write("secret.yml", "hunter2: [1]"), yard.root / "absent.yml"
    for path in map(str, [there, absent]):
        for keys in [
            {"code": path},
            {"environment": {"conda_file": path}},
            {"environment": f"file:{path}"},
            {"environment": {"conda_file": {"dependencies": [{"pip": [f"-r {path}"]}]}}},
            {"inputs": {"data": {"type": "uri_file", "path": path}}},
            {"component": path},
        ]:
            step = keys if "component" in keys else {"command": "true", "environment": "host", **keys}
            content = base64.b64encode(json.dumps({"type": "pipeline", "jobs": {"step": step}}).encode()).decode()
            reply = yard.call("Views/ReadJobFile", content=content)
            assert "job" not in reply and "cannot be reached from here" in reply["problem"]["message"], reply
