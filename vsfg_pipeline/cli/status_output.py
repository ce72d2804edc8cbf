"""Format the lake's status as text or JSON."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vsfg_pipeline.cli.context import print_table
from vsfg_pipeline.utils.errors import format_truncated_list

if TYPE_CHECKING:
    from vsfg_pipeline.planner.status import LakeStatus, StatusMessage

MAX_PRINTED_FILES = 20
MAX_PRINTED_BATCHES = 30


def print_status(status: "LakeStatus") -> None:
    from vsfg_pipeline.planner.journal import OVERDUE_ADVICE

    if not status.batches:
        print("There are no batches yet. Add one with `vsfg run FOLDER`.")
    else:
        if (omitted_count := len(status.batches) - MAX_PRINTED_BATCHES) > 0:
            print(f"({omitted_count:,} earlier batches are in `vsfg status --json`.)")
        columns = ("batch", "role", "files", "crops", "missing", "unreadable", "folder")
        print_table([{name: batch.get(name) for name in columns} for batch in status.batches[-MAX_PRINTED_BATCHES:]])
    if status.model:
        print(f"\nSearch uses the model {status.model}.")
    if status.withheld_count:
        print(f"{status.withheld_count:,} picture(s) with people are withheld. `vsfg labels withheld` lists them.")
    if status.batches and not (status.stale or status.failed or status.failed_checks or status.running):
        print("Everything is up to date.")
    _print_messages("Running", status.running)
    _print_messages("Stale. The next `vsfg run` recomputes these and their dependents", status.stale)
    _print_messages("Waiting for the weekly run (`vsfg run --train` trains now)", status.waiting)
    print_problems(status)
    if last_run := status.last_run:
        time_text = f"{last_run.at.astimezone():%Y-%m-%d %H:%M}"
        print(
            f"\nThe last run failed at {time_text}. {last_run.problem}"
            if last_run.problem
            else f"\nThe last run finished at {time_text}."
        )
        if last_run.is_overdue:
            print(f"Nothing has run since. {OVERDUE_ADVICE}")


def print_problems(status: "LakeStatus", note_outputs: set[tuple[str, str | None]] | None = None) -> None:
    """Print notes, review counts and failures. `note_outputs` limits the notes to those (asset, batch) pairs."""
    notes = [
        note
        for note in status.notes
        if note_outputs is None or any((note.asset, batch) in note_outputs for batch in (*note.batches, None))
    ]
    _print_messages("Notes", notes)
    if status.review:
        print("\nWaiting for review in `vsfg serve`, as of the last run:")
        for queue, count in status.review.items():
            print(f"  {queue}: {count:,}")
    if unreachable := [batch for batch in status.batches if not batch["reachable"]]:
        print("\nUnreachable directories. Nothing is dropped; if they have moved, use `vsfg relocate OLD NEW`:")
        for batch in unreachable:
            print(f"  {batch['batch']}: {batch['folder']}")
    if status.unreadable:
        print(f"\nUnreadable files ({len(status.unreadable):,}):")
        for file in status.unreadable[:MAX_PRINTED_FILES]:
            print(f"  {file['path']}: {file['problem']}")
        if status.unreadable[MAX_PRINTED_FILES:]:
            print("""  All of them: vsfg sql "SELECT path, problem FROM media WHERE status = 'failed'\"""")
    _print_messages("Failed. The next run retries these", status.failed)
    _print_messages("Failed checks. `vsfg verify` repeats them and suggests a fix", status.failed_checks)


def format_batch_names(batches: Sequence[str]) -> str:
    return f" [{format_truncated_list(batches)}]" if batches else ""


def status_to_json(status: "LakeStatus") -> dict[str, Any]:
    message_fields = ("stale", "waiting", "running", "failed", "failed_checks", "notes")
    messages = {field: [message._asdict() for message in getattr(status, field)] for field in message_fields}
    return status._asdict() | messages | {"last_run": status.last_run and status.last_run.model_dump()}


def _print_messages(title: str, messages: Sequence["StatusMessage"]) -> None:
    if messages:
        print(f"\n{title}:")
    for asset, batches, message in messages:
        print(f"  {asset}{format_batch_names(batches)}: {message}")
