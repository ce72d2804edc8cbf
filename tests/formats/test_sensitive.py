"""Sensitivity fails closed: any mention of a sensitive taxon hides its station until it is explicitly withdrawn."""

from random import Random

import pytest

from testkit.workspace import build_asset, create_test_lake
from tests.formats.support import BLUE, ROSY, copy_lake, fetch_rows, import_file, write_json
from vsfg_pipeline.demo.station import draw_photo
from vsfg_pipeline.formats.camtrap.stored_packages import load_stored_deployments
from vsfg_pipeline.formats.checklist import import_checklist
from vsfg_pipeline.formats.redacted_snapshot import RedactedSnapshot
from vsfg_pipeline.formats.sensitive_locations import SensitiveLocationFinder
from vsfg_pipeline.formats.sensitive_names import build_sensitive_matcher
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.stages.curation.deployment_sheet import read_deployments
from vsfg_pipeline.stages.curation.deployment_updates import apply_plan, plan_updates
from vsfg_pipeline.stages.labels import annotations
from vsfg_pipeline.stages.labels.import_report import ImportOptions
from vsfg_pipeline.taxonomy.names import RawTaxonName

CHECKLIST = """category,species_code,primary_com_name,sci_name,order,family,report_as,four_letter_code
species,perfal,Peregrine Falcon,Falco peregrinus,Falconiformes,Falconidae (Falcons and Caracaras),,PEFA
issf,perfal3,Peregrine Falcon (North American),Falco peregrinus anatum,Falconiformes,Falconidae,perfal,
issf,barfal1,Barbary Falcon,Falco peregrinus pelegrinoides,Falconiformes,Falconidae,perfal,
species,merlin,Merlin,Falco columbarius,Falconiformes,Falconidae (Falcons and Caracaras),,MERL
species,crecar,Crested Caracara,Caracara plancus,Falconiformes,Falconidae (Falcons and Caracaras),,CRCA
species,fiscro,Fish Crow,Corvus ossifragus,Passeriformes,Corvidae,,FICR
"""


def write_checklist(lake, directory, text):
    (directory / "checklist.csv").write_text(text, encoding="utf-8")
    import_checklist(lake, directory / "checklist.csv", ImportOptions())


def import_sheet(lake, path, *lines):
    path.write_text("\n".join(lines), encoding="utf-8")
    return import_file(lake, path)


def import_package(lake, directory, station, scientific_name):
    """Import a Camtrap DP package, named after `directory`, with one observation and no media."""
    period = "2024-05-01T00:00:00+01:00,2024-06-01T00:00:00+01:00"
    tables = {
        "deployments": "deploymentID,locationName,latitude,longitude,deploymentStart,deploymentEnd\n"
        f"{station}-1,{station},{ord(station[-1]) - 20},5.12345,{period}",
        "media": "mediaID,deploymentID,timestamp,filePath,filePublic,fileMediatype",
        "observations": "observationID,deploymentID,eventID,eventStart,eventEnd,observationLevel,observationType,"
        f"scientificName\no1,{station}-1,e1,{period},event,animal,{scientific_name}",
    }
    directory.mkdir()
    for name, text in tables.items():
        (directory / f"{name}.csv").write_text(text, encoding="utf-8")
    resources = [{"name": name, "path": f"{name}.csv"} for name in tables]
    write_json(directory / "datapackage.json", {"name": directory.name, "resources": resources})
    assert not import_file(lake, directory).skipped


def list_public_stations(lake):
    """Return the stations with photos that an export does not hide. It builds no asset that needs a model."""
    build_asset(lake, "labels")
    snapshot = open_snapshot(lake)
    hidden_locations = SensitiveLocationFinder(lake, snapshot).find_hidden_locations([])
    query = "SELECT station FROM media WHERE NOT list_contains(?::TEXT[], get_location_key(station, batch))"
    return set(snapshot.query(query, [hidden_locations])[0].to_pylist())


def list_exported_stations(lake):
    build_asset(lake, "observations")
    return set(RedactedSnapshot(lake).query("SELECT station FROM public_files WHERE NOT hidden")[0].to_pylist())


def create_lake(directory, files, listed_name):
    for file in files:
        draw_photo(directory / "card" / file, [BLUE], file)
    lake = create_test_lake(directory / "workspace", f"export.sensitive_species=[{listed_name}]")
    lake.batches.add(directory / "card", pattern="{station}")
    return lake


@pytest.mark.parametrize(
    ("listed_name", "sensitive_texts", "other_texts"),
    [
        (
            "Great Grey Owl",
            "Owl, Great Grey|great gray owls|Great Grey Owl chick|Great Grey Owlet|Coot; Great Grey Owl|GGOW"
            "|Great Grey/Ural Owl|Ural x Great Grey Owl|Great Grey Owk|Graet Grey Owl|greatgreyowl_01.JPG"
            "|2greatgreyowls|owls/great-grey/1.jpg|maybe a great grey owl's nest?",
            "Great Horned Owl|Great Grey Shrike|owl sp.|Grey Heron",
        ),
        ("Snowy Owl", "SNOW|Snowy Owls", "snow on the lens|Snow Goose|Snowy Egret"),
        ("Black Crake", "Black Crakes", "Black Crane"),
        ("Ross's Goose", "Ross Geese|Ross' goose", "Snow Goose"),
        ("Lynx", "lynxes|Eurasian Lynx", "Lark"),
        ("Bartkauz", "Bartkauzküken", "Waldkauz"),
        ("乌林鸮", "一只乌林鸮幼鸟", "长耳鸮"),
        (
            "Peregrine Falcon",
            "pefa|PEFA_0001.JPG|perfal3|Barbary Falcon|Falco peregrinus calidus|F. peregrinus"
            "|Falco rusticolus x peregrinus",
            "Merlin|Falco columbarius|Fish Crow|Falconidae",
        ),
        ("Peregrin Falcon", "PEFA|Falco peregrinus", "Merlin"),
        ("Falco peregrinus anatum", "Peregrine Falcon|PEFA", "Merlin"),
        ("Falco sp.", "Merlin chick|MERL|Falco tinnunculus", "Crested Caracara"),
        ("Falconidae", "CRCA|Merlins|Falco sp.", "Fish Crow"),
        ("Falcons and Caracaras", "Merlin", "Fish Crow"),
        ("Falconiformes", "Caracara, Crested|Falconidae", "FICR"),
    ],
)
def test_names_match_in_every_form_after_checklist_replacement(tmp_path, listed_name, sensitive_texts, other_texts):
    lake = create_test_lake(tmp_path / "workspace", f'export.sensitive_species=["{listed_name}"]')
    write_checklist(lake, tmp_path, CHECKLIST)
    write_checklist(lake, tmp_path, "species\nMerlin\nPEFA")
    matcher = build_sensitive_matcher(lake, [])
    assert [text for text in sensitive_texts.split("|") if matcher.find_tags(text) != {listed_name}] == []
    assert [text for text in other_texts.split("|") if matcher.find_tags(text)] == []


def test_name_rules_and_name_pairs_link_names(tmp_path):
    lake = create_test_lake(tmp_path / "workspace", "export.sensitive_species=[Strix]")
    annotations.set_name_rule(lake, "grey ghost", "Great Grey Owl")
    matcher = build_sensitive_matcher(
        lake, [RawTaxonName("Great Grey Owl", "Strix nebulosa"), RawTaxonName("bird", "Strix sp")]
    )
    assert [bool(matcher.find_tags(text)) for text in ("Grey Ghosts", "Great Grey Owl", "bird")] == [True, True, False]


def test_paths_and_free_text_columns_hide_their_station(tmp_path):
    files = ["A/merlin_0001.jpg", "B/Merlins/1.jpg", "C/1.jpg", "D/1.jpg", "E/1.jpg", "F/1.jpg"]
    lake = create_lake(tmp_path, files, "Merlin")
    sheet = ["C/1.jpg,Coot,chased by a merlin,", "D/1.jpg,Coot,,2", "E/1.jpg,Coot,,0", 'F/1.jpg,"Coot, Merlin",,']
    import_sheet(lake, tmp_path / "labels.csv", "path,species,Notes,Merlin", *sheet)
    assert list_public_stations(lake) == {"E"}


def test_second_package_for_deployment_retracts_nothing(tmp_path):
    lake = create_lake(tmp_path, ["A/1.jpg", "B/1.jpg"], "Falco")
    import_package(lake, tmp_path / "raptors", "A", "Falco peregrinus")
    import_package(lake, tmp_path / "crows", "A", "Corvus corone")
    assert list_public_stations(lake) == {"B"}


def test_imported_top_class_hides_station_until_labeled(tmp_path):
    lake = create_lake(tmp_path, ["A/1.jpg", "B/1.jpg"], "Merlin")
    box = {"category": "1", "conf": 0.01, "bbox": [0.1, 0.1, 0.5, 0.5]}
    images = [
        {"file": f"{name}/1.jpg", "detections": [box | {"classifications": [["0", 1 - score], ["1", score]]}]}
        for name, score in (("A", 0.7), ("B", 0.3))
    ]
    results = {"images": images, "classification_categories": {"0": "Coot", "1": "Merlin"}}
    import_file(lake, write_json(tmp_path / "boxes.json", results))
    assert list_public_stations(lake) == {"B"}
    import_sheet(lake, tmp_path / "labels.csv", "path,species", "A/1.jpg,Coot")
    assert list_public_stations(lake) == {"A", "B"}


def test_only_definite_label_overrides_prediction(station, tmp_path):
    lake = copy_lake(station, tmp_path, f"export.sensitive_species=[{ROSY}]")
    assert list_exported_stations(lake) == {"North"}
    # Without these labels the species is no candidate, so only the recorded prediction hides Meadow.
    ((meadow_id,),) = fetch_rows(lake, "SELECT picture_id FROM media WHERE station = 'Meadow'")
    import_sheet(lake, tmp_path / "fix.csv", "path,species", f"r1.jpg,{BLUE}", f"r2.jpg,{BLUE}")
    annotations.label_targets(lake, [annotations.AnnotationTarget(meadow_id)], {"species": "unknown"})
    build_asset(lake, "identifications")
    assert (ROSY,) not in fetch_rows(lake, "SELECT species FROM labels")
    assert list_exported_stations(lake) == {"North"}
    annotations.label_targets(lake, [annotations.AnnotationTarget(meadow_id)], {"species": BLUE})
    assert list_exported_stations(lake) == {"North", "Meadow"}


@pytest.mark.slow
def test_random_imports_and_decisions_never_unhide_station(tmp_path):
    random = Random(0)
    stations = [f"Site{letter * 3}" for letter in "ABCDEFGHIJKL"]
    lake = create_lake(tmp_path, [f"{name}/1.jpg" for name in stations], "Peregrine Falcon")
    public_stations = list_public_stations(lake)
    assert public_stations == set(stations)
    picture_ids = dict(fetch_rows(lake, "SELECT station, picture_id FROM media"))
    names = ["PEFA", "perfal3", "Falcon, Peregrine", "Barbary Falcon", "Duck Hawk", "Merlin", "blank", "unknown"]
    rule_names = random.sample([*names, "Peregrine Falcon"], k=len(names))  # A second rule replaces the first.

    def import_labels(step):
        row = f'{random.choice(stations)}/1.jpg,"{random.choice(names)}"'
        import_sheet(lake, tmp_path / f"labels-{step}.csv", "path,species", row)

    def replace_checklist(step):
        header, *entries = CHECKLIST.splitlines()
        write_checklist(lake, tmp_path, "\n".join([header, *random.sample(entries, k=random.randint(1, 5))]))

    def add_name_rule(step):
        annotations.set_name_rule(lake, rule_names.pop(), random.choice([None, "Fish Crow", "human"]))

    def add_decision(step):
        target = annotations.AnnotationTarget(picture_ids[random.choice(stations)])
        annotations.label_targets(lake, [target], {"species": random.choice(names)}, f"observer {step}", overrule=True)

    def import_deployments(step):
        station = random.choice(sorted(set(stations) - public_stations) or stations)
        flagged_row = f"{random.choice(stations)},{random.choice(['yes', ''])}"
        path = tmp_path / f"deployments-{step}.csv"
        path.write_text(random.choice([f"station,sensitive\n{flagged_row}", f"station,time_zone\n{station},+01:00"]))
        apply_plan(lake, plan_updates(lake, read_deployments(path)[0], load_stored_deployments(lake)))

    def import_observation(step):
        scientific_name = random.choice(["Falco peregrinus", "Corvus ossifragus", "Falco columbarius"])
        import_package(lake, tmp_path / f"package-{step}", random.choice(stations), scientific_name)

    actions = [
        import_labels,
        replace_checklist,
        add_name_rule,
        add_decision,
        import_observation,
        *[import_deployments] * 2,
    ]
    for round_index in range(5):
        for index, action in enumerate(random.sample(actions, k=len(actions))):
            action(f"{round_index}-{index}")
        previous_stations, public_stations = public_stations, list_public_stations(lake)
        assert public_stations <= previous_stations, f"round {round_index}"
    assert set() < public_stations < set(stations)
