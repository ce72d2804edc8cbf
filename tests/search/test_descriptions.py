from PIL import Image

from testkit.workspace import create_test_lake, run_pipeline
from tests.search.support import list_paths, run_query, to_target
from vsfg_pipeline.config.file import update_config
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.search.searcher import Searcher
from vsfg_pipeline.stages.indexing import assets
from vsfg_pipeline.stages.labels import annotations


def test_description_assets_are_skipped_until_enabled(lake):
    for asset, batch in (("description_vectors", "night"), ("description_index", None)):
        assert "search.description.enabled=true" in read_manifest(lake.layout, asset, batch).skipped
    assert not Searcher(lake).supports_descriptions


def test_errors_name_missing_extra_and_missing_run(lake_copy, monkeypatch):
    update_config(lake_copy.layout.config, ["search.description.enabled=true"])
    searcher = Searcher(Lake(lake_copy.layout.root))
    monkeypatch.setattr(assets, "find_spec", lambda name: None)
    assert "pip install -e '.[text]'" in run_query(searcher, text="owl").error
    monkeypatch.setattr(assets, "find_spec", lambda name: object())
    assert "not yet encoded" in run_query(searcher, text="owl").error


def test_descriptions_find_real_birds(shared_data, tmp_path):
    lake, photos = create_test_lake(tmp_path), {}
    (tmp_path / "card").mkdir()
    for name in ("Crow", "Laysan"):
        photos[name] = str(tmp_path / "card" / f"{len(photos)}.jpg")
        with Image.open(min((shared_data / "cub-30" / "images").glob(f"*{name}*/*.jpg"))) as image:
            image.save(photos[name])
    lake.batches.add(tmp_path / "card")
    run_pipeline(lake)
    before = Searcher(lake)
    update_config(lake.layout.config, ["search.description.enabled=true"])
    assert run_pipeline(lake) == {("description_vectors", "card"), ("description_index", None)}
    assert before.is_superseded()

    searcher = Searcher(Lake(tmp_path))
    answer = run_query(searcher, text="An all-black bird!")
    assert (list_paths(answer), answer.candidates) == ([photos["Crow"], photos["Laysan"]], [])
    assert list_paths(run_query(searcher, text="white seabird " * 60))[0] == photos["Laysan"]
    assert "no words" in run_query(searcher, text=" ?").error
    annotations.reject_targets(lake, [to_target(answer.results[0])])
    assert list_paths(run_query(searcher, text="black bird")) == [photos["Laysan"]]
