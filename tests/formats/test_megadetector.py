import shutil

import av
import numpy as np
import pytest

from testkit.workspace import build_asset, create_test_lake, run_pipeline
from tests.formats.support import AMBER, dump_store, fetch_rows, import_file, list_decisions, read_json, write_json
from vsfg_pipeline.formats.exporter import export_lake
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box


def build_detection(conf=0.9, category="1", bbox=(0.1, 0.2, 0.3, 0.4), **fields):
    return {"category": category, "conf": conf, "bbox": bbox, **fields}


def test_real_results_replace_detector_and_round_trip(tmp_path, shared_data):
    results = shared_data / "megadetector/detections.json"
    lake = create_test_lake(tmp_path / "workspace")
    lake.batches.add(results.parent)
    before = dump_store(lake)
    assert import_file(lake, results, dry_run=True).imported == 6
    assert dump_store(lake) == before
    import_file(lake, results)
    before = dump_store(lake)
    assert import_file(lake, results).changes["added"] == 0
    assert dump_store(lake) == before

    run_pipeline(lake)
    assert fetch_rows(lake, "SELECT x, y, w, h, source FROM crops WHERE path LIKE '%Agouti%'") == [
        (0.7187, 0.4972, 0.0479, 0.1166, "megadetector")
    ]
    assert fetch_rows(lake, "SELECT empty FROM frames WHERE path LIKE '%CA-11%'") == [(True,)]
    exported = read_json(export_lake(lake, "megadetector", tmp_path / "out.json").path)["images"]
    exported = {image["file"].removeprefix("megadetector/"): image["detections"] for image in exported}
    for image in read_json(results)["images"]:
        actual, expected = (
            np.array(sorted([item["conf"], *item["bbox"]] for item in detections))
            for detections in (exported[image["file"]], image["detections"])
        )
        assert actual == pytest.approx(expected, abs=2e-4)


def test_import_handles_failures_repeats_classifications_and_unknown_fields(unlabeled_lake, tmp_path):
    results = {
        "info": {"format_version": "1.6"},
        "detection_categories": {"1": "animal", "2": "person", "7": "bird"},
        "classification_categories": {"0": AMBER},
        "images": [
            {
                "file": "North\\a1.jpg",
                "detections": [build_detection(classifications=[["0", 0.99]], mine=1)],
                "failure": None,
            },
            {"file": "North/a2.jpg", "detections": [build_detection(-0.9)]},
            {"file": "North/b2.jpg", "failure": "Failure image access", "detections": None},
            {"file": "North/guess.jpg", "detections": [build_detection(category=7)]},
            {"file": "North/empty.jpg", "detections": [build_detection(category="9")]},
            {"file": "North/walker.jpg", "detections": [build_detection(category="2")]},
            {"file": "North/marten.jpg", "detections": [build_detection(bbox=[10, 20, 30, 40])]},
            {"file": "North/lost.jpg", "detections": []},
            {"file": "Meadow/unlabelled.jpg", "detections": [{"conf": 0.5}]},
        ],
    }
    report = import_file(unlabeled_lake, write_json(tmp_path / "md.json", results))
    assert report.imported == 5
    assert {row.where: row.reason for row in report.skipped} == {
        "image 3": "failed in MegaDetector",
        "image 7": "bad box",
        "image 8": "not found",
        "image 9": "not valid",
    }
    assert list_decisions(unlabeled_lake, "label") == []
    first = list_decisions(unlabeled_lake, "box")[0]
    assert first.box == Box(0.1, 0.2, 0.3, 0.4)
    assert first.value["extra"] == {"classifications": [[AMBER, 0.99]], "mine": 1}

    build_asset(unlabeled_lake, "batch_ledger")
    crops = {
        file: rest for file, *rest in fetch_rows(unlabeled_lake, "SELECT file, status, source FROM batch_ledger.crops")
    }
    assert crops["North/a1.jpg"] == crops["North/guess.jpg"] == ["kept", "megadetector"]
    assert crops["North/a2.jpg"][0] != "kept"
    assert crops["North/b2.jpg"] == ["kept", "detector"]
    assert crops["North/walker.jpg"][0] == "person"
    assert "North/empty.jpg" not in crops


def test_clip_frame_numbers_round_trip(tmp_path):
    (tmp_path / "card").mkdir()
    with av.open(tmp_path / "card/clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", rate=20, width=160, height=128)
        for index in range(60):
            pixels = np.random.default_rng(index).integers(0, 255, (128, 160, 3), np.uint8)
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        clip.mux(stream.encode())
    lake = create_test_lake(tmp_path / "workspace")
    lake.batches.add(tmp_path / "card")
    image = {"file": "clip.mp4", "frame_rate": 20, "detections": [build_detection(frame_number=30)]}
    assert import_file(lake, write_json(tmp_path / "md.json", {"images": [image]})).skipped == []
    assert [decision.frame_ms for decision in list_decisions(lake, "box")] == [1500]
    run_pipeline(lake)
    (exported,) = read_json(export_lake(lake, "megadetector", tmp_path / "out.json").path)["images"]
    assert (exported["frame_rate"], exported["detections"]) == (
        20,
        [build_detection(bbox=[0.1, 0.2, 0.3, 0.4], frame_number=30)],
    )
    assert 30 in exported["frames_processed"]

    coco = export_lake(lake, "coco", tmp_path / "coco.json").path
    other = create_test_lake(tmp_path / "other")
    other.batches.add(shutil.copytree(tmp_path / "card", tmp_path / "elsewhere/card"))
    assert not import_file(other, coco).skipped
    assert [(item.frame_ms, item.box) for item in list_decisions(other, "box") if item.box] == [
        (1500, Box(0.1, 0.2, 0.3, 0.4))
    ]


def test_export_marks_predictions(station, tmp_path):
    results = read_json(export_lake(station, "megadetector", tmp_path / "md.json").path)
    detections = {image["file"]: image["detections"] for image in results["images"]}
    names = results["classification_categories"]
    (labeled,), (predicted,) = detections["card/North/a1.jpg"], detections["card/North/guess.jpg"]
    assert (labeled["predicted"], names[labeled["classifications"][0][0]]) == (False, AMBER)
    assert (predicted["predicted"], names[predicted["classifications"][0][0]]) == (True, AMBER)
    assert detections["card/North/empty.jpg"] == []
    assert results["info"]["format_version"] == "1.6"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"images": [', "not valid JSON"),
        (b"[]", "is not MegaDetector results"),
        (b'{"images": 3}', "has 3 for 'images'"),
        (b'{"info": {"format_version": "2.0"}, "images": []}', "reads 1.x"),
        ('{"images": [{"file": "é"}]}'.encode("cp1252"), "--encoding"),
    ],
)
def test_error_names_invalid_file(unlabeled_lake, tmp_path, content, message):
    (tmp_path / "md.json").write_bytes(content)
    with pytest.raises(VsfgError, match=rf"md\.json.*{message}"):
        import_file(unlabeled_lake, tmp_path / "md.json")
