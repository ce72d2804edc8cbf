"""Assemble the FastAPI application: routers, static files, middleware and exception handlers."""

import mimetypes
import sqlite3
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.utils.errors import VsfgError, is_disk_full
from vsfg_pipeline.web import exports, jobs, media, overview, pages, review, search
from vsfg_pipeline.web.middleware import SecurityMiddleware
from vsfg_pipeline.web.service import Service
from vsfg_pipeline.web.usage import UsageLog

ROUTERS = (search, jobs, media, review, overview, exports, pages)

mimetypes.add_type("text/javascript", ".js")  # The Windows registry may map .js to text/plain, which browsers refuse.


def create_app(lake: Lake, token: str | None = None, on_ready: Callable[[], None] = lambda: None) -> FastAPI:
    """Create the app. Without `token` it serves only loopback host names. `on_ready` is called after model warm-up."""
    service = Service(lake)

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        stop_event = threading.Event()
        await run_in_threadpool(service.refresh)
        threading.Thread(target=service.poll_for_changes, args=[stop_event], daemon=True).start()
        on_ready()
        yield
        stop_event.set()
        service.batcher.close()

    app = FastAPI(
        title="vsfg",
        summary="Search and review a workspace. An error is a 4xx or 5xx response with its message in `detail`.",
        version=version("vsfg"),
        lifespan=manage_lifespan,
        docs_url=None,
        redoc_url=None,
    )
    app.state.service, app.state.token = service, token
    app.state.jobs, app.state.usage = jobs.SearchJobQueue(service), UsageLog(lake.layout)
    for module in ROUTERS:
        app.include_router(module.router)
    app.mount("/static/swagger", StaticFiles(packages=[("fastapi_offline", "static")]))
    app.mount("/static", StaticFiles(packages=[("vsfg_pipeline.web", "static")]))
    app.add_middleware(
        SecurityMiddleware,
        token=token,
        get_settings=lambda: service.lake.settings.service,
        render_sign_in_page=pages.render_sign_in_page,
    )

    @app.exception_handler(VsfgError)
    async def handle_user_error(request: Request, error: VsfgError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 400)

    @app.exception_handler(sqlite3.OperationalError)
    async def handle_disk_full(request: Request, error: sqlite3.OperationalError) -> JSONResponse:
        if not is_disk_full(error):
            raise error
        return JSONResponse({"detail": "That was not saved: the disk is full. Free some space, and try again."}, 507)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
        messages = [f"{'.'.join(map(str, issue['loc'][1:])) or 'body'}: {issue['msg']}." for issue in error.errors()]
        return JSONResponse({"detail": " ".join(messages[:5])}, 422)

    return app
