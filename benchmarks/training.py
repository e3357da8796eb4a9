"""Times our trainer against a bare diffusers loop, and packed batches against padded and single samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel

from benchmarks.published import TINY
from benchmarks.race import DEVICE, LONG_JOB, ON_CUDA, race, record, report, report_races
from benchmarks.wan import Scale, without_clip
from fastvideo_core import write_rows
from fastvideo_core.models.attention import use_attention_kernel
from fastvideo_core.models.devices import release_memory
from fastvideo_core.models.families import open_model
from fastvideo_core.models.racing import Racer
from fastvideo_core.process.meter import timed
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.data.loader import Loader, make_sample_order
from fastvideo_core.training.forecast import planner_for
from fastvideo_core.training.memory.estimate import estimate_memory
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.monitoring.tracking import Throughput
from fastvideo_core.training.network import sharding
from fastvideo_core.training.network.variants import choose_variants
from fastvideo_core.training.objective import Example
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import Trainer

_WORLD = World(0, 1, DEVICE)
_STEPS = 4
_PACKS = 6 if ON_CUDA else 12
# The memory plan must leave 17 GiB for the bare loop, which shares the GPU.
SHARED_GPU_OPTIONS = {"gpu_memory": torch.cuda.mem_get_info()[1] / 2**30 - 17} if ON_CUDA else {}


class OurTrainingLoop:
    """Our trainer, with the memory plan and kernel variants of a long run. Each call takes one step."""

    def __init__(
        self, root: Path, model_path: Path, rows: Path, plan: MemoryPlan | None = None, **options: Any
    ) -> None:
        places = {"model_path": model_path, "data_path": rows, "output_dir": root / "run", "cache_dir": root / "cache"}
        settings = TrainSettings.parse(places | {"max_train_steps": LONG_JOB} | options)
        model = open_model(settings.model_path, settings.cache)
        data = TrainingData(settings, model)
        self.racer = Racer(settings.variants, settings.cache, DEVICE)
        planner = planner_for(settings, model, data, _WORLD)
        self.plan = plan = plan or planner.plan
        self.estimate = estimate_memory(settings, model, planner.work, plan)
        self.variants = choose_variants(settings, model, plan, data.largest_shape, self.racer)
        denoiser = sharding.load(settings, model, "transformer", _WORLD, plan)
        sharding.arrange_blocks(denoiser, plan, DEVICE, compiles=self.variants["training"] == "compiled")
        self.trainer = Trainer(settings, denoiser, data.objective, _WORLD, plan)
        self.throughput = Throughput(settings, model, _WORLD)
        self._steps = Loader(data, settings, _WORLD).steps(make_sample_order(data, settings, 1), 1000)
        self.seconds: dict[str, float] = {}
        self.examples: list[list[Example]] = []

    def __call__(self, _: int = 0) -> float:
        with timed(self.seconds, "data"):
            self.batches = next(self._steps).batches
        self.examples.append([example for batch in self.batches for example in batch.examples])
        with timed(self.seconds, "model"), use_attention_kernel(self.variants["attention"], DEVICE):
            return self.trainer.step(len(self.examples), self.batches)["train_loss"]


def diffusers_step(model_path: Path, *, recomputes: bool) -> Callable[[Sequence[Example]], float]:
    model = WanTransformer3DModel.from_pretrained(model_path / "transformer").to(DEVICE).train()
    if recomputes:
        model.enable_gradient_checkpointing()
    return plain_step(model, lambda *inputs: model(*inputs).sample)


def plain_step(model: torch.nn.Module, predict: Callable[..., torch.Tensor]) -> Callable[[Sequence[Example]], float]:
    """Return a plain training step on examples in memory, which it zero-pads to one size.

    `predict` takes the latents, the timesteps and the text.
    """
    adam = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=1e-4)

    def step(examples: Sequence[Example]) -> float:
        frames = max(each.target.shape[1] for each in examples)
        latents, target = (
            torch.stack([F.pad(tensor, (0, 0, 0, 0, 0, frames - tensor.shape[1])) for tensor in tensors]).to(DEVICE)
            for tensors in zip(*((each.video.latents, each.target) for each in examples), strict=True)
        )
        timesteps = torch.cat([e.video.timesteps for e in examples])
        text = torch.stack([e.video.text for e in examples])
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_CUDA):
            loss = F.mse_loss(predict(latents, timesteps.to(DEVICE), text.to(DEVICE)).float(), target)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        return loss.item()

    return step


def random_rows(root: Path, name: str, scale: Scale, lengths: Sequence[int], text_dim: int = 4096) -> Path:
    size = scale.height // 8, scale.width // 8
    rows = (
        {"id": str(at), "vae_latent": torch.randn(16, frames, *size), "text_embedding": torch.randn(60, text_dim)}
        for at, frames in enumerate(lengths)
    )
    write_rows(root / f"{name}.parquet", "t2v", rows, latents_normalized=True)
    return root / f"{name}.parquet"


def step(root: Path, scale: Scale) -> None:
    model = without_clip(root)
    rows = random_rows(root, "clips", scale, [20] * 8)
    ours = OurTrainingLoop(root, model, rows, exact_backward=True, **SHARED_GPU_OPTIONS)
    bare = diffusers_step(model, recomputes=ON_CUDA)
    first = abs(ours() - bare(ours.examples[-1]))
    ours.seconds.clear()
    results = race({"ours": ours, "diffusers": lambda _: bare(ours.examples[-1])}, _STEPS)
    report(
        "exact training step, 77 frames", results, max(first, abs(results["ours"].output - results["diffusers"].output))
    )
    figures = ours.throughput.of(ours.batches, results["ours"].seconds)
    figures["data_share"] = ours.seconds["data"] / sum(ours.seconds.values())
    description = ", ".join(f"{name} {value:.3g}" for name, value in figures.items())
    record("  ours", f"{ours.plan}; {description}", plan=str(ours.plan), **figures)
    report_races(ours.racer.races)


def training_memory(root: Path, scale: Scale) -> None:
    """Compare a step's GPU memory under each memory plan with the estimate. Compiled blocks need less."""
    if not ON_CUDA:
        return print("training memory: skipped, since there is no GPU.")
    model = without_clip(root)
    rows = random_rows(root, "full-length", scale, [21] * 2)
    for plan, options in (
        (None, {}),
        (MemoryPlan("attention"), {}),
        (MemoryPlan("full"), {}),
        (MemoryPlan("full"), {"lora_rank": 32}),
        (MemoryPlan("full", inputs_on_host=True), {"lora_rank": 32, "base_precision": "fp8"}),
    ):
        ours = None
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        ours = OurTrainingLoop(root, model, rows, plan, variants="stock", exact_backward=True, **options)
        ours()
        figures = {
            "seconds": race({"ours": ours}, 1)["ours"].seconds,
            "allocated": torch.cuda.max_memory_allocated() / 1e9,
            "reserved": torch.cuda.max_memory_reserved() / 1e9,
            "estimated": ours.estimate.allocated / 1e9,
            "planned": ours.estimate.total / 1e9,
        }
        description = (
            "{allocated:.1f} GB allocated, {estimated:.1f} estimated; {reserved:.1f} reserved, {planned:.1f} planned"
        )
        record(f"81 frames, {options}, {ours.plan}", (description + "; {seconds:.2f} s").format(**figures), **figures)


def packing(root: Path, scale: Scale) -> None:
    """Compare the useful tokens per second of packed, padded and single samples.

    A third of the samples are stills, and the others have 5 to 21 latent frames. A pack holds two of the longest.
    A CPU takes the tiny model at 224x128, whose sequences are as long for its width as Wan's are at 480p.
    """
    model = without_clip(root)
    text_dim = 4096
    if not ON_CUDA:
        model = TINY / "t2v"
        text_dim = 32
        scale = replace(scale, height=128, width=224)
    rows = random_rows(root, "mixed", scale, [1] * 8 + list(range(5, 22)), text_dim)
    cap = 42 * scale.height * scale.width // 256
    plan = MemoryPlan("full" if ON_CUDA else None)  # so that packing is all that differs from the bare loop
    packed, single = (
        OurTrainingLoop(root, model, rows, plan, variants="stock", exact_backward=True, pack_tokens=each)
        for each in (cap, None)
    )
    single.trainer = packed.trainer
    bare = diffusers_step(model, recomputes=ON_CUDA)  # a third set of weights would not fit 80 GB
    single(), packed(), bare(single.examples[0])  # to warm up
    seconds: dict[str, float] = {}
    tokens = dict.fromkeys(("packed", "padded", "one sample a step"), 0)
    for _ in range(_PACKS):
        with timed(seconds, "packed"):
            packed()
        examples = packed.examples[-1]
        with timed(seconds, "one sample a step"):
            for _ in examples:
                single()
        drawn = [each for step in single.examples[-len(examples) :] for each in step]
        with timed(seconds, "padded"):
            for at in range(0, len(drawn), 2):
                bare(drawn[at : at + 2])
        for name, taken in zip(tokens, (examples, drawn, drawn), strict=True):
            tokens[name] += sum(math.prod(each.target.shape[1:]) // 4 for each in taken)
    rates = {name: count / seconds[name] for name, count in tokens.items()}
    description = "; ".join(f"{name} {rate:.0f} ({rates['packed'] / rate:.2f}x)" for name, rate in rates.items())
    record("useful tokens a second", description, **rates)
