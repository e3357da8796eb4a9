"""Rank 0's record of a run: metrics.jsonl always, and W&B."""

import json
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import name_of
from fastvideo_core.training.messages import say
from fastvideo_core.training.run_folder import METRICS, TRACKER_ID, RunFolder
from fastvideo_core.training.settings import TrainSettings

_UPLOAD_SECONDS = 30
_PRINT_SECONDS = 1


class Tracker:
    def __init__(self, settings: TrainSettings, folder: RunFolder, step: int) -> None:
        """Lines after `step` are from work that was lost, and are dropped."""
        self._objects, self._steps = folder.objects, settings.max_train_steps
        self._lines: list[bytes] = []
        with suppress(FileNotFoundError):
            for line in self._objects.read(METRICS).splitlines(keepends=True):
                with suppress(ValueError):
                    self._lines += [line] if json.loads(line)["step"] <= step and line.endswith(b"\n") else []
        self._objects.write(METRICS, b"".join(self._lines))
        self._uploaded, self._printed = time.monotonic(), 0.0
        self._wandb = _wandb_run(settings, folder)

    @property
    def last(self) -> dict[str, Any]:
        return json.loads(self._lines[-1]) if self._lines else {}

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._lines.append(json.dumps(metrics).encode() + b"\n")
        if self._objects.local:
            with open(f"{self._objects.root}/{METRICS}", "ab") as stream:
                stream.write(self._lines[-1])
        elif time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self.flush()
        if self._wandb:
            self._wandb.log(dict(metrics))
        if time.monotonic() - self._printed > _PRINT_SECONDS or metrics["step"] == self._steps:
            say("step", f"{metrics['step']}/{self._steps} loss {metrics['train_loss']:.4f}")
            self._printed = time.monotonic()

    def log_validation(self, step: int, videos: Mapping[int, Sequence[tuple[Path, str]]], ssim: float | None) -> None:
        """`videos` has files and their captions, by their number of sampling steps."""
        if self._wandb:
            import wandb

            logged: dict[str, Any] = {
                f"validation_videos_{steps}_steps": [
                    wandb.Video(str(path), caption, format="mp4") for path, caption in each
                ]
                for steps, each in videos.items()
            }
            self._wandb.log(logged | {"step": step} | ({} if ssim is None else {"validation_ssim": ssim}))

    def flush(self) -> None:
        if not self._objects.local:
            self._objects.write(METRICS, b"".join(self._lines))
            self._uploaded = time.monotonic()

    def close(self, *, failed: bool) -> None:
        self.flush()
        if self._wandb:
            self._wandb.finish(exit_code=int(failed))


def _wandb_run(settings: TrainSettings, folder: RunFolder) -> Any:
    mode: Any = settings.wandb_mode or os.environ.get("WANDB_MODE") or "offline"
    if mode == "disabled":
        return None
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if not folder.objects.size(TRACKER_ID):
        folder.objects.write(TRACKER_ID, secrets.token_hex(6).encode())
    directory = settings.output_dir if folder.objects.local else str(settings.cache.root)
    os.makedirs(directory, exist_ok=True)
    # Its survey of the machine records the command line and asks cloud metadata services.
    quiet = wandb.Settings(
        silent=True, console="off", disable_git=True, x_disable_meta=True, x_disable_stats=mode != "online"
    )
    try:
        run = wandb.init(
            project=settings.tracker_project_name,
            name=settings.wandb_run_name or name_of(settings.output_dir),
            id=folder.objects.read(TRACKER_ID).decode(),
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=directory,
            config=settings.model_dump(mode="json"),
            settings=quiet,
        )
    except wandb.Error as error:
        raise RequestError(f"Cannot start W&B ({error}). Set WANDB_API_KEY, or give --wandb-mode offline.") from None
    run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as ours does after a crash
    return run
