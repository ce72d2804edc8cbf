"""Measures duplicate recall on altered copies of real photos. Each copy gets its own box from the detector.

python -m benchmarks.duplicates ../shared/data/cub-30/images --weights ../shared/data/weights/yolo11n.pt
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path

from PIL import Image, ImageEnhance

from benchmarks.measurement import print_markdown_table
from testkit.workspace import build_asset
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.lake.workspace import init_workspace
from vsfg_pipeline.planner.staleness import StalenessResolver

TUNING_SPECIES_COUNT = 10  # The thresholds were tuned on these first classes, so they are excluded.
TRANSFORMS: dict[str, tuple[Callable[[Image.Image], Image.Image], int]] = {
    "Resized to 50%": (lambda image: image.resize((image.width // 2, image.height // 2)), 90),
    "Resized to 80%": (lambda image: image.resize((image.width * 4 // 5, image.height * 4 // 5)), 95),
    "JPEG quality 30": (lambda image: image, 30),
    "JPEG quality 70": (lambda image: image, 70),
    "Brightened by 15%": (lambda image: ImageEnhance.Brightness(image).enhance(1.15), 95),
    "Brightened by 40%": (lambda image: ImageEnhance.Brightness(image).enhance(1.4), 90),
}
_CLUSTERS_SQL = """
CREATE TEMP TABLE clustered_crops AS
SELECT parse_filename(file) AS photo, CASE WHEN batch = 'copies' THEN split_part(file, '/', 1) END AS alteration,
       coalesce(duplicate_of, crop_id) AS cluster, duplicate_of IS NULL AS kept
FROM batch_ledger.crops LEFT JOIN duplicates.duplicates USING (crop_id) WHERE status = 'kept'
"""
_SCORES_SQL = """
SELECT coalesce(alteration, 'All'), count(*), count(*) FILTER (is_detected), count(*) FILTER (original_kept)
FROM (
    SELECT c.alteration, photo, bool_or(c.cluster = o.cluster) AS is_detected,
           bool_or(c.cluster = o.cluster AND o.kept) AS original_kept
    FROM clustered_crops c JOIN clustered_crops o USING (photo)
    WHERE c.alteration IS NOT NULL AND o.alteration IS NULL GROUP BY ALL
) GROUP BY ROLLUP (alteration) ORDER BY alteration
"""
_FALSE_MERGES_SQL = """
SELECT DISTINCT list_sort(list(DISTINCT photo)) FROM clustered_crops GROUP BY cluster HAVING count(DISTINCT photo) > 1
"""


def save_copies(photos: Sequence[Path], directory: Path) -> None:
    """Save one altered copy of each of `photos`, applying `TRANSFORMS` round-robin."""
    for photo, (name, (transform, quality)) in zip(photos, cycle(TRANSFORMS.items())):
        (directory / name).mkdir(parents=True, exist_ok=True)
        with Image.open(photo) as image:
            transform(image.convert("RGB")).save(directory / name / photo.name, quality=quality)


def print_report(snapshot: Snapshot, copy_count: int) -> None:
    snapshot.connection.execute(_CLUSTERS_SQL)
    scores = snapshot.connection.execute(_SCORES_SQL).fetchall()
    rows = (
        [name, str(boxed_count), f"{hits} ({hits / boxed_count:.1%})", str(kept)]
        for name, boxed_count, hits, kept in scores
    )
    print_markdown_table(["Copy", "Copies", "Found", "Original kept"], rows)
    print(f"\nExcluded, because the copy or its original has no box: {copy_count - scores[-1][1]}")
    false_merges = [photos for (photos,) in snapshot.connection.execute(_FALSE_MERGES_SQL).fetchall()]
    print(f"Different photos merged: {false_merges or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="A directory with one subdirectory of JPEGs per class.")
    parser.add_argument("--weights", default="yolo11n.pt")
    arguments = parser.parse_args()
    species_directories = sorted(path for path in arguments.images.iterdir() if path.is_dir())[TUNING_SPECIES_COUNT:]
    photos = [photo for directory in species_directories for photo in sorted(directory.glob("*.jpg"))]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        save_copies(photos, Path(temporary_directory, "copies"))
        lake = init_workspace(
            Path(temporary_directory, "workspace"), assignments=[f"detector.weights={arguments.weights}"]
        )
        for directory in (Path(temporary_directory, "copies"), *species_directories):
            lake.batches.add(directory)
        build_asset(lake, "duplicates")
        print_report(StalenessResolver(lake).create_snapshot(("batch_ledger", "duplicates")), len(photos))


if __name__ == "__main__":
    main()
