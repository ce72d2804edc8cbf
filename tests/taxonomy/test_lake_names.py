"""Parsing of labels from directory names."""

from vsfg_pipeline.taxonomy.lake_names import parse_directory_labels


def test_innermost_non_placeholder_directory_is_the_species():
    directories = [
        "",
        "100RECNX",
        "unsorted",
        "train/Fish_Crow",
        "Fish_Crow/DCIM/100RECNX",
        "Mallard/2024-05-03/adult male",
    ]
    assert parse_directory_labels("north meadow", directories) == {
        "train/Fish_Crow": {"species": "Fish_Crow"},
        "Fish_Crow/DCIM/100RECNX": {"species": "Fish_Crow"},
        "Mallard/2024-05-03/adult male": {"species": "Mallard", "sex": "male", "age": "adult"},
    }
    assert parse_directory_labels("Fish Crow", ["", "100RECNX"]) == {
        directory: {"species": "Fish Crow"} for directory in ("", "100RECNX")
    }
    assert parse_directory_labels("card 2", ["DCIM/100RECNX"]) == {}


def test_qualifiers_in_directory_names_become_attributes():
    assert parse_directory_labels("card", ["Coot chicks"]) == {
        "Coot chicks": {"species": "Coot chicks", "age": "chick"}
    }
