"""Training steps through the trainer, beside a bare diffusers loop; and packs beside padded and single samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel

from benchmarks.race import DEVICE, ON_CUDA, race, report
from benchmarks.wan import TINY, Scale
from fastvideo_core import write_rows
from fastvideo_core.models.model import open_model
from fastvideo_core.models.modules import release_memory
from fastvideo_core.stopwatch import timed
from fastvideo_core.training import sharding
from fastvideo_core.training.corpus import Corpus
from fastvideo_core.training.forecast import forecast
from fastvideo_core.training.loader import Loader
from fastvideo_core.training.objectives import Example
from fastvideo_core.training.order import order_for
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import Trainer

_WORLD = World(0, 1, DEVICE)
_STEPS, _PACKS = 4, 6 if ON_CUDA else 12


class _Ours:
    """The trainer's loop, one step for each call."""

    def __init__(self, root: Path, model_path: Path, rows: Path, **options: Any) -> None:
        places = {
            "model_path": model_path,
            "data_path": rows,
            "output_dir": root / "run",
            "cache_dir": root / "cache",
        }
        self.settings = settings = TrainSettings.parse(places | {"gradient_checkpointing": ON_CUDA} | options)
        model = open_model(settings.model_path, settings.cache)
        corpus = Corpus(settings, model)
        self.trainer = Trainer(
            settings, sharding.load(settings, model, "transformer", _WORLD), corpus.objective, _WORLD
        )
        self._steps = Loader(corpus, settings, _WORLD).steps(order_for(corpus, settings, 1), 1000)
        self.seconds: dict[str, float] = {}
        self.examples: list[list[Example]] = []

    def __call__(self, _: int = 0) -> float:
        with timed(self.seconds, "data"):
            batches = next(self._steps).batches
        self.examples.append([example for batch in batches for example in batch.examples])
        with timed(self.seconds, "model"):
            return self.trainer.step(len(self.examples), batches)["train_loss"]


def _bare_loop(model_path: Path) -> Callable[[Sequence[Example]], float]:
    """Its examples are in memory already. Several are zero-padded to one size."""
    model = WanTransformer3DModel.from_pretrained(model_path / "transformer").to(DEVICE).train()
    if ON_CUDA:
        model.enable_gradient_checkpointing()
    adam = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=1e-4)

    def step(examples: Sequence[Example]) -> float:
        frames = max(each.target.shape[1] for each in examples)
        latents, target = (
            torch.stack([F.pad(tensor, (0, 0, 0, 0, 0, frames - tensor.shape[1])) for tensor in tensors]).to(DEVICE)
            for tensors in zip(*((each.video.latents, each.target) for each in examples), strict=True)
        )
        timesteps, text = (
            torch.cat([e.video.timesteps for e in examples]),
            torch.stack([e.video.text for e in examples]),
        )
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_CUDA):
            loss = F.mse_loss(model(latents, timesteps.to(DEVICE), text.to(DEVICE)).sample.float(), target)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        return loss.item()

    return step


def _without_clip(root: Path) -> Path:
    """Or training would ask the rows for its features."""
    if not (root / "t2v").exists():
        (root / "t2v").mkdir()
        for part in ("model_index.json", "vae", "text_encoder", "transformer", "scheduler"):
            (root / "t2v" / part).symlink_to(root / "model" / part)
    return root / "t2v"


def _rows(root: Path, name: str, scale: Scale, lengths: Sequence[int], text_dim: int = 4096) -> Path:
    size = scale.height // 8, scale.width // 8
    rows = (
        {"id": str(at), "vae_latent": torch.randn(16, frames, *size), "text_embedding": torch.randn(60, text_dim)}
        for at, frames in enumerate(lengths)
    )
    write_rows(root / name, "t2v", rows, latents_normalized=True)
    return root / name


def step(root: Path, scale: Scale) -> None:
    model = _without_clip(root)
    ours, bare = _Ours(root, model, _rows(root, "clips.parquet", scale, [20] * 8)), _bare_loop(model)
    first = abs(ours() - bare(ours.examples[-1]))
    ours.seconds.clear()
    results = race({"ours": ours, "diffusers": lambda _: bare(ours.examples[-1])}, _STEPS)
    report("training step, 77 frames", results, max(first, abs(results["ours"].output - results["diffusers"].output)))
    print(f"  waiting for data: {ours.seconds['data'] / sum(ours.seconds.values()):.2%} of the time")


def training_memory(root: Path, scale: Scale) -> None:
    """What a step allocates on the GPU, beside the estimate of `train --dry-run`."""
    if not ON_CUDA:
        return print("training memory: skipped, since there is no GPU.")
    model, rows = _without_clip(root), _rows(root, "full-length.parquet", scale, [21] * 2)
    for options in (
        {},
        {"lora_rank": 32},
        {"lora_rank": 32, "enable_gradient_checkpointing_type": "ops"},
        {"pack_tokens": 42 * scale.height * scale.width // 256},
    ):
        release_memory()
        torch.cuda.reset_peak_memory_stats()
        ours = _Ours(root, model, rows, **options)
        ours()
        seconds = race({"ours": ours}, 1)["ours"].seconds
        print(
            f"training memory, 81 frames, {options}: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB allocated, "
            f"{torch.cuda.max_memory_reserved() / 1e9:.1f} reserved, "
            f"{forecast(ours.settings)['memory_bytes'] / 1e9:.1f} estimated; {seconds:.2f} s a step"
        )
        del ours


def packing(root: Path, scale: Scale) -> None:
    """A third are stills, and the others have 5 to 21 latent frames. A pack holds as much as two of the longest.

    A CPU takes the tiny model at 224x128, whose sequences are as long for its width as Wan's are at 480p.
    """
    model, text_dim = _without_clip(root), 4096
    if not ON_CUDA:
        model, text_dim, scale = TINY / "t2v", 32, replace(scale, height=128, width=224)
    rows, cap = (
        _rows(root, "mixed.parquet", scale, [1] * 8 + list(range(5, 22)), text_dim),
        42 * scale.height * scale.width // 256,
    )
    packed, single = _Ours(root, model, rows, pack_tokens=cap), _Ours(root, model, rows)
    single.trainer, bare = packed.trainer, _bare_loop(model)  # a third set of weights would not fit 80 GB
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
    print(
        "useful tokens a second: "
        + "; ".join(f"{name} {rate:.0f} ({rates['packed'] / rate:.2f}x)" for name, rate in rates.items())
    )
