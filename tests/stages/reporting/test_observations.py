import shutil

from PIL import Image

from tests.stages.curation.support import (
    AMBER,
    BLUE,
    ROSY,
    add_decisions,
    add_flock_batch,
    build_observations_from,
    draw_card_photos,
    fetch_rows,
    get_manifest,
    get_time_at,
)
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.stages.curation.deployments import Deployment, store_deployments
from vsfg_pipeline.stages.curation.tables import IMPORTED_OBSERVATION_RECORD

OBSERVATIONS_QUERY = "SELECT start, species, count, confirmed FROM observations ORDER BY ALL"


def test_one_row_per_visit_and_taxon_with_maximum_count(lake, tmp_path):
    frames = {
        f"burst{second}.jpg": (get_time_at(seconds=second), bird_count) for second, bird_count in enumerate((1, 3, 2))
    }
    frames |= {
        "marten.jpg": (get_time_at(hours=1), 0),
        "gulls.jpg": (get_time_at(hours=2), 2),
        "mixed.jpg": (get_time_at(hours=3), 2),
    }
    frames |= {
        "blank.jpg": (get_time_at(hours=4), 1),
        "walker.jpg": (get_time_at(hours=5), 0),
        "new.jpg": (get_time_at(hours=6), 2),
    }
    photos = add_flock_batch(lake, tmp_path / "card", frames | {"empty.jpg": (get_time_at(hours=7), 0)})
    labels = {f"burst{second}.jpg": {"species": AMBER} for second in range(3)}
    labels |= {"marten.jpg": {"species": "Pine Marten"}, "gulls.jpg": {"species": "gull sp.", "count": 40}}
    labels |= {"blank.jpg": {"species": "blank"}, "walker.jpg": {"species": "human"}}
    add_decisions(lake, "label", [(photos[name].path, None, value) for name, value in labels.items()])
    mixed = photos["mixed.jpg"]
    add_decisions(
        lake,
        "label",
        [(mixed.path, bird.box, {"species": name}) for bird, name in zip(mixed.birds, (BLUE, ROSY), strict=True)],
    )
    build_observations_from(lake, {"blank.jpg": [{ROSY: 0.99}], "burst1.jpg": [{ROSY: 0.99}] * 3})

    assert fetch_rows(lake, OBSERVATIONS_QUERY) == [
        (get_time_at(), AMBER, 3, True),
        (get_time_at(hours=1), "Pine Marten", 1, True),
        (get_time_at(hours=2), "gull sp.", 40, True),
        (get_time_at(hours=3), BLUE, 1, True),
        (get_time_at(hours=3), ROSY, 1, True),
        (get_time_at(hours=6), None, 2, False),
    ]
    assert fetch_rows(lake, 'SELECT station, "end" FROM observations WHERE species = ?', AMBER) == [
        ("pond", get_time_at(seconds=2))
    ]


def test_mostly_unknown_visit_has_no_species(lake, tmp_path):
    frames = {
        f"{hour}{second}.jpg": (get_time_at(hours=hour, seconds=second), 1) for hour in range(2) for second in range(3)
    }
    add_flock_batch(lake, tmp_path / "card", frames)
    build_observations_from(lake, {name: [{AMBER: 0.6}] for name in frames}, unknown={"00.jpg", "10.jpg", "11.jpg"})
    assert fetch_rows(lake, OBSERVATIONS_QUERY) == [
        (get_time_at(), AMBER, 1, False),
        (get_time_at(hours=1), None, 1, False),
    ]


def test_predictions_are_pooled_per_visit_and_labels_outrank_them(lake, tmp_path):
    predictions = {
        "a0.jpg": [{AMBER: 0.9, BLUE: 0.1}],
        "a1.jpg": [{BLUE: 0.85, AMBER: 0.15}],
        "a2.jpg": [{ROSY: 0.55, AMBER: 0.45}],
        "b0.jpg": [{AMBER: 0.9}, {BLUE: 0.95}],
    } | {f"c{second}.jpg": [{name: 0.9}] for second, name in enumerate((AMBER, AMBER, AMBER, ROSY, ROSY))}
    frames = {
        name: (get_time_at(hours="abc".index(name[0]), seconds=int(name[1])), len(crops))
        for name, crops in predictions.items()
    }
    photos = add_flock_batch(lake, tmp_path / "card", frames)
    build_observations_from(lake, predictions)
    others = [
        (get_time_at(hours=hour), name, 1, False) for hour, name in ((1, AMBER), (1, BLUE), (2, AMBER), (2, ROSY))
    ]
    assert fetch_rows(lake, OBSERVATIONS_QUERY) == [(get_time_at(), AMBER, 1, False), *others]
    assert fetch_rows(lake, "SELECT probability, model FROM observations WHERE start = ?", get_time_at()) == [
        (0.5, "m")
    ]

    ids_query = "SELECT observation_id FROM observations WHERE start > ? ORDER BY ALL"
    before = fetch_rows(lake, ids_query, get_time_at())
    labels = (("a0.jpg", ROSY), ("c0.jpg", AMBER))
    add_decisions(
        lake,
        "label",
        [(photos[name].path, photos[name].birds[0].box, {"species": species}) for name, species in labels],
        "review",
    )
    build_observations_from(lake, predictions)
    assert fetch_rows(
        lake, "SELECT species, confirmed, probability FROM observations WHERE start = ?", get_time_at()
    ) == [(ROSY, True, None)]
    assert fetch_rows(lake, ids_query, get_time_at()) == before


def test_copies_count_once_and_duplicate_with_own_time_counts_separately(lake, tmp_path):
    draw_photo(tmp_path / "pond" / "a.jpg", AMBER, 0, taken_at=get_time_at())
    draw_photo(tmp_path / "oak" / "later.jpg", AMBER, 0, taken_at=get_time_at(days=1), size=(320, 240))
    with Image.open(tmp_path / "oak" / "later.jpg") as later:
        later.reduce(2).save(tmp_path / "oak" / "later.jpg", exif=later.getexif())
    shutil.copytree(tmp_path / "pond", tmp_path / "backup")
    (tmp_path / "backup" / "web").mkdir()
    with Image.open(tmp_path / "pond" / "a.jpg") as original:
        original.save(tmp_path / "backup" / "web" / "untimed.jpg", quality=50)
        original.save(tmp_path / "backup" / "timed.jpg", quality=60, exif=original.getexif())
    draw_card_photos(tmp_path / "corpus", {"elsewhere.jpg": get_time_at()})
    for name, options in {
        "backup": {},
        "pond": {"station": "pond"},
        "oak": {"station": "oak"},
        "corpus": {"role": "train"},
    }.items():
        lake.batches.add(tmp_path / name, **options)
    build_observations_from(lake, {"a.jpg": [{AMBER: 0.9}]})

    assert fetch_rows(lake, "SELECT station, start, species, count FROM observations ORDER BY start") == [
        ("pond", get_time_at(), AMBER, 1),
        ("oak", get_time_at(days=1), AMBER, 1),
    ]


def test_rates_exclude_outages_and_unread_deployments(lake, tmp_path):
    twenty_days = {"start": get_time_at(), "end": get_time_at(days=20)}
    store_deployments(
        lake,
        [
            Deployment("1", "alive", **twenty_days),
            Deployment("2", "dead", **twenty_days, outages=((get_time_at(days=5), get_time_at(days=20)),)),
            Deployment("3", "unread", **twenty_days),
            Deployment("4", "imported", **twenty_days),
        ],
    )
    days = [("alive", 1), ("alive", 6), ("alive", 11), ("alive", 16), ("dead", 1), ("brief", 1)]
    photos = draw_card_photos(
        tmp_path / "card", {f"{station}/{day}.jpg": get_time_at(days=day) for station, day in days}
    )
    lake.batches.add(tmp_path / "card", pattern="{station}")
    add_decisions(lake, "label", [(photo.path, None, {"species": AMBER}) for photo in photos.values()])
    event = {
        "deployment_id": "4",
        "event_id": "e",
        "start": get_time_at().isoformat(),
        "end": get_time_at().isoformat(),
        "count": None,
    }
    lake.store.put_records(
        IMPORTED_OBSERVATION_RECORD, {"o": event | {"taxon": BLUE, "scientific_name": None, "confirmed": True}}
    )
    build_observations_from(lake)

    assert fetch_rows(
        lake, "SELECT station, visits, camera_days, visits_per_day FROM rates WHERE species = ?", AMBER
    ) == [
        ("alive", 4, 20, 0.2),
        ("brief", 1, 0, None),
        ("dead", 1, 5, 0.2),
        ("imported", 0, 20, 0),
    ]
    assert fetch_rows(lake, "SELECT observation_id, station FROM observations WHERE species = ?", BLUE) == [
        ("o", "imported")
    ]
    assert "'3', have no photos" in get_manifest(lake, "observations").notes[0]
