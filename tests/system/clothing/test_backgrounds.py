"""Background removal, and pooling options."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from tests.system.clothing.support import create_shop_lake, draw_garment
from vsfg_pipeline.config.ingest import CropSettings, LimitSettings
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import Backbone
from vsfg_pipeline.models.encoder import build_encoder
from vsfg_pipeline.models.masks import compute_subject_mask
from vsfg_pipeline.models.preprocess import PADDING_COLOR
from vsfg_pipeline.stages.ingest.decoding.crop_image import crop_photo
from vsfg_pipeline.utils.geometry import FULL_FRAME, Box


def to_stored_crop(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return crop_photo(file.getvalue(), [FULL_FRAME], CropSettings(margin=0), LimitSettings())[0]


def load_backbone_runner(root, background):
    lake = create_shop_lake(root, "clothing", f"encoder.background={background}", "runtime.backend=torch")
    return registry.load_model(lake, registry.get_pretrained_card(lake)).network


def get_foreground_mask(prepared):
    return np.asarray(prepared).max(axis=2) > 0


def compute_mask_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize("orientation", [1, 6])
def test_alpha_channel_of_a_cutout_is_used_as_its_mask(tmp_path, orientation):
    """The opaque regions are white on white, so only the alpha channel identifies them."""
    image, exif = Image.new("RGBA", (900, 600), (255, 255, 255, 0)), Image.Exif()
    image.paste("white", (0, 0, 300, 200))
    image.paste("white", (600, 0, 900, 100))
    exif[0x0112] = orientation
    prepared = load_backbone_runner(tmp_path, "black").prepare_image(to_stored_crop(image, exif=exif))
    upright = image.rotate(-90, expand=True) if orientation == 6 else image
    assert (
        compute_mask_iou(get_foreground_mask(prepared), np.asarray(upright.getchannel("A").resize(prepared.size)) > 127)
        > 0.97
    )


def test_trimmed_input_is_independent_of_garment_position(tmp_path):
    runner, cutout = load_backbone_runner(tmp_path, "trim"), draw_garment("skirt", 1)
    off_center = Image.new("RGBA", (330, 330))
    off_center.paste(cutout, (125, 5))
    first, second = (runner.prepare_input(to_stored_crop(image)).astype(int) for image in (cutout, off_center))
    assert abs(first - second).mean() < 3 and tuple(first[20, 8]) == PADDING_COLOR
    assert (
        runner.get_visible_region(to_stored_crop(off_center)).compute_iou(
            Box(149 / 330, 45 / 330, 152 / 330, 130 / 330)
        )
        > 0.8
    )


def test_negligible_transparency_stores_no_mask():
    opaque = draw_garment("shirt", 1).convert("RGB")
    rounded = opaque.convert("RGBA")
    rounded.paste((255, 255, 255, 0), (0, 0, 8, 8))
    assert to_stored_crop(opaque.convert("RGBA")) == to_stored_crop(opaque)
    assert "comment" not in Image.open(io.BytesIO(to_stored_crop(rounded))).info
    assert "comment" not in Image.open(io.BytesIO(to_stored_crop(opaque, "JPEG", comment=b"my own"))).info


def test_garment_is_segmented_from_a_patterned_background(tmp_path, shared_data):
    runner = load_backbone_runner(tmp_path, "black")
    photo = Image.open(min((shared_data / "clothing" / "train" / "dress").iterdir())).convert("RGB")
    prepared = runner.prepare_image(to_stored_crop(photo))
    assert 0.2 < get_foreground_mask(prepared).mean() < 0.7 and not get_foreground_mask(prepared)[:, :10].any()

    for seed, category in enumerate(("shirt", "shorts")):
        noise = np.random.default_rng(seed).integers(120, 200, (30, 30, 3), np.uint8)
        scene = Image.fromarray(noise).resize((300, 300)).filter(ImageFilter.BLUR)
        layer = Image.new("RGBA", scene.size)
        layer.paste(draw_garment(category, seed), (60, 40))
        scene.paste(layer, mask=layer)
        assert (
            compute_mask_iou(
                get_foreground_mask(runner.prepare_image(to_stored_crop(scene))), np.asarray(layer)[..., 3] > 0
            )
            > 0.9
        )


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (336, 3), (9, 7), (200, 200)])
def test_subject_mask_is_never_empty(size):
    rng = np.random.default_rng(size)
    center = np.pad(np.ones((8, 8, 1)), ((4, 4), (4, 4), (0, 0)))
    for patches in (rng.normal(size=(16, 16, 8)), np.ones((16, 16, 8)), np.dstack([center, 1 - center])):
        for pixels in (np.zeros((*size[::-1], 3), np.uint8), rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8)):
            mask = compute_subject_mask(Image.fromarray(pixels), patches)
            assert mask.size == size and mask.getbbox()


def test_only_non_default_options_change_the_backbone_key():
    default_backbone = Backbone(name="a", image_size=3)
    assert default_backbone.key == "1409366d108f9852b565"  # As stored by lakes without these options.
    options = [{"pooling": "gem"}, {"pooling": "joined"}, {"background": "black"}, {"background": "trim"}, {}]
    assert len({default_backbone.model_copy(update=option).key for option in options}) == len(options)


@torch.no_grad()
def test_gem_pooling_interpolates_between_mean_and_maximum():
    encoder = build_encoder(Backbone(name="resnet18.a1_in1k", image_size=64, pooling="gem"), None, None)
    tokens = torch.tensor([1.0, 1.0, 1.0, 2.0]).view(1, 1, 2, 2)
    assert encoder.pool_tokens(tokens).item() == pytest.approx((11 / 4) ** (1 / 3))
    for power, expected in ((1, 1.25), (100, 2)):
        encoder.power.fill_(power)
        assert encoder.pool_tokens(tokens).item() == pytest.approx(expected, rel=0.02)
