"""Routes for the HTML pages. Each renders shell.html, which loads the script and stylesheet named after the page."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vsfg_pipeline.config.words import WordSettings
from vsfg_pipeline.web.middleware import get_cookie_name, is_valid_token
from vsfg_pipeline.web.service import CurrentService

COOKIE_MAX_AGE_SECONDS = 365 * 24 * 3600
router = APIRouter(include_in_schema=False)
_templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)


def _render_page(page: str, words: WordSettings, status_code: int = 200) -> HTMLResponse:
    return HTMLResponse(_templates.get_template("shell.html").render(page=page, words=words), status_code)


def render_sign_in_page() -> HTMLResponse:
    """Render the sign-in page with the default `words`, because unauthenticated clients can see it."""
    return _render_page("sign-in", WordSettings(), 401)


@router.get("/")
async def redirect_to_first_page(service: CurrentService) -> RedirectResponse:
    return RedirectResponse(f"/{service.lake.settings.words.pages[0]}")


@router.get("/review")
@router.get("/search")
@router.get("/overview")
@router.get("/docs")
async def get_page(request: Request, service: CurrentService) -> HTMLResponse:
    name, words = request.scope["path"].strip("/"), service.lake.settings.words
    if name not in (*words.pages, "docs"):
        raise HTTPException(404, f"This workspace does not offer the {name} page. See the setting words.pages.")
    return _render_page(name, words)


@router.post("/sign-in", status_code=204)
async def sign_in(token: Annotated[str, Body(embed=True)], request: Request, response: Response) -> None:
    if expected_token := request.app.state.token:
        if not is_valid_token(token.strip(), expected_token):
            raise HTTPException(403, "That is not the token. `vsfg serve` prints it when it starts.")
        response.set_cookie(
            get_cookie_name(expected_token), expected_token, COOKIE_MAX_AGE_SECONDS, httponly=True, samesite="lax"
        )
