"""The defaults and consistency rules of reference-conditioned audio and video rows."""

from collections.abc import Collection

import torch

from fastvideo_core.dataset.schemas import SCHEMAS, Row
from fastvideo_core.errors import RequestError

_LISTS = tuple(column.name for column in SCHEMAS["ref2va"].values if column.is_list)
_TYPES, _HAS_AUDIO, _FRAMES, _HEIGHTS, _WIDTHS, _AUDIO = _LISTS


def completed(row: Row, given: Collection[str]) -> Row:
    row = {name: value.float() if isinstance(value, torch.Tensor) else value for name, value in row.items()}
    if row["reference_audio_latent_rows"] is None:
        row["reference_audio_latent_rows"] = torch.zeros(0, 32)
    if "duration_sec" not in given and row["fps"] > 0:
        row["duration_sec"] = row["num_frames"] / row["fps"]
    return row | {"file_name": row["file_name"] or row["id"]}


def _require(holds: bool, field: str, rule: str) -> None:
    if not holds:
        raise RequestError(f"{field} {rule}.")


def check(row: Row) -> None:
    tags = row["text_token_tags"]
    _require(bool(((tags == 0) | (tags == 1)).all()), "text_token_tags", "may hold only 0 (vision) and 1 (text)")
    both_or_neither = (row["vae_latent"] is None) == (row["audio_latent"] is None)
    _require(both_or_neither, "vae_latent and audio_latent", "must be given together or not at all")
    _require(row["reference_noise_seed"] >= 0, "reference_noise_seed", "must be at least 0")

    count = len(row[_TYPES])
    for name in _LISTS:
        _require(len(row[name]) == count, name, f"has {len(row[name])} entries, but {_TYPES} has {count}")
    for index in range(count):
        _check_reference({name: row[name][index] for name in _LISTS}, index)
    _require(any(kind != "audio" for kind in row[_TYPES]), _TYPES, "must have at least one image or video")

    sizes = zip(row[_FRAMES], row[_HEIGHTS], row[_WIDTHS], strict=True)
    for name, expected in (
        ("reference_video_latent_rows", sum(frames * height * width // 4 for frames, height, width in sizes)),
        ("reference_audio_latent_rows", 2 * sum(row[_AUDIO])),
    ):
        _require(len(row[name]) == expected, name, f"has {len(row[name])} rows, but the references need {expected}")


def _check_reference(reference: Row, index: int) -> None:
    def require(holds: bool, field: str, rule: str) -> None:
        _require(holds, f"{field}[{index}]", f"is {reference[field]!r}; it must be {rule}")

    kind = reference[_TYPES]
    require(kind in ("image", "video", "audio"), _TYPES, "image, video or audio")
    require(reference[_AUDIO] >= 0, _AUDIO, "at least 0")
    if kind == "audio":
        for name in (_FRAMES, _HEIGHTS, _WIDTHS):
            require(reference[name] == 0, name, "0 for audio")
        require(reference[_HAS_AUDIO], _HAS_AUDIO, "true for audio")
    else:
        require(reference[_FRAMES] > 0, _FRAMES, "positive")
        for name in (_HEIGHTS, _WIDTHS):
            require(reference[name] > 0 and reference[name] % 2 == 0, name, "positive and even")
    if kind == "image":
        require(reference[_FRAMES] == 1, _FRAMES, "1 for an image")
        require(not reference[_HAS_AUDIO], _HAS_AUDIO, "false for an image")
    require(reference[_HAS_AUDIO] == (reference[_AUDIO] > 0), _HAS_AUDIO, f"true exactly when {_AUDIO} is positive")
