"""Measures the detector's recall and false positives, and prints the detector table of benchmarks/README.md.

python -m benchmarks.detection ../shared/data ../shared/data/weights/yolo11n.pt facebook/detr-resnet-50
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.measurement import print_markdown_table
from testkit.detection import DetectedFrame, detect_frames, mirror_frame, shrink_scene, upscale_frame
from testkit.labelled_frames import (
    LabelledFrame,
    read_empty_frames,
    read_labelled_frames,
    read_owl_frames,
    read_portraits,
    sample_frames,
)
from vsfg_pipeline.config.models import DetectorSettings, RuntimeSettings, SubjectSettings
from vsfg_pipeline.models.detection import load_detector

BLANK_FILENAMES = ("blank.jpg", "blank2.jpg", "blank3.jpg", "Reconyx_HC500_Hyperfire.jpg")


def format_count(frames: Sequence[DetectedFrame], predicate: Callable[[DetectedFrame], object]) -> str:
    return f"{sum(bool(predicate(frame)) for frame in frames):,} of {len(frames):,}"


def select_threshold(frames: Sequence[DetectedFrame]) -> SubjectSettings:
    """Return the `min_score` that maximizes recall minus false-positive rate. Ties go to the median candidate."""
    positives = [frame for frame in frames if frame.truth.animal_boxes]
    negatives = [frame for frame in frames if not frame.truth.animal_boxes]
    candidates = [SubjectSettings(min_score=step / 50) for step in range(3, 36)]
    scores = [
        sum(frame.has_matching_crop(settings) for frame in positives) / len(positives)
        - sum(bool(frame.get_kept_boxes(settings)) for frame in negatives) / len(negatives)
        for settings in candidates
    ]
    best = [settings for settings, score in zip(candidates, scores, strict=True) if score == max(scores)]
    return best[len(best) // 2]


def cross_validate_threshold(frames: Sequence[DetectedFrame]) -> dict[str, str]:
    """Score each camera with the threshold selected on the others. A camera's frames are all boxed or all empty."""
    rows = {}
    for camera in sorted({frame.truth.camera for frame in frames}):
        settings = select_threshold([frame for frame in frames if frame.truth.camera != camera])
        held_out = [frame for frame in frames if frame.truth.camera == camera]
        if held_out[0].truth.animal_boxes:
            title, count = (
                "owl frames found",
                format_count(held_out, partial(DetectedFrame.has_matching_crop, settings=settings)),
            )
        else:
            title, count = (
                "empty frames with a crop",
                format_count(held_out, partial(DetectedFrame.get_kept_boxes, settings=settings)),
            )
        rows[f"Held-out {camera}: {title} (selected `min_score`)"] = f"{count} ({settings.min_score:.2f})"
    return rows


def measure_detector(data_directory: Path, weights: str, sample_size: int | None) -> dict[str, str]:
    detect = partial(detect_frames, load_detector(DetectorSettings(weights=weights), RuntimeSettings()))
    owl_frames, empty_frames = read_owl_frames(data_directory), read_empty_frames(data_directory)
    portrait_frames = read_portraits(data_directory)
    portrait_frames = sample_frames(portrait_frames, sample_size or len(portrait_frames))
    detect(owl_frames[:10])  # Converts and loads the models.
    start_time = time.process_time()
    owls, empty = detect(owl_frames), detect(empty_frames)
    trap_end_time = time.process_time()
    portraits = detect(portrait_frames)
    end_time = time.process_time()
    animals = detect(read_labelled_frames(data_directory / "trap-cards", "animal"))
    upscaled = detect(portrait_frames[:200], upscale_frame)
    blanks = detect(LabelledFrame(data_directory / "awkward" / name, "blanks") for name in BLANK_FILENAMES)
    herons = detect(map(LabelledFrame, (data_directory / "camtrap-dp" / "example" / "media").iterdir()))
    has_match, has_crop = DetectedFrame.has_matching_crop, DetectedFrame.get_kept_boxes
    has_subject, has_person = DetectedFrame.has_matching_subject, DetectedFrame.has_person
    return {
        "Owl frames with a matching crop": format_count(owls, has_match),
        "Kept crops per owl frame": f"{sum(len(frame.get_kept_boxes()) for frame in owls) / len(owls):.2f}",
        "`trap-cards`: animal frames with a crop": format_count(animals, has_crop),
        "`trap-cards`: animal frames with a crop on an animal": format_count(animals, DetectedFrame.has_matching_crop),
        "`trap-cards`: empty frames with a crop": format_count(empty, has_crop),
        "Owl or empty frames withheld for a person": format_count(owls + empty, has_person),
        "Mirrored: owl frames found": format_count(detect(owl_frames, mirror_frame), has_match),
        "Mirrored: empty frames with a crop": format_count(detect(empty_frames, mirror_frame), has_crop),
        "At a third of the size: owl frames found": format_count(detect(owl_frames, shrink_scene), has_match),
        "Four other cameras: blanks with a crop": format_count(blanks, has_crop),
        "Infrared heron burst: frames with a crop": format_count(herons, has_crop),
        "`cub-30`: a crop is kept": format_count(portraits, has_crop),
        "`cub-30`: a kept crop matches the true box": format_count(portraits, has_match),
        "`cub-30`: the query's subject matches it": format_count(portraits, has_subject),
        "`cub-30`: exactly one crop": format_count(portraits, lambda frame: len(frame.get_kept_boxes()) == 1),
        "`cub-30`: a crop is trainable": format_count(portraits, DetectedFrame.has_trainable_crop),
        "`cub-30`: withheld for a person": format_count(portraits, has_person),
        "`cub-30` at twice the size: the query's subject matches": format_count(upscaled, has_subject),
        "CPU ms per trap frame, with decoding": f"{1000 * (trap_end_time - start_time) / len(owls + empty):.0f}",
        "CPU ms per portrait, with decoding": f"{1000 * (end_time - trap_end_time) / len(portraits):.0f}",
    } | cross_validate_threshold(owls + empty + blanks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("weights", nargs="+")
    parser.add_argument("--sample", type=int, help="The number of cub-30 photos to use. Default: all.")
    arguments = parser.parse_args()
    columns = [measure_detector(arguments.data_directory, weights, arguments.sample) for weights in arguments.weights]
    header = ["", *(Path(weights).name for weights in arguments.weights)]
    print_markdown_table(header, ([title, *(column[title] for column in columns)] for title in columns[0]))


if __name__ == "__main__":
    main()
