"""The `export` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from vsfg_pipeline.cli.context import JsonOption, open_lake, print_json


def run_export(
    format_: Annotated[
        str, typer.Argument(metavar="FORMAT", help="csv, observations, megadetector, coco or camtrap-dp.")
    ],
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A file; for camtrap-dp, a directory or a .zip.")],
    predictions: Annotated[
        bool, typer.Option("--predictions", help="Include predictions in camtrap-dp. Other formats always have them.")
    ] = False,
    private: Annotated[
        bool, typer.Option("--private", help="Include sensitive locations and people. Not for publication.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that is not an earlier export.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Export labels and predictions. Sensitive locations are hidden, and pictures with people are omitted.

    Example: vsfg export camtrap-dp season-2024
    """
    from vsfg_pipeline.formats import exporter

    result = exporter.export_lake(
        open_lake(), format_, destination, predictions=predictions, private=private, overwrite=overwrite
    )
    if as_json:
        print_json(result._asdict())
        return
    print(f"Wrote {result.path}: {', '.join(f'{count} {name}' for name, count in result.counts.items())}.")
    for note in result.notes:
        print(note, file=sys.stderr)


def register_commands(app: typer.Typer) -> None:
    app.command("export")(run_export)
