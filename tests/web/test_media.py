import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from testkit.workspace import create_test_lake, query_rows, run_pipeline
from tests.web.support import serve_lake, update_settings
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.formats.importer import import_labels
from vsfg_pipeline.lake.decisions import REVIEW_SOURCE, Decision
from vsfg_pipeline.lake.frame_copies import FrameCopies
from vsfg_pipeline.stages.labels.import_report import ImportOptions
from vsfg_pipeline.utils.geometry import Box


def decode_image(response):
    assert response.status_code == 200, response.text
    return Image.open(io.BytesIO(response.content))


def compute_mean_difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second.resize(first.size), float)).mean()


def get_first_crop(lake):
    return query_rows(lake, "FROM crops WHERE status = 'kept' AND duplicate_of IS NULL ORDER BY path")[0]


def test_media_routes_accept_only_ids(client):
    crop = get_first_crop(client.lake)
    assert max(decode_image(client.get(f"/media/frames/{crop['picture_id']}?size=100")).size) == 100
    assert decode_image(client.get(f"/media/crops/{crop['crop_id']}")).format == "JPEG"
    for invalid_id in (crop["path"], crop["path"].replace("/", "%2F"), "..%2F..%2Fformat.json", "' OR ''='", "%00"):
        for route in ("media/crops", "media/frames", "reports", "static"):
            assert client.get(f"/{route}/{invalid_id}").status_code == 404
    assert client.get(f"/media/frames/{crop['picture_id']}?frame_ms=5").status_code == 404


def test_photos_and_clips_are_served_upright_without_metadata(tmp_path, shared_data):
    (card := tmp_path / "card").mkdir()
    exif = Image.Exif()
    exif[0x0112], exif[0x8825] = 6, {1: "N", 2: (51.0, 2.0, 3.0)}
    Image.effect_mandelbrot((120, 80), (-2, -1, 1, 1), 50).save(
        card / "a.jpg", exif=exif, comment="nest", xmp=b"<nest/>"
    )
    shutil.copy2(min(path for path in (shared_data / "clips").iterdir() if path.suffix.lower() == ".mp4"), card)
    lake = create_test_lake(tmp_path / "lake", "video.every_seconds=10")
    lake.batches.add(card)
    run_pipeline(lake)
    crops = query_rows(lake, "SELECT c.*, width, height FROM crops c JOIN frames USING (picture_id, frame_ms)")
    assert {crop["path"][-3:].lower() for crop in crops} == {"jpg", "mp4"}
    with serve_lake(lake) as client:
        for crop in crops:
            frame = client.get(f"/media/frames/{crop['picture_id']}", params={"frame_ms": crop["frame_ms"]})
            stored = client.get(f"/media/crops/{crop['crop_id']}")
            assert frame.headers["x-made-from"] == "original"
            assert decode_image(frame).size == (
                (80, 120) if crop["path"].endswith("jpg") else (crop["width"], crop["height"])
            )
            assert compute_mean_difference(decode_image(stored), decode_image(frame)) < 8
            for response in (frame, stored):
                assert not decode_image(response).getexif() and b"nest" not in response.content


@pytest.mark.parametrize("card_state", ["wiped", "reused"])
def test_missing_original_falls_back_to_the_copy_then_to_stored_crops(mutable_client, card_state):
    crop = get_first_crop(mutable_client.lake)
    url, box = f"/media/frames/{crop['picture_id']}", Box(*map(crop.get, "xywh"))
    original = decode_image(mutable_client.get(url))
    shutil.rmtree(mutable_client.lake.layout.root / "card")
    if card_state == "reused":
        draw_photo(Path(crop["path"]), "Rosy Fenwhistle", "another", size=original.size)
    response = mutable_client.get(url)
    assert response.headers["x-made-from"] == "copy" and compute_mean_difference(original, decode_image(response)) < 4
    FrameCopies(mutable_client.lake).execute_many("DELETE FROM copies", [()])
    response = mutable_client.get(url)
    assert response.headers["x-made-from"] == "crops"
    assert (
        compute_mean_difference(
            *(image.crop(box.to_pixels(*image.size)) for image in (original, decode_image(response)))
        )
        < 8
    )


@pytest.mark.slow
def test_people_are_withheld_unless_show_people_is_set(mutable_client, tmp_path):
    lake = mutable_client.lake
    detected, labeled = query_rows(
        lake, "FROM crops WHERE status = 'kept' AND duplicate_of IS NULL ORDER BY path LIMIT 2"
    )
    boxes = [{"category": "1", "conf": 1, "bbox": [*map(detected.get, "xywh")]}]
    boxes += [{"category": "2", "conf": 0.95, "bbox": [0, 0, 0.2, 0.9]}]
    content = {"detection_categories": {"1": "animal", "2": "person"}, "info": {"format_version": "1.6"}}
    content["images"] = [{"file": detected["path"], "detections": boxes}]
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    import_labels(lake, tmp_path / "boxes.json", ImportOptions())
    run_pipeline(lake)
    mutable_client.service.refresh()
    lake.decisions.add([Decision("label", labeled["picture_id"], {"species": "Homo sapiens"}, REVIEW_SOURCE)])

    def collect_status_codes():
        responses = []
        for crop in (detected, labeled):
            responses += [
                mutable_client.get(f"/media/{path}")
                for path in (f"frames/{crop['picture_id']}", f"crops/{crop['crop_id']}")
            ]
            responses += [mutable_client.post("/search/parts", data={"crop_id": crop["crop_id"]})]
        return {response.status_code for response in responses}

    def is_search_result():
        answer = mutable_client.post(
            "/search", data={"k": 100, "people": True}, files={"image": Path(labeled["path"]).read_bytes()}
        )
        return labeled["crop_id"] in [result["crop_id"] for result in answer.json()["results"]]

    assert collect_status_codes() == {403} and not is_search_result()
    update_settings(mutable_client, "service.show_people=true")
    assert collect_status_codes() == {200} and is_search_result()
