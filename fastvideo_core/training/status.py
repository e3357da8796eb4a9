"""What `fvflow status` reports about a training run or a pair of expert runs: state, progress and cost."""

import time
from collections.abc import Iterator
from contextlib import suppress
from statistics import median
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from fastvideo_core.dataset.activity import Activity, Cost, Costs, FolderStatus
from fastvideo_core.dataset.lease import current_holder
from fastvideo_core.files.listing import RECORDS_FOLDER
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.exports import is_exported
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.summary import Block, Bullet
from fastvideo_core.training.run_folder import ATTEMPT, EXPORT, LAUNCH, SETTINGS, SUMMARY, RunFolder

_RECENT_STEPS = 50


class AttemptTiming(BaseModel):
    """The stored timing of a run's latest launch. Release 0.1 stored no such file, and 0.2 stored no times."""

    first_step: int = 0
    ranks: int = 1
    on_gpus: bool = False
    started_at: float | None = None  # in seconds since 1970
    seconds: float = 0  # up to the attempt's last checkpoint or end, including loading, validation and saving
    earlier: Cost | None = None  # of all attempts before it
    validation_seconds: float = 0  # that the run's latest validation took

    @classmethod
    def read(cls, folder: RunFolder) -> "AttemptTiming":
        with suppress(ValidationError):
            return cls.model_validate(folder.read_json(ATTEMPT) or folder.read_json(SUMMARY) or {})
        return cls()

    def costs(self, steps: list[float], step_seconds: list[float]) -> Costs:
        """Return the run's costs. Logged step times stand in if the attempt was killed before storing its time."""
        earlier = sum(seconds for step, seconds in zip(steps, step_seconds, strict=True) if step <= self.first_step)
        attempt_seconds = max(self.seconds, sum(step_seconds) - earlier)
        saved = Cost.of(earlier * self.ranks, self.on_gpus)
        spent = Cost.of(attempt_seconds * self.ranks, self.on_gpus)
        return Costs(spent=spent, saved=saved, spent_in_all=(self.earlier or saved) + spent)


class TrainingStatus(FolderStatus, Costs):
    """What `fvflow status` says of a training run. `saved` is the cost of the steps that resuming did not repeat.

    For a pair of expert runs, steps and costs are those of both runs together.
    """

    kind: Literal["training"] = "training"
    step: int
    steps: int
    train_loss: float | None
    checkpoint_step: int
    export: str | None
    experts: dict[str, "TrainingStatus"] = {}

    def describe(self) -> Iterator[Block]:
        loss = "" if self.train_loss is None else f", with a loss of {self.train_loss:.4f}"
        yield f"{self.output_dir} is {self.state}, at step {self.step:,} of {self.steps:,}{loss}."
        for expert, run in self.experts.items():
            yield Bullet(f"The {expert}-noise expert is {run.state}, at step {run.step:,} of {run.steps:,}.")
        yield from self.describe_activity()
        if self.export:
            yield f"Model: {self.export}"
        elif self.checkpoint_step and not self.experts:
            yield f"The newest checkpoint is of step {self.checkpoint_step:,}."
        if self.state == "incomplete":
            yield "To continue the run, repeat its command."


class _Pace(NamedTuple):
    """How long a run's steps and its validations take."""

    step_seconds: float
    validation_seconds: float
    validation_steps: int  # the steps between validations. At 0, only the last step has one

    def seconds_for(self, step: int, last_step: int, *, is_validating: bool = False) -> float:
        """Estimate the time from `step` to the end. A validation that is under way counts in full."""
        validations = int(is_validating) + int(step < last_step)
        if self.validation_steps and step < last_step:
            validations += (last_step - 1) // self.validation_steps - step // self.validation_steps
        return max(0, last_step - step) * self.step_seconds + validations * self.validation_seconds


def _state(activity: Activity | None, is_finished: bool) -> Literal["running", "complete", "incomplete"]:
    if activity:
        return "running"
    return "complete" if is_finished else "incomplete"


def holds_run(storage: Storage, names: list[str]) -> bool:
    """Say whether a folder with these entries has a training run, even one that has not stored its settings yet."""
    if SETTINGS in names or LAUNCH in names:
        return True
    if names != [RECORDS_FOLDER]:
        return False
    _, holder = current_holder(storage)  # a run that was started from Python has nothing but its lease at first
    return holder.is_active and holder.activity is not None and holder.activity.step == "load"


def training_status(location: str) -> TrainingStatus:
    status, _ = _status_and_pace(location)
    return status


def _status_and_pace(location: str) -> tuple[TrainingStatus, _Pace | None]:
    folder = RunFolder(location)
    holder = folder.holder()
    settings = folder.settings()
    metrics = folder.metrics()
    attempt = AttemptTiming.read(folder)
    logged_steps, seconds = metrics.get("step_time", ([], []))
    step = int(max(logged_steps, default=0))
    steps = settings.get("max_train_steps", step)
    pace = None
    if seconds and (step_seconds := median(seconds[-_RECENT_STEPS:])):
        pace = _Pace(step_seconds, attempt.validation_seconds, settings.get("validation_steps") or 0)
    activity = None
    if holder.is_active:
        current = holder.activity or Activity(step="train")
        step = max(step, current.done)
        steps = current.total or steps  # until the ranks have loaded, the stored settings are the previous attempt's
        activity = current.model_copy(update={"done": step, "total": steps})
        if pace:
            seconds_left = pace.seconds_for(step, steps, is_validating=current.step == "validate")
            activity = activity.model_copy(update={"per_second": 1 / pace.step_seconds, "seconds_left": seconds_left})
        if attempt.started_at and current.step not in ("start", "load"):  # before, `attempt` is the previous one
            attempt.seconds = time.time() - attempt.started_at
    is_finished = not activity and folder.has_summary()
    status = TrainingStatus(
        output_dir=location,
        state=_state(activity, is_finished),
        activity=activity,
        step=step,
        steps=steps,
        train_loss=metrics["train_loss"].values[-1] if "train_loss" in metrics else None,
        checkpoint_step=folder.saved_step(),
        export=folder.location(EXPORT) if is_finished else None,
        **dict(attempt.costs(logged_steps, seconds)),
    )
    return status, pace


def pair_status(location: str) -> TrainingStatus:
    """Describe the two runs that train a LoRA for each expert."""
    (high, high_pace), (low, _) = (_status_and_pace(join(location, expert)) for expert in EXPERTS)
    if low.state != "running" and low.steps < high.steps:  # more steps were asked for, and only high has begun them
        low = low.model_copy(update={"steps": high.steps, "state": "incomplete", "export": None})
    step = high.step + low.step
    steps = high.steps + low.steps
    activity = high.activity or low.activity
    if activity:
        seconds_left = activity.seconds_left
        if high.activity and high_pace:  # the low-noise expert is still to come
            seconds_left = (seconds_left or 0) + high_pace.seconds_for(low.step, low.steps)
        activity = activity.model_copy(update={"done": step, "total": steps, "seconds_left": seconds_left})
    is_finished = high.state == low.state == "complete" and is_exported(location)
    return TrainingStatus(
        output_dir=location,
        state=_state(activity, is_finished),
        activity=activity,
        step=step,
        steps=steps,
        train_loss=low.train_loss if high.state == "complete" and low.step else high.train_loss,
        checkpoint_step=high.checkpoint_step + low.checkpoint_step,
        export=join(location, EXPORT) if is_finished else None,
        experts=dict(zip(EXPERTS, (high, low), strict=True)),
        spent=high.spent + low.spent,
        saved=high.saved + low.saved,
        spent_in_all=high.spent_in_all + low.spent_in_all,
    )
