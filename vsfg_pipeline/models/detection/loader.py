"""Loads the configured detector. Importing this module loads no model."""

from functools import lru_cache

from vsfg_pipeline.config import weights
from vsfg_pipeline.config.models import DetectorSettings, RuntimeSettings
from vsfg_pipeline.models.detection.types import Detector
from vsfg_pipeline.utils.hashing import compute_digest

DETECTOR_VERSION = 4
"""Increment it when the same settings produce different boxes."""


def get_detector_key(settings: DetectorSettings) -> str:
    """Return a digest of all that affects the boxes: the weights' content and `settings`, not the path or runtime."""
    return compute_digest(
        DETECTOR_VERSION, weights.get_weights_identity(settings.weights), settings.model_dump(exclude={"weights"})
    )


def load_detector(settings: DetectorSettings, runtime: RuntimeSettings) -> Detector:
    """Return the detector, cached for the life of the process or until the weights file changes."""
    return _load_cached_detector(get_detector_key(settings), settings, runtime)


@lru_cache(maxsize=2)
def _load_cached_detector(_key: str, settings: DetectorSettings, runtime: RuntimeSettings) -> Detector:
    from vsfg_pipeline.models.detection.detector import create_detector

    return create_detector(settings, runtime)
