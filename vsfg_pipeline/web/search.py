"""Routes for search and for the health check."""

from base64 import b64encode
from typing import Annotated, Any

import fastapi
from fastapi import APIRouter, HTTPException, Request, Response, UploadFile
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from vsfg_pipeline.api import build_query
from vsfg_pipeline.config import weights
from vsfg_pipeline.search.answers import Answer, PartPoint
from vsfg_pipeline.search.queries import MAX_RESULTS, MAX_TEXT_LENGTH
from vsfg_pipeline.stages.ingest.decoding.photos import read_photo
from vsfg_pipeline.utils.errors import UnreadableFileError
from vsfg_pipeline.web import media
from vsfg_pipeline.web.forms import MULTIPART, SearchOptionsForm, SubjectForm, get_upload_name, read_upload
from vsfg_pipeline.web.service import CurrentService, Service

PREVIEW_SIZE = 1600
router = APIRouter(tags=["search"])
_STATUS_BY_ERROR_KIND = {"unreadable": 422, "not found": 404, "invalid": 422, "unavailable": 409}

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    413: {"description": "The upload has too many bytes or pixels."},
    429: {"description": "The queue is full. `Retry-After` gives the seconds to wait."},
    503: {"description": "Nothing is searchable yet."},
}


class SearchForm(SearchOptionsForm, SubjectForm):
    text: str | None = Field(None, max_length=MAX_TEXT_LENGTH)
    """A description, instead of `image`."""


class Health(BaseModel):
    status: str = "ok"
    crops: int = 0
    """The number of searchable crops, which is 0 until the first run."""
    generation: str | None = None
    queued: int
    problem: str | None
    """The error that kept the newest settings or index from loading."""


class PartsResponse(BaseModel):
    image: str
    """The crop, as a data URL."""
    points: dict[str, PartPoint]


@router.post("/search", responses=ERROR_RESPONSES | {415: {"description": "The upload is not a photo."}})
async def search(
    form: Annotated[SearchForm, MULTIPART],
    request: Request,
    service: CurrentService,
    k: Annotated[int | None, fastapi.Query(ge=0, le=MAX_RESULTS, description="Overrides the form field `k`.")] = None,
) -> Answer:
    """Return candidate species and similar photos, as `vsfg search --json` does. Only `image` is needed."""
    if len((await request.form()).getlist("image")) > 1:
        raise HTTPException(422, "Send one image here, or several as `images` to /jobs.")
    if sum(value is not None for value in (form.image, form.crop_id, form.text)) != 1:
        raise HTTPException(422, "Send exactly one of the form fields `image` (a photo), `crop_id` and `text`.")
    with service.batcher.reserve_slot(service.lake.settings.service.queue):
        options: dict[str, Any] = form.to_query_fields(service.lake.settings) | ({} if k is None else {"k": k})
        query = build_query(**await _read_subject_fields(form, service), text=form.text, **options)
        answer = await service.batcher.submit(service.searcher.search, query)
    if answer.error:
        raise HTTPException(
            _STATUS_BY_ERROR_KIND[answer.error_kind or "invalid"], f"{answer.query[:255]}: {answer.error}"
        )
    return answer


@router.post("/search/parts", responses=ERROR_RESPONSES)
async def locate_parts(form: Annotated[SubjectForm, MULTIPART], service: CurrentService) -> PartsResponse:
    """Return a subject's crop and its part locations, normalized to 0..1 of the crop."""
    searcher = service.searcher
    with service.batcher.reserve_slot(service.lake.settings.service.queue):
        filters = {"people": service.lake.settings.service.show_people}
        query = build_query(**await _read_subject_fields(form, service), filters=filters)
        if query.crop_id:
            await run_in_threadpool(media.get_crop_row, service, query.crop_id)
        parts = await service.batcher.submit(lambda queries: list(map(searcher.get_parts, queries)), query)
    return PartsResponse(image=f"data:image/jpeg;base64,{b64encode(parts.crop).decode()}", points=parts.points)


@router.post("/search/preview", response_class=Response, responses=media.JPEG_RESPONSES)
async def render_preview(image: UploadFile, service: CurrentService) -> Response:
    """Convert an upload to an upright JPEG, for formats that browsers cannot display, such as HEIC and TIFF."""
    settings = service.lake.settings

    def convert_to_jpeg(uploads: list[UploadFile]) -> list[bytes]:
        photos = (read_photo(read_upload(upload, settings), PREVIEW_SIZE, settings.limits) for upload in uploads)
        return [media.encode_jpeg(photo.image, PREVIEW_SIZE) for photo in photos]

    with service.batcher.reserve_slot(settings.service.queue):
        try:
            return Response(await service.batcher.submit(convert_to_jpeg, image), media_type="image/jpeg")
        except UnreadableFileError as error:
            raise HTTPException(422, f"{get_upload_name(image)}: {error}") from error


@router.get("/search/choices")
def get_search_choices(service: CurrentService) -> dict[str, Any]:
    """Return the values that each filter accepts, and the search features that are enabled."""
    searcher, settings = service.searcher, service.lake.settings
    return {
        "filters": searcher.list_filter_choices(),
        "species": searcher.species,
        "crops": searcher.size,
        "by_description": searcher.supports_descriptions,
        "show_people": settings.service.show_people,
        "detects": weights.classify_weights(settings.detector.weights) != "none",
        "reranks": settings.search.rerank_margin > 0,
    }


@router.get("/health")
def get_health(service: CurrentService) -> Health:
    """Return 200 whenever the service is running, even in an empty workspace."""
    health = Health(queued=service.batcher.admitted_count, problem=service.problem)
    if service.is_searchable:
        searcher = service.searcher
        health.crops, health.generation = searcher.size, searcher.generation
    return health


async def _read_subject_fields(form: SubjectForm, service: Service) -> dict[str, Any]:
    box = form.box and tuple(map(float, form.box.split(",")))
    fields: dict[str, Any] = {"photo": None, "crop_id": form.crop_id, "box": box}
    if form.image:
        photo = await run_in_threadpool(read_upload, form.image, service.lake.settings)
        fields |= {"photo": photo, "name": get_upload_name(form.image)}
    return fields
