"""Measures the time and memory of each training asset, in its own process, on a clone of a `benchmarks.large_lake`.

python -m benchmarks.large_training WORKSPACE

The lake's crops are thumbnails, so nothing is encoded: an augmented view's feature is its crop's feature with noise.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import numpy as np
import typer

from benchmarks.measurement import measure_command, print_markdown_table
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.feature_cache import get_cached_features
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.scheduling import request_training

MODEL_ASSETS = ("stage1_model", "stage2_model", "evaluation", "promoted_model")
VIEW_NOISE = 0.3


def build_with_synthetic_views(lake: Lake, asset: str) -> None:
    def iter_noisy_features(view_keys: list[str]) -> Iterator[np.ndarray]:
        crop_ids = [key.rpartition("-")[0] for key in view_keys]
        rng = np.random.default_rng(list(view_keys[0].encode()))
        for vector in get_cached_features(lake, registry.get_pretrained_card(lake).base, crop_ids, lambda _: ())[0]:
            yield vector * rng.normal(1, VIEW_NOISE, len(vector))

    def get_view_features(lake: Lake, name: str, keys: list[str], compute: object) -> tuple[np.ndarray, int]:
        return get_cached_features(lake, name, keys, iter_noisy_features)

    with patch("vsfg_pipeline.stages.training.augment_cache.get_cached_features", get_view_features):
        execute_build(lake, BUILD_SPECS[asset], None)


def measure_asset(workspace: Path, asset: str) -> list[str]:
    usage = measure_command(sys.executable, "-m", "benchmarks.large_training", workspace, "--asset", asset)
    return [f"`{asset}`", f"{usage.seconds:.0f}", f"{usage.megabytes:,.0f}"]


def main(workspace: Path, asset: Annotated[str | None, typer.Option(hidden=True)] = None) -> None:
    lake = Lake(workspace)
    if asset in MODEL_ASSETS:
        build_with_synthetic_views(lake, asset)
    elif asset:
        execute_build(lake, BUILD_SPECS[asset], None)  # Unpatched, because the patch imports torch.
    else:
        request_training(lake)
        rows = (measure_asset(workspace, name) for name in ("training_set", *MODEL_ASSETS))
        print_markdown_table(["Asset", "Seconds", "MB"], rows)


if __name__ == "__main__":
    typer.run(main)
