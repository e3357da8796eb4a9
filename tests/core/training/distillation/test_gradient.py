"""Tests of the distillation maths, against analytic Gaussians and against plain loops over diffusers' model."""

import pytest
import torch
from diffusers import WanTransformer3DModel
from torch import nn

from fastvideo_core.files.cache import Cache
from fastvideo_core.models.denoiser import Conditions, DenoiserInput
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.student import sample_student
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.methods.dmd.trainer import Distillation, Distiller, SeededExample
from fastvideo_core.training.network import sharding
from tests.support import reference
from tests.support.training import CPU, settings_for

MODEL = open_model("tiny", Cache())
PROMPT = 1.0
NEGATIVE = 0.5
DEVIATION = 0.5  # PROMPT and NEGATIVE are the means of the teacher's Gaussians


def posterior_mean(noisy, sigma, mean, deviation):
    gain = (1 - sigma) * deviation**2 / ((1 - sigma) ** 2 * deviation**2 + sigma**2)
    return mean + gain * (noisy - (1 - sigma) * mean)


class Toy(nn.Module):
    """A denoiser whose only parameters are a mean and a standard deviation. It records its inputs in `seen`."""

    sparsity = None

    def __init__(self, clean, mean=0.0, deviation=1.0):
        super().__init__()
        self.clean = clean
        self.seen = []
        self.mean = nn.Parameter(torch.tensor(mean))
        self.deviation = nn.Parameter(torch.tensor(deviation))

    def stored_name(self, name):
        return name

    def forward(self, videos, past=None, remember=False):
        self.seen += videos
        return [
            (each.latents - self.clean(self, each, each.timesteps / 1000)) / (each.timesteps / 1000) for each in videos
        ]


def gaussian_prediction(toy, video, sigma):
    return posterior_mean(video.latents, sigma, toy.mean, toy.deviation)


def gaussian_distiller(*, exact_critic=True, **options):
    """The student is m + a z, from m = 0 and a = 1. The teacher reads its mean from the text."""
    student = Toy(lambda toy, video, _: toy.mean + toy.deviation * video.latents)
    teacher = Toy(lambda _, video, sigma: posterior_mean(video.latents, sigma, video.text[0, 0], DEVIATION))
    critic = Toy(lambda toy, video, sigma: gaussian_prediction(student if exact_critic else toy, video, sigma))
    options = {"student_timesteps": "1000", "guidance_scale": 4, "flow_shift": 1, "weight_decay": 0} | options
    settings = settings_for("a", "b", objective="dmd", betas="0,0.999", max_grad_norm=100, **options)
    settings = settings.with_model_defaults(MODEL)
    objective = Distillation(settings, MODEL)
    objective.negative_text = torch.full((1, 32), NEGATIVE)
    return Distiller(settings, student, objective, CPU, others={"critic": critic, "teacher": teacher})


def batch(step=0, count=4, shape=(16, 1, 4, 4), text=None):
    video = DenoiserInput(torch.zeros(shape), torch.zeros(1), torch.full((512, 32), PROMPT) if text is None else text)
    examples = [SeededExample("", video, video.latents, step * count + at) for at in range(count)]
    return Batch(examples, torch.full([count], 1 / count))


def student_gradients(trainer, given, step=1):
    trainer.accumulate(1, given, lambda examples: trainer.students_losses(step, examples))
    weights = sharding.named_weights(trainer.denoiser)
    return {name: weight.grad for name, weight in weights.items() if weight.grad is not None}


def test_dmd_gradient_matches_the_analytic_gradient_for_gaussians():
    """For Gaussians, E[x0 | x] = (x + sigma² score(x)) / (1 - sigma), so the two predictions differ by their scores."""
    trainer = gaussian_distiller(flow_shift=3)
    gradients_by_name = student_gradients(trainer, batch())
    noises = [each.latents for each in trainer.denoiser.seen[:4]]
    expected = torch.zeros(2)
    for z, video in zip(noises, trainer.networks["critic"].seen, strict=True):
        x = video.latents
        sigma = video.timesteps / 1000
        real, fake = (
            -(x - (1 - sigma) * mean) / ((1 - sigma) ** 2 * deviation**2 + sigma**2)
            for mean, deviation in ((NEGATIVE + 4 * (PROMPT - NEGATIVE), DEVIATION), (0, 1))
        )
        gradient = sigma**2 / (1 - sigma) * (fake - real) / (z - (x + sigma**2 * real) / (1 - sigma)).abs().mean()
        expected += torch.stack([gradient.mean(), (gradient * z).mean()]) / 4
    torch.testing.assert_close(
        torch.stack([gradients_by_name["mean"], gradients_by_name["deviation"]]), expected, rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize(("scale", "mean"), [(4, 2.5), pytest.param(3, 2.0, marks=pytest.mark.slow)])
def test_student_converges_to_the_guided_teachers_gaussian(scale, mean):
    trainer = gaussian_distiller(guidance_scale=scale, max_train_steps=300, learning_rate=0.04, lr_scheduler="linear")
    for step in range(1, 301):
        trainer.update(step, [batch(step)], lambda examples, step=step: trainer.students_losses(step, examples))
    student = trainer.denoiser
    assert [student.mean.item(), student.deviation.item()] == pytest.approx([mean, DEVIATION], abs=0.01)


def test_critic_learns_the_student_distribution_without_changing_the_student():
    options = {"max_train_steps": 200, "critic_learning_rate": 0.05, "critic_lr_scheduler": "linear"}
    trainer = gaussian_distiller(exact_critic=False, student_every=1000, min_timestep_ratio=0.2, **options)
    trainer.denoiser.load_state_dict({"mean": torch.tensor(1.5), "deviation": torch.tensor(0.4)})
    for step in range(1, 201):
        trainer.step(step, [batch(step)])
    for toy, tolerance in ((trainer.networks["critic"], 0.03), (trainer.denoiser, 1e-7)):
        assert [toy.mean.item(), toy.deviation.abs().item()] == pytest.approx([1.5, 0.4], abs=tolerance)


def test_noise_levels_are_clamped_after_the_flow_shift():
    trainer = gaussian_distiller(flow_shift=5)
    trainer.losses(batch(count=1500, shape=(16, 1, 1, 1)).examples)
    levels = torch.cat([each.timesteps for each in trainer.networks["critic"].seen])
    assert levels.min() >= 20
    assert levels.max() == 980
    assert (levels == 980).float().mean() == pytest.approx(1 - 0.98 / (5 - 4 * 0.98), abs=0.02)


def test_student_sampler_variance_matches_renoising_at_each_step():
    student = Student((1000, 750, 500, 250), 5)
    variance = 0
    for sigma in (1, 0.9375, 0.83333, 0.625):
        gain = (1 - sigma) * DEVIATION**2 / ((1 - sigma) ** 2 * DEVIATION**2 + sigma**2)
        variance = gain**2 * ((1 - sigma) ** 2 * variance + sigma**2)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(16, 4, 32, 32, generator=generator)
    conditions = Conditions(torch.zeros(1, 32))
    denoisers = {"transformer": Toy(gaussian_prediction, 0.0, DEVIATION)}
    sample = sample_student(MODEL, denoisers, conditions, student, noise, generator)
    assert sample.std() == pytest.approx(variance**0.5, rel=0.01)


def real_trainer(**options):
    """Return a distiller whose networks are the tiny Wan model."""
    settings = settings_for("a", "b", student_timesteps="1000,500", **options).with_model_defaults(MODEL)
    networks = sharding.networks_on(
        settings,
        settings.method.starting_models(settings, MODEL),
        lambda base, role, further: sharding.load(settings, base, "transformer", CPU, role=role, further=further),
    )
    return Distiller(
        settings, networks.pop(""), Distillation(settings, MODEL).prepared(CPU.device), CPU, others=networks
    )


def batch_with_text():
    return batch(count=2, shape=(16, 3, 4, 4), text=torch.randn(512, 32, generator=torch.Generator().manual_seed(0)))


def test_student_gradient_is_zero_when_the_critic_equals_the_unguided_teacher():
    gradients = student_gradients(real_trainer(objective="dmd", guidance_scale=1), batch_with_text())
    assert max(each.abs().max() for each in gradients.values()) == 0


@pytest.mark.parametrize("recomputes", [False, True])
def test_blockwise_self_forcing_gradient_matches_diffusers_with_a_causal_mask(recomputes):
    """The reference sees each block after the clean earlier ones, whose keys and values carry no gradient."""
    options = {"block_frames": 1, "last_step_only": True, "gradient_checkpointing": recomputes}
    trainer = real_trainer(objective="self_forcing", **options)
    given = batch_with_text()
    calls = []
    trainer.denoiser.register_forward_pre_hook(lambda _, arguments: calls.append(arguments[0]))
    gradients_by_name = student_gradients(trainer, given)

    stock = WanTransformer3DModel.from_pretrained(reference.T2V / "transformer")
    frame = torch.arange(12) // 4
    state = {}
    for block in stock.blocks:
        block.attn1.register_forward_pre_hook(lambda _, given: (given[0], given[1], state["mask"], *given[3:]))
        for layer in (block.attn1.norm_k, block.attn1.to_v):
            layer.register_forward_hook(lambda _, __, out: torch.cat([out[:, :-4].detach(), out[:, -4:]], dim=1))
    samples = []
    for at, example in enumerate(given.examples):
        blocks = []
        for number, call in enumerate(calls[-3:]):
            seen = frame[: 4 * number + 4]
            state["mask"] = seen[:, None] >= seen
            latents = torch.cat([*(each.detach() for each in blocks), call[at].latents], dim=1)
            timesteps = (seen == number) * call[at].timesteps
            velocity = stock(latents[None], timesteps[None], example.video.text[None]).sample[0, :, -1:]
            blocks.append(call[at].latents - call[at].timesteps / 1000 * velocity)
        samples.append(torch.cat(blocks, dim=1))
    pairs = zip(samples, trainer.gradients(given.examples, [each.detach() for each in samples]), strict=True)
    (sum((y - (y - g).detach()).square().mean() / 2 for y, g in pairs) / 2).backward()
    torch.testing.assert_close(
        gradients_by_name, {name: each.grad for name, each in stock.named_parameters()}, atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("objective", ["dmd", "self_forcing"])
def test_two_adapters_on_a_shared_base_train_like_three_separate_models(objective):
    options = {"lora_rank": 2, "student_every": 2, "block_frames": 1, "gradient_checkpointing": True}
    shared = real_trainer(objective=objective, **options)
    assert len(set(shared.networks.values())) == 1
    settings = shared.settings
    roles = {"": "exported", "critic": "trained", "teacher": "frozen"}
    networks = {name: sharding.load(settings, MODEL, "transformer", CPU, role=role) for name, role in roles.items()}
    separate = Distiller(settings, networks.pop(""), shared.objective, CPU, others=networks)
    for step in range(1, 5):
        before = {name: each.clone() for name, each in shared.optimiser.weights.items()}
        assert shared.step(step, [batch_with_text()]) == separate.step(step, [batch_with_text()])
        assert any(not each.equal(before[name]) for name, each in shared.optimiser.weights.items()) == (step % 2 == 0)
    torch.testing.assert_close(shared.tensors(), separate.tensors(), atol=0, rtol=0)
