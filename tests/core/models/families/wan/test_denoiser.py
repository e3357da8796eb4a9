"""Tests of `WanDenoiser` (packed and causal forward passes) against diffusers' transformer."""

import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

from fastvideo_core.files.cache import Cache
from fastvideo_core.models.conditions import FIRST_FRAME_FEATURES, FIRST_FRAME_LATENTS
from fastvideo_core.models.denoiser import Conditions, DenoiserInput
from fastvideo_core.models.families import open_model
from fastvideo_core.models.families.wan.denoiser import WanDenoiser
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.student import sample_student
from tests.support import reference

SHAPES = [(3, 4, 6), (3, 4, 6), (1, 6, 6), (2, 2, 4), (3, 6, 4)]


@pytest.fixture(params=[reference.T2V, reference.I2V], ids=["t2v", "i2v"])
def transformer(request):
    """Return diffusers' unmodified Wan transformer."""
    return WanTransformer3DModel.from_pretrained(request.param / "transformer")


def denoiser_input(transformer, shape, seed, timesteps=None):
    generator = torch.Generator().manual_seed(seed)
    latents = torch.randn(transformer.config.in_channels, *shape, generator=generator)
    text = torch.randn(512, 32, generator=generator)
    image = torch.randn(17, 32, generator=generator) if transformer.config.image_dim else None
    return DenoiserInput(latents, torch.tensor(timesteps or [937.5 - 200 * seed]), text, image)


def diffusers_forward(transformer, denoiser_input, timesteps=None):
    image = None if denoiser_input.image is None else denoiser_input.image[None]
    return transformer(
        denoiser_input.latents[None],
        denoiser_input.timesteps if timesteps is None else timesteps,
        denoiser_input.text[None],
        image,
    ).sample[0]


def gradients(transformer, outputs):
    return torch.autograd.grad(sum(output.square().mean() for output in outputs), list(transformer.parameters()))


def test_packed_outputs_and_gradients_match_running_each_sample_separately(transformer):
    videos = [denoiser_input(transformer, shape, seed) for seed, shape in enumerate(SHAPES)]
    packed = WanDenoiser(transformer)(videos)
    separate = [diffusers_forward(transformer, each) for each in videos]
    torch.testing.assert_close(packed, separate, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(transformer, packed), gradients(transformer, separate), atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_changing_one_packed_sample_leaves_the_others_unchanged(transformer):
    videos = [denoiser_input(transformer, shape, seed) for seed, shape in enumerate(SHAPES)]
    before = WanDenoiser(transformer)(videos)
    videos[1] = denoiser_input(transformer, SHAPES[1], 4)
    assert list(map(torch.equal, before, WanDenoiser(transformer)(videos))) == [True, False, True, True, True]


@torch.no_grad()
def test_causal_denoiser_matches_diffusers_with_a_block_causal_mask(transformer):
    sample = denoiser_input(transformer, (6, 4, 4), 0, [1000, 0, 625.0])
    (ours,) = WanDenoiser(transformer, block_frames=2)([sample])
    block = torch.arange(24) // 8

    class Masked(WanAttnProcessor):
        def __call__(self, attn, hidden_states, context, attention_mask, rotary_emb):
            return super().__call__(attn, hidden_states, context, block[:, None] >= block[None], rotary_emb)

    for layer in transformer.blocks:
        layer.attn1.set_processor(Masked())
    reference.assert_close(ours, diffusers_forward(transformer, sample, sample.timesteps[block][None]))


@torch.no_grad()
def test_changing_a_later_block_leaves_earlier_outputs_unchanged(transformer):
    student = WanDenoiser(transformer, block_frames=2)
    sample = denoiser_input(transformer, (6, 4, 4), 0, [1000, 500, 625.0])
    (before,) = student([sample])
    sample.latents[:, 2:4] += 1
    sample.timesteps[1] = 100
    assert [torch.equal(before[:, frame], student([sample])[0][:, frame]) for frame in range(6)] == [True] * 2 + [
        False
    ] * 4


@torch.no_grad()
def test_sampling_with_the_kv_cache_matches_sampling_without_it(transformer):
    is_i2v = bool(transformer.config.image_dim)
    given = denoiser_input(transformer, (6, 4, 4), 0)
    noise = given.latents[:16]
    first_frame = given.latents[20:] if is_i2v else None
    model = open_model("tiny-i2v" if is_i2v else "tiny", Cache())
    tensors = {FIRST_FRAME_LATENTS: first_frame, FIRST_FRAME_FEATURES: given.image} if is_i2v else {}
    conditions = Conditions(given.text, None, tensors)
    generator = torch.Generator().manual_seed(1)
    student = WanDenoiser(transformer, block_frames=2)
    cached = sample_student(
        model, {"transformer": student}, conditions, Student((1000, 750, 500, 250), 5, 2), noise, generator
    )

    # Sample again without a cache, passing all finished blocks through the model at every step.
    mask = torch.zeros(4, 6, 4, 4).index_fill(1, torch.tensor(0), 1)
    extra = torch.cat([mask, first_frame]) if is_i2v else torch.zeros(0, 6, 4, 4)
    generator = torch.Generator().manual_seed(1)
    finished = []
    for state in noise.split(2, dim=1):
        for sigma, next_sigma in ((1, 0.9375), (0.9375, 5 / 6), (5 / 6, 0.625), (0.625, 0)):
            latents = torch.cat([*finished, state], dim=1)
            timesteps = torch.tensor([0.0] * len(finished) + [1000 * sigma])
            (velocity,) = student(
                [DenoiserInput(torch.cat([latents, extra[:, : latents.shape[1]]]), timesteps, given.text, given.image)]
            )
            state = state - sigma * velocity[:, -2:]
            if next_sigma:
                state = (1 - next_sigma) * state + next_sigma * torch.randn(state.shape, generator=generator)
        finished.append(state)
    reference.assert_close(cached, torch.cat(finished, dim=1))
