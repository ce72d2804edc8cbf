"""Parsing of the values in a label's fields."""

import pytest

from vsfg_pipeline.stages.labels.values import parse_box, parse_label_value
from vsfg_pipeline.utils.errors import VsfgError


def test_field_values_are_normalized():
    fields = {"species": "NA", "sex": "F", "age": "Juv.", "season": "Fall", "individual": "007", "count": "1.200"}
    assert parse_label_value(fields) == {
        "sex": "female",
        "age": "juvenile",
        "season": "autumn",
        "individual": "007",
        "count": 1200,
    }
    assert parse_label_value({"sex": "unknown", "count": "0", "occlusion": "yes"}) == {"occlusion": "partial"}
    assert parse_box(["0,25", "1e-1", ".5", "0.4"]) == (0.25, 0.1, 0.5, 0.4)
    for invalid_fields in ({"sex": "femal"}, {"count": "2.5"}, {"count": "-1"}, {"count": "some"}, {"count": "0.500"}):
        with pytest.raises(VsfgError):
            parse_label_value(invalid_fields)
    with pytest.raises(VsfgError, match="fractions of the picture"):
        parse_box(["60", "27", "325", "304"])


def test_qualifiers_become_attributes():
    assert parse_label_value({"species": "Mallard (adult male)", "sex": "F"}) == {
        "species": "Mallard (adult male)",
        "age": "adult",
        "sex": "female",
    }


@pytest.mark.parametrize("count", ["2.000", "2,000"])
def test_a_count_with_three_zero_decimals_is_ambiguous(count):
    with pytest.raises(VsfgError, match=r"decimals or thousands\. Write 2 or 2000"):
        parse_label_value({"count": count})
