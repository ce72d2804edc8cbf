"""The `serve` command."""

from typing import Annotated

import typer

from vsfg_pipeline.cli.context import open_lake


def start_server(
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="0.0.0.0 accepts other computers, which need the token.")
    ] = "127.0.0.1",
) -> None:
    """Serve the observers' pages and the search API.

    The server loads each run's new index and model, and never starts a run.

    Example: vsfg serve --port 8000
    """
    from vsfg_pipeline.web.server import run_server

    run_server(open_lake(), host, port)


def register_commands(app: typer.Typer) -> None:
    app.command("serve")(start_server)
