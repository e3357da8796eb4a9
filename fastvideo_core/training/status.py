"""The state of a training run, from its folder."""

from statistics import median
from typing import Literal

from pydantic import BaseModel

from fastvideo_core.store.activity import Activity, Cost, Costs
from fastvideo_core.store.lease import current_holder
from fastvideo_core.training import run_folder
from fastvideo_core.training.run_folder import RunFolder

_RECENT_STEPS = 50


class Attempt(BaseModel):
    """Where the latest attempt at a run began, and on what. Format 1 recorded none."""

    first_step: int = 0
    ranks: int = 1
    on_gpus: bool = False


class TrainingStatus(Costs):
    """What `fvflow status` says of a training run. Costs are those of steps; resuming `saved` the earlier ones."""

    kind: Literal["training"] = "training"
    output_dir: str
    state: Literal["running", "complete", "incomplete"]
    activity: Activity | None
    step: int
    steps: int
    train_loss: float | None
    checkpoint_step: int
    export: str | None


def training_status(location: str) -> TrainingStatus:
    folder = RunFolder(location)
    holder, metrics = current_holder(folder.storage)[1], folder.metrics()
    attempt = Attempt.model_validate(folder.read_json(run_folder.ATTEMPT) or folder.read_json(run_folder.SUMMARY) or {})
    numbers, seconds = metrics.get("step_time", ([], []))
    step = int(max(numbers, default=0))
    steps = (folder.read_json(run_folder.SETTINGS) or {}).get("max_train_steps", step)
    activity = None
    if holder.is_active:
        doing = holder.activity or Activity(step="train")
        step, took = max(step, doing.done), median(seconds[-_RECENT_STEPS:]) if seconds else None
        speed = {"per_second": 1 / took, "seconds_left": (steps - step) * took} if took else {}
        activity = doing.model_copy(update={"done": step, "total": steps} | speed)
    earlier = sum(took for number, took in zip(numbers, seconds, strict=True) if number <= attempt.first_step)
    saved, spent = (Cost.of(each * attempt.ranks, attempt.on_gpus) for each in (earlier, sum(seconds) - earlier))
    is_finished = not activity and folder.has_summary()
    return TrainingStatus(
        output_dir=location,
        state="running" if activity else "complete" if is_finished else "incomplete",
        activity=activity,
        step=step,
        steps=steps,
        train_loss=metrics["train_loss"][1][-1] if "train_loss" in metrics else None,
        checkpoint_step=folder.saved_step(),
        export=folder.location(run_folder.EXPORT) if is_finished else None,
        spent=spent,
        saved=saved,
        spent_in_all=saved + spent,
    )
