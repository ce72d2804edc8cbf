"""The example commands in the documentation and in each command's help run as written."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from testkit.workspace import query_rows
from tests.docs.support import PAGES, ROOT, get_page_id, read_code_blocks, run_command
from tests.web.support import serve_lake
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry

HELP_EXAMPLES = re.findall(r"Example: (vsfg .*)", (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8"))

pytestmark = pytest.mark.slow


def read_example_lines(page):
    return [line for _, text in read_code_blocks(page) for line in re.findall(r"^(?:vsfg|curl) .*", text, re.M)]


def run_curl(line):
    """Run a `curl` command line against a temporary server for the current workspace."""
    with serve_lake(Lake(Path())) as client:
        arguments = shlex.split(line.replace("http://127.0.0.1:8000", client.url), comments=True)
        subprocess.check_output([*arguments, "--silent", "--fail", "--noproxy", "*"])


@pytest.fixture
def lake(example_workspace, tmp_path, monkeypatch):
    """The lake of a copy of `example_workspace`, which is also the working directory."""
    monkeypatch.chdir(shutil.copytree(example_workspace, tmp_path / "workspace"))
    return Lake(Path())


@pytest.mark.usefixtures("lake")
@pytest.mark.parametrize("page", [page for page in PAGES if read_example_lines(page)], ids=get_page_id)
def test_page_examples_succeed_in_order(page):
    for language, text in read_code_blocks(page):
        if language == "csv":
            Path("cameras.csv").write_text(text, encoding="utf-8")
    for line in read_example_lines(page):
        if line.startswith("curl "):
            run_curl(line)
        else:
            run_command(line)


@pytest.mark.parametrize("line", HELP_EXAMPLES)
def test_help_example_succeeds(line, lake):
    crop_id = query_rows(lake, "SELECT min(crop_id) AS id FROM crops")[0]["id"]
    line = re.sub(r"\b[0-9a-f]{20}\b", crop_id, line)
    run_command(re.sub(r"student-\w+", registry.get_serving_model(lake).id, line))
