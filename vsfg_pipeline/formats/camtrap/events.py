"""Relate a package's observations to its media, and derive missing event-level observations."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta

from vsfg_pipeline.formats.camtrap.rows import MediaRow, ObservationRow
from vsfg_pipeline.utils.hashing import compute_digest


def map_observation_media(observations: Sequence[ObservationRow], media: Sequence[MediaRow]) -> dict[str, list[str]]:
    """Return the media ids of each observation in one deployment.

    An event covers the media from its start to its end.
    """
    ordered = sorted(media, key=lambda row: row.timestamp)
    times = [row.timestamp for row in ordered]
    return {
        row.observationID: [row.mediaID]
        if row.observationLevel == "media" and row.mediaID
        else [item.mediaID for item in ordered[bisect_left(times, row.eventStart) : bisect_right(times, row.eventEnd)]]
        for row in observations
    }


def iter_missing_events(observations: Sequence[ObservationRow], gap: timedelta) -> Iterator[ObservationRow]:
    """Yield event-level rows for animals that a deployment has only at media level, which GBIF does not read.

    Rows without an eventID form one event while they are at most `gap` apart.
    """
    events = sorted((row.eventStart, row.eventEnd) for row in observations if row.observationLevel == "event")
    event_ids = {row.eventID for row in observations if row.observationLevel == "event"} - {None}
    uncovered_rows = [
        row
        for row in sorted(observations, key=lambda row: (row.eventStart, row.observationID))
        if row.observationLevel == "media" and row.observationType == "animal" and row.eventID not in event_ids
        if row.eventID or not any(start <= row.eventStart <= end for start, end in events)
    ]
    groups: dict[str, list[ObservationRow]] = defaultdict(list)
    generated_id = ""
    for row in uncovered_rows:
        if not row.eventID and (not generated_id or row.eventStart - groups[generated_id][-1].eventEnd > gap):
            generated_id = compute_digest(row.deploymentID, row.eventStart)
        groups[row.eventID or generated_id].append(row)
    for event_id, rows in groups.items():
        yield from _aggregate_event(event_id, rows)


def _aggregate_event(event_id: str, rows: Sequence[ObservationRow]) -> Iterator[ObservationRow]:
    """Yield one row per taxon, with its maximum count in any frame. Human rows take precedence over machine rows.

    If no row of the taxon has a `count`, the number of rows is only an estimate, and is written as a tag.
    """
    preferred_rows = [row for row in rows if not row.is_predicted] or rows
    frame_counts: dict[str | None, Counter[str | None]] = defaultdict(Counter)
    for row in preferred_rows:
        frame_counts[row.scientificName][row.mediaID] += row.count or 1
    for name, counts in frame_counts.items():
        count = max(counts.values())
        is_counted = any(row.count for row in preferred_rows if row.scientificName == name)
        yield ObservationRow.model_construct(
            observationID=compute_digest(rows[0].deploymentID, event_id, name),
            deploymentID=rows[0].deploymentID,
            eventID=event_id,
            eventStart=rows[0].eventStart,
            eventEnd=max(row.eventEnd for row in rows),
            observationLevel="event",
            observationType="animal",
            scientificName=name,
            count=count if is_counted else None,
            classificationMethod="machine" if preferred_rows[0].is_predicted else "human",
            observationTags="derivedFrom:media-level observations"
            + ("" if is_counted else f" | estimatedCount:{count}"),
        )
