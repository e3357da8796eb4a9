"""One rank of a training run, under any torchrun or srun, or alone.

    torchrun --nproc-per-node 8 -m fastvideo_core.training [SETTINGS.yaml] [--flag VALUE]...

The flags are those of `fvflow train`, and the file has them as keys.
"""

import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastvideo_core.config.file import read_config
from fastvideo_core.errors import FvflowError, RequestError, StoppedError
from fastvideo_core.process.imports import lasting_imports
from fastvideo_core.process.lifetime import end_with_parent
from fastvideo_core.training.messages import SUPERVISED, Notes, say_error
from fastvideo_core.training.settings import TrainSettings


def settings_from(arguments: Sequence[str]) -> TrainSettings:
    rest = list(arguments)
    values: dict[str, Any] = read_config(Path(rest.pop(0))) if rest and not rest[0].startswith("--") else {}
    while rest:
        name, equals, value = rest.pop(0).partition("=")
        if not name.startswith("--"):
            raise RequestError(f"'{name}' is not a flag. Give lists with commas, and quote a value that has spaces.")
        is_switch = not equals and (not rest or rest[0].startswith("--"))
        values[TrainSettings.field_name(name[2:])] = True if is_switch else value if equals else rest.pop(0)
    return TrainSettings.parse(values)


def main(arguments: Sequence[str]) -> None:
    if "--help" in arguments or not arguments:
        return print(__doc__)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # Ray kills a node's torchrun as it shuts down, and our launcher then still waits for the checkpoint.
        end_with_parent(signal.SIGTERM if SUPERVISED in os.environ else signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # while loading there is nothing to save, so it ends the rank at once
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # A W&B service of the caller's would outlive a crashed rank and hold its run's id, so no retry could start.
    os.environ.pop("WANDB_SERVICE", None)
    ours = logging.getLogger("fastvideo_core")
    speaks = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
    ours.handlers, ours.propagate = [Notes() if speaks else logging.NullHandler()], False
    try:
        _run(settings_from(arguments))
    except FvflowError as error:
        if not isinstance(error, StoppedError):  # which rank 0 has announced
            say_error(error)
        os._exit(error.exit_status)  # a normal exit would wait for the other ranks


def _run(settings: TrainSettings) -> None:
    with lasting_imports():
        from fastvideo_core.training.forecast import forecast
        from fastvideo_core.training.parallel import joined_world
        from fastvideo_core.training.run import train

    if settings.dry_run:
        return print(json.dumps(forecast(settings)))
    with joined_world(settings) as world:
        train(settings, world)


if __name__ == "__main__":
    main(sys.argv[1:])
