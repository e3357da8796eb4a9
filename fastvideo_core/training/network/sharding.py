"""Building a denoiser on the meta device, sharding it with FSDP, and loading only this rank's part."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from fastvideo_core.models.denoiser import Denoiser, Runner, run_block_directly
from fastvideo_core.models.loading import WeightFiles, empty_transformer
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading.matrices import matrix_layers, to_matrix_layer
from fastvideo_core.models.offloading.placing import place_block
from fastvideo_core.models.offloading.sizes import matrix_size, stored_bytes_per_weight
from fastvideo_core.models.offloading.streaming import BlockStream
from fastvideo_core.models.stored_weights import StoredWeight
from fastvideo_core.models.vsa.sparsity import with_stored_gates
from fastvideo_core.training.checks import lora_layers
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.method import EXPORTED, Role
from fastvideo_core.training.network import lora
from fastvideo_core.training.network.lora import InitialLora
from fastvideo_core.training.network.recomputation import InputsOnHost, recomputing_runner, streaming_runner
from fastvideo_core.training.network.sparsity import as_trained
from fastvideo_core.training.parallel import World, local_rows, local_tensor
from fastvideo_core.training.settings import TrainSettings

# FSDP warns of wrong gradients if an output is changed in place, which nothing here does.
warnings.filterwarnings("ignore", r"FSDP2-wrapped module .* returned a view tensor")


def uses_bf16(settings: TrainSettings, device: torch.device) -> bool:
    return settings.mixed_precision == "bf16" or (settings.mixed_precision == "auto" and device.type == "cuda")


def compute_dtype(settings: TrainSettings, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if uses_bf16(settings, device) else torch.float32


def autocast(settings: TrainSettings, device: torch.device) -> torch.autocast:
    """Autocast without its cache of bf16 weights, which costs memory and goes stale when the average is swapped in."""
    return torch.autocast(device.type, torch.bfloat16, uses_bf16(settings, device), cache_enabled=False)


def build(
    settings: TrainSettings,
    model: Model,
    component: str,
    world: World,
    plan: MemoryPlan | None = None,
    *,
    role: Role = "exported",
    further: Sequence[str] = (),
) -> Denoiser:
    """Build a sharded denoiser on the meta device, with an adapter for each of the `further` networks that share it.

    The plan defaults to the one that the flags name.
    """
    plan = plan or MemoryPlan.from_flags(settings)
    model = as_trained(settings, model) if role == "exported" else with_stored_gates(model, may_download=False)
    frozen = role == "frozen"
    is_masked = role == "exported" and settings.method.masks_attention
    block_frames = settings.causal_frames if is_masked else None
    denoiser = model.family.denoiser(empty_transformer(model, component), block_frames, world.sequence_group)
    for name, weight in denoiser.named_parameters():
        weight.requires_grad_(not frozen and denoiser.is_trainable(name))
    if settings.lora_training and not frozen:
        lora.add_lora(denoiser, lora_layers(settings, model), settings, further)
    bf16 = uses_bf16(settings, world.device)
    for name, weight in denoiser.named_parameters():
        if bf16 and not weight.requires_grad and not denoiser.keeps_float32(name):
            weight.data = weight.data.bfloat16()

    stored_bytes = stored_bytes_per_weight(model, component)
    is_quantised = matrix_size(stored_bytes, settings.base_precision, value_bytes=2).is_quantised
    streamed = plan.streamed(len(denoiser.blocks))
    for index, block in enumerate(denoiser.blocks):
        if is_quantised or index in streamed:
            for layer in block.modules():
                if type(layer) is nn.Linear and not layer.weight.requires_grad:
                    to_matrix_layer(layer, world.device)
    arrange_blocks(denoiser, plan, world.device)

    if world.mesh:
        offload = CPUOffloadPolicy() if _is_offloaded(plan, world) else OffloadPolicy()
        # Also the root is resharded after a forward pass: otherwise validation would leave stale weights behind.
        shard = partial(fully_shard, mesh=world.mesh, offload_policy=offload, reshard_after_forward=True)
        parameter_dtype = torch.bfloat16 if bf16 else None
        for block in denoiser.blocks:
            shard(block, mp_policy=MixedPrecisionPolicy(parameter_dtype, torch.float32, cast_forward_inputs=False))
        shard(denoiser, mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False))
    return denoiser


def arrange_blocks(denoiser: Denoiser, plan: MemoryPlan, device: torch.device, *, compiles: bool = False) -> None:
    """Have each block recomputed, streamed and compiled as the plan and `compiles` say."""
    maybe_compile = denoiser.compiled if compiles else lambda runner: runner
    inputs_on_host = InputsOnHost() if plan.inputs_on_host and device.type == "cuda" else None

    def run_blocks(runner: Runner, layers: Sequence[int]) -> None:
        denoiser.run_blocks(inputs_on_host.around(runner) if inputs_on_host else runner, layers)

    layers = len(denoiser.blocks)
    direct = maybe_compile(run_block_directly)
    denoiser.run_blocks(direct)
    if plan.checkpointing:
        run_blocks(maybe_compile(recomputing_runner(plan.checkpointing, denoiser.text_length)), plan.recomputed(layers))
    if streamed := plan.streamed(layers):
        stream = BlockStream((denoiser.blocks[index] for index in streamed), device)
        run_blocks(streaming_runner(stream, direct), streamed)


def load(
    settings: TrainSettings,
    model: Model,
    component: str,
    world: World,
    plan: MemoryPlan | None = None,
    *,
    role: Role = "exported",
    start: InitialLora | None = None,
    further: Sequence[str] = (),
) -> Denoiser:
    """Build a denoiser, and read this rank's shard of its weights. Without `start`, a LoRA is freshly initialised."""
    plan = plan or MemoryPlan.from_flags(settings)
    start = start or InitialLora(settings)
    files = WeightFiles(model, component)  # first, since only the files show whether a model has VSA's gates
    denoiser = build(settings, model, component, world, plan, role=role, further=further)
    files.check({name: weight for name, weight in named_weights(denoiser).items() if not lora.is_lora(name)})
    denoiser.to_empty(device="cpu" if _is_offloaded(plan, world) else world.device)
    place_matrices(denoiser, files.stored, settings, plan)
    for name, weight in named_weights(denoiser).items():
        part = local_tensor(weight)
        if not part.numel():
            continue
        rows = local_rows(weight)
        values = start.value(name, weight.shape)[rows] if lora.is_lora(name) else files.read(name, rows)
        part.copy_(values)
    for network in further:
        for name, weight in named_weights(denoiser, network).items():
            if weight.requires_grad:
                local_tensor(weight).copy_(InitialLora(settings).value(name, weight.shape)[local_rows(weight)])
    return denoiser


def place_matrices(
    denoiser: Denoiser, stored: Callable[[str], StoredWeight], settings: TrainSettings, plan: MemoryPlan
) -> None:
    """Give the quantised and the streamed layers their matrices. They are not sharded: each rank has all of them."""
    names = {layer: _diffusers_name(denoiser, f"{name}.weight") for name, layer in denoiser.named_modules()}
    streamed = plan.streamed(len(denoiser.blocks))
    for index, block in enumerate(denoiser.blocks):
        matrices = {layer: stored(names[layer]) for layer in matrix_layers(block)}
        place_block(matrices, settings.base_precision, settings.cache, is_streamed=index in streamed)


def networks_on(
    settings: TrainSettings, starts: Mapping[str, Model], make: Callable[[Model, Role, list[str]], Denoiser]
) -> dict[str, Denoiser]:
    """Return each network's denoiser. `make(model, role, further_networks)` is called once for each shared base."""
    roles = {EXPORTED: "exported", **settings.method.networks}
    denoisers = dict[str, Denoiser]()
    for model, names in settings.method.shared_bases(settings, starts):
        further = [name for name in names[1:] if roles[name] == "trained"]
        denoisers |= dict.fromkeys(names, make(model, cast(Role, roles[names[0]]), further))
    return denoisers


def named_weights(denoiser: Denoiser, network: str = EXPORTED) -> dict[str, nn.Parameter]:
    """Return the model's weights and those of the network's LoRA, if any, by their names in diffusers."""
    adapter_suffix = f".{lora.adapter_for(denoiser, network)}.weight"
    return {
        _diffusers_name(denoiser, name.replace(adapter_suffix, f".{lora.FIRST}.weight")): weight
        for name, weight in denoiser.named_parameters()
        if name.endswith(adapter_suffix) or not lora.is_lora(name)
    }


def _diffusers_name(denoiser: Denoiser, name: str) -> str:
    return denoiser.stored_name(name.replace(".base_layer.", "."))  # its name before peft wrapped its layer


def _is_offloaded(plan: MemoryPlan, world: World) -> bool:
    return plan.cpu_offload and world.device.type == "cuda"
