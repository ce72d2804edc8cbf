"""Assemble the Typer application. Help lists the commands in the order of registration."""

import os
from pathlib import Path
from typing import Annotated

import typer

from vsfg_pipeline.cli import demo, export, labels, maintenance, models, pipeline, query, search, serve, stations
from vsfg_pipeline.cli import workspace as workspace_module

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


@app.callback()
def select_workspace(
    workspace: Annotated[
        Path | None,
        typer.Option(
            "--workspace", "-w", metavar="DIR", help="The workspace. Default: VSFG_WORKSPACE, or this directory."
        ),
    ] = None,
) -> None:
    """From camera cards to searchable, identified birds. New here? Try `vsfg demo`."""
    if workspace:
        os.environ["VSFG_WORKSPACE"] = str(workspace.resolve())


for module in (demo, workspace_module, pipeline, serve, search, query, labels, stations, export, models, maintenance):
    module.register_commands(app)
