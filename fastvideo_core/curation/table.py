"""clips.csv: writing it, and reading back what the user has changed.

Each row's `as_written` says what its cells held when it was written. So an edit is told from the row alone, even in a
table that was open in a spreadsheet during a later run.
"""

import csv
import io
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastvideo_core.curation.clip import TO_THE_END, CuratedClip, Range
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import redact_url
from fastvideo_core.files.text import decode_text, storable
from fastvideo_core.inputs.tables.columns import column_key, escape_cell, is_kept, unescape_cell
from fastvideo_core.inputs.tables.crops import CropColumns
from fastvideo_core.inputs.tables.curated import checksum
from fastvideo_core.inputs.tables.formats import read_delimited
from fastvideo_core.inputs.tables.ranges import RangeColumns

_FIRST = ("file_name", "start", "end", "crop", "caption", "keep", "reason")
_LAST = ("caption_by", "edited", "duplicate_of", "detail", "id", "as_written")
OWN_COLUMNS = (*_FIRST, *_LAST)

_EDITABLE = ("caption", "keep", "range", "crop")
_ROUNDING = 5  # milliseconds, for a spreadsheet that saves the two decimals that it shows
_AS_WRITTEN = re.compile(r"v([0-9a-f]*)/(\d+-\d+|)/(\d+-\d+|)/([01w])/([0-9a-f]+)/([0-9a-f]+)/([0-9a-f]+)/(\d{1,9})")
_TIMES = RangeColumns.of(("start", "end"), [{"start": "0", "end": "1"}], "seconds")
_CROP = CropColumns(["crop"], "xywh")


@dataclass(frozen=True)
class SavedRow:
    """A row as the user has saved it."""

    clip: CuratedClip  # with its `edits`, and the cells of columns that are not ours as `other_cells`
    revision: int | None  # of its table. None if it does not say how it was written, and then all are edits


def columns_of(scores: Sequence[str]) -> list[str]:
    return [*_FIRST, *scores, *_LAST]


def table_of(clips: Sequence[CuratedClip], scores: Sequence[str], revision: int) -> bytes:
    columns, output = columns_of(scores), io.StringIO()
    others = list(dict.fromkeys(name for clip in clips for name in clip.other_cells if name not in columns))
    writer = csv.DictWriter(output, [*columns[:-2], *others, *columns[-2:]])
    writer.writerow({name: escape_cell(name) for name in writer.fieldnames})
    writer.writerows(
        {name: _other(cell) for name, cell in clip.other_cells.items()} | _cells(clip, revision) for clip in clips
    )
    text = storable(output.getvalue())
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs the mark


def in_windows_1252(caption: str) -> str:
    """Return what is left of it when Excel saves a plain CSV."""
    return "".join(each.encode("cp1252", "replace").decode("cp1252") * (1 + (each > "\uffff")) for each in caption)


def saved_rows(
    data: bytes, name: str, ours: Collection[str], captions: Mapping[str, str], charset: str | None
) -> list[SavedRow]:
    """`ours` are the columns that were written, and `captions` the user's own by their checksums."""
    rows = read_delimited(decode_text(data, name, charset), name, OWN_COLUMNS)
    if absent := [column for column in _FIRST[:3] if not rows or column not in rows[0]]:
        what = f"has no column '{absent[0]}'" if rows else "has no rows"
        raise RequestError(f"{name} {what}. Restore it; or delete it, which gives up your edits.")
    ours, saved = {*map(column_key, ours), *OWN_COLUMNS, ""}, []
    for number, row in enumerate(rows, 1):
        try:
            saved.append(_saved(row, ours, captions, f"{name}, row {number},"))
        except RequestError:
            raise
        except ValueError as error:
            raise RequestError(f"In {name}, row {number}, {error}. Mend the row.") from None
    return saved


def _cells(clip: CuratedClip, revision: int) -> dict[str, Any]:
    crop = "{2}x{3}+{0}+{1}".format(*clip.crop) if clip.crop else ""
    start, end = (f"{each / 1000:.3f}" * (each != TO_THE_END) for each in clip.range) if clip.range else ("", "")
    checks = [checksum(each) for each in (clip.caption, in_windows_1252(clip.caption), crop)]
    ranges = ["{}-{}".format(*each) if each else "" for each in (clip.origin, clip.range)]
    # "w" is a row that the user wants kept, and that is written as dropped while it waits for its footage.
    keep_mark = "1" if clip.keep else "w" if clip.edits.get("keep") else "0"
    return {
        "file_name": escape_cell(redact_url(clip.file_name)),
        **{name: escape_cell(getattr(clip, name)) for name in ("caption", "caption_by", "detail")},
        **{name: f"{score:g}" for name, score in clip.scores.items()},
        **{"start": start, "end": end, "crop": crop, "keep": str(clip.keep).lower(), "reason": clip.shown_reason},
        "edited": " ".join(name for name in _EDITABLE if name in clip.edits),
        "duplicate_of": clip.duplicate_of,
        "id": clip.id,
        "as_written": "/".join([f"v{clip.digest}", *ranges, keep_mark, *checks, str(revision)]),
    }


def _other(cell: str) -> str:
    return cell if re.fullmatch(r"-?[\d.,]+|[^=+\-@\t\r].*", cell, re.DOTALL) else escape_cell(cell)


def _saved(row: Mapping[str, str], ours: Collection[str], captions: Mapping[str, str], where: str) -> SavedRow:
    assert _TIMES is not None
    spans, crop_cell = _TIMES.spans(row), row.get("crop", "").strip()
    ends = [TO_THE_END if each is None else int(each * 1000) for span in spans[:1] for each in span[:2]]
    if ends and ends[0] >= ends[1]:
        raise ValueError("the range does not end after its start")
    now: dict[str, Any] = {"range": Range(*ends) if ends else None, "crop": _CROP.crop(row)}
    now |= {"caption": unescape_cell(row.get("caption", "").strip()), "keep": is_kept(row.get("keep"), where)}
    is_shown_as_kept = now["keep"]
    edited, digest, origin = {name for name in _EDITABLE if name in row or name == "range"}, "", now["range"]
    if written := _AS_WRITTEN.fullmatch(row.get("as_written", "").strip()):
        digest, origin, before = written[1], _range(written[2]), _range(written[3])
        if before and now["range"]:
            now["range"] = Range(
                *(old if abs(old - new) <= _ROUNDING else new for old, new in zip(before, now["range"], strict=True))
            )
        same = {"range": now["range"] == before, "keep": now["keep"] == (written[4] == "1")}
        same |= {"caption": checksum(now["caption"]) in written.group(5, 6), "crop": checksum(crop_cell) == written[7]}
        now["caption"] = captions.get(written[5], now["caption"]) if same["caption"] else now["caption"]
        edited = {name for name in edited if not same[name] or name in row.get("edited", "").lower()}
        now["keep"] = now["keep"] or written[4] == "w"
    return SavedRow(
        CuratedClip(
            unescape_cell(row["file_name"].strip()),
            digest,
            now["range"],
            origin,
            now["crop"],
            now["caption"],
            caption_by=row.get("caption_by", ""),
            detail=unescape_cell(row.get("detail", "")),
            duplicate_of=row.get("duplicate_of", ""),
            reason="" if is_shown_as_kept else row.get("reason", "") or "edited",
            scores=_numbers({name: cell for name, cell in row.items() if name in ours and name not in OWN_COLUMNS}),
            edits={name: now[name] for name in _EDITABLE if name in edited},
            other_cells={name: unescape_cell(cell) for name, cell in row.items() if name not in ours and cell.strip()},
        ),
        int(written[8]) if written else None,
    )


def _range(text: str) -> Range | None:
    return Range(*map(int, text.split("-"))) if text else None


def _numbers(cells: Mapping[str, str]) -> dict[str, float]:
    numbers = {name: cell.strip().replace(",", ".") for name, cell in cells.items()}
    return {
        name: float(cell) for name, cell in numbers.items() if re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d\d?)?", cell)
    }
