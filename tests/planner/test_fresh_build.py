"""After any sequence of changes, the tables equal those of a fresh build from the same originals and durable state."""

import shutil
from datetime import datetime, timedelta
from random import Random

import pytest

from testkit.workspace import create_test_lake, query_rows, run_pipeline
from vsfg_pipeline.api import Workspace
from vsfg_pipeline.config.file import update_config
from vsfg_pipeline.demo.birds import SPECIES
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.archive import Archive
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.checks import verify_lake
from vsfg_pipeline.planner.scheduling import request_training, request_weekly_work
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.utils.geometry import Box

pytestmark = pytest.mark.slow

SPECIES_NAMES = list(SPECIES)[:3]
SETTING_CHANGES = ["index.kind=flat", "index.kind=auto", "crops.margin=0.2", "crops.size=128", "search.candidates=2"]


class MutableWorkspace:
    """A workspace with one method for each change that a user can make, besides `HELPER_METHODS`."""

    def __init__(self, root, seed):
        self.lake = create_test_lake(root / "workspace", "training.augment.views=0", "training.min_crops=20")
        self.cards_directory, self.random, self.photo_count = root / "cards", Random(seed), 0

    def write_photo(self, path):
        self.photo_count += 1
        taken_at = datetime(2025, 5, 1) + timedelta(seconds=self.random.randrange(200_000))
        draw_photo(path, path.parent.name, self.photo_count, taken_at=taken_at, size=(160, 120))

    def create_path(self, directory=None):
        directory = directory or self.random.choice(self.lake.batches.list_all()).directory
        path = directory / self.random.choice(SPECIES_NAMES) / f"{self.random.getrandbits(32)}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def choose_existing_path(self):
        return self.random.choice(sorted(self.cards_directory.rglob("*.jpg")))

    def add_decision(self, kind, value, box=None):
        picture = self.random.choice(query_rows(self.lake, "SELECT DISTINCT picture_id FROM frames ORDER BY 1"))
        self.lake.decisions.add([Decision(kind, picture["picture_id"], value, REVIEW_SOURCE, box=box)])

    def add_batch(self, photo_count=4, role=None):
        directory = self.cards_directory / f"card {self.photo_count}"
        for _ in range(photo_count):
            self.write_photo(self.create_path(directory))
        role = role or self.random.choice(["both", "both", "train", "gallery", "query"])
        self.lake.batches.add(directory, folder_labels=True, station=self.random.choice(["A", "B", None]), role=role)

    def add_file(self):
        self.write_photo(self.create_path())

    def overwrite_file(self):
        self.write_photo(self.choose_existing_path())

    def corrupt_file(self):
        self.choose_existing_path().write_bytes(b"not a photo")

    def delete_file(self):
        self.choose_existing_path().unlink()

    def copy_file(self):
        shutil.copy(self.choose_existing_path(), self.create_path())

    def move_file(self):
        self.choose_existing_path().rename(self.create_path())

    def remove_batch(self):
        self.lake.batches.remove(self.lake.batches.list_all()[-1].name)

    def correct_label(self):
        self.add_decision("label", {"species": self.random.choice(SPECIES_NAMES)})

    def draw_box(self):
        self.add_decision("verdict", {"keep": True}, Box(0.1, 0.1, 0.5, 0.8))

    def change_setting(self):
        update_config(self.lake.layout.config, [self.random.choice(SETTING_CHANGES)])

    def request_training_run(self):
        request_training(self.lake)

    def request_weekly_run(self):
        request_weekly_work(self.lake)


HELPER_METHODS = ("write_photo", "create_path", "choose_existing_path", "add_decision")
CHANGES = [name for name in vars(MutableWorkspace) if name not in HELPER_METHODS and name[0] != "_"]


def read_contents(lake, query):
    snapshot = open_snapshot(lake, predictions=True)
    views = [name for (name,) in snapshot.connection.execute("SHOW TABLES").fetchall()]
    assert {"media", "crops", "labels", "splits", "identifications", "observations"} <= set(views)
    tables = {name: snapshot.query(f"FROM {name} ORDER BY ALL").to_pylist() for name in views}
    tables["vectors"] = snapshot.query("FROM embeddings.vectors ORDER BY batch, crop_id").to_pylist()
    tables["indexed"] = snapshot.query("SELECT crop_id FROM faiss_index.ids WHERE live ORDER BY 1").to_pylist()
    answer = Workspace(lake.layout.root).search(query, k=1000)
    return tables | {"results": sorted(result.crop_id for result in answer.results), "candidates": answer.candidates}


def build_from_scratch(lake, root):
    """Rebuild `lake` at `root` from its settings and durable state, keeping only the archive rows of missing files."""
    shutil.copytree(lake.layout.root, root, ignore=shutil.ignore_patterns("derived", "cache", "reports"))
    fresh = Lake(root)
    missing_ids = {row["picture_id"] for row in fresh.store.fetch_all("SELECT picture_id FROM files WHERE NOT present")}
    present_rows = [
        tuple(row) for row in fresh.store.fetch_all("SELECT picture_id FROM files") if row[0] not in missing_ids
    ]
    archive = Archive(fresh)
    archive.execute_many("DELETE FROM detections", [()])
    archive.execute_many("DELETE FROM keepsakes WHERE picture_id = ?", present_rows)
    archive.execute_many(
        "DELETE FROM crops WHERE crop_id NOT IN (SELECT value FROM keepsakes, json_each(crop_ids))", [()]
    )
    fresh.store.execute_many("DELETE FROM files WHERE present", [()])
    run_pipeline(fresh)
    return fresh


def assert_equals_fresh_build(workspace, root):
    query = draw_photo(root / "query.jpg", SPECIES_NAMES[0], "query").path
    incremental = read_contents(Lake(workspace.lake.layout.root), query)
    fresh = read_contents(build_from_scratch(workspace.lake, root / "fresh"), query)
    assert incremental["identifications"]
    for name in incremental:
        assert incremental[name] == fresh[name], name
    assert verify_lake(Lake(workspace.lake.layout.root)) == []
    assert run_pipeline(workspace.lake) == set()


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_match_a_fresh_build(tmp_path, seed):
    workspace = MutableWorkspace(tmp_path, seed)
    workspace.add_batch(photo_count=36, role="both")
    workspace.add_batch()
    run_pipeline(workspace.lake)
    for change in workspace.random.sample(CHANGES, len(CHANGES)):
        getattr(workspace, change)()
        if workspace.random.random() < 0.6:
            run_pipeline(workspace.lake)
    run_pipeline(workspace.lake)
    assert_equals_fresh_build(workspace, tmp_path)


def test_changes_with_over_100_batches_match_a_fresh_build(tmp_path):
    workspace = MutableWorkspace(tmp_path, 100)
    update_config(workspace.lake.layout.config, ["training.min_crops=1000"])
    for _ in range(103):
        workspace.add_batch(photo_count=1, role="both")
    run_pipeline(workspace.lake)

    workspace.write_photo(workspace.create_path(workspace.lake.batches.list_all()[50].directory))
    computed = run_pipeline(workspace.lake)
    assert {batch for _, batch in computed} == {"card 50", None}
    assert {("batch_ledger", None), ("faiss_index", None)} <= computed

    for change in ("delete_file", "copy_file", "correct_label", "remove_batch", "add_batch"):
        getattr(workspace, change)()
    run_pipeline(workspace.lake)
    assert_equals_fresh_build(workspace, tmp_path)
