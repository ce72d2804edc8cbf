from datetime import datetime

import pytest

from testkit.workspace import build_asset
from tests.formats.support import (
    AMBER,
    BLUE,
    dump_store,
    fetch_rows,
    import_file,
    list_decisions,
    read_json,
    write_json,
)
from vsfg_pipeline.formats.exporter import export_lake
from vsfg_pipeline.utils.errors import VsfgError

CATEGORIES = [{"id": 0, "name": "empty"}, {"id": 1, "name": "amber_pipwick"}, {"id": 2, "name": BLUE}]


def write_dataset(directory, images, annotations):
    images = [{"id": id_, "file_name": f"North/{id_}.jpg", **fields} for id_, fields in images.items()]
    annotations = [{"id": index, **item} for index, item in enumerate(annotations)]
    return write_json(directory / "cct.json", {"images": images, "categories": CATEGORIES, "annotations": annotations})


def test_import_reads_boxes_sequences_blanks_stations_and_times(unlabeled_lake, tmp_path):
    burst = {"seq_id": 9, "location": "007", "datetime": "2019-12-31 09:52:50"}
    file = write_dataset(
        tmp_path,
        {
            "a1": burst,
            "a2": burst,
            "b2": {"width": 640, "height": 480},
            "guess": {},
            "marten": {"rights_holder": "Marsh"},
            "empty": {},
        },
        [
            {"image_id": "a1", "category_id": 1, "sequence_level_annotation": True},
            {"image_id": "b2", "category_id": 2, "bbox": [64, 96, 320, 240], "sex": "M", "wind": 4},
            {"image_id": "guess", "category_id": 1, "bbox_relative": [0.1, 0.1, 0.6, 0.6]},
            {"image_id": "marten", "category_id": 2, "bbox": [32, 24, 160, 120], "score": 0.8},
            {"image_id": "empty", "category_id": 0},
            {"image_id": "nowhere", "category_id": 0},
        ],
    )
    before = dump_store(unlabeled_lake)
    assert import_file(unlabeled_lake, file, dry_run=True).imported == 6
    assert dump_store(unlabeled_lake) == before
    assert [row.where for row in import_file(unlabeled_lake, file).skipped] == ["annotation 6"]
    before = dump_store(unlabeled_lake)
    import_file(unlabeled_lake, file)
    assert dump_store(unlabeled_lake) == before

    build_asset(unlabeled_lake, "labels")
    assert fetch_rows(unlabeled_lake, "SELECT file, x, y, w, h FROM crops WHERE source = 'coco' ORDER BY file") == [
        ("North/b2.jpg", 0.1, 0.2, 0.5, 0.5),
        ("North/guess.jpg", 0.1, 0.1, 0.6, 0.6),
        ("North/marten.jpg", 0.1, 0.1, 0.5, 0.5),
    ]
    assert fetch_rows(
        unlabeled_lake, "SELECT file, taxon, blank FROM labels.frames JOIN media USING (picture_id) ORDER BY 1"
    ) == [
        ("North/a1.jpg", AMBER, False),
        ("North/a2.jpg", AMBER, False),
        ("North/b2.jpg", BLUE, False),
        ("North/empty.jpg", None, True),
        ("North/guess.jpg", AMBER, False),
    ]
    assert {"species": BLUE, "sex": "male", "extra": {"wind": 4}} in [
        item.value for item in list_decisions(unlabeled_lake, "label")
    ]
    assert {"extra": {"rights_holder": "Marsh"}} in [item.value for item in list_decisions(unlabeled_lake, "label")]
    assert fetch_rows(unlabeled_lake, "SELECT station, taken_at FROM media WHERE file = 'North/a2.jpg'") == [
        ("007", datetime(2019, 12, 31, 9, 52, 50))
    ]


@pytest.mark.parametrize(
    ("image", "annotation", "message"),
    [
        ({}, {"bbox": [0.1, 0.1, 0.5, 0.5]}, "in pixels"),
        ({}, {"bbox": [900, 10, 50, 50]}, "not on the picture"),
        ({"width": 240, "height": 320}, {"bbox": [10, 10, 50, 50]}, "upright"),
        ({}, {"category_id": 5}, "category 5"),
    ],
)
def test_image_with_invalid_annotation_is_skipped(unlabeled_lake, tmp_path, image, annotation, message):
    file = write_dataset(tmp_path, {"a1": image}, [{"image_id": "a1", "category_id": 1, **annotation}])
    (skipped,) = import_file(unlabeled_lake, file).skipped
    assert message in skipped.detail
    assert list_decisions(unlabeled_lake, "label") == list_decisions(unlabeled_lake, "box") == []


def test_ambiguous_date_needs_date_order(unlabeled_lake, tmp_path):
    file = write_dataset(tmp_path, {"a1": {"datetime": "01/02/2020 10:00"}}, [{"image_id": "a1", "category_id": 1}])
    report = import_file(unlabeled_lake, file)
    assert "--date-order" in report.notes[0]
    assert report.changes["times and places"] == 0
    assert import_file(unlabeled_lake, file, date_order="dmy").changes["times and places"] == 1


def test_duplicate_image_id_is_rejected(unlabeled_lake, tmp_path):
    with pytest.raises(VsfgError, match="two images have the id a1"):
        import_file(unlabeled_lake, write_dataset(tmp_path, {"a1": {}, "a2": {"id": "a1"}}, []))


def test_round_trip_keeps_labels_and_does_not_confirm_predictions(station, unlabeled_lake, tmp_path):
    file = export_lake(station, "coco", tmp_path / "out.json").path
    exported = read_json(file)
    names = {category["id"]: category["name"] for category in exported["categories"]}
    images = {image["file_name"]: image for image in exported["images"]}
    by_image = {item["image_id"]: item for item in exported["annotations"]}
    first, predicted = (by_image[images[f"card/North/{name}.jpg"]["id"]] for name in ("a1", "guess"))
    assert names[0] == "empty"
    assert (names[first["category_id"]], first["predicted"], first["sex"]) == (AMBER, False, "female")
    assert (names[predicted["category_id"]], predicted["predicted"], predicted["score"]) == (AMBER, True, 0.9)
    assert images["card/North/a2.jpg"].items() >= {
        "datetime": "2024-05-01 06:00:02+02:00", "location": "North", "frame_num": 1, "seq_num_frames": 2
    }.items()  # fmt: skip

    assert not import_file(unlabeled_lake, file).skipped
    build_asset(unlabeled_lake, "labels")
    for query in (
        "SELECT file, taxon, count, blank, sex, age FROM labels.frames JOIN media USING (picture_id) ORDER BY 1",
        "SELECT file, round(x, 3), round(h, 3) FROM crops WHERE source != 'detector' AND NOT has_person ORDER BY 1",
    ):
        assert fetch_rows(unlabeled_lake, query) == fetch_rows(station, query)
