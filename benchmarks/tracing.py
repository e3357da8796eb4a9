"""A full-size training step on fake tensors and a fake process group: its memory and arithmetic, without a GPU."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from benchmarks.streams import immediate_streams
from fastvideo_core.media.pixels import to_bytes
from fastvideo_core.models.denoiser import Conditions, Denoiser, DenoiserInput
from fastvideo_core.models.loading import empty_transformer
from fastvideo_core.models.model import Model
from fastvideo_core.models.offloading.matrices import matrix_layers, quantise
from fastvideo_core.models.sampled_attention import RowSampling
from fastvideo_core.models.stored_weights import StoredWeight
from fastvideo_core.training.checks import trained_component
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.memory.step import MemoryPlan
from fastvideo_core.training.method import EXPORTED, HIGH_STUDENT, Role
from fastvideo_core.training.methods.dmd import CRITIC
from fastvideo_core.training.methods.dmd.trainer import Distiller, SeededExample
from fastvideo_core.training.network import recomputation, sharding
from fastvideo_core.training.parallel import World
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.trainer import Trainer

_CPU = torch.device("cpu")


class _TotalTracker(MemTracker):
    """A memory tracker without the per-module hooks, which fail on frozen weights and on a second pass."""

    def _pre_fw_hook(self, *_: object) -> None:
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook


@contextmanager
def fake_trainer(settings: TrainSettings, model: Model, plan: MemoryPlan, ranks: int) -> Iterator[Trainer]:
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        world = World.arranged(settings, _CPU)
        settings, component = settings.with_model_defaults(model), trained_component(settings, model)
        networks = sharding.networks_on(
            settings,
            settings.method.starting_models(settings, model),
            lambda base, role, further: sharding.build(
                settings, base, component, world, plan, role=role, further=further
            ),
        )
        if settings.follows_high_student:
            other_plan = plan.for_other_expert(model.family.transformer_size(model).layers)
            role: Role = "exported" if settings.lora_training else "frozen"  # as `find_other_expert` loads it
            networks[HIGH_STUDENT] = sharding.build(
                settings, model, model.transformers[0], world, other_plan, role=role
            )
        objective = settings.method.objective_class(settings, model)
        with FakeTensorMode(allow_non_fake_inputs=True):
            for denoiser in set(networks.values()):
                _fill_with_fakes(denoiser, settings)
            yield settings.method.trainer_class(settings, networks.pop(EXPORTED), objective, world, plan, networks)
    finally:
        dist.destroy_process_group()


def _fill_with_fakes(denoiser: Denoiser, settings: TrainSettings) -> None:
    denoiser.to_empty(device=_CPU)
    for layer in matrix_layers(denoiser):
        weight = torch.empty(layer.out_features, layer.in_features, dtype=layer.dtype)
        precision = settings.base_precision
        layer.matrix = quantise(weight, precision) if precision else StoredWeight(weight, tuple(weight.shape))


def _weights_on_device(denoiser: Denoiser, plan: MemoryPlan) -> Iterator[torch.Tensor]:
    """Yield the weights that stay on the device. The matrices of streamed blocks stand for mapped files."""
    yield from denoiser.parameters()
    streamed = plan.streamed(len(denoiser.blocks))
    for index, block in enumerate(denoiser.blocks):
        for layer in matrix_layers(block) if index not in streamed else ():
            yield layer.matrix.data
            if layer.matrix.scale is not None:
                yield layer.matrix.scale


def fake_batch(model: Model, shape: tuple[int, ...]) -> Batch:
    geometry = model.geometry
    channels = model.configs["transformer"]["in_channels"]
    image = torch.empty(geometry.image_tokens, geometry.image_dim) if geometry.image_tokens else None
    video = DenoiserInput(
        torch.empty(channels, *shape[1:]),
        torch.empty(1),
        torch.empty(geometry.text_length, geometry.text_dim),
        image,
        geometry.native[3],
    )
    audio = None
    if model.uses_audio and geometry.audio:
        tokens = geometry.audio.tokens((shape[1] - 1) * geometry.temporal + 1, geometry.native[3])
        audio = torch.empty(tokens, geometry.audio.channels)
        text = torch.empty(geometry.text_length, geometry.text_dim + geometry.audio.text_dim)
        video = replace(video, text=text, audio=torch.empty_like(audio))
    shapes = {"channels": shape, "features": (geometry.image_tokens, geometry.image_dim)}
    given = {condition: torch.empty(shapes[condition.role]) for condition in geometry.conditions.required}
    given |= Conditions(video.text).with_clean_frames(torch.empty(shape), geometry).tensors
    given_frames = sum(condition.masked_frames for condition in given)
    example = SeededExample("", video, torch.empty(shape), 0, given, given_frames=given_frames, audio_target=audio)
    return Batch([example], torch.ones(1))


def traced_memory(settings: TrainSettings, model: Model, plan: MemoryPlan, ranks: int, shape: tuple[int, ...]) -> int:
    """Return the peak bytes of one training step's passes on latents of this shape, by torch's memory tracker."""
    with immediate_streams(_CPU), fake_trainer(settings, model, plan, ranks) as trainer:
        tracker = _TotalTracker()
        tracker.track_external(*trainer.tensors().values())
        for name, network in trainer.networks.items():
            network_plan = plan.for_other_expert(len(network.blocks)) if name == HIGH_STUDENT else plan
            tracker.track_external(*_weights_on_device(network, network_plan))
        losses_by_network: dict[str, Any] = {EXPORTED: trainer.losses}
        if isinstance(trainer, Distiller):
            trainer.objective.negative_text = torch.empty(1, model.geometry.text_dim)
            losses_by_network = {EXPORTED: partial(trainer.students_losses, 1), CRITIC: partial(trainer.losses, step=1)}
        with tracker:
            for name, losses in losses_by_network.items():
                for number in range(1, settings.gradient_accumulation_steps + 1):
                    trainer.accumulate(number, fake_batch(model, shape), losses, name)
                trainer.networks[name].zero_grad()
        peak: int = tracker.get_tracker_snapshot("peak")[_CPU]["Total"]
        return peak


class MachinePeaks(NamedTuple):
    """Bytes at the peak."""

    step: int  # on the GPU
    sampling: int  # on the GPU, while the other expert samples beside the trained one
    pinned: int  # the blocks' inputs in host memory, as torch's allocator rounds them


def traced_machine(settings: TrainSettings, model: Model, plan: MemoryPlan, shape: tuple[int, ...]) -> MachinePeaks:
    """Trace one GPU's training step and the other expert's pass. The meta device stands for pinned host memory."""
    pinned = []

    def pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
        pinned.append(1 << (tensor.nbytes - 1).bit_length())
        return torch.empty_like(tensor, device="meta")

    other_plan = plan.for_other_expert(model.family.transformer_size(model).layers)
    other = sharding.build(settings, model, model.transformers[-1], World(0, 1, _CPU), other_plan)
    with (
        fake_trainer(settings, model, plan, 1) as trainer,
        immediate_streams(_CPU),
        mock.patch.object(recomputation, "_pinned_copy", pinned_copy),
        mock.patch.object(torch.Tensor, "data_ptr", lambda tensor: id(tensor.untyped_storage())),
    ):
        sharding.arrange_blocks(trainer.denoiser, plan, _CPU)
        sharding.arrange_blocks(other, other_plan, _CPU)
        if plan.inputs_on_host:  # training does this only on CUDA
            inputs_on_host = recomputation.InputsOnHost()
            for block in trainer.denoiser.blocks:
                block.runner = inputs_on_host.around(block.runner)
        batch = fake_batch(model, shape)
        held = [*trainer.tensors().values(), *_weights_on_device(trainer.denoiser, plan)]
        step = _peak_beside(held, partial(trainer.accumulate, 1, batch))

        _fill_with_fakes(other, settings)
        held += _weights_on_device(other, other_plan)
        with torch.no_grad(), sharding.autocast(settings, _CPU):
            sampling = _peak_beside(held, partial(other, [batch.examples[0].video]))
    return MachinePeaks(step, sampling, sum(pinned))


def _peak_beside(held: list[torch.Tensor], work: Callable[[], object]) -> int:
    tracker = _TotalTracker()
    tracker.track_external(*held)
    with tracker:
        work()
    peak: int = tracker.get_tracker_snapshot("peak")[_CPU]["Total"]
    return peak


def traced_flops(
    settings: TrainSettings, model: Model, plan: MemoryPlan, shape: tuple[int, ...], backward_share: float = 1
) -> tuple[int, int]:
    """Return the FLOPs of one forward and backward pass, by torch's counter: (attention, everything else)."""
    with fake_trainer(settings, model, plan, 1) as trainer:
        sampling = RowSampling("CPU", trainer.sampled_backward.min_tokens, backward_share, torch.Generator())
        with sampling.applied():
            return counted_flops(lambda: trainer.accumulate(1, fake_batch(model, shape)))


def counted_flops(work: Callable[[], object]) -> tuple[int, int]:
    """Do some work on the CPU under torch's counter, and return its FLOPs: (attention, everything else)."""

    def forward(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return sdpa_flop_count(query, key, value)

    def backward(gradient: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return sdpa_backward_flop_count(gradient, query, key, value)

    def sparse_forward(query: Any, _key: Any, _value: Any, selected: Any, *_: Any, **__: Any) -> int:
        _, _, slots, width = query
        return int(4 * math.prod(selected) * slots**2 * width)

    kernels = {  # the counter only has formulas for CUDA's attention kernels
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: forward,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
        torch.ops.fvflow.attend_to_selected_tiles: sparse_forward,
        torch.ops.fvflow.attend_to_selected_tiles_backward: lambda *shapes, **_: sparse_forward(*shapes) * 5 // 2,
    }
    counter = FlopCounterMode(display=False, custom_mapping=kernels)
    with counter:
        work()
    attention = sum(counter.get_flop_counts()["Global"].get(kernel, 0) for kernel in kernels)
    return attention, counter.get_total_flops() - attention


def traced_decoding(model: Model, shape: tuple[int, ...], convert: Callable[[Any], None] | None = None) -> int:
    """Return the peak bytes of decoding these latents in tiles, with the weights but without cuDNN's workspace.

    `convert` changes the VAE's precision first.
    """

    def decode(vae: Any) -> None:
        vae.enable_tiling()
        to_bytes(vae.decode(torch.empty(1, *shape, dtype=vae.dtype)).sample[0])

    return _traced_vae(model, decode, convert)


def traced_encoding(model: Model, size: tuple[int, int, int]) -> int:
    """Return the peak bytes of diffusers' VAE encoding a video of (frames, height, width), with the weights."""
    return _traced_vae(model, lambda vae: vae.encode(torch.empty(1, 3, *size)))


def _traced_vae(model: Model, work: Callable[[Any], object], convert: Callable[[Any], None] | None = None) -> int:
    vae = empty_transformer(model, "vae")
    if convert:
        convert(vae)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        tracker = _TotalTracker()
        tracker.track_external(*vae.to_empty(device=_CPU).parameters())
        with tracker:
            work(vae)
        peak: int = tracker.get_tracker_snapshot("peak")[_CPU]["Total"]
        return peak
