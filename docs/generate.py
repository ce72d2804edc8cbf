"""Generate the reference pages and the checkout's default settings. CI fails if they are out of date."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from vsfg_pipeline.cli.app import app
from vsfg_pipeline.config.file import create_config
from vsfg_pipeline.lake.layout import WorkspaceLayout
from vsfg_pipeline.planner.graph import BUILD_SPECS, list_lineage_parents

DOCS = Path(__file__).parent
NOTICE = "<!-- Written by docs/generate.py. Change the code, then run it. -->\n"


def iter_command_sections(command: Any, name: str, parent: Any = None) -> Iterator[str]:
    context = command.context_class(command, parent, name, terminal_width=110)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for child_name, child in getattr(command, "commands", {}).items():
        yield from iter_command_sections(child, child_name, context)


def iter_asset_sections() -> Iterator[str]:
    for spec in BUILD_SPECS.values():
        inputs = ", ".join(f"`{name}`" for name in list_lineage_parents(spec)) or "the batch's directory"
        yield f"## {spec.name}\n\n{spec.description}\n"
        yield f"Built for {'each batch' if spec.is_partitioned else 'the whole lake'}, from {inputs}.\n"
        for table in spec.tables:
            rows = "".join(
                f"| `{name}` | `{column_type}` | {text.replace('|', '&#124;')} |\n"
                for name, column_type, text in table.columns
            )
            yield f"`{spec.name}.{table.name}`: {table.description}\n"
            yield f"| Column | Type | Meaning |\n|---|---|---|\n{rows}"


def write_page(page: str, *parts: str) -> None:
    (DOCS / page).write_text("\n".join([NOTICE, *parts]), encoding="utf-8")


if __name__ == "__main__":
    write_page("reference/commands.md", "# Commands\n", *iter_command_sections(typer.main.get_command(app), "vsfg"))
    write_page(
        "reference/tables.md",
        "# Assets and tables\n\nThe [views](lake.md#sql) that most queries use are made from these.\n",
        *iter_asset_sections(),
    )
    create_config(WorkspaceLayout(DOCS.parent).config, "birds", [])
