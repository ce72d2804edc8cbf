"""Decisions affect search immediately, with the same result as after the next run."""

from random import Random

import numpy as np
import pytest

from testkit.workspace import build_asset, create_test_lake, run_pipeline
from tests.search.support import FIRST, SECOND, THIRD, find_crop, list_paths, list_species, run_query, to_target
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.models.head import l2_normalize
from vsfg_pipeline.models.species_scoring import fit_gallery
from vsfg_pipeline.review.people import clear_picture
from vsfg_pipeline.review.session import ReviewSession
from vsfg_pipeline.search.queries import Query
from vsfg_pipeline.search.searcher import Searcher
from vsfg_pipeline.stages.labels import annotations
from vsfg_pipeline.utils.geometry import Box


def read_derived_mtimes(lake):
    return {path: path.stat().st_mtime_ns for path in lake.layout.derived.rglob("*")}


def test_new_species_appears_in_labels_filters_and_candidates_until_undone(lake, lake_copy):
    labelled, other = (lake.layout.root / "night" / f"new{hour}.jpg" for hour in (10, 12))
    searcher, files = Searcher(lake_copy), read_derived_mtimes(lake_copy)
    before = run_query(searcher, other, k=100)
    crop = find_crop(searcher, labelled)
    annotations.label_targets(lake_copy, [to_target(crop)], {"species": THIRD, "subspecies": "minor", "sex": "male"})

    for instance in (searcher, Searcher(lake_copy)):
        answer = run_query(instance, other, filters={"species": THIRD, "sex": "male"})
        assert [(item.path, item.confirmed, item.source) for item in answer.results] == [
            (str(labelled), True, "review")
        ]
        first = answer.candidates[0]
        assert (first.species, first.subspecies, first.examples[0].crop_id) == (THIRD, "minor", crop.crop_id)
    assert THIRD in searcher.list_filter_choices()["species"]

    annotations.undo_action(lake_copy)
    assert run_query(searcher, other, k=100) == before
    assert read_derived_mtimes(lake_copy) == files


def test_rejected_crop_is_replaced_by_its_duplicate(lake, lake_copy):
    directory, searcher = lake.layout.root / "North" / FIRST / "male", Searcher(lake_copy)
    crop = find_crop(searcher, directory / "1.jpg")
    annotations.record_action(
        lake_copy, annotations.build_review_decisions("verdict", [to_target(crop)], {"keep": False})
    )
    answer = run_query(searcher, crop.path, k=100)
    assert list_paths(answer)[0] == str(directory / "again.jpg")
    assert crop.path not in list_paths(answer)
    assert crop.crop_id not in [item.crop_id for item in answer.candidates[0].examples]
    annotations.undo_action(lake_copy)
    assert list_paths(run_query(searcher, crop.path))[0] == crop.path


def test_withheld_pictures_are_excluded_by_default(lake, lake_copy):
    searcher = Searcher(lake_copy)
    crop = find_crop(searcher, lake.layout.root / "South" / SECOND / "male" / "1.jpg")
    annotations.label_targets(lake_copy, [to_target(crop)._replace(box=Box(0.0, 0.0, 1.0, 1.0))], {"species": "person"})
    for after_run in (False, True):
        if after_run:
            build_asset(lake_copy, "search_catalog")
            searcher = Searcher(lake_copy)
        assert run_query(searcher, crop.path, filters={"people": True}).results[0].crop_id == crop.crop_id
        assert crop.crop_id not in run_query(searcher, crop.path, k=100).model_dump_json()
        assert run_query(searcher, crop_id=crop.crop_id, filters={"people": False}).error_kind == "not found"


def test_name_rule_and_person_clearance_apply_without_a_run(lake, lake_copy):
    searcher = Searcher(lake_copy)
    crop = find_crop(searcher, lake.layout.root / "South" / SECOND / "male" / "1.jpg")

    def is_withheld():
        return run_query(searcher, crop_id=crop.crop_id, filters={"people": False}).error_kind == "not found"

    lake_copy.decisions.apply_import([Decision("label", crop.picture_id, {"species": "Wendy"}, "csv", "new.csv")])
    assert not is_withheld()
    annotations.set_name_rule(lake_copy, "Wendy", "person")
    assert is_withheld()
    clear_picture(ReviewSession(lake_copy), crop.picture_id, None)
    assert not is_withheld()
    annotations.undo_action(lake_copy)
    assert is_withheld()


def test_marked_parts_are_returned_in_crop_and_photo_coordinates(lake, lake_copy):
    searcher = Searcher(lake_copy)
    crop = find_crop(searcher, lake.layout.root / "night" / "0.jpg")
    assert searcher.get_parts(Query(crop_id=crop.crop_id)).points == {}
    marks = {"beak": [0.25, 0.5], "left eye": [0.3, 0.4], "tail": [0.9, 0.9]}
    annotations.label_targets(lake_copy, [to_target(crop)], {"parts": marks})
    parts = searcher.get_parts(Query(crop_id=crop.crop_id))
    assert parts.crop == searcher.get_parts(Query(photo=crop.path)).crop
    assert {name: (item.x, item.y, item.marked) for name, item in parts.points.items()} == {
        "bill": (0.25, 0.5, True),
        "eye": (0.3, 0.4, True),
    }
    assert run_query(searcher, crop_id=crop.crop_id, parts=True).parts == parts.points


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_overlay_results_equal_results_after_the_next_run(lake, lake_copy, seed):
    """The second round undoes decisions that a run has already published."""
    rng, photo = Random(seed), lake.layout.root / "night" / "0.jpg"

    def summarize_answer(searcher):
        answer = run_query(searcher, photo, k=100)
        unstable = {"similarity", "predicted_species", "predicted_probability"}
        return {item.path: item.model_dump(exclude=unstable) for item in answer.results}, sorted(list_species(answer))

    crops = run_query(Searcher(lake_copy), photo, k=100).results
    lake_copy.decisions.add([Decision("label", crops[0].picture_id, {"species": SECOND, "age": "adult"}, "csv", "a")])
    build_asset(lake_copy, "search_catalog")
    for is_second_round in (False, True):
        searcher = Searcher(lake_copy)
        for author in ("Ann", "Bo"):
            if is_second_round:
                annotations.undo_action(lake_copy, author)
            for _ in range(3):
                value = rng.choice([{"species": name} for name in (FIRST.lower(), THIRD, "gull sp.", "blank")])
                annotations.label_targets(
                    lake_copy, [to_target(rng.choice(crops[:6]))], value | {"sex": "female"}, author
                )
        if is_second_round:
            annotations.reject_targets(lake_copy, [to_target(rng.choice(crops[1:5]))], "Ann")
        with_overlay = summarize_answer(searcher)
        build_asset(lake_copy, "search_catalog")
        assert with_overlay == summarize_answer(Searcher(lake_copy))


def test_new_species_preserves_probability_and_familiarity_of_others():
    rng = np.random.default_rng(0)
    species = np.repeat(["b", "c", "a"], 30)
    vectors = l2_normalize(
        np.eye(3, 16).repeat(30, axis=0) + rng.normal(size=(90, 16)) * np.repeat([0.1, 0.2, 0.1], 30)[:, None]
    )
    old = fit_gallery(vectors[:60], species[:60], np.arange(60))
    new = fit_gallery(vectors[:61], species[:61], np.arange(61), [False] * 61).copy_calibration(old)
    before, after = old.predict_scores(vectors[:30]), new.predict_scores(vectors[:30])
    assert new.compute_familiarity(after) == pytest.approx(old.compute_familiarity(before), abs=1e-4)
    assert new.compute_probabilities(after)[:, 1] == pytest.approx(old.compute_probabilities(before)[:, 0], abs=0.01)


def test_first_label_in_lake_creates_a_candidate(tmp_path):
    lake = create_test_lake(tmp_path)
    photo = draw_photo(tmp_path / "card" / "0.jpg", FIRST, 0).path
    lake.batches.add(photo.parent)
    run_pipeline(lake)
    searcher = Searcher(lake)
    assert list_species(run_query(searcher, photo)) == []
    annotations.label_targets(lake, [to_target(find_crop(searcher, photo))], {"species": FIRST})
    answer = run_query(searcher, photo)
    assert (list_species(answer), answer.accepted) == ([FIRST], False)
