import json
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.stages.curation.support import AMBER, ROSY
from tests.web.support import open_page

expect.set_options(timeout=60_000)
MARKUP = '<b id="injected">Robin & "co"'


@contextmanager
def open_review_page(browser, client, queue, name="Ana", **context_options):
    state = {"origins": [{"origin": client.url, "localStorage": [{"name": "vsfg-observer", "value": name}]}]}
    with open_page(browser, f"{client.url}/review#{queue}", storage_state=state, **context_options) as page:
        page.wait_for_selector(".tile")
        yield page


def list_label_decisions(client):
    query = "SELECT * FROM decisions WHERE source = 'review' AND kind = 'label' AND retracted_at IS NULL ORDER BY id"
    return [json.loads(row["value"]) | dict(row) for row in client.lake.store.fetch_all(query)]


def wait_until_idle(page):
    expect(page.locator(".work")).to_have_attribute("aria-busy", "false")


def test_keyboard_labels_a_visit_after_the_observer_prompt_and_undoes_it(browser, client, ana):
    items, item_count = ana.list_items("recent"), ana.get_counts()["recent"]
    index, first = next((index, item) for index, item in enumerate(items) if item["context"])
    with open_review_page(browser, client, "", name="") as page:
        expect(page.locator("h1")).to_have_text("Last night")
        expect(page.locator(".candidates")).to_contain_text("This looks like no species named so far.")
        expect(page.locator(".candidates")).not_to_contain_text("%")
        for position in range(2, index + 2):
            page.keyboard.press("s")
            expect(page.locator(".position")).to_have_text(f"{position} of {item_count}")
            wait_until_idle(page)
        expect(page.locator(".candidates")).to_contain_text(first["context"][0]["message"])
        if page.locator(".pick[aria-pressed=false]").count():
            page.keyboard.press("a")
        page.keyboard.press("2")
        page.keyboard.type("Ana\n")
        expect(page.locator(".position")).to_have_text(f"{index + 1} of {item_count - 1}")
        expected = [(first["candidates"][1]["species"], "Ana")] * len(first["tiles"])
        assert [(decision["species"], decision["made_by"]) for decision in list_label_decisions(client)] == expected
        wait_until_idle(page)
        page.keyboard.press("z")
        expect(page.locator(".position")).to_have_text(f"{index + 1} of {item_count}")
        assert not list_label_decisions(client)


def test_touch_corrects_and_deselects_grid_tiles_and_user_text_is_escaped(browser, client, ana):
    tiles = ana.post("grid")["items"][0]["tiles"]
    tablet = {"viewport": {"width": 820, "height": 1100}, "has_touch": True, "is_mobile": True}
    with open_review_page(browser, client, "lookalikes", **tablet) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 820
        page.locator(".caption").first.tap()
        page.get_by_role("combobox").fill(MARKUP)
        page.get_by_role("option", name="Add").tap()
        expect(page.locator(".tile.done")).to_contain_text(MARKUP)
        wait_until_idle(page)
        page.locator(".pick").nth(1).tap()
        page.get_by_role("button", name="Confirm as captioned").tap()
        expect(page.locator(".tile")).to_have_count(1)
        expect(page.locator(".chips")).to_contain_text("injected")
        assert not page.locator("#injected").count()
    assert [decision["species"] for decision in list_label_decisions(client)] == [MARKUP] + [
        tile["suggestion"] for tile in tiles[2:]
    ]


def test_enter_alone_does_not_select_a_typo_correction(browser, client, ana):
    item_count = ana.get_counts()["unknowns"]
    with open_review_page(browser, client, "unknowns") as page:
        page.keyboard.type("nAmber Pipwcik\n")
        expect(page.get_by_role("option").first).to_contain_text("Did you mean")
        assert not list_label_decisions(client)
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.locator(".position")).to_have_text(f"1 of {item_count - 1}")
    assert [decision["species"] for decision in list_label_decisions(client)] == [AMBER]


def test_frame_editor_saves_a_drawn_box_with_count_attribute_and_part(browser, client):
    with open_review_page(browser, client, "boxless") as page:
        page.keyboard.press("Enter")
        page.wait_for_selector(".editor[style]")
        frame = page.locator(".boxes img").bounding_box()
        page.mouse.move(frame["x"] + 0.2 * frame["width"], frame["y"] + 0.3 * frame["height"])
        page.mouse.down()
        page.mouse.move(frame["x"] + 0.6 * frame["width"], frame["y"] + 0.7 * frame["height"], steps=3)
        page.mouse.up()
        page.get_by_role("button", name="Eye").click()
        page.locator(".closeup").click()
        page.get_by_label("Count").fill("2")
        page.get_by_label("Sex").select_option("male")
        page.get_by_role("button", name="Keep this box").click()
        expect(page.locator(".statements")).to_contain_text(f"Ana: {ROSY}, 2, male, eye")
        page.keyboard.press("Escape")
        expect(page.locator(".state h2")).to_have_text("All done here")
    (drawn,) = list_label_decisions(client)
    assert [drawn[field] for field in "xywh"] == pytest.approx([0.2, 0.3, 0.4, 0.4], abs=0.01)
    assert drawn["parts"] == {"eye": pytest.approx([0.4, 0.5], abs=0.01)}


def test_remaining_queues_are_answered_with_one_key(browser, client, ana, ben):
    tiles = ana.find_burst()["tiles"]
    ana.submit_labels(tiles, AMBER)
    ben.submit_labels(tiles, ROSY)
    keys = {"conflicts": "1", "doubts": "Enter", "spelling": "o", "pairs": "y", "static": "Enter", "empty": "Enter"}
    with open_review_page(browser, client, "recent") as page:
        for queue, key in keys.items():
            link = page.locator(f".queues a[href='#{queue}']")
            link.click()
            expect(link).to_have_attribute("aria-current", "true")
            before = link.inner_text()
            page.keyboard.press(key)
            expect(link).not_to_have_text(before, use_inner_text=True)
            wait_until_idle(page)


def test_offscreen_tiles_are_scrolled_into_view_before_a_decision(browser, client):
    with open_review_page(browser, client, "lookalikes", viewport={"width": 1366, "height": 560}) as page:
        page.keyboard.press("Enter")
        assert page.evaluate("scrollY") > 0 and not list_label_decisions(client)
        page.keyboard.press("Enter")
        expect(page.locator(".state h2")).to_have_text("All done here")


def test_withheld_picture_is_revealed_cleared_and_withheld_again_by_undo(browser, client, ana):
    (item,) = ana.list_items("people")
    frame_url = f"/media/frames/{item['tiles'][0]['picture_id']}"
    with open_review_page(browser, client, "recent") as page:
        page.get_by_role("link", name="People 1").click()
        expect(page.locator(".item-head h2")).to_contain_text("A person was detected")
        expect(page.get_by_role("button", name="No person")).to_be_disabled()
        assert not page.locator(".work img").count()
        page.get_by_role("button", name="Reveal").click()
        expect(page.locator(".tile .hint")).to_be_visible()
        assert client.get(frame_url).status_code == 403
        wait_until_idle(page)
        page.keyboard.press("x")
        expect(page.locator(".state h2")).to_have_text("All done here")
        assert client.get(frame_url).status_code == 200
        wait_until_idle(page)
        page.keyboard.press("z")
        expect(page.locator(".state h2")).to_have_text("Hidden")
        assert client.get(frame_url).status_code == 403
        wait_until_idle(page)
        page.keyboard.press("p")
        expect(page.locator(".state h2")).to_have_text("All done here")
    assert client.get(frame_url).status_code == 403 and ana.get_counts()["people"] == 0
