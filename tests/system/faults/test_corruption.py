"""A run rebuilds derived files that were altered, truncated or deleted."""

import json
import os
import shutil
import time
from functools import partial
from random import Random
from types import SimpleNamespace

import pytest

from testkit.nightly_scenario import read_output_versions
from testkit.workspace import create_test_lake, run_pipeline
from vsfg_pipeline.api import Workspace
from vsfg_pipeline.defs.in_process import InProcessLauncher
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake import integrity
from vsfg_pipeline.lake.build_spec import Phase, request_build
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import MANIFEST_FILENAME, read_manifest
from vsfg_pipeline.planner.checks import verify_lake
from vsfg_pipeline.planner.scheduling import BuildRequest
from vsfg_pipeline.stages.curation.crop_comparison import measure_with_checkpoints
from vsfg_pipeline.utils import progress
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.user_cache import CHECKSUMS_FILENAME, get_cached_directory


@pytest.fixture(scope="module")
def intact_lake(tmp_path_factory):
    directory = tmp_path_factory.mktemp("intact")
    for seed, species in enumerate(list(SPECIES)[:2] * 3):
        draw_photo(directory / "card" / species / f"{seed}.jpg", species, seed, size=(160, 120))
    lake = create_test_lake(directory / "workspace")
    lake.batches.add(directory / "card", folder_labels=True)
    run_pipeline(lake)
    return lake


@pytest.fixture
def lake(intact_lake, tmp_path):
    """A copy with new modification times, which must make nothing stale."""
    lake = Lake(shutil.copytree(intact_lake.layout.root, tmp_path / "copy", copy_function=shutil.copy))
    assert run_pipeline(lake) == set()
    return lake


def flip_bit(path, relative_offset=0.5):
    """Flip one bit of `path`, preserving its size and modification time."""
    stat, content = path.stat(), bytearray(path.read_bytes())
    content[int(len(content) * relative_offset)] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def corrupt_silently(lake, path):
    """Flip a bit of `path`, and move the last scrub's time past its ctime, so that no timestamp reveals it."""
    flip_bit(path)
    time.sleep(0.02)
    (lake.layout.cache / "scrubbed").write_text(str(time.time_ns()))


def find_output_file(lake, asset, batch, suffix):
    manifest = read_manifest(lake.layout, asset, batch)
    return manifest.get_path(lake.layout, next(name for name in manifest.files if name.endswith(suffix)))


@pytest.mark.parametrize("seed", range(3))
def test_run_repairs_any_corrupt_derived_file(lake, intact_lake, seed):
    rng, files = Random(seed), sorted(path for path in lake.layout.derived.rglob("*") if path.is_file())
    caches = list(lake.layout.cache.glob("features/*.sqlite"))
    corruptions = [lambda path: flip_bit(path, rng.uniform(0.05, 1))] * 3
    corruptions += [os.unlink, lambda path: os.truncate(path, 9)]
    for path in files[seed::3] + caches:
        rng.choice(corruptions)(path)
    assert run_pipeline(lake)
    assert verify_lake(Lake(lake.layout.root)) == []
    assert read_output_versions(lake) == read_output_versions(intact_lake)


def test_corrupt_index_is_rejected_by_search_and_rebuilt_alone(lake):
    flip_bit(find_output_file(lake, "faiss_index", None, ".faiss"))
    with pytest.raises(VsfgError, match=r"is damaged\. `vsfg run` rebuilds it"):
        Workspace(lake.layout.root).search(next(lake.batches.get("card").directory.rglob("*.jpg")))
    assert run_pipeline(lake) == {("faiss_index", None)}


def test_manifest_with_wrong_checksum_is_rebuilt_and_without_checksum_is_accepted(lake):
    path = lake.layout.get_output_directory("crops", "card") / MANIFEST_FILENAME
    path.write_text(path.read_text().replace('"kept": 6', '"kept": 7'))
    assert run_pipeline(lake) == {("crops", "card")}
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "crc"}))
    assert run_pipeline(lake) == set()


def test_silent_corruption_is_detected_only_by_the_periodic_scrub(lake, monkeypatch):
    corrupt_silently(lake, find_output_file(lake, "embeddings", "card", ".parquet"))
    assert run_pipeline(lake) == set()
    monkeypatch.setattr(integrity, "SCRUB_PERIOD_NS", 10**6)  # Every scrub now covers a full cycle.
    assert run_pipeline(lake) == {("embeddings", "card")}


def test_build_that_reads_a_corrupt_input_fails_only_once(lake):
    corrupt_silently(lake, find_output_file(lake, "features", "card", ".parquet"))
    request_build(lake, ["embeddings"])
    with pytest.raises(OSError, match="CRC"):
        run_pipeline(lake)
    assert run_pipeline(lake) == {("features", "card"), ("embeddings", "card")}


@pytest.mark.parametrize("corrupt_file", [flip_bit, os.unlink])
def test_corrupt_cached_model_is_recreated(tmp_path, monkeypatch, corrupt_file):
    def write_model(directory):
        writes.append((directory / "model.bin").write_bytes(b"weights"))

    writes = []
    monkeypatch.setenv("VSFG_CACHE", str(tmp_path))
    (get_cached_directory("model", write_model) / CHECKSUMS_FILENAME).unlink()  # As in a manually copied directory.
    corrupt_file(get_cached_directory("model", write_model) / "model.bin")
    for _ in range(2):
        assert (get_cached_directory("model", write_model) / "model.bin").read_bytes() == b"weights"
    assert len(writes) == 2


@pytest.mark.slow
def test_corrupt_dagster_history_does_not_block_runs(lake):
    def assert_run_succeeds():
        request_build(lake, ["splits"])
        with InProcessLauncher(lake) as launcher:
            run_ids = launcher.launch(BuildRequest(Phase.LAKE, ("splits",), ()))
        assert launcher.problems == [] and read_manifest(lake.layout, "splits").run_id in run_ids

    assert_run_succeeds()
    history = lake.layout.dagster / "history"
    (history / "runs.db").write_bytes(b"not a database" * 100)
    index = history / "runs" / "index.db"
    index.write_bytes(index.read_bytes()[:16384].ljust(index.stat().st_size, b"\xff"))
    assert_run_succeeds()


def test_comparisons_resume_from_their_checkpoint_unless_it_is_corrupt(lake, monkeypatch):
    def measure_pair(index):
        calls.append(index)
        if len(calls) == 50:
            raise KeyboardInterrupt
        return index / 7

    calls = []
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: len(calls)))
    compare_pairs = partial(measure_with_checkpoints, lake.layout, "key", 100, measure_pair, "Comparing")
    with pytest.raises(KeyboardInterrupt):
        compare_pairs()
    expected = [index / 7 for index in range(100)]
    assert compare_pairs().tolist() == compare_pairs().tolist() == expected and len(calls) <= 100 + 16
    flip_bit(*lake.layout.cache.glob("checkpoints/*"))
    assert compare_pairs().tolist() == expected and len(calls) >= 200
