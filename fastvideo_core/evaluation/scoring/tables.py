"""Writes an evaluation as tables: one for a paper, in LaTeX and in Markdown, and one with a row for each video."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from fastvideo_core.evaluation.scoring.metrics import WON_BY_FREEZING, VideoScores, info_of
from fastvideo_core.evaluation.scoring.summary import EvaluationSummary
from fastvideo_core.inputs.tables.columns import escape_cell

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "–": "--",
}
_SIMILAR_MOTION = 0.8
_BOLD_NOTE = (
    " Bold is better than every other column beyond chance (5% over all tests, by Holm's method). A column that moves"
    " a fifth less is not bold in a metric that a frozen video wins."
)


def latex_table(summary: EvaluationSummary) -> str:
    """Write a table that needs the package booktabs."""
    escapes = str.maketrans(_LATEX)
    rows = [[cell.translate(escapes) for cell in row] for row in summary.table()]
    for row, column in _winning_cells(summary):
        rows[row][column] = rf"\textbf{{{rows[row][column]}}}"
    titles, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_caption(summary).translate(escapes)}}}",
        rf"\begin{{tabular}}{{l{'r' * len(summary.sets)}}}",
        r"\toprule",
        titles,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def markdown_table(summary: EvaluationSummary) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\|*`<\[])", r"\\\1", text)

    rows = [list(map(escaped, row)) for row in summary.table()]
    for row, column in _winning_cells(summary):
        rows[row][column] = f"**{rows[row][column]}**"
    rows.insert(1, ["---", *("---:" for _ in summary.sets)])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    paragraphs = [_caption(summary), *(comparison.finding for comparison in summary.differences)]
    return "\n\n".join([table, *map(escaped, paragraphs)]) + "\n"


def video_table(sets: Mapping[str, Sequence[VideoScores]]) -> str:
    """Write each video's own values as CSV. Videos with the same number as their group are not independent."""
    videos = [(name, video) for name, of_set in sets.items() for video in of_set]
    numbers = {group: number for number, group in enumerate(dict.fromkeys(video.group for _, video in videos))}
    metrics = dict.fromkeys(name for _, video in videos for name in video.values)
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(["set", "video", "caption", "group", *metrics, "nearest_reference"])
    for name, scored in videos:
        texts = map(escape_cell, (name, scored.video.name, scored.video.caption))
        nearest = escape_cell(scored.nearest_reference or "")
        writer.writerow([*texts, numbers[scored.group], *map(scored.values.get, metrics), nearest])
    return output.getvalue()


def _caption(summary: EvaluationSummary) -> str:
    return summary.method() + _BOLD_NOTE if summary.differences else summary.method()


def _winning_cells(summary: EvaluationSummary) -> list[tuple[int, int]]:
    """Find the row and column of each cell in `summary.table()` that beats all others of its row beyond chance."""
    names = [each.name for each in summary.sets]
    motions = _means(summary, "motion")
    cells = []
    for row, metric in enumerate(summary.metric_names, 1):
        better = info_of(metric).better
        winners = []
        for comparison in summary.differences:
            difference = comparison.metrics.get(metric)
            if better and difference and difference.differs:
                second_wins = (difference.mean > 0) == (better == "higher")
                winners.append(comparison.second if second_wins else comparison.first)
        # The tests use only the prompts that two sets share, so their winner may not have the best mean of its row.
        means = _means(summary, metric)
        leader = (max if better == "higher" else min)(means, key=means.__getitem__)
        moves_less = motions.get(leader, 0) < _SIMILAR_MOTION * max(motions.values(), default=0)
        if winners and winners.count(leader) == len(names) - 1 and not (moves_less and metric in WON_BY_FREEZING):
            cells.append((row, names.index(leader) + 1))
    return cells


def _means(summary: EvaluationSummary, metric: str) -> dict[str, float]:
    return {each.name: each.metrics[metric].mean for each in summary.sets if metric in each.metrics}
