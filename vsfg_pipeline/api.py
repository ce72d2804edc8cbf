"""The public Python API. See docs/reference/api.md.

from vsfg_pipeline.api import Workspace

answer = Workspace("my-station").search("bird.jpg", k=10, filters={"station": "North"})
"""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from vsfg_pipeline.lake.follower import LakeFollower
from vsfg_pipeline.lake.user_sql import run_user_sql
from vsfg_pipeline.lake.workspace import find_workspace_root, open_workspace
from vsfg_pipeline.reader.snapshots import open_snapshot
from vsfg_pipeline.search.answers import Answer, Parts
from vsfg_pipeline.search.queries import Filters, Known, Query
from vsfg_pipeline.search.searcher import Searcher
from vsfg_pipeline.utils.errors import VsfgError, format_suggestion

__all__ = ["Answer", "Filters", "Known", "Parts", "Query", "VsfgError", "Workspace"]

Photo = str | os.PathLike[str] | bytes
_NESTED_MODELS: dict[str, type[BaseModel]] = {"filters": Filters, "known": Known}


class Workspace:
    """An open workspace. It reloads changed settings and newly published runs, and is thread-safe."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Open the workspace at `folder`. The default is `VSFG_WORKSPACE`, or else the current workspace."""
        lake = open_workspace(Path(folder).expanduser() if folder else find_workspace_root())
        self._follower = LakeFollower(lake, self._drop_searcher)
        self._searcher: Searcher | None = None
        self._searcher_lock = threading.Lock()

    def search(self, photo: Photo | None = None, **options: Any) -> Answer:
        """Answer one query. `options` are the other fields of `Query`. Raise `VsfgError` if the query fails."""
        (answer,) = self.search_many([build_query(photo=photo, **options)])
        if answer.error:
            raise VsfgError(f"{answer.query}: {answer.error}" if answer.query else answer.error)
        return answer

    def search_many(self, queries: Sequence[Query]) -> list[Answer]:
        """Answer `queries` in batches, which is faster than `search`. A failed query has its reason in `error`."""
        return self._get_current_searcher().search(queries)

    def parts(self, photo: Photo | None = None, **options: Any) -> Parts:
        """Return the crop and body parts of the subject of `photo`, or of the crop with the option `crop_id`."""
        return self._get_current_searcher().get_parts(build_query(photo=photo, **options))

    def sql(self, query: str) -> pa.Table:
        """Run a DuckDB `query` on the views of `vsfg sql`."""
        self._follower.refresh()
        lake = self._follower.lake
        return run_user_sql(lake, open_snapshot(lake, predictions=True), query)

    def _get_current_searcher(self) -> Searcher:
        self._follower.refresh()
        with self._searcher_lock:
            if not self._searcher or self._searcher.is_superseded():
                self._searcher = Searcher(self._follower.lake)
            return self._searcher

    def _drop_searcher(self) -> None:
        with self._searcher_lock:
            self._searcher = None


def build_query(photo: Photo | None, **options: Any) -> Query:
    """Return a validated `Query`. Raise a `VsfgError` that names the invalid option."""
    try:
        return Query(photo=photo if photo is None or isinstance(photo, bytes) else Path(photo), **options)
    except ValidationError as error:
        detail = error.errors()[0]
        location = [str(part) for part in detail["loc"]]
        if detail["type"] == "extra_forbidden":
            fields = _NESTED_MODELS.get(location[0], Query).model_fields
            raise VsfgError(
                f"A search has no option '{'.'.join(location)}'. {format_suggestion(location[-1], fields)}"
            ) from error
        reason = detail["msg"].removeprefix("Value error, ")
        raise VsfgError(f"Cannot search with this {'.'.join(location) or 'query'}: {reason}.") from error
