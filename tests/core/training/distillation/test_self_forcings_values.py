"""One step of Self-Forcing, against what its authors' code (guandeh17/Self-Forcing) computed with the tiny model.

That run had its published config, 21 latent frames, the inputs below, and an exit at the third of four steps. Its cache
was detached between calls and took clean blocks, as its sampler's does. Its teacher and critic round the noise level to
a table of their own, which moves the losses by up to 5e-4.
"""

import math

import pytest
import torch

from fastvideo_core.models.denoiser import DenoiserInput
from fastvideo_core.sampling import student
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.methods.dmd import trainer as distillation
from fastvideo_core.training.methods.dmd.trainer import SeededExample
from fastvideo_core.training.network import sharding
from tests.support.trainers import trainer_of

SHAPE = (16, 21, 4, 4)


def pseudo_noise(number, *shape):
    """Return noise-like values that do not depend on the version of a random number generator."""
    positions = torch.arange(math.prod(shape), dtype=torch.float64) + 100 * number
    return ((0.37 * positions.square()).sin() * math.sqrt(2)).float().view(shape)


@pytest.fixture
def trainer(monkeypatch):
    distiller = trainer_of(objective="self_forcing", flow_shift=5)
    distiller.objective.negative_text = 0.3 * pseudo_noise(2, 512, 32)
    noises = iter(
        [pseudo_noise(3, *SHAPE), pseudo_noise(5, *SHAPE)]
    )  # first for the student, then for teacher and critic
    monkeypatch.setattr(distiller, "_draw_step_count", lambda *_: 3)
    monkeypatch.setattr(distillation, "uniform", lambda *_: 0.5)
    monkeypatch.setattr(distillation, "add_noise", lambda *_: next(noises))
    monkeypatch.setattr(
        student, "add_noise", lambda clean, sigma, _: torch.lerp(clean, pseudo_noise(4, 16, 3, 4, 4), sigma)
    )
    return distiller


@pytest.fixture
def batch():
    video = DenoiserInput(torch.zeros(SHAPE), torch.zeros(1), 0.3 * pseudo_noise(1, 512, 32))
    return Batch([SeededExample("", video, video.latents, 0)], torch.ones(1))


def test_warped_timesteps_match_the_reference_implementation(trainer):
    assert trainer.objective.student.sigmas == pytest.approx([1, 0.9375, 0.8333333, 0.625])


def test_kv_cached_rollout_matches_the_reference_implementation(trainer, batch):
    blocks, _ = trainer._sample_videos(batch.examples, 1, "student")
    last_frames = [block.clean[0][0, -1, 0, 0].item() for block in blocks]
    expected = [-0.432614, -0.203029, -0.053039, 0.040064, 0.166486, 0.238251, 0.295101]
    assert last_frames == pytest.approx(expected, abs=2e-5)


def test_student_loss_and_gradient_match_the_reference_implementation(trainer, batch):
    _, loss = trainer.accumulate(1, batch, lambda examples: trainer.students_losses(1, examples))
    assert loss.item() == pytest.approx(0.0122024, rel=1e-3)
    weights = sharding.named_weights(trainer.denoiser)
    expected = {
        "blocks.0.attn1.to_k.weight": 0.00850165,
        "blocks.1.attn2.to_v.weight": 0.00455649,
        "proj_out.weight": 0.0711571,
    }
    assert {name: weights[name].grad.norm().item() for name in expected} == pytest.approx(expected, rel=2e-3)


def test_critic_loss_and_gradient_match_the_reference_implementation(trainer, batch):
    metrics = trainer.step(1, [batch])
    assert metrics["train_loss"] == pytest.approx(0.335338, rel=1e-3)
    assert metrics["grad_norm"] == pytest.approx(1.473147, rel=2e-3)
