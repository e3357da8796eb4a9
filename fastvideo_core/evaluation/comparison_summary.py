"""The result of `fvflow compare`. It is apart from comparison.py, so that reports can read it without torch."""

from collections.abc import Iterator
from typing import ClassVar

from pydantic import BaseModel

from fastvideo_core.models.lora.experts import Expert
from fastvideo_core.sampling.draft import DraftMeasurement
from fastvideo_core.sampling.record import SamplingRecord
from fastvideo_core.summary import Block, DataTable, ReportLink, ShellCommand, Summary, format_count


class GridCell(BaseModel, frozen=True):
    """One video in the comparison's grid of prompts, training steps and LoRA strengths."""

    prompt: int  # an index into the summary's prompts
    step: int  # the snapshot's training step; 0 is the base model
    expert: Expert | None = None  # for a pair, the expert whose step that is
    strength: float  # of the LoRA
    video: str  # the location of the mp4
    beside_control: str | None = None  # the location of an mp4 that shows the video beside its control
    draft: bool = False
    nearest_clip: str | None = None  # the most similar training clip
    is_copy: bool = False  # whether the video counts as a copy of that clip
    measures: dict[str, float] = {}  # likeness, text_alignment, motion and copying, as far as they were measured
    motion_share: float | None = None  # its motion, as a share of what the base model and the clips lead one to expect
    is_frozen: bool = False
    metrics: dict[str, float] = {}  # the value of each metric that --metrics names
    sampling: SamplingRecord | None = None  # for `fvflow export`. Releases up to 0.2.0 did not store it


class StepRanking(BaseModel):
    """The best step of one grid, and how the others compare with it."""

    best_step: int
    basis: str  # sentences that explain how the best step was chosen
    warnings: list[str]
    measures: dict[int, dict[str, float]] = {}  # by step, the mean loss and measures, and the shortfall that they give
    leaders: dict[str, int] = {}  # by measure, the step that it alone would pick
    ruled_out: dict[int, str] = {}  # by step, why it could not win

    def trade_off(self) -> dict[int, dict[str, str]]:
        """Return each step's row in the table of measures."""
        names = dict.fromkeys(name for means in self.measures.values() for name in means)
        notes = {0: "base model", **self.ruled_out, self.best_step: "best"}
        rows = {}
        for step, means in self.measures.items():
            values = {name: f"{means[name]:.{4 if name == 'loss' else 3}f}" if name in means else "" for name in names}
            rows[step] = {"step": f"{step:,}", **values, "note": notes.get(step, "")}
        return rows


class StepChoice(StepRanking):
    """The best step of a run, or of one expert of a pair, and all the evidence for it."""

    sigmas: list[float]  # the noise levels at which the held-out loss was measured
    held_out_loss: dict[int, list[float]]  # by step, one loss for each of the sigmas
    metrics: dict[int, dict[str, float]] = {}  # by step, the mean of each of --metrics over that step's videos
    other_step: int | None = None  # for an expert of a pair, the other expert's step in this one's videos


def choice_of_pair(high: StepChoice, low: StepChoice) -> StepChoice:
    """Sum up both experts' choices. The best step is the earlier one, at which neither expert is past its best."""
    experts = {"High": high, "Low": low}
    steps = [step for step in low.held_out_loss if step in high.held_out_loss]
    return StepChoice(
        best_step=min(high.best_step, low.best_step),
        basis=" ".join(f"{name}-noise expert: {choice.basis}" for name, choice in experts.items()),
        warnings=[f"{name}-noise expert: {warning}" for name, choice in experts.items() for warning in choice.warnings],
        sigmas=low.sigmas + high.sigmas,
        held_out_loss={step: low.held_out_loss[step] + high.held_out_loss[step] for step in steps},
    )


class ComparisonSummary(Summary, StepChoice):
    """The result of a comparison. It is stored as comparison.json."""

    panel_name: ClassVar[str] = "comparison"

    experts: dict[Expert, StepChoice] = {}  # for a pair, each expert's own choice
    best_snapshots: list[str]  # the best step's snapshot folder, or that of each expert of a pair
    command: str  # the start of a shell command that generates videos with the best snapshot
    export_command: str | None = None  # for a LoRA, the shell command that writes the best snapshot's files to share
    sampling: str = ""  # the extra LoRAs and the sampling settings of the videos, as flags of `fvflow generate`
    prompts: list[dict[str, str]]  # each has `text`, and an `origin` such as "a held-out caption"
    cells: list[GridCell]
    generated: int  # the number of videos that this comparison sampled
    reused: int  # the number of videos that were already stored
    run: str  # the training run's folder
    report: str  # the location of report.html
    drafts: list[DraftMeasurement] = []  # with --draft, one for each kind of video
    not_measured: dict[str, str] = {}  # by measure, the reason
    has_all_steps: bool = True  # False if --steps named the steps

    @property
    def choices(self) -> dict[Expert | None, StepChoice]:
        """The choice of each grid, by its cells' `expert`."""
        return dict(self.experts.items()) if self.experts else {None: self}

    def describe(self) -> Iterator[Block]:
        for expert, choice in self.choices.items():
            yield f"{headline(expert, choice)}. {choice.basis}"
            yield DataTable(list(choice.trade_off().values()))
            if choice.metrics:
                rows = [
                    {"step": step} | {name: f"{mean:.4g}" for name, mean in means.items()}
                    for step, means in choice.metrics.items()
                ]
                yield DataTable(rows)
        if any("shortfall" in means for choice in self.choices.values() for means in choice.measures.values()):
            yield "A step's shortfall adds up how far it is behind the leader of each measure."
        yield from (f"Not measured: {name}. {reason}" for name, reason in self.not_measured.items())
        if self.sampling:
            yield f"The videos were sampled with {self.sampling}"
        yield f"Generated {format_count(self.generated, 'video')}, and reused {self.reused:,}."
        yield from map(str, self.drafts)
        yield ReportLink(self.report)
        control = " --control ..." if any(cell.beside_control for cell in self.cells) else ""
        yield ShellCommand("To use it", f"{self.command} --output-dir videos --prompt ...{control}")
        if self.export_command:
            yield ShellCommand("To share it", self.export_command)


def headline(expert: Expert | None, choice: StepChoice) -> str:
    return (
        f"The best {expert}-noise step is {choice.best_step:,}" if expert else f"The best step is {choice.best_step:,}"
    )
