"""Routes that download redacted exports, which omit people and hide sensitive locations."""

import json
import shutil
import tempfile
import threading
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from vsfg_pipeline.config.words import ExportFormat
from vsfg_pipeline.formats.exporter import export_lake
from vsfg_pipeline.web.service import CurrentService

router = APIRouter(prefix="/api/exports", tags=["overview"])
_export_lock = threading.Lock()


@router.post("/{format_name}", response_class=FileResponse)
def download_export(format_name: ExportFormat, service: CurrentService) -> FileResponse:
    """Return the file that `vsfg export` writes. The header `X-Notes` holds its notes as percent-encoded JSON."""
    if not _export_lock.acquire(blocking=False):
        raise HTTPException(429, "Another export is being written. Try again when it is done.", {"Retry-After": "10"})
    directory = Path(tempfile.mkdtemp(prefix="vsfg-export-"))
    try:
        service.refresh_predictions()
        destination = directory / "camtrap-dp.zip" if format_name == "camtrap-dp" else directory
        result = export_lake(service.lake, format_name, destination, refresh_predictions=False)
    except BaseException:
        shutil.rmtree(directory)
        raise
    finally:
        _export_lock.release()
    return FileResponse(
        result.path,
        filename=result.path.name,
        headers={"X-Notes": quote(json.dumps(result.notes))},
        background=BackgroundTask(shutil.rmtree, directory),
    )
