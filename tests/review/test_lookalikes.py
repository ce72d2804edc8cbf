import numpy as np
import pytest

from tests.review.support import to_target
from vsfg_pipeline.review import grids
from vsfg_pipeline.review.lookalikes import UNLABELED, LookalikeSelector
from vsfg_pipeline.review.session import ReviewSession

UNKNOWN_CLASS = 99


@pytest.mark.parametrize("burst_size", [1, 5])
def test_new_species_appear_in_pure_groups_and_are_then_suggested(burst_size):
    random = np.random.default_rng(0)
    species = np.arange(6).repeat(60)
    scenes = random.normal(size=(6, 48))[species] + 0.8 * random.normal(size=(360, 48))
    truth, visits = species.repeat(burst_size), np.arange(360).repeat(burst_size)
    selector = LookalikeSelector(scenes[visits] + 0.05 * random.normal(size=(len(visits), 48)), visits)
    classes, new_group_count, error_count = np.full(len(truth), UNLABELED), 0, 0
    while (classes == UNLABELED).any():
        rows, predictions, _ = selector.propose_grid(classes, classes == UNLABELED, UNKNOWN_CLASS, {}, 30)
        assert 0 < len(rows) <= 30 and (classes[rows] == UNLABELED).all()
        new_group_count += predictions is None
        error_count += (truth[rows] != (truth[rows[0]] if predictions is None else predictions)).sum()
        classes[rows] = truth[rows]
    assert 6 <= new_group_count <= 20 and error_count <= 0.02 * len(truth)


def test_similar_skipped_crops_return_as_a_group():
    random = np.random.default_rng(0)
    truth = np.arange(3).repeat(30)
    selector = LookalikeSelector(random.normal(size=(3, 48))[truth] + 0.5 * random.normal(size=(90, 48)), np.arange(90))
    classes = np.where(np.arange(90) < 20, 0, UNLABELED)
    skipped = {row: [0] for row in range(60, 75)}
    rows, predictions, _ = selector.propose_grid(classes, classes == UNLABELED, UNKNOWN_CLASS, skipped, 30)
    assert predictions is None and len(rows) > 1 and set(rows) <= set(skipped)


def test_grid_uses_new_labels_and_shows_skipped_crops_last_with_another_suggestion(ana):
    def get_grid(**passed):
        return {tile["crop_id"]: tile for tile in ana.post("grid", passed=passed)["items"][0]["tiles"]}

    tiles = get_grid()
    assert len(tiles) == ana.get_counts()["lookalikes"]
    first_tile, *similar_tiles = [tile for tile in tiles.values() if tile["file"].endswith(".png")]
    assert set(get_grid(**{first_tile["crop_id"]: []})) == set(tiles) - {first_tile["crop_id"]}
    # Each suggestion is refused twice, because crops refused once may return as a group without suggestions.
    next_grid = get_grid(**{crop_id: [tile["suggestion"]] * 2 for crop_id, tile in tiles.items()})
    assert all(next_grid[crop_id]["suggestion"] != tile["suggestion"] for crop_id, tile in tiles.items())

    ana.post("label", targets=[to_target(tile) | {"species": "Fading Warbler"} for tile in similar_tiles])
    assert get_grid()[first_tile["crop_id"]]["suggestion"] == "Fading Warbler"


def test_small_pool_is_refilled_until_every_crop_is_offered(ana, client, monkeypatch):
    monkeypatch.setattr(grids, "MAX_UNLABELED_IN_POOL", 8)
    builder, offered_count = grids.GridBuilder(ReviewSession(client.lake)), 0
    unlabeled_count = ana.get_counts()["lookalikes"]
    while items := builder.build_next_page({}).items:
        offered_count += len(items[0].tiles)
        ana.submit_labels([tile.model_dump() for tile in items[0].tiles], "unknown")
    assert offered_count == unlabeled_count > 8
