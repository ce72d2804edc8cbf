"""Letterboxing, and timm networks as encoders."""

import io
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from testkit.workspace import create_test_lake
from vsfg_pipeline.config.file import create_config, read_settings
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
from vsfg_pipeline.models.cards import Backbone
from vsfg_pipeline.models.encoder import GridEncoder, build_encoder
from vsfg_pipeline.models.preprocess import PADDING_COLOR, apply_letterbox
from vsfg_pipeline.stages.training.embedding_module import unfreeze_last_blocks
from vsfg_pipeline.utils.errors import VsfgError

PIXELS = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


def extract_feature(lake):
    png = io.BytesIO()
    Image.fromarray(PIXELS).save(png, "PNG")
    return next(registry.load_model(lake, registry.get_serving_model(lake)).extract_features([png.getvalue()]))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_letterbox_keeps_aspect_ratio_and_both_ends(is_transposed):
    crop = Image.new("RGB", (400, 100), "white")
    crop.paste("red", (0, 0, 16, 100))
    crop.paste("blue", (384, 0, 400, 100))
    square = (
        apply_letterbox(crop.transpose(Image.Transpose.TRANSPOSE), 96).swapaxes(0, 1)
        if is_transposed
        else apply_letterbox(crop, 96)
    )
    assert np.flatnonzero((square[:, 48] != PADDING_COLOR).any(axis=1)).tolist() == list(range(36, 60))
    assert (square[48, 0].tolist(), square[48, -1].tolist()) == ([255, 0, 0], [0, 0, 255])
    assert apply_letterbox(Image.new("RGB", (1, 900)), 96).shape == (96, 96, 3)


@pytest.mark.parametrize(
    ("name", "options", "suffix"),
    [("resnet18.a1_in1k", {}, ".pth"), ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", {"img_size": 64}, ".safetensors")],
)
def test_local_checkpoint_matches_timm_features_and_is_identified_by_content(tmp_path, name, options, suffix):
    path, save_weights = tmp_path / f"own{suffix}", torch.save if suffix == ".pth" else save_file
    network = timm.create_model(name, num_classes=7, **options).eval()
    save_weights(network.state_dict(), path)
    settings = [f"encoder.name={name}", f"encoder.weights={path}", "encoder.image_size=64", "runtime.backend=torch"]
    lake = create_test_lake(tmp_path / "lake", *settings)
    transform = timm.data.create_transform(
        64, crop_pct=1, **{key: network.pretrained_cfg[key] for key in ("mean", "std")}
    )
    expected = network.forward_head(network.forward_features(transform(Image.fromarray(PIXELS))[None]), pre_logits=True)
    np.testing.assert_allclose(extract_feature(lake), expected[0].detach(), atol=1e-4)

    before = registry.get_serving_model(lake)
    save_weights(timm.create_model(name, **options).state_dict(), path)
    assert registry.get_serving_model(Lake(lake.layout.root)).backbone.key != before.backbone.key
    with pytest.raises(VsfgError, match="needs the checkpoint"):
        registry.load_model(lake, before)
    path.write_bytes(b"no weights")
    with pytest.raises(VsfgError, match=f"own{suffix}"):
        extract_feature(lake)
    path.unlink()
    with pytest.raises(VsfgError, match="not a file"):
        registry.get_serving_model(lake)


@pytest.mark.parametrize(
    ("name", "side", "tuned", "frozen"),
    [
        ("resnet18", 2, "layer4.0.conv1.weight", "layer3.1.conv1.weight"),
        ("convnext_atto", 2, "stages.3.blocks.0.conv_dw.weight", "stages.2.blocks.5.conv_dw.weight"),
        ("swin_tiny_patch4_window7_224", 2, "layers.3.blocks.0.attn.qkv.weight", "layers.2.blocks.5.attn.qkv.weight"),
        ("deit_tiny_distilled_patch16_224", 4, "blocks.10.attn.qkv.weight", "blocks.9.attn.qkv.weight"),
    ],
)
def test_other_architectures_support_feature_grid_and_block_unfreezing(tmp_path, name, side, tuned, frozen):
    options = {"img_size": 64} if "224" in name else {}
    save_file(timm.create_model(name, **options).state_dict(), tmp_path / "own.safetensors")
    encoder = build_encoder(Backbone(name=name, image_size=64), tmp_path / "own.safetensors", None)
    images = torch.tensor(PIXELS[None])
    assert GridEncoder(encoder)(images).shape == (1, side, side, encoder(images).shape[1])
    unfreeze_last_blocks(encoder, 2)
    assert (
        encoder.network.get_parameter(tuned).requires_grad and not encoder.network.get_parameter(frozen).requires_grad
    )


def test_misspelled_encoder_name_gets_suggestion(tmp_path):
    with pytest.raises(VsfgError, match=r"Did you mean 'deit_tiny_patch16_224\.fb_in1k'"):
        extract_feature(create_test_lake(tmp_path, "encoder.name=deit_tinny_patch16_224.fb_in1k"))


@pytest.mark.slow
def test_compiled_encoder_runs_without_importing_torch(tmp_path):
    lake = create_test_lake(tmp_path, "runtime.backend=openvino")
    script = """
import io, pathlib, sys
from PIL import Image
from vsfg_pipeline.lake.lake import Lake
from vsfg_pipeline.models import registry
lake, crop = Lake(pathlib.Path(sys.argv[1])), io.BytesIO()
Image.new("RGB", (9, 9)).save(crop, "JPEG")
model = registry.load_model(lake, registry.get_serving_model(lake))
print(model.embed(next(model.extract_features([crop.getvalue()]))[None]).shape, "torch" in sys.modules)
"""
    assert extract_feature(lake).shape == (192,)
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "(1, 192) False\n"


@pytest.mark.parametrize("profile", ["birds", "birds-accurate", "birds-published"])
def test_profile_encoder_exists_in_timm(tmp_path, profile):
    create_config(tmp_path / "pipeline.yaml", profile, ())
    assert read_settings(tmp_path / "pipeline.yaml").encoder.name in timm.list_pretrained()
