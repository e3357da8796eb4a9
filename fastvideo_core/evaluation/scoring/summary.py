"""The result of `fvflow evaluate`, as --json and evaluation.json have it."""

import math
from collections.abc import Iterator

from pydantic import BaseModel

from fastvideo_core.evaluation.scoring.metrics import info_of
from fastvideo_core.summary import Block, Bullet, DataTable, ReportLink, ShellCommand, Summary, format_count

_ARROWS = {"higher": " ↑", "lower": " ↓", None: ""}


class Measurement(BaseModel, frozen=True):
    mean: float
    interval: tuple[float, float] | None  # the 95% confidence interval. None if there are too few videos

    def __str__(self) -> str:
        """Write the mean and the margin, with as many decimals as give the margin two digits."""
        if self.interval is None:
            return f"{self.mean:.3g}"
        margin = (self.interval[1] - self.interval[0]) / 2
        decimals = min(4, max(0, 1 - math.floor(math.log10(max(margin, 1e-4)))))
        return f"{self.mean:z.{decimals}f} ± {margin:.{decimals}f}"


class Difference(Measurement, frozen=True):
    """The second set's metric minus the first's."""

    p_value: float  # adjusted for all tests of the evaluation, by Holm's method
    differs: bool


class ExtremeVideo(BaseModel, frozen=True):
    """A video with a metric's lowest or highest value in its set."""

    video: str
    caption: str
    value: float
    preview: str  # a small copy, in the folder of features
    nearest_reference: str | None = None


class SetResult(BaseModel, frozen=True):
    name: str
    videos: int
    groups: int  # how many of them are independent
    metrics: dict[str, Measurement]
    lowest: dict[str, ExtremeVideo]
    highest: dict[str, ExtremeVideo]
    left_out: dict[str, str]  # by a file's name, why it could not be measured
    vbench: dict[str, float] = {}  # the scores from VBench's own tool, by its dimension
    vbench_command: str | None = None


class SetComparison(BaseModel, frozen=True):
    first: str
    second: str
    paired_prompts: int  # the number of shared prompts, or names, on which the sets are compared. 0 if unpaired
    metrics: dict[str, Difference]
    finding: str


class EvaluationSummary(Summary):
    """The metrics of each set of videos, and the differences between the sets."""

    panel_name = "evaluation"

    metrics: dict[str, Measurement]  # those of the last set
    sets: list[SetResult]
    differences: list[SetComparison]
    not_measured: dict[str, str]  # by metric, why not
    diversity_within_prompts: bool  # or else between any two videos
    references: int
    models: dict[str, str]  # by setting, the name of each model that measured
    generated: int
    reused: int  # videos of models that were in the store already
    decoded: int
    warnings: list[str]
    features: str  # the folder
    output_dir: str
    report: str

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.sets for name in each.metrics))

    def table(self) -> list[list[str]]:
        """Return the titles, a row for each metric, and one for each score from VBench. Each set is a column."""
        rows = [["Metric", *(each.name for each in self.sets)]]
        for name in self.metric_names:
            title = name + _ARROWS[info_of(name).better]
            rows.append([title, *(str(each.metrics.get(name, "–")) for each in self.sets)])
        for dimension in dict.fromkeys(dimension for each in self.sets for dimension in each.vbench):
            scores = (f"{each.vbench[dimension]:.4f}" if dimension in each.vbench else "–" for each in self.sets)
            rows.append([f"VBench {dimension}", *scores])
        return rows

    def method(self) -> str:
        """Say how the numbers were made, in sentences that can go under a paper's table."""
        sizes = "; ".join(
            f"{each.name}: {format_count(each.videos, 'video')} in {format_count(each.groups, 'group')}"
            for each in self.sets
        )
        text = f"Means and 95% confidence intervals, by a jackknife over groups of related videos ({sizes})."
        if self.references:
            text += f" The videos are compared with {format_count(self.references, 'reference')}."
        if self.models:
            text += f" Features are from {' and '.join(self.models.values())}."
        if "diversity" in self.metric_names:
            compared = "videos of one prompt" if self.diversity_within_prompts else "any two videos"
            text += f" Diversity is between {compared}."
        return text

    def describe(self) -> Iterator[Block]:
        yield f"Evaluated {format_count(sum(each.videos for each in self.sets), 'video')}."
        titles, *rows = self.table()
        yield DataTable.of(titles, rows)
        for comparison in self.differences:
            yield comparison.finding
        for reason, names in self.reasons_not_measured().items():
            yield Bullet(f"Not measured: {', '.join(names)}. {reason}")
        for each in self.sets:
            if each.vbench_command and not each.vbench:
                yield ShellCommand(f"To add VBench's scores of {each.name}, before running again", each.vbench_command)
        yield ReportLink(self.report)

    def reasons_not_measured(self) -> dict[str, list[str]]:
        reasons = dict[str, list[str]]()
        for name, reason in self.not_measured.items():
            reasons.setdefault(reason, []).append(name)
        return reasons
