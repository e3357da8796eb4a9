"""A validation's folder: its videos, and their scores."""

import json
import re
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.files.storage import Storage

SCORES = "ssim.json"  # not validation.json, which is what people call their input
JUDGEMENT = "judgement.json"  # a student's scores

_VIDEO = re.compile(r"video_\d+(_beside_reference)?\.mp4")


def claim(location: str) -> None:
    """Refuse to overwrite someone else's videos. No earlier scores may stand beside the new ones."""
    names = Storage(location).children()
    if SCORES not in names and (taken := next(filter(_VIDEO.fullmatch, names), None)):
        raise RequestError(
            f"{location}/{taken} was not written by fvflow, and is never overwritten. Choose another --output-dir."
        )
    write_scores(location, {})


def write_scores(location: str, scores: dict[str, Any]) -> None:
    Storage(location).write(SCORES, json.dumps(scores, indent=2).encode())
