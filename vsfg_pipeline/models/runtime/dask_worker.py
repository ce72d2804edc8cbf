"""Runs one task on a Dask worker, after checking that the worker's source code matches the client's."""

import pickle
from pathlib import Path

from vsfg_pipeline.utils.errors import VsfgError
from vsfg_pipeline.utils.hashing import compute_digest

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
SOURCE_DIGEST = compute_digest(
    {
        path.relative_to(_PACKAGE_DIRECTORY).as_posix(): path.read_text("utf-8")
        for path in _PACKAGE_DIRECTORY.rglob("*.py")
    }
)
"""Digest of the package's source, because two commits can share a version number.

It is computed on import, so a worker that was not restarted after an upgrade has a different digest.
"""


def run_task(source_digest: str, payload: bytes) -> bytes:
    if source_digest != SOURCE_DIGEST:
        raise VsfgError(
            "The worker has another version of vsfg. Install the same version on every computer and restart the worker."
        )
    function, items = pickle.loads(payload)
    return pickle.dumps(list(function(items)))
