"""Helpers that build a small synthetic lake, serve it on loopback, and open its pages."""

import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from testkit.workspace import create_test_lake, run_pipeline
from vsfg_pipeline.demo.files import _write_boxes, _write_labels
from vsfg_pipeline.demo.station import STATION_PATTERN, draw_station
from vsfg_pipeline.formats.importer import import_labels
from vsfg_pipeline.lake.workspace import open_workspace
from vsfg_pipeline.stages.labels.import_report import ImportOptions
from vsfg_pipeline.web.app import create_app


def create_station_lake(root, *assignments):
    """Create a lake from `root`/card: six species at three stations, with true boxes and two unlabeled days."""
    lake = create_test_lake(root, "training.min_crops=100000", *assignments)
    photos = [photo for photo in draw_station(root / "card", visits=4, burst=2, unreadable=True) if photo.readable]
    lake.batches.add(root / "card", pattern=STATION_PATTERN)
    for write_file, name in ((_write_boxes, "boxes.json"), (_write_labels, "labels.csv")):
        write_file(root / name, photos, root)
        import_labels(lake, root / name, ImportOptions(batch="card"))
    run_pipeline(lake)
    return lake


@contextmanager
def serve_lake(lake, token=None):
    """Run a server and yield its httpx client. `client.service.refresh()` reloads without waiting for the next poll."""
    started = threading.Event()
    app = create_app(lake, token, on_ready=started.set)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        assert started.wait(300)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                client.url, client.lake, client.service = url, lake, app.state.service
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def open_page(browser, url, **context_options):
    """Yield a Playwright page. Fail on a script error, a content policy violation or a non-loopback request."""
    errors = []
    with browser.new_context(**{"viewport": {"width": 1366, "height": 850}} | context_options) as browser_context:
        page = browser_context.new_page()
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or errors.append(request.url))
        page.goto(url)
        yield page
    assert not errors


def post_search(client, photo, name="bird.jpg", **fields):
    content = photo if isinstance(photo, bytes) else photo.read_bytes()
    return client.post("/search", files={"image": (name, content)}, data=fields)


def update_settings(client, *assignments):
    open_workspace(client.lake.layout.root, assignments)
    client.service.refresh()
