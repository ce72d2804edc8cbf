"""Test the search and overview pages in headless Chromium."""

import base64
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from testkit.workspace import create_test_lake, query_rows, run_pipeline
from tests.web.support import open_page, serve_lake, update_settings
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision

TABLET = {"viewport": {"width": 768, "height": 1024}, "has_touch": True}
MARKUP = "<img src=x onerror=alert(1)>"
DISPATCH_FILE_SCRIPT = """([type, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([Uint8Array.from(atob(bytes), (c) => c.charCodeAt(0))], "given.jpg"));
    const event = type === "paste" ? new ClipboardEvent(type, {clipboardData: data, bubbles: true})
                                   : new DragEvent(type, {dataTransfer: data, bubbles: true});
    document.body.dispatchEvent(event);
}"""
expect.set_options(timeout=30_000)


def dispatch_file(page, event_type, content):
    page.evaluate(DISPATCH_FILE_SCRIPT, [event_type, base64.b64encode(content).decode()])


def fits_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_search_page_from_upload_to_accepted_candidate(browser, mutable_client, tmp_path):
    photo = draw_photo(tmp_path / "two.tif", ["Amber Pipwick", "Blue Tindle"], 1, size=(640, 480), close_up=False)
    with open_page(browser, f"{mutable_client.url}/search") as page:
        page.set_input_files("input[type=file]", photo.path)
        expect(page.locator(".result")).to_have_count(20)
        page.wait_for_function("() => document.querySelector('.boxes img').naturalWidth === 640")

        frame = page.locator(".boxes img").bounding_box()
        for bird in photo.birds:
            x, y, w, h = bird.box
            page.mouse.move(frame["x"] + x * frame["width"], frame["y"] + y * frame["height"])
            page.mouse.down()
            page.mouse.move(frame["x"] + (x + w) * frame["width"], frame["y"] + (y + h) * frame["height"], steps=3)
            with page.expect_response("**/search") as answer:
                page.mouse.up()
            assert answer.value.json()["box"] == pytest.approx(bird.box, abs=0.01)
            expect(page.locator(".candidates h3").first).to_have_text(answer.value.json()["candidates"][0]["species"])

        page.select_option("[name=species]", "Rosy Fenwhistle")
        expect(page.locator(".result strong").first).to_have_text("Rosy Fenwhistle")
        page.fill("[name=until]", "2001-01-01")
        page.get_by_role("button", name="Clear the filters").click()
        expect(page.locator(".result")).to_have_count(20)

        page.locator(".result").nth(1).press("Enter")
        expect(page.locator("dialog .crop img")).to_have_count(2)
        page.keyboard.press("ArrowRight")
        expect(page.locator("dialog")).to_contain_text("3 of 20")
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Compare").first.click()
        expect(page.locator("dialog .crop img")).to_have_count(3)
        with page.expect_response("**/api/usage"):
            page.get_by_text("It is this one").first.click()

    usage = mutable_client.get("/api/usage").json()
    assert ([rank["clicked"] for rank in usage["ranks"][:4]], usage["converted"]) == ([0, 1, 1, 0], 1)


def test_paste_drop_and_keyboard_on_a_tablet(browser, mutable_client, query_photo):
    with open_page(browser, f"{mutable_client.url}/search", **TABLET) as page:
        expect(page.get_by_text("Drop or paste a photo")).to_be_visible()
        dispatch_file(page, "drop", b"not a photo")
        expect(page.get_by_role("alert")).to_contain_text(re.compile("given.jpg: .*not a photo"))
        dispatch_file(page, "paste", query_photo.read_bytes())
        expect(page.locator(".candidates h3").first).to_have_text("Amber Pipwick")
        assert fits_viewport(page)

        with page.expect_response("**/search") as answer:
            for key in ("ArrowRight", "ArrowRight", "Shift+ArrowDown", "Enter"):
                page.locator(".boxes").press(key)
        assert answer.value.json()["box"] == [0.32, 0.3, 0.4, 0.42]
        heights = page.locator(".button:visible").evaluate_all(
            "buttons => buttons.map((button) => button.offsetHeight)"
        )
        assert min(heights) >= 44


def test_comparison_shows_marked_parts_of_both_crops(browser, mutable_client):
    crops = query_rows(mutable_client.lake, "FROM crops JOIN labels USING (crop_id) WHERE species = 'Amber Pipwick'")
    for crop in crops:
        box = tuple(map(crop.get, "xywh"))
        parts = {
            name: [box[0] + box[2] * fraction, box[1] + box[3] / 2] for name, fraction in [("eye", 0.2), ("wing", 0.6)]
        }
        value = {"species": "Amber Pipwick", "parts": parts}
        mutable_client.lake.decisions.add(
            [Decision("label", crop["picture_id"], value, REVIEW_SOURCE, box=box, frame_ms=0)]
        )
    with open_page(browser, f"{mutable_client.url}/search?crop={crops[0]['crop_id']}") as page:
        page.locator(".result", has=page.locator("strong", has_text="Amber Pipwick")).first.click()
        expect(page.locator("dialog figcaption")).to_have_text(["Eye", "Wing", "Eye", "Wing"])


def test_search_page_shows_context_adjustments(browser, mutable_client):
    crop_ids = [row["crop_id"] for row in query_rows(mutable_client.lake, "FROM identifications ORDER BY probability")]
    answers = (mutable_client.post("/search", data={"crop_id": crop_id}).json() for crop_id in crop_ids)
    answer = next(answer for answer in answers if answer["context"])
    with open_page(browser, f"{mutable_client.url}/search?crop={answer['query']}") as page:
        expect(page.locator(".note.context").first).to_contain_text(answer["context"][0]["message"])


def test_overview_shows_totals_and_downloads_an_export(browser, mutable_client):
    summary = mutable_client.get("/api/overview/stations").json()
    with open_page(browser, f"{mutable_client.url}/overview", **TABLET) as page:
        species = {cell["species"] for cell in summary["cells"]}
        assert len(species - {None}) == 6
        expect(page.locator(".species tbody tr")).to_have_count(len(species))
        expect(page.locator(".species tbody th", has_text="Not identified")).to_have_count(int(None in species))
        expect(page.locator(".totals")).to_contain_text(
            f"{summary['unreviewed'] / summary['visits']:.0%}of visits unreviewed"
        )
        expect(page.locator(".run")).to_contain_text("could not be read")
        page.locator(".periods").press("ArrowRight")
        expect(page.locator(".readout")).to_contain_text("camera-days")
        assert fits_viewport(page)
        with page.expect_download() as download:
            page.get_by_role("button", name=re.compile("^Visits CSV")).click()
        assert download.value.suggested_filename == "visits.csv"
        assert "Blue Tindle" in download.value.path().read_text(encoding="utf-8")


def test_pages_use_configured_words_and_escape_user_text(browser, tmp_path, query_photo):
    lake = create_test_lake(
        tmp_path / "shop", "words.subject=garment", "words.subjects=garments", "words.species=category"
    )
    with serve_lake(lake) as client, open_page(browser, f"{client.url}/search") as page:
        expect(page.get_by_text("Nothing is searchable yet")).to_be_visible()
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_text("Nothing has been added yet")).to_be_visible()

        draw_photo(tmp_path / "card" / "a.jpg", "Blue Tindle", 1)
        lake.batches.add(tmp_path / "card", MARKUP, station=MARKUP)
        run_pipeline(lake)
        lake.decisions.add(
            [Decision("label", query_rows(lake, "FROM crops")[0]["picture_id"], {"species": "<b>Hat"}, REVIEW_SOURCE)]
        )
        run_pipeline(lake)
        update_settings(
            client, "words.species_plural=categories", "words.attributes=[]", f"words.title='\"><b>{MARKUP}'"
        )
        page.reload()
        expect(page.locator(".species")).to_contain_text(MARKUP)
        expect(page.locator(".species tbody th")).to_have_text("<b>Hat")
        texts = [page.inner_text("body")]
        page.get_by_role("link", name="Search").click()
        page.set_input_files(
            "input[type=file]", {"name": MARKUP, "mimeType": "image/jpeg", "buffer": query_photo.read_bytes()}
        )
        page.locator(".result").click()
        expect(page.locator("dialog")).to_contain_text(MARKUP)
        assert not page.locator("b, img[src=x]").count()
        texts.append(page.inner_text("body"))
    assert all("garment" in text and "ategories" in text for text in texts)
    assert not re.search("(?i)bird|sex", " ".join(texts))


def test_sign_in_by_link_and_api_page_without_external_requests(browser, station_lake, query_photo):
    token = "0123456789abcdef"
    with (
        serve_lake(station_lake, token) as client,
        open_page(browser, f"{client.url}/docs#token=wrong", **TABLET) as page,
    ):
        expect(page.get_by_role("alert")).to_contain_text("not the token")
        page.goto(f"{client.url}/search#token={token}")
        expect(page.get_by_text("Drop or paste a photo")).to_be_visible()
        assert token not in page.url
        page.get_by_role("link", name="API").click()
        page.locator(".opblock-summary").first.click()
        page.get_by_text("Try it out").click()
        page.set_input_files("input[type=file]", query_photo)
        page.get_by_text("Execute").click()
        expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")


def test_other_origin_cannot_embed_a_crop_or_post(browser, mutable_client, tmp_path):
    crop = query_rows(mutable_client.lake, "FROM crops WHERE status = 'kept'")[0]["crop_id"]
    script = """async ([url, crop]) => {
        const body = JSON.stringify({search: "a", action: "shown", items: [{rank: 1}]});
        await fetch(`${url}/api/usage`, {method: "POST", mode: "no-cors", body: new Blob([body])}).catch(() => {});
        const image = Object.assign(new Image(), {src: `${url}/media/crops/${crop}`});
        return image.decode().then(() => "shown", () => "blocked");
    }"""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as other_server:
        threading.Thread(target=other_server.serve_forever, daemon=True).start()
        with open_page(browser, f"http://127.0.0.1:{other_server.server_port}/") as page:
            assert page.evaluate(script, [mutable_client.url, crop]) == "blocked"
            assert mutable_client.get("/api/usage").json()["searches"] == 0
            page.goto(f"{mutable_client.url}/search")
            assert page.evaluate(script, [mutable_client.url, crop]) == "shown"
        other_server.shutdown()
