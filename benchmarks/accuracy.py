"""Compares accuracy with the plain script. A CUB directory's training split is indexed, and its test split queried.

Example: python -m benchmarks.accuracy ../shared/data/cub-30 ../shared/data/weights/yolo11n.pt WORK
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import typer

from benchmarks.measurement import print_markdown_table
from testkit import cub
from testkit.cub import CubPhoto, CubQueries
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.ingest.decoding.crop_image import get_crop_region
from vsfg_pipeline.stages.training.evaluation import Evaluator
from vsfg_pipeline.stages.training.metrics import LabelledVectors, compute_retrieval_metrics

FOLD_COUNT = 3
ANNOTATED_CROP_COUNT = 20
CUB_PART_NAMES = {"bill": ["beak"], "eye": ["left eye", "right eye"]}

ComparisonRow = tuple[str, str, str]
"""The metric's title, the plain script's value and vsfg's value."""


def format_percent(fraction: float | np.floating | None) -> str:
    return "none" if fraction is None else f"{100 * fraction:.1f}"


def score_baseline(
    work_directory: Path, weights: Path, gallery: Sequence[CubPhoto], **query_sets: Sequence[CubPhoto]
) -> dict[str, dict[str, float]]:
    """Return the plain script's metrics for each of `query_sets`. Its vectors are cached in `work_directory`."""
    if not (cache_path := work_directory / "baseline.npz").exists():
        from benchmarks.plain_script import PlainScript

        script = PlainScript(weights)
        built = script.build_gallery([photo.path for photo in gallery])
        vectors = {name: script.embed_queries([photo.path for photo in photos]) for name, photos in query_sets.items()}
        vectors |= {"gallery": built.index.reconstruct_n(0, built.index.ntotal), "photo_indices": built.photo_indices}
        np.savez(cache_path, allow_pickle=False, **vectors)
    arrays = np.load(cache_path)
    species = np.array([photo.species for photo in gallery])[arrays["photo_indices"]]
    gallery_vectors, scores = LabelledVectors(arrays["gallery"], species, arrays["photo_indices"]), {}
    for name, photos in query_sets.items():
        expected = np.array([photo.species for photo in photos])
        queries = LabelledVectors(arrays[name], expected, -1 - np.arange(len(expected)))
        metrics = compute_retrieval_metrics(queries, gallery_vectors)
        rankings = species[np.argsort(-arrays[name] @ arrays["gallery"].T)]
        in_top_three = [label in list(dict.fromkeys(row))[:3] for label, row in zip(expected, rankings, strict=True)]
        scores[name] = {metric: values.mean() for metric, values in metrics.items()}
        scores[name]["three_candidates"] = np.mean(in_top_three)
    return scores


def iter_headline_rows(
    evaluator: Evaluator, queries: CubQueries, baseline: dict[str, float]
) -> Iterator[ComparisonRow]:
    scores = queries.score_model(evaluator).summarize()
    error_rates = format_percent(1 - baseline["recall_at_1"]), format_percent(1 - scores["first_candidate"])
    yield "First candidate wrong", *error_rates
    for title, metric in (
        ("Correct among three", "three_candidates"),
        ("Recall@1", "recall_at_1"),
        ("Recall@5", "recall_at_5"),
        ("MAP@R", "map_at_r"),
    ):
        yield title, format_percent(baseline[metric]), format_percent(scores[metric])
    accepted = f"{format_percent(scores['accepted'])} ({format_percent(scores['accepted_precision'])})"
    yield "Accepted without review (precision)", "", accepted


def iter_rare_species_rows(lake: Lake, examples: pa.Table, queries: CubQueries) -> Iterator[ComparisonRow]:
    """For each third of the species: omit it from training, omit it from the gallery too, or keep five photos."""
    species, uses = np.array(examples["species"].to_pylist()), np.array(examples["use"].to_pylist())
    pretrained = Evaluator.from_examples(lake, examples, registry.get_pretrained_card(lake))
    settings, scores = lake.settings.training, []
    for names in np.array_split(np.random.default_rng(0).permutation(np.unique(species)), FOLD_COUNT):
        is_held_out, query_mask = np.isin(species, names), np.isin(queries.species, names)
        other_examples = examples.filter(~is_held_out)
        card = cub.train_model(lake, other_examples, settings)
        few_shot_mask = ~is_held_out
        for name in names:
            few_shot_mask[np.flatnonzero((species == name) & (uses == "train"))[: cub.FEW_SHOT_PHOTO_COUNT]] = True
        few_shot_examples = examples.filter(few_shot_mask)
        few_shot = Evaluator.from_examples(lake, few_shot_examples, cub.train_model(lake, few_shot_examples, settings))
        gallery_only = Evaluator.from_examples(lake, examples, card)
        open_set = Evaluator.from_examples(lake, other_examples, card)
        scores.append(
            [
                queries.score_model(gallery_only, query_mask).compute_means()["map_at_r"],
                queries.score_model(pretrained, query_mask).compute_means()["map_at_r"],
                queries.score_model(open_set).summarize()["unknown_auroc"],
                queries.score_model(few_shot, query_mask).compute_means()["first_candidate"],
            ]
        )
    trained_map, pretrained_map, unknown_auroc, few_shot_accuracy = np.mean(scores, axis=0)
    map_cell = f"{format_percent(trained_map)} ({format_percent(pretrained_map)})"
    yield "MAP@R of species added after training (pretrained encoder)", "", map_cell
    yield "Unknown species, AUROC", "", f"{unknown_auroc:.3f}"
    yield "First candidate correct, species with five photos", "", format_percent(few_shot_accuracy)


def score_parts(lake: Lake, examples: pa.Table, photos: Sequence[CubPhoto], queries: CubQueries) -> ComparisonRow:
    """Train with `ANNOTATED_CROP_COUNT` annotated crops. A part is correct within a tenth of the box's long side."""
    training_rows = np.flatnonzero(np.array(examples["use"].to_pylist()) == "train")
    annotated_rows = np.random.default_rng(0).choice(training_rows, ANNOTATED_CROP_COUNT, replace=False)
    photo_indices = cub.find_photo_indices(lake, examples, photos)
    sources = [photos[index] if row in annotated_rows else None for row, index in enumerate(photo_indices)]
    card = cub.train_model(lake, cub.set_part_annotations(examples, sources), lake.settings.training)
    model = registry.load_model(lake, card)
    hits: dict[str, list[bool]] = {part: [] for part in CUB_PART_NAMES}
    for photo, subject in zip(queries.photos, queries.subjects, strict=True):
        predicted, region = model.locate_parts(subject.crop), get_crop_region(subject.boxes[0], lake.settings.crops)
        tolerance = np.multiply(photo.box[2:], photo.size).max() / 10
        for part, names in CUB_PART_NAMES.items():
            if expected := [photo.parts[name] for name in names if name in photo.parts]:
                errors = (np.multiply(predicted[part], region[2:]) + region[:2] - expected) * photo.size
                hits[part].append(np.linalg.norm(errors, axis=1).min() <= tolerance)
    accuracies = ", ".join(format_percent(np.mean(values)) for values in hits.values())
    return "Bill, eye within a tenth of the box", "", accuracies


def main(
    cub_directory: Path,
    weights: Path,
    work_directory: Annotated[Path, typer.Argument(help="Holds the workspace and cached results, which are reused.")],
    profile: str = "birds",
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE")] = None,
    headline_only: Annotated[
        bool, typer.Option("--headline-only", help="Score only the clean queries, and train no further models.")
    ] = False,
    baseline: Annotated[bool, typer.Option(help="Run the plain script, which is the slowest part.")] = True,
) -> None:
    photos = cub.read_cub(cub_directory)
    training_photos = [photo for photo in photos if photo.is_training]
    test_photos = [photo for photo in photos if not photo.is_training]
    lake = cub.build_lake(work_directory, photos, weights, profile, assignments or ())
    corrupted_photos = cub.write_corrupted_copies(work_directory, test_photos)
    snapshot, queries = open_snapshot(lake), CubQueries(lake, test_photos)
    examples = snapshot.read_table("training_set.examples")
    baseline_scores: dict[str, dict[str, float]] = (
        score_baseline(work_directory, weights, training_photos, clean=test_photos, corrupted=corrupted_photos)
        if baseline
        else defaultdict(lambda: defaultdict(lambda: np.nan))
    )
    evaluator = Evaluator.from_examples(lake, examples, registry.get_serving_model(lake))
    rows = list(iter_headline_rows(evaluator, queries, baseline_scores["clean"]))
    if not headline_only:
        baseline_error = 1 - baseline_scores["corrupted"]["recall_at_1"]
        error = 1 - CubQueries(lake, corrupted_photos).score_model(evaluator).compute_means()["first_candidate"]
        rows.append(("First candidate wrong, corrupted queries", format_percent(baseline_error), format_percent(error)))
        rows += iter_rare_species_rows(lake, examples, queries)
        rows.append(score_parts(lake, examples, training_photos, queries))
    training_seconds = sum(snapshot.get_manifest(asset).seconds for asset in ("stage1_model", "stage2_model"))
    rows.append(("Training, seconds", "", f"{training_seconds:.0f}"))
    if not (student := snapshot.get_manifest("student_model")).skipped:
        student_card = registry.get_card(lake, student.facts["model"])
        scores = queries.score_model(Evaluator.from_examples(lake, examples, student_card)).compute_means()
        retrieval_cell = f"{format_percent(scores['recall_at_1'])}, {format_percent(scores['map_at_r'])}"
        rows.append(("Student: first candidate wrong", "", format_percent(1 - scores["first_candidate"])))
        rows.append(("Student: Recall@1, MAP@R", "", retrieval_cell))
        rows.append(("Student: steps, seconds", "", f"{student.counts['steps']}, {student.seconds:.0f}"))
    print_markdown_table(["Percent", "Plain script", f"{profile} ({registry.get_serving_model(lake).id})"], rows)


if __name__ == "__main__":
    typer.run(main)
