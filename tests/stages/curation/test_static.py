import shutil

import pytest

from testkit.labelled_frames import read_owl_frames
from testkit.workspace import build_asset, create_test_lake
from tests.stages.curation.support import (
    AMBER,
    add_decisions,
    add_fixed_camera_batch,
    build_and_query,
    fetch_rows,
    get_manifest,
    import_boxes,
)

STATIC_FILES_QUERY = "SELECT file FROM static_objects.crops JOIN batch_ledger.crops USING (crop_id) ORDER BY ALL"


@pytest.mark.slow
def test_unchanged_object_is_static_unless_kept_or_box_labelled(lake, tmp_path):
    boxes = add_fixed_camera_batch(lake, tmp_path / "card", ["decoy"] * 10 + ["visitor"] + ["decoy"] * 13, hours=96)
    expected = [f"{index:02}.jpg" for index in range(24) if index != 10]
    assert [file for (file,) in build_and_query(lake, "static_objects", STATIC_FILES_QUERY)] == expected
    build_asset(lake, "duplicates")
    assert fetch_rows(
        lake, "SELECT DISTINCT trainable, untrainable_reason FROM marked_crops WHERE status = 'static'"
    ) == [(False, "static")]

    add_decisions(lake, "verdict", [(*boxes[0], {"keep": True})], "review")
    labels = [(*boxes[1], {"species": AMBER}), (boxes[2][0], None, {"species": AMBER})]
    add_decisions(lake, "label", [*labels, (boxes[3][0], None, {"species": "blank"})])
    assert [file for (file,) in build_and_query(lake, "static_objects", STATIC_FILES_QUERY)] == expected[
        2:
    ]  # Frame labels exempt no box.

    incremental_version = get_manifest(lake, "static_objects").version
    shutil.rmtree(lake.layout.get_output_directory("static_objects", None))
    build_asset(lake, "static_objects")
    assert get_manifest(lake, "static_objects").version == incremental_version


@pytest.mark.parametrize(
    ("poses", "hours"),
    [([index // 3 for index in range(24)], 96), (["asleep"] * 24, 15), (["decoy"] * 10, 96)],
    ids=["a bird that turns on its nest", "a bird asleep for one night", "too few frames to tell"],
)
def test_bird_with_repeated_box_is_not_static(lake, tmp_path, poses, hours):
    add_fixed_camera_batch(lake, tmp_path / "card", poses, hours)
    assert build_and_query(lake, "static_objects", STATIC_FILES_QUERY) == []


def test_real_owls_are_not_static_with_min_frames_of_two(tmp_path, shared_data):
    lake = create_test_lake(tmp_path / "workspace", "static.min_frames=2")
    cameras = shared_data.resolve() / "nest-cameras"
    lake.batches.add(cameras / "owls", pattern="{station}")
    frames = read_owl_frames(shared_data.resolve())
    import_boxes(lake, [(frame.path, box) for frame in frames for box in frame.animal_boxes])
    assert build_and_query(lake, "static_objects", STATIC_FILES_QUERY) == []
    assert fetch_rows(lake, "SELECT count(*) > 0 FROM static_objects.compared") == [(True,)]
