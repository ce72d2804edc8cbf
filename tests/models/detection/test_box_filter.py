"""The box filter: statuses, trainability and the order of query subjects."""

import json
import random

import pytest

from vsfg_pipeline.config.models import SubjectSettings
from vsfg_pipeline.models.detection import Detection, filter_detections, select_subjects
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box

DEFAULT_SETTINGS = SubjectSettings()
BIRD = Box(0.3, 0.3, 0.3, 0.4)
HEAD = Box(0.35, 0.32, 0.1, 0.1)


def create_animal(box, score=0.9, second_look=None):
    return Detection(box, "animal", score, second_look)


def get_statuses(*detections, settings=DEFAULT_SETTINGS):
    return [result.status for result in filter_detections(detections, 2000, 1500, settings)]


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        ([create_animal(BIRD, 0.2)], ["kept"]),
        ([create_animal(BIRD, 0.19)], ["weak"]),
        ([create_animal(BIRD, -0.9)], ["weak"]),
        ([create_animal(Box(0.5, 0.5, 0, 0.2))], ["weak"]),
        ([create_animal(BIRD, 0.05, second_look=0.6)], ["kept"]),
        ([create_animal(BIRD, 0.4, second_look=0.1)], ["weak"]),
        ([create_animal(Box(0, 0.94, 1, 0.06))], ["info_bar"]),
        ([create_animal(Box(0.4, 0.01, 0.05, 0.05))], ["kept"]),
        ([create_animal(HEAD, 0.5), create_animal(BIRD)], ["overlap", "kept"]),
        ([create_animal(FULL_FRAME, 0.5), create_animal(BIRD)], ["overlap", "kept"]),
        ([create_animal(HEAD, 0.85), create_animal(BIRD)], ["kept", "kept"]),
        ([create_animal(BIRD._replace(x=0.31), 0.85), create_animal(BIRD)], ["overlap", "kept"]),
        ([Detection(BIRD, "vehicle", 0.9)], ["vehicle"]),
        ([Detection(BIRD, "person", 0.1)], ["weak"]),
        ([Detection(BIRD, "person", 0.4), create_animal(BIRD)], ["overlap", "kept"]),
        ([Detection(BIRD, "person", 0.85), create_animal(BIRD)], ["person", "kept"]),
        ([Detection(BIRD, "person", 0.6), create_animal(BIRD, 0.3)], ["person", "kept"]),
        ([Detection(FULL_FRAME, "person", 0.4), create_animal(BIRD)], ["person", "kept"]),
        ([Detection(BIRD, "person", 0.4), Detection(BIRD, "vehicle", 0.9)], ["person", "vehicle"]),
    ],
)
def test_filter_assigns_expected_status(detections, expected):
    assert get_statuses(*detections) == expected


@pytest.mark.parametrize(
    ("detections", "reason"),
    [
        ([create_animal(BIRD)], None),
        ([create_animal(FULL_FRAME)], None),
        ([create_animal(Box(0.3, 0.2, 0.7, 0.6))], None),
        ([create_animal(Box(0.5, 0.5, 0.02, 0.02))], "tiny"),
        ([create_animal(Box(0.0, 0.5, 0.1, 0.3))], "cut_off"),
        ([create_animal(Box(0.4, 0.85, 0.3, 0.15))], "cut_off"),
        ([create_animal(HEAD), create_animal(BIRD)], "hidden"),
        ([create_animal(BIRD, 0.22)], "unclear"),
    ],
)
def test_low_quality_box_is_kept_but_not_trainable(detections, reason):
    assert filter_detections(detections, 2000, 1500, DEFAULT_SETTINGS)[0] == ("kept", reason is None, reason)


def test_query_subjects_are_ordered_by_prominence_with_full_frame_fallback():
    distant = Box(0.8, 0.1, 0.05, 0.05)
    assert select_subjects([create_animal(distant, 0.95), create_animal(BIRD, 0.85)], 800, 600, DEFAULT_SETTINGS) == [
        BIRD,
        distant,
    ]
    assert select_subjects([create_animal(BIRD, 0.1), Detection(HEAD, "person", 0.9)], 800, 600, DEFAULT_SETTINGS) == [
        FULL_FRAME
    ]


def test_filter_ignores_input_order_and_keeps_no_duplicates():
    rng = random.Random(0)
    for _ in range(300):
        detections = [
            Detection(
                Box(*(rng.uniform(0.1, 0.5) for _ in range(4))),
                rng.choice(["animal", "animal", "person", "vehicle"]),
                rng.choice([0.1, 0.3, 0.5, 0.9]),
            )
            for _ in range(rng.randrange(8))
        ]
        shuffled = rng.sample(detections, len(detections))
        results = dict(zip(detections, filter_detections(detections, 640, 480, DEFAULT_SETTINGS), strict=True))
        assert [results[detection] for detection in shuffled] == filter_detections(shuffled, 640, 480, DEFAULT_SETTINGS)
        kept = [detection.box for detection in detections if results[detection].status == "kept"]
        assert all(box.compute_iou(other_box) <= 0.6 for index, box in enumerate(kept) for other_box in kept[:index])


def test_megadetector_output_keeps_confident_animals_and_drops_weak_boxes(shared_data):
    output = json.loads((shared_data / "megadetector" / "detections.json").read_bytes())
    detection_statuses = []
    for image in output["images"]:
        detections = [
            Detection(Box(*box["bbox"]), output["detection_categories"][box["category"]], box["conf"])
            for box in image["detections"]
        ]
        detection_statuses += zip(detections, get_statuses(*detections), strict=True)
    assert {status for detection, status in detection_statuses if detection.score >= 0.8} == {"kept"}
    assert {status for detection, status in detection_statuses if detection.score < 0.2} == {"weak"}
