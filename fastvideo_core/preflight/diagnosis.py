"""Runs every check, whatever became of those before it."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from pydantic import BaseModel

from fastvideo_core.errors import FvflowError
from fastvideo_core.files.backoff import describe_error
from fastvideo_core.models.devices import release_memory
from fastvideo_core.models.variants import RaceResult
from fastvideo_core.preflight.machine_checks import (
    check_collective,
    check_disks,
    check_gpu,
    check_shared_memory,
    check_store,
    check_torch,
)
from fastvideo_core.preflight.model_checks import ModelChecks
from fastvideo_core.preflight.settings import DoctorSettings
from fastvideo_core.summary import Block, Bullet, Summary


class DoctorCheck(BaseModel):
    """The outcome of one check."""

    name: str
    passed: bool
    detail: str  # what it found, or the cause and the remedy


class Diagnosis(Summary):
    """All that `fvflow doctor` found."""

    passed: bool
    checks: list[DoctorCheck]
    races: list[RaceResult]

    def describe(self) -> Iterator[Block]:
        for check in self.checks:
            yield f"{'ok' if check.passed else 'FAILED':<7}{check.name}: {check.detail}"
        for race in self.races:
            yield f"The variants of {race.path}, at {' x '.join(map(str, race.shape))} on {race.device}:"
            for each in race.variants:
                outcome = f"dropped: {each.dropped}" if each.dropped else f"{each.speed:5.2f}x, off by {each.error:.0e}"
                chosen = "  chosen" if each.variant == race.chosen else ""
                yield Bullet(f"{each.variant:<16}{outcome}{chosen}")


def diagnose(settings: DoctorSettings, tick: Callable[[int], None] = lambda _: None) -> Diagnosis:
    """Check the machine, the store and the model. `tick` is called after each check, with their number."""
    model = ModelChecks(settings)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    with_weights = {"encoding": model.encoding, "training": model.training, "sampling": model.sampling}
    planned: dict[str, Callable[[], str]] = {
        "torch": check_torch,
        **{f"gpu {index}": partial(check_gpu, index) for index in range(gpus)},
        "collective": partial(check_collective, gpus),
        "disks": partial(check_disks, settings.cache),
        "shared memory": partial(check_shared_memory, gpus),
        **({"store": partial(check_store, settings.output_dir)} if settings.output_dir else {}),
        "model": model.files,
        **with_weights,
    }
    checks: dict[str, DoctorCheck] = {}
    for name, check in planned.items():
        if name not in with_weights or checks["model"].passed:
            checks[name] = _outcome(name, check)
            release_memory()
        tick(len(planned))
    passed = all(check.passed for check in checks.values())
    return Diagnosis(passed=passed, checks=list(checks.values()), races=model.races)


def _outcome(name: str, check: Callable[[], str]) -> DoctorCheck:
    try:
        return DoctorCheck(name=name, passed=True, detail=check())
    except FvflowError as error:
        return DoctorCheck(name=name, passed=False, detail=str(error))
    except Exception as error:  # noqa: BLE001 - whatever a driver or a library raises is the finding
        return DoctorCheck(name=name, passed=False, detail=describe_error(error))
