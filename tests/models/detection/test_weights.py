"""Downloading, identifying and resolving detector weights."""

import io
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from vsfg_pipeline.config import weights
from vsfg_pipeline.config.models import DetectorSettings, RuntimeSettings
from vsfg_pipeline.models.detection import get_detector_key, load_detector
from vsfg_pipeline.models.detection.detector import SinglePassDetector
from vsfg_pipeline.models.detection.network import DetectionNetwork
from vsfg_pipeline.utils.errors import VsfgError


def build_checkpoint_bytes():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.pkl", "weights" * 100)
    return buffer.getvalue()


@pytest.fixture
def release_server(tmp_path, monkeypatch):
    """A local mock of the release server. Set `body` to the response bytes, or to None to cause a timeout."""

    class ReleaseRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(self.path)
            if server.body is None:
                return time.sleep(1)
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.body)

    server = ThreadingHTTPServer(("127.0.0.1", 0), ReleaseRequestHandler)
    server.requested_paths, server.body, server.status = [], build_checkpoint_bytes(), 200
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("VSFG_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(weights, "RELEASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(weights, "MEGADETECTOR_RELEASE_URL", f"http://127.0.0.1:{server.server_port}/megadetector")
    yield server
    server.shutdown()
    server.server_close()


def test_official_weights_are_downloaded_once(release_server):
    assert weights.try_download_weights("yolo11n.pt")
    assert weights.try_download_weights("yolo11n.pt")
    assert weights.get_weights_path("yolo11n.pt").read_bytes() == release_server.body
    assert release_server.requested_paths == ["/yolo11n.pt"]


@pytest.mark.parametrize(("name", "variant"), [("megadetector", "sorrel"), ("megadetector-larch", "larch")])
def test_megadetector_is_downloaded_by_name_from_its_own_release(release_server, name, variant):
    assert weights.get_weights_path(name).read_bytes() == release_server.body
    assert release_server.requested_paths == [f"/megadetector/md_v1000.0.0-{variant}.pt"]


@pytest.mark.parametrize(
    ("name", "expected_animal_scores"), [("megadetector", [0.9, 0.2, 0.167]), ("a.pt", [0.9, 0.3, 0.25])]
)
def test_megadetector_threshold_maps_to_the_keep_score_for_animals_only(name, expected_animal_scores):
    columns = [(0.1, 0.9, 0), (0.3, 0.3, 0), (0.5, 0.25, 0), (0.7, 0, 0.25)]
    output = np.array([(x, 0.5, 0.1, 0.1, animal, person, 0) for x, animal, person in columns], np.float32).T
    network = DetectionNetwork(SimpleNamespace(run=lambda _: output), ["animal", "person", "vehicle"], side=64)
    (detections,) = SinglePassDetector(network, DetectorSettings(weights=name)).detect(
        [Image.new("RGB", (64, 64), "gray")]
    )
    assert [detection.score for detection in sorted(detections)] == [*expected_animal_scores, 0.25]


@pytest.mark.parametrize(
    ("status", "body"),
    [(403, b""), (200, b"<html>Sign in</html>"), (200, build_checkpoint_bytes()[:200]), (200, None)],
    ids=["refused", "login page", "truncated", "timeout"],
)
def test_failed_download_returns_false_and_is_not_cached(release_server, monkeypatch, status, body):
    release_server.status, release_server.body = status, body
    with monkeypatch.context() as patch:
        patch.setattr(weights, "DOWNLOAD_TIMEOUT_SECONDS", 0.2)
        assert not weights.try_download_weights("yolo11n.pt")
    release_server.status, release_server.body = 200, build_checkpoint_bytes()
    assert weights.try_download_weights("yolo11n.pt")


def test_unavailable_weights_raise_without_fallback_detector(release_server):
    release_server.status = 403
    with pytest.raises(VsfgError, match=r"yolo11s\.pt.*detector\.weights"):
        load_detector(DetectorSettings(weights="yolo11s.pt"), RuntimeSettings())


def test_detector_key_depends_on_content_and_settings_but_not_path(tmp_path):
    def get_key(name, **settings):
        return get_detector_key(DetectorSettings(weights=str(tmp_path / name), **settings))

    for name in ("a.pt", "b.pt"):
        (tmp_path / name).write_bytes(b"one")
    assert get_key("a.pt") == get_key("b.pt") != get_key("a.pt", classes=("bird",))
    (tmp_path / "b.pt").write_bytes(b"other")
    assert get_key("a.pt") != get_key("b.pt")


def test_only_file_paths_are_resolved_to_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "owls.pt").touch()
    assert weights.resolve_weights_name("models/owls.pt") == str((tmp_path / "models" / "owls.pt").resolve())
    names = ["yolo11n.pt", "rtdetr-l.pt", "facebook/detr-resnet-50", "none"]
    assert [weights.resolve_weights_name(name) for name in names] == names


@pytest.mark.parametrize(("name", "message"), [("yolo11n", "official name such as"), ("gone.pt", "do not exist")])
def test_invalid_weights_name_error_explains_valid_values(name, message):
    with pytest.raises(VsfgError, match=message):
        get_detector_key(DetectorSettings(weights=name))
