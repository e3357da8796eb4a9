"""What earlier attempts have left in a run's folder."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from fastvideo_core.training.data_path import datasets_in
from fastvideo_core.training.run_folder import BEGINNING, EXPORT, SETTINGS, SUMMARY, RunFolder
from fastvideo_core.training.saving.checkpoints import Checkpoint, Checkpoints, read_checkpoint
from fastvideo_core.training.saving.export import whole_note
from fastvideo_core.training.settings import ResultSettings, TrainSettings
from fastvideo_core.training.summaries import TrainSummary

_REQUEST = {*ResultSettings.model_fields, "seed", "model_path", "data_path", "resume_from_checkpoint"}


@dataclass(frozen=True)
class History:
    """The checkpoints, exports and records of a run's earlier attempts."""

    checkpoints: list[Checkpoint]  # the whole ones, newest first
    damaged: list[str]
    exports: dict[str, dict[str, Any] | None]  # the note of each that is whole
    has_finished: bool  # the last attempt
    summary: TrainSummary | None  # unless that is damaged
    settings: dict[str, Any]  # of the last attempt
    beginning: Checkpoint | None  # the same, which outlasts checkpoints/

    @classmethod
    def of(cls, folder: RunFolder) -> "History":
        checkpoints, beginning, summary = Checkpoints(folder), None, None
        with suppress(ValidationError):
            summary = TrainSummary.model_validate(folder.read_json(SUMMARY))
        with suppress(ValidationError):
            beginning = Checkpoint.model_validate(folder.read_json(BEGINNING))
        whole, settings = checkpoints.whole(), folder.read_json(SETTINGS)
        return cls(
            checkpoints=whole,
            damaged=[] if whole else checkpoints.damaged(),
            exports={name: whole_note(folder, name) for name in folder.exports()},
            has_finished=folder.has_summary(),
            summary=summary,
            settings=settings if isinstance(settings, dict) else {},
            beginning=beginning,
        )

    @property
    def exported_steps(self) -> int:
        steps: int = (self.exports.get(EXPORT) or {}).get("steps", 0)
        return steps

    @property
    def datasets(self) -> list[str]:
        """The locations of the last attempt's datasets."""
        return [location for location, _ in datasets_in(path)] if (path := self.settings.get("data_path")) else []

    def changed_settings(self, settings: TrainSettings) -> list[str]:
        """Return the settings that say what to train and that the last attempt had otherwise."""
        now = settings.model_dump(mode="json", include=_REQUEST)
        before = self.settings and ResultSettings().model_dump(mode="json") | self.settings  # for newer settings
        return [name for name, value in now.items() if before.get(name) != value]

    def versions(self, settings: TrainSettings) -> list[tuple[int | None, str]]:
        """Return, for each dataset, the version and content key of the rows that a run which has begun goes on with.

        `--on-change` asks for the newest rows, except in a command that is only being repeated after an interruption.
        """
        is_repeat = self.settings.get("on_change") == settings.on_change and not self.changed_settings(settings)
        if is_repeat and not self.has_finished and self.beginning:
            then: Checkpoint | None = self.beginning
        elif settings.on_change != "stop" or (self.summary and self.summary.steps == settings.max_train_steps):
            return []
        elif self.checkpoints:
            then = self.checkpoints[0]
        else:
            then = read_checkpoint(origin) if (origin := settings.resume_from_checkpoint) else None
        keys = [key for key, _ in then.identity["data"]] if then else []
        return list(zip(then.dataset_versions if then else [], keys, strict=False))
