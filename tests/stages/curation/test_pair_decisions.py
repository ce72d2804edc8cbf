from random import Random

from vsfg_pipeline.stages.curation.pair_decisions import apply_pair_decisions


def test_latest_pair_decision_wins_and_clusters_keep_their_sharpest_crop():
    random = Random(0)
    for _ in range(200):
        decisions = [(*sorted(random.sample(range(8), 2), reverse=True), random.random() < 0.5) for _ in range(6)]
        duplicate_of = apply_pair_decisions({1: 0, 2: 0, 5: 4}, decisions)
        row, other_row, is_same = decisions[-1]
        assert (duplicate_of.get(row, row) == duplicate_of.get(other_row, other_row)) == is_same
        assert all(kept < row and kept not in duplicate_of for row, kept in duplicate_of.items())
