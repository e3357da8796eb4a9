"""Estimating the disk space of a run's checkpoints and exports, and refusing a run that would not fit."""

import math
import shutil
import tempfile
from dataclasses import dataclass, replace
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import free_disk_bytes
from fastvideo_core.models.headers import unquantised_bytes
from fastvideo_core.models.model import Model
from fastvideo_core.summary import format_bytes
from fastvideo_core.training.network.sparsity import as_trained
from fastvideo_core.training.run_folder import CHECKPOINTS, EXPORT, RunFolder
from fastvideo_core.training.settings import TrainSettings

_TENSOR_OVERHEAD = 2048  # in a checkpoint, each tensor is an archive of its own and has an entry in the index


@dataclass(frozen=True)
class DiskUsage:
    """The size in bytes of one checkpoint, export and LoRA snapshot, and the largest number of each that is kept."""

    checkpoint: int
    checkpoints: int
    export: int
    exports: int
    snapshot: int = 0
    snapshots: int = 0

    @property
    def total(self) -> int:
        return self.checkpoint * self.checkpoints + self.export * self.exports + self.snapshot * self.snapshots


def estimate_disk(settings: TrainSettings, model: Model, component: str, copied: int) -> DiskUsage:
    """Estimate a whole run's disk usage. `copied` is the bytes of frozen components that each export copies."""
    size = model.family.transformer_size(as_trained(settings, model), component)
    blocks = size.layers + 1  # the layers outside the blocks have about as many small tensors as one block
    transformer = 4 * (size.total + blocks * size.block_vectors)
    adapter = 4 * size.layers * size.lora_block(settings.lora_rank) if settings.lora_training else 0
    tensors = size.layers * size.lora_tensors if adapter else blocks * size.block_tensors
    # Each trained network has its weights and two AdamW moments.
    copies = 3 * (1 + len(settings.method.named("trained"))) + bool(settings.ema_decay)
    return DiskUsage(
        checkpoint=copies * ((adapter or transformer) + tensors * _TENSOR_OVERHEAD),
        checkpoints=min(_count_saves_after(0, settings), settings.checkpoints_total_limit + 1),
        # A LoRA is written twice: for diffusers, and for ComfyUI.
        export=2 * adapter + (0 if settings.export_adapter_only else transformer + 4 * size.unused + copied),
        exports=len(_exports_after(0, settings)),
        snapshot=2 * adapter,
        snapshots=len(_snapshots_after(0, settings)),
    )


def forecast_disk(settings: TrainSettings, model: Model, component: str, runs: int = 1) -> dict[str, Any]:
    """Return a forecast's fields about the disk."""
    disk = estimate_disk(settings, model, component, copied=_frozen_bytes(model, component))
    counts = {name: runs * getattr(disk, name) for name in ("checkpoints", "exports", "snapshots")}
    if runs > 1 and not settings.lora_training:
        counts["exports"] += 1  # the model with both trained experts
    disk = replace(disk, **counts)
    return {"disk_bytes": disk.total, "disk": disk, "disk_free_bytes": free_disk_bytes(settings.output_dir)}


def _frozen_bytes(model: Model, component: str) -> int:
    """Measure the parts that an export copies. Until they are downloaded, they count as fp32 and without the VAE."""
    root = model.fetch([])  # the model's folder, without downloading any component
    copied = model.files.keys() - model.single_files.keys() - {component}
    files = [root / name for other in copied for name in model.files[other]]
    if model.has_weights and all(file.exists() for file in files):
        return sum(file.stat().st_size for file in files) + converted_bytes(model, component)
    others = (model.family.transformer_size(model, other).total for other in model.transformers if other != component)
    return 4 * (model.family.text_encoder_weights(model) + sum(others))


def converted_bytes(model: Model, component: str) -> int:
    """Measure the frozen parts that are single files, as an export stores them."""
    frozen = model.single_files.keys() - {component}
    return sum(unquantised_bytes(tensor) for other in frozen for tensor in model.stored_tensors(other).values())


def check_disk(settings: TrainSettings, need: DiskUsage, step: int, *, discards: bool) -> None:
    """Refuse a run that lacks the room to go on from `step`. With `discards`, it first removes earlier results."""
    folder = RunFolder(settings.output_dir)
    exports = _exports_after(step, settings)
    saves = _count_saves_after(step, settings)
    if not saves and folder.has_summary():  # at most the export is written again
        return
    saving_flags = ["--export-adapter-only"] if settings.lora_training and not settings.export_adapter_only else []
    if not folder.storage.local:
        scratch = tempfile.gettempdir()
        free = shutil.disk_usage(scratch).free
        if free < need.export:
            remedy = ", or give ".join(["Set TMPDIR to a folder on a larger disk", *saving_flags])
            raise RequestError(
                f"An export of {format_bytes(need.export)} goes to {settings.output_dir} through {scratch}, which has "
                f"{format_bytes(free)} free. {remedy}."
            )
        return
    stored = sum(folder.storage.sizes(CHECKPOINTS).values())
    existing = folder.exports()
    max_checkpoints = settings.checkpoints_total_limit + 1
    if discards:
        needed = need.checkpoint * min(saves, max_checkpoints) - stored + need.export * (len(exports) - len(existing))
    else:
        growth = min(need.checkpoint * saves, max(need.checkpoint * max_checkpoints - stored, need.checkpoint))
        # Exports are replaced one at a time, so all replacements together need room for one more export.
        needed = growth + need.export * (len(exports.difference(existing)) + bool(exports.intersection(existing)))
    snapshots = _snapshots_after(step, settings).difference(existing)
    needed += need.snapshot * len(snapshots)
    free = shutil.disk_usage(settings.output_dir).free
    if free < needed:
        if snapshots and not settings.snapshot_epochs:
            saving_flags.append("--snapshot-steps 0")
        if need.checkpoints > 2:
            saving_flags.append("--checkpoints-total-limit 1")
        if len(exports) > 1:
            saving_flags.append("--weight-only-checkpointing-steps 0")
        raise RequestError(
            f"The run needs {format_bytes(needed)} more in {settings.output_dir}, which has {format_bytes(free)} free "
            f"(checkpoints: up to {need.checkpoints} of {format_bytes(need.checkpoint)}; exports: {len(exports)} of "
            f"{format_bytes(need.export)}). Free some space, or give "
            f"{' or '.join([*saving_flags, 'another --output-dir'])}."
        )


def _count_saves_after(step: int, settings: TrainSettings) -> int:
    last = settings.max_train_steps
    interval = settings.checkpointing_steps or last
    return math.ceil(last / interval) - step // interval if step < last else 0


def _exports_after(step: int, settings: TrainSettings) -> set[str]:
    return {EXPORT, *_export_names_after(step, settings.weight_only_checkpointing_steps, settings)}


def _snapshots_after(step: int, settings: TrainSettings) -> set[str]:
    return _export_names_after(step, settings.snapshot_interval, settings) - _exports_after(step, settings)


def _export_names_after(step: int, interval: int, settings: TrainSettings) -> set[str]:
    steps = range((step // interval + 1) * interval, settings.max_train_steps + 1, interval) if interval else ()
    return {f"{EXPORT}-{export_step}" for export_step in steps}
