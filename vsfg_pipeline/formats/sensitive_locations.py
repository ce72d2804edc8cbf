"""Determine which locations an export hides.

A whole station is hidden, because any of its rows would reveal where the sensitive subject was. Pictures without a
station count as one location per batch.
"""

import re
from collections.abc import Iterable

from vsfg_pipeline.formats.sensitive_species import find_sensitive_species_locations
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.snapshot import Snapshot
from vsfg_pipeline.stages.curation.deployments import load_deployments, read_sensitive_stations
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion

_MIN_NAME_LENGTH = 3  # Shorter names occur in any text by chance.
_SETUP_SQL = """
CREATE TEMP MACRO get_location_key(station, batch) AS coalesce('s ' || lower(station), 'b ' || batch);
CREATE TEMP VIEW predictions AS
FROM identifications ANTI JOIN (FROM labels WHERE taxon NOT NULL OR blank) USING (crop_id);
"""
# Two cameras on one nest may have different station names. 0.001 degrees is about 100 m.
_NEIGHBORS_SQL = """
SELECT DISTINCT get_location_key(other.station, NULL) FROM deployments hidden, deployments other
WHERE get_location_key(hidden.station, NULL) IN (SELECT unnest(?::TEXT[]))
  AND abs(hidden.latitude - other.latitude) < 0.001 AND abs(hidden.longitude - other.longitude) < 0.001
"""
_STATIONS_SQL = """
SELECT station, get_location_key(station, NULL), bool_or(sensitive) FROM deployments WHERE station NOT NULL GROUP BY ALL
"""


def has_sensitive_rules(lake: Lake) -> bool:
    """Return whether any station or species is marked sensitive."""
    settings = lake.settings.export
    flagged = read_sensitive_stations(lake, load_deployments(lake))
    return bool(flagged or settings.sensitive_species or settings.sensitive_stations)


def build_name_pattern(names: Iterable[str]) -> str:
    """Return a regular expression, valid in Python and DuckDB, that finds any of `names` with any word separators."""
    word_lists = [re.findall(r"[^\W_]+", name) for name in names]
    patterns = ["[^a-z0-9]*".join(words) for words in word_lists if len("".join(words)) >= _MIN_NAME_LENGTH]
    return f"(?i)(^|[^a-z0-9])({'|'.join(patterns)})($|[^a-z0-9])" if patterns else r"(?i)[^\s\S]"


class SensitiveLocationFinder:
    """Finds the sensitive stations and batches in a snapshot, on which it defines the macro `get_location_key`."""

    def __init__(self, lake: Lake, snapshot: Snapshot) -> None:
        self._lake = lake
        self._snapshot = snapshot
        snapshot.connection.execute(_SETUP_SQL)

    def find_hidden_locations(self, notes: list[str]) -> list[str]:
        """Return the sorted location keys, 's STATION' or 'b BATCH', and append messages for the user to `notes`."""
        locations = self._find_marked_stations() | find_sensitive_species_locations(self._lake, self._snapshot, notes)
        locations.update(self._snapshot.query(_NEIGHBORS_SQL, [sorted(locations)])[0].to_pylist())
        if locations:
            notes.append(
                f"Hid the names, paths and coordinates of {len(locations)} sensitive station(s) or batch(es), such as "
                f"'{min(locations)[2:]}'. --private writes a full copy."
            )
        return sorted(locations)

    def _find_marked_stations(self) -> set[str]:
        stations = self._snapshot.connection.execute(_STATIONS_SQL).fetchall()
        listed = {_normalize_station_name(name): name for name in self._lake.settings.export.sensitive_stations}
        known = {_normalize_station_name(station): station for station, _, _ in stations}
        for key in listed.keys() - known.keys():
            raise VsfgError(
                f"{self._lake.layout.config}: export.sensitive_stations names '{listed[key]}', but no station has "
                f"that name, so nothing would be hidden. {format_suggestion(listed[key], known.values())}"
            )
        return {
            location for station, location, flagged in stations if flagged or _normalize_station_name(station) in listed
        }


def _normalize_station_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())
