"""One rule withholds pictures of people on every surface, before and after a run."""

import json
import random
import shutil
from contextlib import suppress

import pytest
from fastapi.testclient import TestClient
from PIL import Image
from typer.testing import CliRunner

from testkit.workspace import build_asset, create_test_lake
from tests.stages.curation.support import draw_card_photos, get_picture_ids, get_time_at
from vsfg_pipeline.cli.labels import labels
from vsfg_pipeline.formats.importer import import_labels, retract_import
from vsfg_pipeline.formats.redacted_snapshot import RedactedSnapshot
from vsfg_pipeline.lake.archive import StoredDetection, StoredFrame
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.workspace import open_workspace
from vsfg_pipeline.models import registry
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.planner.status import get_status
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.review import people, queues
from vsfg_pipeline.review.session import ReviewSession
from vsfg_pipeline.stages.ingest import detections
from vsfg_pipeline.stages.labels import annotations
from vsfg_pipeline.stages.labels.annotations import AnnotationTarget
from vsfg_pipeline.stages.labels.import_report import ImportOptions
from vsfg_pipeline.stages.labels.privacy import read_privacy
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box
from vsfg_pipeline.web.app import create_app

FILES = [f"{index}.jpg" for index in range(6)]
PERSON_BOX = Box(0.0, 0.1, 0.2, 0.8)
PERSON_NAMES = ("person", "human", "Wendy")
REVIEWER = {"X-Observer": "Ana"}


class PrivacyWorkspace:
    def __init__(self, root, files=FILES):
        self.root, self.lake = root, create_test_lake(root / "workspace")
        draw_card_photos(root / "card", {file: get_time_at(hours=index) for index, file in enumerate(files)})
        self.lake.batches.add(root / "card")
        self.ids = {path.name: picture_id for path, picture_id in get_picture_ids(self.lake).items()}

    def run_pipeline(self, asset="labels"):
        build_asset(self.lake, asset)

    def import_sheet(self, name, species_by_file):
        rows = [f"{file},{species}" for file, species in species_by_file.items()]
        (self.root / name).write_text("\n".join(["path,species", *rows]))
        import_labels(self.lake, self.root / name, ImportOptions())

    def import_boxes(self, name, file, person_score=None):
        boxes = [{"category": "1", "conf": 0.9, "bbox": [0.3, 0.2, 0.6, 0.6]}]
        boxes += [{"category": "2", "conf": person_score, "bbox": PERSON_BOX}] if person_score else []
        (self.root / name).write_text(json.dumps({"images": [{"file": file, "detections": boxes}]}))
        import_labels(self.lake, self.root / name, ImportOptions())

    def set_label(self, file, species, author="Ana", box=FULL_FRAME, **options):
        annotations.label_targets(
            self.lake,
            [AnnotationTarget(self.ids[file], box, 0 if box else None)],
            {"species": species},
            author,
            **options,
        )

    def clear_picture(self, file, author="Ana"):
        return people.clear_picture(ReviewSession(self.lake), self.ids[file], author)

    def get_files(self, picture_ids):
        return {file for file, picture_id in self.ids.items() if picture_id in picture_ids}

    def get_withheld(self):
        return self.get_files(read_privacy(self.lake).withheld)

    def get_withheld_by_surface(self, client):
        statuses = {
            picture_id: client.get(f"/media/frames/{picture_id}").status_code for picture_id in self.ids.values()
        }
        session = ReviewSession(self.lake)
        with session.lock_current():
            hidden = [row["picture_id"] for row in session.fetch_rows("FROM hidden")]
        exported = RedactedSnapshot(self.lake).query("SELECT real_picture_id FROM public_files")[0].to_pylist()
        return {
            "media": self.get_files([picture_id for picture_id, status in statuses.items() if status != 200]),
            "review": self.get_files(hidden),
            "sql": self.get_files(open_snapshot(self.lake).query("FROM pictures_with_people")[0].to_pylist()),
            "export": self.ids.keys() - self.get_files(exported),
        }


@pytest.fixture
def station(tmp_path):
    station = PrivacyWorkspace(tmp_path)
    station.run_pipeline()
    return station


@pytest.mark.slow
def test_every_kind_of_label_withholds_on_every_surface_before_a_run(station):
    station.run_pipeline("observations")
    annotations.set_name_rule(station.lake, "Wendy", "person")
    station.set_label("0.jpg", "Wendy")
    station.import_sheet("unseen.csv", {"1.jpg": "Homo sapiens", "2.jpg": "human", "5.jpg": "Red Fox"})
    station.set_label("2.jpg", "Red Fox", overrule=True)
    station.set_label("3.jpg", "person", "Ben")
    station.set_label("3.jpg", "Red Fox")
    station.import_boxes("person.json", "4.jpg", 0.9)
    station.import_boxes("later.json", "4.jpg")
    station.import_boxes("weak.json", "5.jpg", 0.05)
    client = TestClient(create_app(station.lake), base_url="http://localhost")
    expected = {surface: set(FILES[:5]) for surface in ("media", "review", "sql", "export")}
    assert station.get_withheld_by_surface(client) == expected
    station.run_pipeline("observations")
    assert station.get_withheld_by_surface(client) == expected


def test_only_own_correction_of_same_target_releases_picture(station):
    station.set_label("0.jpg", "person")
    station.set_label("1.jpg", "person", box=None)
    station.run_pipeline()
    station.set_label("0.jpg", "Red Fox")
    station.set_label("1.jpg", "Dog")
    assert station.get_withheld() == {"1.jpg"}
    annotations.undo_action(station.lake, "Ana")
    annotations.undo_action(station.lake, "Ana")
    assert station.get_withheld() == {"0.jpg", "1.jpg"}


def test_renaming_a_person_word_releases_nothing_unless_it_becomes_a_species(station):
    station.import_sheet("a.csv", {"0.jpg": "Human", "1.jpg": "people", "2.jpg": "hiker", "3.jpg": "researcher"})
    for name, meaning in [("Human", "Biped"), ("people", None), ("hiker", "Biped"), ("researcher", None)]:
        annotations.set_name_rule(station.lake, name, meaning)
    assert station.get_withheld() == {"0.jpg", "1.jpg", "2.jpg"}


def test_invalid_count_does_not_skip_a_person_row(station):
    (station.root / "a.csv").write_text("path,species,count\n0.jpg,hikers,many\n1.jpg,Red Fox,1")
    import_labels(station.lake, station.root / "a.csv", ImportOptions())
    assert station.get_withheld() == {"0.jpg"}


def test_product_names_are_not_person_words(station):
    station.lake = open_workspace(station.lake.layout.root, ["labels.names_are_taxa=false"])
    station.import_sheet("a.csv", {"0.jpg": "Girls", "1.jpg": "Hiker Boot", "2.jpg": "person"})
    assert station.get_withheld() == {"2.jpg"}


def test_directories_and_duplicates_withhold_and_name_rule_applies_immediately(tmp_path):
    station = PrivacyWorkspace(tmp_path, FILES[:2])
    Image.open(tmp_path / "card/0.jpg").save(tmp_path / "card/copy.jpg", quality=80)
    draw_card_photos(tmp_path / "sorted/Wendy", {"sorted.jpg": get_time_at(days=1)})
    station.lake.batches.add(tmp_path / "sorted", folder_labels=True)
    station.ids = {path.name: picture_id for path, picture_id in get_picture_ids(station.lake).items()}
    station.run_pipeline()
    station.set_label("sorted.jpg", "Red Fox")
    assert station.get_withheld() == set()
    annotations.set_name_rule(station.lake, "Wendy", "person")
    station.import_sheet("a.csv", {"0.jpg": "person"})
    assert station.get_withheld() == {"sorted.jpg", "0.jpg", "copy.jpg"}
    station.clear_picture("0.jpg")
    station.clear_picture("sorted.jpg")
    assert station.get_withheld() == set()


@pytest.mark.slow
def test_person_detection_and_clearance_survive_detector_change(tmp_path, monkeypatch):
    station = PrivacyWorkspace(tmp_path, FILES[:2])

    def detect_people(lake, originals, detector):
        people_boxes = [StoredDetection(PERSON_BOX, "person", 0.6, None, "detector")] if detector else []
        return [(picture_id, [StoredFrame(0, 128, 96, False, list(people_boxes))]) for picture_id, _ in originals]

    monkeypatch.setattr(detections, "detect_pictures", detect_people)
    station.run_pipeline()
    station.clear_picture("1.jpg")
    station.import_boxes("replacement.json", "0.jpg")
    station.import_boxes("moved.json", "1.jpg", 0.9)
    station.run_pipeline()
    detected = open_snapshot(station.lake).query("SELECT picture_id FROM frames WHERE has_person")[0].to_pylist()
    assert station.get_files(detected) == {"1.jpg"}
    shutil.rmtree(station.lake.layout.derived)
    station.run_pipeline()
    assert station.get_withheld() == {"0.jpg"}
    station.lake = open_workspace(station.lake.layout.root, ["subjects.min_person_score=0.7"])
    assert station.get_withheld() == set()


@pytest.mark.slow
def test_the_commands_list_clear_confirm_and_undo(station, monkeypatch):
    monkeypatch.setenv("VSFG_WORKSPACE", str(station.lake.layout.root))

    def run_command(*arguments):
        return CliRunner().invoke(labels, list(arguments), catch_exceptions=False).stdout

    def get_counts():
        status = get_status(StalenessResolver(Lake(station.lake.layout.root)))
        queue_length = queues.count_queue_items(ReviewSession(station.lake))["people"]
        return status.withheld_count, status.review.get("withheld for a person", 0), queue_length

    station.import_sheet("a.csv", {"0.jpg": "person", "1.jpg": "person"})
    station.run_pipeline()
    assert "is withheld" in run_command("set", "0.jpg", "Red Fox")
    assert [row["reason"] for row in json.loads(run_command("withheld", "--json"))] == [
        "Labelled 'person' by a.csv"
    ] * 2
    assert get_counts() == (2, 2, 2)
    run_command("confirm-person", "0.jpg")
    run_command("no-person", "1.jpg")
    assert get_counts() == (1, 0, 0)
    assert [item.tiles[0].file for item in queues.get_queue_page(ReviewSession(station.lake), "unknowns").items] == [
        "1.jpg"
    ]
    with pytest.raises(VsfgError, match="not withheld"):
        run_command("no-person", "1.jpg")
    station.import_sheet("a.csv", {"0.jpg": "person", "1.jpg": "person"})
    assert station.get_withheld() == {"0.jpg"}
    run_command("undo")
    assert get_counts() == (2, 1, 1)


def test_the_routes_need_a_named_reviewer_the_review_page_and_current_evidence(station):
    station.set_label("0.jpg", "person")
    client, body = (
        TestClient(create_app(station.lake), base_url="http://localhost"),
        {"picture_id": station.ids["0.jpg"]},
    )
    assert client.post("/api/review/people/reveal", json=body).status_code == 403
    assert client.post("/api/review/people/reveal", json=body, headers=REVIEWER).headers["x-made-from"] == "original"
    (item,) = client.get("/api/review/queues/people").json()["items"]
    station.set_label("0.jpg", "person", "Ben")
    response = client.post("/api/review/people/clear", json=body | {"evidence_keys": item["evidence_keys"]})
    assert "new evidence: Labelled 'person' by Ben" in response.text
    assert station.get_withheld() == {"0.jpg"}
    lake = open_workspace(station.lake.layout.root, ["words.pages=[search]"])
    client = TestClient(create_app(lake), base_url="http://localhost")
    assert client.post("/api/review/people/reveal", json=body, headers=REVIEWER).status_code == 404


def test_a_served_report_drops_a_picture_that_was_withheld_after_it_was_written(station):
    model_id, layout = registry.get_serving_model(station.lake).id, station.lake.layout
    tags = [f'<img alt="Fox" data-picture-id="{station.ids[file]}" src="data:,">' for file in FILES[:2]]
    layout.reports.mkdir(parents=True, exist_ok=True)
    (layout.reports / f"{model_id}.html").write_text("".join(tags) + '<img alt="No picture id" src="data:,">')
    station.set_label("0.jpg", "person")
    client = TestClient(create_app(station.lake), base_url="http://localhost")
    assert client.get(f"/reports/{model_id}").text == tags[1]


@pytest.mark.slow
def test_random_actions_never_release_picture_without_explicit_decision(station):
    generator, lake = random.Random(1), station.lake
    station.run_pipeline("observations")
    client = TestClient(create_app(lake), base_url="http://localhost")
    sheets, actions, has_rule, release_count = {}, {"Ana": [], "Ben": []}, False, 0
    operations = ["label"] * 4 + ["sheet"] * 2 + ["boxes", "rule", "clear", "clear", "reject", "undo", "withdraw"]
    for step in range(1, 61):
        file, author = generator.choice(FILES), generator.choice(list(actions))
        species = generator.choice(["person", "Wendy", "Red Fox", "human", "Red Fox", "unknown", "blank"])
        is_person = species in ("person", "human") or (species == "Wendy" and has_rule)
        before, may_release, must_withhold = station.get_withheld(), set(), set()
        match operation := generator.choice(operations):
            case "label" | "reject":
                if operation == "label":
                    station.set_label(file, species, author, overrule=generator.random() < 0.3)
                    must_withhold = {file} if is_person else set()
                else:
                    annotations.reject_targets(
                        lake, [AnnotationTarget(station.ids[file], FULL_FRAME, 0)], author, overrule=True
                    )
                if {(file, name) for name in PERSON_NAMES} & set(actions[author]):
                    may_release = {file}
                actions[author].append((file, species if operation == "label" else "blank"))
            case "sheet":
                station.import_sheet(f"{step}.csv", {file: species})
                sheets[f"{step}.csv"], must_withhold = (file, species), {file} if is_person else set()
            case "boxes":
                station.import_boxes(f"{step}.json", file, generator.choice([None, 0.1, 0.9]))
            case "rule":
                annotations.set_name_rule(lake, "Wendy", "person")
                annotations.set_name_rule(lake, "human", "Biped")
                has_rule = True
            case "clear":
                with suppress(VsfgError):
                    station.clear_picture(file, author)
                    actions[author].append((file, None))
                may_release = {file}
                assert file not in station.get_withheld()
            case "undo" if actions[author]:
                annotations.undo_action(lake, author)
                file, species = actions[author].pop()
                may_release = {file} if species in PERSON_NAMES else set()
            case "withdraw" if sheets:
                name, (file, species) = sheets.popitem()
                retract_import(lake, station.root / name)
                may_release = {file} if species in PERSON_NAMES else set()
        after = station.get_withheld()
        assert before - after <= may_release and must_withhold <= after, (step, operation)
        release_count += len(before - after)
        if step % 30 == 0:
            assert all(files == after for files in station.get_withheld_by_surface(client).values()), step
            station.run_pipeline("observations")
            assert station.get_withheld() == after, step
            resolved = (
                open_snapshot(lake).query("SELECT picture_id FROM labels.frames WHERE taxon = 'person'")[0].to_pylist()
            )
            cleared = {file for history in actions.values() for file, species in history if species is None}
            assert station.get_files(resolved) - cleared <= after
    assert release_count
