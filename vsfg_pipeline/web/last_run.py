"""Summarize the last run and its problems for the overview page, without scanning any batch directory."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from vsfg_pipeline.config.words import WordSettings
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.graph import BUILD_SPECS
from vsfg_pipeline.planner.journal import OVERDUE_ADVICE
from vsfg_pipeline.planner.staleness import StalenessResolver
from vsfg_pipeline.planner.status import LakeStatus, StatusMessage, get_status

MAX_BATCHES = 5
MAX_DETAILS = 20
GROUP_TITLES = {
    "intake": "Reading photos",
    "curation": "Sorting photos into {visits} and labels",
    "training": "Training",
    "search": "Updating the search",
    "results": "Identifying {subjects}",
}


class Notice(BaseModel):
    level: Literal["failure", "warning", "note"]
    title: str
    advice: str = ""
    details: list[str] = []


class CardSummary(BaseModel):
    batch: str
    read: datetime | None
    """When the batch's crops were last built."""
    files: int = 0
    crops: int = 0


class LastRun(BaseModel):
    finished: datetime | None
    """When the last run ended."""
    running: list[str]
    batches: int
    files: int
    crops: int
    latest: list[CardSummary]
    notices: list[Notice]


def summarize_last_run(lake: Lake, service_problem: str | None) -> LastRun:
    """Summarize the lake's status. `service_problem` is the service's reload error, if any."""
    resolver, words = StalenessResolver(lake, scan_seconds=0), lake.settings.words
    status = get_status(resolver)

    def get_ingest_time(batch: str) -> datetime | None:
        manifest = resolver.get_manifest("crops", batch)
        return datetime.fromtimestamp(manifest.finished, UTC) if manifest else None

    cards = [CardSummary(**batch, read=get_ingest_time(batch["batch"])) for batch in status.batches]
    notices = [*_iter_run_notices(status, words), *_list_data_notices(status, words)]
    if service_problem:
        title = "The newest settings or index are not in use"
        notices.insert(0, Notice(level="failure", title=title, advice=service_problem))
    return LastRun(
        finished=status.last_run.at if status.last_run else None,
        running=list(dict.fromkeys(_get_group_title(entry, words) for entry in status.running)),
        batches=len(cards),
        files=sum(card.files for card in cards),
        crops=sum(card.crops for card in cards),
        latest=sorted(cards, key=lambda card: card.read or datetime.now(UTC), reverse=True)[:MAX_BATCHES],
        notices=notices,
    )


def _iter_run_notices(status: LakeStatus, words: WordSettings) -> Iterator[Notice]:
    """Yield notices for a failed or overdue run, failed assets and failed checks."""
    last_run = status.last_run
    if last_run and last_run.problem:
        yield Notice(level="failure", title="The last run failed", advice=last_run.problem)
    for failure in status.failed:
        title, advice = f"{_get_group_title(failure, words)} failed", f"{failure.message} The next run tries again."
        yield Notice(level="failure", title=title, advice=advice, details=_truncate_details(failure.batches))
    for check in status.failed_checks:
        advice = f"{check.message} `vsfg verify` looks again, and says what to do."
        yield Notice(level="failure", title=f"{_get_group_title(check, words)} failed its check", advice=advice)
    if last_run and last_run.is_overdue and not status.running:
        yield Notice(level="warning", title="Nothing has run for over a day", advice=OVERDUE_ADVICE)


def _list_data_notices(status: LakeStatus, words: WordSettings) -> list[Notice]:
    """Return notices for unreachable directories, unreadable or missing files, stale assets and the run's notes."""
    notices = []

    def add_notice(level: Literal["warning", "note"], titles: tuple[str, str], advice: str, details: list[str]) -> None:
        """Add a notice unless `details` is empty. `titles` holds the singular and plural forms."""
        if details:
            title = titles[len(details) > 1].format(f"{len(details):,}")
            notices.append(Notice(level=level, title=title, advice=advice, details=_truncate_details(details)))

    add_notice(
        "warning",
        ("A folder cannot be reached", "{} folders cannot be reached"),
        "Nothing is lost, and search still works. Is the drive plugged in?",
        [f"{batch['batch']}: {batch['folder']}" for batch in status.batches if not batch["reachable"]],
    )
    add_notice(
        "warning",
        ("A file could not be read", "{} files could not be read"),
        "Every other file was read as usual.",
        [f"{file['path']}: {file['problem']}" for file in status.unreadable],
    )
    add_notice(
        "note",
        ("A batch has lost files", "{} batches have lost files"),
        "Their crops and labels are kept.",
        [f"{batch['batch']}: {batch['missing']:,} gone" for batch in status.batches if batch.get("missing")],
    )
    add_notice(
        "note",
        ("Changes are waiting for the next run",) * 2,
        "The figures here do not include them yet. `vsfg run` takes them in now.",
        list(dict.fromkeys(f"{_get_group_title(stale, words)}: {stale.message}" for stale in status.stale)),
    )
    add_notice("note", ("The run left a note", "The run left {} notes"), "", [note.message for note in status.notes])
    return notices


def _get_group_title(entry: StatusMessage, words: WordSettings) -> str:
    return GROUP_TITLES[BUILD_SPECS[entry.asset].group].format(**words.model_dump())


def _truncate_details(details: list[str]) -> list[str]:
    omitted_count = len(details) - MAX_DETAILS
    if omitted_count <= 0:
        return details
    return [*details[:MAX_DETAILS], f"And {omitted_count:,} more: see `vsfg status --json`."]
