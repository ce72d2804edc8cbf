"""Import a package: store every row, and the labels, boxes, times and stations of the media that are in the lake."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vsfg_pipeline.formats.camtrap.events import iter_missing_events, map_observation_media
from vsfg_pipeline.formats.camtrap.package import CamtrapPackage, read_package
from vsfg_pipeline.formats.camtrap.rows import FORMAT_NAME, DeploymentRow, MediaRow, ObservationRow, unescape_path
from vsfg_pipeline.formats.camtrap.stored_packages import (
    PACKAGE_DEPLOYMENT_RECORD,
    PACKAGE_DESCRIPTOR_RECORD,
    Cells,
    StoredDeployment,
    load_stored_deployments,
)
from vsfg_pipeline.formats.import_entries import Annotation, build_decisions, build_label_value, mark_prediction
from vsfg_pipeline.formats.import_writer import store_import, track_records
from vsfg_pipeline.formats.redacted_snapshot import is_own_export
from vsfg_pipeline.formats.row_matching import match_rows
from vsfg_pipeline.lake.decisions import Decision
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.store import to_canonical_json
from vsfg_pipeline.stages.curation.capture_overrides import CaptureOverride
from vsfg_pipeline.stages.curation.deployment_updates import DeploymentUpdate, apply_plan, plan_updates
from vsfg_pipeline.stages.curation.deployments import Deployment, load_deployments
from vsfg_pipeline.stages.curation.tables import IMPORTED_OBSERVATION_RECORD
from vsfg_pipeline.stages.labels.import_report import ImportOptions, ImportReport
from vsfg_pipeline.stages.labels.path_matching import FileReference, PathMatch, PathMismatch
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.time_zones import parse_time_zone

_NAME_BY_TYPE = {"animal": "animal", "human": "person", "vehicle": "vehicle", "blank": "blank", "unknown": "unknown"}
_TAG_ATTRIBUTES = ("subspecies", "season", "pose", "occlusion")
_DERIVED_TAGS = ("estimatedCount", "inferredSeason")  # The lake derives these, so they are not labels.
_EXTRA_COLUMNS = {"behavior", "observationComments", "classifiedBy"}


def import_package(lake: Lake, path: Path, options: ImportOptions) -> ImportReport:
    report = ImportReport(path, FORMAT_NAME, options.dry_run)
    package = read_package(path, options, report)
    if is_own_export(lake, package.descriptor.get("vsfg")):
        for location in (*package.deployments, *package.media, *package.observations):
            report.skip_row(
                location, "exported from this workspace", "The row would be counted twice. Correct its label in vsfg."
            )
        return report

    importer = _PackageImporter(lake, package, _match_media(lake, package, options, report), report)
    with track_records(lake, report.file):
        importer.store(options)
    return report


def _match_media(
    lake: Lake, package: CamtrapPackage, options: ImportOptions, report: ImportReport
) -> dict[str, PathMatch]:
    """Return the lake's match for each media id that has one.

    A remote file is matched by name only within `options.batch`, because file names repeat across cards.
    """
    name_counts = Counter(row.fileName for row in package.media.values())
    references = {}
    for row in package.media.values():
        if "://" not in row.filePath:
            references[row.mediaID] = FileReference.from_row(unescape_path(row.filePath), row.timestamp)
        elif options.batch and row.fileName and name_counts[row.fileName] == 1:
            references[row.mediaID] = FileReference.from_row(row.fileName, row.timestamp)
    matches = match_rows(lake, references.values(), report.file, options)
    media_matches = {
        id_: match for id_, reference in references.items() if isinstance(match := matches[reference], PathMatch)
    }
    for id_, reference in references.items():
        if id_ not in media_matches:
            report.locate_row(f"media {id_}", reference.path)
    if unmatched_count := len(package.media) - len(media_matches):
        report.notes.append(
            f"{unmatched_count} of {len(package.media)} media files are not in the lake, and vsfg downloads none. "
            "Their observations are kept and counted. If you add their directory later, import the package again."
        )
        local_matches = (
            matches[references[row.mediaID]] for row in package.media.values() if "://" not in row.filePath
        )
        report.notes += [result.detail for result in local_matches if isinstance(result, PathMismatch)][:1]
    return media_matches


class _PackageImporter:
    def __init__(
        self, lake: Lake, package: CamtrapPackage, matches: Mapping[str, PathMatch], report: ImportReport
    ) -> None:
        self._lake = lake
        self._package = package
        self._matches = matches
        self._report = report
        descriptor = package.descriptor
        self._name = str(
            descriptor.get("id") or descriptor.get("name") or descriptor.get("title") or descriptor.get("project")
        )
        self._paths = {row.mediaID: unescape_path(row.filePath) for row in package.media.values()}
        self._overrides: list[CaptureOverride] = []
        self._unmatched_events: dict[str, Any] = {}

    def store(self, options: ImportOptions) -> None:
        lake, package, report = self._lake, self._package, self._report
        media, observations = _group_by_deployment(package.media), _group_by_deployment(package.observations)
        stations = {deployment.deployment_id: deployment.station for deployment in load_deployments(lake)}
        updates = [
            DeploymentUpdate(f"{report.file}, {location}", _read_fields(row, stations.get(row.deploymentID)))
            for location, row in package.deployments.items()
        ]
        self._plan = plan_updates(lake, updates, load_stored_deployments(lake))
        stored = {
            row.deploymentID: self._import_deployment(
                row, list(media[row.deploymentID].values()), observations[row.deploymentID]
            )
            for row in package.deployments.values()
        }
        for location in (*package.deployments, *package.media):
            report.accept_row(location)
        store_import(lake, report, options, self._overrides)
        changes = self._plan.list_changes()
        report.changes["deployments"] += len(changes)
        report.notes += [f"Deployment {change}" for change in changes if self._plan.previous]
        report.changes["deployments' rows kept"] += sum(
            to_canonical_json(rows) != to_canonical_json(lake.store.get_record(PACKAGE_DEPLOYMENT_RECORD, id_))
            for id_, rows in stored.items()
        )
        if prediction_count := sum(row.is_predicted for row in package.observations.values()):
            report.notes.append(f"{prediction_count} observation(s) are machine-made, and are stored as predictions.")
        if not options.dry_run:
            apply_plan(lake, self._plan)
            lake.store.put_records(PACKAGE_DEPLOYMENT_RECORD, stored)
            lake.store.put_records(IMPORTED_OBSERVATION_RECORD, self._unmatched_events)
            lake.store.put_records(PACKAGE_DESCRIPTOR_RECORD, {self._name: package.descriptor})

    def _import_deployment(
        self, deployment: DeploymentRow, media: list[MediaRow], observations: Mapping[str, ObservationRow]
    ) -> StoredDeployment:
        """Collect a deployment's decisions, overrides and unmatched events, and return its record."""
        previous = self._load_previous(deployment)
        gap = timedelta(seconds=self._lake.settings.visits.gap_seconds)
        rows = [*observations.values(), *iter_missing_events(list(observations.values()), gap)]
        media_ids = map_observation_media(rows, media)
        matched_ids = {
            id_: [media_id for media_id in ids if media_id in self._matches] for id_, ids in media_ids.items()
        }
        self._import_observations(observations, matched_ids)

        events = [row for row in rows if row.observationLevel == "event"]
        event_by_media = {media_id: row.event for row in events for media_id in matched_ids[row.observationID]}
        for row in media:
            if match := self._matches.get(row.mediaID):
                file_key = match.batch.name, match.file, match.picture_id
                capture_fields = deployment.deploymentID, deployment.station, event_by_media.get(row.mediaID)
                self._overrides.append(CaptureOverride(*file_key, row.timestamp, *capture_fields))
        unmatched_events = _build_event_records(
            self._plan.deployments[deployment.deploymentID],
            [row for row in events if not matched_ids[row.observationID]],
        )
        self._unmatched_events |= dict.fromkeys(previous["outside"] if previous else ()) | unmatched_events
        return StoredDeployment(
            package=self._name,
            deployment=(previous["deployment"] if previous else {}) | _to_cells(deployment),
            media=[_to_cells(row) for row in media],
            observations=[_to_cells(row) for row in rows],
            held={row.mediaID: self._matches[row.mediaID].picture_id for row in media if row.mediaID in self._matches},
            covers={
                id_: [self._matches[media_id].picture_id for media_id in ids] for id_, ids in matched_ids.items() if ids
            },
            people=sorted({media_id for row in rows if row.is_person for media_id in media_ids[row.observationID]}),
            outside=sorted(unmatched_events),
        )

    def _load_previous(self, row: DeploymentRow) -> StoredDeployment | None:
        """Return the stored deployment that `row` replaces. Raise a VsfgError if another project uses the same id."""
        previous: StoredDeployment | None = self._lake.store.get_record(PACKAGE_DEPLOYMENT_RECORD, row.deploymentID)
        if previous and previous["package"] != self._name:
            previous_row = DeploymentRow.model_validate(previous["deployment"])
            if (previous_row.station, previous_row.deploymentStart) != (row.station, row.deploymentStart):
                raise VsfgError(
                    f"{self._report.file}: another package has a different deployment '{row.deploymentID}', at "
                    f"{previous_row.station}. Give this one another deploymentID, or import it into another workspace."
                )
        return previous

    def _import_observations(self, rows: Mapping[str, ObservationRow], matched_ids: Mapping[str, list[str]]) -> None:
        """Add the decisions of `rows` to the report. An event's label applies only to media without their own label."""
        labeled_ids = {row.mediaID for row in rows.values() if row.observationLevel == "media" and _build_label(row)}
        count_groups = _group_by_count_key([row for row in rows.values() if _build_label(row) and not row.coordinates])
        for location, row in rows.items():
            decisions: list[Decision] = []
            for media_id in matched_ids[row.observationID]:
                if row.observationLevel == "media" or media_id not in labeled_ids:
                    match = self._matches[media_id]
                    self._report.locate_row(location, self._paths[media_id], match.picture_id)
                    annotations = _iter_annotations(row, count_groups, is_photo=match.facts["kind"] == "photo")
                    try:
                        decisions += build_decisions(annotations, match, self._report)
                    except VsfgError as error:
                        self._report.notes.append(f"{location}: {error}")
                        decisions += build_decisions(
                            _iter_annotations(row, count_groups, is_photo=False), match, self._report
                        )
            self._report.accept_row(location, *(decision._replace(origin=self._name) for decision in decisions))


def _group_by_deployment(rows: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    grouped: dict[str, dict[str, Any]] = defaultdict(dict)
    for location, row in rows.items():
        grouped[row.deploymentID][location] = row
    return grouped


def _to_cells(row: BaseModel) -> Cells:
    values = row.model_dump(mode="json", exclude_none=True)
    return {name: to_canonical_json(value) if isinstance(value, bool) else str(value) for name, value in values.items()}


def _to_local_time(timestamp: datetime, deployment: Deployment) -> datetime:
    return timestamp.astimezone(parse_time_zone(deployment.time_zone or "UTC")).replace(tzinfo=None)


def _read_fields(row: DeploymentRow, stored_station: str | None) -> dict[str, Any]:
    """Return the fields of `Deployment` that `row` states. The standard has no zones and no sensitive flag."""
    fields = {
        "deployment_id": row.deploymentID,
        "station": row.locationName or stored_station or row.station,
        "camera": row.cameraID,
        "latitude": float(row.latitude),
        "longitude": float(row.longitude),
        "start": row.deploymentStart,
        "end": row.deploymentEnd,
        "outages": tuple(row.outages) or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _build_label(row: ObservationRow) -> dict[str, Any] | None:
    """Return the label value of `row`, or None for a prediction or an unclassified row."""
    if row.is_predicted or row.observationType == "unclassified":
        return None
    has_taxon = row.observationType == "animal" and row.taxon
    tags = {key: value for key, value in row.tags.items() if key not in _DERIVED_TAGS}
    fields = {attribute: tags.pop(attribute, None) for attribute in _TAG_ATTRIBUTES} | {
        "species": tags.pop("taxon", None) if has_taxon else _NAME_BY_TYPE[row.observationType],
        "scientific_name": row.scientificName if has_taxon else None,
        "sex": row.sex,
        "age": row.lifeStage or tags.pop("age", None),
        "individual": row.individualID,
        "burst": f"{row.deploymentID}/{row.event}" if row.observationLevel == "event" else None,
    }
    return build_label_value(fields, tags | row.model_dump(include=_EXTRA_COLUMNS))


def _get_count_key(row: ObservationRow) -> tuple[str | None, ...]:
    return row.observationLevel, row.mediaID if row.observationLevel == "media" else row.event, row.taxon


def _group_by_count_key(rows: Sequence[ObservationRow]) -> dict[tuple[str | None, ...], list[ObservationRow]]:
    """Group the rows whose counts add up. In the standard, a hen and nine chicks are two rows of one taxon."""
    groups = defaultdict(list)
    for row in rows:
        groups[_get_count_key(row)].append(row)
    return groups


def _iter_annotations(
    row: ObservationRow, count_groups: Mapping[tuple[str | None, ...], list[ObservationRow]], is_photo: bool
) -> Iterator[Annotation]:
    """Yield the annotation of `row`, if any. A box on a clip specifies no frame, so only its label is used."""
    label = _build_label(row)
    if row.coordinates and is_photo and row.observationLevel == "media" and row.observationType != "blank":
        category = {"human": "person", "vehicle": "vehicle"}.get(row.observationType, "animal")
        yield Annotation(
            row.coordinates, detection={"category": "person" if row.is_person else category, "score": 1.0}, label=label
        )
    elif row.is_predicted and row.is_person:
        yield mark_prediction(Annotation(), "person")
    elif label:
        group = count_groups.get(_get_count_key(row), [row])
        group_labels = [_build_label(other) or {} for other in group]
        common_fields = {
            key: value for key, value in label.items() if all(other.get(key) == value for other in group_labels)
        }
        is_counted = row.observationType != "blank" and any(other.count for other in group)
        if row is group[0] or row.coordinates:
            yield Annotation(
                label=common_fields | ({"count": sum(other.count or 1 for other in group)} if is_counted else {})
            )


def _build_event_records(deployment: Deployment, events: Sequence[ObservationRow]) -> dict[str, dict[str, Any]]:
    """Return the `observations` records of `events`, which have no media in the lake."""
    animals = [row for row in events if row.observationType == "animal" and not row.is_person]
    records = {}
    for rows in _group_by_count_key(animals).values():
        preferred_rows = [row for row in rows if not row.is_predicted] or rows
        first = preferred_rows[0]
        records[f"{deployment.deployment_id}/{first.observationID}"] = {
            "deployment_id": deployment.deployment_id,
            "event_id": f"{deployment.deployment_id}/{first.event}",
            "start": _to_local_time(first.eventStart, deployment).isoformat(),
            "end": _to_local_time(first.eventEnd, deployment).isoformat(),
            "taxon": first.taxon or "animal",
            "scientific_name": first.scientificName,
            "count": sum(row.count or 1 for row in preferred_rows)
            if any(row.count for row in preferred_rows)
            else None,
            "confirmed": not first.is_predicted,
        }
    return records
