"""Prepare the rows of imported packages for export.

The rows keep their ids and columns until a picture of their visit is labelled or counted by another source. The lake's
own observations of that visit then replace them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from vsfg_pipeline.formats.camtrap.rows import FORMAT_NAME, escape_path, is_person, is_predicted
from vsfg_pipeline.formats.camtrap.stored_packages import Cells, StoredDeployment, load_stored_deployments
from vsfg_pipeline.formats.redacted_snapshot import RedactedSnapshot

# The columns that are exported for a hidden station. Any free text could reveal its location.
_HIDDEN_STATION_COLUMNS = {
    *("coordinateUncertainty", "deploymentStart", "deploymentEnd", "cameraDelay", "timestampIssues", "baitUse"),
    *("captureMethod", "timestamp", "fileMediatype", "eventStart", "eventEnd", "observationLevel", "observationType"),
    *("cameraSetupType", "scientificName", "count", "lifeStage", "sex", "bboxX", "bboxY", "bboxWidth", "bboxHeight"),
    *("classificationMethod", "classificationProbability"),
}
_FREE_TEXT_COLUMNS = {
    *("habitat", "deploymentGroups", "deploymentTags", "deploymentComments", "mediaComments", "exifData"),
    *("behavior", "observationTags", "observationComments"),
}
_EVENT_COLUMNS = {"observationID", "deploymentID", "mediaID", "eventID", "eventStart", "eventEnd", "observationLevel"}
_ID_KINDS = {"mediaID": "file", "observationID": "observation", "eventID": "visit"}
_VISITS_SQL = f"""
SELECT picture_id, visit_id, bool_or(picture_id IN (
    SELECT picture_id FROM labels.frames WHERE source != '{FORMAT_NAME}'
    UNION SELECT picture_id FROM labels l JOIN marked_crops USING (crop_id) WHERE l.source != '{FORMAT_NAME}'
    UNION SELECT picture_id FROM labels.counts GROUP BY ALL HAVING arg_max(source, precedence) != '{FORMAT_NAME}'
)) OVER (PARTITION BY visit_id)
FROM media WHERE visit_id NOT NULL AND NOT is_copy
"""


class ImportedRows:
    """The redacted media and observation rows of all imported packages."""

    def __init__(
        self, snapshot: RedactedSnapshot, deployments: Mapping[str, Mapping[str, Any]], predictions: bool
    ) -> None:
        """`deployments` maps real deployment ids to rows of `public_deployments`."""
        self._snapshot = snapshot
        self._deployments = deployments
        self._predictions = predictions
        self._stored = {
            id_: stored for id_, stored in load_stored_deployments(snapshot.lake).items() if id_ in deployments
        }
        self.packages = sorted({stored["package"] for stored in self._stored.values()})
        self.is_single_package = len(self.packages) == 1 and self._stored.keys() == deployments.keys()
        """Whether the export consists of exactly one imported package."""

        rows = zip(*snapshot.query(_VISITS_SQL).to_pydict().values(), strict=True) if self._stored else ()
        self._visit_by_picture = {picture_id: (visit_id, is_relabeled) for picture_id, visit_id, is_relabeled in rows}
        self._people_picture_ids = set(snapshot.query("FROM people")[0].to_pylist())
        self._duplicate_ids = _find_duplicate_ids(self._stored.values())
        self._omitted_counts: Counter[str] = Counter()
        self._visits: set[str] = set()
        self._unclassified_visits: set[str] = set()
        self.media: list[Cells] = []
        self.observations: list[Cells] = []
        for id_ in sorted(self._stored, key=lambda id_: deployments[id_]["id"]):
            self._add_deployment(id_, self._stored[id_])
        snapshot.notes += [
            f"Left out {count} imported {description}." for description, count in self._omitted_counts.items() if count
        ]

    @property
    def pictures(self) -> pa.Table:
        """The lake's pictures that have a row in `media`."""
        rows = [
            {"real_deployment_id": id_, "real_picture_id": picture_id}
            for id_, stored in self._stored.items()
            for picture_id in stored["held"].values()
        ]
        return pa.Table.from_pylist(
            rows, pa.schema({"real_deployment_id": pa.string(), "real_picture_id": pa.string()})
        )

    @property
    def visits(self) -> pa.Table:
        """The lake's visits that `observations` already describe."""
        return pa.table({"real_visit_id": pa.array(sorted(self._visits), pa.string())})

    @property
    def unclassified_visits(self) -> pa.Table:
        """The lake's visits that already have an event-level `unclassified` row among these observations."""
        return pa.table({"real_visit_id": pa.array(sorted(self._unclassified_visits), pa.string())})

    def get_deployment(self, id_: str) -> Cells:
        return self._redact_row(id_, self._stored[id_]["deployment"]) if id_ in self._stored else {}

    def _add_deployment(self, id_: str, stored: StoredDeployment) -> None:
        private = self._snapshot.private
        people_media_ids: set[str] = set()
        if not private:
            people_media_ids.update(stored["people"])
            people_media_ids.update(
                media_id for media_id, picture_id in stored["held"].items() if picture_id in self._people_picture_ids
            )
        self._omitted_counts["media row(s) with people. --private includes them"] += len(people_media_ids)
        self.media += [
            self._redact_media_row(id_, row) for row in stored["media"] if row["mediaID"] not in people_media_ids
        ]
        exported: list[Cells] = []
        predicted: list[Cells] = []
        for row in stored["observations"]:
            covered = stored["covers"].get(row["observationID"], ())
            visits = [
                self._visit_by_picture[picture_id] for picture_id in covered if picture_id in self._visit_by_picture
            ]
            if any(is_relabeled for _, is_relabeled in visits):
                continue
            if row["observationLevel"] == "event":
                described = self._unclassified_visits if row["observationType"] == "unclassified" else self._visits
                described.update(visit_id for visit_id, _ in visits)
            if row.get("mediaID") in people_media_ids or (not private and is_person(row)):
                self._omitted_counts["observation(s) of frames with people"] += 1
            elif is_predicted(row) and not self._predictions:
                self._omitted_counts["observation(s) that a machine made. --predictions adds them"] += 1
                predicted.append(row)
            else:
                exported.append(row)
        self.observations += [
            self._redact_row(id_, row) for row in (*exported, *_iter_unclassified_rows(predicted, exported))
        ]

    def _redact_media_row(self, id_: str, row: Cells) -> Cells:
        cells, path = self._redact_row(id_, row), row["filePath"]
        if self._deployments[id_]["hidden"] or not self._snapshot.is_publishable(f"{path} {row.get('fileName', '')}"):
            pseudonym = self._snapshot.pseudonymize("file", f"{id_}/{row['mediaID']}")
            return cells | {"filePath": f"hidden/{pseudonym}", "filePublic": "false", "fileName": pseudonym}
        return cells | {"filePath": escape_path(path)}

    def _redact_row(self, id_: str, row: Cells) -> Cells:
        """Return `row` with its free text redacted, and its ids pseudonymized or made unique."""
        snapshot, deployment = self._snapshot, self._deployments[id_]
        if deployment["hidden"]:
            cells = {column: text for column, text in row.items() if column in _HIDDEN_STATION_COLUMNS}
            cells |= {
                column: snapshot.pseudonymize(_ID_KINDS[column], f"{id_}/{row[column]}")
                for column in _ID_KINDS.keys() & row
            }
        else:
            cells = {
                name: text
                for name, text in row.items()
                if name not in _FREE_TEXT_COLUMNS or snapshot.is_publishable(text)
            }
            cells |= {name: f"{id_}/{row[name]}" for name in _ID_KINDS if (name, row.get(name)) in self._duplicate_ids}
        return cells | {"deploymentID": deployment["id"]}


def _iter_unclassified_rows(omitted: list[Cells], exported: list[Cells]) -> Iterator[Cells]:
    """Yield an `unclassified` row for each event or media file that only `omitted` rows describe."""

    def get_event(row: Cells) -> tuple[str, str]:
        return "event", row.get("eventID") or row["eventStart"]

    def get_subject(row: Cells) -> tuple[str, str]:
        return ("media", row.get("mediaID", "")) if row["observationLevel"] == "media" else get_event(row)

    described = set(map(get_subject, exported))
    for row in sorted(omitted, key=lambda row: row["observationLevel"] != "event"):
        if described.isdisjoint({get_subject(row), get_event(row)}):
            described.add(get_subject(row))
            yield {column: row[column] for column in _EVENT_COLUMNS & row.keys()} | {"observationType": "unclassified"}


def _find_duplicate_ids(deployments: Iterable[StoredDeployment]) -> set[tuple[str, str]]:
    """Return the (column, id) pairs that occur more than once. Two packages may both number their rows from 1."""
    counts = Counter(
        (column, row[column])
        for stored in deployments
        for column, rows in (("mediaID", stored["media"]), ("observationID", stored["observations"]))
        for row in rows
    )
    return {id_ for id_, count in counts.items() if count > 1}
