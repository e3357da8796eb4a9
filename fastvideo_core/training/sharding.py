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
from fastvideo_core.models.model import Model
from fastvideo_core.models.weight_files import WeightFiles
from fastvideo_core.training import lora
from fastvideo_core.training.parallel import World, local_part, local_rows
from fastvideo_core.training.settings import TrainSettings

# It warns of wrong gradients if an output is changed in place, which nothing here does.
warnings.filterwarnings("ignore", r"FSDP2-wrapped module .* returned a view tensor")

_PRODUCTS = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
]


def uses_bf16(settings: TrainSettings, device: torch.device) -> bool:
    return settings.mixed_precision == "bf16" or (settings.mixed_precision == "auto" and device.type == "cuda")


def build(settings: TrainSettings, model: Model, component: str, world: World, *, frozen: bool = False) -> Denoiser:
    """Sharded, and still on the meta device."""
    block_frames = settings.block_frames if settings.objective == "ode_init" else None
    with torch.device("meta"):
        stock = WanTransformer3DModel.from_config(model.configs[component])
    denoiser = Denoiser(stock, block_frames, world.sequence_group).requires_grad_(not frozen)
    if settings.lora_training and not frozen:
        lora.add_lora(denoiser, settings)
    bf16 = uses_bf16(settings, world.device)
    for name, weight in denoiser.named_parameters():
        if bf16 and not weight.requires_grad and "time_embedder" not in name:
            weight.data = weight.data.bfloat16()

    selective: dict[str, Any] = {"context_fn": partial(create_selective_checkpoint_contexts, _PRODUCTS)}
    for layer in checkpointed_layers(settings, len(denoiser.blocks)):
        options = selective if settings.checkpointing == "ops" else {}
        denoiser.blocks[layer] = checkpoint_wrapper(denoiser.blocks[layer], preserve_rng_state=False, **options)

    if world.mesh:
        offload = CPUOffloadPolicy() if _is_offloaded(settings, world) else OffloadPolicy()
        # Also the root is resharded after a forward pass: otherwise validation would leave stale weights behind.
        shard = partial(fully_shard, mesh=world.mesh, offload_policy=offload, reshard_after_forward=True)
        gathered = torch.bfloat16 if bf16 else None
        for block in denoiser.blocks:
            shard(block, mp_policy=MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False))
        shard(denoiser, mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False))
    return denoiser


def checkpointed_layers(settings: TrainSettings, layers: int) -> range:
    return range(0, layers if settings.checkpointing else 0, 2 if settings.checkpointing == "block_skip" else 1)


def load(settings: TrainSettings, model: Model, component: str, world: World, *, frozen: bool = False) -> Denoiser:
    denoiser, files = build(settings, model, component, world, frozen=frozen), WeightFiles(model, component)
    files.check({name: weight for name, weight in named_weights(denoiser).items() if not lora.is_lora(name)})
    denoiser.to_empty(device="cpu" if _is_offloaded(settings, world) else world.device)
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
        lora.base_name(name).replace("._checkpoint_wrapped_module.", "."): weight
        for name, weight in denoiser.named_parameters()
    }


def _is_offloaded(settings: TrainSettings, world: World) -> bool:
    return settings.cpu_offload and world.device.type == "cuda"
