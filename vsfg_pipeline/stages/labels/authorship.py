"""Decides whether a model or a person made an identification, for every imported format."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.sheets.cells import is_missing, parse_number
from vsfg_pipeline.utils.sheets.reader import normalize_header

# Field names are matched as `normalize_header` normalizes them.
_VERIFIED_FIELD = re.compile(r"(is|human|manually|expert|user)?(verified|validated|reviewed|confirmed)|manuallychecked")
_PREDICTED_FIELD = re.compile(r"(is)?(predicted|prediction)")
_AUTHOR_FIELD = re.compile(
    r"(identified|classified|labell?ed|annotated|determined)by|annotator|labell?er|observer|classifier"
    r"|(classification|identification|label|id|annotation)?(method|source)|modelname|aimodel"
)
_MODEL_PREFIX = r"(ai|cv|ml|md|model|machine|auto|pred|predicted|prediction|classifier|speciesnet|top1?)"
_SCORE = r"(conf|confidence|score|prob|probability|confidencescore)"
_PLAIN_SCORE_FIELD = re.compile(rf"(species|label|id|identification|class)?{_SCORE}(pct|percent|1)?")
_MODEL_SCORE_FIELD = re.compile(
    rf"({_MODEL_PREFIX}|det|detector|detection|cls|classification|max|maxdetection|aiclassification){_SCORE}1?"
)
_PREDICTED_NAME_FIELD = re.compile(
    rf"prediction|top1|{_MODEL_PREFIX}(classification)?(species|label|class|name|taxon|commonname|prediction)"
)
_MODEL_AUTHOR = re.compile(
    r"^(ai|cv|ml|auto)$|\b(machine|computer ?vision|models?|classifier|algorithm|automat(ic|ically|ed)|predict\w+"
    r"|artificial intelligence|(ai|auto) ?(tags?|keywords?|generated))\b"
    r"|megadetector|speciesnet|addax ?ai|ecoassist|deepfaune|birdnet|bioclip|\byolo(v?\d|\b)"
)
_PERSON_AUTHORS = {"human", "manual", "manually", "person", "expert", "observer", "user"}
_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "x", "wahr", "vrai", "waar", "verdadero", "ja"], True)
_BOOLEANS |= dict.fromkeys(["verified", "validated", "reviewed", "confirmed"], True)
_BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "falsch", "faux", "onwaar", "falso", "nein"], False)
_BOOLEANS |= dict.fromkeys(["unverified", "not verified", "unreviewed", "unconfirmed", "pending"], False)
_MAX_RATING = 10  # Integer scores up to this value are a person's rating, such as 3 out of 5.


def explain_prediction(fields: Mapping[str, object], model_evidence: str | None = None) -> str | None:
    """Return why the identification with these `fields` is a model's, or None if a person made or verified it.

    `model_evidence` is the format's own reason to assume a model, such as a score. An explicit flag or author in
    `fields` takes precedence over it.
    """
    texts = {name: str(value).strip() for name, value in fields.items() if value is not None}
    verified, predicted, authors = (
        {name: text for name, text in texts.items() if pattern.fullmatch(normalize_header(name))}
        for pattern in (_VERIFIED_FIELD, _PREDICTED_FIELD, _AUTHOR_FIELD)
    )
    if _filter_flags(verified, True) or _filter_flags(predicted, False):
        return None
    if evidence := _filter_flags(predicted, True) or [name for name in authors if is_model_name(authors[name])]:
        return f"{evidence[0]} is {texts[evidence[0]]!r}"
    if any(author.casefold() in _PERSON_AUTHORS for author in authors.values()):
        return None
    return next((f"{name} is {texts[name]!r}" for name in _filter_flags(verified, False)), model_evidence)


def is_model_name(author: str) -> bool:
    """Return whether `author` names a model. A survey method such as "automatic camera" does not."""
    text = re.sub(r"[\W_]+", " ", author.casefold()).strip()
    return bool(_MODEL_AUTHOR.search(re.sub(r"automat\w+ (camera|trail|trigger)", "", text)))


def parse_score(text: str) -> float | None:
    """Return a probability or a percentage as 0..1, or None if `text` is neither."""
    with suppress(VsfgError):
        number = parse_number(text.removesuffix("%"))
        if 0 <= number <= 100:
            return number / 100 if number > 1 or text.endswith("%") else number
    return None


class TableAuthorship:
    """Applies `explain_prediction` to a table, where a column's meaning depends on all of its values."""

    def __init__(self, name_header: str, rows: Iterable[Mapping[str, str]]) -> None:
        """`name_header` is the species column's header. `rows` hold the non-empty cells of unrecognized columns."""
        columns: dict[str, set[str]] = {}
        for row in rows:
            for header, text in row.items():
                columns.setdefault(header, set()).add(text)
        keys = {header: normalize_header(header) for header in columns}
        self._predicted_header = name_header if _PREDICTED_NAME_FIELD.fullmatch(normalize_header(name_header)) else None
        # vsfg's export writes predictions to their own columns, and repeats other files' fields beside its labels.
        self._is_own_export = "vsfgstatus" in keys.values()
        self._verified_headers = [
            header
            for header, texts in columns.items()
            if _VERIFIED_FIELD.fullmatch(keys[header]) and any(_BOOLEANS.get(text.casefold()) for text in texts)
        ]
        self.score_headers = [header for header, texts in columns.items() if _is_score_column(keys[header], texts)]
        self._has_prediction_column = any(map(_PREDICTED_NAME_FIELD.fullmatch, keys.values()))

    @property
    def is_model_output(self) -> bool:
        return bool(self.score_headers) and not self._is_own_export

    def explain_row(self, cells: Mapping[str, str]) -> str | None:
        """Return why the row `cells` is a prediction, or None if it is a label."""
        if self._predicted_header:
            return explain_prediction({} if self._is_own_export else cells, f"its column is {self._predicted_header}")
        if self._is_own_export:
            return None
        # A score beside a separate column of predictions belongs to that column.
        headers = [] if self._has_prediction_column else self.score_headers
        if any(normalize_header(header) == "identifiedby" and not is_missing(text) for header, text in cells.items()):
            headers = [header for header in headers if normalize_header(header) != "cvconfidence"]  # Wildlife Insights.
        evidence = [f"{name} is {cells[name]}" for name in headers if parse_score(cells.get(name, "")) is not None]
        evidence += [f"{name} is empty" for name in self._verified_headers if is_missing(cells.get(name, ""))]
        return explain_prediction(cells, next(iter(evidence), None))


def _filter_flags(fields: Mapping[str, str], expected: bool) -> list[str]:
    return [name for name, text in fields.items() if _BOOLEANS.get(text.casefold()) is expected]


def _is_score_column(key: str, texts: Iterable[str]) -> bool:
    scores = (text for text in texts if parse_score(text) is not None)
    if _MODEL_SCORE_FIELD.fullmatch(key):
        return any(scores)
    return bool(_PLAIN_SCORE_FIELD.fullmatch(key)) and any(
        not text.isdecimal() or int(text) > _MAX_RATING for text in scores
    )
