"""Parsing of labels from XMP keywords."""

import pytest

from testkit.workspace import create_test_lake
from vsfg_pipeline.stages.labels.keywords import parse_keyword_labels
from vsfg_pipeline.taxonomy.names import NameResolver, RawTaxonName


@pytest.fixture(scope="module")
def name_resolver(tmp_path_factory):
    return NameResolver(create_test_lake(tmp_path_factory.mktemp("workspace")), {RawTaxonName("Robin"): 1})


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        (["Species|Corvidae|Jay", "Species|Corvidae", "Jay", "Corvidae", "sunset"], [{"species": "Jay"}]),
        (["robin", "holiday", "Places|Marsh"], [{"species": "robin"}]),
        (["People|Robin", "Robin"], []),
        (["Birds|Robin", "Sex|F", "Count|2"], [{"species": "Robin", "sex": "female", "count": 2}]),
        (["Species|Jay|male"], [{"species": "Jay", "sex": "male"}]),
        (["Species|Jay", "Species|Robin", "Sex|F"], [{"species": "Jay"}, {"species": "Robin"}]),
    ],
)
def test_only_species_keywords_become_labels(name_resolver, keywords, expected):
    assert parse_keyword_labels(keywords, ["Species"], name_resolver) == expected
