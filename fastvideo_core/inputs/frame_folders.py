"""A folder of numbered pictures, as one video."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping

from fastvideo_core.files.file import File, folder_of_frames
from fastvideo_core.files.listing import is_clutter
from fastvideo_core.files.rejections import Reason, Rejection
from fastvideo_core.inputs.entry import IMAGE_SUFFIXES, suffix_of

_NUMBER = re.compile(r"\d{1,30}")


def video_of(children: Mapping[str, File]) -> File | Rejection | None:
    """Order a folder's pictures by their numbers, so that 10 follows 9. Return None if it holds no such series."""
    series = defaultdict[str, list[str]](list)
    for name in children:
        stem = posixpath.splitext(name)[0]
        if suffix_of(name) in IMAGE_SUFFIXES and _NUMBER.search(stem) and not is_clutter(name):
            series[_NUMBER.sub("#", stem) + suffix_of(name)].append(name)
    found = [names for names in series.values() if len(names) > 1]
    if len(found) > 1:
        detail = f"It holds several series of pictures, such as {min(found[0])} and {min(found[1])}."
        return Rejection(Reason.AMBIGUOUS, f"{detail} Give each a folder of its own.")
    if not found:
        return None
    names = sorted(found[0], key=lambda name: (list(map(int, _NUMBER.findall(name))), name))
    pictures = [children[name] for name in names]
    return folder_of_frames(posixpath.dirname(pictures[0].url), pictures)
