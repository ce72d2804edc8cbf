"""Segments a subject from its background: coarsely from patch features, then per pixel with GrabCut.

Nothing is trained. The only assumption is that the subject is closer to the image center than the background is.
"""

import hashlib
from functools import cache
from io import BytesIO
from typing import Any

import cv2
import numpy as np
from PIL import Image

from vsfg_pipeline.config.models import RuntimeSettings
from vsfg_pipeline.models.cards import Backbone
from vsfg_pipeline.models.head import compute_softmax, l2_normalize
from vsfg_pipeline.models.preprocess import decode_crop
from vsfg_pipeline.models.runtime.backends import compile_model

# A fixed pretrained backbone, so that masks do not depend on the configured encoder or its fine-tuning.
PATCH_BACKBONE = Backbone(name="vit_small_patch14_dinov2.lvd142m", image_size=224)
MAX_CACHED_MASKS = 50_000  # Each mask takes under a kilobyte.
TEMPERATURE = 0.1  # Softmax temperature for cosine similarities between patches.
WALK_PROBABILITY = 0.9  # Probability that the random walk over similar patches takes another step.
CENTER_EXTENT = 0.35  # Extent of the center region, as a squared fraction of the distance to the border.
GRABCUT_SIDE = 160  # GrabCut's run time grows with the image area.
MIN_COMPONENT_FRACTION = 0.15  # Relative to the largest component's area: keeps a second shoe, drops specks.
MIN_SUBJECT_FRACTION = 0.02  # Relative to the image area.


class MaskCache:
    """An in-memory cache of the masks of stored crops. Training requests a crop's mask for every view."""

    def __init__(self, runtime: RuntimeSettings) -> None:
        self._patch_encoder = compile_model(_build_patch_encoder, f"grid-{PATCH_BACKBONE.key}", runtime)
        self._png_by_digest: dict[bytes, bytes] = {}

    def get_mask(self, crop: bytes) -> Image.Image:
        """Return the crop's mask in mode L. For a cut-out, it is the one that `encode_crop` put in the JPEG comment."""
        key = hashlib.sha256(crop).digest()
        png = Image.open(BytesIO(crop)).info.get("comment") or self._png_by_digest.get(key)
        if not png:
            if len(self._png_by_digest) >= MAX_CACHED_MASKS:
                self._png_by_digest.clear()
            png = self._png_by_digest[key] = self._compute_mask_png(decode_crop(crop))
        return Image.open(BytesIO(png)).convert("L")

    def _compute_mask_png(self, image: Image.Image) -> bytes:
        square, png = image.resize((PATCH_BACKBONE.image_size,) * 2, Image.Resampling.BICUBIC), BytesIO()
        compute_subject_mask(image, self._patch_encoder.run(np.asarray(square))).save(png, "PNG")
        return png.getvalue()


get_mask_cache = cache(MaskCache)


def _build_patch_encoder() -> Any:
    from vsfg_pipeline.models.encoder import GridEncoder, build_encoder

    return GridEncoder(build_encoder(PATCH_BACKBONE, None, None))


def compute_subject_mask(image: Image.Image, patches: np.ndarray) -> Image.Image:
    """Return a mode 1 mask that is white on the subject, or all white if no subject is found.

    `patches` has the shape rows x columns x C and covers the whole `image`.
    """
    thumbnail = image.copy()
    thumbnail.thumbnail((GRABCUT_SIDE, GRABCUT_SIDE))
    coarse_mask = cv2.resize(_compute_subject_probability(patches), thumbnail.size, interpolation=cv2.INTER_CUBIC) > 0.5
    mask = _keep_large_components(coarse_mask.astype(np.uint8))
    if not MIN_SUBJECT_FRACTION < mask.mean() < 1 - MIN_SUBJECT_FRACTION:
        return Image.new("1", image.size, 1)
    mask = _keep_large_components(_refine_mask(np.asarray(thumbnail), mask, max(thumbnail.size) / len(patches)))
    blurred = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.8)
    return Image.fromarray(cv2.resize(blurred, image.size) > 0.5)


def _compute_subject_probability(patches: np.ndarray) -> np.ndarray:
    """Return each patch's probability that a random walk over similar patches ends at the center, not the border."""
    vectors = l2_normalize(patches.reshape(-1, patches.shape[-1]))
    identity = np.eye(len(vectors), dtype=np.float32)
    transitions = compute_softmax((vectors @ vectors.T - 2 * identity) / TEMPERATURE)
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in patches.shape[:2]), indexing="ij")
    regions = np.stack([np.exp(-(x**2 + y**2) / CENTER_EXTENT), np.maximum(abs(x), abs(y)) == 1]).reshape(2, -1)
    region_mass = np.linalg.solve(identity - WALK_PROBABILITY * transitions, regions.T)
    center, border = (region_mass / region_mass.mean(axis=0)).T
    return (center / (center + border)).reshape(patches.shape[:2]).astype(np.float32)


def _refine_mask(pixels: np.ndarray, coarse_mask: np.ndarray, patch_size: float) -> np.ndarray:
    """Refine `coarse_mask` with GrabCut.

    Only pixels near its outline, which is about one patch too wide, can change.
    """
    inside, outside = (cv2.distanceTransform(side, cv2.DIST_L2, 3) for side in (coarse_mask, 1 - coarse_mask))
    core_depth = min(1.6 * patch_size, 0.6 * inside.max())
    zones = [inside > core_depth, inside > 0.4 * core_depth, outside < 0.6 * patch_size]
    labels = np.select(zones, [cv2.GC_FGD, cv2.GC_PR_FGD, cv2.GC_PR_BGD], cv2.GC_BGD).astype(np.uint8)
    cv2.setRNGSeed(0)  # Seeds GrabCut's k-means in this thread.
    cv2.grabCut(pixels, labels, (0, 0, 0, 0), np.zeros((1, 65)), np.zeros((1, 65)), 2, cv2.GC_INIT_WITH_MASK)
    return labels & 1


def _keep_large_components(mask: np.ndarray) -> np.ndarray:
    """Return `mask` with small components removed and holes filled."""
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    min_area = MIN_COMPONENT_FRACTION * max(map(cv2.contourArea, contours), default=0)
    large_contours = [contour for contour in contours if cv2.contourArea(contour) >= min_area]
    return cv2.drawContours(np.zeros_like(mask), large_contours, -1, (1,), cv2.FILLED)
