"""List, clear and confirm the pictures that the privacy rule withholds."""

from collections.abc import Sequence

from vsfg_pipeline.review.session import ReviewSession
from vsfg_pipeline.stages.labels import annotations
from vsfg_pipeline.stages.labels.annotations import AnnotationTarget
from vsfg_pipeline.stages.labels.privacy import WITHHELD_CATEGORIES, read_privacy
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.geometry import Box

_PERSON_CROPS_QUERY = """
SELECT frame_ms, x, y, w, h FROM current_boxes WHERE picture_id = ? AND status = 'kept' AND list_contains(?, label)
"""
_PATHS_QUERY = """
SELECT DISTINCT picture_id, path FROM batch_ledger.frames SEMI JOIN requested_pictures USING (picture_id) ORDER BY path
"""


def clear_picture(
    session: ReviewSession, picture_id: str, author: str | None, seen_keys: Sequence[str] | None = None
) -> int:
    """Record that the picture contains no person, and return the action id. Crops labeled person become `unknown`.

    `seen_keys` are the keys of the evidence shown to the reviewer. Raise VsfgError if there is other evidence now.
    """
    with session.lock_current(), session.lake.store.transaction():
        evidence = read_privacy(session.lake).withheld.get(picture_id)
        if not evidence:
            raise VsfgError(f"The picture {picture_id[:40]!r} is not withheld, so there is nothing to clear.")
        if seen_keys is not None and (unseen := [item for item in evidence if item.key not in seen_keys]):
            raise VsfgError(f"Nothing was cleared, because there is new evidence: {unseen[0].reason}. Reload the page.")
        rows = session.fetch_rows(_PERSON_CROPS_QUERY, picture_id, list(WITHHELD_CATEGORIES))
        crops = [AnnotationTarget(picture_id, Box.from_row(row), row["frame_ms"]) for row in rows]
        clearance = {"withhold": False, "covers": sorted({item.key for item in evidence})}
        decisions = annotations.build_label_decisions(crops, {"species": "unknown"}, overrule=True)
        decisions += annotations.build_review_decisions("privacy", [AnnotationTarget(picture_id)], clearance)
        return annotations.record_action(session.lake, decisions, author)


def confirm_person(session: ReviewSession, picture_id: str, author: str | None) -> int:
    """Record that the picture contains a person, which withholds and dequeues it, and return the action id."""
    if not session.fetch_rows("FROM batch_ledger.files WHERE picture_id = ?", picture_id):
        raise VsfgError(f"The lake has no picture {picture_id[:40]!r}. If the file is new, run `vsfg run` first.")
    decisions = annotations.build_review_decisions("privacy", [AnnotationTarget(picture_id)], {"withhold": True})
    return annotations.record_action(session.lake, decisions, author)


def list_withheld(session: ReviewSession) -> list[dict[str, object]]:
    """Return the path of each withheld picture, the reason, and whether a reviewer confirmed the person."""
    privacy = read_privacy(session.lake)
    return [
        row | {"confirmed": row["picture_id"] in privacy.confirmed, "reason": privacy.describe(row["picture_id"])}
        for row in session.fetch_rows(_PATHS_QUERY, requested_pictures=privacy.to_table())
    ]
