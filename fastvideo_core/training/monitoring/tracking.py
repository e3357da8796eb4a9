"""A run's metrics: measuring each step's throughput, and logging to metrics.jsonl, TensorBoard and W&B."""

import json
import logging
import os
import resource
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.locations import name_of
from fastvideo_core.models.geometry import Shape
from fastvideo_core.models.model import Model
from fastvideo_core.models.vsa.sparsity import forward_flops
from fastvideo_core.training.data.loader import Batch
from fastvideo_core.training.monitoring.log_files import GrowingFile, TensorBoardLog
from fastvideo_core.training.network.sharding import uses_bf16
from fastvideo_core.training.network.sparsity import as_trained
from fastvideo_core.training.parallel import World
from fastvideo_core.training.run_folder import METRICS, TRACKER_ID, RunFolder, parse_metrics_line
from fastvideo_core.training.settings import TrainSettings

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 30
_FINISH_SECONDS = 20
_WANDB_SERVICE = "WANDB_SERVICE"  # an environment variable, set while this process has a W&B service
# Dense bf16 with float32 sums, from NVIDIA's data sheets. The first key found in a GPU's name applies.
_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


class Tracker:
    def __init__(self, settings: TrainSettings, folder: RunFolder, step: int) -> None:
        """Start logging after `step`. Stored lines of later steps are from work that was lost, and are dropped."""
        self._storage = folder.storage
        self.last: dict[str, Any] = {}  # the metrics of the latest step
        kept_lines = []
        with suppress(FileNotFoundError):
            for line in self._storage.read(METRICS).splitlines(keepends=True):
                values = parse_metrics_line(line)
                if values and values["step"] <= step and line.endswith(b"\n"):
                    kept_lines.append(line)
                    self.last = values
        self._metrics_file = GrowingFile(self._storage, METRICS, b"".join(kept_lines))
        self._tensorboard = TensorBoardLog(self._storage, step)
        self._uploaded_at = time.monotonic()
        self._owns_service = _WANDB_SERVICE not in os.environ
        self._wandb = _start_wandb_run(settings, folder, step)

    def log(self, metrics: Mapping[str, Any]) -> None:
        self.last = dict(metrics)
        self._metrics_file.write(json.dumps(metrics).encode() + b"\n")
        self._tensorboard.log(metrics)
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self._try_flush()
        self._call_wandb(lambda run: run.log(dict(metrics)))

    def log_validation(self, step: int, videos: Mapping[int, Sequence[tuple[Path, str]]], ssim: float | None) -> None:
        """Log a validation. `videos`, which only W&B gets, lists files with their captions, by sampling steps."""
        scores = {"step": step} | ({} if ssim is None else {"validation_ssim": ssim})
        self._tensorboard.log(scores)
        if self._wandb:
            import wandb

            logged: dict[str, Any] = {}
            for steps, files in videos.items():
                clips = [wandb.Video(str(path), caption, format="mp4") for path, caption in files]
                logged[f"validation_videos_{steps}_steps"] = clips
            self._call_wandb(lambda run: run.log(logged | scores))

    def flush(self) -> None:
        self._metrics_file.upload()
        self._tensorboard.file.upload()
        self._uploaded_at = time.monotonic()

    def close(self, *, failed: bool) -> None:
        """Flush the metrics, and finish the W&B run. After a failure, wait only briefly for W&B."""
        self._try_flush()
        finishing = threading.Thread(target=self._finish_wandb, args=[int(failed)], daemon=True)
        finishing.start()
        finishing.join(_FINISH_SECONDS if failed else None)

    def _finish_wandb(self, status: int) -> None:
        self._call_wandb(lambda run: run.finish(exit_code=status))
        if self._wandb and self._owns_service:
            import wandb

            self._call_wandb(lambda _: wandb.teardown())

    def _try_flush(self) -> None:
        """Upload the metrics, and only warn on failure. That is safe because each checkpoint flushes them first."""
        try:
            self.flush()
        except storage_errors() as error:
            self._uploaded_at = time.monotonic()
            log.warning("Could not upload %s (%s).", METRICS, describe_error(error))

    def _call_wandb(self, call: Callable[[Any], None]) -> None:
        """Call W&B, and stop using it if it fails. A signal to the job ends W&B's process before the checkpoint."""
        try:
            if self._wandb:
                call(self._wandb)
        except Exception as error:  # noqa: BLE001 - whatever W&B does, training goes on
            self._wandb = None
            log.warning("W&B has stopped recording (%s). %s has every step.", describe_error(error), METRICS)


def _start_wandb_run(settings: TrainSettings, folder: RunFolder, step: int) -> Any:
    """Start this attempt's W&B run. Attempts that resume each other form a group.

    One W&B run cannot hold them: its history never goes back, and syncing an offline part replaces the part before.
    """
    if not step:
        folder.storage.delete(TRACKER_ID)
    mode: Any = settings.wandb_mode or os.environ.get("WANDB_MODE") or "offline"
    if mode == "disabled":
        return None
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if not folder.storage.size(TRACKER_ID):
        folder.storage.write(TRACKER_ID, secrets.token_hex(6).encode())
    directory = settings.output_dir if folder.storage.local else str(settings.cache.root)
    os.makedirs(directory, exist_ok=True)
    # Turn off W&B's survey of the machine, which records the command line and queries cloud metadata services.
    quiet = wandb.Settings(
        silent=True, console="off", disable_git=True, x_disable_meta=True, x_disable_stats=mode != "online"
    )
    name = settings.wandb_run_name or name_of(settings.output_dir)
    try:
        run = wandb.init(
            project=settings.tracker_project_name,
            name=f"{name} from step {step}" if step else name,
            id=secrets.token_hex(6),
            group=os.environ.get("WANDB_RUN_GROUP") or folder.storage.read(TRACKER_ID).decode(errors="replace"),
            mode=mode,
            dir=directory,
            config=settings.model_dump(mode="json"),
            settings=quiet,
            reinit="create_new",  # beside any run of the caller's
        )
    except wandb.Error as error:
        raise RequestError(f"Cannot start W&B ({error}). Set WANDB_API_KEY, or give --wandb-mode offline.") from None
    run.define_metric("*", step_metric="step")  # W&B's own step starts at 0 in each attempt
    return run


def peak_flops(gpu_name: str) -> float:
    """Return a GPU's peak bf16 operations per second, or 0 for an unknown GPU."""
    return 1e12 * next((rate for name, rate in _TERAFLOPS.items() if name in gpu_name), 0)


class Throughput:
    """Measures each step's speed and peak memory. `mfu` assumes one network, so other methods do not report it."""

    def __init__(self, settings: TrainSettings, model: Model, world: World) -> None:
        self._settings = settings
        self._geometry = model.geometry
        self._world = world
        self._size = model.family.transformer_size(as_trained(settings, model))
        self._peak_flops = 0.0
        if world.device.type == "cuda" and uses_bf16(settings, world.device) and not settings.method.networks:
            self._peak_flops = peak_flops(torch.cuda.get_device_name(world.device))

    def of(self, batches: Iterable[Batch], seconds: float, sparsity: float | None = None) -> dict[str, float]:
        """Return a step's speed over all ranks, and this rank's peak memory. Each rank passes its own batches."""
        world = self._world
        shapes = [example.sequence_shape for batch in batches for example in batch.examples]
        rank_tokens = sum(map(self._geometry.tokens, shapes))
        rank_flops = sum(self.flops(shape, sparsity) for shape in shapes)
        rank_counts = torch.tensor([rank_tokens, rank_flops], dtype=torch.float64)
        tokens, flops = (world.total(rank_counts) / world.sequence_size / seconds).tolist()
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if world.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(world.device)
        utilisation = {"mfu": flops / world.size / self._peak_flops} if self._peak_flops else {}
        vsa = {} if sparsity is None else {"vsa_sparsity": sparsity}
        return {"tokens_per_second": tokens, **utilisation, "peak_memory_bytes": peak, **vsa}

    def flops(self, shape: Shape, sparsity: float | None = None) -> float:
        """Count a forward and a backward pass, without any recomputation. Frozen weights need no gradients."""
        products, attention = forward_flops(self._size, self._geometry, shape, sparsity)
        if self._settings.causal_frames:  # each block of frames sees only itself and those before it
            attention *= (1 + self._settings.causal_frames / shape[1]) / 2
        return (2 if self._settings.lora_training else 3) * products + 3 * attention
