"""Rows of any schema to one batch."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvideo_core.dataset.schemas import Row
from fastvideo_core.errors import RequestError
from fastvideo_core.models.encoders import pad_text

_LEAST_TEXT_LENGTH = 512


def collate(rows: Sequence[Row], text_length: int | Literal["auto"] | None = "auto") -> dict[str, Any]:
    """Stack each tensor in its stored dtype, and list each other value. A tensor that every row lacks is None.

    By default text is never cut. It is zero-padded to 512 tokens, as Wan needs it, or to the longest text if that is
    longer, as LTX-2's are. A `text_length` cuts or pads it to that length, and None pads it to the longest.
    `text_attention_mask` marks its tokens.
    """
    batch: dict[str, Any] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values: list[Any] = [row.get(name) for row in rows]
        if not any(isinstance(value, Tensor) for value in values):
            batch[name] = None if all(value is None for value in values) else values
            continue
        if lacking := [row.get("id") for row in rows if row.get(name) is None]:
            raise RequestError(f"Row {lacking[0]} has no {name}, and others in its batch do.")
        if name in ("text_embedding", "text_token_tags"):
            longest = max(map(len, values))
            length = max(longest, _LEAST_TEXT_LENGTH) if text_length == "auto" else text_length or longest
            batch["text_attention_mask"] = torch.stack([torch.arange(length) < len(value) for value in values]).float()
            values = [
                pad_text(each, length) if each.ndim == 2 else F.pad(each, (0, length - len(each))) for each in values
            ]
        if len(shapes := {tuple(value.shape) for value in values}) > 1:
            raise RequestError(
                f"{name} has the shapes {sorted(shapes)} within one batch. Batch rows of one size together."
            )
        batch[name] = torch.stack(values)
    return batch
