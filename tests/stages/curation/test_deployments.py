import json
from datetime import date, datetime, timedelta
from random import Random

import pytest

from tests.stages.curation.support import (
    build_and_query,
    draw_card_photos,
    fetch_rows,
    get_manifest,
    get_time_at,
    invoke_cli,
)
from vsfg_pipeline.stages.curation.deployments import (
    Deployment,
    count_working_days,
    load_deployments,
    store_deployments,
)
from vsfg_pipeline.utils.errors import VsfgError

SHEET = """\ufeffCameras 2025;;
Site;Camera ID;Lat;Lon;Time zone;Setup date;Retrieval date;Outages;Sensitive;Observer
007;A;51,2;4,4;Europe/Brussels;01/06/2025;20/06/2025;05/06/2025 to 09/06/2025;yes;Kim

007;A;51,2;4,4;Europe/Brussels;20/06/2025 12:00;30/06/2025;NA;no;
NA;;;;;;;;no;
Total;;102,4;8,8;;;;;;
Checked in July
"""


def test_sheet_import_is_idempotent_updatable_and_listed(lake, tmp_path):
    sheet = tmp_path / "cameras.csv"
    sheet.write_text(SHEET, encoding="utf-8")
    assert "3 new or changed" in invoke_cli(lake, "deployments", "import", sheet, "--dry-run")
    assert load_deployments(lake) == []
    assert "Columns not used: Observer" in invoke_cli(lake, "deployments", "import", sheet)
    assert "0 new or changed" in invoke_cli(lake, "deployments", "import", sheet)

    sheet.write_text(SHEET.replace("01/06/2025", "02/06/2025"), encoding="utf-8")
    assert "1 new or changed" in invoke_cli(lake, "deployments", "import", sheet)
    draw_card_photos(tmp_path / "card", {"a.jpg": get_time_at(), "b.jpg": get_time_at(days=25)})
    lake.batches.add(tmp_path / "card", station="007")
    assert build_and_query(lake, "visits", "SELECT deployment_id, utc_offset FROM media ORDER BY file") == [
        ("007/A 2025-06-01", 120),
        ("007/A 2025-06-20", 120),
    ]
    listed_rows = json.loads(invoke_cli(lake, "deployments", "list", "--json"))
    assert [(row["station"], row["latitude"], row["camera_days"], row["sensitive"]) for row in listed_rows] == [
        ("007", 51.2, 13.5, True),
        ("007", 51.2, 10.5, True),
        ("NA", None, None, False),
    ]
    assert "13.5 camera-days, 1 outage(s), Europe/Brussels, sensitive" in invoke_cli(lake, "deployments", "list")
    invoke_cli(lake, "deployments", "remove", "NA")
    assert len(load_deployments(lake)) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("station,start\npond,01/02/2025", "row 2.*--date-order"),
        ("station,lat\npond,151", "row 2.*latitude 151"),
        ("station,lat\npond,51°12'N", "row 2.*not a number"),
        ("station,zone\npond,Brussels time", "row 2.*not a time zone"),
        ("station,start\npond,2025-06-01T10:00:00+23:00", "row 2.*not a time zone"),
        ("station,start,end\npond,2025-06-02,2025-06-01", "row 2.*comes before"),
        ("station,sensitive\npond,perhaps", "row 2.*yes or no"),
        ("station,camera\n,A", "row 2.*no station"),
        ("station,start,end\npond,2025-06-01,2025-06-20\npond,2025-06-10,2025-06-30", "row 2 and .*row 3.*at once"),
        ("station,deployment\npond,1\noak,1", "both are '1'"),
        ("camera,start\nA,2025-06-01", "--column station="),
    ],
)
def test_invalid_sheet_error_names_the_row(lake, tmp_path, text, message):
    (tmp_path / "cameras.csv").write_text(text, encoding="utf-8")
    with pytest.raises(VsfgError, match=message):
        invoke_cli(lake, "deployments", "import", tmp_path / "cameras.csv")


def test_camtrapr_outages_and_utc_offsets_are_parsed(lake, tmp_path):
    (tmp_path / "cameras.csv").write_text(
        "Station,deploymentStart,deploymentEnd,Problem1_from,Problem1_to\n"
        "pond,2025-03-01T10:00:00+01:00,2025-04-01T10:00:00+02:00,2025-03-20,"
    )
    invoke_cli(lake, "deployments", "import", tmp_path / "cameras.csv")
    [deployment] = load_deployments(lake)
    end = datetime(2025, 4, 1, 9)
    assert (deployment.time_zone, deployment.end, deployment.outages) == (
        "+01:00",
        end,
        ((datetime(2025, 3, 20), end),),
    )


def test_uncovered_photos_get_inferred_deployments_with_location_and_sensitivity(lake, tmp_path):
    store_deployments(
        lake, [Deployment("june", "Pond", "A", 51, 4, None, get_time_at(), get_time_at(days=10), sensitive=True)]
    )
    days = {"pond/A/1.jpg": 1, "pond/A/2.jpg": 20, "pond/A/3.jpg": 23, "pond/B/1.jpg": 1, "pond/B/2.jpg": 3}
    days |= {"oak/A/1.jpg": 0, "oak/A/2.jpg": 4, "oak/A/3.jpg": 365, "oak/A/4.jpg": 366}
    draw_card_photos(tmp_path / "card", {name: get_time_at(days=day) for name, day in days.items()})
    lake.batches.add(tmp_path / "card", pattern="{station}/{camera}")

    query = "SELECT deployment_id, latitude, sensitive, dates_inferred, camera_days FROM deployments ORDER BY ALL"
    assert build_and_query(lake, "visits", query) == [
        ("Pond/B", 51, True, True, 2),
        ("june", 51, True, False, 10),
        ("june (after)", 51, True, True, 3),
        ("oak/A", None, False, True, 5),
    ]
    assert fetch_rows(lake, "SELECT file FROM media WHERE time_flag = 'outside its deployment' ORDER BY ALL") == [
        ("pond/A/2.jpg",),
        ("pond/A/3.jpg",),
    ]


def test_working_days_match_brute_force():
    random = Random(0)
    for _ in range(200):
        outage_days = [sorted(random.sample(range(-5, 35), 2)) for _ in range(random.randrange(4))]
        expected = sum(not any(start_day <= day < end_day for start_day, end_day in outage_days) for day in range(30))
        outages = [(get_time_at(days=start_day), get_time_at(days=end_day)) for start_day, end_day in outage_days]
        assert count_working_days(get_time_at(), get_time_at() + timedelta(days=30), outages) == expected


def import_text(lake, text):
    path = lake.layout.root / "deployments.csv"
    path.write_text(text, encoding="utf-8")
    return invoke_cli(lake, "deployments", "import", path)


def read_fields(lake, *names):
    return sorted(tuple(getattr(deployment, name) for name in names) for deployment in load_deployments(lake))


TWO_PERIODS = """station,camera,start,end,outages,sensitive
Pond,A,2025-05-01,2025-06-30,2025-06-01 to 2025-06-10,no
Pond,A,2025-07-01,2025-08-30,2025-08-01,yes
"""


def test_absent_columns_and_empty_cells_keep_values_and_clear_erases_them(lake):
    import_text(lake, TWO_PERIODS)
    before = read_fields(lake, "deployment_id", "camera", "start", "end", "outages", "sensitive")
    output = import_text(lake, "station,latitude,longitude,end,sensitive\nPond,51.7,4.9,,NA")
    assert "'Pond/A 2025-07-01': latitude empty -> 51.7; longitude empty -> 4.9." in output
    assert read_fields(lake, "deployment_id", "camera", "start", "end", "outages", "sensitive") == before

    import_text(lake, "station,latitude,outages,sensitive\nPond,clear,Clear,no")
    assert read_fields(lake, "latitude", "longitude", "outages", "sensitive") == [(None, 4.9, (), False)] * 2


def test_time_with_utc_offset_keeps_stored_named_zone(lake):
    import_text(lake, "station,time_zone\nPond,Europe/Brussels")
    import_text(lake, "station,start\nPond,2025-06-01T10:00:00Z")
    assert read_fields(lake, "time_zone", "start") == [("Europe/Brussels", datetime(2025, 6, 1, 12))]


def test_merging_and_splitting_leave_no_overlap_and_keep_outages_and_sensitivity(lake):
    import_text(lake, TWO_PERIODS)
    with pytest.raises(VsfgError, match="overlaps the stored deployment 'Pond/A 2025-07-01'"):
        import_text(lake, "station,start,end\nPond,2025-05-01,2025-07-15")
    with pytest.raises(VsfgError, match="overlaps the stored deployment 'Pond/A 2025-05-01'"):
        import_text(lake, "deployment,station,start,end\nd1,Pond,2025-06-01,2025-06-30")
    output = import_text(lake, "station,latitude,start,end\nPond,51.7,2025-05-01,2025-08-30")
    assert "'Pond/A 2025-07-01': replaced by 'Pond/A 2025-05-01'" in output
    [merged] = load_deployments(lake)
    assert (merged.end.date(), len(merged.outages), merged.sensitive) == (date(2025, 8, 30), 2, True)

    import_text(lake, "station,start,end\nPond,2025-05-01,2025-07-15\nPond,2025-07-16,2025-08-30")
    assert read_fields(lake, "deployment_id", "latitude", "outages", "sensitive") == [
        ("Pond/A 2025-05-01", 51.7, merged.outages[:1], True),
        ("Pond/A 2025-07-16", 51.7, merged.outages[1:], True),
    ]
    import_text(lake, "deployment,station,start,end\nd1,Pond,2025-05-01,2025-08-30")
    assert read_fields(lake, "deployment_id", "latitude", "sensitive") == [("d1", 51.7, True)]
    import_text(lake, "deployment,station,start,end\nd2,Pond,2025-09-01,2025-09-30")
    import_text(lake, "deployment,station,start,end\nd2,Pond,2025-05-01,2025-09-30")
    assert read_fields(lake, "deployment_id", "latitude", "sensitive") == [("d2", 51.7, True)]


def test_only_explicit_no_clears_sensitivity_after_rename_or_removal(lake, tmp_path):
    draw_card_photos(tmp_path / "card", {"a.jpg": get_time_at()})
    lake.batches.add(tmp_path / "card", station="Pond")
    query = "SELECT station, sensitive FROM deployments ORDER BY ALL"
    import_text(lake, "deployment,station,sensitive\nd1,Pond,yes")
    import_text(lake, "deployment,station\nd1,Lake")
    assert build_and_query(lake, "visits", query) == [("Lake", True), ("Pond", True)]
    invoke_cli(lake, "deployments", "remove", "d1")
    import_text(lake, "station,latitude,sensitive\nLake,51,\nPond,52,no")
    assert build_and_query(lake, "visits", query) == [("Lake", True), ("Pond", False)]


def test_planned_end_truncates_effort_at_last_photo(lake, tmp_path):
    import_text(lake, "station,start,end\nPond,2025-06-02 06:00,2150-01-01\nUnread,2025-06-02,2150-01-01")
    import_text(lake, "station,latitude\nPond,51")
    draw_card_photos(tmp_path / "card", {"a.jpg": get_time_at(days=1), "b.jpg": get_time_at(days=8)})
    lake.batches.add(tmp_path / "card", station="Pond")
    query = 'SELECT "end", year(planned_end), camera_days FROM deployments ORDER BY station'
    assert build_and_query(lake, "visits", query) == [(get_time_at(days=8), 2150, 8), (datetime(2025, 6, 2), 2150, 0)]
    assert "ends at the last card that was read" in get_manifest(lake, "visits").notes[0]
    assert "end cut at the last card read (planned: 2150-01-01)" in invoke_cli(lake, "deployments", "list")

    import_text(lake, "station,end\nPond,2025-06-22 06:00")
    assert build_and_query(lake, "visits", query)[0] == (get_time_at(days=20), None, 20)


@pytest.mark.parametrize(("last_year", "expected_end"), [(2150, datetime(2150, 1, 1, 6)), (2160, get_time_at(days=8))])
def test_only_a_photo_soon_after_the_planned_end_confirms_it(lake, tmp_path, last_year, expected_end):
    import_text(lake, "station,start,end\nPond,2025-06-02 06:00,2150-01-01 06:00")
    draw_card_photos(tmp_path / "card", {"a.jpg": get_time_at(days=8), "b.jpg": datetime(last_year, 1, 5)})
    lake.batches.add(tmp_path / "card", station="Pond")
    query = 'SELECT "end" FROM deployments WHERE year(start) = 2025'
    assert build_and_query(lake, "visits", query) == [(expected_end,)]
