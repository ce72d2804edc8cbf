from datetime import datetime

import numpy as np
import pytest

from tests.search.support import FIRST, SECOND, find_crop, run_query, to_target
from vsfg_pipeline.search.context import apply_history_prior, apply_visit_context, select_candidates
from vsfg_pipeline.search.searcher import Searcher
from vsfg_pipeline.stages.labels import annotations


def test_history_never_hides_a_first_record():
    rng = np.random.default_rng(0)
    reordered_count = 0
    for _ in range(2000):
        count, limit = rng.integers(2, 40), rng.uniform(1, 10)
        visual = rng.dirichlet(np.full(count, rng.choice([0.05, 0.5, 5]))).clip(1e-12)
        visits = (10 ** rng.uniform(0, 6, count)).astype(int) * (rng.random(count) < 0.8)
        visits[new := visual.argmax()] = 0
        final = apply_history_prior(visual, visits, limit)
        assert final.sum() == pytest.approx(1)
        assert final[new] >= visual[new] / limit
        assert new in select_candidates(final, visual, rng.integers(1, 6))
        if visual[new] > limit * np.sort(visual)[-2]:
            assert final.argmax() == new
        reordered_count += final.argmax() != new
    assert reordered_count > 100


def test_identical_frames_leave_probabilities_unchanged():
    probabilities = np.array([0.6, 0.3, 0.1])
    assert apply_visit_context(probabilities, np.tile(probabilities, (10, 1)), 4) == pytest.approx(probabilities)


def test_visit_context_changes_only_uncertain_predictions():
    flock = np.tile([0.01, 0.99], (12, 1))
    assert apply_visit_context(np.array([0.6, 0.4]), flock, 4).argmax() == 1
    assert apply_visit_context(np.array([0.99, 0.01]), flock, 4).argmax() == 0


def compute_odds(answer, field="probability"):
    probabilities = {item.species: getattr(item, field) for item in answer.candidates}
    return probabilities[FIRST] / probabilities[SECOND]


def test_history_is_scoped_to_station_and_time_of_year(lake):
    searcher, photo = Searcher(lake), lake.layout.root / "night" / "new10.jpg"
    baseline = run_query(searcher, photo)
    in_may = run_query(searcher, photo, station="North", taken_at=datetime(2031, 5, 10))
    in_december = run_query(searcher, photo, station="South", taken_at=datetime(2019, 12, 20))
    assert (
        compute_odds(in_december)
        < compute_odds(baseline)
        == compute_odds(in_may, "without_context")
        < compute_odds(in_may)
    )
    assert [(item.kind, item.evidence) for item in in_may.context] == [("history", 3)]
    assert "3 confirmed visits to this station" in in_may.context[0].message
    assert {item.species: item.first_record for item in in_may.candidates} == {FIRST: False, SECOND: True}
    for options in ({"taken_at": datetime(2031, 9, 10)}, {"taken_at": datetime(2031, 5, 10), "context": False}, {}):
        answer = run_query(searcher, photo, station="North", **options)
        assert (compute_odds(answer), answer.context) == (compute_odds(baseline), [])


def test_confirmed_frames_count_as_visit_context_but_not_as_history(lake, lake_copy):
    searcher = Searcher(lake_copy)
    crop, *others = (find_crop(searcher, lake.layout.root / "night" / f"{frame}.jpg") for frame in range(5))
    annotations.label_targets(lake_copy, [to_target(item) for item in others], {"species": SECOND})
    answer = run_query(searcher, crop_id=crop.crop_id, k=0)
    assert [(item.kind, item.evidence) for item in answer.context] == [("visit", 4), ("history", 3)]
    assert compute_odds(answer) < compute_odds(answer, "without_context")

    outside = lake.layout.root / "night" / "new10.jpg"
    for minute, kinds in ((4, ["visit", "history"]), (30, ["history"])):
        answer = run_query(searcher, outside, station="North", taken_at=datetime(2025, 5, 2, 6, minute))
        assert [item.kind for item in answer.context] == kinds
