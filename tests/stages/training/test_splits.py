import shutil
from collections import Counter
from random import Random

import pytest
from PIL import Image

from testkit.workspace import build_asset, create_test_lake
from tests.stages.curation.support import (
    AMBER,
    BLUE,
    ROSY,
    add_decisions,
    build_and_query,
    draw_card_photos,
    fetch_rows,
    get_manifest,
    get_time_at,
    group_names_by_key,
    import_true_boxes,
)
from vsfg_pipeline.config.curation import SplitSettings
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.training.splits import SpeciesCounts, assign_splits, find_leaking_groups


@pytest.fixture
def lake(tmp_path):
    """An empty lake, in place of this directory's trained one."""
    return create_test_lake(tmp_path / "workspace")


def build_splits_by_file(lake):
    splits = dict(build_and_query(lake, "splits", "SELECT file, split FROM splits JOIN crops USING (crop_id)"))
    assert find_leaking_groups(open_snapshot(lake)) == []
    return splits


def add_labelled_batch(lake, directory, hours, **options):
    """Add a batch with one visit for each species and hour in `hours`."""
    for species, species_hours in hours.items():
        draw_card_photos(
            directory,
            {f"{species}/{directory.name} {hour}.jpg": get_time_at(hours=hour) for hour in species_hours},
            species,
        )
    lake.batches.add(directory, folder_labels=True, **options)


def test_group_links_visit_individual_duplicates_and_picture(lake, tmp_path):
    directory = tmp_path / "card"
    times = {
        "n/1.jpg": get_time_at(),
        "n/2.jpg": get_time_at(seconds=5),
        "s/ringed.jpg": get_time_at(days=1),
        "s/other.jpg": get_time_at(days=2),
    }
    photos = draw_card_photos(directory, times, size=(240, 180)) | draw_card_photos(
        directory, {"s/pair.jpg": get_time_at(days=3)}, [AMBER, BLUE]
    )
    Image.open(directory / "n/1.jpg").save(directory / "s/copy.jpg", quality=60)
    lake.batches.add(directory, pattern="{station}")
    import_true_boxes(lake, [photos["s/pair.jpg"]])
    add_decisions(
        lake,
        "label",
        [(directory / name, None, {"species": AMBER, "individual": "R7"}) for name in ("n/2.jpg", "s/ringed.jpg")],
    )

    assert group_names_by_key(
        build_and_query(lake, "splits", "SELECT file, group_id FROM splits JOIN crops USING (crop_id)")
    ) == [
        ["n/1.jpg", "n/2.jpg", "s/copy.jpg", "s/ringed.jpg"],
        ["s/other.jpg"],
        ["s/pair.jpg", "s/pair.jpg"],
    ]
    assert build_splits_by_file(lake)["s/other.jpg"] == "none"


@pytest.mark.slow
def test_splits_are_stratified_and_new_batch_moves_only_linked_groups(lake, tmp_path):
    add_labelled_batch(
        lake,
        tmp_path / "one",
        {AMBER: [hour / 8 for hour in range(10)], BLUE: range(5, 10), ROSY: [20, 21]},
        station="pond",
    )
    first = build_splits_by_file(lake)
    assert Counter(file.split("/")[0] for file, split in first.items() if split == "validation") == {AMBER: 2, BLUE: 1}
    assert get_manifest(lake, "splits").notes == [
        f"1 species have too few separate visits to validate, and are only trained on: {ROSY}."
    ]

    add_labelled_batch(lake, tmp_path / "two", {BLUE: range(30, 35), ROSY: [40]}, station="pond")
    second = build_splits_by_file(lake)
    assert first.items() <= second.items()
    assert Counter(file.split("/")[0] for file, split in second.items() if split == "validation") == {
        AMBER: 2,
        BLUE: 2,
        ROSY: 1,
    }
    shutil.rmtree(lake.layout.derived)
    assert build_splits_by_file(lake) == second

    add_labelled_batch(lake, tmp_path / "bridge", {AMBER: [(hour + 0.5) / 8 for hour in range(9)]}, station="pond")
    third = build_splits_by_file(lake)
    assert {file: third[file] for file in second} == {
        file: "train" if AMBER in file else split for file, split in second.items()
    }


def test_query_and_official_test_crops_never_leak_into_training(lake, tmp_path):
    add_labelled_batch(lake, tmp_path / "card", {AMBER: [0, 1, 2]}, station="pond")
    add_labelled_batch(lake, tmp_path / "field", {AMBER: [0.01]}, station="pond", role="query")
    add_labelled_batch(lake, tmp_path / "shelf", {AMBER: [9]}, role="gallery")
    add_decisions(
        lake,
        "split",
        [
            (tmp_path / f"card/{AMBER}/card {hour}.jpg", None, {"split": split})
            for hour, split in ((1, "test"), (2, "train"))
        ],
    )
    build_asset(lake, "splits")
    assert fetch_rows(lake, "SELECT split, s.held_out FROM splits s JOIN crops USING (crop_id) ORDER BY file") == [
        ("query", False),
        ("query", True),
        ("train", False),
        ("query", True),
        ("none", False),
    ]


def test_changing_split_by_reassigns_groups(lake, tmp_path):
    for station in ("oak", "pond"):
        add_labelled_batch(lake, tmp_path / station, {AMBER: range(5), BLUE: range(5, 10)}, station=station)
    assert Counter(build_splits_by_file(lake).values()) == {"train": 16, "validation": 4}

    by_station = create_test_lake(tmp_path / "other", "splits.by=station")
    shutil.copy(by_station.layout.config, lake.layout.config)
    query = "SELECT batch, split FROM splits JOIN crops USING (crop_id) GROUP BY ALL"
    assert sorted(split for _, split in build_and_query(lake, "splits", query)) == ["train", "validation"]


@pytest.mark.parametrize("seed", range(20))
def test_every_species_is_trained_and_common_species_reach_validation_share(seed):
    random = Random(seed)
    sizes = {f"s{index}": random.choice((1, 2, 3, 8, 60)) for index in range(8)}
    group_species = [
        (f"{name} {group}", name, random.randint(1, 9)) for name, groups in sizes.items() for group in range(groups)
    ]
    totals = {name: sum(size for _, species, size in group_species if species == name) for name in sizes}
    assignments = assign_splits(
        group_species, [SpeciesCounts(name, totals[name], sizes[name], 0, 0) for name in sizes], SplitSettings()
    )

    for name, groups in sizes.items():
        share = (
            sum(
                size for group, species, size in group_species if species == name and assignments[group] == "validation"
            )
            / totals[name]
        )
        assert share == 0 if groups < 3 else 0 < share <= 0.5
        assert groups < 60 or share == pytest.approx(0.2, abs=0.02)


def test_find_leaking_groups_returns_groups_in_two_splits(lake, tmp_path):
    add_labelled_batch(lake, tmp_path / "card", {AMBER: [0]})
    build_asset(lake, "splits")
    snapshot = open_snapshot(lake)
    snapshot.connection.execute(
        "CREATE OR REPLACE VIEW splits.crops (group_id, split) AS"
        " VALUES ('a', 'train'), ('a', 'validation'), ('b', 'train'), ('b', 'none'), ('c', 'train'), ('c', 'query')"
    )
    assert find_leaking_groups(snapshot) == ["a", "c"]
