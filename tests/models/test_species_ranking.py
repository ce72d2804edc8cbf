"""The `unknown` flag prevents confident wrong names from the first label, with any backbone and any head."""

import csv
from datetime import datetime

import numpy as np
import pytest

from testkit.workspace import build_asset, query_rows
from vsfg_pipeline.cli.search import print_answer
from vsfg_pipeline.lake.workspace import init_workspace
from vsfg_pipeline.models.head import EmbeddingHead, l2_normalize
from vsfg_pipeline.models.species_ranking import UNKNOWN_PROBABILITY_SUM, UnknownCheck, rank_species
from vsfg_pipeline.models.species_scoring import fit_gallery
from vsfg_pipeline.search.queries import Query
from vsfg_pipeline.search.searcher import Searcher
from vsfg_pipeline.stages.ingest.decoding.crop_image import crop_photo
from vsfg_pipeline.utils.geometry import Box

FEATURE_SIZE = 128
AXES = np.eye(FEATURE_SIZE, dtype=np.float32)
# Like a trained linear head, it discards all that does not separate the first three species.
PROJECTING_HEAD = EmbeddingHead(project=AXES[:, :3])


def generate_features(species_indices, seed, offset=0.0):
    """Each species lies along one axis. `offset` adds a direction that all images share, as in a CNN's features."""
    noise = np.random.default_rng(seed).normal(0, 0.04, (len(species_indices), FEATURE_SIZE))
    return l2_normalize(AXES[species_indices] + noise + offset * AXES[-1])


def create_check(species_count, label_count, head=None, offset=0.0):
    """With a `head`, every labelled crop counts as trained on, so that none calibrates the gallery."""
    species = np.arange(species_count).repeat(label_count)
    features, groups = generate_features(species, 1, offset), np.arange(len(species))
    gallery = fit_gallery(
        (head or EmbeddingHead()).embed(features), species, groups, np.full(len(species), head is None)
    )
    probe_features = generate_features(np.arange(100, 124), 2, offset)
    return UnknownCheck(gallery, probe_features, head and (lambda rows: features[gallery.rows[rows]]))


def rank_features(check, features, head=None, groups=None):
    return rank_species(check, (head or EmbeddingHead()).embed(features), features, 3, groups)


@pytest.mark.parametrize("offset", [0, 2], ids=["isotropic", "anisotropic"])
@pytest.mark.parametrize("head", [None, PROJECTING_HEAD], ids=["pretrained", "trained"])
@pytest.mark.parametrize("label_count", [1, 5, 60])
@pytest.mark.parametrize("species_count", [1, 3])
def test_unlabelled_species_are_flagged_and_labelled_species_are_not(species_count, label_count, head, offset):
    check = create_check(species_count, label_count, head, offset)
    labelled = rank_features(check, generate_features(np.arange(300) % species_count, 3, offset), head)
    unlabelled = rank_features(check, generate_features(np.arange(10, 124), 4, offset), head)
    assert labelled.unknown.mean() < 0.15
    expected_sum = {1: 2 / 3, 5: 6 / 7, 60: 61 / 62}[label_count] if species_count == 1 else 1
    assert labelled.probabilities[~labelled.unknown].sum(axis=1) == pytest.approx(expected_sum, abs=1e-3)
    assert species_count > 1 or not labelled.accepted.any()
    assert unlabelled.unknown.all() and not unlabelled.accepted.any()
    assert unlabelled.probabilities.max() <= UNKNOWN_PROBABILITY_SUM


def test_familiarity_test_applies_when_head_trained_on_every_label():
    lookalikes = l2_normalize(generate_features(np.zeros(50, int), 3) + 0.9 * AXES[10])
    assert not rank_features(create_check(3, 5), lookalikes).unknown.any()  # They pass the similarity floor.
    assert rank_features(create_check(3, 30), lookalikes).unknown.all()
    assert rank_features(create_check(3, 30, PROJECTING_HEAD), lookalikes, PROJECTING_HEAD).unknown.all()


def test_labelled_crop_is_not_supported_by_its_own_group():
    features = generate_features([0, 10], 1)
    gallery = fit_gallery(features, ["owl", "owl"], ["first", "second"])
    check = UnknownCheck(gallery, generate_features([100], 2))
    assert rank_features(check, features).unknown.tolist() == [False, False]
    assert rank_features(check, features, groups=["first", "second"]).unknown.tolist() == [True, True]


def test_one_labelled_owl_leaves_dog_blank_and_jaguar_unknown(tmp_path, shared_data, capsys):
    lake = init_workspace(tmp_path, assignments=["detector.weights=none"])
    crop_directory = tmp_path / "card"
    (crop_directory / "Burrowing Owl").mkdir(parents=True)

    def write_crop(data_set, photo, name):
        with (shared_data / data_set / "boxes.csv").open(encoding="utf-8") as file:
            row = next(row for row in csv.DictReader(file) if row["path"] == photo)
        box = Box(*(float(row[side]) for side in Box._fields))
        (crop,) = crop_photo(shared_data / data_set / photo, [box], lake.settings.crops, lake.settings.limits)
        (crop_directory / name).write_bytes(crop)

    write_crop("nest-cameras", "owls/R13/20200415/IMG_1548.JPG", "Burrowing Owl/labelled.jpg")
    write_crop("nest-cameras", "owls/R13/20200427/IMG_9236.JPG", "owl.jpg")
    write_crop("trap-cards", "peru/SDZG173/EK000047.JPG", "jaguar.jpg")
    for name in ("domestic_dog.jpg", "blank.jpg"):
        (crop_directory / name).write_bytes((shared_data / "awkward" / name).read_bytes())
    lake.batches.add(crop_directory, station="Nest", folder_labels=True)
    for asset in ("search_catalog", "identifications"):
        build_asset(lake, asset)

    searcher = Searcher(lake)
    stored = {row["path"]: row for row in query_rows(lake, "FROM identifications JOIN crops USING (crop_id)")}
    for name, is_unknown in {"owl.jpg": False, "jaguar.jpg": True, "domestic_dog.jpg": True, "blank.jpg": True}.items():
        expected = (is_unknown, False, UNKNOWN_PROBABILITY_SUM if is_unknown else 0.6667)
        row = stored[str(crop_directory / name)]
        assert (row["unknown"], row["accepted"], row["probability"]) == expected, name
        query = Query(photo=crop_directory / name, station="Nest", taken_at=datetime(2020, 4, 3))
        (answer,) = searcher.search([query])
        assert (answer.unknown, answer.accepted, answer.candidates[0].probability) == expected, name
        print_answer(answer, lake.settings)
        assert ("%" not in capsys.readouterr().out) == is_unknown
