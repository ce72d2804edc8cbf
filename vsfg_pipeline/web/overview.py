"""Routes for the overview page, model reports and the usage log."""

import re
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import HTMLResponse

from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.lake.manifests import read_manifest
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import ModelCard
from vsfg_pipeline.stages.labels.privacy import read_privacy
from vsfg_pipeline.stages.training.evaluation import RARITY_MIN_GROUPS
from vsfg_pipeline.web import observation_summary
from vsfg_pipeline.web.last_run import LastRun, summarize_last_run
from vsfg_pipeline.web.service import CurrentService
from vsfg_pipeline.web.usage import UsageEvent, UsageLog

router = APIRouter(tags=["overview"])
_THUMBNAIL_PATTERN = re.compile(r'<img (?:[^>]*data-picture-id="([^"]*)")?[^>]*>')
# A report has inline styles and data-URL images. Scripts are forbidden.
_REPORT_CONTENT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_RARE_SPECIES_QUERY = "SELECT species FROM species_gallery.members GROUP BY ALL HAVING count(DISTINCT group_id) < ?"


@router.get("/api/overview/run")
def get_last_run(service: CurrentService) -> LastRun:
    """Return the last run's outcome and problems."""
    return summarize_last_run(service.lake, service.problem)


@router.get("/api/overview/stations")
def get_station_summary(service: CurrentService) -> dict[str, Any]:
    """Return visits by station and species, with camera-days and unreviewed counts, as of the last run."""
    service.refresh_predictions()
    with service.lock_snapshot() as snapshot:
        return observation_summary.summarize_by_station(snapshot)


@router.get("/api/overview/timeline")
def get_timeline(service: CurrentService, station: str | None = None, species: str | None = None) -> dict[str, Any]:
    """Return visits and camera-days by day, week, month or year."""
    service.refresh_predictions()
    with service.lock_snapshot() as snapshot:
        return observation_summary.summarize_over_time(snapshot, station, species)


@router.get("/api/overview/model")
def get_model_summary(service: CurrentService) -> dict[str, Any]:
    """Return the model that search uses, and the newest trained model if it is a different one."""
    lake = service.lake
    catalog, cards = read_manifest(lake.layout, "search_catalog"), registry.list_cards(lake)
    in_use = ModelCard(**catalog.facts["card"]) if catalog else registry.get_serving_model(lake)
    in_use = next((card for card in cards if card.id == in_use.id), in_use)
    newest = cards[-1] if cards[1:] and cards[-1].id != in_use.id else None
    return {"in_use": _describe_model(lake, in_use), "newest": newest and _describe_model(lake, newest)}


@router.get("/reports/{model_id}", response_class=HTMLResponse)
def get_model_report(model_id: str, service: CurrentService) -> HTMLResponse:
    """Return a model's HTML evaluation report, without the thumbnails of pictures that are now withheld."""
    is_registered = any(card.id == model_id for card in registry.list_cards(service.lake))
    if not is_registered or not (path := _find_report(service.lake, model_id)):
        raise HTTPException(404, f"The model {model_id[:80]!r} has no report. `vsfg evaluate` writes one.")
    withheld = {} if service.lake.settings.service.show_people else read_privacy(service.lake).withheld
    page = path.read_text(encoding="utf-8")
    if withheld:  # A thumbnail of an older report has no picture id, so it could be any withheld picture.
        page = _THUMBNAIL_PATTERN.sub(lambda tag: tag[0] if tag[1] and tag[1] not in withheld else "", page)
    return HTMLResponse(page, headers={"Content-Security-Policy": _REPORT_CONTENT_POLICY})


@router.post("/api/usage", status_code=204)
def record_usage(event: UsageEvent, request: Request, service: CurrentService) -> None:
    """Log that results or candidates were shown, clicked or accepted. The search page calls this itself."""
    request.app.state.usage.record_event(event, service.lake.settings.service.usage_days)


@router.get("/api/usage")
def get_usage_summary(request: Request, service: CurrentService) -> dict[str, Any]:
    """Return click-through by rank, conversion, and coverage of rare species."""
    with service.lock_snapshot() as snapshot:
        rare_species = set(snapshot.query(_RARE_SPECIES_QUERY, [RARITY_MIN_GROUPS["middling"]])[0].to_pylist())
    usage_log: UsageLog = request.app.state.usage
    summary = usage_log.summarize(rare_species, service.lake.settings.service.usage_days)
    return summary | {"rare_below": RARITY_MIN_GROUPS["middling"]}


def _describe_model(lake: Lake, card: ModelCard) -> dict[str, Any]:
    return card.model_dump(include={"id", "kind", "created", "scores"}) | {
        "encoder": card.backbone.name,
        "species": len(card.species),
        "verdict": lake.store.get_record(registry.PROMOTION_DECISION_RECORD, card.id),
        "report": _find_report(lake, card.id) and f"/reports/{card.id}",
    }


def _find_report(lake: Lake, model_id: str) -> Path | None:
    """Return the training report, which is the source of the card's scores, or else a report of `vsfg evaluate`."""
    paths = (lake.layout.reports / f"{model_id}{suffix}.html" for suffix in ("", "-lake", "-folder"))
    return next((path for path in paths if path.is_file()), None)
