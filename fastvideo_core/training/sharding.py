"""Building a denoiser on the meta device, sharding it from outside, and loading only this rank's part."""

import warnings
from functools import partial
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from fastvideo_core.models.denoiser import Denoiser
from fastvideo_core.models.geometry import TEXT_LENGTH
from fastvideo_core.models.model import Model
from fastvideo_core.models.weight_files import WeightFiles
from fastvideo_core.training import lora
from fastvideo_core.training.memory import MemoryPlan
from fastvideo_core.training.parallel import World, local_part, local_rows
from fastvideo_core.training.settings import TrainSettings

# It warns of wrong gradients if an output is changed in place, which nothing here does.
warnings.filterwarnings("ignore", r"FSDP2-wrapped module .* returned a view tensor")

_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default}
_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
}
_IN_FLOAT32 = frozenset(WanTransformer3DModel._keep_in_fp32_modules)


def uses_bf16(settings: TrainSettings, device: torch.device) -> bool:
    return settings.mixed_precision == "bf16" or (settings.mixed_precision == "auto" and device.type == "cuda")


def build(
    settings: TrainSettings,
    model: Model,
    component: str,
    world: World,
    plan: MemoryPlan | None = None,
    *,
    frozen: bool = False,
) -> Denoiser:
    """Sharded, and still on the meta device. The plan defaults to the one that the flags name."""
    plan = plan or MemoryPlan.from_flags(settings)
    block_frames = settings.block_frames if settings.objective == "ode_init" else None
    with torch.device("meta"):
        stock = WanTransformer3DModel.from_config(model.configs[component])
    denoiser = Denoiser(stock, block_frames, world.sequence_group).requires_grad_(not frozen)
    if settings.lora_training and not frozen:
        lora.add_lora(denoiser, settings)
    bf16 = uses_bf16(settings, world.device)
    for name, weight in denoiser.named_parameters():
        if bf16 and not weight.requires_grad and _IN_FLOAT32.isdisjoint(name.split(".")):
            weight.data = weight.data.bfloat16()

    options: dict[str, Any] = {}
    if policy := {"ops": _keep_products, "attention": _keep_self_attention}.get(plan.checkpointing or ""):
        options["context_fn"] = partial(create_selective_checkpoint_contexts, policy)
    for layer in plan.recomputed(len(denoiser.blocks)):
        denoiser.blocks[layer] = checkpoint_wrapper(denoiser.blocks[layer], preserve_rng_state=False, **options)

    if world.mesh:
        offload = CPUOffloadPolicy() if _is_offloaded(plan, world) else OffloadPolicy()
        # Also the root is resharded after a forward pass: otherwise validation would leave stale weights behind.
        shard = partial(fully_shard, mesh=world.mesh, offload_policy=offload, reshard_after_forward=True)
        gathered = torch.bfloat16 if bf16 else None
        for block in denoiser.blocks:
            shard(block, mp_policy=MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False))
        shard(denoiser, mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False))
    return denoiser


def _keep_products(_context: Any, operation: Any, *_: Any, **__: Any) -> bool:
    return operation in _PRODUCTS or operation in _ATTENTION


def _keep_self_attention(_context: Any, operation: Any, *given: Any, **_: Any) -> bool:
    """Attention to as few keys as the text has is cheap to compute again, and its output is just as large."""
    return operation in _ATTENTION and given[1].shape[2] > TEXT_LENGTH


def load(
    settings: TrainSettings,
    model: Model,
    component: str,
    world: World,
    plan: MemoryPlan | None = None,
    *,
    frozen: bool = False,
) -> Denoiser:
    plan = plan or MemoryPlan.from_flags(settings)
    denoiser, files = build(settings, model, component, world, plan, frozen=frozen), WeightFiles(model, component)
    files.check({name: weight for name, weight in named_weights(denoiser).items() if not lora.is_lora(name)})
    denoiser.to_empty(device="cpu" if _is_offloaded(plan, world) else world.device)
    for name, weight in named_weights(denoiser).items():
        if (part := local_part(weight)).numel():
            rows = local_rows(weight)
            is_new = lora.is_lora(name)
            part.copy_(
                lora.initial_value(name, weight.shape, settings.seed)[rows] if is_new else files.read(name, rows)
            )
    return denoiser


def named_weights(denoiser: nn.Module) -> dict[str, nn.Parameter]:
    """By their names in diffusers, whatever wraps them."""
    return {
        lora.base_name(name).replace("._checkpoint_wrapped_module.", ".").replace("block_tables.", "blocks."): weight
        for name, weight in denoiser.named_parameters()
    }


def _is_offloaded(plan: MemoryPlan, world: World) -> bool:
    return plan.cpu_offload and world.device.type == "cuda"
