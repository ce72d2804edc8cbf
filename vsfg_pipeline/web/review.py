"""Routes for the review page. Each decision is committed to disk before its response is sent."""

import logging
import threading
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

from fastapi import APIRouter, BackgroundTasks, Body, Depends, HTTPException, Query, Response
from pydantic import BaseModel

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.planner.executor import refresh_identifications
from vsfg_pipeline.review import actions, completion, frames, people, queues
from vsfg_pipeline.review.actions import LabelRequest, ShortText
from vsfg_pipeline.review.grids import GridBuilder
from vsfg_pipeline.review.items import QueueName, ReviewPage, TargetPayload
from vsfg_pipeline.review.session import WATCHED_ASSETS, ReviewSession
from vsfg_pipeline.stages.labels import annotations
from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.web import media
from vsfg_pipeline.web.service import CurrentService, Observer

router = APIRouter(prefix="/api/review", tags=["review"])
log = logging.getLogger(__name__)
MAX_INTEGER = 2**62  # Within the integer range of SQLite and DuckDB.
REVEALED_FRAME_SIZE = 1600
_state_lock = threading.Lock()
_refresh_lock = threading.Lock()


class ReviewState(NamedTuple):
    session: ReviewSession
    grids: GridBuilder


class QueueSummary(BaseModel):
    counts: dict[str, int]
    has_candidates: bool
    """True once the published species gallery has a species, so that visits have candidates."""
    parts: list[str]


class ActionReceipt(BaseModel):
    action: int
    """The action id, for /undo."""


@lru_cache(maxsize=1)
def _create_state(lake: Lake, version: object) -> ReviewState:
    """Open a session and its grid builder. `version` is only the cache key."""
    return ReviewState(session := ReviewSession(lake), GridBuilder(session))


def _get_state(service: CurrentService) -> ReviewState:
    with _state_lock:
        return _create_state(service.lake, service.get_version(*WATCHED_ASSETS))


def _require_review_page(service: CurrentService) -> None:
    if "review" not in service.lake.settings.words.pages:
        raise HTTPException(404, "The review page is not in words.pages, so withheld pictures cannot be reviewed here.")


CurrentState = Annotated[ReviewState, Depends(_get_state)]
PictureId = Annotated[ShortText, Body(embed=True)]
_REQUIRES_REVIEW_PAGE = [Depends(_require_review_page)]


@router.get("")
def get_queue_summary(state: CurrentState) -> QueueSummary:
    """Return the number of items in each queue."""
    session = state.session
    has_candidates = any(manifest.facts["species"] for manifest in session.snapshot.list_manifests("species_gallery"))
    return QueueSummary(
        counts=queues.count_queue_items(session),
        has_candidates=has_candidates,
        parts=session.lake.settings.training.parts,
    )


@router.post("/refresh", status_code=202)
def refresh_candidates(service: CurrentService, tasks: BackgroundTasks) -> None:
    """Re-identify old batches with the latest labels, in the background. The review page calls this when it loads."""
    tasks.add_task(_refresh_unless_running, service.lake)


@router.get("/queues/{queue}")
def get_queue_page(
    queue: QueueName,
    service: CurrentService,
    state: CurrentState,
    offset: Annotated[int, Query(ge=0, le=MAX_INTEGER)] = 0,
    limit: Annotated[int, Query(ge=1, le=20)] = 1,
) -> ReviewPage:
    """Return up to `limit` items of a queue, starting at `offset`."""
    searcher = service.searcher if service.is_searchable else None
    return queues.get_queue_page(state.session, queue, offset, limit, searcher)


@router.post("/grid")
def get_next_grid(
    passed: Annotated[dict[ShortText, list[ShortText]], Body(embed=True, default_factory=dict)], state: CurrentState
) -> ReviewPage:
    """Return the next grid of look-alikes. `passed` maps the crop ids to show last to their excluded species."""
    return state.grids.build_next_page(passed)


@router.get("/names")
def complete_name(
    state: CurrentState, typed: Annotated[str, Query(max_length=200)] = ""
) -> list[completion.NameCompletion]:
    """Return the names that complete `typed`, or of which it may be a misspelling."""
    return completion.complete_name(state.session, typed)


@router.get("/frames/{picture_id}")
def get_frame_details(
    picture_id: str, state: CurrentState, frame_ms: Annotated[int, Query(ge=0, le=MAX_INTEGER)] = 0
) -> frames.FrameDetails:
    """Return a frame's boxes, their labels, and the authors of those labels."""
    if details := frames.get_frame_details(state.session, picture_id, frame_ms):
        return details
    raise HTTPException(404, "The lake has no such frame, or a person is in it.")


@router.post("/label")
def submit_labels(request: LabelRequest, state: CurrentState, observer: Observer) -> ActionReceipt:
    """Label, reject or keep boxes and frames."""
    return ActionReceipt(action=actions.submit_labels(state.session, request, observer))


@router.post("/check")
def mark_checked(
    queue: Annotated[Literal["static", "boxless"], Body()],
    targets: Annotated[list[TargetPayload], Body(min_length=1, max_length=queues.MAX_TILES)],
    state: CurrentState,
    observer: Observer,
) -> ActionReceipt:
    """Confirm a static object, or accept a label without a box."""
    return ActionReceipt(action=actions.mark_checked(state.session, queue, targets, observer))


@router.post("/pair")
def submit_pair_decision(
    first: TargetPayload, second: TargetPayload, same: Annotated[bool, Body()], state: CurrentState, observer: Observer
) -> ActionReceipt:
    """Record whether two crops are duplicates."""
    return ActionReceipt(action=actions.submit_pair_decision(state.session, first, second, same, observer))


@router.post("/spelling")
def submit_spelling_rule(
    written: Annotated[ShortText, Body()], means: Annotated[ShortText, Body()], state: CurrentState, observer: Observer
) -> ActionReceipt:
    """Record that the name `written` stands for `means`. If the two are equal, it is a species of its own."""
    return ActionReceipt(action=actions.submit_spelling_rule(state.session, written, means, observer))


@router.post(
    "/people/reveal", dependencies=_REQUIRES_REVIEW_PAGE, response_class=Response, responses=media.JPEG_RESPONSES
)
def reveal_frame(
    picture_id: PictureId,
    service: CurrentService,
    observer: Observer,
    frame_ms: Annotated[int, Body(ge=0, le=MAX_INTEGER)] = 0,
) -> Response:
    """Return one frame of a withheld picture to a named reviewer. The picture stays withheld."""
    if not observer:
        raise HTTPException(403, "A withheld picture is revealed only to a named reviewer. Send X-Observer.")
    response = media.render_frame(service, picture_id, frame_ms, REVEALED_FRAME_SIZE)
    log.warning("%s revealed the picture %s for review.", observer, picture_id)
    return response


@router.post("/people/clear", dependencies=_REQUIRES_REVIEW_PAGE)
def clear_picture(
    picture_id: PictureId, evidence_keys: Annotated[list[str], Body()], state: CurrentState, observer: Observer
) -> ActionReceipt:
    """Record that a withheld picture contains no person. `evidence_keys` come from its item in the queue `people`."""
    return ActionReceipt(action=people.clear_picture(state.session, picture_id, observer, evidence_keys))


@router.post("/people/confirm", dependencies=_REQUIRES_REVIEW_PAGE)
def confirm_person(picture_id: PictureId, state: CurrentState, observer: Observer) -> ActionReceipt:
    """Record that a picture contains a person, which withholds it and removes it from the queue `people`."""
    return ActionReceipt(action=people.confirm_person(state.session, picture_id, observer))


@router.post("/undo", status_code=204)
def undo_action(
    service: CurrentService,
    observer: Observer,
    action: Annotated[int | None, Body(embed=True, ge=1, le=MAX_INTEGER)] = None,
) -> None:
    """Retract the observer's action with the id `action`, by default their latest."""
    annotations.undo_action(service.lake, observer, action)


def _refresh_unless_running(lake: Lake) -> None:
    if _refresh_lock.acquire(blocking=False):
        try:
            refresh_identifications(lake)
        except VsfgError as error:
            log.warning("Re-identification failed, so old batches keep their earlier candidates. %s", error)
        finally:
            _refresh_lock.release()
