"""What earlier attempts have left in a run's folder."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from fastvideo_core.training.checkpoints import Checkpoint, Checkpoints, read_checkpoint
from fastvideo_core.training.data_path import datasets_in
from fastvideo_core.training.export import whole_note
from fastvideo_core.training.run_folder import BEGINNING, EXPORT, SETTINGS, SUMMARY, RunFolder
from fastvideo_core.training.settings import ResultSettings, TrainSettings

_REQUEST = {*ResultSettings.model_fields, "seed", "model_path", "data_path", "resume_from_checkpoint"}


@dataclass(frozen=True)
class History:
    checkpoints: list[Checkpoint]  # the whole ones, newest first
    damaged: list[str]
    exports: dict[str, dict[str, Any] | None]  # the note of each that is whole
    summary: dict[str, Any] | None  # if the last attempt finished
    settings: dict[str, Any]  # of the last attempt
    beginning: Checkpoint | None  # the same, which outlasts checkpoints/

    @classmethod
    def of(cls, folder: RunFolder) -> "History":
        checkpoints, beginning = Checkpoints(folder), None
        with suppress(ValidationError):
            beginning = Checkpoint.model_validate(folder.read_json(BEGINNING))
        whole, settings = checkpoints.whole(), folder.read_json(SETTINGS)
        return cls(
            checkpoints=whole,
            damaged=[] if whole else checkpoints.damaged(),
            exports={name: whole_note(folder, name) for name in folder.exports()},
            summary=(folder.read_json(SUMMARY) or {}) if folder.has_summary() else None,
            settings=settings if isinstance(settings, dict) else {},
            beginning=beginning,
        )

    @property
    def exported_steps(self) -> int:
        steps: int = (self.exports.get(EXPORT) or {}).get("steps", 0)
        return steps

    @property
    def datasets(self) -> list[str]:
        """Of the last attempt."""
        return [location for location, _ in datasets_in(path)] if (path := self.settings.get("data_path")) else []

    def changed_settings(self, settings: TrainSettings) -> list[str]:
        """Of those that say what to train, the ones that the last attempt had otherwise."""
        now = settings.model_dump(mode="json", include=_REQUEST)
        return [name for name, value in now.items() if self.settings.get(name) != value]

    def versions(self, settings: TrainSettings) -> list[tuple[int | None, str]]:
        """For each dataset, the version and the content key of the rows that the run goes on with, if it has begun.

        `--on-change` asks for the newest rows, except in a command that is only being repeated after an interruption.
        """
        is_repeat = self.settings.get("on_change") == settings.on_change and not self.changed_settings(settings)
        if is_repeat and self.summary is None and self.beginning:
            then: Checkpoint | None = self.beginning
        elif settings.on_change != "stop" or (self.summary or {}).get("steps") == settings.max_train_steps:
            return []
        elif self.checkpoints:
            then = self.checkpoints[0]
        else:
            then = read_checkpoint(origin) if (origin := settings.resume_from_checkpoint) else None
        keys = [key for key, _ in then.identity["data"]] if then else []
        return list(zip(then.dataset_versions if then else [], keys, strict=False))
