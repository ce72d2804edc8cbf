"""Creation, validation and update of pipeline.yaml."""

import pytest

from vsfg_pipeline.config.file import PROFILES_DIRECTORY, create_config, read_settings, update_config
from vsfg_pipeline.config.settings import Settings
from vsfg_pipeline.utils.errors import VsfgError


@pytest.fixture
def config_path(tmp_path):
    path = tmp_path / "assets_config" / "pipeline.yaml"
    create_config(path, "birds", [])
    return path


def test_created_file_has_the_defaults_with_comments(config_path):
    assert read_settings(config_path) == Settings()
    assert "  # Lists searched for each query" in config_path.read_text()


@pytest.mark.parametrize("profile", sorted(path.stem for path in PROFILES_DIRECTORY.glob("*.yaml")))
def test_every_profile_is_valid(tmp_path, profile):
    create_config(tmp_path / "a.yaml", profile, [])
    assert (read_settings(tmp_path / "a.yaml") == Settings()) == (profile == "birds")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("index:\n  probs: 3", "'index.probs' is not a setting. Did you mean 'probes'?"),
        ("detecter:\n  weights: none", "'detecter' is not a setting. Did you mean 'detector'?"),
        ("probes: 3", "Did you mean 'index.probes'?"),
        ("index:\n  kind: flatt", "index.kind cannot be 'flatt'. Did you mean 'flat'?"),
        ("index:\n  probes: 0", "index.probes cannot be '0'. Input should be greater than or equal to 1."),
        ("index:\n  kind: FLAT", "Did you mean 'flat'?"),
        ("index:\n  lists:", "index.lists has no value."),
        ("index: flat", "'index' is a section"),
        ("index:\n\tkind: flat", "line 2"),
        ("index:\n  kind: flat\nindex:\n  kind: ivf", "duplicate key"),
        ("- index", "should hold sections"),
    ],
)
def test_validation_error_names_the_file_and_the_correction(config_path, text, message):
    config_path.write_text(text)
    with pytest.raises(VsfgError) as error_info:
        read_settings(config_path)
    assert str(config_path) in str(error_info.value)
    assert message in str(error_info.value)


def test_byte_order_mark_and_crlf_are_accepted(config_path):
    config_path.write_bytes(b"\xef\xbb\xbf" + config_path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_settings(config_path) == Settings()


def test_update_preserves_comments_and_invalid_update_changes_nothing(config_path):
    config_path.write_text("# Ours\nindex:\n  kind: auto  # for now\nsearch:\n")
    update_config(config_path, ["index.kind=flat", "search.candidates=3", "schedule.nightly_at=23:30"])
    settings, text = read_settings(config_path), config_path.read_text()
    assert (settings.index.kind, settings.search.candidates, settings.schedule.nightly_at.hour) == ("flat", 3, 23)
    assert "# Ours" in text
    assert "# for now" in text
    with pytest.raises(VsfgError, match="Did you mean 'kind'"):
        update_config(config_path, ["search.candidates=4", "index.knd=ivf"])
    assert config_path.read_text() == text


def test_relative_weights_path_is_resolved_where_it_was_specified(config_path, tmp_path, monkeypatch):
    weights_path = tmp_path / "it's here" / "007 #1.pt"
    weights_path.parent.mkdir()
    weights_path.touch()
    monkeypatch.chdir(weights_path.parent)
    update_config(config_path, ["detector.weights=007 #1.pt"])
    monkeypatch.chdir(config_path.parent)
    assert read_settings(config_path).detector.weights == str(weights_path)
    config_path.write_text("""detector: {weights: "it's here/007 #1.pt"}""")
    assert read_settings(config_path).detector.weights == str(weights_path)


@pytest.mark.parametrize(
    ("profile", "expected"), [("birds-published", True), ("clothing", False), ("clothing-published", False)]
)
def test_file_without_names_are_taxa_gets_the_value_of_its_profile(config_path, profile, expected):
    create_config(config_path, profile, ["words.species=Art"])
    assert read_settings(config_path).labels.names_are_taxa is expected
    lines = config_path.read_text().splitlines()
    config_path.write_text("\n".join(line for line in lines if "names_are_taxa" not in line))
    assert read_settings(config_path).labels.names_are_taxa is expected
    update_config(config_path, [f"labels.names_are_taxa={not expected}"])
    assert read_settings(config_path).labels.names_are_taxa is not expected
