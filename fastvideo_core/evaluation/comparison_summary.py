"""The result of `fvflow compare`. It is apart from comparison.py, so that reports can read it without torch."""

from collections.abc import Iterator
from typing import ClassVar

from pydantic import BaseModel

from fastvideo_core.summary import Block, DataTable, ReportLink, ShellCommand, Summary, format_count


class GridCell(BaseModel, frozen=True):
    """One video of the grid. Step 0 is the base model."""

    prompt: int  # an index into the summary's prompts
    step: int
    strength: float
    video: str
    nearest_clip: str | None = None  # the most similar training clip
    likeness: float | None = None  # the correlation with that clip, from -1 to 1
    is_copy: bool = False
    metrics: dict[str, float] = {}  # those of --metrics


class ComparisonSummary(Summary):
    """What a comparison found, as its comparison.json has it."""

    panel_name: ClassVar[str] = "comparison"

    best_step: int
    best_snapshots: list[str]  # its folder, or a pair's two
    command: str  # generates videos with the best snapshot
    basis: str  # explains how the best step was chosen
    warnings: list[str]
    prompts: list[dict[str, str]]  # each one's `text` and `origin`
    cells: list[GridCell]
    generated: int
    reused: int
    sigmas: list[float]
    held_out_loss: dict[int, list[float]]  # by step, at each of the sigmas
    run: str
    report: str
    metrics: dict[int, dict[str, float]] = {}  # by step, the mean of each of --metrics over its cells

    def describe(self) -> Iterator[Block]:
        yield f"The best step is {self.best_step:,}. {self.basis}"
        if self.metrics:
            rows = [
                {"step": step} | {name: f"{mean:.4g}" for name, mean in means.items()}
                for step, means in self.metrics.items()
            ]
            yield DataTable(rows)
        yield f"Generated {format_count(self.generated, 'video')}, and reused {self.reused:,}."
        yield ReportLink(self.report)
        yield ShellCommand("To use it", f"{self.command} --output-dir videos --prompt ...")
