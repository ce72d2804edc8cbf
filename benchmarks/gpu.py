"""Measures the CUDA backend on `cub-30`: speed, agreement with the CPU, and the gain from fine-tuning the backbone.

python -m benchmarks.gpu speed|agreement|tuning WORK

For the published clothing recipe on a GPU, run: python -m benchmarks.clothing "published in full, no labels"
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.measurement import DATA_DIRECTORY, YOLO_WEIGHTS, measure_vsfg
from benchmarks.speed import YOLO_OPTIONS, copy_to_card, create_workspace, list_cub_photos
from testkit import cub
from vsfg_pipeline.lake.archive import iter_crop_images
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.training.evaluation import Evaluator
from vsfg_pipeline.utils.geometry import Box

METRICS = ("first_candidate", "three_candidates", "map_at_r")
_KEPT_CROPS_SQL = "SELECT crop_id, picture_id, x, y, w, h FROM crops.crops WHERE status = 'kept'"

app = typer.Typer(help=__doc__)


@app.command("speed")
def measure_speed(work_directory: Path) -> None:
    """Time `vsfg run` in a new process on the 900 training photos, without labels."""
    work_directory.mkdir(parents=True)
    card = copy_to_card(work_directory / "card", list_cub_photos(is_training=True))
    workspace = create_workspace(work_directory / "lake", *YOLO_OPTIONS)
    print(f"vsfg run: {measure_vsfg(workspace, 'run', card).seconds:.1f} s")
    snapshot = open_snapshot(Lake(workspace))
    for asset in ("raw_media", "detections", "crops", "features"):
        print(f"  {asset}: {sum(manifest.seconds for manifest in snapshot.list_manifests(asset)):.1f} s")
    print(f"vsfg search: {measure_vsfg(workspace, 'search', next(card.iterdir())).seconds:.1f} s", flush=True)


@app.command("agreement")
def compare_backends(work_directory: Path, weights: str = str(YOLO_WEIGHTS)) -> None:
    """Compare the boxes and features of the two backends on a fifth of the training photos and the owl frames."""
    work_directory.mkdir(parents=True)
    card = copy_to_card(work_directory / "card", list_cub_photos(is_training=True)[::5])
    lakes = []
    for backend in ("torch", "cuda"):
        options = f"--set=detector.weights={weights}", f"--set=runtime.backend={backend}"
        workspace = create_workspace(work_directory / backend, *options)
        measure_vsfg(workspace, "run", card, DATA_DIRECTORY / "nest-cameras" / "owls")
        lakes.append(Lake(workspace))
    cpu_crops, gpu_crops = (open_snapshot(lake).query(_KEPT_CROPS_SQL).to_pylist() for lake in lakes)
    ious = np.array([_find_max_iou(crop, gpu_crops) for crop in cpu_crops])
    gpu_only_count = sum(_find_max_iou(crop, cpu_crops) < 0.5 for crop in gpu_crops)
    cpu_crop_ids = [crop["crop_id"] for crop in cpu_crops]
    print(f"Kept boxes: {len(cpu_crops)} on the CPU, {len(gpu_crops)} on the GPU")
    print(f"  only on the CPU {(ious < 0.5).sum()}, only on the GPU {gpu_only_count}")
    print(f"  IoU: median {np.median(ious):.4f}, lowest {np.sort(ious)[:6].round(3)}")
    print(f"  same crop id: {len(set(cpu_crop_ids) & {crop['crop_id'] for crop in gpu_crops})}")
    images = list(iter_crop_images(lakes[0], cpu_crop_ids))
    models = (registry.load_model(lake, registry.get_pretrained_card(lake)) for lake in lakes)
    cpu_features, gpu_features = (l2_normalize(np.array(list(model.extract_features(images)))) for model in models)
    cosines = (cpu_features * gpu_features).sum(axis=1)
    print(f"Cosine of the same crops' features: mean {cosines.mean():.6f}, minimum {cosines.min():.6f}")


def _find_max_iou(crop: dict[str, Any], other_crops: Sequence[dict[str, Any]]) -> float:
    """Return the highest IoU of `crop` with those of `other_crops` that are in the same picture."""
    other_boxes = (Box.from_row(other) for other in other_crops if other["picture_id"] == crop["picture_id"])
    return max(map(Box.from_row(crop).compute_iou, other_boxes), default=0)


@app.command("tuning")
def measure_fine_tuning(
    work_directory: Path,
    profile: str = "birds",
    assignments: Annotated[list[str] | None, typer.Option("--set")] = None,
    new_species: Annotated[
        bool, typer.Option(help="Also train without a third of the species, selected by training.seed.")
    ] = False,
) -> None:
    """Train on the 900 training photos, and score every model on the 801 test photos, clean and corrupted."""
    photos = cub.read_cub(DATA_DIRECTORY / "cub-30")
    lake = cub.build_lake(work_directory, photos, YOLO_WEIGHTS, profile, assignments or ())
    test_photos, snapshot = [photo for photo in photos if not photo.is_training], open_snapshot(lake)
    examples = snapshot.read_table("training_set.examples")
    assets = ("stage1_model", "stage2_model", "student_model")
    print({asset: round(snapshot.get_manifest(asset).seconds) for asset in assets})
    queries = cub.CubQueries(lake, test_photos)
    corrupted_queries = cub.CubQueries(lake, cub.write_corrupted_copies(work_directory, test_photos))
    for card in registry.list_cards(lake):
        evaluator = Evaluator.from_examples(lake, examples, card)
        summary = queries.score_model(evaluator).summarize()
        scores = {metric: summary[metric] for metric in METRICS}
        scores["corrupted"] = corrupted_queries.score_model(evaluator).summarize()["first_candidate"]
        print(card.id, card.steps, scores, "serving" * (card.id == registry.get_serving_model(lake).id), flush=True)
    if new_species:
        species, settings = np.array(examples["species"].to_pylist()), lake.settings.training
        held_out = np.random.default_rng(0).permutation(np.unique(species))[settings.seed % 3 :: 3]
        card = cub.train_model(lake, examples.filter(~np.isin(species, held_out)), settings)
        evaluator = Evaluator.from_examples(lake, examples, card)
        print("New species:", queries.score_model(evaluator, np.isin(queries.species, held_out)).compute_means())


if __name__ == "__main__":
    app()
