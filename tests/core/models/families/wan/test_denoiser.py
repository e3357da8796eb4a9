"""Our forward pass against diffusers' own."""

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
def stock(request):
    return WanTransformer3DModel.from_pretrained(request.param / "transformer")


def video(stock, shape, seed, timesteps=None):
    random = torch.Generator().manual_seed(seed)
    latents = torch.randn(stock.config.in_channels, *shape, generator=random)
    text = torch.randn(512, 32, generator=random)
    image = torch.randn(17, 32, generator=random) if stock.config.image_dim else None
    return DenoiserInput(latents, torch.tensor(timesteps or [937.5 - 200 * seed]), text, image)


def alone(stock, video, timesteps=None):
    image = None if video.image is None else video.image[None]
    return stock(
        video.latents[None], video.timesteps if timesteps is None else timesteps, video.text[None], image
    ).sample[0]


def gradients(stock, outputs):
    return torch.autograd.grad(sum(output.square().mean() for output in outputs), list(stock.parameters()))


def test_a_pack_gives_the_outputs_and_gradients_of_its_samples_run_one_by_one(stock):
    videos = [video(stock, shape, seed) for seed, shape in enumerate(SHAPES)]
    packed = WanDenoiser(stock)(videos)
    separate = [alone(stock, each) for each in videos]
    torch.testing.assert_close(packed, separate, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(stock, packed), gradients(stock, separate), atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_changing_one_sample_of_a_pack_leaves_its_neighbours_unchanged(stock):
    videos = [video(stock, shape, seed) for seed, shape in enumerate(SHAPES)]
    before = WanDenoiser(stock)(videos)
    videos[1] = video(stock, SHAPES[1], 4)
    assert list(map(torch.equal, before, WanDenoiser(stock)(videos))) == [True, False, True, True, True]


@torch.no_grad()
def test_the_causal_student_is_diffusers_under_a_block_mask_with_a_timestep_for_each_token(stock):
    sample = video(stock, (6, 4, 4), 0, [1000, 0, 625.0])
    (ours,) = WanDenoiser(stock, block_frames=2)([sample])
    block = torch.arange(24) // 8

    class Masked(WanAttnProcessor):
        def __call__(self, attn, hidden_states, context, attention_mask, rotary_emb):
            return super().__call__(attn, hidden_states, context, block[:, None] >= block[None], rotary_emb)

    for layer in stock.blocks:
        layer.attn1.set_processor(Masked())
    reference.assert_close(ours, alone(stock, sample, sample.timesteps[block][None]))


@torch.no_grad()
def test_changing_a_later_block_leaves_earlier_outputs_unchanged(stock):
    student = WanDenoiser(stock, block_frames=2)
    sample = video(stock, (6, 4, 4), 0, [1000, 500, 625.0])
    (before,) = student([sample])
    sample.latents[:, 2:4] += 1
    sample.timesteps[1] = 100
    assert [torch.equal(before[:, frame], student([sample])[0][:, frame]) for frame in range(6)] == [True] * 2 + [
        False
    ] * 4


@torch.no_grad()
def test_cached_sampling_equals_uncached(stock):
    is_i2v = bool(stock.config.image_dim)
    given = video(stock, (6, 4, 4), 0)
    noise = given.latents[:16]
    first_frame = given.latents[20:] if is_i2v else None
    model = open_model("tiny-i2v" if is_i2v else "tiny", Cache())
    tensors = {FIRST_FRAME_LATENTS: first_frame, FIRST_FRAME_FEATURES: given.image} if is_i2v else {}
    conditions = Conditions(given.text, None, tensors)
    random = torch.Generator().manual_seed(1)
    student = WanDenoiser(stock, block_frames=2)
    cached = sample_student(model, student, conditions, Student((1000, 750, 500, 250), 5, 2), noise, random)

    mask = torch.zeros(4, 6, 4, 4).index_fill(1, torch.tensor(0), 1)
    extra = torch.cat([mask, first_frame]) if is_i2v else torch.zeros(0, 6, 4, 4)
    random = torch.Generator().manual_seed(1)
    finished = []
    for state in noise.split(2, dim=1):
        for sigma, following in ((1, 0.9375), (0.9375, 5 / 6), (5 / 6, 0.625), (0.625, 0)):
            latents = torch.cat([*finished, state], dim=1)
            timesteps = torch.tensor([0.0] * len(finished) + [1000 * sigma])
            (velocity,) = student(
                [DenoiserInput(torch.cat([latents, extra[:, : latents.shape[1]]]), timesteps, given.text, given.image)]
            )
            state = state - sigma * velocity[:, -2:]
            if following:
                state = (1 - following) * state + following * torch.randn(state.shape, generator=random)
        finished.append(state)
    reference.assert_close(cached, torch.cat(finished, dim=1))
