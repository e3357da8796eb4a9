"""Which rows a run leaves out of training, to measure their loss."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastvideo_core.files.cache import Cache
from fastvideo_core.keys import uniform
from fastvideo_core.loading.dataset import Dataset
from fastvideo_core.store.notes import video_key

log = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    source: int
    row: int
    id: str


def hold_out(
    datasets: Sequence[Dataset], count: int, seed: int, cache: Cache, *, by_video: bool = True
) -> list[HeldOut]:
    """Draw by id, so that most stay the same when a dataset grows. The first release did not go `by_video`.

    A row takes the others of its source video with it, which would give its content away.
    """
    if not count:
        return []
    rows = [HeldOut(source, *each) for source, dataset in enumerate(datasets) for each in enumerate(dataset.ids())]
    rows.sort(key=lambda each: (uniform(seed, each.id, "held out"), each))
    if not by_video:
        return rows[:count]
    names = [_videos(each, cache) for each in datasets]
    videos = defaultdict[object, list[HeldOut]](list)
    for each in rows:
        videos[(names[each.source] and names[each.source][each.row]) or each].append(each)
    chosen, most = list[HeldOut](), max(count, len(rows) // 2)
    for video in videos.values():
        if len(chosen) < count and len(chosen) + len(video) <= most:
            chosen += video
    taken = set(chosen)
    if rest := [each for each in rows if each not in taken][: max(0, count - len(chosen))]:
        log.warning(
            "There are too few source videos to hold out whole ones, so the held-out loss flatters: %d of its samples "
            "are from videos that are trained on.",
            len(rest),
        )
    return chosen + rest


def _videos(dataset: Dataset, cache: Cache) -> list[str]:
    """Key each row's source video. Keys from the files are cached, since in a store each takes a request."""
    if dataset.schema.name.endswith("text_only"):
        return []
    if noted := dataset.noted_videos():
        return noted
    name = f"videos:{dataset.content_key()}"
    keys: list[str] = cache.recall([name]).get(name) or list(map(video_key, dataset.column("file_name")))
    cache.remember({name: keys})
    return keys
