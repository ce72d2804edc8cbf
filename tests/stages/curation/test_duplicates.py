import shutil
from random import Random

import imagehash
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

from testkit.workspace import build_asset
from tests.stages.curation.support import (
    AMBER,
    build_and_query,
    draw_card_photos,
    fetch_rows,
    get_manifest,
    get_time_at,
    import_boxes,
    import_true_boxes,
)
from vsfg_pipeline.demo.birds import SPECIES, draw_bird
from vsfg_pipeline.demo.station import draw_photo, draw_scenery, draw_station
from vsfg_pipeline.stages.curation.duplicates import cluster_duplicates
from vsfg_pipeline.stages.curation.hash_neighbors import NEIGHBOR_COUNT, HashedCrops, find_nearest_pairs
from vsfg_pipeline.utils.geometry import Box

TRANSFORMS = {
    "blurred": (lambda image: image.filter(ImageFilter.GaussianBlur(0.8)), 95),
    "brighter": (lambda image: ImageEnhance.Brightness(image).enhance(1.25), 95),
    "half": (lambda image: image.reduce(2), 95),
    "squeezed": (lambda image: image, 40),
}


def list_duplicates(lake):
    query = """
        SELECT c.file, k.file FROM duplicates.duplicates d
        JOIN batch_ledger.crops c USING (crop_id) JOIN batch_ledger.crops k ON k.crop_id = d.duplicate_of
    """
    return sorted(build_and_query(lake, "duplicates", query))


def save_copies(original):
    with Image.open(original) as image:
        for name, (transform, quality) in TRANSFORMS.items():
            transform(image).save(original.with_stem(f"{original.stem} {name}"), quality=quality)
    return [original.with_stem(f"{original.stem} {name}") for name in TRANSFORMS]


def test_copies_with_shifted_boxes_are_duplicates_of_the_original(lake, tmp_path):
    photos = draw_card_photos(
        tmp_path / "card", {"a.jpg": get_time_at(), "b.jpg": get_time_at(hours=1)}, size=(480, 360), close_up=False
    )
    lake.batches.add(tmp_path / "card")
    boxes, expected = [], []
    for photo in photos.values():
        x, y, w, h = photo.birds[0].box
        boxes.append((photo.path, photo.birds[0].box))
        for copy, (dx, dy) in zip(save_copies(photo.path), ((6, 0), (-6, 4), (0, -6), (12, 9)), strict=True):
            boxes.append((copy, Box(x + dx / 480, y + dy / 360, w, h)))
            expected.append((copy.name, photo.path.name))
    import_boxes(lake, boxes)

    assert list_duplicates(lake) == expected


def test_real_copies_are_duplicates_and_distinct_photos_are_not(lake, tmp_path, shared_data):
    (tmp_path / "card").mkdir()
    expected = []
    for species in sorted((shared_data / "cub-30" / "images").iterdir())[20:26]:
        for photo in sorted(species.iterdir())[:2]:
            expected += [
                (copy.name, photo.name) for copy in save_copies(shutil.copy(photo, tmp_path / "card" / photo.name))
            ]
    lake.batches.add(tmp_path / "card")
    assert list_duplicates(lake) == sorted(expected)


@pytest.mark.parametrize("has_boxes", [True, False])
def test_different_birds_on_one_background_are_not_duplicates(lake, tmp_path, has_boxes):
    photos = draw_station(tmp_path / "station", species=[AMBER], visits=9, size=(320, 240))
    lake.batches.add(tmp_path / "station")
    if has_boxes:
        import_true_boxes(lake, photos)
    assert list_duplicates(lake) == [("north-feeder/copies/smaller.jpg", "north-feeder/IMG_0001.JPG")]


def test_recolored_bird_is_not_a_duplicate(lake, tmp_path):
    photo = draw_photo(tmp_path / "card" / "red.png", "Rosy Fenwhistle", 0, close_up=False)
    pixels = np.array(Image.open(photo.path).convert("YCbCr"))
    reddish = pixels[..., 2] > 150
    pixels[reddish] = pixels[reddish][:, [0, 2, 1]]
    blue = Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes()).convert("RGB")
    blue.save(tmp_path / "card" / "blue.png")
    assert imagehash.phash(blue) - imagehash.phash(Image.open(photo.path)) <= 2
    lake.batches.add(tmp_path / "card")
    import_boxes(lake, [(path, photo.birds[0].box) for path in (tmp_path / "card").iterdir()])
    assert list_duplicates(lake) == []


def test_gradual_change_forms_no_chain_and_lists_borderline_pairs(lake, tmp_path):
    endpoints = draw_card_photos(tmp_path / "ends", {"a.png": None, "b.png": None}, station="pond", size=(240, 180))
    first, last = (Image.open(photo.path) for photo in endpoints.values())
    (tmp_path / "card").mkdir()
    for step in range(25):
        Image.blend(first, last, step / 24).save(tmp_path / "card" / f"{step:02}.png")
    lake.batches.add(tmp_path / "card")

    merged = [(int(crop[:2]), int(kept[:2])) for crop, kept in list_duplicates(lake)]
    assert len(merged) > 10
    assert max(abs(crop - kept) for crop, kept in merged) <= 3
    assert not {crop for crop, _ in merged} & {kept for _, kept in merged}
    assert fetch_rows(lake, "SELECT bool_and(difference BETWEEN 0.35 AND 0.6) FROM duplicates.borderline") == [(True,)]


def test_cluster_members_match_the_kept_crop():
    def is_near(row, other):
        return row - other <= 2

    assert cluster_duplicates([[row, row - 1] for row in range(1, 7)], is_near) == {1: 0, 2: 0, 4: 3, 5: 3}


def test_searched_copy_is_kept_over_sharper_unsearched_copy(lake, tmp_path):
    photo = draw_photo(tmp_path / "corpus" / "large.jpg", AMBER, 0)
    (tmp_path / "gallery").mkdir()
    Image.open(photo.path).reduce(2).save(tmp_path / "gallery" / "small.jpg")
    lake.batches.add(tmp_path / "corpus", role="train")
    lake.batches.add(tmp_path / "gallery")
    assert list_duplicates(lake) == [("large.jpg", "small.jpg")]


@pytest.mark.slow
def test_incremental_build_searches_only_new_crops_and_equals_full_build(lake, tmp_path):
    photos = draw_card_photos(
        tmp_path / "all", {f"{name}.jpg": None for name in "abc"}, station="pond", size=(240, 180)
    )
    paths = [path for photo in photos.values() for path in (photo.path, *save_copies(photo.path))]
    Random(1).shuffle(paths)
    for index in range(3):
        (tmp_path / str(index)).mkdir()
        for path in paths[index::3]:
            path.rename(tmp_path / str(index) / path.name)
        lake.batches.add(tmp_path / str(index))
        build_asset(lake, "duplicates")
        assert get_manifest(lake, "duplicates").counts["crops searched for"] == 5
    assert len(list_duplicates(lake)) == 12

    for removed in (None, "1"):
        if removed:
            lake.batches.remove(removed)
            build_asset(lake, "duplicates")
        incremental_version = get_manifest(lake, "duplicates").version
        shutil.rmtree(lake.layout.get_output_directory("duplicates", None))
        build_asset(lake, "duplicates")
        assert get_manifest(lake, "duplicates").version == incremental_version


@pytest.mark.parametrize("seed", range(5))
def test_nearest_pairs_match_brute_force_in_any_arrival_order(seed):
    random = np.random.default_rng(seed)
    bits = random.random((12, 128))[random.integers(12, size=600)] < 0.5
    for row in bits:
        row[random.integers(128, size=2)] ^= True
    crops = HashedCrops(
        np.packbits(bits, axis=1), np.tile([0, 0, 1.0, 1], (600, 1)), np.arange(600), np.zeros(600, int)
    )
    no_pairs = np.empty((0, 3), np.int64)
    is_new = random.random(600) < 0.3
    old_rows = np.flatnonzero(~is_new)
    known_pairs = find_nearest_pairs(
        HashedCrops(*(values[old_rows] for values in crops)), no_pairs, np.ones(len(old_rows), bool)
    )
    known_pairs[:, :2] = old_rows[known_pairs[:, :2]]

    distances = (bits[:, None] != bits).sum(axis=2)
    expected = [
        [row, other, distances[row, other]]
        for row in range(600)
        for other in np.argsort(distances[row, :row], kind="stable")[:NEIGHBOR_COUNT]
        if distances[row, other] <= 4
    ]
    assert find_nearest_pairs(crops, known_pairs, is_new).tolist() == expected
    assert find_nearest_pairs(crops, no_pairs, np.ones(600, bool)).tolist() == expected


def test_small_birds_in_unboxed_wide_view_are_not_duplicates(lake, tmp_path):
    (tmp_path / "card").mkdir()
    for index, species in enumerate(SPECIES):
        frame, bird = draw_scenery("pond", (640, 480)).copy(), draw_bird(species, "male", 36, Random(0)).image
        frame.paste(bird, (300, 330), bird)
        frame.save(tmp_path / "card" / f"{index}.jpg", quality=90)
    lake.batches.add(tmp_path / "card")
    assert list_duplicates(lake) == []
