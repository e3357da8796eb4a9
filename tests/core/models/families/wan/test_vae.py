"""Tests of the optimised Wan VAE encoders against diffusers' encoder (the "stock" variant)."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.wan.frame_encoder import FrameEncoder, Winograd
from fastvideo_core.models.families.wan.vae import WanVae
from fastvideo_core.models.racing import Racer
from tests.support import reference

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def deep_vae():
    """Return a small VAE with every layer type of Wan2.1's VAE. The tiny model lacks some of them."""
    torch.manual_seed(0)
    return AutoencoderKLWan(base_dim=16, dim_mult=[1, 2, 2, 2], num_res_blocks=2).eval()


def random_clip(frames, height=16, width=24):
    return torch.randint(256, (frames, 3, height, width), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@settings(max_examples=20)
@given(rows=st.integers(1, 12), columns=st.integers(1, 70), inputs=st.integers(1, 5), outputs=st.integers(1, 5))
def test_winograd_convolution_matches_conv3d(rows, columns, inputs, outputs):
    generator = torch.Generator().manual_seed(0)
    weight, bias, padded = (
        torch.randn(shape, generator=generator)
        for shape in ((outputs, inputs, 3, 3, 3), (outputs,), (6, 4 * rows + 2, 4 * columns + 2, inputs))
    )
    expected = F.conv3d(padded.permute(3, 0, 1, 2), weight, bias).permute(1, 2, 3, 0)
    torch.testing.assert_close(Winograd(weight, bias)(padded), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("winograd", [0, 64])
@pytest.mark.parametrize("frames", [1, 5, 9, 21])
def test_streamed_encoding_matches_the_diffusers_posterior(deep_vae, winograd, frames):
    video = random_clip(frames, 24, 40) / 127.5 - 1
    expected = deep_vae.encode(video.transpose(0, 1)[None]).latent_dist.parameters[0]
    reference.assert_close(FrameEncoder(deep_vae, winograd=winograd).encode(video, frames), expected)


def test_photo_takes_under_half_of_the_operations_of_diffusers(deep_vae):
    photo = random_clip(1) / 127.5 - 1
    with FlopCounterMode(display=False) as theirs:
        deep_vae.encode(photo.transpose(0, 1)[None])
    with FlopCounterMode(display=False) as ours:
        FrameEncoder(deep_vae).encode(photo, 1)
    assert ours.get_total_flops() < theirs.get_total_flops() / 2


@pytest.mark.parametrize("winograd", [0, 64])
@pytest.mark.parametrize("frames", [5, 13, 77, pytest.param(137, marks=pytest.mark.slow)])
def test_first_frame_condition_skips_repeated_padding_frames(deep_vae, winograd, frames):
    picture = random_clip(1)[0] / 127.5 - 1
    encoder = FrameEncoder(deep_vae, winograd=winograd)
    frames_per_call = []
    expected = deep_vae.encode(F.pad(picture[None, :, None], (0, 0, 0, 0, 0, frames - 1))).latent_dist.parameters[0]
    with deep_vae.encoder.down_blocks[2].resample.register_forward_hook(
        lambda _, given, __: frames_per_call.append(len(given[0]))
    ):
        ours = encoder.encode([picture, torch.zeros_like(picture)], frames)
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=0)
    assert sum(frames_per_call) == min(frames, 2 + 2 * 5)  # five convolutions come before that layer


@pytest.mark.parametrize(
    ("pins", "precision", "used"),
    [((), "fp32", "winograd-64"), (("vae=stock",), "fp32", "stock"), ((), "bf16", "stock")],
)
def test_vae_variant_depends_on_precision_unless_pinned(pins, precision, used):
    vae = WanVae(open_model("tiny", Cache()), precision, CPU, Racer(pins, Cache(), CPU))
    vae.encode(random_clip(1)[None])
    assert vae.variant == used


@pytest.mark.parametrize("kind", ["Wan2.2's layers", "weights that magnify rounding"])
def test_vae_unsuited_to_the_fast_encoder_falls_back_to_stock(tmp_path, kind, caplog):
    if kind == "Wan2.2's layers":
        model = shutil.copytree(reference.T2V, tmp_path / "model")
        AutoencoderKLWan(base_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1, is_residual=True).save_pretrained(
            model / "vae"
        )
    else:
        model = reference.altered(reference.T2V, tmp_path / "model", "vae", lambda weight: weight * 8)
    vae = WanVae(open_model(str(model), Cache()), "fp32", CPU, Racer((), Cache(), CPU))
    video = random_clip(5)
    assert torch.equal(vae.encode(video[None])[0], reference.posterior(video, model).mean)
    torch.testing.assert_close(
        vae.encode_condition(video[:1], 5)[0], reference.condition(video, model), atol=1e-3, rtol=1e-3
    )
    assert vae.variant == "stock"
    assert ("is off by" in caplog.text) == (kind != "Wan2.2's layers")
