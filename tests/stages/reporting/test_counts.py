"""Tests of an observation's `count` and `count_estimated`."""

from tests.stages.curation.support import (
    AMBER,
    BLUE,
    add_decisions,
    add_flock_batch,
    build_observations_from,
    fetch_rows,
    get_time_at,
)

LEFT_BOX, RIGHT_BOX, FRAME = 0, 1, None


def test_latest_count_wins_and_other_counts_are_estimates(lake, tmp_path):
    species_label, burst_label = {"species": AMBER}, {"species": AMBER, "count": 44, "burst": "b"}
    # Each visit has two frames with two boxes. A statement is (source, frame index, box index, value or count).
    cases = {
        "frame twice": ([("review", 0, FRAME, 44), ("review", 0, FRAME, 4)], 4),
        "box then frame": ([("review", 0, LEFT_BOX, 44), ("review", 0, FRAME, 4)], 4),
        "frame then box": ([("review", 0, FRAME, 44), ("review", 0, LEFT_BOX, 4)], 4),
        "one box then another": ([("review", 0, LEFT_BOX, 44), ("review", 0, RIGHT_BOX, 4)], 4),
        "fewer than the boxes": ([("review", 0, FRAME, 1)], 1),
        "every frame then one": ([("review", 0, FRAME, 44), ("review", 1, FRAME, 44), ("review", 1, LEFT_BOX, 4)], 4),
        "frames counted separately": ([("review", 0, FRAME, 5), ("review", 1, FRAME, 3)], 5),
        "burst then frame": (
            [("csv", 0, FRAME, burst_label), ("csv", 1, FRAME, burst_label), ("excel", 0, FRAME, 4)],
            4,
        ),
        "box import then sheet": ([("coco", 0, LEFT_BOX, 44), ("csv", 0, FRAME, 4)], 4),
        "review over a later import": ([("review", 0, FRAME, 4), ("csv", 0, LEFT_BOX, 44)], 4),
        "imported boxes of one each": ([("coco", 0, LEFT_BOX, 1), ("coco", 0, RIGHT_BOX, 1)], 2),
        "not counted": ([], None),
    }
    frames = {
        f"{name} {index}.jpg": (get_time_at(hours=hour, seconds=index), 2)
        for hour, name in enumerate(cases)
        for index in (0, 1)
    }
    photos = add_flock_batch(lake, tmp_path / "card", frames | {"predicted.jpg": (get_time_at(days=1), 2)})
    add_decisions(
        lake,
        "label",
        [(photos[name].path, bird.box, species_label) for name in frames for bird in photos[name].birds],
        "cub",
    )
    for name, (statements, _) in cases.items():
        for source, frame_index, box_index, value in statements:
            photo = photos[f"{name} {frame_index}.jpg"]
            box = None if box_index is FRAME else photo.birds[box_index].box
            add_decisions(
                lake, "label", [(photo.path, box, {"count": value} if isinstance(value, int) else value)], source
            )
    add_decisions(lake, "label", [(photos["predicted.jpg"].path, None, {"count": 1})], "review")
    build_observations_from(lake, {"predicted.jpg": [{BLUE: 0.9}] * 2})

    *observed, predicted = fetch_rows(lake, "SELECT species, count, count_estimated FROM observations ORDER BY start")
    assert dict(zip(cases, observed, strict=True)) == {
        name: (AMBER, count or 2, count is None) for name, (_, count) in cases.items()
    }
    assert predicted == (BLUE, 1, False)


def test_unknown_crop_adds_no_species_and_no_individual_to_a_prediction(lake, tmp_path):
    predictions = {f"known{index}.jpg": [{AMBER: 0.9}] for index in range(4)} | {"tapirs.jpg": [{BLUE: 0.99}] * 2}
    predictions["tapir.jpg"] = [{BLUE: 0.99}]
    frames = {name: (get_time_at(seconds=index), len(crops)) for index, (name, crops) in enumerate(predictions.items())}
    add_flock_batch(lake, tmp_path / "card", frames)
    build_observations_from(lake, predictions, unknown={"tapir.jpg", "tapirs.jpg"})
    assert fetch_rows(lake, "SELECT species, count, probability FROM observations") == [(AMBER, 1, 0.9)]


def test_unknown_crop_raises_a_confirmed_count_only_through_its_frame_label(lake, tmp_path):
    frames = {
        "labelled.jpg": (get_time_at(), 1),
        "tapirs.jpg": (get_time_at(seconds=1), 2),
        "flock.jpg": (get_time_at(hours=1), 2),
    }
    photos = add_flock_batch(lake, tmp_path / "card", frames)
    add_decisions(
        lake, "label", [(photos["labelled.jpg"].path, photos["labelled.jpg"].birds[0].box, {"species": AMBER})]
    )
    add_decisions(lake, "label", [(photos["flock.jpg"].path, None, {"species": "gull sp."})])
    predictions = {"tapirs.jpg": [{AMBER: 0.1}] * 2, "flock.jpg": [{AMBER: 0.1}] * 2}
    build_observations_from(lake, predictions, unknown=set(predictions))
    assert fetch_rows(lake, "SELECT species, count FROM observations ORDER BY start") == [(AMBER, 1), ("gull sp.", 2)]
