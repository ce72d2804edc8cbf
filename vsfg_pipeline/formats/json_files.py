"""Read, validate and write the JSON formats."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, ValidationError

from vsfg_pipeline.utils.errors import VsfgError

MAX_MEGABYTES = 500
_WRITE_CHUNK_SIZE = 10_000
ModelT = TypeVar("ModelT", bound=BaseModel)


class ExtensibleModel(BaseModel):
    """A JSON object that may have unrecognized fields, and whose ids may be numbers or strings."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, allow_inf_nan=False)

    @property
    def extra_fields(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def check_size(name: object, size: int) -> None:
    if size > MAX_MEGABYTES * 1e6:
        raise VsfgError(f"{name} is over {MAX_MEGABYTES} MB. Split it, for example by deployment or by year.")


def read_bytes(path: Path) -> bytes:
    try:
        check_size(path, path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise VsfgError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


def decode_text(data: bytes, name: object, encoding: str | None) -> str:
    try:
        return data.decode(encoding or "utf-8").removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise VsfgError(
            f"{name} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding: --encoding cp1252."
        ) from error


def parse_json(data: bytes, name: object, encoding: str | None) -> Any:
    """Parse `data`, reading non-finite numbers as null and lone surrogates as '?'.

    Python's JSON writers emit both, and the databases store neither.
    """
    text = unicodedata.normalize("NFC", decode_text(data, name, encoding))
    try:
        document = json.loads(text, parse_float=_parse_finite_float, parse_constant=_parse_finite_float)
        if re.search(r"\\u[dD][89a-fA-F]", text):
            return json.loads(json.dumps(document, ensure_ascii=False).encode(errors="replace"))
        return document
    except (ValueError, RecursionError) as error:
        raise VsfgError(f"{name} is not valid JSON: {error}. Correct it, or export it again.") from error


def _parse_finite_float(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def validate_model(model: type[ModelT], value: object, location: str) -> ModelT:
    """Return `value` as a `model`, or raise a VsfgError that names `location` and the first invalid field."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        if first_error["type"] == "missing":
            raise VsfgError(f"{location} has no '{field}'.") from error
        description = f"has {first_error['input']!r:.80} for '{field}'" if field else "is not valid"
        reason = "Input should be an object" if first_error["type"] == "model_type" else first_error["msg"]
        raise VsfgError(f"{location} {description}. {reason.removeprefix('Value error, ')}.") from error


def write_json(path: Path, header: Mapping[str, Any], arrays: Mapping[str, pa.ChunkedArray]) -> None:
    """Write the fields of `header`, then `arrays`, whose elements are serialized JSON objects, one per line."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(json.dumps(header, indent=1, ensure_ascii=False).removesuffix("\n}"))
        for name, objects in arrays.items():
            file.write(f',\n "{name}": [\n')
            for start in range(0, len(objects), _WRITE_CHUNK_SIZE):
                file.write(",\n" * bool(start) + ",\n".join(objects[start : start + _WRITE_CHUNK_SIZE].to_pylist()))
            file.write("\n ]")
        file.write("\n}\n")
