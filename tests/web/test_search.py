import asyncio
import io
import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image

from testkit.workspace import BIN_DIRECTORY, find_free_port, run_cli, run_pipeline, wait_until
from tests.web.support import post_search, update_settings
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.web.batching import MAX_BATCH_SIZE, WORKER_COUNT, RequestBatcher
from vsfg_pipeline.web.jobs import MAX_PENDING_JOBS


def start_job(client, *photos, **fields):
    return client.post("/jobs", files=[("images", (name, content)) for name, content in photos], data=fields)


def wait_for_job(client, response):
    assert response.status_code == 202, response.text
    return wait_until(lambda: (job := client.get(response.headers["location"]).json())["status"] == "done" and job, 60)


@pytest.fixture
def search_gate(mutable_client, monkeypatch):
    """An event on which every search blocks until it is set."""
    update_settings(mutable_client, "service.queue=3")
    gate, searcher = threading.Event(), mutable_client.service.searcher
    original_search = searcher.search
    monkeypatch.setattr(searcher, "search", lambda queries: gate.wait(60) and original_search(queries))
    yield gate
    gate.set()


@pytest.mark.slow
def test_served_search_matches_the_cli_output(station_lake, query_photo):
    port, root = find_free_port(), station_lake.layout.root
    with subprocess.Popen(
        [BIN_DIRECTORY / "vsfg", "-w", root, "serve", "--port", str(port)], stdout=subprocess.PIPE
    ) as server:
        try:
            cli_answer = json.loads(run_cli("-w", root, "search", query_photo, "--json").stdout)
            assert any(f"http://127.0.0.1:{port}/".encode() in line for line in server.stdout)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client:
                http_answer = post_search(client, query_photo).json()
        finally:
            server.terminate()
    assert http_answer == cli_answer | {"query": "bird.jpg"}
    assert http_answer["candidates"][0]["species"] == "Amber Pipwick"
    assert len(http_answer["results"]) == 5 and {"path", "similarity"} <= http_answer["results"][0].keys()


def test_form_fields_reach_the_query(client, query_photo):
    response = post_search(client, query_photo, k=3, species=["Blue Tindle", "Masked Tindle"], station="north-feeder")
    results = response.json()["results"]
    assert results and {(row["station"], row["species"][-6:]) for row in results} == {("north-feeder", "Tindle")}
    assert post_search(client, query_photo, until="2001-01-01").json()["results"] == []
    assert post_search(client, query_photo, box="0.1, 0.2, 0.5, 0.6").json()["box"] == [0.1, 0.2, 0.5, 0.6]
    assert len(client.post("/search?k=7", files={"image": query_photo.read_bytes()}).json()["results"]) == 7
    assert (
        post_search(client, query_photo, box="", since="", species="", text="").json()
        == post_search(client, query_photo).json()
    )
    by_id = client.post("/search", data={"crop_id": results[0]["crop_id"]}).json()
    assert by_id["candidates"][0]["species"] == results[0]["species"]


@pytest.mark.parametrize(
    ("fields", "field_name"),
    [
        ({"k": -1}, "k"),
        ({"box": "1,2,3"}, "box"),
        ({"box": "nan,0,1,1"}, "box"),
        ({"box": "2,2,1,1"}, "box"),
        ({"since": "yesterday"}, "since"),
        ({"specis": "x"}, "specis"),
        ({"text": "and a photo"}, "text"),
    ],
)
def test_invalid_field_error_names_the_field(client, query_photo, fields, field_name):
    response = post_search(client, query_photo, **fields)
    assert response.status_code in (400, 422)
    assert field_name in response.json()["detail"]


def test_missing_corrupt_or_duplicate_image_is_rejected(client, query_photo):
    photo = query_photo.read_bytes()
    assert "`image`" in client.post("/search").json()["detail"]
    assert client.post("/search", data={"image": str(query_photo)}).status_code == 422
    assert client.post("/search", data={"crop_id": "none"}).status_code == 404
    assert "/jobs" in client.post("/search", files=[("image", photo), ("image", photo)]).json()["detail"]
    truncated = post_search(client, photo[: len(photo) // 2])
    assert truncated.status_code == 422 and re.match("bird.jpg: .*(damaged|corrupt)", truncated.json()["detail"])


def test_text_search_error_names_the_setting_that_enables_it(client):
    answer = client.post("/search", data={"text": "a blue bird"})
    assert answer.status_code == 409 and "search.description.enabled" in answer.json()["detail"]


def test_preview_applies_exif_orientation(client):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (60, 20)).save(photo := io.BytesIO(), "TIFF", exif=exif)
    preview = Image.open(io.BytesIO(client.post("/search/preview", files={"image": photo.getvalue()}).content))
    assert (preview.format, preview.size) == ("JPEG", (20, 60))


def test_job_answers_in_order_and_reports_an_unreadable_photo(client, query_photo):
    photos = [(f"{number}.jpg", b"text" if number == 2 else query_photo.read_bytes()) for number in range(6)]
    answers = wait_for_job(client, start_job(client, *photos, k=2))["answers"]
    assert [(row["query"], bool(row["error"])) for row in answers] == [(name, name == "2.jpg") for name, _ in photos]
    assert answers[5] == post_search(client, query_photo, "5.jpg", k=2).json()


def test_jobs_are_bounded_and_expire(mutable_client, query_photo):
    photo = ("a.jpg", query_photo.read_bytes())
    update_settings(mutable_client, "service.job_photos=2", "service.upload_megabytes=0.1")
    assert start_job(mutable_client, photo, photo, photo).status_code == 413
    for _ in range(MAX_PENDING_JOBS):
        assert (
            start_job(mutable_client, photo, ("big.jpg", b"x" * 200_000))
            .json()["detail"]
            .startswith("big.jpg is larger")
        )
    job = wait_for_job(mutable_client, start_job(mutable_client, photo))
    update_settings(mutable_client, "service.job_minutes=0.000001")
    assert mutable_client.get(f"/jobs/{job['id']}").status_code == 404


def test_overload_returns_429_and_admitted_requests_complete(mutable_client, search_gate, query_photo):
    with ThreadPoolExecutor(3) as pool:
        admitted = [pool.submit(post_search, mutable_client, query_photo) for _ in range(3)]
        wait_until(lambda: mutable_client.get("/health").json()["queued"] == 3, 60)
        jobs = [start_job(mutable_client, ("a.jpg", query_photo.read_bytes())) for _ in range(MAX_PENDING_JOBS + 1)]
        for response in (post_search(mutable_client, query_photo), jobs.pop()):
            assert response.status_code == 429 and int(response.headers["retry-after"]) >= 1
        search_gate.set()
        assert [future.result().status_code for future in admitted] == [200] * 3
    assert wait_for_job(mutable_client, jobs[-1])["answers"][0]["results"]
    assert post_search(mutable_client, query_photo).status_code == 200


def test_batches_never_mix_generations_and_failures_are_isolated():
    gate, batches = threading.Event(), []

    def create_batch_function(name):
        def process_batch(items):
            gate.wait(60)
            batches.append({generation == name for generation, _ in items} | {len(items) + 1})
            return [(name, 1 / number) for _, number in items]

        return process_batch

    async def submit_all():
        functions, batcher = {name: create_batch_function(name) for name in ("old", "new")}, RequestBatcher()
        futures = [batcher.submit(functions[name], (name, number)) for name, number in items]
        gate.set()
        results = await asyncio.gather(*futures, return_exceptions=True)
        batcher.close()
        return results

    items = [(name, number) for name in ("old", "new") for number in range(-3 * WORKER_COUNT * MAX_BATCH_SIZE, 3)]
    for (name, number), result in zip(items, asyncio.run(submit_all()), strict=True):
        assert result == (name, 1 / number) if number else isinstance(result, ZeroDivisionError)
    assert not any(False in batch for batch in batches)
    assert max(map(max, batches)) == MAX_BATCH_SIZE + 1


@pytest.mark.slow
def test_generation_swap_causes_no_failed_or_mixed_answer(mutable_client, query_photo, tmp_path):
    lake, stop_event = mutable_client.lake, threading.Event()
    old = post_search(mutable_client, query_photo).json()

    def search_repeatedly():
        answers = []
        while not stop_event.wait(0.05):
            answers.append(post_search(mutable_client, query_photo))
        return answers

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(search_repeatedly) for _ in range(2)]
        try:
            draw_photo(tmp_path / "night" / "new.jpg", "Amber Pipwick", "visitor")
            lake.batches.add(tmp_path / "night")
            run_cli("-w", lake.layout.root, "config", "encoder.image_size=64")
            run_pipeline(lake)
            newest = read_manifest(lake.layout, "search_catalog").version
            wait_until(lambda: mutable_client.get("/health").json()["generation"] == newest, 120)
        finally:
            stop_event.set()
    new = post_search(mutable_client, query_photo).json()
    assert new["model"] != old["model"] and new["results"][0]["path"].endswith("new.jpg")
    answers = [answer for future in clients for answer in future.result()]
    assert answers and all(answer.status_code == 200 and answer.json() in (old, new) for answer in answers)


def test_corrupt_generation_leaves_the_previous_one_serving(mutable_client, query_photo):
    layout, before = mutable_client.lake.layout, post_search(mutable_client, query_photo).json()
    read_manifest(layout, "search_catalog").get_path(layout, "entries.parquet").write_bytes(b"")
    update_settings(mutable_client, "service.queue=5")
    assert re.search("damaged|corrupt", mutable_client.get("/health").json()["problem"])
    assert post_search(mutable_client, query_photo).json() == before
