from testkit.workspace import build_asset, create_test_lake
from tests.stages.curation.support import add_decisions, add_flock_batch, fetch_rows, get_manifest, get_time_at
from vsfg_pipeline.reader.label_overlay import get_label_overlay
from vsfg_pipeline.stages.labels.assets import get_decisions_version


def test_overlay_rejects_the_same_crops_as_the_next_run(tmp_path):
    lake = create_test_lake(tmp_path / "workspace")
    names = ("exact", "shifted", "frame", "restored")
    photos = add_flock_batch(
        lake, tmp_path / "card", {f"{name}.jpg": (get_time_at(hours=index), 2) for index, name in enumerate(names)}
    )
    build_asset(lake, "labels")
    exact, shifted, frame, restored = ((photo.path, photo.birds[0].box) for photo in photos.values())
    keep, reject = {"keep": True}, {"keep": False}
    verdicts = [
        (*exact, reject),
        (shifted[0], shifted[1]._replace(y=shifted[1].y + 0.01), reject),
        (frame[0], None, reject),
        (*restored, reject),
        (*restored, keep),
    ]
    add_decisions(lake, "verdict", verdicts, "review")

    def get_overlay():
        return get_label_overlay(lake, get_decisions_version(get_manifest(lake, "labels")))

    before_run = get_overlay()
    build_asset(lake, "labels")
    after_run = get_overlay()
    rejected = dict(fetch_rows(lake, "SELECT crop_id, file FROM crops WHERE status = 'rejected'"))
    assert sorted(rejected.values()) == ["exact.jpg", "frame.jpg", "frame.jpg", "shifted.jpg"]
    assert sorted(before_run.rejected) == sorted(after_run.rejected) == sorted(rejected)
    assert (len(before_run.pictures), after_run.pictures) == (3, [])
