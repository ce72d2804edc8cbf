import numpy as np
import pytest
import torch
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from sklearn.metrics import roc_auc_score

from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.stages.training import metrics
from vsfg_pipeline.stages.training.metrics import (
    LabelledVectors,
    compute_auroc,
    compute_confidence_interval,
    compute_retrieval_metrics,
)


def create_circle_vectors(degrees, species, groups):
    angles = np.radians(degrees)
    return LabelledVectors(
        np.stack([np.cos(angles), np.sin(angles)], axis=1), np.array(list(species)), np.array(list(groups))
    )


def generate_clusters(rng, count, centers, prefix):
    species = np.append(np.arange(len(centers)).repeat(2), rng.integers(len(centers), size=count))
    vectors = l2_normalize(centers[species] + rng.normal(size=(len(species), centers.shape[1])))
    return LabelledVectors(vectors, species, np.array([f"{prefix}{row}" for row in range(len(species))]))


def test_retrieval_metrics_match_hand_computed_values():
    gallery = create_circle_vectors([10, 20, 30, 40, 50], "abaab", "vwxyz")
    scores = compute_retrieval_metrics(create_circle_vectors([0, 0], "ab", "qr"), gallery)
    assert scores["map_at_r"] == pytest.approx([(1 + 2 / 3) / 3, (1 / 2) / 2])
    assert scores["recall_at_1"].tolist() == [1, 0]
    assert scores["recall_at_5"].tolist() == [1, 1]


def test_query_never_matches_its_own_group():
    gallery = create_circle_vectors([0, 1, 20, 30], "aaba", "ggxy")
    assert compute_retrieval_metrics(create_circle_vectors([0], "a", "q"), gallery)["recall_at_1"] == 1
    same_group = compute_retrieval_metrics(create_circle_vectors([0], "a", "g"), gallery)
    assert (same_group["recall_at_1"], same_group["recall_at_5"], same_group["map_at_r"]) == (0, 1, 0)
    no_match = compute_retrieval_metrics(create_circle_vectors([20], "b", "x"), gallery)
    assert not any(values.any() for values in no_match.values())


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("same_set", [False, True])
def test_retrieval_metrics_match_pytorch_metric_learning(seed, same_set, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_CHUNK_SIMILARITIES", 1000)
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(7, 6))
    gallery = generate_clusters(rng, 120, centers, "g")
    queries = gallery if same_set else generate_clusters(rng, 40, centers, "q")
    knn = CustomKNN(CosineSimilarity())
    tensors = [torch.tensor(array) for array in (*queries[:2], *gallery[:2])]
    expected = AccuracyCalculator(("precision_at_1", "mean_average_precision_at_r"), knn_func=knn).get_accuracy(
        *tensors, ref_includes_query=same_set
    )
    actual = compute_retrieval_metrics(queries, gallery)
    assert actual["recall_at_1"].mean() == pytest.approx(expected["precision_at_1"])
    assert actual["map_at_r"].mean() == pytest.approx(expected["mean_average_precision_at_r"])
    for k in (5, 10):
        nearest = knn(tensors[0], k, tensors[2], same_set)[1].numpy()
        assert (actual[f"recall_at_{k}"] == (gallery.species[nearest] == queries.species[:, None]).any(axis=1)).all()


def test_auroc_matches_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    positive = rng.random(200) < 0.3
    scores = (positive + rng.normal(size=200)).round()
    assert compute_auroc(scores, positive) == pytest.approx(roc_auc_score(positive, scores), abs=1e-4)
    assert compute_auroc(scores, np.ones(200, bool)) is None


def test_repeated_frames_do_not_narrow_confidence_interval():
    is_correct = (np.arange(20) < 15).astype(float)
    low, high = compute_confidence_interval(is_correct, np.arange(20))
    assert 0.5 <= low < 0.6 and 0.85 < high < 0.95
    assert compute_confidence_interval(is_correct.repeat(10), np.arange(20).repeat(10)) == pytest.approx((low, high))


def test_confidence_interval_is_wide_for_three_correct_queries():
    low, high = compute_confidence_interval(np.ones(3), np.arange(3))
    assert low <= 0.5 and high == 1
