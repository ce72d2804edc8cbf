"""User-supplied detector weights. Most are YOLO11n with a modified head, so they still detect a real owl."""

import copy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from testkit.detection import detect_frames
from testkit.labelled_frames import read_owl_frames
from vsfg_pipeline.config.models import DetectorSettings, RuntimeSettings
from vsfg_pipeline.models.detection import Detection, load_detector
from vsfg_pipeline.models.detection.network import load_detection_network
from vsfg_pipeline.models.detection.yolo import import_ultralytics
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import FULL_FRAME

TORCH_RUNTIME = RuntimeSettings(backend="torch")
PERSON, CAR, BIRD = 0, 2, 14
tasks = import_ultralytics()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VSFG_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def yolo_file(shared_data):
    return shared_data / "weights" / "yolo11n.pt"


@pytest.fixture
def owl_frame(shared_data):
    return next(frame for frame in read_owl_frames(shared_data) if "20200415" in frame.path.parts)


def save_weights(model, path, side=640):
    torch.save({"model": model, "train_args": {"imgsz": side}}, path)
    return str(path)


def load_with_classes(yolo_file, classes):
    model, _ = tasks.load_checkpoint(yolo_file)
    head = model.model[-1]
    for branch in head.cv3:
        for name in ("weight", "bias"):
            setattr(branch[-1], name, torch.nn.Parameter(getattr(branch[-1], name)[list(classes.values())]))
    head.nc, model.names = len(classes), dict(enumerate(classes))
    return model


@pytest.mark.usefixtures("empty_cache")
def test_megadetector_style_weights_with_end_to_end_head_detect_the_owl(yolo_file, owl_frame, tmp_path):
    model = load_with_classes(yolo_file, {"animal": BIRD, "person": PERSON, "vehicle": CAR})
    head = model.model[-1]
    head.one2one_cv2, head.one2one_cv3 = copy.deepcopy(head.cv2), copy.deepcopy(head.cv3)
    head.end2end = True
    detector = load_detector(DetectorSettings(weights=save_weights(model, tmp_path / "md.pt", 960)), RuntimeSettings())
    (frame,) = detect_frames(detector, [owl_frame])
    assert detector.long_side == 960
    assert frame.has_matching_crop()
    assert {detection.second_look for detection in frame.detections} == {None}


@pytest.mark.usefixtures("empty_cache")
def test_custom_classes_are_subjects_unless_filtered_by_settings(yolo_file, owl_frame, tmp_path):
    weights = save_weights(
        load_with_classes(yolo_file, {"Burrowing owl": BIRD, "Marten": CAR, "Human": PERSON}), tmp_path / "a.pt"
    )

    def is_owl_detected(*classes):
        return detect_frames(
            load_detector(DetectorSettings(weights=weights, classes=classes), TORCH_RUNTIME), [owl_frame]
        )[0].has_matching_crop()

    assert is_owl_detected() and is_owl_detected("burrowing OWL")
    assert not is_owl_detected("marten")
    with pytest.raises(VsfgError, match="Did you mean 'marten'"):
        is_owl_detected("martin")


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["yolov10n.yaml", "yolov8n-rtdetr.yaml"])
def test_end_to_end_heads_match_ultralytics(architecture, tmp_path):
    torch.manual_seed(0)
    is_transformer = "rtdetr" in architecture
    model = (tasks.RTDETRDetectionModel if is_transformer else tasks.DetectionModel)(architecture, nc=3, verbose=False)
    weights = save_weights(model, tmp_path / "own.pt", 192)
    network = load_detection_network(weights, TORCH_RUNTIME)
    pixels = network.resize_input(np.random.default_rng(0).integers(0, 256, (120, 200, 3), np.uint8), 192)
    actual = network.runner.run(pixels)

    with torch.no_grad():
        reference = tasks.load_checkpoint(weights)[0]
        reference.end2end = reference.end2end or not is_transformer
        expected = reference(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0][0, 0].numpy()
    if not is_transformer:
        expected[:4] = np.r_[(expected[:2] + expected[2:4]) / 2, expected[2:4] - expected[:2]] / (
            pixels.shape[1::-1] * 2
        )
    assert len(actual) == 4 + 3
    assert actual[4:].max() == pytest.approx(expected[4], abs=1e-4)
    assert np.abs(actual[:4].T - expected[:4]).max(1).min() < 1e-3


@pytest.mark.usefixtures("empty_cache")
def test_invalid_weights_are_named_in_the_error(tmp_path, yolo_file):
    (tmp_path / "truncated.pt").write_bytes(yolo_file.read_bytes()[:5000])
    save_weights(tasks.ClassificationModel("yolo11n-cls.yaml", nc=2, verbose=False), tmp_path / "classifier.pt")
    for name, message in [
        ("truncated.pt", r"cannot load.*truncated\.pt"),
        ("classifier.pt", r"classifier\.pt holds a 'Classify'"),
    ]:
        with pytest.raises(VsfgError, match=message):
            load_detector(DetectorSettings(weights=str(tmp_path / name)), TORCH_RUNTIME)
    with pytest.raises(VsfgError, match="not a DETR detector"):
        load_detector(DetectorSettings(weights="timm/deit_tiny_patch16_224.fb_in1k"), TORCH_RUNTIME)


def test_weights_none_gives_one_full_frame_detection():
    detector = load_detector(DetectorSettings(weights="none"), TORCH_RUNTIME)
    assert list(detector.detect([Image.new("RGB", (50, 40))] * 2)) == [[Detection(FULL_FRAME, "animal", 1.0)]] * 2


def run_python(script, *arguments):
    prelude = """
import os, sys
from PIL import Image
from vsfg_pipeline.config.models import DetectorSettings, RuntimeSettings
from vsfg_pipeline.models.detection import load_detector
def run_detector(**runtime):
    detector = load_detector(DetectorSettings(weights=sys.argv[1]), RuntimeSettings(**runtime))
    assert max(detection.confidence for detection in next(detector.detect([Image.open(sys.argv[2])]))) > 0.5
"""
    process = subprocess.run([sys.executable, "-c", prelude + script, *arguments], capture_output=True, timeout=300)
    assert (process.returncode, process.stdout) == (0, b""), process.stderr


@pytest.mark.usefixtures("empty_cache")
def test_ultralytics_has_no_side_effects_and_accepts_any_path(yolo_file, owl_frame, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = """
opener = Image.open
run_detector(backend="torch")
assert Image.open is opener and "OMP_NUM_THREADS" not in os.environ
from ultralytics.utils import AUTOINSTALL, ONLINE
assert not (AUTOINSTALL or ONLINE)
"""
    run_python(script, shutil.copy(yolo_file, tmp_path / "O'Brien's [owls] 鸟.pt"), owl_frame.path)
    assert not (tmp_path / "config").exists()


def test_warm_start_imports_no_model_library(yolo_file, owl_frame):
    detector = load_detector(DetectorSettings(weights=str(yolo_file)), RuntimeSettings(backend="openvino"))
    assert detect_frames(detector, [owl_frame])[0].has_matching_crop()
    script = """
run_detector(backend="openvino")
assert not {"torch", "ultralytics", "transformers", "timm"} & set(sys.modules)
"""
    run_python(script, yolo_file, owl_frame.path)
