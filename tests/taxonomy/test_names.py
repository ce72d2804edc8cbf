"""Resolution of label names to taxa."""

from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from testkit.workspace import create_test_lake
from vsfg_pipeline.cli.labels import labels
from vsfg_pipeline.taxonomy.names import NameResolver, RawTaxonName, Taxon
from vsfg_pipeline.taxonomy.spelling import find_misspellings, normalize_name
from vsfg_pipeline.utils.errors import VsfgError

CHECKLIST = (
    "Common name;Scientific name;Subspecies;Family;Synonyms;Code",
    'Fish Crow;Corvus ossifragus;;Corvidae (Crows, Jays);"Corneille de rivage; Fischkrähe";FICR',
    "White Wagtail;Motacilla alba;;Motacillidae;;",
    "White Wagtail;Motacilla alba yarrellii;yarrellii;Motacillidae;Pied Wagtail;",
)


@pytest.fixture(scope="module")
def empty_lake(tmp_path_factory):
    """A lake shared by the tests that do not modify it."""
    return create_test_lake(tmp_path_factory.mktemp("workspace"))


@pytest.fixture
def lake(tmp_path, monkeypatch):
    monkeypatch.setenv("VSFG_WORKSPACE", str(tmp_path / "workspace"))
    monkeypatch.chdir(tmp_path)
    return create_test_lake(tmp_path / "workspace")


def write_sheet(filename, *lines):
    Path(filename).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return filename


def run_labels_command(*arguments):
    return CliRunner().invoke(labels, arguments, catch_exceptions=False).stdout


def resolve_names(lake, name_counts):
    """Return (kind, taxon) for each name in `name_counts`, a dictionary of use counts or a list of names."""
    name_counts = name_counts if isinstance(name_counts, dict) else dict.fromkeys(name_counts, 1)
    names = NameResolver(lake, {RawTaxonName(name): count for name, count in name_counts.items()})
    return [names.resolve(RawTaxonName(name))[:2] for name in name_counts]


def test_spelling_variants_resolve_to_one_name_in_any_order(empty_lake):
    for size in (1, 2, 3):
        for spellings in permutations(["Fish Crow", "fish_crow ", "030.Fish_Crow", "FISH-CROW", "Fish\xa0crow"], size):
            assert len(set(resolve_names(empty_lake, spellings))) == 1
            if {"Fish Crow", "030.Fish_Crow"} & set(spellings) or spellings == ("fish_crow ",):
                assert resolve_names(empty_lake, spellings)[0] == ("species", "Fish Crow")
    assert set(resolve_names(empty_lake, ["009.Brewer_Blackbird", "Brewer's Blackbird"])) == {
        ("species", "Brewer's Blackbird")
    }
    assert normalize_name("Grey Heron") == normalize_name("GrayHeron")
    assert normalize_name("Mésange") == normalize_name("Me\u0301sange") == normalize_name("Mesange")


@pytest.mark.parametrize("typo", ["Fish Crw", "Fish Corw", "Fish Croww", "Fsh Crow", "Fish Crov", "fish_crows"])
def test_typo_resolves_to_the_likely_name_regardless_of_frequency(empty_lake, typo):
    assert resolve_names(empty_lake, {typo: 9, "Fish Crow": 2}) == [
        ("near miss", "Fish Crow"),
        ("species", "Fish Crow"),
    ]


def test_frequency_decides_between_unknown_words(empty_lake):
    assert find_misspellings({"Amber Pipwick": 20, "Amber Pipwic": 1, "Amber Pipwock": 2}, []).keys() == {
        "Amber Pipwic",
        "Amber Pipwock",
    }
    assert find_misspellings({"Linen shirt": 20, "Linen skirt": 12}, []) == {}


@pytest.mark.parametrize(
    "pair",
    [
        "Least Tern|Lesser Tern",
        "Eastern Towhee|Western Towhee",
        "species_a|species_b",
        "speciesA|speciesB",
        "species_1|species_11",
        "class10|class1",
        "t-shirt|shirt",
        "shirt|skirt",
        "shirts|shorts",
        "cow|crow",
        "marten|martin",
        "Black Crake|Black Crane",
        "Yellow-billed Cuckoo|Yellow-bellied Cuckoo",
        "2 piece suit|3 piece suit",
        "北方大山雀鸟|北方小山雀鸟",
    ],
)
def test_similar_distinct_names_are_not_merged(empty_lake, pair):
    first, second = pair.split("|")
    for name_counts in ({first: 50, second: 1}, {first: 1, second: 50}):
        taxa = resolve_names(empty_lake, name_counts)
        assert {kind for kind, _ in taxa} == {"species"} and len(set(taxa)) == 2


def test_cub_class_names_are_not_merged(empty_lake, shared_data):
    names = (shared_data / "cub-30" / "classes.txt").read_text().split()[1::2]
    taxa = resolve_names(empty_lake, names)
    assert {kind for kind, _ in taxa} == {"species"} and len(set(taxa)) == 30


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("blank", ["blank", "EMPTY", "false_trigger"]),
        ("unknown", ["unknown", "Unidentified", "?"]),
        ("other", ["vehicle", "Car", "truck"]),
        (
            "other",
            ["gull sp.", "Larus_spp", "Corvidae", "bird", "Fish/American Crow", "Fish Crow?", "human", "duck species"],
        ),
        (
            "no name",
            ["100RECNX", "101_BTCF", "DCIM", "2024-05-03", "20240503", "3 May 2024", "007", "NA", "#REF!", "cam 3"],
        ),
    ],
)
def test_non_species_names_get_their_kind(empty_lake, kind, names):
    assert [resolved_kind for resolved_kind, _ in resolve_names(empty_lake, names)] == [kind] * len(names)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.dictionaries(st.text("abAB é_1'-", max_size=9), st.integers(1, 20), max_size=8))
def test_misspellings_are_order_independent_and_leave_one_valid_name(name_counts):
    name_counts = {f"Fish {name}": count for name, count in name_counts.items()}
    corrections = find_misspellings(name_counts, [])
    assert corrections == find_misspellings(dict(reversed(name_counts.items())), [])
    assert not name_counts or name_counts.keys() - corrections.keys()


def test_checklist_resolves_synonyms_subspecies_and_higher_taxa(lake):
    run_labels_command("checklist", write_sheet("list.csv", *CHECKLIST))
    typos = [RawTaxonName("Fish Crw"), RawTaxonName("Corvus osifragus")]
    resolve = NameResolver(lake, dict.fromkeys(typos, 99)).resolve
    crow = Taxon("species", "Fish Crow", None, "Corvus", "Corvidae", "Corvus ossifragus")
    assert {resolve(RawTaxonName(name)) for name in ("fish crow", "FICR", "Fischkrähe", "corvus_ossifragus")} == {crow}
    for name in ("Pied Wagtail", "Motacilla alba yarrellii", "White Wagtail (yarrellii)"):
        assert resolve(RawTaxonName(name))[:3] == ("species", "White Wagtail", "yarrellii")
    assert resolve(RawTaxonName("Corvus"))[:5] == ("other", "Corvus", None, "Corvus", "Corvidae")
    assert [resolve(typo).kind for typo in typos] == ["near miss"] * 2
    assert resolve(RawTaxonName("marten"))[:2] == ("species", "marten")


def test_checklist_import_is_idempotent_and_replaces_the_previous_one(lake):
    run_labels_command("checklist", write_sheet("list.csv", *CHECKLIST))
    assert "0 added or changed, 3 unchanged, 0 removed" in run_labels_command("checklist", "list.csv")
    assert "2 removed" in run_labels_command("checklist", write_sheet("short.csv", *CHECKLIST[:2]))
    with pytest.raises(VsfgError, match="--column species="):
        run_labels_command("checklist", write_sheet("other.csv", "Art,Anzahl", "Krähe,2"))
    assert NameResolver(lake, {}).is_known("FICR") and not NameResolver(lake, {}).is_known("Pied Wagtail")


def test_checklist_accepts_a_genus_column_and_non_taxon_rows(lake):
    rows = ("Genus,Species,English name", "Corvus,ossifragus,Fish Crow", ",,Empty", ",,Human", "Larus,,gull sp.")
    assert "2 of 4 rows" in run_labels_command("checklist", write_sheet("list.csv", *rows))
    assert resolve_names(lake, ["Corvus ossifragus", "Empty", "Human", "gull sp."]) == [
        ("species", "Fish Crow"),
        ("blank", None),
        ("other", "person"),
        ("other", "gull sp."),
    ]


def test_common_and_scientific_name_pair_implies_a_synonym(empty_lake):
    name_counts = [
        RawTaxonName("Mallard", "Anas platyrhynchos"),
        RawTaxonName("", "Anas platyrhynchos"),
        RawTaxonName("", "Ardea"),
    ]
    names = NameResolver(empty_lake, dict.fromkeys(name_counts, 1))
    assert [names.resolve(raw_name)[:2] for raw_name in name_counts] == [("species", "Mallard")] * 2 + [
        ("other", "Ardea")
    ]


def test_name_rules_accept_a_spelling_or_define_a_synonym(lake):
    name_counts = {"Fish Crow": 9, "Fish Crw": 1, "Fish Crown": 1}
    run_labels_command("name", "Fish Crown")
    run_labels_command("name", "fish crw", "--means", "Fish Crow")
    assert resolve_names(lake, name_counts) == [
        ("species", "Fish Crow"),
        ("species", "Fish Crow"),
        ("species", "Fish Crown"),
    ]


PERSON_NAMES = """hiker|Hikers|researcher|Human-Camera Trapper|Human - Biker|human_non_staff|setup|Set-up
Setup_Pickup|pickup|hunter (Ben)
Park Ranger|hunter|dog walker|2 hikers|two men|camera check|hiker with dog|Mallard, person|Homo sapiens|child|Person?
unknown person|H. sapiens|Homo sp.|park employee|field staff|man (adult)"""
NON_PERSON_NAMES = """Hunter's Cisticola|Huntsman|Surfbird|Ruff|Bishop|Noisy Miner|Miner|Caterpillar Hunter|Road Runner
Rifleman|Fisher|Little Spiderhunter|Walker's Cicada|German Shepherd|guard dog|Man-of-war Bird|Human Botfly|Joggers|dog
Black and white Warbler|Chickadee|Robin (visitor)|Strix nebulosa Forster, 1772"""


def test_person_names_are_distinguished_from_similar_species_names(empty_lake):
    person_names, species_names = (text.replace("\n", "|").split("|") for text in (PERSON_NAMES, NON_PERSON_NAMES))
    names = NameResolver(empty_lake, {})
    assert [name for name in person_names if names.resolve(RawTaxonName(name))[:2] != ("other", "person")] == []
    assert [name for name in species_names if names.resolve(RawTaxonName(name)).kind != "species"] == []
    assert names.resolve(RawTaxonName("Anna", "Homo sapiens")).taxon == "person"
    assert names.resolve(RawTaxonName("pickup truck")).taxon == "vehicle"


def test_only_a_scientific_name_makes_a_person_word_a_checklist_species(lake):
    run_labels_command("checklist", write_sheet("list.csv", "species,latin name", "Hiker,", "Ranger,Kedestes macomo"))
    assert resolve_names(lake, ["Hiker", "Ranger"]) == [("other", "person"), ("species", "Ranger")]


@pytest.mark.parametrize(
    "name", ["Owl, Great Grey", "Great Grey Owl chick", "Great Grey Owl (juv.)", "adult_female_Great_Grey_Owl"]
)
def test_index_order_and_qualifiers_resolve_to_the_base_species(empty_lake, name):
    assert resolve_names(empty_lake, [name]) == [("species", "Great Grey Owl")]
    assert set(resolve_names(empty_lake, [name, "Great Grey Owl"])) == {("species", "Great Grey Owl")}


@pytest.mark.parametrize("name", ["Mallard, Coot", "Gadwall; Wigeon", "Mallard and Coot", "Mallard + Coot"])
def test_name_list_is_not_a_species(empty_lake, name):
    assert resolve_names(empty_lake, [name]) == [("other", name)]


@pytest.mark.parametrize("column_count", [4, 6], ids=["without report_as", "with report_as"])
def test_ebird_subspecies_groups_and_codes_resolve_to_their_species(lake, column_count):
    rows = [
        ("SPECIES_CODE", "PRIMARY_COM_NAME", "SCI_NAME", "BANDING_CODES", "CATEGORY", "REPORT_AS"),
        ("perfal", "Peregrine Falcon", "Falco peregrinus", "PEFA", "species", ""),
        ("perfal3", "Peregrine Falcon (Tundra)", "Falco peregrinus calidus/tundrius", "", "issf", "perfal"),
        ("perfal4", "Peregrine Falcon (North American)", "Falco peregrinus anatum", "", "issf", "perfal"),
    ]
    run_labels_command("checklist", write_sheet("ebird.csv", *(",".join(row[:column_count]) for row in rows)))
    names = NameResolver(lake, {})
    for name in ("Peregrine Falcon (North American)", "perfal4", "Falco peregrinus anatum"):
        assert names.resolve(RawTaxonName(name))[:3] == ("species", "Peregrine Falcon", "North American")
    for name in ("PEFA", "perfal", "perfal3", "Falcon, Peregrine"):
        assert names.resolve(RawTaxonName(name)).species == "Peregrine Falcon"


def test_names_are_taxa_selects_parsing_and_display_words_do_not(tmp_path):
    names = ["Shirt male", "Chair, Oak", "Girls", "Hiker Boot", "human"]
    shop = create_test_lake(tmp_path / "shop", "labels.names_are_taxa=false")
    assert resolve_names(shop, names) == [*(("species", name) for name in names[:4]), ("other", "person")]
    translated = create_test_lake(tmp_path / "station", "words.species=Art")
    assert resolve_names(translated, ["Mallard male", "Owl, Great Grey", "Mallard, Coot", "hiker"]) == [
        ("species", "Mallard"),
        ("species", "Great Grey Owl"),
        ("other", "Mallard, Coot"),
        ("other", "person"),
    ]
