"""Compares the clothing profiles, run through the `vsfg` command, with a pretrained ResNet-50 and exact search.

The catalog is the 400 photos of `train/`. Categories are scored on the 146 photos of `query/`. Same-garment retrieval
is scored on one simulated phone photo of each catalog photo.

python -m benchmarks.clothing [PART]... [--keep DIRECTORY]
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measurement import DATA_DIRECTORY, VSFG_EXECUTABLE, ResultRow, run_benchmarks
from benchmarks.phone_photos import write_phone_photo

CATALOG_PHOTOS = sorted((DATA_DIRECTORY / "clothing" / "train").glob("*/*.jpg"))
QUERY_PHOTOS = sorted((DATA_DIRECTORY / "clothing" / "query").glob("*/*.jpg"))
PHONE_PHOTO_SEED = 0  # Settings were tuned with seed 1.
BASELINE_MODEL = "resnet50.a1_in1k"
BATCH_SIZE = 16
MAX_MINUTES = 15
INIT_OPTIONS = {
    "default": ("--profile", "clothing"),
    "background kept": ("--profile", "clothing", "--set", "encoder.background=keep"),
    "published": ("--profile", "clothing-published", "--set", "training.minutes=2"),
    "published in full": ("--profile", "clothing-published"),
}

Scores = dict[str, Any]


def score_baseline(directory: Path) -> Scores:
    import faiss
    import timm
    import torch
    from PIL import Image

    network = timm.create_model(BASELINE_MODEL, pretrained=True, num_classes=0)
    network = network.eval().to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))

    @torch.inference_mode()
    def embed_photos(photos: list[Path]) -> np.ndarray:
        batches = (photos[start : start + BATCH_SIZE] for start in range(0, len(photos), BATCH_SIZE))
        inputs = (torch.stack([transform(Image.open(photo).convert("RGB")) for photo in batch]) for batch in batches)
        return torch.nn.functional.normalize(torch.cat([network(batch) for batch in inputs])).numpy()

    index = faiss.IndexFlatIP(network.num_features)
    index.add(embed_photos(CATALOG_PHOTOS))
    garment_results, category_results = (
        [[CATALOG_PHOTOS[row] for row in rows] for rows in index.search(embed_photos(photos), 5)[1]]
        for photos in (_get_phone_photos(directory), QUERY_PHOTOS)
    )
    return _count_garment_misses(garment_results) | _count_category_errors(category_results)


def score_vsfg(directory: Path, variant: str, labels: str) -> Scores:
    """Train and score `variant`. Labels are added to the workspace only after it has been scored without them."""
    if labels != "none":
        get_part_scores(directory, f"{variant}, no labels")
    workspace = directory / variant
    training = _load_or_compute(
        directory / f"{variant} {labels} run.json", partial(_train_model, workspace, variant, labels)
    )
    answers = _search_photos(workspace, QUERY_PHOTOS)
    scores = _count_garment_misses(_get_result_paths(_search_photos(workspace, _get_phone_photos(directory))))
    scores |= _count_category_errors(_get_result_paths(answers))
    if labels != "none":
        scores["first candidate wrong"] = sum(
            answer["candidates"][0]["species"] != query.parent.name
            for answer, query in zip(answers, QUERY_PHOTOS, strict=True)
        )
    return scores | training


def _train_model(workspace: Path, variant: str, labels: str) -> Scores:
    if not workspace.exists():
        _run_vsfg(workspace, "init", workspace, *INIT_OPTIONS[variant])
    start_time = time.perf_counter()
    _run_vsfg(workspace, "run", DATA_DIRECTORY / "clothing", "--labels", labels, "--train")
    seconds = round(time.perf_counter() - start_time)
    model = json.loads(_run_vsfg(workspace, "models", "--json"))[-1]
    if "clothing-published" in INIT_OPTIONS[variant]:  # Score the recipe's model even if promotion rejected it.
        _run_vsfg(workspace, "models", "promote", model["id"])
        _run_vsfg(workspace, "run")
    return {"seconds": seconds, "steps": model["steps"], "verdict": model["verdict"]}


def _run_vsfg(workspace: Path, *arguments: object) -> str:
    command = [str(argument) for argument in (VSFG_EXECUTABLE, "-w", workspace, *arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def _search_photos(workspace: Path, photos: list[Path]) -> list[dict[str, Any]]:
    return [json.loads(line) for line in _run_vsfg(workspace, "search", *photos, "--json").splitlines()]


def _get_result_paths(answers: list[dict[str, Any]]) -> list[list[Path]]:
    return [[Path(result["path"]) for result in answer["results"]] for answer in answers]


def _count_garment_misses(results: list[list[Path]]) -> Scores:
    pairs = list(zip(CATALOG_PHOTOS, results, strict=True))
    return {
        f"missed at {k}": sum(photo.name not in [path.name for path in paths[:k]] for photo, paths in pairs)
        for k in (1, 5)
    }


def _count_category_errors(results: list[list[Path]]) -> Scores:
    pairs = zip(QUERY_PHOTOS, results, strict=True)
    return {"nearest photo wrong": sum(query.parent.name != paths[0].parent.name for query, paths in pairs)}


def _get_phone_photos(directory: Path) -> list[Path]:
    """Return one simulated phone photo per catalog photo, writing those that do not exist."""
    paths = [directory / "phone photos" / f"{index}.jpg" for index in range(len(CATALOG_PHOTOS))]
    paths[0].parent.mkdir(exist_ok=True)
    for index, (source, path) in enumerate(zip(CATALOG_PHOTOS, paths, strict=True)):
        if not path.exists():
            write_phone_photo(source, path, np.random.default_rng([PHONE_PHOTO_SEED, index]))
    return paths


DEFAULT_PARTS: dict[str, Callable[[Path], Scores]] = {
    "baseline": score_baseline,
    "default, no labels": partial(score_vsfg, variant="default", labels="none"),
    "default, labels": partial(score_vsfg, variant="default", labels="folders"),
    "background kept, no labels": partial(score_vsfg, variant="background kept", labels="none"),
    "published, no labels": partial(score_vsfg, variant="published", labels="none"),
}
# The published recipe without a time limit needs a GPU, so it runs only when named.
PARTS = DEFAULT_PARTS | {
    "published in full, no labels": partial(score_vsfg, variant="published in full", labels="none")
}


def get_part_scores(directory: Path, part: str) -> Scores:
    return _load_or_compute(directory / f"{part}.json", partial(PARTS[part], directory))


def _load_or_compute(cache_path: Path, compute: Callable[[], Scores]) -> Scores:
    if not cache_path.exists():
        cache_path.write_text(json.dumps(compute()), encoding="utf-8")
    return json.loads(cache_path.read_bytes())


def run_benchmark(directory: Path) -> Iterator[ResultRow]:
    baseline, unlabelled, labelled = (
        get_part_scores(directory, part) for part in ("baseline", "default, no labels", "default, labels")
    )
    category_errors = baseline["nearest photo wrong"]
    for task, baseline_errors, errors, photos in (
        ("labels: the predicted category", category_errors, labelled["first candidate wrong"], QUERY_PHOTOS),
        ("labels: nearest photo's category", category_errors, labelled["nearest photo wrong"], QUERY_PHOTOS),
        ("no labels: same garment, phone photo", baseline["missed at 1"], unlabelled["missed at 1"], CATALOG_PHOTOS),
    ):
        yield ResultRow(
            f"Clothing, {task}",
            "half the errors",
            f"ResNet-50: {baseline_errors} of {len(photos)} wrong",
            f"{errors} of {len(photos)} wrong",
            2 * errors <= baseline_errors,
        )
    seconds = unlabelled["seconds"] + labelled["seconds"]
    task = "Clothing: both runs, with training"
    yield ResultRow(task, f"{MAX_MINUTES} min", "", f"{seconds} s", seconds <= 60 * MAX_MINUTES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"Any of: {'; '.join(PARTS)}. Default: all but the last.")
    parser.add_argument("--keep", type=Path, help="Work in this directory, and reuse the results that it holds.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := (arguments.keep or Path(temporary_directory)).resolve()).mkdir(exist_ok=True)
        for part in arguments.parts or DEFAULT_PARTS:
            print(f"{part}: {get_part_scores(directory, part)}", flush=True)
        if not arguments.parts:
            run_benchmarks(lambda _: run_benchmark(directory))


if __name__ == "__main__":
    main()
