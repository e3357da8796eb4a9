"""A table that people edit in a spreadsheet: its `keep` column, its totals, and text that must stay text."""

import re
from collections.abc import Iterable
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.columns import is_blank, single

KEEP = "keep"

# A spreadsheet saves true and false in its own language.
_TRUE = (
    "true 1 1.0 yes y x wahr vrai verdadero vero verdadeiro waar sant sand sann tosi prawda pravda igaz doğru истина"
)
_FALSE = "false 0 0.0 no n falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda hamis yanliş yanlış ложь"
_TRUTHS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
# A formula, or what becomes a number, a date, a time or a truth.
_NO_TEXT = re.compile(
    r"'*(?:\s*[=+\-@＝＋－＠]|(?:true|false|(?=.*\d)[^a-z]*(?:(?:e|[ap]m|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
    r"[^a-z]*)?)$)",
    re.IGNORECASE | re.ASCII,
)
_TOTAL = re.compile(
    r"(?:(?:grand|sub)[ -]?)?(?:totals?|totale|totaal|totalt|total général|total general|total geral|sum|summe|summa"
    r"|suma|somme|gesamt|gesamtsumme|gesamtergebnis|ergebnis|razem|celkem|toplam|итог|итого|всего|合计|总计|汇总|合計"
    r"|總計|総計|集計|합계|총계)\s*[:：]?(?:\s*\(?\d+(?: \w+)?\)?)?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(?:average|mean|median|count|min|max)\s*:?", re.IGNORECASE)
_FIGURE = re.compile(r"[-+]?\d[\d\s.,:'%]*+(?:e[-+]?\d+)?|#[A-Z/0]+[!?]?", re.IGNORECASE)


def is_total_row(cells: Iterable[str]) -> bool:
    """Recognise the row that a spreadsheet adds below a table: a label such as Total, and otherwise only figures."""
    labels = list[str]()
    has_figure = False
    for cell in filter(None, map(str.strip, cells)):
        if _FIGURE.fullmatch(cell):
            has_figure = True
        elif _TOTAL.fullmatch(cell) or (_STATISTIC.fullmatch(cell) and not has_figure):  # after an id, Max is a name
            labels.append(cell)
        else:
            return False
    return any(has_figure or _TOTAL.fullmatch(label) for label in labels)


def keep_in(cell: Any) -> bool | None:
    return _TRUTHS.get(str(single(cell)).strip().lower())


def is_kept(cell: Any, table: str) -> bool:
    """A blank cell keeps its row."""
    if (keep := keep_in(cell)) is None and not is_blank(cell):
        raise RequestError(f"{table} has {str(cell)[:40]!r} in its column '{KEEP}'. Write true or false there.")
    return keep is not False


def guarded(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for something else."""
    return f"'{text}" if _is_at_risk(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_at_risk(cell[1:]) else cell


def _is_at_risk(text: str) -> bool:
    return bool(_NO_TEXT.match(text if text.isascii() and len(text) < 40 else text.lstrip("'").lstrip()[:1] + "text"))
