"""The `search` command."""

import sys
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vsfg_pipeline.cli.context import JsonOption, open_lake, print_json
from vsfg_pipeline.utils.errors import VsfgError

if TYPE_CHECKING:
    from vsfg_pipeline.config.settings import Settings
    from vsfg_pipeline.lake.lake import Lake
    from vsfg_pipeline.search.answers import Answer, SearchResult
    from vsfg_pipeline.search.queries import Query

_TIME_FORMATS = ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S"]


def _build_filter_option(field: str) -> Any:
    return typer.Option(metavar="NAME", help=f"Only results of this {field}. Repeat it for several.")


def _build_prior_option(field: str) -> Any:
    return typer.Option(metavar="NAME", help=f"The subject's {field}: a prior, not a filter.")


def _build_date_option(direction: str) -> Any:
    return typer.Option(
        formats=_TIME_FORMATS[:1], metavar="YYYY-MM-DD", help=f"Only results from this day or {direction}."
    )


def run_search(
    images: Annotated[list[Path] | None, typer.Argument(metavar="IMAGE...")] = None,
    text: Annotated[str | None, typer.Option(help="Search by description.")] = None,
    crop: Annotated[str | None, typer.Option(metavar="ID", help="Search with a crop of the lake.")] = None,
    box: Annotated[str | None, typer.Option(metavar="X,Y,W,H", help="The subject, in 0..1 of the photo.")] = None,
    k: Annotated[int, typer.Option("-k", metavar="N", min=1, help="How many similar photos.")] = 5,
    species: Annotated[list[str] | None, _build_filter_option("confirmed species")] = None,
    station: Annotated[list[str] | None, _build_filter_option("station")] = None,
    sex: Annotated[list[str] | None, _build_filter_option("sex")] = None,
    age: Annotated[list[str] | None, _build_filter_option("age")] = None,
    season: Annotated[list[str] | None, _build_filter_option("season")] = None,
    since: Annotated[datetime | None, _build_date_option("later")] = None,
    until: Annotated[datetime | None, _build_date_option("earlier")] = None,
    known_sex: Annotated[str | None, _build_prior_option("sex")] = None,
    known_age: Annotated[str | None, _build_prior_option("age")] = None,
    known_season: Annotated[str | None, _build_prior_option("season")] = None,
    known_species: Annotated[str | None, _build_prior_option("species, for search.rerank_margin")] = None,
    at_station: Annotated[str | None, typer.Option(metavar="NAME", help="Where the photo was taken.")] = None,
    at_time: Annotated[
        datetime | None,
        typer.Option(formats=_TIME_FORMATS, metavar="TIME", help="Its time, such as '2025-05-01 06:30'."),
    ] = None,
    context: Annotated[bool, typer.Option(help="Let the visit and the station's history adjust candidates.")] = True,
    parts: Annotated[bool, typer.Option("--parts", help="Also find the body parts that the model knows.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Rank candidate species, and find similar photos.

    A photo that cannot be read is reported separately, and sets the exit status to 1.

    Example: vsfg search bird.jpg -k 10 --station North --known-sex female
    """
    from vsfg_pipeline.api import build_query
    from vsfg_pipeline.stages.labels.values import parse_box
    from vsfg_pipeline.utils.progress import track_progress

    if sum(value is not None for value in (images or None, text, crop)) != 1:
        raise VsfgError("Search with photos, with --text TEXT or with --crop ID, such as `vsfg search photo.jpg`.")
    if at_time and not at_station:
        raise VsfgError("--at-time needs --at-station, since visits and history belong to a station.")
    facets = {"species": species, "station": station, "sex": sex, "age": age, "season": season}
    lake = open_lake()
    options = {
        "box": parse_box(box.split(",")) if box else None,
        "k": k,
        "filters": {name: values or () for name, values in facets.items()}
        | {"since": since, "until": until, "people": lake.settings.service.show_people},
        "known": {"sex": known_sex, "age": known_age, "season": known_season, "species": known_species},
        "station": at_station,
        "taken_at": at_time,
        "context": context,
        "parts": parts,
    }
    queries = [build_query(photo=photo, text=text, crop_id=crop, **options) for photo in images or [None]]  # type: ignore[list-item]

    has_failed, answers = False, _iter_answers(lake, queries)
    is_terminal = sys.stdout.isatty()  # On a terminal, the printed answers show the progress.
    for answer in answers if is_terminal else track_progress(answers, "Searching", len(queries)):
        if answer.error and answer.error_kind != "unreadable":
            raise VsfgError(answer.error)
        if answer.error:
            has_failed = True
            print(f"Error: {answer.query}: {answer.error}", file=sys.stderr)
        if as_json:
            print_json(answer.model_dump(mode="json"))
        elif not answer.error:
            print_answer(answer, lake.settings, by_description=text is not None)
    if has_failed:
        raise typer.Exit(1)


def _iter_answers(lake: "Lake", queries: Sequence["Query"]) -> Iterator["Answer"]:
    from vsfg_pipeline.search.searcher import PHOTO_BATCH_SIZE, Searcher

    searcher = Searcher(lake)
    for start in range(0, len(queries), PHOTO_BATCH_SIZE):
        yield from searcher.search(queries[start : start + PHOTO_BATCH_SIZE])


def print_answer(answer: "Answer", settings: "Settings", by_description: bool = False) -> None:
    print(answer.query)
    if not by_description:
        _print_candidates(answer, settings)
    print("  Similar photos:" if answer.results else "  No searchable crop matches.")
    name_width = max((len(_format_name(result)) for result in answer.results), default=0)
    station_width = max((len(result.station or "") for result in answer.results), default=0)
    for result in answer.results:
        time = f"{result.taken_at:%Y-%m-%d %H:%M}" if result.taken_at and settings.words.times else None
        cells = [_format_name(result).ljust(name_width), (result.station or "").ljust(station_width), time, result.path]
        print(f"    {result.similarity:.2f}  {'  '.join(filter(None, cells))}")


def _print_candidates(answer: "Answer", settings: "Settings") -> None:
    from vsfg_pipeline.config import weights

    words = settings.words
    if answer.box is None and weights.classify_weights(settings.detector.weights) != "none":
        print("  No subject was detected, so the whole photo was searched.")
    for other_box in answer.boxes[1:]:
        print(f"  Another subject is at --box {','.join(map(str, other_box))}")
    print("  Candidates:" if answer.candidates else "  No candidates yet: they come from labelled photos.")
    if answer.unknown:
        print(f"    Unknown: it looks like none of the labelled {words.species_plural}. The nearest are:")
    for candidate in answer.candidates:
        subspecies = f" ({candidate.subspecies})" if candidate.subspecies else ""
        first_record_note = f", new to this {words.station}" if candidate.first_record else ""
        probability = "" if answer.unknown else _format_probability(candidate.probability)
        print(f"    {probability:>4}  {candidate.species}{subspecies}{first_record_note}")
    for adjustment in answer.context:
        print(f"  {adjustment.message}")
    for part, point in answer.parts.items():
        print(f"  The {part} is at {point.x},{point.y}")


def _format_probability(probability: float) -> str:
    return ">99%" if probability > 0.99 else f"{probability:.0%}"


def _format_name(result: "SearchResult") -> str:
    return f"{result.predicted_species} (predicted)" if result.predicted_species else result.taxon or ""


def register_commands(app: typer.Typer) -> None:
    app.command("search")(run_search)
