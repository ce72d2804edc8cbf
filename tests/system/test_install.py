"""A fresh machine gets a supported Python, the tested versions and a working model download."""

import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import distribution, metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

import start

PROJECT = tomllib.loads((start.ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
REQUIREMENTS = [
    Requirement(text)
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for text in group
]


def read_pinned_versions():
    lines = [line for line in start.CONSTRAINTS.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    pins = [re.fullmatch(r"([\w.-]+)==([\w.]+)", line) for line in lines]
    assert all(pins), "constraints.txt must hold only NAME==VERSION lines"
    return {canonicalize_name(pin[1]): pin[2] for pin in pins}


def test_constraints_satisfy_pyproject():
    pinned = read_pinned_versions()
    assert [str(item) for item in REQUIREMENTS if pinned[canonicalize_name(item.name)] not in item.specifier] == []


@pytest.mark.skipif(not os.environ.get("CI"), reason="Other platforms have other transitive dependencies")
def test_constraints_pin_exactly_the_installed_transitive_dependencies():
    pinned, pending, visited = read_pinned_versions(), list(REQUIREMENTS), set()
    while pending:
        requirement = pending.pop()
        if str(requirement) not in visited:
            visited.add(str(requirement))
            installed = distribution(requirement.name)
            assert installed.version == pinned.get(canonicalize_name(requirement.name)), requirement.name
            pending += [
                child
                for child in map(Requirement, installed.requires or ())
                if not child.marker or any(child.marker.evaluate({"extra": name}) for name in ("", *requirement.extras))
            ]
    assert pinned.keys() == {canonicalize_name(Requirement(text).name) for text in visited}


def test_known_bad_release_is_excluded_without_constraints():
    (httpcore2,) = (item for item in REQUIREMENTS if item.name == "httpcore2")
    assert list(httpcore2.specifier.filter(["2.18.5", "2.19.0"])) == ["2.18.5"]


@pytest.mark.parametrize("minor", range(9, 17))
def test_start_and_pyproject_accept_the_python_versions_that_dagster_supports(monkeypatch, minor):
    is_supported = minor >= 11 and f"3.{minor}" in SpecifierSet(metadata("dagster")["Requires-Python"])
    assert (f"3.{minor}" in SpecifierSet(PROJECT["requires-python"])) == is_supported
    monkeypatch.setattr(sys, "version_info", (3, minor, 1))
    if is_supported:
        start.check_python_version()
    else:
        with pytest.raises(SystemExit, match=rf"needs Python 3\.11 to 3\.14, and this is Python 3\.{minor}\."):
            start.check_python_version()


@pytest.mark.slow
def test_model_downloads_into_an_empty_cache(tmp_path):
    program = (
        "from vsfg_pipeline.models.hub import download_hub_file;"
        "print(download_hub_file('timm/deit_tiny_patch16_224.fb_in1k', 'model.safetensors'))"
    )
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    weights = Path(subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip())
    assert weights.is_relative_to(tmp_path)
    assert weights.stat().st_size > 20_000_000
