"""The `backup`, `restore` and `relocate` commands."""

from pathlib import Path
from typing import Annotated

import typer

from vsfg_pipeline.cli.context import open_lake, quote_argument
from vsfg_pipeline.utils.errors import VsfgError, format_truncated_list


def relocate_workspace(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The old directory or drive.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="Its new location.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Validate NEW, and change nothing.")] = False,
) -> None:
    """Update the paths of batches and weights, after you have moved or copied them.

    Example: vsfg relocate 'E:\\cards' /mnt/cards
    """
    from vsfg_pipeline.maintenance.relocate import relocate_paths

    relocation = relocate_paths(open_lake(), old, new, dry_run)
    verb = "would be" if dry_run else "are"
    if relocation.moved:
        names = format_truncated_list([batch.name for batch in relocation.moved])
        print(f"{len(relocation.moved)} batch(es) {verb} now under {new}: {names}.")
    else:
        print("No batch needed a new path.")
    for key, path in relocation.weights.items():
        print(f"The weights of {key} {verb} now {path}.")
    if absent := [batch.name for batch in relocation.absent]:
        print(f"{len(absent)} batch(es) are not under {new}, and keep their old path: {format_truncated_list(absent)}.")
    print("This was a dry run, and nothing was changed." if dry_run else "Tables and search have the new paths.")


def back_up_workspace(
    directory: Annotated[Path, typer.Argument(metavar="DEST", help="A new directory, or the last backup.")],
    new: Annotated[
        bool,
        typer.Option("--new", help="Start a backup where the last one is absent, as on a second drive."),
    ] = False,
) -> None:
    """Back up decisions, crops, models and settings. Runs and review may continue meanwhile.

    Only new data is copied. Original photos and the reduced copies of frames are not included.

    Example: vsfg backup /mnt/usb/station
    """
    from vsfg_pipeline.maintenance.backup import create_backup

    lake = open_lake()
    summary = create_backup(lake, directory, new)
    print(
        f"Backed up to {directory}: {summary.crop_count:,} crops, {summary.new_crop_count:,} of them new; "
        f"{summary.size_bytes / 1e6:,.1f} MB."
    )
    root = lake.layout.root
    if internal_batches := [batch.name for batch in lake.batches.list_all() if batch.directory.is_relative_to(root)]:
        print(
            "Originals are not backed up, including those of these batches in the workspace: "
            f"{format_truncated_list(internal_batches)}."
        )
    if summary.corrupt_crop_count:
        raise VsfgError(
            f"{summary.corrupt_crop_count} crops in {lake.layout.archive} are damaged and were omitted. "
            "See `vsfg verify`."
        )


def restore_workspace(
    backup: Annotated[Path, typer.Argument(metavar="BACKUP", help="The directory that `vsfg backup` wrote.")],
    directory: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="Default: the current workspace.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check the backup's checksums.")] = False,
    skip_damaged: Annotated[bool, typer.Option("--skip-damaged", help="Restore only the intact files.")] = False,
) -> None:
    """Create a workspace from a backup, or recover a workspace's lost data. Newer decisions are never overwritten.

    Example: vsfg restore /mnt/usb/station station
    """
    from vsfg_pipeline.lake.workspace import find_workspace_root
    from vsfg_pipeline.maintenance.restore import restore_backup

    root = directory or find_workspace_root()
    print(*restore_backup(backup, root, dry_run, skip_damaged), sep="\n")
    if not dry_run:
        print(f"Restored {root}. Next: vsfg -w {quote_argument(root)} run")


def register_commands(app: typer.Typer) -> None:
    app.command("backup")(back_up_workspace)
    app.command("restore")(restore_workspace)
    app.command("relocate")(relocate_workspace)
