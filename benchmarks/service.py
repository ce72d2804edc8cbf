"""Compares `vsfg serve` with the plain script behind Flask: latency, throughput and memory with a large index.

python -m benchmarks.service WORKSPACE PHOTO_DIRECTORY --weights ../shared/data/weights/yolo11n.pt

The photos are real. Both indexes are synthetic: vectors sampled around each system's real embeddings. The servers run
sequentially on 127.0.0.1, on the same machine as the clients.
"""

import argparse
import io
import logging
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import psutil
from PIL import Image
from tabulate import tabulate

from testkit.workspace import find_free_port
from vsfg_pipeline.lake.scan import list_photos

HOST = "127.0.0.1"
CLIENT_COUNT = 8
PHOTO_COUNT = 48
STARTUP_TIMEOUT_SECONDS = 600
MEMORY_SAMPLE_COUNT = 10


class RunningServer(NamedTuple):
    client: httpx.Client
    process: psutil.Process

    def measure_request(self, photo: bytes) -> float:
        start_time = time.perf_counter()
        response = self.client.post("/search", files={"image": ("bird.jpg", photo)}).raise_for_status()
        if len(response.json()["results"]) != 5:
            raise SystemExit(f"Expected 5 results in the response: {response.text}")
        return time.perf_counter() - start_time

    def send_concurrently(self, photos: Sequence[bytes]) -> None:
        with ThreadPoolExecutor(CLIENT_COUNT) as clients:
            list(clients.map(self.measure_request, photos))


def serve_baseline(weights: Path, photos: Sequence[Path], count: int, port: int) -> None:
    import faiss
    import flask

    from benchmarks.plain_script import PlainScript

    script, rng = PlainScript(weights), np.random.default_rng(0)
    real_vectors = script.embed_queries(photos[:16])
    index = faiss.IndexFlatIP(real_vectors.shape[1])
    while size := min(count - index.ntotal, 10_000):
        vectors = rng.choice(real_vectors, size) + 0.02 * rng.standard_normal((size, real_vectors.shape[1]), np.float32)
        faiss.normalize_L2(vectors)
        index.add(vectors)
    app = flask.Flask(__name__)

    @app.post("/search")
    def handle_search() -> dict[str, object]:
        (similarities,), (ids,) = index.search(script.embed_queries([flask.request.files["image"].stream]), 5)
        hits = zip(ids, similarities.tolist(), strict=True)
        return {"results": [{"path": f"{id_}.jpg", "similarity": similarity} for id_, similarity in hits]}

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app.run(HOST, port)


def serve_vsfg(root: Path, port: int) -> None:
    from vsfg_pipeline.lake.lake import Lake
    from vsfg_pipeline.web.server import run_server

    run_server(Lake(root), HOST, port)


@contextmanager
def start_server(serve: Callable[[int], None]) -> Iterator[RunningServer]:
    port = find_free_port()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=[port])
    process.start()
    try:
        with httpx.Client(base_url=f"http://{HOST}:{port}", timeout=STARTUP_TIMEOUT_SECONDS, trust_env=False) as client:
            for _ in range(STARTUP_TIMEOUT_SECONDS):
                with suppress(httpx.ConnectError):
                    client.get("/health")
                    break
                process.join(1)
                if process.exitcode is not None:
                    raise SystemExit(f"The server exited with code {process.exitcode} during start-up.")
            yield RunningServer(client, psutil.Process(process.pid))
    finally:
        process.terminate()
        process.join()


def measure_speed(server: RunningServer, photos: Sequence[bytes], round_count: int) -> dict[str, float]:
    server.send_concurrently(photos[:CLIENT_COUNT])
    latency = statistics.median(map(server.measure_request, photos))
    psutil.cpu_percent()
    start_time, cpu_start = time.perf_counter(), sum(server.process.cpu_times()[:2])
    server.send_concurrently(uploads := [*photos] * round_count)
    seconds, cpu_seconds = time.perf_counter() - start_time, sum(server.process.cpu_times()[:2]) - cpu_start
    total_cores = psutil.cpu_percent() / 100 * psutil.cpu_count()
    return {
        "Median ms, one client": 1000 * latency,
        f"Requests per second, {CLIENT_COUNT} clients": len(uploads) / seconds,
        "Server's CPU ms per request": 1000 * cpu_seconds / len(uploads),
        "Cores that the server used": cpu_seconds / seconds,
        "Cores that clients and other programs used": total_cores - cpu_seconds / seconds,
        "Resident MB": server.process.memory_info().rss / 1e6,
    }


def print_memory_growth(server: RunningServer, photos: Sequence[Path], request_count: int) -> None:
    thumbnails = []
    for path in photos:
        (image := Image.open(path).convert("RGB")).thumbnail((160, 160))
        image.save(jpeg := io.BytesIO(), "JPEG")
        thumbnails.append(jpeg.getvalue())
    upload_cycle, requests_per_sample = cycle(thumbnails), request_count // MEMORY_SAMPLE_COUNT
    for sample_number in range(1, MEMORY_SAMPLE_COUNT + 1):
        server.send_concurrently(list(islice(upload_cycle, requests_per_sample)))
        megabytes = server.process.memory_info().rss / 1e6
        print(f"After {sample_number * requests_per_sample:,} small photos: {megabytes:.0f} MB", flush=True)


def main() -> None:
    from benchmarks.large_lake import fill_lake, finish_lake

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="A labelled, built workspace: the large lake's source.")
    parser.add_argument("photos", type=Path, help=f"Query photos outside it; {PHOTO_COUNT} are used.")
    parser.add_argument("--weights", type=Path, help="The plain script's YOLO11n. Without it, vsfg runs alone.")
    parser.add_argument("--count", type=int, default=286_000)
    parser.add_argument("--requests", type=int, default=10_000, help="Requests for the memory test; 0 skips it.")
    arguments = parser.parse_args()
    paths = list_photos(arguments.photos)
    paths = paths[:: max(len(paths) // PHOTO_COUNT, 1)][:PHOTO_COUNT]
    photos, results = [path.read_bytes() for path in paths], {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        fill_lake(arguments.workspace, Path(directory), arguments.count, files=False)
        finish_lake(root := Path(directory) / "lake")
        if arguments.weights:
            with start_server(partial(serve_baseline, arguments.weights, paths, arguments.count)) as server:
                results["Plain script"] = measure_speed(server, photos, round_count=1)
        with start_server(partial(serve_vsfg, root)) as server:
            results["vsfg"] = measure_speed(server, photos, round_count=5)
            rows = [[name, *(column[name] for column in results.values())] for name in results["vsfg"]]
            print(tabulate(rows, [f"{arguments.count:,} synthetic vectors", *results], "github", ".1f"), flush=True)
            if arguments.requests:
                print_memory_growth(server, paths, arguments.requests)


if __name__ == "__main__":
    main()
