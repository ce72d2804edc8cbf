"""The log of search results shown, clicked and accepted.

The log stores no photo, query text or observer name, and never leaves this computer.
"""

import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from vsfg_pipeline.lake.database import Database
from vsfg_pipeline.lake.layout import WorkspaceLayout

MAX_REPORTED_RANK = 10
_SCHEMA = """
CREATE TABLE IF NOT EXISTS events (
    search TEXT NOT NULL, action TEXT NOT NULL, list TEXT NOT NULL, rank INTEGER NOT NULL,
    species TEXT, at REAL NOT NULL,
    PRIMARY KEY (search, action, list, rank)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS events_by_time ON events (at);
"""
# An event counts only if its item also has a `shown` event, so that no rate exceeds 100%.
_VALID_EVENTS_CTE = """
WITH valid_events AS (
    SELECT e.* FROM events e JOIN events s USING (search, list, rank) WHERE s.action = 'shown' AND s.at >= ?
)
"""
_TOTALS_QUERY = """
SELECT count(DISTINCT search) AS searches, count(DISTINCT iif(action = 'accepted', search, NULL)) AS converted
FROM valid_events
"""
_RANKS_QUERY = f"""
SELECT rank, sum(action = 'shown') AS shown, sum(action = 'clicked') AS clicked FROM valid_events
WHERE list = 'results' AND rank <= {MAX_REPORTED_RANK} GROUP BY rank ORDER BY rank
"""


class UsageItem(BaseModel):
    list: Literal["results", "candidates"] = "results"
    rank: int = Field(ge=1, le=1000)
    species: str | None = Field(None, max_length=500)


class UsageEvent(BaseModel):
    search: str = Field(min_length=1, max_length=64, description="Any id that the events of one search share.")
    action: Literal["shown", "clicked", "accepted"]
    items: Annotated[list[UsageItem], Field(max_length=1100)]


class UsageLog(Database):
    def __init__(self, layout: WorkspaceLayout) -> None:
        super().__init__(layout.durable / "usage.sqlite", _SCHEMA)

    def record_event(self, event: UsageEvent, retention_days: int) -> None:
        """Store `event` idempotently, and delete events older than `retention_days`. With 0, nothing is stored."""
        rows = [(event.search, event.action, item.list, item.rank, item.species, time.time()) for item in event.items]
        with self.transaction():
            self.execute_many("DELETE FROM events WHERE at < ?", [(_get_cutoff_time(retention_days),)])
            self.execute_many("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?)", rows if retention_days else [])

    def summarize(self, rare_species: set[str], days: int) -> dict[str, Any]:
        """Return the totals, the clicks by rank and the coverage of `rare_species` over the last `days`."""
        parameters = [_get_cutoff_time(days)]
        species_rows = self.fetch_all(f"{_VALID_EVENTS_CTE} SELECT DISTINCT species FROM valid_events", parameters)
        shown_species = {row[0] for row in species_rows}
        return dict(self.fetch_all(_VALID_EVENTS_CTE + _TOTALS_QUERY, parameters)[0]) | {
            "days": days,
            "ranks": [dict(row) for row in self.fetch_all(_VALID_EVENTS_CTE + _RANKS_QUERY, parameters)],
            "rare": len(rare_species),
            "rare_shown": len(rare_species & shown_species),
        }


def _get_cutoff_time(days: int) -> float:
    return time.time() - days * 24 * 3600
