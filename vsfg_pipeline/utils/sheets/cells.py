"""Parse numbers and dates from spreadsheet cells. An ambiguous value is an error that says how to correct it."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time
from typing import Literal, NamedTuple

from vsfg_pipeline.utils.errors import VsfgError

DateOrder = Literal["dmy", "mdy"]
MAX_FRAME_MS = 10**9  # About eleven days.

_MISSING_VALUES = {"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
_DATE_PATTERN = re.compile(
    r"(\d{1,4}|[a-z]{3,9})[-/.:, ]+(\d{1,2}|[a-z]{3,9})[-/.:, ]+(\d{1,4})(?:[t, ]+(.+))?", re.IGNORECASE
)
_MONTH_NAME_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p")


class ParsedTime(NamedTuple):
    time: datetime
    """Aware only if the text has a UTC offset. Midnight if the text has no time of day."""
    has_clock: bool


def is_missing(text: str) -> bool:
    """Return whether `text` is empty or a missing-value marker, such as R's `NA` or Excel's `#N/A`."""
    return text.strip().casefold() in _MISSING_VALUES


def parse_number(text: str) -> float:
    """Parse a value below 1,000, such as a latitude or a box coordinate. A comma is read as the decimal separator."""
    with suppress(ValueError):
        number = float(unicodedata.normalize("NFKC", text).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        if math.isfinite(number):
            return number
    raise VsfgError(f"{text!r} is not a number. Write it like 0.25.")


def infer_date_order(texts: Iterable[str]) -> DateOrder | None:
    """Return the order implied by unambiguous dates such as 31/01/2024, or None if there are none or they conflict."""
    orders: set[DateOrder] = set()
    for match in filter(None, map(_DATE_PATTERN.fullmatch, texts)):
        first, second = match[1], match[2]
        if first.isdecimal() and second.isdecimal() and len(first) <= 2:
            if int(first) > 12:
                orders.add("dmy")
            if int(second) > 12:
                orders.add("mdy")
    return orders.pop() if len(orders) == 1 else None


def parse_time(text: str, order: DateOrder | None = None) -> ParsedTime:
    """Parse a date with an optional time. `order` comes from `--date-order`, or else from `infer_date_order`."""
    parsed = _parse_normalized_time(unicodedata.normalize("NFKC", text).strip(), order)
    check_year(parsed.time)
    return parsed


def check_year(timestamp: datetime) -> None:
    """Reject placeholder years such as 1 and 9999, which databases write for null and which would inflate effort."""
    if not 1900 <= timestamp.year < 2200:
        raise VsfgError(f"The year {timestamp.year} is outside 1900 to 2199. Correct it, or leave the date empty.")


def _parse_normalized_time(text: str, order: DateOrder | None) -> ParsedTime:
    if match := _DATE_PATTERN.fullmatch(text):
        with suppress(ValueError):
            day = _parse_date(match[1], match[2], match[3], order or infer_date_order([text]), text)
            return ParsedTime(
                datetime.combine(day, _parse_time_of_day(match[4]) if match[4] else time()), bool(match[4])
            )
    elif re.fullmatch(r"\d{5}([.,]\d+)?", text):
        raise VsfgError(f"{text!r} is a spreadsheet's day number. Format the column as dates, like 2024-01-31 18:30.")
    elif re.match(r"(19|20)\d{6}(T|$)", text):
        with suppress(ValueError):
            return ParsedTime(datetime.fromisoformat(text), "T" in text)
    raise VsfgError(f"{text!r} is not a date. Write it like 2024-01-31 or 2024-01-31 18:30.")


def _parse_date(first: str, second: str, third: str, order: DateOrder | None, text: str) -> date:
    joined = f"{first} {second} {third}"
    if not (first + second).isdecimal():
        return _parse_with_formats(joined, [*_MONTH_NAME_FORMATS, "%Y %b %d", "%d %b %y"]).date()
    if len(first) == 4:
        return date(int(first), int(second), int(third))
    if len(third) != 4:
        raise VsfgError(f"{text!r} has no four-digit year. Write it like 2024-01-31.")
    if order is None and int(first) != int(second):
        raise VsfgError(
            f"{text!r} could have the day or the month first. Write it like 2024-01-31, "
            "or pass --date-order dmy or --date-order mdy."
        )
    return _parse_with_formats(joined, ["%m %d %Y" if order == "mdy" else "%d %m %Y"]).date()


def _parse_time_of_day(text: str) -> time:
    text = text.replace(" ", "").upper().replace("UTC", "Z")
    if re.fullmatch(r"\d\d:\d\d[-+:.,\dZ]*", text):
        return time.fromisoformat(text)
    return _parse_with_formats(text, _TIME_FORMATS).time()


def _parse_with_formats(text: str, formats: Iterable[str]) -> datetime:
    for time_format in formats:
        with suppress(ValueError):
            return datetime.strptime(text, time_format)
    raise ValueError(text)
