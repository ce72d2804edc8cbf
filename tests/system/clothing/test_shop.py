"""End-to-end tests of the clothing profiles and of a custom profile."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from testkit.workspace import query_rows, run_pipeline
from tests.system.clothing.support import OUTLINES, create_shop_lake, draw_garment, draw_shop, invoke_cli
from tests.web.support import open_page, post_search, serve_lake
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.utils.errors import VsfgError

BIRD_WORDS = re.compile(r"(?i)\b(birds?|species|stations?|visits?|observers?|cards?|night|infrared|camera-days)\b")
CLOTHING_GUIDE = Path(__file__).parents[3] / "docs" / "guides" / "clothing.md"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return draw_shop(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def unlabelled_lake(tmp_path_factory, photos):
    lake = create_shop_lake(tmp_path_factory.mktemp("unlabelled_lake"))
    invoke_cli(lake, "add", photos, "--labels", "none")
    run_pipeline(lake)
    return lake


@pytest.fixture(scope="module")
def labelled_lake(tmp_path_factory, unlabelled_lake, photos):
    """A copy of `unlabelled_lake`, retrained with categories and with item ids for the gallery and queries."""
    lake = Lake(shutil.copytree(unlabelled_lake.layout.root, tmp_path_factory.mktemp("labelled_lake") / "shop"))
    rows = [f"{photo};{photo.stem}" for photo in photos.glob("gallery/*")]
    rows += [f"{photo};{photo.parent.name}-{photo.stem}" for photo in photos.glob("query/*/*")]
    (sheet := lake.layout.root / "items.csv").write_text("\n".join(["Photo;Item", *rows]))
    invoke_cli(lake, "add", photos, "--labels", "folders")
    invoke_cli(lake, "labels", "import", sheet)
    invoke_cli(lake, "config", "training.seed=1")
    invoke_cli(lake, "run", "--train")
    return lake


def get_latest_card(lake):
    return registry.list_cards(lake)[-1]


@pytest.mark.slow
def test_unlabelled_catalog_trains_and_retrieves_the_same_garment(unlabelled_lake, photos):
    card = get_latest_card(unlabelled_lake)
    assert card.steps["stage1"] and "stage2" not in card.steps
    training_batch_ids = {
        row["picture_id"] for row in query_rows(unlabelled_lake, "SELECT picture_id FROM crops WHERE batch = 'train'")
    }
    assert registry.load_training_picture_ids(unlabelled_lake, card) < training_batch_ids
    queries = sorted(photos.glob("query/*/*"))
    lines = invoke_cli(unlabelled_lake, "search", *queries, "-k", 100, "--json").splitlines()
    for query, line in zip(queries, lines, strict=True):
        result_paths = [Path(result["path"]) for result in json.loads(line)["results"]]
        assert result_paths[0].stem == f"{query.parent.name}-{query.stem}"
        assert sorted(result_paths) == sorted(photos.glob("gallery/*"))
    assert json.loads(invoke_cli(unlabelled_lake, "evaluate", "--json"))["views"]["count"] >= 9


@pytest.mark.slow
def test_labels_enable_stage_2_and_query_scores(labelled_lake):
    assert get_latest_card(labelled_lake).steps["stage2"] and get_latest_card(labelled_lake).species == sorted(OUTLINES)
    scores = json.loads(invoke_cli(labelled_lake, "evaluate", "--json"))
    assert scores["field"]["queries"] == 6 and scores["field"]["first_candidate"] >= 0.8
    items = scores["items"]
    assert (items["queries"], items["searched"], items["absent"], items["recall"]["1"]["value"]) == (6, 12, 0, 1)


@pytest.mark.slow
def test_cli_output_and_reports_contain_no_bird_terms(labelled_lake, photos):
    commands = [("status",), ("models",), ("evaluate",), ("search", photos / "query/skirt/10.jpg"), ("add", photos)]
    output = "".join(invoke_cli(labelled_lake, *arguments) for arguments in commands)
    reports = "".join(report.read_text() for report in labelled_lake.layout.reports.iterdir())
    assert "categories" in output and not BIRD_WORDS.findall(output + re.sub(r'base64,[^"]*', "", reports))


def test_pages_use_clothing_terms_and_record_clicks(browser, labelled_lake, photos):
    with serve_lake(labelled_lake) as client, open_page(browser, client.url) as page:
        expect(page.locator("h1")).to_have_text("Find me this garment")
        page.set_input_files("input[type=file]", photos / "query/skirt/10.jpg")
        expect(page.locator(".candidates h3").first).to_have_text("skirt")
        expect(page.locator(".result").first).to_contain_text("skirt-10")
        expect(page.locator("[name=known_species]")).to_have_count(1)
        expect(page.locator("[name=species]")).to_have_count(0)  # No gallery photo has a category to filter by.
        page.locator(".result").first.click()
        expect(page.locator("dialog .crop img")).to_have_count(2)
        page_text = page.inner_text("body")
        with page.expect_response("**/api/usage"):
            page.get_by_role("button", name="It is a match").click()
        for name, selector in (("review", ".item"), ("overview", ".ranks")):
            page.goto(f"{client.url}/{name}")
            expect(page.locator(selector)).to_be_visible()
            expect(page.locator(".loading")).to_have_count(0)
            page_text += page.inner_text("body")
        usage = client.get("/api/usage").json()
    assert not BIRD_WORDS.findall(page_text) and "close-ups" not in page_text
    assert (usage["searches"], usage["converted"], usage["ranks"][0]["clicked"]) == (1, 1, 1)


@pytest.mark.slow
def test_published_recipe_runs_on_cutouts(tmp_path):
    for seed in range(8):
        for category in ("shirt", "skirt"):
            (directory := tmp_path / "shop" / "train" / category).mkdir(parents=True, exist_ok=True)
            draw_garment(category, seed).save(directory / f"{seed}.png")
    model_settings = [
        "encoder.name=resnet18.a1_in1k",
        "encoder.image_size=64",
        "runtime.backend=torch",
        "training.min_crops=8",
    ]
    training_settings = ["training.stage1.epochs=2", "training.stage2.epochs=1", "encoder.background=black"]
    lake = create_shop_lake(tmp_path / "workspace", "clothing-published", *model_settings, *training_settings)
    invoke_cli(lake, "add", tmp_path / "shop")
    run_pipeline(lake)
    card = get_latest_card(lake)
    invoke_cli(lake, "models", "promote", card.id)
    run_pipeline(lake)
    model = registry.load_model(lake, card)
    assert (model.head.hidden.shape, model.head.project.shape) == ((512, 512), (512, 128))
    assert model.network.build_encoder().power.item() != 3 and card.config["encoder"]["background"] == "black"
    with serve_lake(lake) as client:
        top_result = post_search(client, photo := directory / "3.png").json()["results"][0]
    assert (top_result["path"], top_result["similarity"]) == (str(photo), pytest.approx(1, abs=0.002))


@pytest.mark.slow
def test_documented_pottery_profile_works_without_code_changes(tmp_path):
    (profile := tmp_path / "pottery.yaml").write_text(
        re.search(r"```yaml\n(# pottery.*?)```", CLOTHING_GUIDE.read_text(), re.S)[1]
    )
    lake = create_shop_lake(tmp_path / "museum", str(profile), "training.min_crops=1000")
    photos = draw_shop(tmp_path / "photos", "reference", "collection", "finds")
    (sheet := tmp_path / "register.csv").write_text("Photo,Ware,Accession number\nshirt-10.jpg,Samian,1931.7\n")
    invoke_cli(lake, "add", photos, "--labels", sheet)
    run_pipeline(lake)
    assert [batch.role for batch in lake.batches.list_all()] == ["gallery", "query", "train"]
    top_result = json.loads(invoke_cli(lake, "search", photos / "finds/shirt/10.jpg", "--json"))["results"][0]
    assert (top_result["species"], top_result["individual"]) == ("Samian", "1931.7")
    assert "rare wares" in invoke_cli(lake, "evaluate")


def test_unknown_base_profile_is_rejected(tmp_path):
    (profile := tmp_path / "shoes.yaml").write_text("based_on: clothes")
    with pytest.raises(VsfgError, match=r"shoes.yaml: based_on cannot be 'clothes'. Did you mean 'clothing'"):
        create_shop_lake(tmp_path / "shop", str(profile))
