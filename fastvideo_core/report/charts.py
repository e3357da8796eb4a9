"""Draws the report's charts as SVG data URIs, in colours that suit both a light and a dark page."""

import io
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.media.encoding import data_uri

Series = tuple[Sequence[float], Sequence[float]]  # the x values and the y values

_GREY = "#848c99"
_MAX_MARKED_POINTS = 40
_LOG_AXIS_FLOOR = 0.01
_MAX_LABELLED_TICKS = 9
_DRAWING = threading.Lock()  # matplotlib's style is global, and a server draws in several threads
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=["#5b6cf0", "#e8912d", "#1fa97f", "#d6568f", "#3aa6d0", "#9a6bdc"]),
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "grid.color", "text.color"], _GREY),
    **dict.fromkeys(["xtick.color", "ytick.color"], _GREY),
    "font.size": 10,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "lines.markersize": 3.5,
    "svg.fonttype": "none",
    "svg.hashsalt": "fvflow",
    "ytick.left": False,
}


def lines(
    series: Mapping[str, Series],
    x_label: str,
    y_label: str = "",
    *,
    ticks: Sequence[int] = (),
    best: int | None = None,
    log: bool = False,
    span: tuple[float, float] | None = None,
    size: tuple[float, float] = (5.4, 2.4),
) -> str:
    """Draw a line for each series. `log` applies only to values over a factor of 30 apart; `span` is the y range.

    `ticks` are the x values to mark on the axis, and `best` is one to draw a line at.
    """
    output = io.BytesIO()
    with _axes(output, size, x_label, y_label) as axes:
        for label, (x, y) in series.items():
            axes.plot(x, y, label=label, linewidth=1.6, marker="o" if len(x) <= _MAX_MARKED_POINTS else "")
        values = [value for _, y in series.values() for value in y]
        if log and 0 < 30 * min(values) < max(values):
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(*span or (min(0, *values), 1.08 * max(values) or 1))
        if ticks:
            axes.set_xticks(evenly_spaced(ticks, _MAX_LABELLED_TICKS))
            axes.set_xticks(ticks, minor=True)
        if best is not None:
            axes.axvline(best, color=_GREY, linestyle="--", linewidth=1, label=f"best: {best:,}")
        if len(series) > 1 or best is not None:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0)
    return data_uri("image/svg+xml", output.getvalue())


def latent_channels(means: Sequence[float], variances: Sequence[float]) -> str:
    """Draw each channel's mean and deviation, over the band that a standard normal would fill."""
    output = io.BytesIO()
    with _axes(output, (5.4, 2.4), "channel", "normalised value") as axes:
        axes.axhspan(-1, 1, color=_GREY, alpha=0.12, linewidth=0)
        deviations = [max(0, variance) ** 0.5 for variance in variances]
        axes.errorbar(range(len(means)), means, deviations, fmt="o", markersize=5)
    return data_uri("image/svg+xml", output.getvalue())


def histogram(
    kept: Sequence[float], dropped: Sequence[float], thresholds: Sequence[float], label: str, *, log: bool
) -> str:
    """Draw the counts of kept and dropped clips, with a line at each threshold."""
    output = io.BytesIO()
    floor = _LOG_AXIS_FLOOR if log else -np.inf
    values = [np.maximum(group, floor) for group in (kept, dropped)]
    all_values = np.concatenate([*values, np.maximum(thresholds, floor)])
    edges = np.histogram_bin_edges(np.log10(all_values) if log else all_values, 40)
    if log:
        edges = 10**edges * np.linspace(0.999, 1.001, 41)  # widened, so that rounding loses no value at either end
    with _axes(output, (5.4, 2.2), label, "clips") as axes:
        axes.hist(values, edges, stacked=True, label=["kept", "dropped"])
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.xaxis.set_major_locator(MaxNLocator(8))
        if log:
            axes.set_xscale("log")
            if edges[-1] < 300 * edges[0]:  # the powers of ten alone would be too few
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
        for threshold in thresholds:
            axes.axvline(max(threshold, floor), color="#d6568f", linestyle="--", label=f"threshold {threshold:g}")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0)
    return data_uri("image/svg+xml", output.getvalue())


@contextmanager
def _axes(output: io.BytesIO, size: tuple[float, float], x_label: str, y_label: str) -> Iterator[Any]:
    """Yield the axes of a new figure, and save the figure to `output` as SVG when the block ends."""
    with _DRAWING, rc_context(_STYLE):
        figure = Figure(size, layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        yield axes
        figure.savefig(output, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
