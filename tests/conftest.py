import gc
import os
import shutil
from pathlib import Path

import pytest

# Test processes run in parallel, and spinning idle threads would starve them.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")
os.environ.pop("VSFG_WORKSPACE", None)
gc.set_threshold(100_000)  # The same threshold as the CLI.

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
MARKED_FIXTURES = ("shared_data", "browser")
# Each of these directories runs in one process, so that its session fixtures are built once.
SHARED_FIXTURE_DIRECTORIES = ("training", "web", "review", "search", "maintenance")
LONGEST_GROUPS = ("training", "test_daemon.py", "test_targets.py", "web", "test_fresh_build.py", "review")
SHORTEST_DIRECTORIES = ("config", "formats", "labels", "lake", "taxonomy", "utils")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Also run the tests marked slow, browser or shared_data.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark tests by their fixtures, deselect marked ones by default, and schedule the longest groups first."""
    for item in items:
        for name in set(MARKED_FIXTURES).intersection(item.fixturenames):
            item.add_marker(name)
        item.add_marker(pytest.mark.xdist_group(get_group_name(item)))
    if not (config.option.all or config.option.markexpr):
        config.option.markexpr = "not (slow or browser or shared_data)"
    items.sort(
        key=lambda item: (
            not get_group_name(item).endswith(LONGEST_GROUPS),
            item.path.parent.name in SHORTEST_DIRECTORIES,
        )
    )


def get_group_name(item):
    directory_name = item.path.parent.name
    return directory_name if directory_name in SHARED_FIXTURE_DIRECTORIES else f"{directory_name}-{item.path.name}"


def skip_unless_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real photos and weights. It may be absent on a developer's machine, but not in CI."""
    if not SHARED_DATA_DIRECTORY.is_dir():
        skip_unless_ci(f"{SHARED_DATA_DIRECTORY} is absent")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        skip_unless_ci("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
