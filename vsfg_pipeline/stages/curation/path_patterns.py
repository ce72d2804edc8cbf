"""Path patterns, which extract the station and camera from a file's path within its batch."""

import re

from vsfg_pipeline.utils.errors import VsfgError, format_suggestion

PATTERN_FIELDS = ("station", "camera")
_TOKEN_PATTERN = re.compile(r"(\{[^{}]*\}|\*\*/|\*)")
_WILDCARDS = {"*": "[^/]*", "**/": "(?:[^/]+/)*?"}


def validate_pattern(pattern: str) -> None:
    """Raise a VsfgError unless `pattern` has at least one of `PATTERN_FIELDS`, each at most once, and no others."""
    tokens = _TOKEN_PATTERN.split(pattern)
    names = [token[1:-1] for token in tokens[1::2] if token.startswith("{")]
    for name in names:
        if name not in PATTERN_FIELDS:
            raise VsfgError(f"The pattern '{pattern}' has no field '{name}'. {format_suggestion(name, PATTERN_FIELDS)}")
    if not names or len(names) != len(set(names)) or re.search("[{}]", "".join(tokens[::2])):
        raise VsfgError(
            f"The pattern '{pattern}' must hold {{station}}, {{camera}} or both, once each, "
            "as in '{station}/{camera}' or '*/{station}_*.JPG'."
        )


def build_field_regex(pattern: str, field: str) -> str:
    """Return a regex for a path's prefix whose only group is `field`. The group is empty if `pattern` lacks it.

    A pattern that ends in a field matches only a directory, so that a file name is never read as a station.
    """
    pattern = pattern.replace("\\", "/").strip("/")
    if f"{{{field}}}" not in pattern:
        return "()"
    regex_by_token = _WILDCARDS | {f"{{{name}}}": "([^/]+?)" if name == field else "[^/]+?" for name in PATTERN_FIELDS}
    body = "".join(
        regex_by_token.get(token) or re.escape(token).replace("\\ ", " ") for token in _TOKEN_PATTERN.split(pattern)
    )
    return f"(?i)^{body}" + ("/" if pattern.endswith("}") else "(?:/|$)")
