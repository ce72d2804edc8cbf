"""Draws a small clothing catalog, and invokes the CLI in this process."""

import numpy as np
from PIL import Image, ImageDraw
from typer.testing import CliRunner

from testkit.workspace import FAST_SETTINGS
from vsfg_pipeline.cli.app import app
from vsfg_pipeline.lake.workspace import init_workspace

OUTLINES = {
    "shirt": [(30, 15), (70, 15), (95, 40), (82, 50), (72, 42), (72, 88), (28, 88), (28, 42), (18, 50), (5, 40)],
    "skirt": [(38, 20), (62, 20), (88, 85), (12, 85)],
    "shorts": [(25, 25), (75, 25), (85, 75), (56, 78), (50, 48), (44, 78), (15, 75)],
}
SHOP_SETTINGS = [*FAST_SETTINGS, "encoder.background=keep", "training.min_crops=12", "promotion.min_groups=5"]


def draw_garment(category, seed):
    """Return an RGBA cutout of `category`, with colors and spots determined by `seed`."""
    rng = np.random.default_rng([seed, *category.encode()])
    image = Image.new("RGB", (200, 200), tuple(rng.integers(256, size=3)))
    for x, y in rng.integers(20, 150, (5, 2)):
        ImageDraw.Draw(image).ellipse((x, y, x + 30, y + 30), tuple(rng.integers(256, size=3)))
    alpha = Image.new("L", image.size)
    ImageDraw.Draw(alpha).polygon([(2 * x, 2 * y) for x, y in OUTLINES[category]], 255)
    image.putalpha(alpha)
    return image


def write_garment_photo(path, category, seed, background="white", angle=0):
    cutout = draw_garment(category, seed).rotate(angle, Image.Resampling.BICUBIC)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.alpha_composite(Image.new("RGBA", cutout.size, background), cutout).convert("RGB").save(path)
    return path


def draw_shop(directory, train="train", gallery="gallery", query="query"):
    """Write 10 training photos, 4 gallery photos and queries for 2 of those 4, per category."""
    for category in OUTLINES:
        for seed in range(10):
            write_garment_photo(directory / train / category / f"{seed}.jpg", category, seed)
        for seed in range(10, 14):
            write_garment_photo(directory / gallery / f"{category}-{seed}.jpg", category, seed)
        for seed in range(10, 12):
            write_garment_photo(directory / query / category / f"{seed}.jpg", category, seed, "#e8e4dc", 4)
    return directory


def create_shop_lake(root, profile="clothing", *assignments):
    return init_workspace(root, profile, [*SHOP_SETTINGS, *assignments])


def invoke_cli(lake, *arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"VSFG_WORKSPACE": str(lake.layout.root)})
    assert result.exit_code == 0, result.exception
    return result.stdout
