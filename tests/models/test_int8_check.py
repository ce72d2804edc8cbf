"""The int8 quantization check, with real weights and photos, and with `MIN_CROPS_FOR_INT8` lowered to 40."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from testkit.workspace import build_asset, create_test_lake
from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.lake.tables import to_matrix
from vsfg_pipeline.lake.workspace import open_workspace
from vsfg_pipeline.models import int8_check, registry
from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.models.runtime import quantization
from vsfg_pipeline.models.runtime.backends import OpenVinoRunner
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.graph import BUILD_SPECS

MIN_CROPS = 40


@pytest.fixture(autouse=True)
def low_int8_threshold(monkeypatch):
    monkeypatch.setattr(int8_check, "MIN_CROPS_FOR_INT8", MIN_CROPS)


@pytest.fixture(scope="module")
def cropped_lake(tmp_path_factory, shared_data):
    """A lake without features. Batch a has the first `MIN_CROPS` crops, and batch b has ten more."""
    root = tmp_path_factory.mktemp("int8")
    lake = create_test_lake(root / "lake", "encoder.name=vit_small_patch14_dinov2.lvd142m", "encoder.image_size=140")
    photos = sorted((shared_data / "cub-30" / "images").rglob("*.jpg"))[::30]
    for name, batch_photos in {"a": photos[:MIN_CROPS], "b": photos[MIN_CROPS : MIN_CROPS + 10]}.items():
        (root / name).mkdir()
        for photo in batch_photos:
            shutil.copy2(photo, root / name)
        lake.batches.add(root / name)
        build_asset(lake, "crops")
    return lake


@pytest.fixture
def lake(cropped_lake, tmp_path):
    return Lake(shutil.copytree(cropped_lake.layout.root, tmp_path / "lake"))


def encode_batch(lake, batch):
    """Build the features of `batch`, and return them with the float model's features of the same crops."""
    manifest = execute_build(lake, BUILD_SPECS["features"], batch).manifest
    table = pq.read_table(manifest.get_path(lake.layout, "vectors.parquet"))
    network = registry.load_model(lake, registry.get_serving_model(lake)).network
    float_features = network.pooled.map(
        map(network.prepare_input, iter_crop_images(lake, table["crop_id"].to_pylist()))
    )
    return to_matrix(table["vector"]).astype(np.float16), np.stack(list(float_features)).astype(np.float16)


def encode_after_restart(lake, batch):
    OpenVinoRunner.quantize.cache_clear()
    crop_ids = read_manifest(lake.layout, "features", batch).read_table(lake.layout, "vectors")["crop_id"].to_pylist()
    model = registry.load_model(lake, registry.get_serving_model(lake))
    features = np.stack(list(model.extract_features(iter_crop_images(lake, crop_ids))))
    OpenVinoRunner.quantize.cache_clear()
    return features


def load_check(lake):
    return int8_check.load_quantization_check(lake, registry.get_serving_model(lake).backbone)


def test_initial_crops_use_float_and_later_crops_use_int8_after_reported_check(lake):
    assert np.array_equal(*encode_batch(lake, "a")) and not load_check(lake)
    stored, float_features = encode_batch(lake, "b")
    assert (
        not np.array_equal(stored, float_features)
        and (l2_normalize(stored) * l2_normalize(float_features)).sum(1).min() > 0.98
    )
    (note,) = read_manifest(lake.layout, "features", "b").notes
    assert "is in use" in note and f"{load_check(lake).cosines.mean():.4f}" in note


@pytest.mark.parametrize("setting", ["runtime.int8=false", "runtime.backend=torch"])
def test_check_and_runtime_settings_make_nothing_stale(lake, setting):
    build_asset(lake, "features")
    reconfigured_lake = open_workspace(lake.layout.root, [setting])
    assert not any(
        execute_build(current_lake, BUILD_SPECS["features"], batch).recomputed
        for current_lake in (lake, reconfigured_lake)
        for batch in "ab"
    )


def test_int8_is_not_used_when_check_fails(lake, monkeypatch):
    # Ranges that are measured on a black image clip the activations of real images.
    measure = OpenVinoRunner.measure_activation_ranges
    monkeypatch.setattr(
        OpenVinoRunner, "measure_activation_ranges", lambda runner, images: measure(runner, [0 * images[0]])
    )
    assert np.array_equal(*encode_batch(lake, "b"))
    assert "was rejected" in str(load_check(lake))


def test_int8_can_be_disabled(lake):
    assert np.array_equal(*encode_batch(open_workspace(lake.layout.root, ["runtime.int8=false"]), "b"))
    assert not load_check(lake)


@pytest.mark.parametrize("corrupt", [lambda data: data[:1000], lambda data: data[:5000] + b"!!!!" + data[5004:]])
def test_corrupt_check_file_is_rebuilt_with_same_features(lake, corrupt):
    before = encode_batch(lake, "b")[0]
    (check_path,) = (lake.layout.cache / "int8").iterdir()
    check_path.write_bytes(corrupt(check_path.read_bytes()))
    assert not load_check(lake)
    lake = Lake(shutil.copytree(lake.layout.root, lake.layout.root.with_name("copy"), ignore=lambda *_: ["features"]))
    assert np.array_equal(encode_batch(lake, "b")[0], before)


QUERY_SCRIPT = """
import sys, numpy as np
from pathlib import Path
from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
lake = Lake(Path(sys.argv[1]))
model = registry.load_model(lake, registry.get_serving_model(lake))
np.save(sys.argv[3], next(model.extract_features(iter_crop_images(lake, [sys.argv[2]]))))
assert "torch" not in sys.modules
"""


def test_cold_query_matches_stored_feature_without_importing_torch(lake, tmp_path):
    stored, _ = encode_batch(lake, "b")
    path = read_manifest(lake.layout, "features", "b").get_path(lake.layout, "vectors.parquet")
    arguments = [lake.layout.root, pq.read_table(path)["crop_id"][0].as_py(), tmp_path / "feature.npy"]
    subprocess.run([sys.executable, "-c", QUERY_SCRIPT, *arguments], check=True)
    assert np.array_equal(np.load(arguments[-1]).astype(np.float16), stored[0])


def test_restart_reuses_quantized_model(lake, monkeypatch):
    stored, _ = encode_batch(lake, "b")
    monkeypatch.delattr(quantization, "quantize_linear_layers")
    features = encode_after_restart(lake, "b")
    assert np.array_equal(features.astype(np.float16), stored)


def test_avx2_cpu_does_not_support_int32_accumulation():
    script = (
        f"from {quantization.__name__} import supports_int32_accumulation; assert not supports_int32_accumulation()"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


def test_both_int8_kernels_produce_matching_features(lake, monkeypatch):
    stored, _ = encode_batch(lake, "b")
    is_supported = quantization.supports_int32_accumulation()
    monkeypatch.setattr(quantization, "supports_int32_accumulation", lambda: not is_supported)
    other_cpu_features = encode_after_restart(lake, "b")
    assert (l2_normalize(stored) * l2_normalize(other_cpu_features)).sum(1).min() > 0.99
