"""Detection and embedding on a real scheduler and two worker processes."""

import shutil
import sys
from contextlib import closing
from functools import partial
from itertools import count, islice

import pytest

from testkit.workspace import build_asset, find_free_port, query_rows, run_pipeline
from tests.models.runtime.support import UNMOUNTED, LoopbackCluster, kill_process
from tests.stages.ingest.support import Card, generate_image, write_clip, write_file
from vsfg_pipeline.config.file import update_config
from vsfg_pipeline.config.models import ClusterSettings
from vsfg_pipeline.models.model import EmbeddingModel
from vsfg_pipeline.models.runtime import dask_client
from vsfg_pipeline.models.runtime.cluster import map_on_cluster
from vsfg_pipeline.stages.embedding import features
from vsfg_pipeline.stages.ingest.detector_runner import FILES_PER_TASK
from vsfg_pipeline.utils.errors import VsfgError

ASSETS = ("raw_media", "detections", "crops", "features", "embeddings")
map_to_strings = partial(map, str)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with closing(LoopbackCluster(tmp_path_factory.mktemp("dask"))) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.ensure_workers(2)
    return shared_cluster


@pytest.fixture
def build_owl_card(tmp_path_factory, shared_data, monkeypatch):
    """A function that builds embeddings for a new card of trap frames, a clip and a corrupt photo."""
    monkeypatch.setitem(FILES_PER_TASK, "photo", 2)
    monkeypatch.setattr(features, "CROPS_PER_TASK", 1)
    photos = sorted((shared_data / "nest-cameras" / "owls").rglob("*.[jJ][pP][gG]"))[::5]

    def build_card(*assignments):
        weights = f"detector.weights={shared_data / 'weights' / 'yolo11n.pt'}"
        card = Card(tmp_path_factory.mktemp("owls"), weights, *assignments)
        for index, photo in enumerate(photos):
            shutil.copy2(photo, card.directory / f"{index}.jpg")
        content = write_file(card.directory / "damaged.png", generate_image()).read_bytes()
        write_file(card.directory / "damaged.png", content[:100] + bytes(200) + content[300:])
        write_clip(card.directory / "clip.mp4", [generate_image(seed) for seed in range(6)])
        build_asset(card.lake, "embeddings")
        return card

    return build_card


def get_table_checksums(card):
    return {asset: {name: file.checksum for name, file in card.get_manifest(asset).files.items()} for asset in ASSETS}


@pytest.mark.slow
def test_tables_match_local_run_even_when_workers_are_killed(cluster, build_owl_card, monkeypatch):
    local = build_owl_card()
    assert len(local.read_kept_crops()) > 10 and len(local.read_table("detections.failures")) == 1

    monkeypatch.delattr(EmbeddingModel, "extract_features")  # Only the workers can encode now.
    assert get_table_checksums(build_owl_card(f"cluster.scheduler={cluster.address}")) == get_table_checksums(local)

    killed_during = set()

    def wait_and_kill_worker(*arguments, real=dask_client._wait_for_results):
        """Kill a busy worker once during detection and once during encoding."""
        results = real(*arguments)
        stage = "detecting" if isinstance(results[0], tuple) else "encoding"
        if stage not in killed_during and cluster.kill_busy_worker():
            killed_during.add(stage)
            cluster.ensure_workers(2)
        return results

    monkeypatch.setattr(dask_client, "_wait_for_results", wait_and_kill_worker)
    assert get_table_checksums(build_owl_card(f"cluster.scheduler={cluster.address}")) == get_table_checksums(local)
    assert killed_during == {"detecting", "encoding"}


@pytest.mark.slow
def test_directory_unreadable_by_workers_fails_build_without_failing_files(cluster, tmp_path):
    card = Card(tmp_path / UNMOUNTED, f"cluster.scheduler={cluster.address}")
    write_file(card.directory / "good.jpg", generate_image())
    with pytest.raises(VsfgError, match=r"can read .*good\.jpg, and a Dask worker on .* cannot.*same path"):
        run_pipeline(card.lake)
    assert query_rows(card.lake, "FROM detections.failures") == [] and card.read_statuses() == [("good.jpg", "ok")]

    update_config(card.lake.layout.config, ["cluster.scheduler=null"])
    assert len(card.build_crops().read_kept_crops()) == 1


def test_configuring_scheduler_makes_nothing_stale(tmp_path):
    card = Card(tmp_path)
    write_file(card.directory / "good.jpg", generate_image())
    run_pipeline(card.lake)
    update_config(card.lake.layout.config, [f"cluster.scheduler=tcp://127.0.0.1:{find_free_port()}"])
    assert run_pipeline(card.lake) == set()


@pytest.mark.slow
def test_results_are_ordered_and_pending_tasks_are_bounded(cluster):
    numbers = count()
    with closing(map_on_cluster(ClusterSettings(scheduler=cluster.address), map_to_strings, numbers, 3)) as results:
        assert list(islice(results, 60)) == list(map_to_strings(range(60)))
    assert next(numbers) <= 60 + 3 * (2 * dask_client.TASKS_PER_THREAD + 1)


@pytest.mark.slow
def test_source_mismatch_error_names_worker(cluster, monkeypatch):
    monkeypatch.setattr(dask_client, "SOURCE_DIGEST", "another commit")
    with pytest.raises(VsfgError, match=r"worker tcp://127.0.0.1:\d+ failed: The worker has another version of vsfg"):
        list(map_on_cluster(ClusterSettings(scheduler=cluster.address), map_to_strings, [1], 1))


@pytest.mark.parametrize("scheme", ["tcp", "tls", "http"])
def test_unreachable_scheduler_times_out_only_once(monkeypatch, scheme):
    settings = ClusterSettings(scheduler=f"{scheme}://127.0.0.1:{find_free_port()}", wait_seconds=1)
    for _ in range(2):
        with pytest.raises(VsfgError, match=f"{settings.scheduler} cannot be reached.*cluster.scheduler=null"):
            list(map_on_cluster(settings, map_to_strings, [1], 1))
        monkeypatch.setattr(
            dask_client, "_DaskClient", lambda *_, **__: pytest.fail("The client reconnected during a cached outage")
        )
    assert list(map_on_cluster(settings, map_to_strings, [], 1)) == []


@pytest.mark.slow
def test_missing_workers_and_lost_scheduler_raise(tmp_path):
    with closing(LoopbackCluster(tmp_path)) as cluster:
        settings = ClusterSettings(scheduler=cluster.address, wait_seconds=2)
        with pytest.raises(VsfgError, match="has had no workers for 2 s"):
            list(map_on_cluster(settings, map_to_strings, [1], 1))

        dask_client._outages.clear()
        cluster.ensure_workers(1)
        results = map_on_cluster(settings, map_to_strings, count(), 1)
        assert next(results) == "0"
        cluster.client.close()
        kill_process(cluster.scheduler)
        with pytest.raises(VsfgError, match="was lost"):
            list(results)


def test_missing_dask_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, dask_client.__name__)
    assert list(map_on_cluster(ClusterSettings(), map_to_strings, [1], 1)) == ["1"]
    with pytest.raises(VsfgError, match="extra `cluster`"):
        list(map_on_cluster(ClusterSettings(scheduler=f"tcp://127.0.0.1:{find_free_port()}"), map_to_strings, [1], 1))
