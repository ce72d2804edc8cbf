"""Truncated SHA-256 digests, used for the ids and versions in the lake."""

import hashlib
import json
from pathlib import Path

DIGEST_LENGTH = 20


def compute_digest(*values: object) -> str:
    """Return a digest of JSON-like `values` that is independent of the order of dictionary keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:DIGEST_LENGTH]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
