"""One rank of a training run, under any torchrun or srun, or alone.

    torchrun --nproc-per-node 8 -m fastvideo_core.training [SETTINGS.yaml] [--flag VALUE]...

The flags are those of `fvflow train`, and the file has them as keys.
"""

import json
import logging
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import create_model

from fastvideo_core.config.file import read_config
from fastvideo_core.config.flags import normalised
from fastvideo_core.errors import FvflowError, RequestError, StoppedError
from fastvideo_core.process.lifetime import end_with_parent, lasting_imports
from fastvideo_core.training.messages import SUPERVISED, Notes, say, say_error
from fastvideo_core.training.settings import TrainSettings

_STEP_SECONDS = 1  # between two lines of progress

# Values stay text, to be validated together with the file's.
_Value = Annotated[str, Parameter(allow_leading_hyphen=True)]
_Switch = Annotated[list[str], Parameter(consume_multiple=(0, 1))]
_FLAGS: dict[str, Any] = {
    name: (_Switch if field.annotation in (bool, bool | None) else _Value, None)
    for name, field in TrainSettings.model_fields.items()
} | {"init_lora": (tuple[str, ...], None)}
_Flags: Any = create_model("Flags", **_FLAGS)
_Flattened = Parameter(name="*", allow_repeating=True, negative=())


def _given(*, flags: Annotated[_Flags | None, _Flattened] = None) -> Any:
    given = flags.model_dump(exclude_unset=True) if flags else {}
    return given | {name: values[-1] if values else True for name, values in given.items() if isinstance(values, list)}


def settings_from(arguments: Sequence[str]) -> TrainSettings:
    """Read the file, if one comes first, and then the flags, of which the last wins."""
    rest = list(arguments)
    values = read_config(Path(rest.pop(0)), TrainSettings) if rest and not rest[0].startswith("--") else {}
    app = App(default_command=_given, help_flags=(), version_flags=(), result_action="return_value")
    try:
        if tokens := normalised(rest, TrainSettings, _FLAGS):
            values |= app(tokens, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        raise RequestError(f"{error} Give lists with commas, and quote a value that has spaces.") from None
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
        from fastvideo_core.training.forecast import forecast_training
        from fastvideo_core.training.parallel import joined_world
        from fastvideo_core.training.run import train

    if settings.dry_run:
        return print(json.dumps(forecast_training(settings).model_dump()))
    said = 0.0

    def say_step(metrics: Mapping[str, Any], last: int) -> None:
        nonlocal said
        if time.monotonic() - said > _STEP_SECONDS or metrics["step"] == last:
            say("step", f"{metrics['step']}/{last} loss {metrics['train_loss']:.4f}")
            said = time.monotonic()

    with joined_world(settings) as world:
        train(settings, world, say_step if world.rank == 0 else None)


if __name__ == "__main__":
    main(sys.argv[1:])
