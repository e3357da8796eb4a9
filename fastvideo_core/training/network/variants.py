"""Choosing a run's attention kernel, and whether to compile its blocks.

A new run times the candidates on one block, which is called a race. A resumed run keeps its checkpoint's choice.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from fastvideo_core.models.attention import choose_attention, use_attention_kernel
from fastvideo_core.models.audio import join_audio
from fastvideo_core.models.denoiser import Denoiser, DenoiserInput
from fastvideo_core.models.devices import relative_error
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import RaceCandidates, Racer
from fastvideo_core.models.variants import RACE, STOCK, RaceResult
from fastvideo_core.models.velocities import random_video
from fastvideo_core.training.checks import trained_component
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.memory.planner import Planner
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.network import sharding
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings

_PATHS = ("attention", "training")  # the two choices: the attention kernel, and eager or compiled blocks
_SMALL_SIDE = 32  # the height and width of the latents on which eager mode's rounding error is measured


def variants_for_run(
    planner: Planner, data: TrainingData, device: torch.device, earlier: Mapping[str, str] | None
) -> tuple[dict[str, str], list[RaceResult]]:
    """Return a run's variants, and the races that chose them. `earlier` is a resumed run's choice."""
    settings = planner.settings
    racer = Racer(settings.variants, settings.cache, device)
    if earlier is not None and RACE not in settings.variants:
        return {path: racer.pinned(path) or earlier.get(path, STOCK) for path in _PATHS}, []
    sizes_vary = any(source.tokens.min() < planner.work.longest for source in data.sources)
    chosen = choose_variants(settings, planner.model, planner.plan, data.largest_shape, racer, sizes_vary=sizes_vary)
    return chosen, racer.races


def choose_variants(
    settings: TrainSettings, model: Model, plan: MemoryPlan, shape: Shape, racer: Racer, *, sizes_vary: bool = False
) -> dict[str, str]:
    """Choose on one rank, before weights load. `shape` is the largest sample."""
    device = racer.device
    component = trained_component(settings, model)
    size = model.family.transformer_size(model, component)
    frames = min(shape[1], settings.num_latent_t or shape[1])
    block = settings.causal_frames or 1
    tokens = model.geometry.tokens((frames, *shape[2:]))
    passes = settings.max_train_steps * settings.gradient_accumulation_steps * settings.train_batch_size
    flops = 3 * passes * sum(size.forward_flops(tokens)) / settings.sp_size
    dtype = sharding.compute_dtype(settings, device)
    heads = size.heads // settings.sp_size, size.head_width
    attention = choose_attention(racer, (tokens, *heads), dtype, flops, trains=True)

    rank_shape = [max(1, frames // settings.sp_size // block) * block, *shape[2:]]
    plan = MemoryPlan(plan.checkpointing)
    kind = settings.model_dump(include={"objective", "lora_training", "lora_rank", "base_precision", "allow_tf32"})
    with use_attention_kernel(attention, device):
        candidates = partial(_race_candidates, settings, model, plan, rank_shape, device, sizes_vary)
        cache_key_parts = [model.configs[component], kind, str(plan), str(dtype), attention, sizes_vary]
        training = racer.choose("training", cache_key_parts, rank_shape, flops, candidates)
    return {"attention": attention, "training": training}


def _race_candidates(
    settings: TrainSettings, model: Model, plan: MemoryPlan, shape: list[int], device: torch.device, sizes_vary: bool
) -> RaceCandidates:
    """Build the eager and the compiled trial. Their tolerance comes from the eager trial's error against float32."""
    block = settings.causal_frames or 1
    video = random_video(model, shape, device, spans=shape[0] // block if settings.causal_frames else 1)
    small = video.cropped(block, _SMALL_SIDE)
    in_float32 = settings.model_copy(update={"mixed_precision": "no"})
    exact = _run_trial(in_float32, first_block(in_float32, model, plan, device), plan, compiles=False, video=small)
    trial = partial(_run_trial, settings, first_block(settings, model, plan, device), plan)
    videos = [video]
    if sizes_vary:  # a second size makes torch compile the graph that serves any size
        videos.insert(0, video.cropped(block, _SMALL_SIDE // 2))

    def run_on_all_videos(compiles: bool) -> list[Tensor]:
        return [tensor for trial_video in videos for tensor in trial(compiles, trial_video)]

    trials = {STOCK: partial(run_on_all_videos, compiles=False), "compiled": partial(run_on_all_videos, compiles=True)}
    return RaceCandidates(trials, relative_error(trial(compiles=False, video=small), exact))


def first_block(settings: TrainSettings, model: Model, plan: MemoryPlan, device: torch.device) -> Denoiser:
    component = trained_component(settings, model)
    one_block_model = model.with_one_block(component)
    denoiser = sharding.load(settings, one_block_model, component, World(rank=0, size=1, device=device), plan)
    if denoiser.sparsity:  # rounding decides between tiles that score alike, which would look like a variant's error
        denoiser.sparsity = 0.0
    random = torch.Generator()
    for name, weight in denoiser.named_parameters():
        if "lora_B" in name:  # randomise it, since its initial zeros would hide a wrong product
            weight.detach().copy_(0.02 * torch.randn(weight.shape, generator=random.manual_seed(0)))
    return denoiser


def _run_trial(
    settings: TrainSettings, denoiser: Denoiser, plan: MemoryPlan, compiles: bool, video: DenoiserInput
) -> list[Tensor]:
    """Run a forward and backward pass, and return the velocity and the block's gradients."""
    device = video.latents.device
    sharding.arrange_blocks(denoiser, plan, device, compiles=compiles)
    denoiser.zero_grad()
    with sharding.autocast(settings, device):
        (velocity,) = denoiser([video])
    (velocity - join_audio(video.latents[: len(velocity)], video.audio)).square().mean().backward()
    gradients = [weight.grad.flatten() for weight in denoiser.blocks.parameters() if weight.grad is not None]
    return [velocity.detach(), torch.cat(gradients)]
