"""Simulates a phone photo of a catalog garment, with a new surface, perspective, lighting, blur and noise.

It imports nothing from vsfg, so the test data is independent of the training augmentation and of vsfg's masks.
"""

from pathlib import Path

import cv2
import numpy as np

WIDTH, HEIGHT = 480, 640
SEGMENTATION_SIDE = 160

Rng = np.random.Generator


def write_phone_photo(photo: Path, output_path: Path, rng: Rng) -> None:
    image = np.asarray(cv2.imread(str(photo)))
    scene = _place_on_surface(image, _segment_garment(image), rng)
    scene = _apply_lighting(_apply_perspective(scene, rng), rng)
    cv2.imwrite(
        str(output_path), _add_blur_and_noise(scene, rng), [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(60, 90))]
    )


def _segment_garment(image: np.ndarray) -> np.ndarray:
    """Return a 0..1 mask from GrabCut, initialized with the center as garment and the border as background."""
    scale = SEGMENTATION_SIDE / max(image.shape)
    downscaled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in downscaled.shape[:2]), indexing="ij")
    labels = np.where(np.hypot(x, y) < 0.75, cv2.GC_PR_FGD, cv2.GC_PR_BGD).astype(np.uint8)
    labels[np.hypot(x, y + 0.1) < 0.1] = cv2.GC_FGD
    labels[np.maximum(abs(x), abs(y)) > 0.98] = cv2.GC_BGD
    cv2.setRNGSeed(0)
    cv2.grabCut(downscaled, labels, (0, 0, 0, 0), np.zeros((1, 65)), np.zeros((1, 65)), 3, cv2.GC_INIT_WITH_MASK)
    foreground = labels & 1
    if foreground.mean() < 0.12:  # The garment matches the background's color, so use a fixed central region.
        foreground = (x**4 + y**4 < 0.5).astype(np.uint8)
    contours = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    max_area = max(map(cv2.contourArea, contours))
    filled = np.zeros_like(foreground)
    cv2.drawContours(
        filled, [contour for contour in contours if cv2.contourArea(contour) > max_area / 4], -1, (1,), cv2.FILLED
    )
    smooth = cv2.GaussianBlur(cv2.resize(filled.astype(np.float32), image.shape[1::-1]), (0, 0), 2)
    return ((smooth - 0.5) * 5).clip(0, 1)


def _place_on_surface(image: np.ndarray, mask: np.ndarray, rng: Rng) -> np.ndarray:
    """Composite the garment on a random surface: rotated, offset, with a shadow, at 65 to 95% of the frame."""
    left, top, width, height = cv2.boundingRect((mask > 0).astype(np.uint8))
    center = np.array([left + width / 2, top + height / 2])
    scale = rng.uniform(0.65, 0.95) * min(WIDTH / width, HEIGHT / height)
    transform = cv2.getRotationMatrix2D(tuple(center), rng.uniform(-15, 15), scale)
    transform[:, 2] += rng.uniform(0.44, 0.56, 2) * (WIDTH, HEIGHT) - center
    garment = cv2.warpAffine(image, transform, (WIDTH, HEIGHT)) / 255
    alpha = cv2.warpAffine(mask, transform, (WIDTH, HEIGHT))
    shadow = np.roll(cv2.GaussianBlur(alpha, (0, 0), 6), rng.integers(-8, 9, 2), (0, 1))
    surface = (_draw_planks, _draw_tiles, _draw_carpet, _draw_bedspread)[rng.integers(4)](rng) * (
        1 - 0.45 * shadow[..., None]
    )
    return (alpha[..., None] * garment + (1 - alpha[..., None]) * surface).astype(np.float32)


def _apply_perspective(scene: np.ndarray, rng: Rng) -> np.ndarray:
    corners = np.array([[0, 0], [WIDTH, 0], [WIDTH, HEIGHT], [0, HEIGHT]], np.float32)
    warped_corners = (corners + rng.uniform(-0.12, 0.12, (4, 2)) * (WIDTH, HEIGHT)).astype(np.float32)
    warp = cv2.getPerspectiveTransform(corners, warped_corners)
    return cv2.warpPerspective(scene, warp, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)


def _apply_lighting(scene: np.ndarray, rng: Rng) -> np.ndarray:
    """Apply a directional light, an exposure error and a white-balance error."""
    y, x = np.mgrid[:HEIGHT, :WIDTH] / HEIGHT
    falloff = 1.2 - 0.55 * np.hypot(x - rng.uniform(0, 0.75), y - rng.uniform(0, 1))
    warmth = rng.uniform(-0.08, 0.16)
    light = falloff[..., None] * rng.uniform(0.7, 1.25) * (1 - warmth, 1, 1 + warmth)
    return ((scene * light).clip(0, 1) ** rng.uniform(0.8, 1.25)).astype(np.float32)


def _add_blur_and_noise(scene: np.ndarray, rng: Rng) -> np.ndarray:
    """Apply defocus blur, motion blur and sensor noise."""
    motion_kernel, (dx, dy) = np.zeros((9, 9), np.float32), rng.integers(-4, 5, 2).tolist()
    cv2.line(motion_kernel, (4 - dx, 4 - dy), (4 + dx, 4 + dy), (1,))
    blurred = cv2.filter2D(
        cv2.GaussianBlur(scene, (0, 0), rng.uniform(0.5, 1.8)), -1, motion_kernel / motion_kernel.sum()
    )
    return (255 * (blurred + rng.normal(0, rng.uniform(0.005, 0.03), blurred.shape))).clip(0, 255).astype(np.uint8)


def _draw_planks(rng: Rng) -> np.ndarray:
    width = int(rng.integers(50, 110))
    plank, offset = np.divmod(np.arange(WIDTH), width)
    tone = rng.uniform(0.85, 1.15, WIDTH)[plank] * np.where(offset < 2, 0.6, 1)
    grain = 1 + 0.07 * _sample_noise(rng, 160, 8) + 0.05 * _sample_noise(rng, 30, 4)
    return (tone * grain)[..., None] * _sample_color(rng, hues=(22, 40), saturations=(0.15, 0.65))


def _draw_tiles(rng: Rng) -> np.ndarray:
    y, x = np.mgrid[:HEIGHT, :WIDTH] % rng.integers(90, 220)
    tone = np.where(np.minimum(x, y) < 4, 0.6, 1) * (1 + 0.04 * _sample_noise(rng, 16, 20))
    return tone[..., None] * _sample_color(rng, hues=(20, 220), saturations=(0, 0.2))


def _draw_carpet(rng: Rng) -> np.ndarray:
    texture = 1 + 0.14 * _sample_noise(rng, 180, 240) + 0.05 * _sample_noise(rng, 12, 16)
    return texture[..., None] * _sample_color(rng, hues=(0, 360), saturations=(0.05, 0.5))


def _draw_bedspread(rng: Rng) -> np.ndarray:
    """Draw stripes, checks or blotches, distorted by folds."""
    folds, period = _sample_noise(rng, 7, 9), rng.uniform(4, 16)
    horizontal, vertical = np.sin((np.mgrid[:HEIGHT, :WIDTH] + 6 * folds) / period) > 0.3
    pattern = (vertical, (1.0 * vertical + horizontal) / 2, _sample_noise(rng, 24, 32) > 0.5)[rng.integers(3)][
        ..., None
    ]
    background_color, pattern_color = (
        _sample_color(rng, hues=(0, 360), saturations=(0, max_saturation)) for max_saturation in (0.3, 0.6)
    )
    return (background_color + pattern * (pattern_color - background_color)) * (1 + 0.09 * folds[..., None])


def _sample_noise(rng: Rng, columns: int, rows: int) -> np.ndarray:
    return cv2.resize(rng.normal(size=(rows, columns)), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)


def _sample_color(rng: Rng, hues: tuple[float, float], saturations: tuple[float, float]) -> np.ndarray:
    hsv = np.array([[[rng.uniform(*hues), rng.uniform(*saturations), rng.uniform(0.4, 0.9)]]], np.float32)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[0, 0]
