"""Routes for asynchronous search jobs with several photos.

Jobs run one at a time and submit MAX_BATCH_SIZE photos at once, so that single searches keep a low latency.
"""

import asyncio
import logging
import secrets
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Request, Response, UploadFile
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from vsfg_pipeline.api import build_query
from vsfg_pipeline.config.settings import Settings
from vsfg_pipeline.search.answers import Answer
from vsfg_pipeline.search.queries import Query
from vsfg_pipeline.web.batching import MAX_BATCH_SIZE
from vsfg_pipeline.web.forms import MULTIPART, SearchOptionsForm, get_upload_name, validate_upload
from vsfg_pipeline.web.search import ERROR_RESPONSES
from vsfg_pipeline.web.service import CurrentService, Service

MAX_PENDING_JOBS = 4
MAX_FINISHED_JOBS = 20
router = APIRouter(prefix="/jobs", tags=["jobs"])
log = logging.getLogger(__name__)


class JobForm(SearchOptionsForm):
    images: list[UploadFile]
    k: int = Field(5, ge=0, le=100)
    """The number of similar photos to return for each image."""


class SearchJob(BaseModel):
    id: str
    status: Literal["queued", "running", "done", "failed"] = "queued"
    total: int
    answers: list[Answer] = []
    """The answers so far, in upload order and from one generation. The answer for an unreadable photo has `error`."""


class SearchJobQueue:
    """Stores and runs search jobs. Not thread-safe: use it only from the event loop."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._jobs: dict[str, SearchJob] = {}
        self._finish_times: dict[str, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._run_lock = asyncio.Lock()

    def get_job(self, job_id: str) -> SearchJob:
        self._delete_expired_jobs()
        if job_id not in self._jobs:
            raise HTTPException(404, f"The job {job_id[:40]!r} does not exist or has expired. Send its photos again.")
        return self._jobs[job_id]

    async def start_job(self, form: JobForm) -> SearchJob:
        pending_jobs = [job for job in self._jobs.values() if job.id not in self._finish_times]
        if len(pending_jobs) >= MAX_PENDING_JOBS:
            raise self._service.batcher.build_busy_error(pending_jobs[0].total - len(pending_jobs[0].answers))
        job = SearchJob(id=secrets.token_hex(16), total=len(form.images))
        directory = TemporaryDirectory(prefix="vsfg-job-")
        self._jobs[job.id] = job
        try:
            queries = await run_in_threadpool(_spool_uploads, form, Path(directory.name), self._service.lake.settings)
        except BaseException:
            del self._jobs[job.id]
            directory.cleanup()
            raise
        self._tasks.add(task := asyncio.create_task(self._run_job(job, queries, directory)))
        task.add_done_callback(self._tasks.discard)
        return job

    async def _run_job(self, job: SearchJob, queries: list[Query], directory: TemporaryDirectory[str]) -> None:
        batcher = self._service.batcher
        try:
            with directory:
                async with self._run_lock:
                    job.status, search = "running", self._service.searcher.search
                    for start in range(0, len(queries), MAX_BATCH_SIZE):
                        chunk = queries[start : start + MAX_BATCH_SIZE]
                        job.answers += await asyncio.gather(*(batcher.submit(search, query) for query in chunk))
            job.status = "done"
        except Exception:
            log.exception("Job %s failed.", job.id)
            job.status = "failed"
        self._finish_times[job.id] = time.monotonic()
        self._delete_expired_jobs()

    def _delete_expired_jobs(self) -> None:
        cutoff = time.monotonic() - 60 * self._service.lake.settings.service.job_minutes
        for job_id, finish_time in list(self._finish_times.items()):
            if finish_time < cutoff or len(self._finish_times) > MAX_FINISHED_JOBS:
                del self._finish_times[job_id], self._jobs[job_id]


def _spool_uploads(form: JobForm, directory: Path, settings: Settings) -> list[Query]:
    """Write each upload to `directory`, so that pending jobs hold no photo in memory, and return their queries."""
    queries = []
    for index, upload in enumerate(form.images):
        with (path := directory / str(index)).open("wb") as file:
            shutil.copyfileobj(upload.file, file)
        validate_upload(upload, path, settings)
        queries.append(build_query(photo=path, name=get_upload_name(upload), **form.to_query_fields(settings)))
    return queries


@router.post("", status_code=202, responses=ERROR_RESPONSES)
async def start_job(
    form: Annotated[JobForm, MULTIPART], request: Request, response: Response, service: CurrentService
) -> SearchJob:
    """Search with every photo in `images`. Poll the URL in the `Location` header until `status` is `done`."""
    if len(form.images) > (max_photos := service.lake.settings.service.job_photos):
        raise HTTPException(413, f"A job takes at most {max_photos} photos. Send fewer, or raise service.job_photos.")
    service.require_searcher()
    job: SearchJob = await request.app.state.jobs.start_job(form)
    response.headers["Location"] = f"/jobs/{job.id}"
    return job


@router.get("/{job_id}")
async def poll_job(job_id: str, request: Request) -> SearchJob:
    """Return a job's progress and answers. A job expires `service.job_minutes` after it finishes."""
    job: SearchJob = request.app.state.jobs.get_job(job_id)
    return job
