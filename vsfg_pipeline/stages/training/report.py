"""Writes the evaluation report as one self-contained HTML file."""

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vsfg_pipeline.config.words import WordSettings
from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.models.preprocess import decode_crop
from vsfg_pipeline.models.species_scoring import ACCEPT_PRECISION
from vsfg_pipeline.stages.training.evaluation import RARITY_MIN_GROUPS, EvaluationResults, Evaluator
from vsfg_pipeline.stages.training.metrics import METRIC_TITLES
from vsfg_pipeline.utils.atomic import write_text

MAX_CONFUSED_PAIRS = 6
PICTURES_PER_SPECIES = 3
THUMBNAIL_HEIGHT = 140
MAX_MAP_POINTS = 600
MAX_MAP_SPECIES = 40
CALIBRATION_EDGES = (0.5, 0.7, 0.9, 0.98)


def write_report(evaluator: Evaluator, results: Mapping[str, EvaluationResults], name: str) -> Path:
    """Write the report `name` and return its path. `results` is keyed by query set; empty sets are omitted."""
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    sets = [
        {
            "name": title,
            **result.summarize(),
            "confused": _list_confused_pairs(evaluator, result),
            "calibration": _compute_calibration_bins(result),
        }
        for title, result in results.items()
        if len(result.rows)
    ]
    words = evaluator.lake.settings.words
    sets = [summary | {"strata": format_strata(summary["strata"], words)} for summary in sets]
    page = templates.get_template("report.html").render(
        card=evaluator.card,
        sets=sets,
        titles=METRIC_TITLES,
        rarity=RARITY_MIN_GROUPS,
        precision=ACCEPT_PRECISION,
        map=_compute_embedding_map(evaluator),
        words=words,
    )
    path = evaluator.lake.layout.reports / f"{name}.html"
    write_text(path, page)
    return path


def format_strata(strata: list[dict[str, Any]], words: WordSettings) -> list[dict[str, Any]]:
    """Return `strata` with display names from `words`. The day and infrared strata require `words.times`."""
    names = {f"{rarity} species": f"{rarity} {words.species_plural}" for rarity in RARITY_MIN_GROUPS}
    return [
        cell | {"stratum": names.get(name) or re.sub("^station", lambda _: words.station, name)}
        for cell in strata
        if (name := cell["stratum"]) not in ("day", "infrared") or words.times
    ]


def _list_confused_pairs(evaluator: Evaluator, results: EvaluationResults) -> list[dict[str, Any]]:
    """Return the most frequent confusions, each with both species' gallery crops nearest to the mistaken queries."""
    truth, predicted = results.queries.species, results.ranking.species[:, 0]
    wrong = results.has_crop & (truth != predicted)
    pairs = []
    for (species, other), count in Counter(zip(truth[wrong], predicted[wrong], strict=True)).most_common(
        MAX_CONFUSED_PAIRS
    ):
        mistaken = results.queries.vectors[wrong & (truth == species) & (predicted == other)].mean(axis=0)
        sides = [
            {"species": name, "pictures": _list_nearest_thumbnails(evaluator, name, mistaken)}
            for name in (species, other)
        ]
        pairs.append({"count": count, "total": int((truth == species).sum()), "sides": sides})
    return pairs


def _list_nearest_thumbnails(evaluator: Evaluator, species: str, vector: np.ndarray) -> list[tuple[str, str]]:
    """Return (picture_id, thumbnail) for the crops of `species` nearest to `vector`, except frames with people."""
    has_person = np.array(evaluator.members["has_person"].to_pylist(), bool)
    rows = np.flatnonzero((evaluator.gallery.species == species) & ~has_person)
    nearest = rows[np.argsort(-evaluator.gallery.vectors[rows] @ vector)[:PICTURES_PER_SPECIES]]
    crop_ids, picture_ids = (evaluator.members[name].take(nearest).to_pylist() for name in ("crop_id", "picture_id"))
    return list(zip(picture_ids, map(_encode_thumbnail, iter_crop_images(evaluator.lake, crop_ids)), strict=True))


def _encode_thumbnail(crop: bytes) -> str:
    image, jpeg = decode_crop(crop), BytesIO()
    image.thumbnail((2 * THUMBNAIL_HEIGHT, THUMBNAIL_HEIGHT))
    image.save(jpeg, "JPEG", quality=85)
    return b64encode(jpeg.getvalue()).decode()


def _compute_calibration_bins(results: EvaluationResults) -> list[dict[str, float]]:
    """Return the mean first-candidate probability and the accuracy in each bin of `CALIBRATION_EDGES`."""
    probabilities, is_correct = (
        results.ranking.probabilities[results.has_crop, 0],
        results.measures["first_candidate"][results.has_crop],
    )
    bins = np.digitize(probabilities, CALIBRATION_EDGES)
    masks = [bins == index for index in np.unique(bins)]
    return [
        {"probability": probabilities[mask].mean(), "accuracy": is_correct[mask].mean(), "count": int(mask.sum())}
        for mask in masks
    ]


def _compute_embedding_map(evaluator: Evaluator) -> list[dict[str, Any]]:
    """Return t-SNE coordinates, scaled to 0..1, for a sample of the most frequent species' crops."""
    from sklearn.manifold import TSNE

    names = [name for name, _ in Counter(evaluator.gallery.species).most_common(MAX_MAP_SPECIES)]
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(evaluator.gallery.species, names)))[
        :MAX_MAP_POINTS
    ]
    if len(rows) < 4:
        return []
    tsne = TSNE(perplexity=min(20, len(rows) // 3), init="random", max_iter=500, random_state=0, n_jobs=1)
    points = tsne.fit_transform(evaluator.gallery.vectors[rows])
    points = (points - points.min(axis=0)) / np.ptp(points, axis=0).clip(1e-6)
    species_points = [(name, points[evaluator.gallery.species[rows] == name]) for name in sorted(names)]
    return [
        {"species": name, "points": subset.tolist(), "median": np.median(subset, axis=0)}
        for name, subset in species_points
        if len(subset)
    ]
