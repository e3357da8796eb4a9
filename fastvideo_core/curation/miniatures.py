"""A small grey copy of every frame, without bars. They are read only for clips whose hashes say that they are alike."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastvideo_core.curation import scan
from fastvideo_core.curation.folder import Annotation, CurationFolder
from fastvideo_core.curation.scan import MINIATURE_SIDE


def miniatures_annotation(digest: str) -> Annotation:
    return Annotation(digest, "miniatures", scan.SETTINGS)


def read_miniatures(folder: CurationFolder, digest: str, first_frame: int, count: int) -> NDArray[Any] | None:
    """Return [count, side, side] levels, or None if they are not stored whole."""
    frame_bytes = MINIATURE_SIDE**2
    try:
        with folder.storage.open(folder.path_of(miniatures_annotation(digest))) as stream:
            stream.seek(first_frame * frame_bytes)
            data = stream.read(count * frame_bytes)
    except FileNotFoundError:
        return None
    if len(data) < count * frame_bytes:
        return None
    return np.frombuffer(data, np.uint8).reshape(count, MINIATURE_SIDE, MINIATURE_SIDE)
