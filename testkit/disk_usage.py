"""Simulates nightly runs on a mocked clock, and measures the lake's disk usage by category.

Two synthetic photos arrive each night in the month's directory. A model is trained and promoted every week, which is
the worst case for disk usage.
"""

import io
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from datetime import datetime, timedelta
from pathlib import Path

import time_machine

from testkit.workspace import create_test_lake
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import MANIFEST_FILENAME, read_manifest
from vsfg_pipeline.models import registry
from vsfg_pipeline.planner.graph import iter_outputs
from vsfg_pipeline.planner.scheduling import request_training

FIRST_NIGHT = datetime(2024, 1, 1, 2)
PHOTO_DATA = "photo data"
"""The category that must grow with the photos: the store, the archive, the feature cache and the current outputs."""
TRAINING_SETTINGS = (
    "training.min_crops=4",
    "training.max_crops_per_species=20",
    "training.augment.views=0",
    "training.stage1.epochs=2",
    "training.stage2.epochs=2",
    "promotion.automatic=false",
)


def simulate_nights(
    directory: Path, nights: Iterable[int], run_pipeline: Callable[[Lake], object], assignments: Sequence[str] = ()
) -> list[Counter[str]]:
    """Call `run_pipeline` on each of `nights`, and return the bytes per category after each run.

    A run ingests all photos since the previous one. Nights already recorded in `directory` are not simulated again.
    """
    root, log = directory / "station", directory / "nights.json"
    lake = Lake(root) if root.exists() else create_test_lake(root, *TRAINING_SETTINGS, *assignments)
    recorded = json.loads(log.read_bytes()) if log.exists() else {}
    usage_by_night = {int(night): Counter(usage) for night, usage in recorded.items()}
    for night in nights:
        if night in usage_by_night:
            continue
        previous_night = max(usage_by_night, default=-7)
        with time_machine.travel(FIRST_NIGHT + timedelta(night)):
            for card_night in range(previous_night + 1, night + 1):
                _add_card(lake, directory / "cards", card_night)
            _backdate_new_files(directory)
            if night // 7 > previous_night // 7:
                request_training(lake)
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                run_pipeline(lake)
            registry.promote_model(lake, registry.list_cards(lake)[-1])  # Takes effect in the next run.
            _backdate_new_files(directory)
        usage_by_night[night] = measure_disk_usage(lake)
        log.write_text(json.dumps(usage_by_night))
    return list(usage_by_night.values())


def measure_disk_usage(lake: Lake) -> Counter[str]:
    """Return the lake's size in bytes, by category."""
    layout = lake.layout
    manifests = filter(None, (read_manifest(layout, spec.name, batch) for spec, batch in iter_outputs(lake)))
    referenced_paths = {file.get_path(layout) for manifest in manifests for file in manifest.files.values()}
    categories = {
        layout.models: "models",
        layout.reports: "reports",
        layout.dagster: "Dagster",
        layout.durable: PHOTO_DATA,
        layout.cache / "features": PHOTO_DATA,
        layout.derived: "superseded outputs",
        layout.lake: "other",
    }
    usage = Counter(dict.fromkeys((PHOTO_DATA, *categories.values()), 0))
    for path in filter(Path.is_file, layout.lake.rglob("*")):
        if path.name.endswith(("-wal", "-shm")):  # SQLite deletes these when the process exits.
            continue
        if path in referenced_paths or path.name == MANIFEST_FILENAME:
            category = PHOTO_DATA
        else:
            category = next(name for directory, name in categories.items() if path.is_relative_to(directory))
        usage[category] += path.stat().st_size
    return usage


def _add_card(lake: Lake, cards_directory: Path, night: int) -> None:
    day = FIRST_NIGHT + timedelta(night - 0.7)
    month_directory = cards_directory / f"{day:%Y-%m}"
    for hour, species in enumerate(list(SPECIES)[:2]):
        path = month_directory / f"{day:%d}" / species / "IMG_0001.JPG"
        draw_photo(path, species, night, taken_at=day + timedelta(hours=hour), size=(160, 120))
    lake.batches.add(month_directory, station="pond", folder_labels=True)


def _backdate_new_files(directory: Path) -> None:
    """Set new files' modification times to the mocked time. The file system uses the real clock, which is later."""
    now = time.time()
    for path in directory.rglob("*"):
        if path.stat().st_mtime > now + 3600:
            os.utime(path, (now - 5, now - 5))
