"""A synthetic lake with items in every review queue, and a client for the review routes."""

import csv
from urllib.parse import quote

from PIL import Image

from testkit.workspace import create_test_lake, run_pipeline
from tests.stages.curation.support import (
    AMBER,
    BLUE,
    ROSY,
    add_decisions,
    add_fixed_camera_batch,
    get_time_at,
    import_boxes,
    import_true_boxes,
)
from vsfg_pipeline.demo.station import STATION_PATTERN, draw_photo, draw_station
from vsfg_pipeline.formats.importer import import_labels
from vsfg_pipeline.stages.labels.import_report import ImportOptions


def create_review_lake(root):
    """Create a lake of three species, with three unlabeled visits, an unlabeled two-bird frame and a case per queue."""
    lake = create_test_lake(root, "training.min_crops=100000", "static.min_frames=5", "review.doubt_above=0.5")
    photos = draw_station(root / "card", species=[AMBER, BLUE, ROSY], visits=5, burst=2, size=(320, 240))
    lake.batches.add(root / "card", pattern=STATION_PATTERN)

    def add_special_photo(name, birds, hours):
        photos.append(
            draw_photo(root / "card" / "odd" / name, birds, name, taken_at=get_time_at(hours=hours), close_up=False)
        )
        return photos[-1]

    labels = [(photo.path, photo.birds[0].species) for photo in photos[:24]]
    labels += [
        (add_special_photo("wrong.jpg", BLUE, 1).path, ROSY),
        (add_special_photo("two.jpg", [AMBER, BLUE], 2).path, BLUE),
    ]
    labels += [
        (add_special_photo("boxless.jpg", [], 3).path, ROSY),
        (add_special_photo("stranger.jpg", "Masked Tindle", 4).path, "unknown"),
    ]
    person_photo = add_special_photo("handled.jpg", AMBER, 5)
    blend_sources = [Image.open(draw_photo(root / f"{seed}.png", AMBER, seed, station="pond").path) for seed in "ab"]
    (root / "fading").mkdir()
    for step in range(0, 24, 3):
        Image.blend(*blend_sources, step / 24).save(root / "fading" / f"{step:02}.png")
    lake.batches.add(root / "fading")
    for directory, bird in (("Amber Pipwik", AMBER), (BLUE, BLUE)):
        draw_photo(root / "sorted" / directory / "a.jpg", bird, directory)
    lake.batches.add(root / "sorted", folder_labels=True)
    add_fixed_camera_batch(lake, root / "decoy", ["decoy"] * 6, hours=96)
    import_true_boxes(lake, photos)
    import_boxes(lake, [(photo.path, None) for photo in photos if not photo.birds])
    add_decisions(lake, "box", [(person_photo.path, (0.0, 0.0, 0.1, 0.9), {"category": "person", "score": 0.9})])
    with (root / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "species"), *labels])
    import_labels(lake, root / "labels.csv", ImportOptions())
    run_pipeline(lake)
    return lake


def to_target(tile):
    return {field: tile[field] for field in ("picture_id", "frame_ms", "box")}


class ObserverClient:
    """Calls the review routes as the observer `name`."""

    def __init__(self, client, name):
        self.client, self.headers = client, {"X-Observer": quote(name)}

    def get(self, route, **query):
        return self.client.get(f"/api/review{route}", params=query).raise_for_status().json()

    def send(self, route, **body):
        return self.client.post(f"/api/review/{route}", json=body, headers=self.headers)

    def post(self, route, **body):
        response = self.send(route, **body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def get_counts(self):
        return self.get("")["counts"]

    def list_items(self, queue):
        return self.get(f"/queues/{queue}", limit=20)["items"]

    def find_burst(self):
        """Return the item of an unlabeled visit with two frames."""
        return next(item for item in self.list_items("recent") if len({tile["file"] for tile in item["tiles"]}) == 2)

    def submit_labels(self, tiles, species="", **fields):
        return self.post("label", targets=[to_target(tile) | {"species": species} for tile in tiles], **fields)[
            "action"
        ]
