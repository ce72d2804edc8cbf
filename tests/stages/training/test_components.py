"""Unit tests of the losses, samplers, augmentation and learning rate schedule."""

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_metric_learning import losses as reference
from pytorch_metric_learning.reducers import MeanReducer

from vsfg_pipeline.config.training import AugmentSettings, MetricSettings
from vsfg_pipeline.models.model import find_peaks
from vsfg_pipeline.stages.training.augment import Augmenter
from vsfg_pipeline.stages.training.loop import compute_lr_multiplier
from vsfg_pipeline.stages.training.losses import (
    build_pair_masks,
    compute_circle_loss,
    compute_nt_xent_loss,
    compute_part_loss,
    compute_triplet_loss,
)
from vsfg_pipeline.stages.training.samples import UNKNOWN_CLASS, PairSampler, compute_confusion, sample_balanced_batch
from vsfg_pipeline.utils.geometry import Box

SUBJECT = Box(0.25, 0.25, 0.5, 0.5)
NO_AUGMENTATION = dict.fromkeys(["light", "gamma", "sun_flare", "fog", "noise", "motion_blur", "rain", "occlusion"], 0)
NO_AUGMENTATION |= dict.fromkeys(
    ["grey", "low_resolution", "colour_jitter", "hue", "erasing", "shadow", "blur", "jpeg"], 0
)
NO_POINTS = np.empty((0, 2))


def create_generators(count):
    return map(np.random.default_rng, range(count))


def test_nt_xent_matches_hand_computed_value_and_pytorch_metric_learning():
    # Each view is at cosine 1 from its partner and at 0 from the other two.
    loss = compute_nt_xent_loss(torch.eye(2).repeat(2, 1), 0.5)
    assert loss.tolist() == pytest.approx([-np.log(np.e**2 / (np.e**2 + 2))] * 4)
    raw = torch.randn(20, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    actual = compute_nt_xent_loss(torch.nn.functional.normalize(raw), 0.1).mean()
    expected = reference.NTXentLoss(0.1)(raw, torch.arange(10).repeat(2))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, raw)[0] for value in (actual, expected)))


@pytest.mark.parametrize("seed", range(3))
def test_pair_losses_and_gradients_match_pytorch_metric_learning(seed):
    raw = torch.randn(20, 8, generator=torch.Generator().manual_seed(seed), requires_grad=True)
    species = torch.arange(5).repeat(4)
    for actual, expected in [
        (lambda *batch: compute_circle_loss(*batch, 0.25, 80), reference.CircleLoss(0.25, 80, reducer=MeanReducer())),
        (lambda *batch: compute_triplet_loss(*batch, 1.0), reference.TripletMarginLoss(1.0, reducer=MeanReducer())),
    ]:
        values = (
            actual(torch.nn.functional.normalize(raw), *build_pair_masks(species, None)).mean(),
            expected(raw, species),
        )
        torch.testing.assert_close(*values)
        torch.testing.assert_close(*(torch.autograd.grad(value, raw)[0] for value in values), atol=1e-4, rtol=1e-3)


def test_only_known_attribute_differences_exclude_positive_pairs():
    positives, negatives = build_pair_masks(
        torch.tensor([0, 0, 0, 0, 1]), torch.tensor([[0], [0], [1], [UNKNOWN_CLASS], [0]])
    )
    assert positives[0].tolist() == [False, True, False, True, False]
    assert negatives[0].tolist() == [False, False, False, False, True]


def test_crop_without_positive_pair_has_zero_loss():
    vectors = torch.eye(3, requires_grad=True)
    masks = build_pair_masks(torch.arange(3), None)
    loss = compute_circle_loss(vectors, *masks, 0.25, 80) + compute_triplet_loss(vectors, *masks, 1.0)
    assert not loss.any() and not torch.autograd.grad(loss.sum(), vectors)[0].any()


def test_part_loss_converges_to_marked_point_and_ignores_unmarked_parts():
    logits = torch.zeros(1, 10, 10, 2, requires_grad=True)
    points = torch.tensor([[[[0.23, 0.68], [np.nan] * 2], [[np.nan] * 2] * 2]])
    optimizer = torch.optim.Adam([logits], 0.2)
    for _ in range(150):
        optimizer.zero_grad()
        compute_part_loss(logits, points).sum().backward()
        optimizer.step()
    assert find_peaks(logits[0].detach().numpy())[0] == pytest.approx([0.23, 0.68], abs=0.015)
    assert not logits[..., 1].any()


def test_confused_species_share_batches():
    prototypes = np.eye(20).repeat(2, axis=0) + np.random.default_rng(0).normal(0, 0.02, (40, 20))
    species = np.arange(40).repeat(5)[:-4]

    def count_confused_pairs(share):
        settings = MetricSettings(species_per_batch=6, crops_per_species=3, confused_share=share)
        sampler, rng = PairSampler(species, compute_confusion(prototypes), settings), np.random.default_rng(0)
        batches = [species[sampler.sample_batch(rng)] for _ in range(100)]
        assert all(np.unique(batch, return_counts=True)[1].tolist() == [3] * 6 for batch in batches)
        return np.mean([6 - len(set(batch // 2)) for batch in batches])

    assert count_confused_pairs(0) < 0.6 and count_confused_pairs(0.5) > 1.5 and count_confused_pairs(1) == 3


def test_rare_species_are_oversampled():
    species = np.array([0] * 100 + [1] * 4)
    assert species[sample_balanced_batch(species, 5000, np.random.default_rng(0))].mean() == pytest.approx(
        1 / 6, abs=0.02
    )


@pytest.mark.parametrize("harsh", [False, True])
def test_marked_points_follow_the_crop_and_the_flip(harsh):
    crop = Image.new("RGB", (200, 120))
    crop.paste("white", (66, 44, 74, 52))
    augmenter, sides = Augmenter(AugmentSettings(**NO_AUGMENTATION), 96), set()
    for seed in range(30):
        view, points = augmenter.create_view(
            crop, SUBJECT, np.array([[0.35, 0.4]]), harsh, False, np.random.default_rng(seed)
        )
        assert np.argwhere(view.min(axis=2) > 180).mean(axis=0)[::-1] + 0.5 == pytest.approx(96 * points[0], abs=1.5)
        sides.add(bool(points[0, 0] > 0.5))
    assert sides == {False, True}


def test_background_crop_contains_only_the_subject():
    crop = Image.new("RGB", (100, 100), "blue")
    crop.paste("red", (23, 23, 77, 77))
    augmenter = Augmenter(AugmentSettings(background_crop=1, **NO_AUGMENTATION), 64)
    view, points = augmenter.create_view(crop, SUBJECT, np.array([[0.1, 0.1]]), True, False, np.random.default_rng(0))
    assert (view == (255, 0, 0)).all() and np.isnan(points).all()


@pytest.mark.parametrize("condition", NO_AUGMENTATION)
@pytest.mark.parametrize("shape", [(90, 60), (3, 200)])
def test_each_transform_changes_harsh_views_deterministically(condition, shape):
    crop = Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))

    def create_views(**settings):
        augmenter = Augmenter(AugmentSettings(**NO_AUGMENTATION | settings), 64)
        return [augmenter.create_view(crop, SUBJECT, NO_POINTS, True, False, rng)[0] for rng in create_generators(6)]

    assert not np.array_equal(create_views(**{condition: 0.5}), create_views())
    assert np.array_equal(create_views(**{condition: 0.5}), create_views(**{condition: 0.5}))


def test_gentle_views_have_less_color_change():
    crop, settings = Image.new("RGB", (64, 64), (180, 60, 40)), NO_AUGMENTATION | {"colour_jitter": 0.8, "hue": 0.2}
    augmenter = Augmenter(AugmentSettings(**settings, smallest_crop=1), 64)

    def measure_change(gentle):
        views = [augmenter.create_view(crop, SUBJECT, NO_POINTS, True, gentle, rng)[0] for rng in create_generators(40)]
        return np.abs(np.array(views)[:, 32, 32] - (180, 60, 40)).mean()

    assert 0 < measure_change(gentle=True) < 0.4 * measure_change(gentle=False)


def test_warm_up_is_scaled_to_a_short_run():
    shares = [compute_lr_multiplier(step, 100, 3000) for step in range(100)]
    assert shares[0] == 0.1 and shares[9] == 1 and shares[-1] < 0.001
    assert compute_lr_multiplier(1499, 100_000, 3000) == 0.5
    assert compute_lr_multiplier(0, 100, 0) == 1
