"""A first run connects only to the model hub, which is a loopback server here."""

import hashlib
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path

import pytest

from testkit.workspace import BIN_DIRECTORY
from tests.maintenance.make_lake import SMALL_SIZE, SPECIES_NAMES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.models.hub import download_hub_file

ENCODER = "deit_tiny_patch16_224.fb_in1k"


@pytest.fixture
def hub():
    weights = download_hub_file(f"timm/{ENCODER}", "model.safetensors").read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requested_paths.add(self.path)
            self.send_response(200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(weights).hexdigest())
            self.send_header("Content-Length", str(len(weights)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(weights)

        do_POST = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requested_paths = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_first_run_connects_only_to_model_hub(tmp_path, shared_data, hub):
    address, log = f"127.0.0.1:{hub.server_port}", tmp_path / "sockets.log"
    # Libraries disable telemetry if the environment names CI or pytest, or the home directory has an opt-out.
    environment = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT", "OMP_WAIT_POLICY") if name in os.environ}
    environment |= dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA"), str(tmp_path))
    environment |= {"HF_ENDPOINT": f"http://{address}", "ALLOWED_ADDRESS": address, "SOCKET_LOG": str(log)}
    environment["PYTHONPATH"] = str(Path(__file__).with_name("socket_audit"))

    def run_audited(*arguments):
        """Run a command, and return its output, the number of audited processes and the addresses that they tried."""
        log.write_text("")
        command = [BIN_DIRECTORY / "vsfg", "-w", "station", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout + result.stderr
        events = [line.split(" ", 1)[1] for line in log.read_text().splitlines()]
        return result.stdout, events.count("started"), set(events) - {"started"}

    rows = ["path,species,x,y,w,h"]
    for name, index in product(SPECIES_NAMES[:2], range(5)):
        photo = draw_photo(tmp_path / "card" / f"{name} {index}.jpg", name, index, size=SMALL_SIZE)
        rows.append(",".join(map(str, (photo.path, name, *photo.birds[0].box))))
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    settings = [
        f"detector.weights={shared_data / 'weights/yolo11n.pt'}",
        f"encoder.name={ENCODER}",
        "encoder.image_size=64",
        "training.min_crops=4",
        "training.augment.views=1",
    ]

    assert not run_audited("init", "station", *(f"--set={setting}" for setting in settings))[2]
    _, process_count, addresses = run_audited("run", "card", "--labels", "labels.csv")
    assert process_count > 1
    assert addresses == {address}
    assert hub.requested_paths == {f"/timm/{ENCODER}/resolve/main/model.safetensors"}
    assert list(tmp_path.glob("station/data_lake/durable/models/trained-*/card.json"))
    output, _, addresses = run_audited("search", photo.path)
    assert SPECIES_NAMES[1] in output
    assert not addresses
