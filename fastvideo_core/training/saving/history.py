"""What earlier attempts have left in a run's folder."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from fastvideo_core.files.locations import name_of
from fastvideo_core.models.exports import ExportMetadata
from fastvideo_core.training.data.settings import datasets_in
from fastvideo_core.training.run_folder import EXPORT, SETTINGS, SUMMARY, RunFolder
from fastvideo_core.training.saving.checkpoint_note import Checkpoint, read_beginning, read_checkpoint
from fastvideo_core.training.saving.checkpoints import Checkpoints
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import TrainSummary

_LOCATIONS = {"model_path", "data_path", "resume_from_checkpoint"}


@dataclass(frozen=True)
class History:
    """The checkpoints, exports and records of a run's earlier attempts."""

    checkpoints: list[Checkpoint]  # the whole ones, newest first
    damaged: list[str]
    exports: dict[str, ExportMetadata | None]  # the metadata of each that is whole
    has_finished: bool  # the last attempt
    summary: TrainSummary | None  # unless that is damaged
    settings: dict[str, Any]  # of the last attempt
    beginning: Checkpoint | None  # the same, which outlasts checkpoints/

    @classmethod
    def of(cls, folder: RunFolder) -> "History":
        checkpoints = Checkpoints(folder)
        summary = None
        with suppress(ValidationError):
            summary = TrainSummary.model_validate(folder.read_json(SUMMARY))
        whole, settings = checkpoints.whole(), folder.read_json(SETTINGS)
        return cls(
            checkpoints=whole,
            damaged=[] if whole else checkpoints.damaged(),
            exports={name: folder.whole_export(name) for name in folder.exports()},
            has_finished=folder.has_summary(),
            summary=summary,
            settings=settings if isinstance(settings, dict) else {},
            beginning=read_beginning(folder),
        )

    @property
    def exported_steps(self) -> int:
        export = self.exports.get(EXPORT) or ExportMetadata()
        return export.steps or 0

    @property
    def datasets(self) -> list[str]:
        """The locations of the last attempt's datasets."""
        return [location for location, _ in datasets_in(path)] if (path := self.settings.get("data_path")) else []

    def changed_settings(self, settings: TrainSettings) -> list[str]:
        """Return the settings that say what to train and that the last attempt had otherwise."""
        now = settings.model_dump(mode="json", include=settings.result_fields | _LOCATIONS)
        before = self.settings and settings.before_they_existed() | self.settings
        return [name for name, value in now.items() if before.get(name) != value]

    def resumed_attempt(self, settings: TrainSettings) -> Checkpoint | None:
        """Return the note of the weights that the run would go on from, or of the attempt that left its exports."""
        if self.checkpoints:
            return self.checkpoints[0]
        if self.exports and self.beginning:
            return self.beginning
        return read_checkpoint(settings.resume_from_checkpoint) if settings.resume_from_checkpoint else None

    def stays_with(self, settings: TrainSettings, other_expert: "History | None") -> list[Checkpoint]:
        """Return the attempts whose dataset versions the run prefers to the newest, best first.

        An interrupted run keeps its rows. A finished one, or a newly given `--on-change`, asks for the newest.
        """
        is_repeat = self.settings.get("on_change") == settings.on_change and not self.changed_settings(settings)
        is_interrupted = not self.has_finished
        leader = None
        if other_expert and settings.expert == "low":
            leader = other_expert.beginning
        elif self.summary and self.summary.steps == settings.max_train_steps:  # its job may have a later run
            if other_expert:
                is_interrupted = not other_expert.summary or other_expert.summary.steps != self.summary.steps
            elif _prepares_distillation(settings):
                is_interrupted = settings.on_change != "restart"

        if is_interrupted and is_repeat and self.beginning:
            own: Checkpoint | None = self.beginning
        elif is_interrupted and settings.on_change == "stop":
            own = self.resumed_attempt(settings)
        elif not self.settings:
            own = None
        else:
            return []
        return [attempt for attempt in (leader, own) if attempt]


def _prepares_distillation(settings: TrainSettings) -> bool:
    """Whether it is the ode_init/ run of `fvflow distill`. Added prompts are for the run after it to deal with."""
    return settings.objective == name_of(settings.output_dir) == "ode_init"
