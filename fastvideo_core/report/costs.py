"""The GPU-hours and cost of a job, for each stage and in total.

Each stage's folder has a ledger: one file with the hours that all commands have spent on that folder.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from fastvideo_core.dataset.activity import Cost
from fastvideo_core.files.storage import Storage
from fastvideo_core.summary import Block, DataTable, Summary, format_hours

_LEDGER = ".fvflow-hours.json"  # hidden, so that no command takes it for an input, or for a file of someone else's
_TOTAL = "total"


def read_ledger(location: str) -> Cost | None:
    """Return the hours in a folder's ledger, or None if that is missing or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError, ValidationError):
        return Cost.model_validate_json(Storage(location).read(_LEDGER))
    return None


def write_ledger(location: str, hours: Cost) -> None:
    Storage(location).write(_LEDGER, hours.model_dump_json().encode())


class CostSummary(Summary):
    """Hours by stage: those of one command, and those of all commands on the same folders, that one included."""

    spent: dict[str, Cost] = {}  # stays empty for `fvflow status`, which runs no stage
    spent_in_all: dict[str, Cost] = {}
    gpu_hour_price: float | None = None

    def describe(self) -> Iterator[Block]:
        """Yield a table. Work without GPUs has none, unless the user has given a price."""
        spent_in_all = _with_total(self.spent_in_all)
        if not spent_in_all[_TOTAL].gpu_hours and self.gpu_hour_price is None:
            return
        spent = _with_total(self.spent)
        rows = []
        for stage in self.spent_in_all if len(self.spent_in_all) == 1 else spent_in_all:
            row = {"Stage": stage}
            if self.spent:
                row |= self._cells(spent[stage], "now")
            rows.append(row | self._cells(spent_in_all[stage], "in all"))
        yield DataTable(rows)

    @property
    def headline(self) -> str:
        """The table's totals, in one line."""
        cells = self._cells(sum(self.spent.values(), Cost()), "now")
        cells |= self._cells(sum(self.spent_in_all.values(), Cost()), "in all")
        return " ".join(f"{title}: {value}." for title, value in cells.items())

    def as_dict(self) -> dict[str, Any]:
        fields = {}
        for name, stages in (("spent", self.spent), ("spent_in_all", self.spent_in_all)):
            if stages:
                fields[name] = {stage: self._priced(hours) for stage, hours in _with_total(stages).items()}
        return {"costs": fields}

    def _cells(self, hours: Cost, period: str) -> dict[str, str]:
        cells = {f"GPU-hours {period}": format_hours(hours.gpu_hours)}
        cost = self._priced(hours)["cost"]
        if cost is not None:
            cells[f"Cost {period}"] = f"{cost:,.2f}"
        return cells

    def _priced(self, hours: Cost) -> dict[str, Any]:
        price = self.gpu_hour_price
        return hours.model_dump() | {"cost": None if price is None else price * hours.gpu_hours}


def _with_total(stages: dict[str, Cost]) -> dict[str, Cost]:
    return stages | {_TOTAL: sum(stages.values(), Cost())}
