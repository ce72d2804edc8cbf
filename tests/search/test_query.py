import io
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime

import pytest
from PIL import Image

from testkit.workspace import create_test_lake, query_rows, run_pipeline
from tests.search.support import FIRST, SECOND, find_crop, list_paths, list_species, run_query
from vsfg_pipeline.config.file import update_config
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.search.queries import Query
from vsfg_pipeline.search.searcher import Searcher
from vsfg_pipeline.utils.errors import VsfgError


@pytest.fixture(scope="module")
def searcher(lake):
    return Searcher(lake)


@pytest.fixture(scope="module")
def photo(lake):
    return lake.layout.root / "South" / SECOND / "male" / "1.jpg"


def create_searcher(lake, *assignments):
    update_config(lake.layout.config, assignments)
    return Searcher(Lake(lake.layout.root))


def test_indexed_photo_returns_itself_and_its_species(searcher, lake, photo):
    answer = run_query(searcher, photo, k=3)
    result = answer.results[0]
    assert (result.path, result.species, result.sex, result.season) == (str(photo), SECOND, "male", "winter")
    assert (result.station, result.taken_at, result.confirmed) == ("South", datetime(2024, 12, 1, 8), True)
    assert result.similarity > 0.999
    assert list_species(answer) == [SECOND, FIRST]
    assert sum(item.probability for item in answer.candidates) == pytest.approx(1, abs=1e-3)
    assert answer.candidates[0].examples[0].crop_id == result.crop_id
    labels = {row["crop_id"]: row["species"] for row in query_rows(lake, "FROM labels")}
    for candidate in answer.candidates:
        assert [labels[item.crop_id] for item in candidate.examples] == [candidate.species] * 3


def test_an_unlabelled_result_has_a_prediction_and_no_species(searcher, lake):
    flags = set()
    for path in lake.layout.root.glob("night/*.jpg"):
        crop = find_crop(searcher, path)
        (stored,) = query_rows(lake, "FROM identifications WHERE crop_id = ?", crop.crop_id)
        expected = (None, None) if stored["unknown"] else (FIRST, pytest.approx(stored["probability"], abs=1e-3))
        assert (crop.species, crop.confirmed) == (None, False)
        assert (crop.predicted_species, crop.predicted_probability) == expected
        flags.add(stored["unknown"])
    assert flags == {False, True}


def test_results_exclude_duplicates_and_unsearched_batches(searcher, lake, photo):
    expected = [*lake.layout.root.glob("*th/*/*/?.jpg"), *lake.layout.root.glob("night/*.jpg")]
    assert sorted(list_paths(run_query(searcher, photo, k=100))) == sorted(map(str, expected))
    assert searcher.size == len(expected)


def test_every_kept_crop_is_identified_and_duplicates_share_identification(lake):
    assert len(query_rows(lake, "FROM identifications")) == 16
    pair = "SELECT DISTINCT species, probability FROM identifications JOIN crops USING (crop_id) WHERE file IN (?, ?)"
    assert len(query_rows(lake, pair, f"{FIRST}/male/1.jpg", f"{FIRST}/male/again.jpg")) == 1


@pytest.mark.parametrize(("k", "max_per_visit"), [(2, 1), (5, 2), (10, 2), (11, 3)])
def test_results_per_visit_are_limited_while_other_visits_remain(searcher, lake, k, max_per_visit):
    results = run_query(searcher, lake.layout.root / "night" / "0.jpg", k=k).results
    assert len(results) == k
    assert max(Counter(item.visit_id for item in results).values()) <= max_per_visit
    assert [item.similarity for item in results] == sorted((item.similarity for item in results), reverse=True)


@pytest.mark.parametrize(
    ("filters", "count", "predicate"),
    [
        ({"species": FIRST.lower().replace(" ", "_")}, 3, lambda item: item.species == FIRST),
        ({"station": "north"}, 4, lambda item: item.station == "North"),
        ({"sex": "F"}, 2, lambda item: item.sex == "female"),
        ({"sex": ["f", "m"], "season": "spring"}, 3, lambda item: item.taken_at.month == 5),
        ({"since": date(2024, 5, 2), "until": date(2024, 5, 3)}, 2, lambda item: item.taken_at.day in (2, 3)),
        ({"age": "juv"}, 0, None),
    ],
)
def test_a_filter_returns_k_or_all_that_match(searcher, photo, filters, count, predicate):
    answer = run_query(searcher, photo, k=4, filters=filters)
    assert (answer.error, len(answer.results)) == (None, count)
    assert all(predicate(item) for item in answer.results)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"filters": {"species": FIRST[:-2]}}, f"Did you mean '{FIRST}'?"),
        ({"filters": {"station": "Nort"}}, "Did you mean 'North'?"),
        ({"filters": {"sex": "femal"}}, "Did you mean 'female'?"),
        ({"known": {"season": "wintr"}}, "Did you mean 'winter'?"),
        ({"station": "Suoth"}, "Did you mean 'South'?"),
        ({"filters": {"since": "2025-01-01", "until": "2024-01-01"}}, "Swap them"),
    ],
)
def test_invalid_value_error_suggests_correction(searcher, photo, options, advice):
    answer = run_query(searcher, photo, **options)
    assert (answer.error_kind, answer.results, answer.candidates) == ("invalid", [], [])
    assert advice in answer.error


def test_known_attributes_rerank_without_filtering(lake_copy, photo):
    searcher = create_searcher(lake_copy, "search.known_margin=0.5")
    baseline, with_known = (run_query(searcher, photo, k=100, known=known) for known in ({}, {"sex": "female"}))
    assert sorted(list_paths(with_known)) == sorted(list_paths(baseline))
    assert baseline.results[0].sex == "male"
    assert [item.sex for item in with_known.results if item.sex] == ["female"] * 2 + ["male"] * 4
    in_spring = run_query(searcher, photo, known={"season": "spring"})
    assert {item.species: item.probability for item in in_spring.candidates}[FIRST] > baseline.candidates[1].probability


def test_reranking_moves_a_species_up_by_no_more_than_the_margin(lake_copy, searcher, photo):
    baseline = run_query(searcher, photo, k=100)
    best = next(item for item in baseline.results if FIRST in (item.species, item.predicted_species))
    ahead = baseline.results[baseline.results.index(best) - 1]
    for margin, passes in ((1.02, True), (0.98, False)):
        reranking = create_searcher(lake_copy, f"search.rerank_margin={margin * (ahead.similarity - best.similarity)}")
        order = list_paths(run_query(reranking, photo, k=100, known={"species": FIRST}))
        assert (order.index(best.path) < order.index(ahead.path)) == passes
    predicted = run_query(create_searcher(lake_copy, "search.rerank_margin=1"), photo, k=100).results
    alike = [SECOND in (item.species, item.predicted_species) for item in predicted]
    assert alike == sorted(alike, reverse=True)


def test_min_similarity_truncates_results(lake_copy, photo):
    assert list_paths(run_query(create_searcher(lake_copy, "search.min_similarity=0.999"), photo)) == [str(photo)]


def test_query_box_selects_the_subject(searcher, photo):
    with Image.open(photo) as image:
        canvas = Image.new("RGB", (2 * image.width, image.height), "white")
        canvas.paste(image)
    canvas.save(upload := io.BytesIO(), "PNG")
    left, right = (run_query(searcher, upload.getvalue(), box=(x, 0, 0.4545, 1)) for x in (0, 0.55))
    assert left.box == (0, 0, 0.4545, 1)
    assert left.results[0].path == str(photo)
    assert left.results[0].similarity > 0.98 > right.results[0].similarity


def test_crop_query_equals_photo_query_excluding_itself(searcher, photo):
    by_photo = run_query(searcher, photo, k=100)
    by_crop = run_query(searcher, crop_id=by_photo.results[0].crop_id, k=100)
    assert list_paths(by_crop) == list_paths(by_photo)[1:]
    assert by_photo.results[0].crop_id not in [item.crop_id for item in by_crop.candidates[0].examples]


def test_a_crop_that_is_not_searched_can_still_be_a_query(searcher, lake):
    (crop,) = query_rows(lake, "FROM crops WHERE batch = 'query'")
    by_crop, by_photo = run_query(searcher, crop_id=crop["crop_id"], k=1), run_query(searcher, crop["path"], k=1)
    assert by_crop.results[0].similarity == pytest.approx(by_photo.results[0].similarity, abs=2e-3)


def test_each_bad_query_gets_its_own_error_and_the_rest_are_answered(searcher, photo, tmp_path):
    good = Query(photo=photo)
    queries = [Query(photo=b"hello"), good, Query(crop_id="x"), Query(photo=tmp_path / "no.jpg"), Query(text="a"), good]
    answers = searcher.search(queries)
    assert [item.error_kind for item in answers] == ["unreadable", None, "not found", "unreadable", "unavailable", None]
    assert answers[1] == answers[5] == run_query(searcher, photo)


def test_concurrent_searches_match_sequential_searches(lake, searcher):
    queries = [[Query(photo=path, station="North", k=8)] for path in lake.layout.root.glob("night/*.jpg")]
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(Searcher(lake).search, queries))
    assert [(list_paths(item), item.candidates) for (item,) in concurrent] == [
        (list_paths(item), item.candidates) for (item,) in map(searcher.search, queries)
    ]


@pytest.mark.slow
def test_searcher_keeps_its_generation_while_the_next_is_published(lake_copy):
    photo = draw_photo(lake_copy.layout.root / "more" / "new.jpg", SECOND, "new").path
    searcher = Searcher(lake_copy)
    before = run_query(searcher, photo)
    assert not searcher.is_superseded()
    lake_copy.batches.add(photo.parent)
    run_pipeline(lake_copy)
    assert searcher.is_superseded()
    assert run_query(searcher, photo) == before
    assert list_paths(run_query(Searcher(lake_copy), photo))[0] == str(photo)


def test_empty_lake_error_names_next_command(tmp_path):
    with pytest.raises(VsfgError, match="vsfg run FOLDER"):
        Searcher(create_test_lake(tmp_path))
