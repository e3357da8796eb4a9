"""Relates a stored comparison to its run as that is now, and records the step that the user chooses on its page."""

import json
import shlex

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.comparison_summary import ComparisonSummary, GridCell
from fastvideo_core.evaluation.output_folders import COMPARISON_FILE
from fastvideo_core.files.locations import is_within, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.lora.experts import Expert
from fastvideo_core.models.places import relocate_with_run
from fastvideo_core.sampling.record import snapshot_keys
from fastvideo_core.training.chosen_step import (
    Steps,
    exports_by_step,
    forget_users_step,
    read_chosen_step,
    run_folders,
    write_chosen_step,
)


class ComparedRun:
    """A comparison, and the run that it is of. Steps are listed by expert, which is None unless the run is a pair."""

    def __init__(self, comparison: str) -> None:
        stored = json.loads(Storage(comparison).read(COMPARISON_FILE))
        for part in (stored, *stored.get("experts", {}).values()):
            # The loss of a step that diverged is stored as null, and is not drawn.
            losses = part["held_out_loss"].items()
            part["held_out_loss"] = {step: levels for step, levels in losses if None not in levels}
        self.summary = summary = ComparisonSummary.model_validate(stored)
        moved = relocate_with_run(summary.run, parent(summary.report), comparison)
        self.location = moved if run_folders(moved)[0].has_started() else summary.run
        self._exports = dict(zip(summary.choices, map(exports_by_step, run_folders(self.location)), strict=False))
        self.choosable = {
            expert: sorted({cell.step for cell in summary.cells if cell.expert == expert and self._is_current(cell)})
            for expert in summary.choices
        }
        steps = read_chosen_step(self.location, by_user=True, must_be_current=False)
        self.chosen = dict(zip(summary.choices, steps or (), strict=False))

    @property
    def outdated(self) -> str:
        """Why the comparison is not of the run as it is now, or "" if it is, or if the run cannot be found."""
        if not any(self._exports.values()):
            return ""
        if any(choice.best_step not in self.choosable[expert] for expert, choice in self.summary.choices.items()):
            return "The best step's snapshot has since been deleted or trained anew. Compare the run again."
        for expert, exports in self._exports.items():
            last_shown = max(cell.step for cell in self.summary.cells if cell.expert == expert)
            if self.summary.has_all_steps and max(exports) > last_shown:
                return f"The run has since reached step {max(exports):,}, which may be better. Compare it again."
        return ""

    def with_present_paths(self, command: str) -> str:
        """Return a stored command as it is for the run's present folder."""
        stored = self.summary.run
        if self.location == stored:
            return command
        words = []
        for word in shlex.split(command):
            names_run = is_within(word, stored) or word == parent(stored)  # a pipeline's folder stands for its train/
            words.append(self.location + word[len(stored) :] if names_run else word)
        return shlex.join(words)

    def choose(self, expert: Expert | None, step: int | None) -> None:
        """Have `fvflow export` take this step, or with None the best one again. Another expert keeps its step."""
        if step is None:
            forget_users_step(self.location)
            return
        best = {name: choice.best_step for name, choice in self.summary.choices.items()}
        steps = best | self.chosen | {expert: step}
        for name, each in steps.items():
            if each not in self.choosable.get(name, ()) and each != self.chosen.get(name):
                raise RequestError(f"The run has no snapshot of step {each} as this page shows it. Compare it again.")
        numbers = list(steps.values())
        write_chosen_step(self.location, Steps(numbers[0], numbers[-1]), by_user=True)

    def _is_current(self, cell: GridCell) -> bool:
        """Say whether the run still has the snapshot that made this video."""
        exports = self._exports.get(cell.expert, {})
        if cell.step not in exports:
            return False
        _, metadata = exports[cell.step]
        return not cell.sampling or snapshot_keys([metadata])[0] in cell.sampling.snapshots
