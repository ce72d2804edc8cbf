"""Implements `vsfg evaluate`: scores a model on the current lake or on a directory of labelled photos."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.scan import list_photos
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.models import registry
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.search.subjects import QuerySubject, extract_subjects
from vsfg_pipeline.stages.ingest.decoding.photos import open_photo, read_photo
from vsfg_pipeline.stages.ingest.decoding.picture_id import compute_photo_id
from vsfg_pipeline.stages.ingest.decoding.tasks import is_infrared
from vsfg_pipeline.stages.ingest.detector_runner import IMPORTED_FRAME_SIDE
from vsfg_pipeline.stages.training.evaluation import EvaluationResults, Evaluator, estimate_mean
from vsfg_pipeline.stages.training.examples import select_examples
from vsfg_pipeline.stages.training.instance_retrieval import evaluate_instance_retrieval
from vsfg_pipeline.stages.training.item_recall import score_items
from vsfg_pipeline.stages.training.report import write_report
from vsfg_pipeline.taxonomy.lake_names import build_name_resolver, parse_directory_labels
from vsfg_pipeline.taxonomy.names import MISSPELLING_KIND, RawTaxonName
from vsfg_pipeline.taxonomy.spelling import normalize_name
from vsfg_pipeline.utils.errors import UnreadableFileError, VsfgError, format_truncated_list
from vsfg_pipeline.utils.progress import track_progress

PHOTO_CHUNK_SIZE = 64


def evaluate_model(lake: Lake, model_id: str | None, directory: Path | None) -> dict[str, Any]:
    """Return the summary for `directory`, or else for the validation split, with any query batches under `field`.

    For instance retrieval, `items` scores real queries that have item labels, and `views` scores augmented views.
    """
    card = registry.get_card(lake, model_id) if model_id else registry.get_serving_model(lake)
    snapshot = open_snapshot(lake)
    examples = select_examples(snapshot, lake.settings)
    evaluator = Evaluator.from_examples(lake, examples, card)
    item_scores = (
        {}
        if directory or not lake.settings.training.is_instance_retrieval
        else _score_instance_retrieval(evaluator, snapshot, examples)
    )
    if not evaluator.members and not item_scores:
        raise VsfgError("The lake has no labelled crops to compare queries with. Add labels, then use `vsfg run`.")
    notes: list[str] = []
    results: dict[str, EvaluationResults] = {}
    if directory:
        results = {"folder": score_directory(evaluator, snapshot, directory, notes)}
    elif evaluator.members:
        query_sets = {"validation": evaluator.evaluate_validation(), "field": evaluator.evaluate_field()}
        results = {name: result for name, result in query_sets.items() if result.rows}
    if not results and not item_scores:
        raise VsfgError(
            f"{card.id} has no held-out validation crops. Label more photos, or use `vsfg evaluate FOLDER`."
        )
    summaries = {name: {"source": name, **result.summarize()} for name, result in results.items()}
    report = write_report(evaluator, results, f"{card.id}-{'folder' if directory else 'lake'}")
    primary = summaries.pop(next(iter(summaries))) if summaries else {}
    return {"model": card.id, **primary, **summaries, **item_scores, "notes": notes, "report": str(report)}


def _score_instance_retrieval(evaluator: Evaluator, snapshot: Snapshot, examples: pa.Table) -> dict[str, Any]:
    lake, card = evaluator.lake, evaluator.card
    view_scores = evaluate_instance_retrieval(
        lake, examples, card, evaluator.head, registry.load_training_picture_ids(lake, card)
    )
    scores = {
        "items": score_items(lake, snapshot, card),
        "views": estimate_mean(*view_scores) if len(view_scores.values) else None,
    }
    return {name: score for name, score in scores.items() if score}


def score_directory(evaluator: Evaluator, snapshot: Snapshot, directory: Path, notes: list[str]) -> EvaluationResults:
    """Query each photo as `vsfg search` does. A photo without a crop counts as a miss. Warnings go to `notes`."""
    lake = evaluator.lake
    species_by_photo = _read_directory_labels(lake, directory, set(evaluator.gallery.species), notes)
    model, trained_ids = (
        registry.load_model(lake, evaluator.card),
        registry.load_training_picture_ids(lake, evaluator.card),
    )
    groups = snapshot.query(
        "SELECT picture_id, min(group_id) FROM crops JOIN splits.crops USING (crop_id) GROUP BY ALL"
    )
    group_by_picture = dict(zip(*groups.to_pydict().values(), strict=True))
    rows, has_crop, unreadable = [], [], []
    features: list[np.ndarray] = []
    photos = track_progress(species_by_photo, "Evaluating", len(species_by_photo), "photo")
    while chunk := list(islice(photos, PHOTO_CHUNK_SIZE)):
        subjects = extract_subjects(chunk, lake.settings, lake.settings.crops)
        features += model.extract_features(subject.crop for subject in subjects if isinstance(subject, QuerySubject))
        for photo, subject in zip(chunk, subjects, strict=True):
            has_crop.append(isinstance(subject, QuerySubject))
            if isinstance(subject, UnreadableFileError):
                unreadable.append(f"{photo} ({subject})")
            picture_id, infrared = _identify_photo(lake, photo) if has_crop[-1] else (str(photo), None)
            row = {
                "picture_id": picture_id,
                "group_id": group_by_picture.get(picture_id, picture_id),
                "species": species_by_photo[photo],
            }
            rows.append(row | {"station": None, "infrared": infrared})
    _add_note(notes, "photos cannot be read and count as misses", unreadable)
    trained_photos = [
        str(photo) for photo, row in zip(species_by_photo, rows, strict=True) if row["picture_id"] in trained_ids
    ]
    _add_note(notes, "photos were trained on, so these scores are optimistic", trained_photos)
    return evaluator.score_queries(pa.Table.from_pylist(rows), np.array(has_crop), np.array(features))


def _identify_photo(lake: Lake, photo: Path) -> tuple[str, bool | None]:
    """Return the photo's picture id and whether it is infrared."""
    with open_photo(photo, lake.settings.limits) as image:
        picture_id = compute_photo_id(photo, image)
    return picture_id, is_infrared(read_photo(photo, IMPORTED_FRAME_SIDE, lake.settings.limits).image)


def _read_directory_labels(lake: Lake, directory: Path, in_gallery: set[str], notes: list[str]) -> dict[Path, str]:
    """Return each photo's species, parsed as `--labels folders` does and spelled as in the gallery."""
    kind, kinds = lake.settings.words.species, lake.settings.words.species_plural
    if not directory.is_dir():
        raise VsfgError(f"{directory} is not a directory. Pass a directory with one subdirectory of photos per {kind}.")
    directory_by_photo = {photo: "/".join(photo.relative_to(directory).parts[:-1]) for photo in list_photos(directory)}
    labels = parse_directory_labels(directory.resolve().name, set(directory_by_photo.values()))
    raw_names = {name: RawTaxonName(label["species"]) for name, label in labels.items()}
    resolver, spelling = (
        build_name_resolver(lake, raw_names.values()),
        {normalize_name(name): name for name in in_gallery},
    )
    species = {}
    for name, item in raw_names.items():
        taxon = resolver.resolve(item)
        if taxon.kind == MISSPELLING_KIND:
            raise VsfgError(
                f"{directory / name} is not a known {kind}. Did you mean '{taxon.taxon}'? Rename the directory."
            )
        if taxon.species:
            species[name] = spelling.get(normalize_name(taxon.species), taxon.species)
    labelled = {photo: species[name] for photo, name in directory_by_photo.items() if name in species}
    if not in_gallery & set(labelled.values()):
        raise VsfgError(
            f"No photo in {directory} is in a directory named after a {kind} that the lake has labels for. "
            f"Sort the photos into directories such as '{min(in_gallery)}'."
        )
    _add_note(
        notes,
        f"photos are not in a {kind} directory and are skipped",
        [str(item) for item in directory_by_photo if item not in labelled],
    )
    absent = sorted(set(labelled.values()) - in_gallery)
    _add_note(notes, f"{kinds} have no labelled crops in the lake, so their photos count as misses", absent)
    return labelled


def _add_note(notes: list[str], description: str, items: list[str]) -> None:
    if items:
        notes.append(f"{len(items):,} {description}: {format_truncated_list(items)}")
