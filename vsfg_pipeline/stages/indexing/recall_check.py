"""Compares the recall recorded in an index's manifest with `index.recall`."""

from collections.abc import Mapping

from vsfg_pipeline.config.search import IndexSettings

RECALL_COUNT = "recall@10"
APPENDED_RECALL_COUNT = "recall@10 of new crops"


def format_recall_warning(counts: Mapping[str, int | float | str], settings: IndexSettings) -> str | None:
    """Return a warning if the recall measured at the last rebuild is below `settings.recall`, else None."""
    if (recall := float(counts[RECALL_COUNT])) >= settings.recall:
        return None
    return (
        f"The index finds {recall:.1%} of the ten nearest crops, below index.recall ({settings.recall:.1%}). "
        "Leave index.probes empty, and for ivfpq raise index.code_bytes."
    )
