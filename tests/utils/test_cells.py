"""Parsing of dates from spreadsheet cells."""

from datetime import UTC, datetime

import pytest

from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.sheets.cells import infer_date_order, parse_time


@pytest.mark.parametrize(
    "text",
    ["2024-01-31 18:30", "2024:01:31 18:30:00", "31.01.2024 18:30", "1/31/2024 6:30 pm", "31-Jan-2024 18:30:00"],
)
def test_common_date_formats_are_parsed(text):
    assert parse_time(text) == (datetime(2024, 1, 31, 18, 30), True)


def test_ambiguous_date_requires_an_inferred_or_explicit_order():
    with pytest.raises(VsfgError, match="--date-order"):
        parse_time("01/02/2024")
    assert parse_time("01/02/2024", infer_date_order(["01/02/2024", "13/02/2024"])) == (datetime(2024, 2, 1), False)
    assert parse_time("01/02/2024", "mdy").time == datetime(2024, 1, 2)
    assert infer_date_order(["13/02/2024", "02/13/2024"]) is None
    assert parse_time("2024-01-31T18:30:00+02:00").time == datetime(2024, 1, 31, 16, 30, tzinfo=UTC)
    for text in ("45322", "01/02/24", "2024-02-30", "soon"):
        with pytest.raises(VsfgError, match="2024-01-31"):
            parse_time(text)
