"""Inference backends, the user cache and hub downloads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from vsfg_pipeline.config.models import RuntimeSettings
from vsfg_pipeline.models.hub import download_hub_file
from vsfg_pipeline.models.runtime import backends, quantization
from vsfg_pipeline.models.runtime.backends import compile_model, map_in_threads
from vsfg_pipeline.utils.cpu import CPU_COUNT
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.user_cache import CHECKSUMS_FILENAME, get_cached_directory

OPENVINO = RuntimeSettings(backend="openvino")
TORCH = RuntimeSettings(backend="torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


class SmallModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU())

    def forward(self, images):
        return self.layers(images.permute(0, 3, 1, 2).float() / 255).mean((2, 3))


def generate_images(count, shape=(32, 48, 3)):
    rng = np.random.default_rng(0)
    return [rng.integers(0, rng.integers(20, 256, 3), shape).astype(np.uint8) for _ in range(count)]


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    directory = tmp_path / "Zoë's cache 鸟"
    monkeypatch.setenv("VSFG_CACHE", str(directory))
    return directory


@pytest.mark.parametrize("backend", ["openvino", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("any_shape", [False, True])
def test_backends_match_torch(cache_directory, backend, any_shape):
    images = generate_images(9) + generate_images(3, (64, 32, 3))
    expected = np.stack(list(compile_model(SmallModule, "small", TORCH).map(images)))
    actual = np.stack(
        list(compile_model(SmallModule, "small", RuntimeSettings(backend=backend), any_shape).map(images))
    )
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=0.01)
    assert np.abs(expected[0] - expected[1]).max() > 0.03


@pytest.mark.parametrize("settings", [OPENVINO, TORCH])
def test_result_is_independent_of_other_images(cache_directory, settings):
    runner, images = compile_model(SmallModule, "small", settings), generate_images(30)
    mapped_results = list(runner.map(images))
    assert all(np.array_equal(runner.run(image), result) for image, result in zip(images, mapped_results, strict=True))


class OverflowingModule(SmallModule):
    def forward(self, images):
        return torch.nn.functional.linear(super().forward(images), torch.full((2, 16), 60_000.0))


@pytest.mark.parametrize(("module", "is_half"), [(SmallModule, True), (OverflowingModule, False)])
def test_half_precision_is_used_unless_it_overflows(module, is_half):
    """Exercise the GPU code path with CPU autocast in place of CUDA autocast."""
    white = np.full((32, 48, 3), 255, np.uint8)
    half, full = (backends.TorchRunner(module, "cpu", half).run(white) for half in (True, False))
    assert half.dtype == np.float32 and np.array_equal(half, full) != is_half
    np.testing.assert_allclose(half, full, atol=0.002)


class TokenModule(torch.nn.Module):
    """Mixes tokens, applies tokenwise layers, and returns the tokens that `read` selects."""

    def __init__(self, read):
        super().__init__()
        torch.manual_seed(0)
        self.read, self.first = read, torch.nn.Linear(144, 8)
        self.last = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8), torch.nn.GELU())

    def forward(self, images):
        tokens = self.first(images.flatten(2) / 255)
        tokens = tokens + tokens.mean(1, keepdim=True)
        return self.read(tokens + self.last(tokens))


@pytest.mark.parametrize(
    ("read", "layer_count"), [(lambda x: x[:, 0], 1), (lambda x: x[:, 1], 2), (lambda x: x[:, 0] + x.mean(1), 2)]
)
def test_only_unread_tokens_are_pruned(cache_directory, read, layer_count):
    (image,) = generate_images(1)
    openvino_runner, torch_runner = (
        compile_model(lambda: TokenModule(read), "tokens", settings) for settings in (OPENVINO, TORCH)
    )
    np.testing.assert_allclose(openvino_runner.run(image), torch_runner.run(image), atol=0.03)
    assert len(quantization.find_linear_layers(openvino_runner.convert_model(image))) == layer_count


def test_map_in_threads_bounds_prefetch_and_propagates_errors():
    items = iter(range(10_000))
    results = map_in_threads(lambda number: 1 / (5 - number), items)
    assert [next(results) for _ in range(5)] == [1 / 5, 1 / 4, 1 / 3, 1 / 2, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert next(items) < 10 + 3 * CPU_COUNT


def test_warm_start_imports_no_torch_prints_nothing_and_sends_no_telemetry(cache_directory, tmp_path):
    compile_model(SmallModule, "small", OPENVINO).run(generate_images(1)[0])
    script = """
import sys, numpy as np
from vsfg_pipeline.config.models import RuntimeSettings
from vsfg_pipeline.models.runtime.backends import compile_model
runner = compile_model(None, "small", RuntimeSettings(backend="openvino"))
assert len(list(runner.map([np.zeros((32, 48, 3), np.uint8)] * 20))) == 20
assert "torch" not in sys.modules
assert sys.modules["openvino.tools.ovc"].telemetry.consent is False
"""
    home = tmp_path / "home"
    home.mkdir()
    environment = {name: value for name, value in os.environ.items() if name not in ("CI", "OPENVINO_TELEMETRY_OPTOUT")}
    completed = subprocess.run(
        [sys.executable, "-c", script], env=environment | {"HOME": str(home)}, capture_output=True, timeout=120
    )
    assert (completed.returncode, completed.stdout) == (0, b""), completed.stderr
    assert not list(home.iterdir())


def test_corrupt_conversion_without_checksums_error_names_directory(cache_directory):
    compile_model(SmallModule, "small", OPENVINO).run(generate_images(1)[0])
    (model,) = cache_directory.rglob("model.xml")
    model.with_name(CHECKSUMS_FILENAME).unlink()
    model.write_text("")
    with pytest.raises(VsfgError, match=model.parent.name):
        compile_model(SmallModule, "small", OPENVINO).run(generate_images(1)[0])


def test_cached_directory_is_filled_once_and_atomically(cache_directory):
    def write_and_interrupt(directory):
        (directory / "partial").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_cached_directory("thing", write_and_interrupt)
    filled_directories = []

    def fill_directory(directory):
        filled_directories.append(directory)
        (directory / "complete").touch()

    with ThreadPoolExecutor(4) as pool:
        (directory,) = set(pool.map(lambda _: get_cached_directory("thing", fill_directory), range(8)))
    assert len(filled_directories) == 1
    assert {path.name for path in directory.iterdir()} == {"complete", CHECKSUMS_FILENAME}


def test_unwritable_cache_error_names_environment_variable(cache_directory):
    cache_directory.write_text("a file in the way")
    with pytest.raises(VsfgError, match="VSFG_CACHE"):
        get_cached_directory("thing", print)


@pytest.mark.parametrize(
    ("gpu", "machine", "backend"), [(True, "x86_64", "cuda"), (False, "AMD64", "openvino"), (False, "arm64", "torch")]
)
def test_auto_backend_depends_on_hardware(monkeypatch, gpu, machine, backend):
    monkeypatch.setattr(backends, "_has_cuda", lambda: gpu)
    monkeypatch.setattr(backends.platform, "machine", lambda: machine)
    assert backends.select_backend(RuntimeSettings()) == backend


def test_cuda_backend_without_gpu_raises(monkeypatch):
    monkeypatch.setattr(backends, "_has_cuda", lambda: False)
    with pytest.raises(VsfgError, match="no CUDA GPU"):
        compile_model(SmallModule, "small", RuntimeSettings(backend="cuda"))


def test_cached_hub_file_needs_no_connection_and_download_error_names_repo(monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError("no route")

    repo = "timm/deit_tiny_patch16_224.fb_in1k"
    path = download_hub_file(repo, "config.json")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    assert download_hub_file(repo, "config.json") == path
    with pytest.raises(VsfgError, match=r"nobody/nothing.*no route"):
        download_hub_file("nobody/nothing", "config.json")
