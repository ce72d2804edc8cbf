"""The `deployments` commands and `clock`."""

from pathlib import Path
from typing import Annotated

import typer

from vsfg_pipeline.cli.context import (
    RUN_HINT,
    ColumnsOption,
    DateOrderOption,
    DryRunOption,
    EncodingOption,
    JsonOption,
    open_lake,
    print_json,
)
from vsfg_pipeline.cli.workspace import AllFilesOption

deployments = typer.Typer(help="Manage deployments: each camera's location, dates and outages.")


@deployments.command("import")
def import_deployments(
    file: Annotated[Path, typer.Argument(help="A CSV or Excel file with a row for each deployment.")],
    dry_run: DryRunOption = False,
    columns: ColumnsOption = None,
    encoding: EncodingOption = None,
    date_order: DateOrderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Import a table with station, and any of camera, latitude, longitude, time_zone, start, end, outages, sensitive.

    An absent column or an empty cell keeps the stored value, and the word `clear` erases it.

    Example: vsfg deployments import cameras.xlsx --dry-run
    """
    from dataclasses import asdict

    from vsfg_pipeline.formats.camtrap.stored_packages import load_stored_deployments
    from vsfg_pipeline.stages.curation.deployment_sheet import read_deployments
    from vsfg_pipeline.stages.curation.deployment_updates import apply_plan, plan_updates

    lake = open_lake()
    updates, unused_columns = read_deployments(file, columns or (), encoding, date_order)
    with lake.store.transaction():
        plan = plan_updates(lake, updates, load_stored_deployments(lake))
        if not dry_run:
            apply_plan(lake, plan)
    changes, imported = plan.list_changes(), plan.deployments.values()
    changed_count = sum(deployment != plan.previous.get(deployment.deployment_id) for deployment in imported)
    if as_json:
        summary = {
            "changed": changed_count,
            "removed": list(plan.removed),
            "changes": changes,
            "unused_columns": unused_columns,
        }
        print_json({"deployments": [asdict(deployment) for deployment in imported]} | summary)
        return
    print(
        f"{len(imported)} deployment(s): {changed_count} new or changed, {len(imported) - changed_count} as they were."
    )
    for change in changes:
        print(f"  {change}")
    if unused_columns:
        print(f"Columns not used: {', '.join(unused_columns)}. If one should be, name it with --column OURS=THEIRS.")
    if dry_run or changes:
        print("This was a dry run, and nothing was stored." if dry_run else RUN_HINT)


@deployments.command("list")
def list_deployments(as_json: JsonOption = False) -> None:
    """List the deployments as of the last run, given and inferred, with their camera-days.

    Example: vsfg deployments list
    """
    from vsfg_pipeline.reader.snapshots import open_snapshot
    from vsfg_pipeline.stages.curation.tables import DEPLOYMENT_RECORD

    lake = open_lake()
    rows = open_snapshot(lake).query("FROM deployments").to_pylist()
    if as_json:
        print_json(rows)
        return
    width = max((len(row["deployment_id"]) for row in rows), default=0)
    for row in rows:
        dates = " to ".join(f"{row[column]:%Y-%m-%d %H:%M}" if row[column] else "?" for column in ("start", "end"))
        facts = [
            row["camera_days"] is not None and f"{row['camera_days']:.1f} camera-days",
            row["outages"] and f"{len(row['outages'])} outage(s)",
            f"end cut at the last card read (planned: {planned_end:%Y-%m-%d})"
            if (planned_end := row.get("planned_end"))
            else row["dates_inferred"] and "dates inferred from photos",
            row["time_zone"],
            row["sensitive"] and "sensitive",
        ]
        details = ", ".join(str(fact) for fact in facts if fact)
        print(f"{row['deployment_id']:{width}}  {row['station']}  {dates}  {details}")
    if pending_count := len(lake.store.get_records(DEPLOYMENT_RECORD).keys() - {row["deployment_id"] for row in rows}):
        print(f"{pending_count} imported since the last run. {RUN_HINT}")
    elif not rows:
        print("There are no deployments. Name stations with `vsfg add --station`, or use `vsfg deployments import`.")


@deployments.command("remove")
def remove_deployment(
    deployment_id: Annotated[str, typer.Argument(help="As `vsfg deployments list` shows it.")],
) -> None:
    """Remove an imported deployment. Its photos stay, and a sensitive station stays sensitive.

    Example: vsfg deployments remove "pond 2025-05-01"
    """
    from vsfg_pipeline.stages.curation.deployments import remove_deployments

    remove_deployments(open_lake(), [deployment_id])
    print(f"Removed. {RUN_HINT}")


def correct_clock(
    batch: Annotated[str, typer.Argument(help="The batch whose camera had the wrong time.")],
    offset: Annotated[str | None, typer.Option(help="Add this to the camera's times: +1h, -30m, 365d12h.")] = None,
    true_time: Annotated[str | None, typer.Option(help="The true capture time of the first file.")] = None,
    first_file: Annotated[str | None, typer.Option("--from", help="The first file to correct.")] = None,
    last_file: Annotated[str | None, typer.Option("--to", help="The last file to correct.")] = None,
    zone: Annotated[str | None, typer.Option(help="The clock's time zone, or a fixed offset such as +01:00.")] = None,
    directory: Annotated[str, typer.Option("--folder", help="Only this directory within the batch.")] = "",
    all_files: AllFilesOption = False,
) -> None:
    """Correct a camera's clock. No file is decoded or changed, and a later correction replaces an earlier one.

    Example: vsfg clock card-7 --from IMG_0412.JPG --true-time "2025-05-14 06:10"
    """
    from vsfg_pipeline.reader.snapshots import open_snapshot
    from vsfg_pipeline.stages.curation import clocks
    from vsfg_pipeline.utils.errors import VsfgError

    if offset and true_time:
        raise VsfgError("Give --offset or --true-time, not both.")
    if not (offset or true_time) and (first_file or last_file or not zone):
        raise VsfgError("Give --offset or --true-time for some files, or --zone for a batch or a --folder of it.")
    lake = open_lake()
    lake.batches.get(batch)
    files = clocks.read_timed_files(lake, open_snapshot(lake), batch, directory)
    selected, shift = [], None
    if offset or true_time:
        selected = clocks.select_timed_files(lake, files, batch, directory, first_file, last_file, all_files)
        shift = clocks.compute_offset(true_time, selected[0]) if true_time else clocks.parse_offset(offset or "")
    has_changes, skipped_count = False, 0
    if zone:
        change = clocks.set_zone(lake, batch, directory, zone, all_files)
        has_changes, skipped_count = change.batch_changed or bool(change.changed_files), change.skipped_count
        print(f"The clock of {batch}/{directory} {'keeps' if has_changes else 'already keeps'} {zone}.")
        imported_ids = {file.picture_id for file in files if file.base_time != file.camera_time}
        if imported_count := sum(file.picture_id in imported_ids for file in change.changed_files):
            print(f"{imported_count} file(s) keep their imported time, which is already the station's local time.")
    if shift is not None:
        if changed := clocks.set_offset(lake, selected, shift):
            has_changes, example = True, changed[0]
            print(f"Corrected {len(changed)} file(s), from {example.file} to {changed[-1].file}.")
            source = "says" if example.base_time == example.camera_time else "has the imported time"
            print(f"{example.file} {source} {example.base_time} and was taken {example.base_time + shift}.")
        if len(changed) < len(selected):
            print(f"{len(selected) - len(changed)} file(s) already have this offset.")
        if not (first_file or last_file):
            skipped_count = max(skipped_count, len(files) - len(selected))
    if skipped_count:
        print(f"{skipped_count} file(s) of earlier cards are unchanged. --all-files includes them.")
    print(RUN_HINT if has_changes else "Nothing changed.")


def register_commands(app: typer.Typer) -> None:
    app.add_typer(deployments, name="deployments")
    app.command("clock")(correct_clock)
