import shutil
from datetime import datetime

import pytest
from PIL import Image

from vsfg_pipeline.config.file import update_config
from vsfg_pipeline.stages.curation.deployments import Deployment, store_deployments
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box

LEFT, RIGHT = Box(0.02, 0.3, 0.45, 0.62), Box(0.52, 0.3, 0.45, 0.62)
BOTH = ((LEFT, 0.9), (RIGHT, 0.85))
XMP = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:lr="http://ns.adobe.com/lightroom/1.0/"><lr:hierarchicalSubject><rdf:Bag><rdf:li>{}</rdf:li>
</rdf:Bag></lr:hierarchicalSubject></rdf:Description></rdf:RDF></x:xmpmeta>"""


def save_reduced_copy(workspace, original, copy):
    (workspace.root / copy).parent.mkdir(exist_ok=True)
    Image.open(workspace.root / original).resize((256, 192)).save(workspace.root / copy, quality=80)


def test_directory_names_resolve_to_species_and_other_taxa(workspace):
    directories = [
        "030.Fish_Crow",
        "fish_crow /100RECNX",
        "Fish Crw",
        "blank",
        "unknown",
        "gull sp.",
        "marten",
        "100RECNX",
    ]
    workspace.draw_photos(*(f"card/{directory}/a.jpg" for directory in directories))
    workspace.add_batch("card", folder_labels=True)
    workspace.build_labels()
    crops, frame_labels = workspace.get_crop_labels(), workspace.get_frame_labels("taxon, blank")
    assert [crops[f"{directory}/a.jpg"] for directory in directories] == [["Fish Crow"]] * 2 + [[None]] * 4 + [
        ["marten"],
        [None],
    ]
    assert [frame_labels.get(f"{directory}/a.jpg") for directory in directories[2:]] == [
        None,
        [(None, True)],
        [("unknown", False)],
        [("gull sp.", False)],
        [("marten", False)],
        None,
    ]
    assert workspace.get_review_items("detail") == {"Fish Crw/a.jpg": ["'Fish Crw' looks like a slip for 'Fish Crow'"]}
    assert "'Fish Crw' looks like a slip for 'Fish Crow'" in workspace.notes[0]

    workspace.run_command("name", "Fish Crw", "--means", "Fish Crow")
    workspace.run_command(
        "checklist",
        workspace.write_sheet("list.csv", "species,scientific name,family", "Fish Crow,Corvus ossifragus,Corvidae"),
    )
    update_config(workspace.lake.layout.config, ["labels.not_species=[Marten]"])
    workspace.build_labels()
    assert workspace.get_crop_labels("species, genus, family")["Fish Crw/a.jpg"] == [
        ("Fish Crow", "Corvus", "Corvidae")
    ]
    assert workspace.get_crop_labels("taxon, species")["marten/a.jpg"] == [("marten", None)]


def test_moved_photo_is_relabelled_and_deleted_photo_keeps_label(workspace):
    moved, wiped, _ = workspace.draw_photos("card/Rook/a.jpg", "card/Rook/b.jpg", "card/Raven/c.jpg")
    workspace.add_batch("card", folder_labels=True)
    workspace.build_labels()
    moved.path.rename(workspace.root / "card/Raven/a.jpg")
    wiped.path.unlink()
    workspace.build_labels()
    assert workspace.get_crop_labels() == {"Raven/a.jpg": ["Raven"], "Rook/b.jpg": ["Rook"], "Raven/c.jpg": ["Raven"]}


def test_keywords_label_photos_with_same_rank_as_directories(workspace):
    for path, keyword in {"a": "Species|Jay", "b": "sunset", "Rook/c": "Species|Jay", "d": "rook"}.items():
        workspace.draw_photos(f"card/{path}.jpg")
        (workspace.root / f"card/{path}.jpg.xmp").write_text(XMP.format(keyword))
    workspace.add_batch("card", folder_labels=True)
    workspace.build_labels()
    assert workspace.get_crop_labels("species, conflict") == {
        "a.jpg": [("Jay", False)],
        "b.jpg": [(None, None)],
        "Rook/c.jpg": [(None, True)],
        "d.jpg": [("Rook", False)],
    }
    assert workspace.get_crop_labels("labels.source")["a.jpg"] == ["xmp"]


def test_season_follows_date_and_hemisphere_unless_given(workspace):
    workspace.draw_photos("north/a.jpg", "north/given.jpg", "south/b.jpg", taken_at=datetime(2024, 12, 5))
    workspace.draw_photos("north/undated.jpg")
    workspace.add_batch("north"), workspace.add_batch("south", station="Cape")
    store_deployments(workspace.lake, [Deployment("cape", "Cape", latitude=-34.0, longitude=18.0)])
    workspace.import_sheet(
        "l.csv", "path,species,season", "a.jpg,Rook,", "b.jpg,Rook,", "given.jpg,Rook,Breeding", "undated.jpg,Rook,"
    )
    workspace.build_labels()
    assert workspace.get_crop_labels("season") == {
        "a.jpg": ["winter"],
        "b.jpg": ["summer"],
        "given.jpg": ["breeding"],
        "undated.jpg": [None],
    }
    update_config(workspace.lake.layout.config, ["labels.hemisphere=south"])
    workspace.build_labels()
    assert workspace.get_crop_labels("season")["a.jpg"] == ["summer"]


def test_frame_label_applies_only_to_unambiguous_crops(workspace):
    boxes = {
        "pair": BOTH,
        "counted": BOTH,
        "mixed": BOTH,
        "faint": ((LEFT, 0.9), (RIGHT, 0.35)),
        "none": (),
        "missed": BOTH[:1],
    }
    workspace.draw_photos(*(f"card/{name}.jpg" for name in boxes), birds=2)
    workspace.add_batch("card")
    for name, detections in boxes.items():
        workspace.import_detections(f"card/{name}.jpg", *detections)
    rows = [
        "pair,Rook,,",
        "counted,Rook,1,F",
        "counted,Rook,1,M",
        "mixed,Rook,,",
        "mixed,Jay,,",
        "faint,Rook,,",
        "none,Rook,3,",
    ]
    workspace.import_sheet("l.csv", "path,species,count,sex", *rows, "missed,Rook,,F", "missed,Jay,,M")
    workspace.build_labels()
    assert workspace.get_crop_labels() == {
        "pair.jpg": [None, None],
        "counted.jpg": ["Rook", "Rook"],
        "mixed.jpg": [None, None],
        "faint.jpg": ["Rook", None],
        "missed.jpg": [None],
    }
    assert workspace.get_crop_labels("sex")["counted.jpg"] == [None, None]
    assert workspace.get_review_items() == {
        "pair.jpg": ["unpinned label"] * 2,
        "mixed.jpg": ["unpinned label"] * 2,
        "faint.jpg": ["unpinned label"],
        "none.jpg": ["label without a box"],
        "missed.jpg": ["conflict"],
    }
    both_species = [("Jay", 1), ("Rook", 1)]
    assert workspace.get_frame_labels("taxon, count") == {
        "pair.jpg": [("Rook", 1)],
        "counted.jpg": [("Rook", 2)],
        "mixed.jpg": both_species,
        "faint.jpg": [("Rook", 1)],
        "none.jpg": [("Rook", 3)],
        "missed.jpg": both_species,
    }

    workspace.run_command("set", workspace.get_crop_ids("pair.jpg")[0], "Jay")
    workspace.run_command("set", workspace.get_crop_ids("missed.jpg")[0], "Jay")
    workspace.build_labels()
    assert workspace.get_crop_labels("species, sex")["missed.jpg"] == [("Jay", "male")]
    assert workspace.get_crop_labels()["pair.jpg"] == ["Jay", None]
    assert [workspace.get_frame_labels("taxon, count")[name] for name in ("pair.jpg", "missed.jpg")] == [
        both_species,
        both_species,
    ]


def test_burst_label_applies_only_if_no_frame_has_several_subjects(workspace):
    workspace.draw_photos("card/1.jpg", "card/2.jpg", "card/3.jpg", "card/4.jpg", birds=2)
    workspace.add_batch("card")
    for name, detections in {1: BOTH[:1], 2: BOTH, 3: BOTH[:1], 4: ()}.items():
        workspace.import_detections(f"card/{name}.jpg", *detections)
    workspace.import_sheet("l.csv", "path,species,burst", "1.jpg,Rook,A", "2.jpg,Rook,A", "3.jpg,Jay,B", "4.jpg,Jay,B")
    workspace.build_labels()
    assert workspace.get_crop_labels() == {"1.jpg": [None], "2.jpg": [None, None], "3.jpg": ["Jay"]}
    assert workspace.get_review_items().keys() == {"1.jpg", "2.jpg"}
    assert workspace.get_frame_labels() == {"1.jpg": ["Rook"], "2.jpg": ["Rook"], "3.jpg": ["Jay"], "4.jpg": ["Jay"]}


def test_clip_label_applies_to_its_frames(workspace, shared_data):
    (workspace.root / "card/marten").mkdir(parents=True)
    clip = min((shared_data / "clips").iterdir(), key=lambda path: path.stat().st_size)
    shutil.copy(clip, workspace.root / "card/marten")
    update_config(workspace.lake.layout.config, ["video.every_seconds=10"])
    workspace.add_batch("card", folder_labels=True)
    workspace.build_labels()
    assert set(workspace.get_crop_labels()[f"marten/{clip.name}"]) == {"marten"}
    assert workspace.query_rows("SELECT taxon, count FROM labels.frames WHERE frame_ms IS NULL") == [("marten", 1)]


def test_conflicts_are_untrainable_until_reviewed(workspace):
    workspace.draw_photos("card/Rook/same.jpg", "card/Rook/alike.jpg", "card/Rook/shared.jpg")
    save_reduced_copy(workspace, "card/Rook/alike.jpg", "card/Raven/alike.jpg")
    save_reduced_copy(workspace, "card/Rook/shared.jpg", "card/unsorted/shared.jpg")
    shutil.copy(workspace.root / "card/Rook/same.jpg", workspace.root / "card/Raven")
    workspace.add_batch("card", folder_labels=True)
    workspace.build_labels()
    disputed = ["Raven/same.jpg", "Rook/alike.jpg", "Raven/alike.jpg"]
    crop_labels = workspace.get_crop_labels("species, conflict, trainable")
    assert [crop_labels[file] for file in disputed] == [[(None, True, False)]] * 3
    assert workspace.get_review_items("detail") == {
        file: ["Labelled Raven (folder) and Rook (folder)"] for file in disputed
    }
    assert workspace.get_frame_labels() == {"Rook/shared.jpg": ["Rook"], "unsorted/shared.jpg": ["Rook"]}
    assert workspace.get_crop_labels()["unsorted/shared.jpg"] == ["Rook"]

    workspace.run_command("set", "card/Raven/alike.jpg", "Raven")
    workspace.run_command("set", "card/Rook/same.jpg", "Rook")
    workspace.build_labels()
    assert (
        [workspace.get_crop_labels()[file] for file in disputed]
        == [workspace.get_frame_labels()[file] for file in disputed]
        == [["Rook"], ["Raven"], ["Raven"]]
    )
    assert workspace.get_review_items() == {}


def test_imported_frame_label_survives_conflict_on_duplicate(workspace):
    workspace.draw_photos("card/1.jpg", "card/3.jpg")
    save_reduced_copy(workspace, "card/1.jpg", "card/2.jpg")
    save_reduced_copy(workspace, "card/3.jpg", "card/4.jpg")
    workspace.add_batch("card")
    workspace.import_sheet("l.csv", "path,species", "1.jpg,Rook", "2.jpg,blank", "3.jpg,Rook", "4.jpg,Jay")
    workspace.run_command("set", "2.jpg", "blank")
    workspace.build_labels()
    assert workspace.get_crop_labels("species, conflict") == {f"{n}.jpg": [(None, n > 2)] for n in (1, 2, 3, 4)}
    assert workspace.get_frame_labels() == {"1.jpg": ["Rook"], "2.jpg": [None], "3.jpg": ["Rook"], "4.jpg": ["Jay"]}


def test_review_label_outranks_imports_and_survives_moved_box(workspace):
    workspace.draw_photos("card/Rook/pair.jpg", "card/Rook/one.jpg", "card/Rook/lost.jpg", birds=2)
    workspace.add_batch("card", folder_labels=True)
    for name, detections in {"pair": BOTH, "one": BOTH[:1], "lost": BOTH[:1]}.items():
        workspace.import_detections(f"card/Rook/{name}.jpg", *detections)
    workspace.build_labels()
    for name in ("pair", "one", "lost"):
        workspace.run_command("set", workspace.get_crop_ids(f"Rook/{name}.jpg")[0], "Jay")
    workspace.import_sheet("later.csv", "path,species", "one.jpg,Raven")

    workspace.import_detections(
        "card/Rook/pair.jpg", (Box(0.06, 0.25, 0.44, 0.6), 0.9), (Box(0.5, 0.35, 0.45, 0.6), 0.9)
    )
    workspace.import_detections("card/Rook/one.jpg", (Box(0.15, 0.4, 0.2, 0.3), 0.9))
    workspace.import_detections("card/Rook/lost.jpg", (RIGHT, 0.9))
    workspace.build_labels()
    assert workspace.get_crop_labels() == {
        "Rook/pair.jpg": ["Jay", None],
        "Rook/one.jpg": ["Jay"],
        "Rook/lost.jpg": [None],
    }
    assert workspace.get_frame_labels() == {
        "Rook/pair.jpg": ["Jay", "Rook"],
        "Rook/one.jpg": ["Jay"],
        "Rook/lost.jpg": ["Jay"],
    }
    assert workspace.get_review_items()["Rook/lost.jpg"] == ["label without a box", "unpinned label"]


def test_boxes_keep_their_parts_when_a_later_sheet_corrects_the_species(workspace):
    workspace.draw_photos("card/a.jpg", birds=2)
    workspace.add_batch("card")
    workspace.import_detections("card/a.jpg", BOTH[0])
    workspace.import_decisions("label", "card/a.jpg", ({"species": "Rook", "parts": {"bill": [0.1, 0.4]}}, LEFT))
    workspace.import_sheet("l.csv", "path,species", "a.jpg,Raven")
    workspace.build_labels()
    assert workspace.get_crop_labels("species, parts ->> '$.bill[1]'") == {"a.jpg": [("Raven", "0.4")]}
    assert workspace.get_frame_labels() == {"a.jpg": ["Raven"]}


def test_observer_replaces_own_label_and_conflicts_with_others(workspace):
    workspace.draw_photos("card/a.jpg")
    workspace.add_batch("card")

    def run_and_get_labels(*command):
        workspace.run_command(*command)
        workspace.build_labels()
        return workspace.get_crop_labels()["a.jpg"] + workspace.get_review_items("detail").get("a.jpg", [])

    workspace.run_command("set", "a.jpg", "Fish Crow", "--by", "Ana")
    assert run_and_get_labels("set", "a.jpg", "Raven", "--by", "Ana") == ["Raven"]
    assert run_and_get_labels("set", workspace.get_crop_ids("a.jpg")[0], "Jay", "--by", "Bo") == [
        None,
        "Labelled Jay (Bo) and Raven (Ana)",
    ]
    assert workspace.get_frame_labels() == {}
    assert run_and_get_labels("set", "a.jpg", "Rook", "--by", "Cy", "--overrule") == ["Rook"]
    workspace.run_command("undo", "--by", "Cy"), workspace.run_command("undo", "--by", "Bo")
    assert run_and_get_labels("undo", "--by", "Ana") == ["Fish Crow"]
    with pytest.raises(VsfgError, match="Bo has no decision"):
        workspace.run_command("undo", "--by", "Bo")
    with pytest.raises(VsfgError, match="slip for 'Fish Crow'"):
        workspace.run_command("set", "a.jpg", "Fish Crw")


def test_review_overrides_detector_by_keeping_and_rejecting(workspace):
    workspace.draw_photos(
        "card/weak.jpg", "card/empty.jpg", "card/drawn.jpg", "card/rock.jpg", "card/blank.jpg", birds=2
    )
    workspace.add_batch("card")
    for name, detections in {
        "weak": [(RIGHT, 0.02)],
        "empty": [],
        "drawn": BOTH[:1],
        "rock": BOTH,
        "blank": [],
    }.items():
        workspace.import_detections(f"card/{name}.jpg", *detections)
    workspace.build_labels()
    assert workspace.get_crop_labels().keys() == {"drawn.jpg", "rock.jpg"}
    rock = workspace.get_crop_ids("rock.jpg")[0]
    for command in (
        ["weak.jpg", "Jay"],
        ["empty.jpg", "Jay"],
        ["blank.jpg", "blank"],
        ["rock.jpg", "Jay"],
        [rock, "Rook"],
    ):
        workspace.run_command("set", *command)
    workspace.run_command("reject", rock)
    workspace.run_command("set", "drawn.jpg", "Jay", "--box", "0.52,0.3,0.45,0.62", "--count", "3")
    workspace.build_labels()
    assert [workspace.get_review_items()[name] for name in ("weak.jpg", "empty.jpg")] == [["label without a box"]] * 2
    assert workspace.get_frame_labels()["weak.jpg"] == workspace.get_frame_labels()["empty.jpg"] == ["Jay"]
    assert workspace.get_crop_labels("species, x") == {
        "drawn.jpg": [(None, LEFT.x), ("Jay", RIGHT.x)],
        "rock.jpg": [("Jay", RIGHT.x)],
    }
    frame_labels = workspace.get_frame_labels("taxon, count")
    assert (frame_labels["rock.jpg"], frame_labels["drawn.jpg"], frame_labels["blank.jpg"]) == (
        [("Jay", 1)],
        [("Jay", 3)],
        [(None, 0)],
    )

    workspace.run_command("undo")
    workspace.run_command("set", workspace.query_rows("SELECT crop_id FROM crops WHERE status = 'weak'")[0][0], "Jay")
    workspace.build_labels()
    assert (workspace.get_crop_labels()["drawn.jpg"], workspace.get_crop_labels()["weak.jpg"]) == ([None], ["Jay"])


def test_frame_label_requires_confident_uncontested_box(workspace):
    small_left, small_right = Box(0.1, 0.4, 0.2, 0.3), Box(0.6, 0.4, 0.2, 0.3)
    cases = {
        "confident": ([(small_left, 0.9)], "", ["Rook"]),
        "doubtful": ([(small_left, 0.35)], "", [None]),
        "portrait": ([(LEFT, 0.35)], "", ["Rook"]),
        "portrait_with_extra": ([(LEFT, 0.7), (small_right, 0.25)], "", ["Rook", None]),
        "faint_extra": ([(small_left, 0.9), (small_right, 0.25)], "", ["Rook", None]),
        "rival": ([(small_left, 0.65), (small_right, 0.3)], "", [None, None]),
        "counted_rock": ([(small_left, 0.9), (small_right, 0.55)], 2, [None, None]),
    }
    workspace.draw_photos(*(f"card/{name}.jpg" for name in cases), birds=2)
    workspace.add_batch("card")
    for name, (boxes, _, _) in cases.items():
        workspace.import_detections(f"card/{name}.jpg", *boxes)
    workspace.import_sheet(
        "l.csv", "path,species,count", *(f"{name}.jpg,Rook,{count}" for name, (_, count, _) in cases.items())
    )
    workspace.build_labels()
    expected = {f"{name}.jpg": labels for name, (_, _, labels) in cases.items()}
    assert workspace.get_crop_labels() == expected
    assert workspace.get_frame_labels() == {file: ["Rook"] for file in expected}
    assert workspace.get_review_items() == {
        file: ["unpinned label"] * labels.count(None) for file, labels in expected.items() if None in labels
    }
