"""A model's output is never a label, whichever file it came in."""

import json

import pytest

from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.stages.labels.authorship import TableAuthorship
from vsfg_pipeline.stages.labels.keywords import parse_keyword_labels
from vsfg_pipeline.taxonomy.names import NameResolver, RawTaxonName

BOX = [0.2, 0.2, 0.5, 0.5]


def get_statuses(workspace):
    return dict(workspace.query_rows("SELECT file, status FROM batch_ledger.crops"))


def get_species(workspace):
    return [label.value["species"] for _, label, *_ in workspace.lake.decisions.list_active("label")]


@pytest.mark.parametrize(
    ("cells", "is_prediction"),
    [
        ({"confidence": "0.31"}, True),
        ({"Score": "0,99"}, True),
        ({"probability": "87%"}, True),
        ({"conf": "87"}, True),
        ({"classification_confidence": "1"}, True),
        ({"human_verified": "False"}, True),
        ({"identified_by": "Computer vision"}, True),
        ({"Classified by": "MegaDetector v5a"}, True),
        ({"classification_method": "machine"}, True),
        ({"classification_method": "machine", "is_verified": "TRUE", "confidence": "0.4"}, False),
        ({"classification_method": "human", "is_verified": "FALSE"}, False),
        ({"identified_by": "Ai Tanaka", "cv_confidence": "0.8"}, False),
        ({"predicted_probability": "0.4"}, True),
        ({"observer": "SpeciesNet"}, True),
        ({"method": "automatic camera"}, False),
        ({"confidence": "high"}, False),
        ({"confidence": "3"}, False),
        ({"body condition score": "2.5"}, False),
        ({"ai_label": "Jay", "confidence": "0.4"}, False),
        ({"vsfg_status": "predicted", "predicted_probability": "0.4"}, False),
    ],
)
def test_row_authorship(cells, is_prediction):
    assert bool(TableAuthorship("species", [cells]).explain_row(cells)) == is_prediction


def test_table_gives_labels_only_for_verified_rows(workspace):
    workspace.draw_photos(*(f"card/{name}.jpg" for name in "abcde"))
    workspace.add_batch("card")
    lines = (
        "relative_path,detection_confidence,classification_label,classification_confidence,is_verified,"
        "bbox_x,bbox_y,bbox_width,bbox_height",
        "a.jpg,0.1,Rook,0.97,TRUE,0.2,0.2,0.5,0.5",
        "b.jpg,0.35,Raven,0.31,FALSE,0.2,0.2,0.5,0.5",
        "c.jpg,0.15,human,0.15,FALSE,0.2,0.2,0.5,0.5",
        "d.jpg,0.9,human,0.9,FALSE,,,,",
        "e.jpg,0.9,blank,0.9,FALSE,0.2,0.2,0.5,0.5",
    )
    report = workspace.import_sheet("detections.csv", *lines)
    assert (report["imported"], [row["reason"] for row in report["skipped"]]) == (1, ["unverified prediction"] * 4)
    prediction = workspace.lake.decisions.list_active("box")[1].decision
    assert (prediction.value["score"], prediction.value["extra"]["classifications"]) == (0.35, [["Raven", 0.31]])
    workspace.build_labels()
    assert workspace.get_crop_labels() == {"a.jpg": ["Rook"], "b.jpg": [None]}
    assert [get_statuses(workspace)[f"{name}.jpg"] for name in "cde"] == ["person", "person", "rejected"]

    old_value = {"species": "Raven", "extra": {"is_verified": "FALSE"}}
    workspace.lake.decisions.add([Decision("label", prediction.picture_id, old_value, "csv", "detections.csv")])
    assert workspace.import_sheet("detections.csv", *lines)["changes"]["withdrawn"] == 1
    assert get_species(workspace) == ["Rook"]


def test_wildlife_insights_table(workspace):
    workspace.draw_photos(*(f"card/{name}.jpg" for name in "abcd"))
    workspace.add_batch("card")
    workspace.import_sheet(
        "images.csv",
        "filename,identified_by,genus,species,common_name",
        "a.jpg,Observer One,Rallus,aquaticus,Water Rail",
        "b.jpg,Observer One,,,Corvidae Family",
        "c.jpg,Computer vision,Anas,platyrhynchos,Mallard",
        "d.jpg,Computer vision,Homo,sapiens,Human",
    )
    workspace.build_labels()
    assert (get_species(workspace), get_statuses(workspace)["d.jpg"]) == (["Water Rail", "Corvidae"], "person")


def test_prediction_column_mapped_to_species_is_no_label(workspace):
    workspace.draw_photos("card/a.jpg")
    workspace.add_batch("card")
    workspace.import_sheet(
        "out.csv", "path,predicted_species", "a.jpg,Rook", options=["--column=species=predicted_species"]
    )
    assert get_species(workspace) == []


def test_megadetector_classifications_and_verification(workspace):
    classes = ["Rook", "human", "false detection", "blank", "vehicle", "Raven", "blank"]
    workspace.draw_photos(*(f"card/{index}.jpg" for index in range(len(classes))))
    workspace.add_batch("card")
    workspace.import_sheet("labels.csv", "path,species", "6.jpg,Jay")
    detection = {"category": "1", "conf": 0.9, "bbox": BOX}
    images = [
        {
            "file": f"{index}.jpg",
            "detections": [detection | {"classifications": [[str(index), 0.99]], "verified": index in (0, 2)}],
        }
        for index in range(len(classes))
    ]
    workspace.import_sheet(
        "results.json", json.dumps({"classification_categories": dict(enumerate(classes)), "images": images})
    )
    workspace.build_labels()
    assert workspace.get_crop_labels() == {"0.jpg": ["Rook"], "5.jpg": [None], "6.jpg": ["Jay"]}
    assert [get_statuses(workspace)[f"{index}.jpg"] for index in range(1, 5)] == [
        "person",
        "rejected",
        "rejected",
        "vehicle",
    ]


def test_coco_predictions_and_verification(workspace):
    workspace.draw_photos("card/0.jpg", "card/1.jpg", "card/2.jpg")
    workspace.add_batch("card")
    dataset = {
        "categories": [{"id": index, "name": name} for index, name in enumerate(["Rook", "Raven", "human"])],
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(3)],
        "annotations": [
            {"image_id": index, "category_id": index, **fields}
            for index, fields in enumerate([{"score": 0.9, "verified": True}, {"confidence": 0.9}, {"score": 0.9}])
        ],
    }
    workspace.import_sheet("coco.json", json.dumps(dataset))
    workspace.build_labels()
    assert (get_species(workspace), get_statuses(workspace)["2.jpg"]) == (["Rook"], "person")


def test_keyword_below_a_model_name_is_no_label(workspace):
    names = NameResolver(workspace.lake, {RawTaxonName("Rook"): 1, RawTaxonName("Raven"): 1})
    assert parse_keyword_labels(["AI|Rook", "SpeciesNet|Species|Jay", "Birds|Raven"], ["Species"], names) == [
        {"species": "Raven"}
    ]
