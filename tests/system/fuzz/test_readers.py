"""Seeded mutations of each format, and regression cases from the coverage-guided fuzzer in campaign.py."""

import json
import random

import pytest

from tests.system.fuzz.mutations import mutate_content
from tests.system.fuzz.readers import FUZZ_TARGETS, check_lake, check_reader, create_fuzz_lake

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")
MUTATION_COUNT = 60
REGRESSION_CASES = [
    ("coco", b'"female"', b'NaN, "weight": 1e999, "note": "caf\\udce9"'),
    ("coco", b'"frame_ms": 100', b'"frame_ms": 9223372036854775808'),
    ("coco", b'"count": 3', b'"count": 9223372036854775808'),
    ("megadetector", b'"frame_rate": 10', b'"frame_rate": 1e-320'),
    ("megadetector", b'"frame_number": 1', b'"frame_number": 1' + b"0" * 400),
    ("sheet", b",100,", b",1e308,"),
    ("timelapse", b"2025-05-12", b"0001-01-01"),
    ("camtrap-dp", b'"notes"', b"7"),
    ("camtrap-dp", b'"utf-8"', b'"u\\u0000"'),
    ("camtrap-dp", b"2025-06-01T00:00:00+02:00", b"9999-12-31T23:59:59-12:00"),
    ("camtrap-dp", b"2025-05-01T00:00:00+02:00", b"2025-05-01T00:00:00+23:00"),
    ("camtrap-dp", b'"scientificName": "Avis caerulea"', b'"scientificName": []'),
    ("camtrap-dp", b'"title": "Marsh"', b'"samplingDesign": {}'),
    ("deployments", b"2025-05-01T08:00:00+10:00,", b"0001-01-01T00:00:00+14:00,2025-06-01"),
    ("pattern", b"x", b"\xff"),
    ("config", b"[bill, eye]", b"&a [*a]"),
    ("config", b"[bill, eye]", b"[" * 600),
    ("config", b"Europe/Amsterdam", b"2025-02-30"),
    ("config", b"null", b"~nobody/" + b"x" * 300),
]


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return create_fuzz_lake(tmp_path_factory.mktemp("fuzz"))


@pytest.mark.parametrize("name", FUZZ_TARGETS)
def test_mutated_file_is_accepted_or_named_in_the_error(lake, name):
    read, files = FUZZ_TARGETS[name](lake)
    assert check_reader(lake, read, files)
    for iteration in range(MUTATION_COUNT):
        rng = random.Random(f"{name} {iteration}")
        filename = rng.choice(list(files))
        check_reader(lake, read, files | {filename: mutate_content(files[filename], rng)})


@pytest.mark.slow
def test_regression_cases_break_neither_reader_nor_lake(tmp_path):
    lake = create_fuzz_lake(tmp_path)
    for name, old, new in REGRESSION_CASES:
        read, files = FUZZ_TARGETS[name](lake)
        assert any(old in content for content in files.values())
        check_reader(lake, read, {file: content.replace(old, new) for file, content in files.items()})
    check_lake(lake)
    (decision,) = lake.store.fetch_all("SELECT value FROM decisions WHERE source = 'coco' AND value LIKE '%note%'")
    assert json.loads(decision["value"])["extra"] == {"note": "caf?"}
