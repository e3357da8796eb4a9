"""Counts what needs no GPU: a full-size training step's FLOPs and memory, and torch.compile's recompilations."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

from benchmarks.published import write_configs
from benchmarks.tracing import MachinePeaks, traced_flops, traced_machine, traced_memory
from fastvideo_core.files.cache import Cache
from fastvideo_core.models.families import open_model
from fastvideo_core.models.model import Model
from fastvideo_core.models.velocities import random_video
from fastvideo_core.training.memory.estimate import GIB, estimate_memory
from fastvideo_core.training.memory.planner import Hardware, Planner
from fastvideo_core.training.memory.step import MemoryPlan, Workload
from fastvideo_core.training.network import sharding
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings

SMALL = "Wan2.1-T2V-1.3B"
LARGE = "Wan2.1-T2V-14B"
PAIR = "Wan2.2-T2V-A14B"
HOME_MACHINES = {"rtx4090": 81, "rtx3060-12gb": 33}  # each card, and the frames of 832x480 that it trains on
HOME_HOST_GIB = 31  # what a machine with 32 GB reports
# Latent (frames, height, width) of stills and clips, in portrait and landscape.
BUCKETS = [
    (5, 8, 12),
    (5, 12, 8),
    (3, 8, 8),
    (1, 16, 16),
    (9, 4, 4),
    (1, 8, 12),
    (2, 6, 10),
    (7, 10, 6),
    (21, 4, 6),
    (13, 14, 22),
]


def settings_for(model: Model, **options: Any) -> TrainSettings:
    return TrainSettings.parse({"model_path": model.name, "data_path": "unused", "output_dir": "unused"} | options)


def compilations(buckets: list[tuple[int, int, int]]) -> tuple[int, int]:
    """Return the graph breaks and recompilations of the compiled tiny model over these latent sizes."""
    model = open_model("tiny", Cache())
    device = torch.device("cpu")
    plan = MemoryPlan("attention")
    denoiser = sharding.load(settings_for(model), model, "transformer", World(0, 1, device), plan)
    sharding.arrange_blocks(denoiser, plan, device, compiles=True)
    torch.compiler.reset()
    counters.clear()
    for sides in buckets:
        denoiser([random_video(model, sides, device)])[0].sum().backward()
    return counters["graph_break"].total(), counters["stats"]["unique_graphs"] - 1


def home_machine(model: Model, card: str, **options: Any) -> tuple[Planner, MachinePeaks]:
    """Plan a LoRA of a pair's first expert, with samples, for one of `HOME_MACHINES`. Then trace that plan."""
    lora = {"lora_rank": 32, "expert": "high", "export_adapter_only": True, "mixed_precision": "bf16"}
    settings = settings_for(model, gpu_memory=card, **lora, **options)
    shape = model.geometry.latent_shape(HOME_MACHINES[card], 480, 832)
    tokens = model.geometry.tokens(shape)
    work = Workload(tokens, tokens, shape[1], validation_tokens=tokens, encodes_text=True)
    planner = Planner(settings, model, work, Hardware(int(settings.gpu_memory * GIB), HOME_HOST_GIB * GIB))
    return planner, traced_machine(settings, model, planner.plan, shape)


def print_home_machines(model: Model) -> None:
    for card, frames in HOME_MACHINES.items():
        for options in ({}, {"base_precision": "fp8"}, {"base_precision": "nf4", "optimizer": "adamw8bit"}):
            planner, peaks = home_machine(model, card, **options)
            estimate = estimate_memory(planner.settings, model, planner.work, planner.plan)
            summary = planner.summary()
            print(
                f"{PAIR}, 832x480x{frames}, {card}, {options}, {planner.plan}: by torch's tracker a step takes "
                f"{peaks.step / GIB:.1f} GiB, sampling {peaks.sampling / GIB:.1f}, and pinned inputs "
                f"{peaks.pinned / GIB:.1f}. Estimated: {estimate.allocated / GIB:.1f} allocated, "
                f"{estimate.total / GIB:.1f} with the reserve, {summary['host_bytes'] / GIB:.1f} on the host, "
                f"{estimate.mapped / GIB:.1f} mapped, {summary['reread_bytes'] / GIB:.1f} read again for each pass"
            )


def main(root: Path) -> None:
    models = {name: open_model(str(write_configs(name, root / name)), Cache()) for name in (SMALL, LARGE)}
    for name, model in models.items():
        settings = settings_for(model, mixed_precision="bf16")
        whole, kept = (
            traced_flops(settings, model, MemoryPlan(kind), (16, 20, 60, 104)) for kind in ("full", "attention")
        )
        print(
            f"{name}, 832x480x77, in TFLOP: attention {whole[0] / 1e12:.0f} with whole blocks recomputed and "
            f"{kept[0] / 1e12:.0f} with its outputs kept ({kept[0] / whole[0]:.3f}); products {kept[1] / 1e12:.0f}"
        )
    for name, ranks, options, plan in (
        (SMALL, 1, {}, MemoryPlan("attention", 8)),
        (SMALL, 8, {}, MemoryPlan("full")),
        (LARGE, 1, {"lora_rank": 32}, MemoryPlan("full")),
        (LARGE, 1, {"lora_rank": 32, "base_precision": "fp8"}, MemoryPlan("full")),
        (LARGE, 8, {}, MemoryPlan("attention")),
    ):
        settings = settings_for(models[name], mixed_precision="bf16", **options)
        tokens = 21 * 30 * 52
        traced = traced_memory(settings, models[name], plan, ranks, (16, 21, 60, 104))
        estimate = estimate_memory(settings, models[name], Workload(tokens, tokens, 21, ranks=ranks), plan).allocated
        print(
            f"{name}, 832x480x81, {ranks} ranks, {options}, {plan}: {traced / 1e9:.1f} GB by torch's tracker, "
            f"{estimate / 1e9:.1f} estimated ({estimate / traced - 1:+.1%})"
        )
    print_home_machines(open_model(str(write_configs(PAIR, root / PAIR)), Cache()))
    print(
        "A compiled block over {} buckets: {} graph breaks, {} recompilations".format(
            len(BUCKETS), *compilations(BUCKETS)
        )
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
