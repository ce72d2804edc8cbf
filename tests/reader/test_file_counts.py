from testkit.workspace import build_asset, create_test_lake
from tests.stages.curation.support import AMBER, add_decisions, draw_card_photos, get_time_at
from vsfg_pipeline.reader.file_counts import FileCounts, count_files
from vsfg_pipeline.utils.geometry import FULL_FRAME


def test_files_are_counted_by_content_for_the_named_batches(tmp_path):
    lake, card = create_test_lake(tmp_path / "workspace"), tmp_path / "card"
    names = ("boxed", "labelled", "blank", "empty", "person")
    times = {f"{name}.jpg": get_time_at(hours=index) for index, name in enumerate(names)}
    draw_card_photos(card, times | {"undated.jpg": None})
    draw_card_photos(tmp_path / "other", {"1.jpg": None})
    (card / "broken.jpg").write_text("not a photo")
    for directory in (card, tmp_path / "other"):
        lake.batches.add(directory)
    add_decisions(lake, "box", [(card / f"{name}.jpg", None, {}) for name in ("labelled", "empty")])
    add_decisions(lake, "box", [(card / "person.jpg", FULL_FRAME, {"category": "person", "score": 0.9})])
    labels = {"labelled.jpg": AMBER, "blank.jpg": "blank"}
    add_decisions(lake, "label", [(card / file, None, {"species": name}) for file, name in labels.items()])
    build_asset(lake, "labels")

    assert count_files(lake, ["card"]) == FileCounts(animal=3, empty=2, person=1, unreadable=1, undated=1)
