"""Helpers that extract the examples from the documentation and run them through the command line."""

import os
import re
import shlex
from pathlib import Path
from unittest import mock

import typer
from typer.testing import CliRunner

from testkit.workspace import FAST_SETTINGS
from vsfg_pipeline.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "benchmarks/README.md"])
SHORT_TRAINING_SETTINGS = ("training.stage1.epochs=1", "training.stage2.epochs=1", "training.augment.views=1")
# These commands block indefinitely or need files that the fixture lacks. They have their own tests.
PARSE_ONLY_PATTERN = re.compile(r" (serve|ui|demo|assist|relocate)\b|\.pt")


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_code_blocks(page):
    """Return (language, text) for each fenced code block in `page`."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_command(line):
    """Run one `vsfg` command line, with absolute paths made relative and small models in any new workspace."""
    arguments = [re.sub(r"^~?/", "", argument) for argument in shlex.split(line, comments=True)[1:]]
    if PARSE_ONLY_PATTERN.search(line.partition("#")[0]):
        validate_arguments(arguments)
        return
    if arguments[0] == "init":
        arguments += [f"--set={setting}" for setting in (*FAST_SETTINGS, *SHORT_TRAINING_SETTINGS)]
    with mock.patch.dict(os.environ):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"


def validate_arguments(arguments):
    """Raise if `arguments` contains an unknown command, an unknown option or an invalid value."""
    command = typer.main.get_command(app)
    arguments = arguments[2:] if arguments[0] == "-w" else arguments
    while arguments and arguments[0] in getattr(command, "commands", ()):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    assert not (arguments and hasattr(command, "commands")), f"no such command: {arguments[0]}"
    command.make_context(command.name, arguments)
