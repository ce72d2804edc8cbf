"""Detection quality with the default settings, on real photos. benchmarks.detection measures all of them."""

from pathlib import Path

import pytest
from PIL import Image

from testkit.detection import DetectedFrame, detect_frames, upscale_frame
from testkit.labelled_frames import LabelledFrame, read_empty_frames, read_owl_frames, read_portraits, sample_frames
from vsfg_pipeline.config.models import DetectorSettings, RuntimeSettings
from vsfg_pipeline.config.weights import HUB_DETECTOR
from vsfg_pipeline.models.detection import load_detector
from vsfg_pipeline.models.detection.yolo import import_ultralytics

EMPTY_FRAME_COUNT = 20
DETR_PORTRAIT_COUNT = 100


@pytest.fixture(scope="module", params=["yolo", "detr"])
def settings(request, shared_data):
    yolo_path = shared_data / "weights" / "yolo11n.pt"
    return DetectorSettings(weights=str(yolo_path) if request.param == "yolo" else HUB_DETECTOR)


@pytest.fixture(scope="module")
def detector(settings):
    return load_detector(settings, RuntimeSettings())


@pytest.fixture(scope="module")
def owl_frames(detector, shared_data):
    return detect_frames(detector, read_owl_frames(shared_data))


@pytest.fixture(scope="module")
def portraits(shared_data):
    return read_portraits(shared_data)


def test_owl_frame_recall_is_88_percent_with_few_crops(owl_frames):
    assert sum(frame.has_matching_crop() for frame in owl_frames) >= 0.88 * len(owl_frames)
    assert sum(len(frame.get_kept_boxes()) for frame in owl_frames) <= 2.5 * len(owl_frames)
    assert sum(frame.has_person() for frame in owl_frames) <= 1


def test_empty_frames_rarely_give_a_crop(detector, shared_data):
    frames = detect_frames(detector, sample_frames(read_empty_frames(shared_data), EMPTY_FRAME_COUNT))
    assert sum(bool(frame.get_kept_boxes()) for frame in frames) <= 0.15 * EMPTY_FRAME_COUNT


def test_portrait_gives_one_trainable_crop_of_its_bird(detector, settings, portraits):
    is_detr = settings.weights == HUB_DETECTOR
    frames = detect_frames(detector, sample_frames(portraits, DETR_PORTRAIT_COUNT) if is_detr else portraits[::3])
    assert sum(bool(frame.get_kept_boxes()) for frame in frames) >= 0.99 * len(frames)
    assert sum(frame.has_matching_subject() for frame in frames) >= 0.95 * len(frames)
    assert sum(len(frame.get_kept_boxes()) == 1 for frame in frames) >= 0.93 * len(frames)
    assert sum(frame.has_trainable_crop() for frame in frames) >= 0.95 * len(frames)


def test_bird_is_the_subject_of_an_upscaled_portrait(detector, portraits):
    frames = detect_frames(detector, sample_frames(portraits, 20), upscale_frame)
    assert sum(frame.has_matching_subject() for frame in frames) >= 18


def test_people_and_vehicles_are_reported_but_not_cropped(detector, shared_data):
    samples = Path(import_ultralytics().__file__).parents[1] / "assets"
    paths = [samples / "bus.jpg", samples / "zidane.jpg", shared_data / "awkward" / "vehicle.jpg"]
    street, portrait, truck = detect_frames(detector, map(LabelledFrame, paths))
    assert street.has_person() and portrait.has_person()
    assert "vehicle" in [result.status for result in truck.apply_filter()]
    assert street.get_kept_boxes() == portrait.get_kept_boxes() == truck.get_kept_boxes() == []


def test_detections_are_independent_of_adjacent_frames(detector, owl_frames):
    for frame in owl_frames[::12]:
        assert detect_frames(detector, [frame.truth])[0].detections == frame.detections


def test_torch_backend_gives_the_same_boxes(settings, owl_frames):
    confident_frames = [
        frame
        for frame in owl_frames
        if frame.detections and all(detection.confidence > 0.85 for detection in frame.detections)
    ][:2]
    assert len(confident_frames) == 2
    torch_detector = load_detector(settings, RuntimeSettings(backend="torch"))
    torch_frames = detect_frames(torch_detector, [frame.truth for frame in confident_frames])
    for expected, actual in zip(confident_frames, torch_frames, strict=True):
        pairs = zip(sorted(expected.get_kept_boxes()), sorted(actual.get_kept_boxes()), strict=True)
        assert all(expected_box.compute_iou(actual_box) > 0.9 for expected_box, actual_box in pairs)


def test_extreme_image_sizes_give_no_error_and_no_crop(detector):
    images = [Image.new("RGB", size, "gray") for size in [(1, 1), (3, 700), (2000, 5), (40, 30)]]
    frames = [DetectedFrame(LabelledFrame(Path()), detections, (9, 9)) for detections in detector.detect(images)]
    assert [frame.get_kept_boxes() for frame in frames] == [[]] * 4
