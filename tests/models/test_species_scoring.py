"""Probabilities, calibration and serialization of the species gallery."""

import numpy as np
import pytest
from safetensors.numpy import load, save

from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.models.species_scoring import (
    MAX_CROPS_PER_SPECIES,
    UNKNOWN_THRESHOLD,
    SpeciesGallery,
    find_acceptance_threshold,
    fit_gallery,
)

CENTERS = np.random.default_rng(0).normal(size=(12, 24))


def generate_embeddings(counts, seed, spread=1.3):
    species = np.arange(len(counts)).repeat(counts)
    noise = np.random.default_rng(seed).normal(size=(len(species), 24))
    return (
        l2_normalize(CENTERS[species] + spread * noise),
        np.char.mod("s%02d", species),
        np.arange(len(species)) + 10**6 * seed,
    )


def test_probabilities_and_threshold_are_calibrated_on_held_out_crops():
    gallery = fit_gallery(*generate_embeddings([200] * 10, 1))
    vectors, species, _ = generate_embeddings([400] * 10, 2)
    probabilities = gallery.predict_probabilities(vectors)
    is_correct, confidence = (
        np.array(gallery.species)[probabilities.argmax(axis=1)] == species,
        probabilities.max(axis=1),
    )
    assert len(gallery.vectors) == 10 * MAX_CROPS_PER_SPECIES
    assert 0.7 < is_correct.mean() < 0.95
    assert confidence.mean() == pytest.approx(is_correct.mean(), abs=0.02)
    assert is_correct[confidence >= gallery.accept_above].mean() == pytest.approx(0.98, abs=0.01)


def test_training_crops_are_excluded_from_calibration():
    trained, held_out = generate_embeddings([20] * 10, 1, spread=0.2), generate_embeddings([20] * 10, 2, spread=1.6)
    combined = [np.concatenate(pair) for pair in zip(trained, held_out, strict=True)]
    held_out_gallery = fit_gallery(*combined, is_held_out=np.arange(400) >= 200)
    assert held_out_gallery.accept_above > fit_gallery(*combined).accept_above
    assert fit_gallery(*combined, is_held_out=np.zeros(400, bool)).accept_above == np.inf


def test_species_missing_from_gallery_has_low_familiarity():
    gallery = fit_gallery(*generate_embeddings([40] * 8, 1, spread=0.5))
    flagged = (
        gallery.compute_familiarity(gallery.predict_scores(generate_embeddings([100] * 12, 2, spread=0.5)[0]))
        < UNKNOWN_THRESHOLD
    )
    assert flagged[:800].mean() < 0.1 and flagged[800:].mean() > 0.9


def test_rare_species_is_not_penalized():
    gallery = fit_gallery(*generate_embeddings([64] * 5 + [4], 1, spread=1.0))
    assert (
        gallery.predict_probabilities(generate_embeddings([0] * 5 + [300], 2, spread=1.0)[0]).argmax(axis=1) == 5
    ).mean() > 0.8


def test_crop_is_not_compared_with_its_own_group():
    vectors, species, groups = generate_embeddings([10, 10], 1, spread=0.3)
    species[0] = "odd"
    gallery = fit_gallery(vectors, species, groups)
    assert gallery.species[gallery.predict_probabilities(vectors[:1]).argmax()] == "odd"
    assert gallery.species[gallery.predict_probabilities(vectors[:1], groups[:1]).argmax()] == "s00"


def test_large_groups_count_once_in_calibration_and_sampling():
    vectors, species, _ = generate_embeddings([300, 300], 1, spread=0.3)
    groups = np.where(np.arange(600) % 300 < 295, species, np.arange(600).astype(str))
    gallery = fit_gallery(vectors, species, groups)
    assert gallery.accept_above == np.inf
    assert len(set(gallery.groups)) == 12


def test_acceptance_threshold_does_not_split_ties():
    is_correct = np.arange(100) < 90
    assert find_acceptance_threshold(np.ones(100), is_correct, np.ones(100)) == np.inf
    assert find_acceptance_threshold(np.linspace(1, 0.01, 100), is_correct, np.ones(100)) == pytest.approx(0.1)


@pytest.mark.parametrize("counts", [[1], [1, 1], [30, 30]])
def test_gallery_round_trips_through_safetensors(counts):
    vectors, species, groups = generate_embeddings(counts, 1)
    gallery = fit_gallery(vectors, species, groups)
    stored = SpeciesGallery.from_arrays(gallery.species, load(save(gallery.to_arrays())))
    assert np.array_equal(stored.predict_probabilities(vectors, groups), gallery.predict_probabilities(vectors, groups))
    assert np.array_equal(
        *(candidate.compute_familiarity(candidate.predict_scores(vectors)) for candidate in (stored, gallery))
    )
    assert stored.predict_probabilities(vectors, groups).sum(axis=1) == pytest.approx(1)


def test_stored_tensor_names_are_stable():
    arrays = fit_gallery(*generate_embeddings([30, 30], 1)).to_arrays()
    assert set(arrays) == {
        "vectors",
        "ends",
        "groups",
        "rows",
        "sharpness",
        "accept_above",
        "usual_scores",
        "handicaps",
    }
