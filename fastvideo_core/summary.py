"""The result of a command, and the values with which it describes itself.

A summary says what to show, and knows nothing of where. The terminal and a run's page in Prefect each render these
values, and each treats all of their text as plain text, so a caption or a file name needs no escaping here.
"""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

_MAX_NAMED_SHARDS = 20


@dataclass(frozen=True)
class Bullet:
    """An item of a list, below the line that introduces the list."""

    text: str


@dataclass(frozen=True)
class Heading:
    """The title of the blocks that follow it."""

    text: str


@dataclass(frozen=True)
class DataTable:
    """A table. Each row maps the columns' titles to its cells."""

    rows: Sequence[Mapping[str, str | float | None]]

    @classmethod
    def of(cls, titles: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> "DataTable":
        return cls([dict(zip(titles, row, strict=True)) for row in rows])


@dataclass(frozen=True)
class ShellCommand:
    """A command for the user to copy, after a few words on what it does."""

    purpose: str
    command: str


@dataclass(frozen=True)
class ReportLink:
    """The location of a report.html."""

    location: str


@dataclass(frozen=True)
class InlineImages:
    """A row of images, each as its label and its data URI. The terminal leaves them out."""

    images: Sequence[tuple[str, str]]


Block = str | Bullet | Heading | DataTable | ShellCommand | ReportLink | InlineImages


@dataclass(frozen=True)
class Panel:
    """One artifact on a run's page in Prefect."""

    name: str
    description: str
    content: DataTable | Sequence[Block]


@dataclass(frozen=True)
class RerunAdvice:
    """How to recover from a failure, where running the same command again is not the whole answer."""

    text: str | None = None
    dataset: str | None = None  # the dataset that `fvflow rerun` would repair
    shards: Sequence[str] = ()  # that dataset's failed or damaged shards

    @property
    def named_shards(self) -> Sequence[str]:
        """The shards that the rerun names. Many are left unnamed, and it then redoes all that are known to be bad."""
        return self.shards if len(self.shards) <= _MAX_NAMED_SHARDS else ()

    @property
    def command(self) -> str:
        flags = ["--shard", ",".join(self.named_shards)] if self.named_shards else []
        return shlex.join(["fvflow", "rerun", str(self.dataset), *flags])


class Summary(BaseModel):
    """What a command did. Its fields are those of --json, and of the dict that its flow returns."""

    model_config = ConfigDict(frozen=True)

    panel_name: ClassVar[str] = "summary"  # the name of the Prefect artifact that shows `describe()`
    _footer: "Summary | None" = None

    def describe(self) -> Iterator[Block]:
        """Yield the closing summary, for the terminal and for the run's page. The first line should stand alone."""
        raise NotImplementedError

    def panels(self) -> Iterator[Panel]:
        """Yield the details that only the run's page shows. It may read files."""
        yield from ()

    def rerun_advice(self) -> RerunAdvice:
        """Say how to recover from the failure that carried this summary."""
        return RerunAdvice()

    def all_warnings(self) -> list[str]:
        return list(getattr(self, "warnings", ()))

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @property
    def footer(self) -> "Summary | None":
        """What the command adds to its stage's own result, which is its costs."""
        return self._footer

    def set_footer(self, footer: "Summary") -> None:
        self._footer = footer

    def as_dict_with_footer(self) -> dict[str, Any]:
        return self.as_dict() | (self.footer.as_dict() if self.footer else {})


class StagedSummary(Summary):
    """The summaries of a flow's stages, as far as they have ended. A stage that failed may have one too."""

    model_config = ConfigDict(frozen=False)  # it grows as the stages end

    output_dir: str
    stages: dict[str, Summary] = {}
    failed_stage: str | None = None
    top_level: tuple[str, ...] = ()  # the stages whose fields --json has at its top level, and not under their names

    def describe(self) -> Iterator[Block]:
        for name, stage in self.stages.items():
            yield Heading(name)
            yield from stage.describe()

    def rerun_advice(self) -> RerunAdvice:
        failed = self.stages.get(self.failed_stage or "")
        return failed.rerun_advice() if failed else RerunAdvice()

    def all_warnings(self) -> list[str]:
        return [warning for stage in self.stages.values() for warning in stage.all_warnings()]

    def as_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, stage in self.stages.items():
            fields |= stage.as_dict() if name in self.top_level else {name: stage.as_dict()}
        return fields | {"warnings": self.all_warnings()}


def format_list(phrases: Sequence[str]) -> str:
    """Join phrases as in "a, b and c"."""
    *others, last = phrases
    return f"{', '.join(others)} and {last}" if others else last


def format_command(command: str, folder: str) -> str:
    """Return, for example, "`fvflow rerun '/my data'`", for a message from which the user pastes it."""
    return f"`{shlex.join(['fvflow', command, folder])}`"


def format_count(count: int, noun: str) -> str:
    """Return, for example, "1 clip" or "1,200 clips"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_counts(counts: Mapping[str, int]) -> str:
    """Return, for example, "vae 1,200, text 40"."""
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def format_bytes(size: float) -> str:
    """Return, for example, "1.5 GiB". All sizes are in binary units, as cards and --gpu-memory have them."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:,.1f} {unit}"
    return format_count(round(size), "byte")


def format_hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"


def format_duration(seconds: float) -> str:
    """Return, for example, "45 s", "8.8 min" or "3.1 h"."""
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
