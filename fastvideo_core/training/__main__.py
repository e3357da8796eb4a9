"""One rank of a training run, under any torchrun or srun, or alone.

    torchrun --nproc-per-node 8 -m fastvideo_core.training [SETTINGS.yaml] [--flag VALUE]...

`fvflow train --help-all` lists the flags. SETTINGS.yaml may give any of them as keys.
"""

import json
import logging
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastvideo_core.config.file import read_config
from fastvideo_core.config.flags import read_command_line
from fastvideo_core.errors import FvflowError, RequestError, StoppedError
from fastvideo_core.process.lifetime import end_with_parent, imports_without_gc, never_collect_imports
from fastvideo_core.training.checks import check_before_loading
from fastvideo_core.training.messages import SUPERVISED, MessageData, WarningPrinter, print_error, print_message
from fastvideo_core.training.settings import TrainSettings

_PROGRESS_SECONDS = 1  # between two lines of progress


def settings_from(arguments: Sequence[str]) -> TrainSettings:
    """Parse the settings from an optional config file and the flags after it. Flags override the file."""
    tokens = list(arguments)
    file_values = {}
    if tokens and not tokens[0].startswith("--"):
        file_values = read_config(Path(tokens.pop(0)), TrainSettings)
    parsed = read_command_line(tokens, TrainSettings, file_values=file_values)
    if parsed.other_tokens:
        raise RequestError(
            f"No flag takes '{parsed.other_tokens[0]}'. Give lists with commas, and quote a value that has spaces."
        )
    return TrainSettings.parse(parsed.values)


def main(arguments: Sequence[str]) -> None:
    if not arguments or "--help" in arguments or "--help-all" in arguments:
        return print(__doc__)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # End with torchrun. Under our launcher, use SIGTERM, so that a checkpoint is saved when Ray kills torchrun.
        end_with_parent(signal.SIGTERM if SUPERVISED in os.environ else signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # while loading there is nothing to save, so it ends the rank at once
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Do not share the caller's W&B service: it would keep a crashed rank's W&B run open, and so block a retry.
    os.environ.pop("WANDB_SERVICE", None)
    logger = logging.getLogger("fastvideo_core")
    is_rank_zero = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
    logger.handlers = [WarningPrinter() if is_rank_zero else logging.NullHandler()]
    logger.propagate = False
    try:
        _run(settings_from(arguments))
    except FvflowError as error:
        if not isinstance(error, StoppedError):  # rank 0 has already announced a stop
            print_error(error)
        os._exit(error.exit_status)  # a normal exit would wait for the other ranks


def _run(settings: TrainSettings) -> None:
    if SUPERVISED not in os.environ:  # `fvflow train` has checked already
        check_before_loading(settings)
    never_collect_imports()
    with imports_without_gc():
        from fastvideo_core.training.forecast import forecast_training
        from fastvideo_core.training.parallel import join_world
        from fastvideo_core.training.run import train

    if settings.dry_run:
        return print(json.dumps(forecast_training(settings).model_dump()))
    printer = _StepPrinter()
    with join_world(settings) as world:
        try:
            train(settings, world, printer.report if world.rank == 0 else None)
        finally:
            printer.flush()


class _StepPrinter:
    """Prints the progress of fast steps only now and then. The last step is always printed, also of a stopped run."""

    def __init__(self) -> None:
        self._printed_at = 0.0
        self._unprinted: MessageData | None = None

    def report(self, metrics: Mapping[str, Any], last_step: int) -> None:
        self._unprinted = {"step": metrics["step"], "last_step": last_step, "loss": metrics["train_loss"]}
        if time.monotonic() - self._printed_at > _PROGRESS_SECONDS or metrics["step"] == last_step:
            self.flush()

    def flush(self) -> None:
        if self._unprinted:
            print_message("step", "{step}/{last_step} loss {loss:.4f}".format(**self._unprinted), **self._unprinted)
            self._printed_at = time.monotonic()
            self._unprinted = None


if __name__ == "__main__":
    main(sys.argv[1:])
