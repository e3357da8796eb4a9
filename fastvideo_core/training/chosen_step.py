"""Naming a run's snapshot by its step, and keeping the steps that `compare` and the user chose. It needs no torch.

A step is written as `500`. A pair's experts may be taken at different steps, which is written as `high=500,low=1000`.
"""

import logging
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ValidationError

from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import ExportMetadata, read_json_object
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.training.run_folder import SETTINGS, RunFolder

log = logging.getLogger(__name__)

# In the run's folder, which for a pair holds high/ and low/. They are apart, so that `compare` leaves the user's alone.
_BEST_STEP_FILE = "_fvflow/best_step.json"
_USERS_STEP_FILE = "_fvflow/chosen_step.json"
_EXPERT_STEP = re.compile(r"(high|low)\s*[=:]\s*(\d{1,12})")

Exports = dict[int, tuple[str, ExportMetadata]]  # maps a step to its export's location and metadata


class Steps(NamedTuple):
    """The step of each expert, in the order of `run_folders`. For a run of one transformer, the two are equal."""

    high: int
    low: int

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Read `500` or `high=500,low=1000`. A config may also give a mapping with the keys high and low."""
        if isinstance(value, Mapping):
            value = ",".join(f"{expert}={step}" for expert, step in value.items())
        text = str(value).strip().lower()
        if re.fullmatch(r"\d{1,12}", text):
            return cls(int(text), int(text))
        matches = [_EXPERT_STEP.fullmatch(part.strip()) for part in text.split(",")]
        by_expert = {match[1]: int(match[2]) for match in matches if match}
        if len(matches) != len(EXPERTS) or by_expert.keys() != {*EXPERTS}:
            raise ValueError("write a step as 500, or a step for each expert as high=500,low=1000")
        return cls(**by_expert)

    def __str__(self) -> str:
        return str(self.high) if self.high == self.low else f"high={self.high},low={self.low}"


StepText = Annotated[str, BeforeValidator(lambda value: str(Steps.parse(value)))]
"""The type of a setting that names a step. `Steps.parse` reads its value."""


class _StoredChoice(BaseModel):
    step: StepText
    checksums: list[Any]  # of each chosen snapshot's weights
    last_steps: list[int]  # of each folder's newest snapshot at the time


def training_location(location: str) -> str:
    """Return the folder that training wrote. For the output of `fvflow run`, that is its train/."""
    names = Storage(location).children()
    return join(location, "train") if SETTINGS not in names and "train" in names else location


def run_folders(location: str) -> list[RunFolder]:
    """Return the run's folder, or a pair's high/ and low/. They are not checked to hold a run."""
    location = training_location(location)
    if SETTINGS in Storage(location).children():
        return [RunFolder(location)]
    return [RunFolder(join(location, expert)) for expert in EXPERTS]


def exports_by_step(folder: RunFolder) -> Exports:
    """List a run's exports. If export/ and a snapshot have the same step, keep the snapshot: export/ gets replaced."""
    exports = [(folder.location(name), folder.export_metadata(name)) for name in sorted(folder.exports())]
    return {metadata.steps: (location, metadata) for location, metadata in exports if metadata.steps is not None}


def write_chosen_step(location: str, steps: Steps, *, by_user: bool = False) -> None:
    exports = [exports_by_step(folder) for folder in run_folders(location)]
    last_steps = [max(by_step, default=0) for by_step in exports]
    choice = _StoredChoice(step=str(steps), checksums=_checksums(exports, steps), last_steps=last_steps)
    RunFolder(training_location(location)).write_json(_choice_file(by_user), choice.model_dump())


def forget_users_step(location: str) -> None:
    Storage(training_location(location)).delete(_USERS_STEP_FILE)


def read_chosen_step(location: str, *, by_user: bool = False, must_be_current: bool = True) -> Steps | None:
    """Return the last choice of `compare` or of the user, or None if those snapshots are gone or were trained anew.

    With `must_be_current`, refuse a choice that was made before the run's latest snapshots. One of those may be better.
    """
    try:
        choice = _StoredChoice.model_validate(read_json_object(training_location(location), _choice_file(by_user)))
    except ValidationError:
        return None
    steps = Steps.parse(choice.step)
    exports = [exports_by_step(folder) for folder in run_folders(location)]
    if len(choice.checksums) != len(exports) or _checksums(exports, steps) != choice.checksums:
        if must_be_current and by_user:
            log.warning("You chose step %s, whose snapshot has since been deleted or trained anew.", steps)
        return None
    if must_be_current and any(max(by_step) > last for by_step, last in zip(exports, choice.last_steps, strict=False)):
        again = "compare it again, and choose again on that page" if by_user else "run `fvflow compare` again"
        raise RequestError(
            f"The run has been trained on since step {steps} was chosen. To include its later snapshots, {again}. "
            f"Or name the step, as in --step {steps}."
        )
    return steps


def _choice_file(by_user: bool) -> str:
    return _USERS_STEP_FILE if by_user else _BEST_STEP_FILE


def _checksums(exports: list[Exports], steps: Steps) -> list[Any]:
    """List the checksums of those snapshots at these steps that exist."""
    pairs = zip(exports, steps, strict=False)
    return [by_step[step][1].weights_checksum for by_step, step in pairs if step in by_step]
