"""The log viewer."""

from playwright.sync_api import expect


def rows(page):
    return page.get_by_role("log").locator("> div")


def test_colours_and_progress_bars_look_as_in_a_terminal(yard, page):
    pieces = [
        r"\033[31mred\033[0m \033[38;2;1;2;3mexact\033[m\n10%%\r100%% done\033[K\r\n",
        r"outer 1\ninner 1\033[A\router 2\n\rinner 2\n\033]0;title\007\377 \303",
    ]
    yard.submit("bars", f"printf '{''.join(pieces)}'; gate go; printf '\\251 \\033[3'; gate more; printf '2mgreen\\n'")
    page.visit("runs/bars/log")
    expect(rows(page)).to_have_text(["red exact", "100% done", "outer 2", "inner 2", "\ufffd"])
    expect(page.get_by_text("exact")).to_have_css("color", "rgb(1, 2, 3)")
    yard.open("go")
    expect(rows(page).nth(4)).to_have_text("\ufffd é")
    yard.open("more")
    expect(page.get_by_text("green")).to_have_css("color", "rgb(86, 211, 100)")


def test_a_long_log_is_searched_and_scrolled_with_only_a_part_on_the_page(yard, page):
    # Longer than one call searches.
    yard.complete("long", "echo Needle one; seq 9000000; echo NEEDLE two; seq 9000001 9100000")
    page.visit("runs/long/log")
    log, search = page.get_by_role("log"), page.get_by_label("Search the log")
    expect(log.get_by_text("9100000", exact=True)).to_be_in_viewport()

    search.fill("needle")
    for button, found in [
        ("Next", "Needle one"),
        ("Next", "NEEDLE two"),
        ("Next", "Needle one"),
        ("Previous", "NEEDLE two"),
    ]:
        page.get_by_role("button", name=f"{button} match").click()
        expect(log.locator(".found")).to_have_text(found)
        expect(log.locator(".found mark")).to_be_in_viewport()
    search.fill("absent")
    search.press("Enter")
    expect(page.get_by_role("search")).to_contain_text("Not found")

    page.get_by_label("Place in the log").fill("500")
    expect(log).not_to_contain_text("NEEDLE")
    for key, edge in [("Home", rows(page).first)] * 3 + [("End", rows(page).nth(-2))] * 4:
        before = edge.inner_text()
        log.evaluate("(log, key) => log.scrollTop = key === 'Home' ? 0 : log.scrollHeight", key)
        expect(edge).not_to_have_text(before)
        numbers = [int(text) for text in rows(page).all_inner_texts()[:-1]]
        assert numbers == list(range(numbers[0], numbers[0] + len(numbers))) and len(numbers) < 10_000

    page.get_by_role("button", name="Follow").click()
    expect(log.get_by_text("9100000", exact=True)).to_be_in_viewport()


def test_a_match_is_found_across_the_pieces_in_which_a_log_is_searched(yard):
    yard.complete("edge", "head -c 1048573 /dev/zero; printf needle; head -c 1048573 /dev/zero")
    for offset, backwards in [(0, False), (1 << 40, True), (1048573, False), (1048574, True)]:
        reply = yard.call(
            "Views/SearchLog", text="Needle", backwards=backwards, **{"from": {"run": "edge", "offset": offset}}
        )
        assert (reply["found"], reply["offset"]) == (True, 1048573)
