"""Incremental builds produce the same tables as full rebuilds."""

import io
import shutil
from datetime import datetime, timedelta
from random import Random

import pytest
from PIL import Image

from testkit.workspace import create_test_lake
from tests.stages.curation.support import AMBER, BLUE, ROSY, get_manifest, publish_rows
from vsfg_pipeline.lake import incremental
from vsfg_pipeline.lake.archive import Archive, StoredCrop
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.executor import execute_build
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.stages.curation.capture_overrides import CaptureOverride, store_capture_overrides
from vsfg_pipeline.stages.curation.deployments import Deployment, store_deployments
from vsfg_pipeline.stages.curation.tables import IMPORTED_OBSERVATION_RECORD
from vsfg_pipeline.utils.geometry import Box
from vsfg_pipeline.utils.hashing import compute_digest

ASSETS = ("batch_ledger", "visits", "duplicates", "static_objects", "labels", "observations")
INCREMENTAL_ASSETS = ("batch_ledger", "visits", "labels", "observations")
NAMES = [AMBER, BLUE, ROSY, "Amber Pipwik", "blank", "unknown"]
STATIONS = ["a", "A", "a/1", "b", "c", "d", "e", None]
BOXES = [Box(0.1, 0.1, 0.3, 0.3), Box(0.6, 0.5, 0.3, 0.3)]
LOW_STATIC_THRESHOLDS = ["static.min_frames=3", "static.min_likeness=0.1"]
START_TIME = datetime(2025, 5, 1)


class SyntheticLake:
    """Publishes random batch tables without image files. Crops with an equal `appearance` seed are duplicates."""

    def __init__(self, lake, root, seed):
        self.lake, self.root, self.random = lake, root, Random(seed)
        self.files, self.appearances, self.file_count = {}, {}, 0
        self.lake.store.put_records(
            IMPORTED_OBSERVATION_RECORD, {"far/1": {"event_id": "far/1", "taxon": BLUE, "count": 2, "confirmed": True}}
        )
        locations = [("south", "a", "1", -30), ("north", "a", "3", 50), ("other", "b", None, 50)]
        store_deployments(lake, [Deployment(*location, 4, "Europe/Brussels", START_TIME) for location in locations])
        for _ in range(10):
            self.add_batch()
        for _ in range(3):
            self.import_burst()
        for _ in range(25):
            self.add_label()
        store_capture_overrides(
            lake, [CaptureOverride(*self.choose_file(), station="e", sequence="s") for _ in range(2)]
        )

    def choose_batch(self):
        return self.random.choice(sorted(self.files))

    def choose_file(self):
        batch = self.choose_batch()
        file = self.random.choice(self.files[batch])
        return batch, file["file"], file["picture_id"]

    def create_file_row(self, picture_id=None, time=None):
        random, self.file_count = self.random, self.file_count + 1
        if not picture_id:
            existing = [appearance for appearances in self.appearances.values() for appearance in appearances]
            appearances = [
                random.choice(existing) if existing and random.random() < 0.15 else random.random() for _ in BOXES
            ]
            self.appearances[picture_id := compute_digest(self.file_count)] = appearances[
                : random.choice([0, 1, 1, 1, 2])
            ]
            seconds = random.randrange(3) * 50 * 86_400 + random.randrange(5) * 200
            time = None if random.random() < 0.15 else START_TIME + timedelta(seconds=seconds)
        file = f"{random.choice(['1', '2', BLUE])}/IMG_{self.file_count}.jpg"
        keywords = [f"Species|{random.choice(NAMES)}"] if random.random() < 0.1 else []
        return {"file": file, "picture_id": picture_id, "camera_time": time, "status": "ok", "keywords": keywords}

    def publish_batch(self, name):
        batch, frames, crops = self.lake.batches.get(name), [], []
        for picture_id in {file["picture_id"] for file in self.files[name]}:
            frame = {"picture_id": picture_id, "frame_ms": 0, "width": 100, "height": 100, "outdated": False}
            frames.append(frame | {"infrared": False})
            crops += [
                frame | self.create_crop_row(picture_id, box, appearance)
                for box, appearance in zip(BOXES, self.appearances[picture_id], strict=False)
            ]
        publish_rows(self.lake, "raw_media", batch, files=[file | {"kind": "photo"} for file in self.files[name]])
        publish_rows(self.lake, "detections", batch, frames=frames)
        publish_rows(self.lake, "crops", batch, crops=crops)
        candidates = [
            {"crop_id": crop["crop_id"], "rank": rank, "species": species, "probability": probability, "model": "m"}
            for crop in sorted(crops, key=lambda crop: crop["crop_id"])
            for rank, species, probability in zip((1, 2), self.random.sample(NAMES[:3], 2), (0.85, 0.1), strict=True)
        ]
        publish_rows(self.lake, "identifications", batch, candidates=candidates)

    def create_crop_row(self, picture_id, box, appearance):
        jpeg, generator = io.BytesIO(), Random(appearance)
        Image.frombytes("RGB", (4, 4), generator.randbytes(48)).resize((36, 36)).save(jpeg, "JPEG")
        crop = StoredCrop(
            compute_digest(picture_id, box, appearance),
            Random(picture_id).random(),
            generator.randbytes(16),
            jpeg.getvalue(),
        )
        Archive(self.lake).save_crops([crop])
        return crop._asdict() | box._asdict() | {"status": "kept", "score": 0.9, "vouched": False, "trainable": True}

    def register_batch(self, name):
        (directory := self.root / name).mkdir(exist_ok=True)
        self.lake.batches.add(
            directory,
            station=self.random.choice(STATIONS),
            pattern=self.random.choice([None, None, "{camera}"]),
            folder_labels=self.random.random() < 0.2,
            role=self.random.choice(["both", "both", "both", "train", "query"]),
        )

    def add_batch(self):
        self.register_batch(name := f"card {self.file_count}")
        self.files[name] = [self.create_file_row() for _ in range(6)]
        self.publish_batch(name)

    def change_options(self):
        self.register_batch(self.choose_batch())

    def remove_batch(self):
        self.lake.batches.remove(name := self.choose_batch())
        del self.files[name]

    def add_file(self):
        self.files[name := self.choose_batch()].append(self.create_file_row())
        self.publish_batch(name)

    def copy_file(self):
        original = self.random.choice(self.files[self.choose_batch()])
        time = self.random.choice([original["camera_time"], START_TIME])
        self.files[name := self.choose_batch()].append(self.create_file_row(original["picture_id"], time))
        self.publish_batch(name)

    def remove_files(self):
        files = self.files[name := self.choose_batch()]
        self.random.choice(files)["status"] = "missing"
        self.files[name] = self.random.sample(files, max(len(files) - 2, 1))
        self.publish_batch(name)

    def rerun_identification(self):
        self.publish_batch(self.choose_batch())

    def rerun_detection(self):
        picture_id = self.choose_file()[2]
        self.appearances[picture_id] = [self.random.random() for _ in range(self.random.randrange(3))]
        for name, files in self.files.items():
            if any(file["picture_id"] == picture_id for file in files):
                self.publish_batch(name)

    def add_label(self):
        value = {"species": self.random.choice(NAMES)} | self.random.choice([{}, {}, {"sex": "male"}, {"count": 2}])
        source, box = self.random.choice([REVIEW_SOURCE, "table"]), self.random.choice([None, *BOXES])
        decision = Decision("label", self.choose_file()[2], value, source, box=box)
        self.lake.decisions.add([decision], author=self.random.choice(["Ana", "Ben"]))

    def add_scientific_name(self):
        value = {"species": self.random.choice(NAMES[:3]), "scientific_name": f"Avis {self.random.choice('xyz') * 5}"}
        self.lake.decisions.add([Decision("label", self.choose_file()[2], value, "table")])

    def import_burst(self):
        value = {"species": self.random.choice(NAMES[:3]), "burst": str(self.random.random())}
        self.lake.decisions.add(Decision("label", self.choose_file()[2], value, "coco") for _ in range(4))

    def undo_labels(self):
        self.lake.decisions.retract(
            record.id for record in self.random.sample(self.lake.decisions.list_active("label"), 3)
        )

    def merge_crops(self):
        other = {"same": True, "picture_id": self.choose_file()[2], "frame_ms": 0, "box": BOXES[0]}
        self.lake.decisions.add(
            [Decision("pair", self.choose_file()[2], other, REVIEW_SOURCE, box=BOXES[0], frame_ms=0)]
        )


HELPERS = ("choose_batch", "choose_file", "create_file_row", "publish_batch", "create_crop_row", "register_batch")
CHANGES = [name for name in vars(SyntheticLake) if name not in HELPERS and name[0] != "_"]


def build_assets(lake, assets=ASSETS):
    for asset in assets:
        execute_build(lake, BUILD_SPECS[asset], None)


def get_scope_sizes(lake):
    return {asset: get_manifest(lake, asset).counts["pictures worked on"] for asset in INCREMENTAL_ASSETS}


def assert_equals_full_build(lake, root):
    fresh = Lake(shutil.copytree(lake.layout.root, root, ignore=shutil.ignore_patterns(*ASSETS, "cache")))
    build_assets(fresh)
    for asset in ASSETS:
        actual, expected = get_manifest(lake, asset), get_manifest(fresh, asset)
        for table in BUILD_SPECS[asset].tables:
            assert (
                actual.read_table(lake.layout, table.name).to_pylist()
                == expected.read_table(fresh.layout, table.name).to_pylist()
            )
        assert (actual.version, actual.notes) == (expected.version, expected.notes)


@pytest.fixture
def lake(tmp_path):
    return create_test_lake(tmp_path / "workspace", *LOW_STATIC_THRESHOLDS)


@pytest.fixture
def synthetic(lake, tmp_path):
    synthetic = SyntheticLake(lake, tmp_path, 0)
    build_assets(lake)
    return synthetic


@pytest.mark.slow
def test_random_changes_equal_full_rebuild(lake, tmp_path, seed=0):
    synthetic, incremental_assets = SyntheticLake(lake, tmp_path, seed), set()
    build_assets(lake)
    changes = synthetic.random.sample(CHANGES, len(CHANGES))
    for index in range(0, len(changes), 2):
        for change in changes[index : index + 2]:
            getattr(synthetic, change)()
        build_assets(lake)
        incremental_assets |= {asset for asset, count in get_scope_sizes(lake).items() if count != "all" and count < 40}
        assert_equals_full_build(lake, tmp_path / f"fresh {index}")
    assert incremental_assets == set(INCREMENTAL_ASSETS)
    assert (
        get_manifest(lake, "static_objects").counts["static crops"]
        and get_manifest(lake, "duplicates").counts["duplicates"]
    )


def test_card_from_new_station_is_the_entire_scope(synthetic, tmp_path):
    files = synthetic.files["new"] = [synthetic.create_file_row() for _ in range(5)]
    for file in files:
        synthetic.appearances[file["picture_id"]], file["keywords"] = [synthetic.random.random()], []
    (tmp_path / "new").mkdir()
    synthetic.lake.batches.add(tmp_path / "new", station="far away")
    synthetic.publish_batch("new")
    build_assets(synthetic.lake)
    assert get_scope_sizes(synthetic.lake) == dict.fromkeys(INCREMENTAL_ASSETS, 5)


@pytest.mark.parametrize("cause", ["a missed run", "a corrupt change set", "a large change"])
@pytest.mark.slow
def test_unknown_or_large_change_causes_full_rebuild(synthetic, tmp_path, monkeypatch, cause):
    synthetic.add_batch()
    if cause == "a large change":
        monkeypatch.setattr(incremental, "MAX_SCOPE_PICTURES", 3)
    build_assets(synthetic.lake, ["batch_ledger"])
    if cause == "a missed run":
        synthetic.add_file()
    if cause == "a corrupt change set":
        change_set_path = synthetic.lake.layout.cache / "changes" / "batch_ledger.parquet"
        picture_id = synthetic.files[max(synthetic.files, key=lambda name: int(name[5:]))][0]["picture_id"]
        change_set_path.write_bytes(change_set_path.read_bytes().replace(picture_id.encode(), b"0" * len(picture_id)))
    build_assets(synthetic.lake)
    assert get_scope_sizes(synthetic.lake)["visits"] == "all"
    assert_equals_full_build(synthetic.lake, tmp_path / "fresh")
